// Python objects and exceptions on threads that may not hold the interpreter's lock.
#pragma once

#include <cxxabi.h>
#include <unistd.h>

#include <memory>
#include <string>

#include "plugin/bindings.h"
#include "plugin/host.h"
#include "xla_ffi/runtime/error.h"

namespace keel {

// An interpreter that is ending unwinds each daemon thread that asks for its lock, and jaxlib's frames and ours would
// make an abort of that. Such a thread stays here until the process has gone.
template <typename Function>
auto unless_ending(const Function& function) {
  try {
    return function();
  } catch (const abi::__forced_unwind&) {
    for (;;) pause();
  }
}

// Holds the lock for a scope.
class Locked {
 public:
  Locked() : state_(unless_ending(PyGILState_Ensure)) {}
  Locked(const Locked&) = delete;
  ~Locked() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

// Lets go of it for a scope.
class Unlocked {
 public:
  Unlocked() : state_(PyEval_SaveThread()) {}
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() {
    unless_ending([this] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

// `function(arguments...)`, for one that may take long.
template <typename... Arguments>
py::object invoke(py::handle function, const Arguments&... arguments) {
  const py::tuple packed = py::make_tuple(arguments...);
  PyObject* result = unless_ending([&] { return PyObject_CallObject(function.ptr(), packed.ptr()); });
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// A reference that any thread may drop.
std::shared_ptr<py::object> share(py::object object);

// The exception with its traceback as the message, and itself as the cause. Needs the lock.
Error to_error(py::error_already_set& exception);

// Gives `function()` under the lock, and throws what it raises as an Error.
template <typename Function>
auto call_python(const Function& function) {
  if (!host().is_alive) throw Error(Code::kCancelled, "The interpreter is ending.");
  const Locked lock;
  try {
    return function();
  } catch (py::error_already_set& exception) {
    throw to_error(exception);
  }
}

}  // namespace keel
