#include "xla_ffi/runtime/crowding.h"

#include "xla_ffi/runtime/tuning.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

const Clock::time_point kStart = Clock::now() + std::chrono::hours(1);

void as_many_threads_are_given_up_as_cores_are_lost() {
  Crowding crowding(64);
  crowding.report(0.1, kStart);
  CHECK(crowding.width(kStart) == 64);
  for (int thread = 0; thread < 64; ++thread) crowding.report(0.5, kStart);
  CHECK(crowding.width(kStart) == 32);
  CHECK(crowding.width(kStart + tuning::kCrowdingWindow) == 64);
}

void a_neighbour_that_stays_is_seldom_disturbed() {
  Crowding crowding(2);
  int windows = 0, crowded = 0;
  for (Clock::time_point now = kStart; windows < 1000; now += tuning::kCrowdingWindow, ++windows) {
    if (crowding.width(now) == 1) continue;
    crowding.report(0.5, now);
    ++crowded;
  }
  CHECK(crowded > 0 && crowded < windows / 20);
}

}  // namespace
}  // namespace keel

int main() {
  keel::as_many_threads_are_given_up_as_cores_are_lost();
  keel::a_neighbour_that_stays_is_seldom_disturbed();
}
