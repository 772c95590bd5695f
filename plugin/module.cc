// The Python module: hands the plugin to JAX, and the compiler to the plugin.
#include <pybind11/stl.h>

#include <vector>

#include "plugin/api.h"
#include "plugin/keyboard.h"
#include "plugin/python.h"
#include "xla_ffi/runtime/interrupt.h"
#include "xla_ffi/runtime/packed_copies.h"
#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {
namespace {

std::vector<void (*)(py::module_&)>& binders() {
  static std::vector<void (*)(py::module_&)> all;
  return all;
}

void run_unlocked(const std::function<void()>& function) {
  if (!host().is_alive || !PyGILState_Check()) return function();
  const Unlocked unlocked;
  function();
}

std::function<std::string()> text_source(py::object function) {
  return [function = share(std::move(function))] {
    return call_python([&] { return invoke(*function).cast<std::string>(); });
  };
}

Compiled to_compiled(const py::object& loaded) {
  const py::object executable = loaded.attr("executable"), placement = loaded.attr("placement");
  const py::object signature = loaded.attr("signature");
  const auto texts = [&](const char* name) { return signature.attr(name).cast<std::vector<std::string>>(); };
  Compiled compiled = {
      .program = executable.attr("program").cast<std::shared_ptr<Program>>(),
      .name = executable.attr("name").cast<std::string>(),
      .fingerprint = executable.attr("fingerprint").cast<std::string>(),
      .code_bytes = executable.attr("code_bytes").cast<int64_t>(),
      .serialize = text_source(loaded.attr("serialize")),
      .stablehlo = text_source(executable.attr("stablehlo")),
      .devices = placement.attr("devices").cast<std::vector<int>>(),
      .replicas = placement.attr("replicas").cast<int>(),
      .options = placement.attr("options").cast<std::string>(),
      .device_assignment = placement.attr("assignment").cast<std::string>(),
      .argument_shardings = texts("argument_shardings"),
      .result_shardings = texts("result_shardings"),
      .argument_memories = texts("argument_memories"),
      .result_memories = texts("result_memories"),
      .argument_orders = signature.attr("argument_layouts").cast<std::vector<std::vector<int64_t>>>(),
      .result_orders = signature.attr("result_layouts").cast<std::vector<std::vector<int64_t>>>(),
  };
  for (const auto& [name, value] : executable.attr("cost").cast<py::dict>()) {
    compiled.cost.emplace_back(name.cast<std::string>(), value.cast<float>());
  }
  return compiled;
}

auto compiler_hook(py::object function) {
  return [function = share(std::move(function))](std::string_view data, std::string_view options) {
    return call_python([&] { return to_compiled(invoke(*function, py::bytes(data), py::bytes(options))); });
  };
}

py::capsule connect(py::object compile, py::object deserialize, std::array<int64_t, 3> stablehlo_version) {
  host().compile = compiler_hook(std::move(compile));
  host().deserialize = compiler_hook(std::move(deserialize));
  host().stablehlo_version = stablehlo_version;
  return py::capsule(pjrt::api(), "pjrt_c_api");
}

void raise_keel_error(const Error& error) {
  const std::string prefix = error.code == Code::kResourceExhausted ? "RESOURCE_EXHAUSTED: " : "";
  py::set_error(py::module_::import("jax_keel.errors").attr("KeelError"), (prefix + error.what()).c_str());
}

// An exception that a callback raised is raised again, and any other failure is a KeelError.
void translate(std::exception_ptr exception) {
  try {
    if (exception) std::rethrow_exception(exception);
  } catch (const Error& error) {
    if (error.code == Code::kCancelled && PyErr_CheckSignals() != 0) return;
    try {
      if (error.cause) std::rethrow_exception(error.cause);
    } catch (py::error_already_set& cause) {
      return PyErr_SetObject(cause.type().ptr(), cause.value().ptr());
    }
    raise_keel_error(error);
  } catch (const std::bad_alloc&) {
    raise_keel_error(current_error());
  }
}

}  // namespace

bool register_bindings(void (*bind)(py::module_&)) {
  binders().push_back(bind);
  return true;
}

std::shared_ptr<py::object> share(py::object object) {
  return {pjrt::create<py::object>(std::move(object)), [](py::object* shared) {
            if (!host().is_alive) return;
            const Locked lock;
            pjrt::destroy(shared);
          }};
}

Error to_error(py::error_already_set& exception) {
  if (exception.matches(PyExc_KeyboardInterrupt)) {
    // Only text crosses PJRT, so Python is asked to raise it anew.
    PyErr_SetInterrupt();
    return Error(Code::kCancelled, "Interrupted.");
  }
  const Code code = exception.matches(PyExc_MemoryError) ? Code::kResourceExhausted : Code::kInternal;
  std::string message = exception.what();
  // Before Python 3.12 a fetched exception does not hold its traceback.
  if (exception.trace()) PyException_SetTraceback(exception.value().ptr(), exception.trace().ptr());
  try {
    message = py::module_::import("jax_keel.bridge.exceptions").attr("keep")(exception.value()).cast<std::string>();
  } catch (const std::exception&) {
    // The interpreter's own description will do.
  }
  if (code == Code::kResourceExhausted) message += "\nThe limit is " + describe_memory_limit() + ".";
  return Error(code, message, std::make_exception_ptr(exception));
}

}  // namespace keel

PYBIND11_MODULE(_native, module) {
  using namespace keel;
  const py::object settings = py::module_::import("jax_keel.config").attr("settings")();
  if (const py::object threads = settings.attr("threads"); !threads.is_none()) set_thread_count(threads.cast<int>());
  if (const py::object limit = settings.attr("packed_weights"); !limit.is_none()) {
    PackedCopies::set_limit(std::min(limit.cast<double>(), 0x1p60));
  }
  host().unlocked = run_unlocked;
  set_interrupt_source(arm_keyboard_interrupt);
  py::register_local_exception_translator(translate);
  module.def("connect", connect);
  module.def("thread_count", thread_count);
  for (const auto bind : binders()) bind(module);
}
