#include "xla_ffi/runtime/ffi_api.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <memory>

#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/user_call.h"

namespace keel {
namespace {

XLA_FFI_Error* new_error(Code code, const char* message) {
  return std::make_unique<XLA_FFI_Error>(XLA_FFI_Error{Error(code, message ? message : "")}).release();
}

template <typename Args>
XLA_FFI_Error* unsupported(Args*) {
  return new_error(Code::kUnimplemented,
                   "The handler asks for state, user data or a GPU stream, which only XLA's own runtime provides.");
}

template <typename Args>
Frame& frame_of(Args* args) {
  return *reinterpret_cast<Frame*>(args->ctx);
}

// The oldest supported header lacks this function, and a module built against it may serve a later jaxlib. Nothing in
// JAX sets an option.
constexpr size_t kCustomOptionsOffset = offsetof(XLA_FFI_Api, XLA_FFI_DeviceOrdinal_Get) + 2 * sizeof(void*);
struct CustomOptionsArgs {
  size_t struct_size;
  void *extension_start, *ctx;
  const XLA_FFI_Attrs* attrs;
};

XLA_FFI_Error* get_custom_options(CustomOptionsArgs* args) {
  static constexpr XLA_FFI_Attrs kNone = {XLA_FFI_Attrs_STRUCT_SIZE};
  args->attrs = &kNone;
  return nullptr;
}

XLA_FFI_Error* set_future(XLA_FFI_Future* future, XLA_FFI_Error* error) {
  future->error = error;
  if (future->other_was_first.exchange(true)) std::unique_ptr<XLA_FFI_Future>(future)->then(error);
  return nullptr;
}

// Handlers may be built against a later header than ours, and then find these behind the functions that we know.
struct PaddedApi {
  XLA_FFI_Api api;
  std::array<XLA_FFI_Error* (*)(void*), 16> later;
};

// The lambdas are generic, and the first three listed by position, because names differ between versions of the header.
PaddedApi make_api() {
  PaddedApi padded = {{
      XLA_FFI_Api_STRUCT_SIZE,
      nullptr,
      {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR},
      nullptr,
      [](auto* args) { return new_error(static_cast<Code>(args->errc), args->message); },
      [](auto* args) {
        args->message = args->error->error.what();
        if constexpr (requires { args->errc; }) {
          if (args->struct_size >= sizeof *args - 4) args->errc = XLA_FFI_Error_Code(args->error->error.code);
        }
      },
      [](auto* args) { std::unique_ptr<XLA_FFI_Error>{args->error}; },
  }};
  XLA_FFI_Api& api = padded.api;
  // Every other function returns an error, so one that is not set below says that it is unsupported.
  const auto fallback = &unsupported<void>;
  padded.later.fill(fallback);
  for (size_t at = offsetof(XLA_FFI_Api, XLA_FFI_Handler_Register); at < sizeof api; at += sizeof fallback) {
    std::memcpy(reinterpret_cast<char*>(&api) + at, &fallback, sizeof fallback);
  }
  api.XLA_FFI_DeviceMemory_Allocate = [](auto* args) -> XLA_FFI_Error* {
    if (posix_memalign(&args->data, std::max(args->alignment, kAlignment), args->size) == 0) return nullptr;
    return new_error(Code::kResourceExhausted, "Out of memory for a handler's scratch.");
  };
  api.XLA_FFI_DeviceMemory_Free = [](auto* args) -> XLA_FFI_Error* {
    std::free(args->data);
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_Schedule = [](auto* args) -> XLA_FFI_Error* {
    Frame& frame = frame_of(args);
    frame.user_call ? schedule_for_user(frame, args->task, args->data) : run_soon(args->task, args->data);
    return nullptr;
  };
  api.XLA_FFI_ThreadPool_NumThreads = [](auto* args) -> XLA_FFI_Error* {
    *args->num_threads = thread_count();
    return nullptr;
  };
  api.XLA_FFI_Future_Create = [](auto* args) -> XLA_FFI_Error* {
    args->future = std::make_unique<XLA_FFI_Future>().release();
    return nullptr;
  };
  api.XLA_FFI_Future_SetAvailable = [](auto* args) { return set_future(args->future, nullptr); };
  api.XLA_FFI_Future_SetError = [](auto* args) { return set_future(args->future, args->error); };
  api.XLA_FFI_RunId_Get = [](auto* args) -> XLA_FFI_Error* {
    args->run_id = run_id(*frame_of(args).next.instance);
    return nullptr;
  };
  api.XLA_FFI_DeviceOrdinal_Get = [](auto* args) -> XLA_FFI_Error* {
    args->device_ordinal = frame_of(args).next.instance->ordinal;
    return nullptr;
  };
  const auto custom_options = &get_custom_options;
  std::memcpy(reinterpret_cast<char*>(&padded) + kCustomOptionsOffset, &custom_options, sizeof custom_options);
  api.struct_size = std::max(api.struct_size, kCustomOptionsOffset + sizeof custom_options);
  return padded;
}

}  // namespace

const XLA_FFI_Api* ffi_api() {
  static const PaddedApi padded = make_api();
  return &padded.api;
}

bool attach(XLA_FFI_Future* future, std::function<void(XLA_FFI_Error*)> then, XLA_FFI_Error*& error) {
  future->then = std::move(then);
  if (!future->other_was_first.exchange(true)) return true;
  error = std::unique_ptr<XLA_FFI_Future>(future)->error;
  return false;
}

}  // namespace keel
