// Decides how many threads share a kernel while other processes want the same cores.
//
// A thread without a core holds up every join, and those that wait for it spin on cores that others could use. So the
// pool gives up as many threads as it has lost cores, and tries more again after a while. Results are the same.
#pragma once

#include <atomic>
#include <mutex>

#include "xla_ffi/runtime/system.h"

namespace keel {

class Crowding {
 public:
  explicit Crowding(int threads) : threads_(threads), width_(threads) {}

  // How many threads should work now. While that is all of them, it does not read the clock.
  int width() { return width_.load(std::memory_order_relaxed) == threads_ ? threads_ : width(Clock::now()); }
  int width(Clock::time_point now);
  // The calling thread has shared work. Now and then it looks how long it has been waiting for a core.
  void observe();
  // A thread has spent this part of the time since then waiting.
  void report(double lost, Clock::time_point since, Clock::time_point now);

 private:
  const int threads_;
  std::atomic<int> width_;
  std::atomic<Clock::time_point> widens_at_;

  std::mutex mutex_;
  // In cores, beyond the threads that have been given up for it.
  double lost_ = 0;
  bool is_holding_ = false;
  // The last two bound a time in all of which some thread was crowded.
  Clock::time_point widened_at_, crowded_from_, crowded_to_;
  Clock::duration hold_{};
};

}  // namespace keel
