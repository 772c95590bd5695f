#include "xla_ffi/runtime/pacer.h"

#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

using namespace std::chrono_literals;

// A loop of one kernel on a made-up clock. Gives the time that it took, over the least that it could have.
double slowdown(Pacer& pacer, Clock::duration shared, Clock::duration alone) {
  constexpr int kLaps = 100'000;
  Clock::time_point now;
  pacer.enter(now);
  for (int lap = 0; lap < kLaps; ++lap) pacer.lap(now += pacer.stays_alone() ? alone : shared, 1);
  return 1.0 * now.time_since_epoch().count() / kLaps / std::min(shared, alone).count();
}

void the_better_mode_is_found_also_when_it_changes() {
  Pacer pacer;
  CHECK(slowdown(pacer, 15us, 10us) < 1.03);
  CHECK(slowdown(pacer, 6us, 10us) < 1.03);
  CHECK(slowdown(pacer, 11us, 10us) < 1.03);
}

void a_large_kernel_is_never_tried_alone() {
  Pacer pacer;
  CHECK(slowdown(pacer, 200us, 3000us) == 1);
}

}  // namespace
}  // namespace keel

int main() {
  keel::the_better_mode_is_found_also_when_it_changes();
  keel::a_large_kernel_is_never_tried_alone();
}
