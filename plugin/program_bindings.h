#pragma once

#include <pybind11/numpy.h>

#include <span>

#include "plugin/bindings.h"
#include "xla_ffi/runtime/allocator.h"

namespace keel {

// A NumPy array that owns the block. `dtype` is XLA's number.
py::array adopt(int dtype, std::span<const int64_t> shape, Block block);

}  // namespace keel
