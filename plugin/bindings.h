// How a file adds to the Python module `jax_keel._native`:
//
//   KEEL_BINDINGS(module) { module.def("twice", [](int x) { return 2 * x; }); }
//
// python/jax_keel/_native.pyi declares the result.
#pragma once

#include <pybind11/pybind11.h>

namespace keel {

namespace py = pybind11;

bool register_bindings(void (*bind)(py::module_&));

}  // namespace keel

#define KEEL_BINDINGS(module)                                                                         \
  static void bind_this_file(::pybind11::module_& module);                                            \
  [[maybe_unused]] static const bool registered_bindings = ::keel::register_bindings(bind_this_file); \
  static void bind_this_file(::pybind11::module_& module)
