#include "xla_ffi/runtime/crowding.h"

#include <algorithm>
#include <utility>

#include "xla_ffi/runtime/tuning.h"

namespace keel {

int Crowding::width(Clock::time_point now) {
  if (width_.load(std::memory_order_relaxed) == threads_) return threads_;
  if (now >= widens_at_.load(std::memory_order_relaxed) && mutex_.try_lock()) {
    const std::lock_guard lock(mutex_, std::adopt_lock);
    width_ = std::min(threads_, 2 * width_);
    widened_at_ = now;
    widens_at_ = now + 2 * tuning::kCrowdingWindow;
    lost_ = 0;
    is_holding_ = false;
  }
  return width_.load(std::memory_order_relaxed);
}

void Crowding::observe() {
  thread_local Clock::time_point looked;
  thread_local Clock::duration waited;
  const Clock::time_point now = Clock::now();
  if (now - looked < tuning::kCrowdingWindow) return;
  const Clock::duration total = time_without_core();
  const std::chrono::duration<double> lost = total - std::exchange(waited, total);
  report(lost / (now - looked), looked, now);
  looked = now;
}

void Crowding::report(double lost, Clock::time_point since, Clock::time_point now) {
  if (lost < tuning::kCrowdedShare) return;
  const std::lock_guard lock(mutex_);
  if (since > std::exchange(crowded_to_, now)) crowded_from_ = since;
  const bool is_still_crowded = now - widened_at_ < 8 * tuning::kCrowdingWindow;
  // Any machine has something that takes a time slice or two now and then.
  if (!is_still_crowded && now - crowded_from_ < 4 * tuning::kCrowdingWindow) return;
  for (lost_ += std::min(lost, 1.0); lost_ >= tuning::kCrowdedShare; --lost_) width_ = std::max(width_ - 1, 1);
  if (std::exchange(is_holding_, true)) return;
  hold_ = is_still_crowded ? std::min<Clock::duration>(4 * hold_, tuning::kLongestHold) : tuning::kCrowdingWindow;
  widens_at_ = now + hold_;
}

}  // namespace keel
