// Loading and running programs from Python, and the handler that calls back into it.
#include "plugin/program_bindings.h"

#include <pybind11/stl.h>

#include <functional>
#include <mutex>
#include <numeric>
#include <vector>

#include "plugin/api.h"
#include "plugin/python.h"
#include "xla_ffi/handlers/linalg/lapack_batches.h"
#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/interrupt.h"
#include "xla_ffi/runtime/narrow_types.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/trace.h"

namespace keel {
namespace {

// NumPy's type for each of XLA's numbers.
py::dict& numpy_types() {
  static py::dict* types = pjrt::create<py::dict>();
  return *types;
}

py::array view(int dtype, std::span<const int64_t> shape, void* data, py::handle owner) {
  return py::array(numpy_types()[py::int_(dtype)].cast<py::dtype>(), {shape.begin(), shape.end()}, data, owner);
}

// Calls `function(inputs, outputs)` on views that are valid until it returns.
void call_host(const Call& call) {
  const FloatMode mode(FloatMode::kKeep);
  call_python([&] {
    const py::handle function(static_cast<PyObject*>(closure_of(call)));
    const auto views = [&](size_t count, Array (Call::*operand)(size_t) const) {
      py::list list(count);
      for (size_t index = 0; index < count; ++index) {
        const Array array = (call.*operand)(index);
        list[index] = view(array.dtype(), array.shape(), array.data(), function);
      }
      return list;
    };
    const py::list inputs = views(call.inputs(), &Call::input);
    for (const py::handle input : inputs) input.attr("setflags")(false);
    invoke(function, inputs, views(call.outputs(), &Call::output));
  });
}

Imports::Handler to_handler(const py::handle& handler) {
  if (py::hasattr(handler, "users_handler")) {
    Imports::Handler wrapped = to_handler(handler.attr("users_handler"));
    wrapped.is_users = true;
    return wrapped;
  }
  if (py::isinstance<py::capsule>(handler)) {
    return {reinterpret_cast<XLA_FFI_Handler*>(py::reinterpret_borrow<py::capsule>(handler).get_pointer())};
  }
  if (py::isinstance<py::int_>(handler)) return {reinterpret_cast<XLA_FFI_Handler*>(handler.cast<uintptr_t>())};
  if (!PyCallable_Check(handler.ptr())) throw py::type_error("A handler is an address, a capsule or a function.");
  return {as_handler<call_host>, handler.ptr()};
}

std::shared_ptr<Program> load_program(const py::bytes& encoded, std::vector<uintptr_t> kernels,
                                      const py::tuple& handlers, py::object sites, const py::object& keep_alive) {
  Imports imports{.kernels = std::move(kernels), .owner = share(py::make_tuple(handlers, keep_alive))};
  for (const py::handle handler : handlers) imports.handlers.push_back(to_handler(handler));
  imports.describe = [sites = share(std::move(sites))](uint32_t site) {
    try {
      return call_python([&] { return std::string(py::str((*sites)[py::int_(site)])); });
    } catch (const Error&) {
      return std::string();
    }
  };
  const std::string_view bytes = encoded;
  return Program::load(bytes, std::move(imports));
}

void replace_kernels(int64_t key, const std::vector<uintptr_t>& addresses) {
  const std::shared_ptr<const Program> program = Program::find(key);
  if (!program) return;
  if (addresses.size() != program->imports.kernels.size()) throw py::value_error("The number of kernels is wrong.");
  for (size_t index = 0; index < addresses.size(); ++index) {
    std::atomic_ref(program->imports.kernels[index]).store(addresses[index], std::memory_order_release);
  }
}

bool is_aligned(const py::array& array) { return reinterpret_cast<uintptr_t>(array.data()) % kAlignment == 0; }

// More than the port's own, if its elements share bytes.
size_t numpy_bytes(const Port& port) {
  if (!packed_bits(port.dtype)) return port.bytes;
  return std::accumulate(port.shape.begin(), port.shape.end(), size_t{1}, std::multiplies());
}

py::array adopt_port(const Port& port, Block block) {
  if (numpy_bytes(port) == port.bytes) return adopt(port.dtype, port.shape, std::move(block));
  return adopt(XLA_FFI_DataType_U8, std::vector<int64_t>(1, port.bytes), std::move(block));
}

// The addresses of a launch's ports, and what keeps them valid. A packed result is given as its bytes.
struct Ports {
  Ports(const Program& program, const py::sequence& arguments) {
    if (arguments.size() != program.arguments.size()) throw py::value_error("The number of arguments is wrong.");
    for (size_t index = 0; index < arguments.size(); ++index) {
      py::array array = py::array::ensure(arguments[index], py::array::c_style);
      const Port& port = program.arguments[index];
      if (!array || static_cast<size_t>(array.nbytes()) != numpy_bytes(port)) {
        throw py::value_error("Argument " + std::to_string(index) + " must be an array of " +
                              std::to_string(numpy_bytes(port)) + " bytes.");
      }
      if (numpy_bytes(port) != port.bytes) {
        Block packed = Allocator::shared().allocate(port.bytes);
        pack_elements(packed.data(), array.data(), array.nbytes(), packed_bits(port.dtype));
        array = adopt_port(port, std::move(packed));
      } else if (!is_aligned(array)) {
        Block aligned = Allocator::shared().allocate(port.bytes);
        copy_bytes(aligned.data(), array.data(), port.bytes);
        array = adopt(port.dtype, port.shape, std::move(aligned));
      }
      add(array);
    }
  }

  void add(const py::array& array) {
    addresses.push_back(const_cast<void*>(array.data()));
    arrays.push_back(array);
  }

