#include <pybind11/stl.h>

#include "plugin/bindings.h"
#include "xla_ffi/runtime/interpreter/function.h"

KEEL_BINDINGS(module) {
  using keel::interpreter::Function;
  pybind11::class_<Function>(module, "Interpreted")
      .def_static("read", Function::read)
      .def_property_readonly("imports", &Function::imports)
      .def_property_readonly("address", &Function::address)
      .def("link", &Function::link)
      .def("launch", [](const Function& function, int64_t buffers, int64_t extents, int64_t begin, int64_t end,
                        int64_t scratch, int64_t cancel) {
        function.launch(reinterpret_cast<void**>(buffers), reinterpret_cast<int64_t*>(extents), begin, end,
                        reinterpret_cast<void*>(scratch), reinterpret_cast<void*>(cancel));
      });
}
