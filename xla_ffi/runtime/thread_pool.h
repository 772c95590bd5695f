// The one thread pool. It runs the chunks of kernels, and whole tasks such as the streams of a launch.
#pragma once

#include <atomic>
#include <cstdint>

namespace keel {

// For how many threads work is planned, the calling one included. No more compute at once than there are cores.
int thread_count();
// Whether any thread but the calling one computes.
bool has_workers();
// Overrides the number of usable cores. It has no effect once the pool has started. Tests may also claim to have a
// core for each thread, which no other process ever wants.
void set_thread_count(int count, bool has_own_cores = false);

using ChunkFunction = void (*)(const void* closure, int64_t begin, int64_t end);
void run_chunks(int64_t chunks, int64_t grain, ChunkFunction function, const void* closure);

// Calls `body(begin, end)` on ranges that together are [0, chunks), about `grain` or more at a time, on the calling
// thread and whichever others are free. If a call throws, so does this.
template <typename Body>
void parallel_for(int64_t chunks, int64_t grain, const Body& body) {
  if (chunks <= grain) {
    if (chunks > 0) body(int64_t{0}, chunks);
    return;
  }
  run_chunks(
      chunks, grain,
      [](const void* closure, int64_t begin, int64_t end) { (*static_cast<const Body*>(closure))(begin, end); }, &body);
}

using TaskFunction = void (*)(void* data);

// Tasks that one thread waits for. That thread runs them too, so they finish even if no worker is ever free.
class TaskGroup {
 public:
  TaskGroup() = default;
  // For long tasks that are part of another group's work. Whoever waits for that group runs them too.
  explicit TaskGroup(const TaskGroup* parent) : parent_(parent) {}

  // Only the group's owner, one of its tasks or the keeper of a hold may post or hold.
  void post(TaskFunction function, void* data, bool needs_owner = false);
  // Keeps `wait` from returning until the matching `release`.
  void hold() { pending_.fetch_add(1, std::memory_order_relaxed); }
  void release();
  void wait() {
    if (!done()) help();
  }
  // Another thread runs the tasks too, but for those that need the owner, until none is left.
  void assist();
  // Runs those of its tasks that nobody has taken yet, but for those that need the owner.
  void run_posted();
  bool done() const { return pending_.load() == 0; }
  bool is_within(const TaskGroup* other) const { return this == other || (parent_ && parent_->is_within(other)); }

 private:
  void help();

  const TaskGroup* const parent_ = nullptr;
  std::atomic<int> pending_ = 0;
};

// Runs the task on a worker if one is idle, and otherwise at once. The caller may block until it is done.
void run_soon(TaskFunction function, void* data);

}  // namespace keel
