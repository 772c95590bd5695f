// What loop_sink.py and custom_call.py need from the runtime.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <thread>

#include "plugin/program_bindings.h"
#include "plugin/python.h"
#include "xla_ffi/handlers/courier.h"
#include "xla_ffi/handlers/run_program.h"
#include "xla_ffi/runtime/data_queue.h"

namespace keel {
namespace {

using Seconds = std::chrono::duration<double>;
using ArrayType = std::pair<py::dtype, std::vector<py::ssize_t>>;

// The loader may launch collectives of its own meanwhile, in no fixed order with those of the loop.
constexpr int kLane = 1;

size_t total_bytes(const std::vector<ArrayType>& types) {
  size_t total = 0;
  for (const auto& [dtype, shape] : types) {
    size_t bytes = dtype.itemsize();
    for (py::ssize_t extent : shape) bytes *= extent;
    total += bytes;
  }
  return total;
}

// A data queue, and the thread that runs its launch.
class FedQueue : public DataQueue {
 public:
  FedQueue(std::vector<ArrayType> types, size_t output_bytes, size_t capacity)
      : DataQueue(total_bytes(types), output_bytes, capacity), types_(std::move(types)), output_bytes_(output_bytes) {}

  ~FedQueue() {
    stop();
    cancel_flag() = 1;
    join();
  }

  // False, and nothing is pushed, unless all are row-major NumPy arrays of this queue's types.
  bool push_arrays(const py::list& leaves) {
    if (leaves.size() != types_.size()) return false;
    std::byte* slot = vacant_slot().data();
    for (size_t index = 0; index < types_.size(); ++index) {
      if (!py::isinstance<py::array>(leaves[index])) return false;
      const auto array = py::reinterpret_borrow<py::array>(leaves[index]);
      const auto& [dtype, shape] = types_[index];
      if (!(array.flags() & py::array::c_style) || !array.dtype().equal(dtype)) return false;
      if (!std::ranges::equal(std::span(array.shape(), array.ndim()), shape)) return false;
      slot = std::copy_n(static_cast<const std::byte*>(array.data()), array.nbytes(), slot);
    }
    push();
    return true;
  }

  // Each device has its carries, which are both arguments and results. `finished` is one that counts whole steps.
  // The last three are a roster's, and the lists are empty if all devices are in this process.
  void launch(std::shared_ptr<Program> program, std::vector<std::vector<py::array>> carries,
              const py::array_t<int32_t>& finished, std::vector<int> ids, std::vector<int> processes, int process) {
    join();
    roster_.reset();
    if (!ids.empty()) roster_.emplace(*program, std::move(ids), std::move(processes), process, kLane);
    if (program->has_effects()) await_queued_effects();
    program_ = std::move(program);
    carries_ = std::move(carries);
    key_ = key();
    ports_.clear();
    for (std::vector<py::array>& arrays : carries_) ports_.push_back(ports_of(arrays));
    failure_.reset();
    begin_launch();
    try {
      thread_ = std::thread(&FedQueue::run, this, finished.data());
    } catch (const std::system_error&) {
      end_launch(0);
      throw Error(Code::kResourceExhausted, "The system has no thread for a sunk loop. The limit on memory is " +
                                                describe_memory_limit() + ", and ulimit -u limits threads.");
    }
  }

  void raise_failure() {
    join();
    if (std::optional<Error> failure = std::exchange(failure_, std::nullopt)) throw *failure;
  }

  py::array output_records() const {
    const int64_t shape[] = {static_cast<int64_t>(finished()), static_cast<int64_t>(output_bytes_)};
    Block records = Allocator::shared().allocate(finished() * output_bytes_);
    std::ranges::copy(outputs().first(records.bytes()), records.data());
    return adopt(XLA_FFI_DataType_U8, shape, std::move(records));
  }

 private:
  std::vector<void*> ports_of(std::vector<py::array>& carries) {
    const size_t count = carries.size();
    if (program_->results.size() != count || program_->arguments.size() != count + 1) {
      throw Error(Code::kInternal, "A sunk loop does not fit its state.");
    }
    std::vector<void*> ports(2 * count + 1, &key_);
    for (size_t index = 0; index < count; ++index) {
      const Port& result = program_->results[index];
      if (result.bytes &&
          !(std::cmp_equal(result.donor, index) && std::cmp_equal(result.bytes, carries[index].nbytes()))) {
        throw Error(Code::kInternal, "A sunk loop does not update its state in place.");
      }
      ports[index] = ports[count + 1 + index] = carries[index].mutable_data();
    }
    return ports;
  }

  void run(const int32_t* finished) {
    try {
      std::vector<Binding> devices;
      const uint64_t stamp = roster_ ? roster_->next_stamp() : 0;
      for (int device = 0; device < std::ssize(ports_); ++device) {
        devices.push_back(
            {ports_[device], &Allocator::of_device(device), device, 0, roster_ ? &*roster_ : nullptr, stamp});
      }
      execute(*program_, devices, cancel_flag());
    } catch (const std::exception&) {
      failure_ = current_error();
    }
    end_launch(*finished);
  }

  void join() {
    if (thread_.joinable()) host().unlocked([&] { thread_.join(); });
  }

  const std::vector<ArrayType> types_;
  const size_t output_bytes_;
  alignas(kAlignment) uint32_t key_ = 0;
  std::shared_ptr<const Program> program_;
  std::vector<std::vector<py::array>> carries_;
  std::vector<std::vector<void*>> ports_;
  std::optional<Roster> roster_;
  std::optional<Error> failure_;
  std::thread thread_;
};

template <bool (DataQueue::*wait)(Seconds)>
bool wait_without_gil(FedQueue& queue, double seconds) {
  const Unlocked unlocked;
  return (queue.*wait)(Seconds(seconds));
}

void load_in_python(std::string_view stablehlo) {
  call_python([&] { invoke(py::module_::import("jax_keel.api.jit").attr("load_on_demand"), py::bytes(stablehlo)); });
}

}  // namespace
}  // namespace keel

KEEL_BINDINGS(module) {
  using namespace keel;
  py::class_<FedQueue>(module, "DataQueue", py::module_local())
      .def(py::init<std::vector<ArrayType>, size_t, size_t>())
      .def("reset", &FedQueue::forget_launch)
      .def("launch", &FedQueue::launch)
      .def("push", &FedQueue::push_arrays)
      .def("close", &FedQueue::close)
      .def("stop", &FedQueue::stop)
      .def("abandon_step", &FedQueue::abandon_step)
      .def("wait_for_room", wait_without_gil<&DataQueue::wait_for_room>)
      .def("wait_until_drained", wait_without_gil<&DataQueue::wait_until_drained>)
      .def("wait_until_ended", wait_without_gil<&DataQueue::wait_until_ended>)
      .def("raise_failure", &FedQueue::raise_failure)
      .def("outputs", &FedQueue::output_records)
      .def_property_readonly("has_room", &FedQueue::has_room)
      .def_property_readonly("ended", &FedQueue::ended)
      .def_property_readonly("backlog", &FedQueue::backlog)
      .def_property_readonly("pushed", &FedQueue::pushed)
      .def_property_readonly("finished", &FedQueue::finished);

  module.def("publish_program", publish_program);
  module.def("withdraw_program", withdraw_program);
  set_program_loader(load_in_python);
}
