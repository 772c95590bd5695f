// Keel's side of the XLA FFI C interface: what a handler may ask of the runtime that calls it.
#pragma once

#include <atomic>

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/error.h"

struct XLA_FFI_Error {
  keel::Error error;
};

// The handler sets it and the executor attaches to it, in either order. Whichever comes second owns it.
struct XLA_FFI_Future {
  std::atomic<bool> other_was_first = false;
  XLA_FFI_Error* error = nullptr;
  XLA_FFI_CallFrame* frame = nullptr;
};

namespace keel {

const XLA_FFI_Api* ffi_api();

}  // namespace keel
