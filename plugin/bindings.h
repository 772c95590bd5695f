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

// The names are numbered, so that several files can be compiled as one.
#define KEEL_BINDINGS(module) KEEL_NAMED_BINDINGS(module, KEEL_JOIN(bind_file_, __COUNTER__))
#define KEEL_NAMED_BINDINGS(module, name)                                                               \
  static void name(::pybind11::module_& module);                                                        \
  [[maybe_unused]] static const bool KEEL_JOIN(name, _is_registered) = ::keel::register_bindings(name); \
  static void name(::pybind11::module_& module)
#define KEEL_JOIN(left, right) PYBIND11_CONCAT(left, right)
