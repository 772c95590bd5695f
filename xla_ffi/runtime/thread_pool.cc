#include "xla_ffi/runtime/thread_pool.h"

#include <algorithm>
#include <array>
#include <bit>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

std::atomic<int> requested_threads = 0;
// Workers count from 1, and every other thread is 0.
thread_local int thread_index = 0;

// One thread's part of a job. It takes from the front and thieves from the back, so that from one kernel to the next
// each thread works on the same part of the data, which its cache still holds.
class alignas(64) Share {
 public:
  struct Range {
    uint32_t begin, end;
  };

  void assign(Range range) { range_.store(range, std::memory_order_relaxed); }

  // Half of what is left: few claims, and small ones towards the end.
  std::optional<Range> claim(uint32_t least, bool front) {
    Range left = range_.load(std::memory_order_relaxed);
    while (left.begin < left.end) {
      const uint32_t size = left.end - left.begin;
      const uint32_t taken = size / 2 < least ? size : size / 2;
      const uint32_t cut = front ? left.begin + taken : left.end - taken;
      const Range low{left.begin, cut}, high{cut, left.end};
      if (range_.compare_exchange_weak(left, front ? high : low, std::memory_order_relaxed)) return front ? low : high;
    }
    return std::nullopt;
  }

 private:
  alignas(8) std::atomic<Range> range_;
};

// One parallel_for. Its owner waits only for threads that have entered, so a sleeping or slow worker delays nothing.
struct alignas(64) Job {
  static constexpr uint32_t kOwned = 1u << 31, kOpen = 1u << 30, kSeat = 1u << 15, kVisitors = kSeat - 1;

  static bool has_seat(uint32_t state) { return (state & kOpen) && (state & kVisitors) < (state / kSeat & kVisitors); }

  bool enter() {
    for (uint32_t seen = state.load(); has_seat(seen);) {
      if (state.compare_exchange_weak(seen, seen + 1)) return true;
    }
    return false;
  }

  void work() {
    const uint32_t own = thread_index % share_count;
    try {
      for (uint32_t step = 0, index = own; step < share_count; ++step, index = (index + 1) % share_count) {
        while (const auto range = shares[index].claim(least, index == own)) {
          function(closure, int64_t{range->begin} << scale, std::min(chunks, int64_t{range->end} << scale));
        }
      }
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  }

  // The two flags, the number of seats, and the number of visitors on them.
  std::atomic<uint32_t> state = 0;
  uint32_t share_count, least;
  // A share counts in units of 2^scale chunks.
  uint8_t scale;
  std::atomic<bool> failed = false;
  int64_t chunks;
  ChunkFunction function;
  const void* closure;
  std::exception_ptr failure;
  std::unique_ptr<Share[]> shares;
};

struct Task {
  TaskFunction function;
  void* data;
  TaskGroup* group;
  bool needs_owner = false;
};

struct Sleepers {
  std::atomic<int> count = 0;
  std::condition_variable condition;
};

class Pool {
 public:
  Pool() : threads_(requested_threads > 0 ? requested_threads.load() : usable_cores()) {
    for (Job& job : jobs_) job.shares = std::make_unique<Share[]>(threads_);
  }

  int threads() const { return threads_; }

