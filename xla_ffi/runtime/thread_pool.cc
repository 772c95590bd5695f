// Each thread has a seat, and an idle one watches only the mailbox of its own. The owner of a job invites as many idle
// threads as it can use, withdraws the invitations that are still open when the chunks run out, and waits only for
// those who came. So no thread touches a line that all others write, and one that sleeps delays nothing.
#include "xla_ffi/runtime/thread_pool.h"

#include <algorithm>
#include <bitset>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "xla_ffi/runtime/crowding.h"
#include "xla_ffi/runtime/job.h"
#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/trace.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

std::atomic<int> requested_threads = 0;
std::atomic<bool> own_cores = false;
// Workers count from 1. Every other thread is 0, and one of those at a time takes that seat while it waits.
thread_local int thread_index = 0;

struct Bed {
  // Spins until `ready`, or else sleeps once. True if it came to that.
  template <typename Ready>
  bool pause(const Ready& ready) {
    Clock::time_point deadline = Clock::time_point::max();
    for (int spins = 1; !ready(); ++spins) {
      relax();
      if (spins % tuning::kSpinsPerYield) continue;
      const Clock::time_point now = Clock::now();
      if (spins == tuning::kSpinsPerYield) {
        deadline = now + tuning::kSpinTime;
      } else if (now < deadline) {
        std::this_thread::yield();
      } else {
        std::unique_lock lock(mutex);
        is_taken = true;
        if (!ready()) condition.wait(lock);
        return true;
      }
    }
    return false;
  }

  // True if somebody may have been asleep.
  bool ring() {
    if (!is_taken.load() || !is_taken.exchange(false)) return false;
    std::unique_lock{mutex}.unlock();
    condition.notify_all();
    return true;
  }

  std::atomic<bool> is_taken = false;
  std::mutex mutex;
  std::condition_variable condition;
};

// Any larger value is the address of the share that the thread is invited to. One that waits for a group takes only
// such invitations.
enum Mail : uintptr_t { kBusy, kIdle, kWaiting, kReserved, kErrand };

struct alignas(128) Seat {
  // The system likes to put a thread on the core of the one that wakes it, and takes many milliseconds to part them.
  // Meanwhile they would look crowded. So this rings, and sees to it that the worker goes on elsewhere.
  bool send_elsewhere() {
    core.store(-1, std::memory_order_relaxed);
    if (!thread.load() || is_being_moved.exchange(true)) return bed.ring();
    const bool has_rung = (KeptAway(thread), bed.ring());
    is_being_moved = false;
    return has_rung;
  }

  // True if it may have been asleep.
  bool wake() { return bed.is_taken.load() && send_elsewhere(); }

  std::atomic<uintptr_t> mail = kBusy;
  // A worker's, and where it was when it last became idle.
  std::atomic<int> thread = 0, core = -1;
  std::atomic<bool> is_being_moved = false;
  // It should look at the queue of tasks.
  std::atomic<bool> is_nudged = false;
  TaskFunction errand;
  void* errand_data;
  Bed bed;
};

struct Invitation {
  Seat* seat;
  Share* share;
  uintptr_t previous;
};

struct Posted {
  TaskFunction function;
  void* data;
  TaskGroup* group;
  bool needs_owner;
};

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

void run_traced(int64_t chunks, int64_t grains, ChunkFunction function, const void* closure) {
  const int64_t size = (chunks - 1) / std::min<int64_t>(grains, tuning::kMostShares) + 1;
  mark(Mark::kFork, tuning::kMostShares);
  for (int64_t begin = 0; begin < chunks; begin += size) {
    function(closure, begin, std::min(begin + size, chunks));
    mark(Mark::kPiece);
  }
  mark(Mark::kJoin);
}

class Pool {
 public:
  Pool()
      : threads_(requested_threads > 0 ? requested_threads.load() : usable_cores()),
        seats_(own_cores ? threads_ : std::min(threads_, allowed_cores())),
        crowding_(seats_.size()) {}

