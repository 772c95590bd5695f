// One parallel_for: its chunks in a share for each thread, and how threads claim them.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <exception>
#include <numeric>

#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {

class Job;

// Its thread takes from the front and thieves from the back, so that from one kernel to the next each thread works on
// the same part of the data, which its cache still holds. It has no constructor, so that unused ones cost nothing.
struct alignas(64) Share {
  struct Range {
    uint32_t begin, end;
  };

  // Part of what is left: few claims, small ones towards the end, and none that a slow core would take too long over.
  Range claim(uint32_t least, bool front) {
    const std::atomic_ref shared(range);
    Range left = shared.load(std::memory_order_relaxed);
    while (left.begin < left.end) {
      const uint32_t size = left.end - left.begin;
      const uint32_t taken = size / 2 < least ? size : std::max(size / tuning::kClaimDivisor, least);
      const uint32_t cut = front ? left.begin + taken : left.end - taken;
      const Range low{left.begin, cut}, high{cut, left.end};
      if (shared.compare_exchange_weak(left, front ? high : low, std::memory_order_relaxed)) return front ? low : high;
    }
    return {0, 0};
  }

  alignas(8) Range range;
  Job* job;
  // Setting it is a guest's last touch of the job.
  bool has_left;
};

// It lives on its owner's stack. Unless a chunk throws, guests write nothing but the shares that they claim from.
class Job {
 public:
  Job(int64_t chunks, int64_t grain, int count, ChunkFunction function, const void* closure)
      : count_(count),
        scale_(std::bit_width(static_cast<uint64_t>(chunks) >> 30)),
        least_(std::max<int64_t>(grain >> scale_, 1)),
        stride_(count * 5 / 8),
        chunks_(chunks),
        function_(function),
        closure_(closure) {
    while (std::gcd(stride_, count_) != 1) ++stride_;
    const int64_t units = ((chunks - 1) >> scale_) + 1;
    for (int64_t i = 0; i < count; ++i) {
      shares_[i] = {{static_cast<uint32_t>(units * i / count), static_cast<uint32_t>(units * (i + 1) / count)}, this};
    }
  }

  int count() const { return count_; }
  Share& share(int index) { return shares_[index]; }

  // Works through a share and then steals, until `patience` shares in a row have had nothing left. Victims lie far
  // apart, since neighbouring cores tend to be equally fast.
  template <typename Between>
  void work(const Share& own, int patience, const Between& between_claims) {
    try {
      int index = &own - shares_, misses = 0;
      for (int step = 0; step < count_ && misses++ < patience; ++step, index = (index + stride_) % count_) {
        for (Share::Range range; range = shares_[index].claim(least_, step == 0), range.end; misses = 0) {
          function_(closure_, int64_t{range.begin} << scale_, std::min(chunks_, int64_t{range.end} << scale_));
          between_claims();
        }
      }
    } catch (...) {
      if (!failed_.exchange(true)) failure_ = std::current_exception();
    }
  }

  // Once all guests have left.
  void rethrow() const {
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  // A share counts in units of 2^scale chunks.
  int count_, scale_;
  uint32_t least_;
  int stride_;
  int64_t chunks_;
  ChunkFunction function_;
  const void* closure_;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  Share shares_[tuning::kMostShares];
};

}  // namespace keel
