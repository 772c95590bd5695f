#include <pybind11/stl.h>

#include "plugin/bindings.h"
#include "xla_ffi/runtime/interpreter/function.h"

KEEL_BINDINGS(module) {
  using keel::interpreter::Function;
  pybind11::class_<Function>(module, "Interpreted")
      .def_static("read", Function::read)
      .def_property_readonly("imports", &Function::imports)
      .def_property_readonly("address", &Function::address)
      .def("link", &Function::link);
}
