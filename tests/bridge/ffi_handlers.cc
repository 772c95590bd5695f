// A user's FFI handlers, on the C API alone, which compiles in a moment.
#include "xla/ffi/api/c_api.h"

static bool answers_metadata(XLA_FFI_CallFrame* frame) {
  if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata;
  metadata->api_version.major_version = XLA_FFI_API_MAJOR;
  metadata->api_version.minor_version = XLA_FFI_API_MINOR;
  return true;
}

// Adds `step` times each element's position in memory.
extern "C" XLA_FFI_Error* ramp(XLA_FFI_CallFrame* frame) {
  if (answers_metadata(frame)) return nullptr;
  const auto* input = static_cast<XLA_FFI_Buffer*>(frame->args.args[0]);
  const auto* output = static_cast<XLA_FFI_Buffer*>(frame->rets.rets[0]);
  const float step = *static_cast<float*>(static_cast<XLA_FFI_Scalar*>(frame->attrs.attrs[0])->value);
  for (int64_t index = 0; index < input->dims[0] * input->dims[1]; ++index) {
    static_cast<float*>(output->data)[index] = static_cast<float*>(input->data)[index] + step * index;
  }
  return nullptr;
}

extern "C" XLA_FFI_Error* prepare(XLA_FFI_CallFrame* frame) {
  answers_metadata(frame);
  return nullptr;
}