  py::list add_results(const Program& program) {
    py::list results;
    for (const Port& port : program.results) {
      add(adopt_port(port, allocate_for(program, Allocator::shared(), port.bytes)));
      results.append(arrays.back());
    }
    return results;
  }

  void run(const Program& program, Observer* observer, std::span<const Ports> peers = {}) {
    Watch watch(program);
    std::vector<Binding> devices{{addresses, &Allocator::shared()}};
    for (const Ports& peer : peers) devices.push_back({peer.addresses, &Allocator::shared(), int(devices.size())});
    host().unlocked([&] { execute(program, devices, watch.start(), observer); });
  }

  std::vector<void*> addresses;
  std::vector<py::array> arrays;
};

py::list run(const Program& program, const py::sequence& arguments, Observer* observer,
             std::span<const Ports> peers = {}) {
  Ports ports(program, arguments);
  const py::list results = ports.add_results(program);
  ports.run(program, observer, peers);
  return results;
}

void run_into(const Program& program, const py::sequence& arguments, const std::vector<py::array>& results) {
  Ports ports(program, arguments);
  if (results.size() != program.results.size()) throw py::value_error("The number of results is wrong.");
  for (size_t index = 0; index < results.size(); ++index) {
    const py::array& array = results[index];
    const size_t bytes = program.results[index].bytes;
    const bool usable = array.writeable() && (array.flags() & py::array::c_style) && is_aligned(array);
    if (static_cast<size_t>(array.nbytes()) != bytes || (bytes && !usable)) {
      throw py::value_error("Result " + std::to_string(index) + " must be " + std::to_string(bytes) +
                            " writable bytes, such as `empty` gives.");
    }
    ports.add(array);
  }
  ports.run(program, nullptr);
}

struct Stopwatch final : Observer {
  struct Total {
    Clock::time_point first_start;
    Clock::duration time{};
    int64_t count = 0;
  };

  void record(const Program&, uint32_t call, int, Clock::time_point start, Clock::time_point end) override {
    const std::lock_guard lock(mutex);
    Total& total = totals[call];
    if (total.count++ == 0) total.first_start = start;
    total.time += end - start;
  }

  // The blocks of a parallel region make the same calls at once.
  std::mutex mutex;
  std::vector<Total> totals;
};

py::tuple run_timed(const Program& program, const py::sequence& arguments, const py::args& peer_arguments) {
  std::vector<Ports> peers;
  for (const py::handle each : peer_arguments)
    peers.emplace_back(program, each.cast<py::sequence>()).add_results(program);
  Stopwatch stopwatch;
  stopwatch.totals.resize(program.calls.size());
  const Clock::time_point start = Clock::now();
  const py::list results = run(program, arguments, &stopwatch, peers);
  const auto seconds = [](Clock::duration time) { return std::chrono::duration<double>(time).count(); };
  py::list timings;
  for (size_t call = 0; call < program.calls.size(); ++call) {
    const auto& [first_start, time, count] = stopwatch.totals[call];
    if (count == 0) continue;
    timings.append(py::make_tuple(program.calls[call].site, program.calls[call].stream, seconds(first_start - start),
                                  seconds(time), count));
  }
  return py::make_tuple(results, timings);
}

// Also gives a row for each mark: its kind, its value, and the nanoseconds since the start.
py::tuple run_traced(const Program& program, const py::sequence& arguments) {
  if (has_workers()) throw py::value_error("Only a process with one core can trace a launch.");
  std::vector<Mark> marks;
  marks.reserve(1 << 16);
  const Clock::time_point start = Clock::now();
  const auto forget = [](std::vector<Mark>*) { trace = nullptr; };
  const std::unique_ptr<std::vector<Mark>, decltype(forget)> tracing(trace = &marks);
  const py::list results = run(program, arguments, nullptr);
  mark(Mark::kBytes);
  py::list rows;
  for (const auto& [kind, value, time] : marks)
    rows.append(py::make_tuple(int64_t{kind}, value, (time - start).count()));
  return py::make_tuple(results, rows);
}

}  // namespace

py::array adopt(int dtype, std::span<const int64_t> shape, Block block) {
  std::byte* data = block.data();
  const py::capsule owner(pjrt::create<Block>(std::move(block)),
                          [](void* owned) { pjrt::destroy(static_cast<Block*>(owned)); });
  return view(dtype, shape, data, owner);
}

}  // namespace keel

KEEL_BINDINGS(module) {
  using namespace keel;
  py::class_<Program, std::shared_ptr<Program>>(module, "Program", py::module_local())
      .def_readonly("key", &Program::key)
      .def_property_readonly("donors",
                             [](const Program& program) {
                               std::vector<int> donors;
                               for (const Port& result : program.results) donors.push_back(result.donor);
                               return donors;
                             })
      .def_property_readonly("temp_bytes", &Program::temporary_bytes)
      .def("run",
           [](const Program& program, const py::sequence& arguments) { return run(program, arguments, nullptr); })
      .def("run_into", run_into)
      .def("run_timed", run_timed)
      .def("run_traced", run_traced);
  module.def("load", load_program);
  module.def("replace_kernels", replace_kernels);
  module.def("set_numpy_types", [](const py::dict& types) { numpy_types() = types; });
  module.def("handler", [](std::string_view name) { return py::capsule(reinterpret_cast<void*>(find_handler(name))); });
  module.def("split_over_batch", [](const py::capsule& lapack) {
    const auto handler = reinterpret_cast<XLA_FFI_Handler*>(lapack.get_pointer());
    return py::capsule(reinterpret_cast<void*>(linalg::split_over_batch(handler)));
  });
  module.def("empty", [](int64_t bytes) {
    return adopt(XLA_FFI_DataType_U8, {&bytes, 1}, Allocator::shared().allocate(bytes));
  });
}
