// Shares the matrices of a batch between threads, for jaxlib's LAPACK handlers, which take them one after the other.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace keel::linalg {

// A handler that calls `lapack` on parts of the batch. Every array must start with the batch's axes.
XLA_FFI_Handler* split_over_batch(XLA_FFI_Handler* lapack);

}  // namespace keel::linalg
