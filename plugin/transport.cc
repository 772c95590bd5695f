// The couriers' transport: jaxlib's Gloo, by way of bridge/wire.py.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "plugin/python.h"
#include "xla_ffi/handlers/courier.h"

namespace keel {
namespace {

class Wire final : public Transport {
 public:
  Wire(const Route& route, std::span<const std::span<std::byte>> outboxes) {
    call_python([&] {
      py::list arrays;
      for (const std::span outbox : outboxes) {
        arrays.append(py::array(py::dtype::of<uint8_t>(), outbox.size(), outbox.data(), py::none()));
      }
      const py::object wire = py::module_::import("jax_keel.bridge.wire").attr("Wire");
      wire_ = share(invoke(wire, route.devices, route.rank, route.lane, arrays));
    });
  }

  std::vector<const std::byte*> shift(std::span<const size_t> sizes) override {
    return call_python([&] {
      std::vector<const std::byte*> inboxes;
      for (const py::handle address : invoke(wire_->attr("shift"), std::vector(sizes.begin(), sizes.end()))) {
        inboxes.push_back(reinterpret_cast<const std::byte*>(address.cast<uintptr_t>()));
      }
      return inboxes;
    });
  }

  void check() override {
    call_python([&] { invoke(wire_->attr("check")); });
  }

 private:
  std::shared_ptr<py::object> wire_;
};

}  // namespace
}  // namespace keel

KEEL_BINDINGS(module) {
  using namespace keel;
  set_connector([](const Route& route, std::span<const std::span<std::byte>> outboxes) -> std::unique_ptr<Transport> {
    return std::make_unique<Wire>(route, outboxes);
  });
  module.def("await_queued_effects", await_queued_effects);
}