  void run_chunks(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure) {
    Job* job = threads_ > 1 ? take_job() : nullptr;
    if (!job) return function(closure, 0, chunks);
    grain = std::max<int64_t>(grain, 1);
    job->scale = std::bit_width(static_cast<uint64_t>(chunks) >> 30);
    const int64_t units = ((chunks - 1) >> job->scale) + 1;
    const int64_t count = std::min<int64_t>(threads_, (chunks - 1) / grain + 1);
    job->share_count = count;
    job->least = std::max<int64_t>(grain >> job->scale, 1);
    job->chunks = chunks;
    job->function = function;
    job->closure = closure;
    for (int64_t i = 0; i < count; ++i) {
      job->shares[i].assign({static_cast<uint32_t>(units * i / count), static_cast<uint32_t>(units * (i + 1) / count)});
    }
    job->state.store(Job::kOwned | Job::kOpen | (count - 1) * Job::kSeat, std::memory_order_release);
    open_jobs_.fetch_or(bit(*job));
    wake(count - 1);

    job->work();
    withdraw(*job);
    if (job->state.fetch_and(~Job::kOpen) & Job::kVisitors) {
      const auto left = [&] { return (job->state.load() & Job::kVisitors) == 0; };
      idle(waiters_, left, [&] { return left(); });
    }
    std::exception_ptr failure;
    if (job->failed.load(std::memory_order_relaxed)) {
      failure = std::exchange(job->failure, nullptr);
      job->failed = false;
    }
    job->state.store(0, std::memory_order_release);
    if (failure) std::rethrow_exception(failure);
  }

  // With `needs_worker`, only if a worker is free for it: a worker inside a task may stay there for any time.
  bool post(const Task& task, bool needs_worker) {
    start_workers();
    {
      const std::lock_guard lock(task_lock_);
      if (needs_worker && static_cast<int>(tasks_.size()) >= workers_ - busy_workers_) return false;
      tasks_.push_back(task);
      ++task_count_;
    }
    task.needs_owner ? wake_waiters() : wake(1);
    return true;
  }

  // Serves one group until it is done, or all of them for ever.
  void serve(TaskGroup* group, bool is_owner) {
    const auto done = [&] { return group && group->done(); };
    while (!done()) {
      idle(
          group ? waiters_ : idle_workers_, [&] { return done() || run_task(group, is_owner) || visit_job(); },
          [&] { return done() || has_task(group, is_owner) || has_job(); });
    }
  }

  void wake_waiters() {
    if (waiters_.count.load() == 0) return;
    const std::lock_guard lock(sleep_mutex_);
    waiters_.condition.notify_all();
  }

 private:
  // A task is posted and taken within a microsecond, and a mutex would send the loser of that race to sleep.
  struct SpinLock {
    void lock() {
      for (int spins = 1; held.exchange(true, std::memory_order_acquire); ++spins) {
        spins % tuning::kSpinsPerYield ? relax() : std::this_thread::yield();
      }
    }
    void unlock() { held.store(false, std::memory_order_release); }
    std::atomic<bool> held = false;
  };

  uint32_t bit(const Job& job) const { return 1u << (&job - jobs_.data()); }

  void start_workers() {
    if (started_.load(std::memory_order_relaxed) || started_.exchange(true)) return;
    const auto main = [](void* data) {
      Pool& pool = *static_cast<Pool*>(data);
      const FloatMode mode(FloatMode::kFlush);
      thread_index = ++pool.last_index_;
      pool.serve(nullptr, false);
    };
    // A worker counts from here, since it is sure to come for what is posted before it runs.
    for (int i = 1; i < threads_; ++i) workers_ += start_thread("keel-worker", main, this);
  }

  Job* take_job() {
    start_workers();
    for (size_t i = 0; i < jobs_.size(); ++i) {
      Job& job = jobs_[(thread_index + i) % jobs_.size()];
      if (uint32_t unused = 0; job.state.compare_exchange_strong(unused, Job::kOwned)) return &job;
    }
    return nullptr;
  }

  void withdraw(const Job& job) {
    if (open_jobs_.load() & bit(job)) open_jobs_.fetch_and(~bit(job));
  }

  bool has_job() const {
    for (uint32_t open = open_jobs_.load(); open; open &= open - 1) {
      if (Job::has_seat(jobs_[std::countr_zero(open)].state.load())) return true;
    }
    return false;
  }

  bool visit_job() {
    for (uint32_t open = open_jobs_.load(); open; open &= open - 1) {
      Job& job = jobs_[std::countr_zero(open)];
      if (!job.enter()) continue;
      job.work();
      withdraw(job);
      job.state.fetch_sub(1);
      wake_waiters();
      return true;
    }
    return false;
  }