  int threads() const { return threads_; }
  int seats() const { return seats_.size(); }
  bool has_workers() const { return seats_.size() > 1; }

  void run_chunks(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure) {
    grain = std::max<int64_t>(grain, 1);
    const int64_t grains = (chunks - 1) / grain + 1;
    if (trace) return run_traced(chunks, grains, function, closure);
    start_workers();
    if (!has_workers()) return function(closure, 0, chunks);
    if (grains > tuning::kShortJobGrains || is_anyone_free()) return share(chunks, grain, function, closure);
    if (grains < 4 || crowding_.width() == 1) return function(closure, 0, chunks);
    // A long job goes piece by piece even so, since a thread may become free for it. Few grains may be long ones, as a
    // sort's rows are, so its first part is timed.
    const int64_t first = std::max(grain, chunks / 8);
    const Clock::time_point start = Clock::now();
    function(closure, 0, first);
    if (Clock::now() - start < tuning::kShortPartTime) return function(closure, first, chunks);
    const auto rest = [=](int64_t begin, int64_t end) { function(closure, first + begin, first + end); };
    const auto call = [](const void* body, int64_t begin, int64_t end) {
      (*static_cast<decltype(&rest)>(body))(begin, end);
    };
    share(chunks - first, grain, call, &rest);
  }

  void share(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure) {
    const int64_t grains = (chunks - 1) / grain + 1;
    Job job(chunks, grain, std::min<int64_t>({std::ssize(seats_), grains, tuning::kMostShares}), function, closure);
    Guests guests;
    guests.taken[thread_index % job.count()] = true;
    invite(job, guests);
    job.work(job.share(thread_index % job.count()), job.count(), [&] { invite(job, guests); });
    for (const Invitation& invitation : std::span(guests.list, guests.count)) dismiss(invitation);
    if (guests.count) observe();
    job.rethrow();
  }

  void post(const Posted& task, bool is_long) {
    start_workers();
    {
      const std::lock_guard lock(task_lock_);
      tasks_.push_back(task);
      ++(task.needs_owner ? owners_tasks_ : common_tasks_);
    }
    wake_waiters();
    if (task.needs_owner) return;
    // Nobody spins while a long task waits for a core, so crowding does it no harm.
    for (Seat& seat : std::span(seats_).first(is_long ? seats_.size() : crowding_.width())) {
      if (seat.mail.load() != kIdle || seat.is_nudged.exchange(true)) continue;
      seat.wake();
      return;
    }
  }

  bool send_errand(TaskFunction function, void* data) {
    start_workers();
    for (Seat& seat : std::span(seats_).first(crowding_.width())) {
      uintptr_t idle = kIdle;
      if (seat.mail.load() != kIdle || !seat.mail.compare_exchange_strong(idle, kReserved)) continue;
      seat.errand = function;
      seat.errand_data = data;
      seat.mail = kErrand;
      seat.wake();
      return true;
    }
    return false;
  }

  void serve(TaskGroup& group, bool is_owner) {
    const auto ready = [&] { return group.done() || has_task(&group, is_owner); };
    while (!group.done()) {
      if (run_task(&group, is_owner)) continue;
      if (thread_index == 0 && is_first_seat_taken_.exchange(true)) {
        waiters_.pause(ready);
        continue;
      }
      seats_[thread_index].mail = kWaiting;
      idle(seats_[thread_index], kWaiting, ready);
      if (thread_index == 0) is_first_seat_taken_ = false;
    }
  }

  void run_posted(TaskGroup& group) {
    while (run_task(&group, false)) continue;
  }

  void wake_waiters() { waiters_.ring(); }

 private:
  struct Guests {
    int count = 0;
    std::bitset<tuning::kMostShares> taken;
    Invitation list[tuning::kMostShares];
  };

  static bool is_free(uintptr_t mail) { return mail == kIdle || mail == kWaiting; }

