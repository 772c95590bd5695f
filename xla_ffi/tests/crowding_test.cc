#include "xla_ffi/runtime/crowding.h"

#include "xla_ffi/runtime/tuning.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

const Clock::time_point kStart = Clock::now() + std::chrono::hours(1);
const Clock::time_point kLongBefore = kStart - 10 * tuning::kCrowdingWindow;

void as_many_threads_are_given_up_as_cores_are_lost() {
  Crowding crowding(64);
  crowding.report(0.1, kLongBefore, kStart);
  CHECK(crowding.width(kStart) == 64);
  for (int thread = 0; thread < 64; ++thread) crowding.report(0.5, kLongBefore, kStart);
  CHECK(crowding.width(kStart) == 32);
  CHECK(crowding.width(kStart + tuning::kCrowdingWindow) == 64);
}

void a_neighbour_that_stays_is_seldom_disturbed() {
  Crowding crowding(2);
  int windows = 0, crowded = 0;
  for (Clock::time_point now = kStart; windows < 1000; now += tuning::kCrowdingWindow, ++windows) {
    if (crowding.width(now) == 1) continue;
    crowding.report(0.5, now - tuning::kCrowdingWindow, now);
    ++crowded;
  }
  CHECK(crowded > 0 && crowded < windows / 20);
}

void a_neighbour_that_runs_now_and_then_costs_no_thread() {
  Crowding crowding(2);
  for (int window = 0; window < 100; ++window) {
    const Clock::time_point now = kStart + window * tuning::kCrowdingWindow;
    crowding.report(window % 3 ? 0.5 : 0, now - tuning::kCrowdingWindow, now);
    CHECK(crowding.width(now) == 2);
  }
}

}  // namespace
}  // namespace keel

int main() {
  keel::as_many_threads_are_given_up_as_cores_are_lost();
  keel::a_neighbour_that_stays_is_seldom_disturbed();
  keel::a_neighbour_that_runs_now_and_then_costs_no_thread();
}