  std::deque<Task>::iterator find_task(TaskGroup* group, bool is_owner) {
    return std::ranges::find_if(
        tasks_, [&](const Task& task) { return (!group || task.group == group) && (is_owner || !task.needs_owner); });
  }

  bool has_task(TaskGroup* group, bool is_owner) {
    if (task_count_.load() == 0) return false;
    const std::lock_guard lock(task_lock_);
    return find_task(group, is_owner) != tasks_.end();
  }

  bool run_task(TaskGroup* group, bool is_owner) {
    if (task_count_.load() == 0) return false;
    std::unique_lock lock(task_lock_);
    const auto found = find_task(group, is_owner);
    if (found == tasks_.end()) return false;
    const Task task = *found;
    tasks_.erase(found);
    --task_count_;
    if (!group) ++busy_workers_;
    lock.unlock();
    task.function(task.data);
    if (!group) --busy_workers_;
    if (task.group) task.group->release();
    return true;
  }

  // Returns once `attempt` has succeeded. `worth_attempting` is its twin without effects.
  template <typename Attempt, typename Check>
  void idle(Sleepers& sleepers, const Attempt& attempt, const Check& worth_attempting) {
    constexpr Clock::time_point kUnset;
    Clock::time_point deadline = kUnset;
    for (int spins = 1; !attempt(); ++spins) {
      relax();
      if (spins % tuning::kSpinsPerYield) continue;
      if (deadline == kUnset) {
        deadline = Clock::now() + tuning::kSpinTime;
      } else if (Clock::now() < deadline) {
        std::this_thread::yield();
      } else {
        std::unique_lock lock(sleep_mutex_);
        ++sleepers.count;
        if (!worth_attempting()) sleepers.condition.wait(lock);
        --sleepers.count;
        deadline = kUnset;
        spins = 0;
      }
    }
  }

  void wake(int wanted) {
    wake_waiters();
    const int asleep = idle_workers_.count.load();
    if (asleep == 0) return;
    const int missing = wanted - (workers_ - busy_workers_ - asleep);
    // Those that are awake may be inside another job, so one more is woken in any case.
    const std::lock_guard lock(sleep_mutex_);
    if (missing >= asleep) return idle_workers_.condition.notify_all();
    for (int i = 0; i < std::max(missing, 1); ++i) idle_workers_.condition.notify_one();
  }

  const int threads_;
  std::atomic<bool> started_ = false;
  std::atomic<int> workers_ = 0, last_index_ = 0;
  std::array<Job, 32> jobs_;

  // All that an idle thread polls is in this cache line.
  alignas(64) std::atomic<uint32_t> open_jobs_ = 0;
  std::atomic<int> task_count_ = 0;

  alignas(64) SpinLock task_lock_;
  std::atomic<int> busy_workers_ = 0;
  std::deque<Task> tasks_;

  alignas(64) std::mutex sleep_mutex_;
  Sleepers idle_workers_, waiters_;
};

}  // namespace

int thread_count() { return per_process<Pool>().threads(); }

void set_thread_count(int count) { requested_threads = count; }

void run_chunks(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure) {
  per_process<Pool>().run_chunks(chunks, grain, function, closure);
}

void TaskGroup::post(TaskFunction function, void* data, bool needs_owner) {
  hold();
  per_process<Pool>().post({function, data, this, needs_owner}, false);
}

void TaskGroup::release() {
  // The group may be gone as soon as the count is zero.
  if (pending_.fetch_sub(1) == 1) per_process<Pool>().wake_waiters();
}

void TaskGroup::help() { per_process<Pool>().serve(this, true); }

void TaskGroup::assist() { per_process<Pool>().serve(this, false); }

void run_soon(TaskFunction function, void* data) {
  if (!per_process<Pool>().post({function, data, nullptr}, true)) function(data);
}

}  // namespace keel