  bool is_anyone_free() {
    const auto seats = std::span(seats_).first(crowding_.width());
    return seats.size() > 1 && std::ranges::any_of(seats, [](Seat& seat) { return is_free(seat.mail.load()); });
  }

  void observe() {
    if (!own_cores.load(std::memory_order_relaxed)) crowding_.observe();
  }

  void start_workers() {
    if (started_.load(std::memory_order_relaxed) || started_.exchange(true)) return;
    const auto main = [](void* seat) { per_process<Pool>().work(*static_cast<Seat*>(seat)); };
    for (Seat& seat : std::span(seats_).subspan(1)) {
      // It is sure to read its mail, so it can be invited before it runs.
      if (start_thread("keel-worker", main, &seat)) seat.mail = kIdle;
      seat.is_nudged = true;
      seat.bed.ring();
    }
  }

  [[noreturn]] void work(Seat& seat) {
    const FloatMode mode(FloatMode::kFlush);
    thread_index = &seat - seats_.data();
    seat.thread = current_thread();
    const auto is_nudged = [&] { return seat.is_nudged.load(); };
    while (!is_nudged()) seat.bed.pause(is_nudged);
    for (;; open(seat, kIdle)) {
      idle(seat, kIdle, is_nudged);
      seat.is_nudged = false;
      while (run_task(nullptr, false)) continue;
    }
  }

  // Whoever posts a task after this sees the open seat, and one that was posted before is seen here.
  void open(Seat& seat, Mail vacant) {
    seat.mail = vacant;
    if (vacant == kIdle && common_tasks_.load()) seat.is_nudged = true;
  }

  // Answers the mail of an open seat until `ready`, and then closes it.
  template <typename Ready>
  void idle(Seat& seat, Mail vacant, const Ready& ready) {
    for (;;) {
      seat.core.store(current_core(), std::memory_order_relaxed);
      if ((vacant == kIdle ? seat.bed : waiters_).pause([&] { return seat.mail.load() != vacant || ready(); })) {
        seat.bed.is_taken = false;
        if (vacant == kIdle) wake_invited();
      }
      uintptr_t mail = seat.mail.load();
      if (mail == kReserved || (mail == vacant && !ready())) continue;
      if (!seat.mail.compare_exchange_strong(mail, kBusy)) continue;
      if (mail == vacant) return;
      if (mail == kErrand) {
        seat.errand(seat.errand_data);
        open(seat, vacant);
        continue;
      }
      Share& share = *reinterpret_cast<Share*>(mail);
      share.job->work(share, tuning::kThiefPatience, [] {});
      // First, so that the owner's next job finds it free.
      open(seat, vacant);
      std::atomic_ref(share.has_left) = true;
      wake_waiters();
      observe();
    }
  }

  // Where it can, a seat gets the same share of every job.
  void invite(Job& job, Guests& guests) {
    const int before = guests.count, count = job.count();
    if (before + 1 == count) return;
    const int width = crowding_.width(), first = thread_index / count * count, most = std::min(count, width) - 1;
    for (int step = 0; step <= most; ++step) __builtin_prefetch(&seats_[(first + step) % width], 1);
    bool has_sleepers = false;
    for (int step = 0; step < width && guests.count < most; ++step) {
      const int position = (first + step) % width;
      Seat& seat = seats_[position];
      uintptr_t mail = seat.mail.load();
      if (!is_free(mail)) continue;
      int index = position % count;
      while (guests.taken[index]) index = (index + 1) % count;
      if (!seat.mail.compare_exchange_strong(mail, reinterpret_cast<uintptr_t>(&job.share(index)))) continue;
      guests.taken[index] = true;
      guests.list[guests.count++] = {&seat, &job.share(index), mail};
      if (seat.bed.is_taken.load()) {
        has_sleepers = true;
      } else if (!own_cores.load(std::memory_order_relaxed) &&
                 seat.core.load(std::memory_order_relaxed) == current_core()) {
        seat.send_elsewhere();
      }
      if (mail == kWaiting) wake_waiters();
    }
    if (has_sleepers) wake_invited();
  }

