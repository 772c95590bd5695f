// Decides where a launch runs: a short one on the caller's thread, a long one from a queue while the caller goes on.
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "plugin/keyboard.h"
#include "plugin/submission.h"
#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

// Busy-waits for up to `limit`.
template <typename Condition>
void spin_until(Clock::duration limit, const Condition& condition) {
  const Clock::time_point deadline = Clock::now() + limit;
  for (int spins = 1; !condition(); ++spins) {
    relax();
    if (spins % tuning::kSpinsPerYield) continue;
    if (Clock::now() > deadline) return;
    std::this_thread::yield();
  }
}

// Launches run in the order of their submission. So the oldest of all is at the head of its queue, and waits for
// nothing.
class Queue {
 public:
  bool is_idle() const { return size_.load() == 0; }

  // Null if there is no thread to run it.
  std::shared_ptr<Outcome> push(std::unique_ptr<Submission>& submission, const pjrt::LoadedExecutable_Execute& args) {
    std::unique_lock lock(mutex_);
    if (!started_) started_ = start_thread("keel-launcher", [](void* self) { static_cast<Queue*>(self)->run(); }, this);
    if (!started_ || closed_) return nullptr;
    // Under the lock, so that nobody can queue a use of the results ahead of the launch that makes them.
    std::shared_ptr<Outcome> outcome = submission->promise(args);
    entries_.push_back({std::move(submission), outcome});
    ++size_;
    filled_.notify_one();
    return outcome;
  }

  void wait_for_room() {
    if (size_.load() < tuning::kQueueDepth) return;
    host().unlocked([&] {
      std::unique_lock lock(mutex_);
      emptied_.wait(lock, [&] { return size_ < tuning::kQueueDepth; });
    });
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    for (Entry& entry : entries_) entry.submission->cancel();
  }

  void await_end() {
    std::unique_lock lock(mutex_);
    emptied_.wait(lock, [&] { return entries_.empty() && !retiring_; });
  }

 private:
  struct Entry {
    std::unique_ptr<Submission> submission;
    std::shared_ptr<Outcome> outcome;
  };

  void run() {
    for (;;) {
      std::unique_lock lock(mutex_);
      filled_.wait(lock, [&] { return !entries_.empty(); });
      Submission& submission = *entries_.front().submission;
      lock.unlock();
      const bool was_brief = finish(submission, submission.run_later());
      // Waking this thread would take longer than the next launch of that kind.
      if (was_brief) spin_until(tuning::kBriefTime, [&] { return !is_idle(); });
    }
  }

  bool finish(const Submission& submission, std::optional<Error> failure) {
    const bool was_brief = std::chrono::duration<double>(submission.loaded().seconds) < tuning::kBriefTime;
    std::unique_lock lock(mutex_);
    Entry entry = std::move(entries_.front());
    entries_.pop_front();
    --size_;
    retiring_ = true;
    lock.unlock();
    // Each of these may need the interpreter, so the process must not end before they are done.
    entry.outcome->set(std::move(failure));
    failure.reset();
    entry = {};
    lock.lock();
    retiring_ = false;
    emptied_.notify_all();
    return was_brief;
  }

  std::mutex mutex_;
  std::condition_variable filled_, emptied_;
  // The first may be running.
  std::deque<Entry> entries_;
  std::atomic<size_t> size_ = 0;
  bool started_ = false, closed_ = false, retiring_ = false;
};

// One for each device. A launch on several goes to the queue of its first.
class Queues {
 public:
  Queue& of(const pjrt::Device& device) {
    const std::lock_guard lock(mutex_);
    return queues_[device.id];
  }

