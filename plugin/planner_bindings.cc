#include <pybind11/stl.h>

#include <array>
#include <chrono>

#include "plugin/bindings.h"
#include "xla_ffi/runtime/planner.h"

namespace keel {
namespace {

using Triples = std::vector<std::array<int64_t, 3>>;
using Clock = std::chrono::steady_clock;

std::vector<PlannedBlock> as_blocks(const Triples& triples) {
  std::vector<PlannedBlock> blocks;
  for (const auto& [lower, upper, size] : triples) blocks.push_back({lower, upper, size});
  return blocks;
}

py::tuple plan(const Triples& blocks, const Triples& vacancies, double seconds) {
  const Clock::time_point start = Clock::now();
  double next_poll = 0;
  const std::function<bool()> keep_searching = [&] {
    const double elapsed = std::chrono::duration<double>(Clock::now() - start).count();
    if (elapsed >= next_poll) {
      next_poll = elapsed + 0.1;
      py::gil_scoped_acquire gil;
      if (PyErr_CheckSignals() != 0) throw py::error_already_set();
    }
    return elapsed < seconds;
  };
  Placement placement;
  if (seconds > 0) {
    py::gil_scoped_release released;
    placement = plan_memory(as_blocks(blocks), as_blocks(vacancies), keep_searching);
  } else {
    placement = plan_memory(as_blocks(blocks), as_blocks(vacancies));
  }
  return py::make_tuple(placement.homes, placement.offsets, placement.arena_bytes, placement.live_bytes);
}

}  // namespace
}  // namespace keel

KEEL_BINDINGS(module) { module.def("plan_memory", keel::plan); }
