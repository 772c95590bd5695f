// Decides, by trying both now and then, whether the small kernels of one loop are shared between threads.
//
// Sharing a kernel of 10 us also moves its results between cores. What that costs ranges from little to more than the
// kernel, with where the cores lie and what else they run, and shows only in the kernels that follow. So no estimate
// can tell, but the time of a whole iteration does. Results are the same either way.
#pragma once

#include <cstdint>
#include <limits>

#include "xla_ffi/runtime/system.h"

namespace keel {

class Pacer {
 public:
  bool stays_alone() const { return alone_; }

  void enter(Clock::time_point now) { stamp_ = now; }
  // An iteration has ended, which has that many kernels that could be shared.
  void lap(Clock::time_point now, uint32_t kernels);

 private:
  void judge(double seconds, uint32_t kernels);
  void toggle();

  bool alone_ = false, on_trial_ = false;
  Clock::time_point stamp_;
  // The current window, and what is still to be skipped before it.
  Clock::duration time_{}, warm_up_{};
  int laps_ = 0;
  int windows_to_trial_ = 2;
  // Seconds for an iteration in the settled mode: in its last window, and in the better of its last two.
  double last_ = std::numeric_limits<double>::infinity(), usual_ = 0;
};

}  // namespace keel
