// Python objects and exceptions on threads that may not hold the interpreter's lock.
#pragma once

#include <memory>
#include <string>

#include "plugin/bindings.h"
#include "plugin/host.h"
#include "xla_ffi/runtime/error.h"

namespace keel {

// A reference that any thread may drop.
std::shared_ptr<py::object> share(py::object object);

// The exception with its traceback as the message, and itself as the cause. Needs the lock.
Error to_error(py::error_already_set& exception);

// Gives `function()` under the lock, and throws what it raises as an Error.
template <typename Function>
auto call_python(const Function& function) {
  if (!host().is_alive) throw Error(Code::kCancelled, "The interpreter is ending.");
  const py::gil_scoped_acquire lock;
  try {
    return function();
  } catch (py::error_already_set& exception) {
    throw to_error(exception);
  }
}

}  // namespace keel
