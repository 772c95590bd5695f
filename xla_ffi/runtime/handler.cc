#include "xla_ffi/runtime/handler.h"

#include <map>
#include <memory>
#include <string>

#include "xla_ffi/runtime/ffi_api.h"
#include "xla_ffi/runtime/instance.h"

namespace keel {
namespace {

// The oldest supported jaxlib refuses a handler that declares a later version, and we use nothing later.
constexpr int kDeclaredMinorVersion = 3;

std::map<std::string, XLA_FFI_Handler*, std::less<>>& handlers() {
  static auto* all = std::make_unique<std::map<std::string, XLA_FFI_Handler*, std::less<>>>().release();
  return *all;
}

XLA_FFI_Error* make_error(const XLA_FFI_Api* api, const Error& error) {
  if (api == ffi_api()) return std::make_unique<XLA_FFI_Error>(XLA_FFI_Error{error}).release();
  XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, error.what(),
                                    static_cast<XLA_FFI_Error_Code>(error.code)};
  return api->XLA_FFI_Error_Create(&args);
}

int64_t position_of(const XLA_FFI_Attrs& attributes, std::string_view name) {
  for (int64_t i = 0; i < attributes.size; ++i) {
    if (std::string_view(attributes.names[i]->ptr, attributes.names[i]->len) == name) return i;
  }
  return -1;
}

Error bad_attribute(std::string_view name) {
  return Error(Code::kInvalidArgument, "The attribute '" + std::string(name) + "' is missing or has the wrong type.");
}

}  // namespace

size_t element_bytes(int dtype) {
  // XLA's numbers for the 6-bit floats, which the FFI header does not list.
  constexpr int kF6E3M2 = 35, kF6E2M3 = 36;
  switch (dtype) {
    case XLA_FFI_DataType_C128:
      return 16;
    case XLA_FFI_DataType_S64:
    case XLA_FFI_DataType_U64:
    case XLA_FFI_DataType_F64:
    case XLA_FFI_DataType_C64:
      return 8;
    case XLA_FFI_DataType_S32:
    case XLA_FFI_DataType_U32:
    case XLA_FFI_DataType_F32:
      return 4;
    case XLA_FFI_DataType_S16:
    case XLA_FFI_DataType_U16:
    case XLA_FFI_DataType_F16:
    case XLA_FFI_DataType_BF16:
      return 2;
    case XLA_FFI_DataType_PRED:
    case XLA_FFI_DataType_S8:
    case XLA_FFI_DataType_U8:
    case XLA_FFI_DataType_TOKEN:
    case kF6E3M2:
    case kF6E2M3:
      return 1;
    default:
      return dtype >= XLA_FFI_DataType_F8E5M2 && dtype <= XLA_FFI_DataType_F8E8M0FNU;
  }
}

Array Call::input(size_t index) const {
  if (index >= inputs()) throw Error(Code::kInvalidArgument, "The call has too few operands.");
  return Array(static_cast<const XLA_FFI_Buffer*>(frame_->args.args[index]));
}

Array Call::output(size_t index) const {
  if (index >= outputs()) throw Error(Code::kInvalidArgument, "The call has too few results.");
  return Array(static_cast<const XLA_FFI_Buffer*>(frame_->rets.rets[index]));
}

bool Call::has(std::string_view name) const { return position_of(frame_->attrs, name) >= 0; }

const void* Call::find(std::string_view name, XLA_FFI_AttrType type) const {
  const int64_t position = position_of(frame_->attrs, name);
  if (position < 0 || frame_->attrs.types[position] != type) throw bad_attribute(name);
  return frame_->attrs.attrs[position];
}

std::string_view Call::string(std::string_view name) const {
  const auto& span = *static_cast<const XLA_FFI_ByteSpan*>(find(name, XLA_FFI_AttrType_STRING));
  return {span.ptr, span.len};
}

const void* Call::find_scalar(std::string_view name, size_t bytes) const {
  const auto& scalar = *static_cast<const XLA_FFI_Scalar*>(find(name, XLA_FFI_AttrType_SCALAR));
  if (element_bytes(scalar.dtype) != bytes) throw bad_attribute(name);
  return scalar.value;
}

const XLA_FFI_Array& Call::find_array(std::string_view name, size_t bytes) const {
  const auto& array = *static_cast<const XLA_FFI_Array*>(find(name, XLA_FFI_AttrType_ARRAY));
  if (element_bytes(array.dtype) != bytes) throw bad_attribute(name);
  return array;
}

bool Call::cancelled() const {
  return frame_->api == ffi_api() && Frame::of(frame_).next.instance->cancel->load(std::memory_order_relaxed);
}

Completion Call::defer() const {
  const XLA_FFI_Api* api = frame_->api;
  XLA_FFI_Future_Create_Args created = {sizeof created};
  if (api->XLA_FFI_Future_Create(&created)) throw Error(Code::kInternal, "The runtime has no futures.");
  frame_->future = created.future;
  return [api, future = created.future](std::optional<Error> error) {
    if (error) {
      XLA_FFI_Future_SetError_Args args = {sizeof args, nullptr, future, make_error(api, *error)};
      api->XLA_FFI_Future_SetError(&args);
    } else {
      XLA_FFI_Future_SetAvailable_Args args = {sizeof args, nullptr, future};
      api->XLA_FFI_Future_SetAvailable(&args);
    }
  };
}

bool answer_metadata(XLA_FFI_CallFrame* frame) {
  if (frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata& metadata = *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, 0, kDeclaredMinorVersion};
  metadata.traits = 0;
  return true;
}

XLA_FFI_Error* report_current_error(XLA_FFI_CallFrame* frame) { return make_error(frame->api, current_error()); }

bool register_handler(std::string_view name, XLA_FFI_Handler* handler) {
  return handlers().emplace(name, handler).second;
}

XLA_FFI_Handler* find_handler(std::string_view name) {
  const auto found = handlers().find(name);
  if (found == handlers().end()) throw Error(Code::kInvalidArgument, "Keel has no handler " + std::string(name) + ".");
  return found->second;
}

}  // namespace keel