  // A system call for each would hold the owner up, so every thread that wakes passes it on to two more.
  void wake_invited() {
    int woken = 0;
    for (Seat& seat : seats_) {
      if (seat.mail.load() > kErrand && seat.wake() && ++woken == 2) return;
    }
  }

  void dismiss(const Invitation& invitation) {
    const auto has_left = [&] { return std::atomic_ref(invitation.share->has_left).load(); };
    Seat& seat = *invitation.seat;
    uintptr_t unread = reinterpret_cast<uintptr_t>(invitation.share);
    if (seat.mail.load() == unread && seat.mail.compare_exchange_strong(unread, invitation.previous)) {
      // A task that was posted meanwhile has passed this seat by.
      if (invitation.previous == kIdle && common_tasks_.load() && !seat.is_nudged.exchange(true)) seat.wake();
      return;
    }
    while (!has_left()) waiters_.pause(has_left);
  }

  std::deque<Posted>::iterator find_task(TaskGroup* group, bool is_owner) {
    return std::ranges::find_if(tasks_, [&](const Posted& task) {
      return task.needs_owner ? is_owner && task.group == group : !group || task.group->is_within(group);
    });
  }

  bool may_have_task(bool is_owner) const { return common_tasks_.load() || (is_owner && owners_tasks_.load()); }

  bool has_task(TaskGroup* group, bool is_owner) {
    if (!may_have_task(is_owner)) return false;
    const std::lock_guard lock(task_lock_);
    return find_task(group, is_owner) != tasks_.end();
  }

  bool run_task(TaskGroup* group, bool is_owner) {
    if (!may_have_task(is_owner)) return false;
    std::unique_lock lock(task_lock_);
    const auto found = find_task(group, is_owner);
    if (found == tasks_.end()) return false;
    const Posted task = *found;
    tasks_.erase(found);
    --(task.needs_owner ? owners_tasks_ : common_tasks_);
    lock.unlock();
    task.function(task.data);
    task.group->release();
    return true;
  }

  const int threads_;
  std::vector<Seat> seats_;
  std::atomic<bool> started_ = false;
  Crowding crowding_;

  // Kernels only read these two lines.
  alignas(64) std::atomic<int> common_tasks_ = 0;
  std::atomic<int> owners_tasks_ = 0;
  alignas(64) Bed waiters_;

  alignas(64) SpinLock task_lock_;
  std::atomic<bool> is_first_seat_taken_ = false;
  std::deque<Posted> tasks_;
};

}  // namespace

int thread_count() { return per_process<Pool>().threads(); }

int sharing_threads() { return trace ? thread_count() : per_process<Pool>().seats(); }

bool has_workers() { return per_process<Pool>().has_workers(); }

void set_thread_count(int count, bool has_own_cores) {
  requested_threads = count;
  own_cores = has_own_cores;
}

void run_chunks(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure) {
  per_process<Pool>().run_chunks(chunks, grain, function, closure);
}

void TaskGroup::post(TaskFunction function, void* data, bool needs_owner) {
  hold();
  per_process<Pool>().post({function, data, this, needs_owner}, parent_ != nullptr);
}

void TaskGroup::release() {
  // The group may be gone as soon as the count is zero.
  if (pending_.fetch_sub(1) == 1) per_process<Pool>().wake_waiters();
}

void TaskGroup::help() { per_process<Pool>().serve(*this, true); }

void TaskGroup::assist() { per_process<Pool>().serve(*this, false); }

void TaskGroup::run_posted() { per_process<Pool>().run_posted(*this); }

void run_soon(TaskFunction function, void* data) {
  if (!per_process<Pool>().send_errand(function, data)) function(data);
}

}  // namespace keel