  // For each of these devices, or of all if there is none, its last queued launch with effects, unless that has ended.
  std::vector<std::shared_ptr<Outcome>> pending_effects(std::span<pjrt::Device* const> devices) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<Outcome>> pending;
    for (const auto& [id, outcome] : last_effects_) {
      const bool is_wanted = devices.empty() || std::ranges::count(devices, id, &pjrt::Device::id);
      if (is_wanted && !outcome->is_known()) pending.push_back(outcome);
    }
    return pending;
  }

  void note_effect(std::span<pjrt::Device* const> devices, const std::shared_ptr<Outcome>& outcome) {
    const std::lock_guard lock(mutex_);
    for (const pjrt::Device* device : devices) last_effects_[device->id] = outcome;
  }

  void close() {
    std::vector<Queue*> all;
    {
      const std::lock_guard lock(mutex_);
      for (auto& [id, queue] : queues_) all.push_back(&queue);
    }
    for (Queue* queue : all) queue->close();
    for (Queue* queue : all) queue->await_end();
  }

 private:
  std::mutex mutex_;
  std::map<int, Queue> queues_;
  std::map<int, std::shared_ptr<Outcome>> last_effects_;
};

bool runs_inline(const Submission& submission, const Queue& queue) {
  const Program& program = *submission.loaded().program;
  // Callbacks run on the caller's thread. So the queue never waits for Python, and a callback may use it freely.
  if (program.calls_host) return true;
  if (!submission.can_start()) return false;
  // A donated array can be updated in place once its earlier readers are done.
  if (!queue.is_idle() && submission.donors_are_shared()) return false;
  return std::isfinite(program.estimated_seconds) && submission.loaded().seconds < tuning::kInlineSeconds;
}

// In `state = step(state)` only an error from the call itself leaves the caller its state. Behind other launches, which
// hold memory of their own, only a program's first launch is tried out.
bool is_safe_to_queue(Submission& submission, Queue& queue) {
  const Program& program = *submission.loaded().program;
  check_fits(program);
  if (!submission.takes_donations() || (program.has_run && !queue.is_idle()) || submission.would_start()) return true;
  host().unlocked([&] { queue.await_end(); });
  return false;
}

// jaxlib crashes if a daemon thread asks for the lock of an interpreter that is ending, so such a call never returns.
struct StayAtExit {
  ~StayAtExit() {
    while (!host().is_alive && std::this_thread::get_id() != host().last_thread) pause();
  }
};

void dispatch(const pjrt::LoadedExecutable_Execute& args) {
  const StayAtExit stay;
  // All its devices are in other processes.
  if (args.executable->loaded->placement.empty()) return;
  auto submission = std::make_unique<Submission>(args);
  const Program& program = *submission->loaded().program;
  const std::span devices = submission->devices();
  std::optional<InterruptShield> shield;
  if (submission->takes_donations()) shield.emplace();
  Queues& queues = per_process<Queues>();
  Queue& queue = queues.of(*devices[0]);
  // A launch may pass earlier ones, but effects on one device keep their order.
  if (submission->has_effects()) {
    for (auto& earlier : queues.pending_effects(devices)) submission->follow(std::move(earlier));
  }
  if (!runs_inline(*submission, queue) && is_safe_to_queue(*submission, queue)) {
    const bool is_brief = std::chrono::duration<double>(submission->loaded().seconds) < tuning::kBriefTime;
    const bool is_next = queue.is_idle(), has_effects = submission->has_effects();
    if (const std::shared_ptr<Outcome> outcome = queue.push(submission, args)) {
      if (has_effects) queues.note_effect(devices, outcome);
      // A loop that ended quickly last time will likely do so again, sooner than the caller could sleep and wake.
      if (is_brief && is_next) spin_until(tuning::kBriefTime, [&] { return outcome->is_known(); });
      return queue.wait_for_room();
    }
  }
  if (!program.calls_host) return submission->run_now(args);
  host().unlocked([&] { submission->run_now(args); });
}

}  // namespace

void await_queued_effects() {
  for (const auto& outcome : per_process<Queues>().pending_effects({})) outcome->wait();
}

void drain_launches() {
  await_queued_effects();
  per_process<Queues>().close();
}

void pjrt::define_dispatch(Table& table) {
  table.define([](LoadedExecutable_Execute& args) { dispatch(args); });
}

}  // namespace keel
