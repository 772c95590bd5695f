#include "xla_ffi/runtime/profile.h"

#include <mutex>
#include <unordered_set>
#include <utility>

namespace keel {
namespace {

// Trace viewers give up at about this many, and a long loop would fill the memory.
constexpr size_t kMostSpans = 1'000'000;

struct Recorder final : Observer {
  void record(const Program& program, uint32_t call, int ordinal, Clock::time_point start,
              Clock::time_point end) override {
    const std::lock_guard lock(mutex);
    if (!active) return;
    if (profile.spans.size() == kMostSpans) {
      ++profile.dropped;
      return;
    }
    if (known.insert(&program).second) profile.programs.push_back(program.shared_from_this());
    profile.spans.push_back({&program, call, ordinal, start, end});
  }

  std::atomic<bool> active = false;
  std::mutex mutex;
  Profile profile;
  std::unordered_set<const Program*> known;
};

}  // namespace

void start_profile() { per_process<Recorder>().active = true; }

Profile stop_profile() {
  Recorder& recorder = per_process<Recorder>();
  const std::lock_guard lock(recorder.mutex);
  recorder.active = false;
  recorder.known.clear();
  return std::exchange(recorder.profile, {});
}

Observer* active_profile() {
  Recorder& recorder = per_process<Recorder>();
  return recorder.active.load(std::memory_order_relaxed) ? &recorder : nullptr;
}

}  // namespace keel
