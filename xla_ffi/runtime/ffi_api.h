// Keel's side of the XLA FFI C interface: what a handler may ask of the runtime that calls it.
#pragma once

#include <atomic>
#include <functional>

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/error.h"

struct XLA_FFI_Error {
  keel::Error error;
};

// The handler sets it and its caller attaches to it, in either order. Whichever comes second owns it.
struct XLA_FFI_Future {
  std::atomic<bool> other_was_first = false;
  XLA_FFI_Error* error = nullptr;
  std::function<void(XLA_FFI_Error*)> then;
};

namespace keel {

const XLA_FFI_Api* ffi_api();

// True if the future is pending: whoever sets it will call `then` with its error, or null. Otherwise `error` is that.
bool attach(XLA_FFI_Future* future, std::function<void(XLA_FFI_Error*)> then, XLA_FFI_Error*& error);

}  // namespace keel
