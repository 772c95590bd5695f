#include "xla_ffi/runtime/interrupt.h"

#include <mutex>
#include <thread>

#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

std::atomic<uint32_t> interrupt_count = 0;
std::atomic<Doorbell*> doorbell = nullptr;
std::atomic<void (*)()> interrupt_source = nullptr;

}  // namespace

class Watchdog {
 public:
  void add(Watch& watch) {
    const std::lock_guard lock(mutex_);
    if (!started_) {
      doorbell = bell_ = bell_ ? bell_ : new_doorbell();
      started_ = start_thread("keel-watchdog", [](void* self) { static_cast<Watchdog*>(self)->run(); }, this);
    }
    watch.interrupts_ = interrupt_count;
    watch.entry_ = watches_.insert(watches_.end(), &watch);
  }

  void remove(Watch& watch) {
    const std::lock_guard lock(mutex_);
    watches_.erase(watch.entry_);
  }

 private:
  void run() {
    for (;;) {
      await(*bell_);
      while (cancel_overdue()) std::this_thread::sleep_for(tuning::kInterruptGrace / 50);
    }
  }

  // True while an interrupted launch is left. One that was still queued gets its grace from its own start.
  bool cancel_overdue() {
    const std::lock_guard lock(mutex_);
    const Clock::time_point now = Clock::now();
    bool any = false;
    for (Watch* watch : watches_) {
      if (watch->interrupts_ == interrupt_count || watch->flag_) continue;
      any = true;
      if (watch->started_) watch->deadline_ = std::min(watch->deadline_, now + tuning::kInterruptGrace);
      if (now >= watch->deadline_) watch->cancel();
    }
    return any;
  }

  std::mutex mutex_;
  std::list<Watch*> watches_;
  Doorbell* bell_ = nullptr;
  bool started_ = false;
};

void interrupt() {
  ++interrupt_count;
  if (Doorbell* bell = doorbell) ring(*bell);
}

void set_interrupt_source(void (*arm)()) { interrupt_source = arm; }

Watch::Watch(const Program& program) {
  if (program.estimated_seconds < tuning::kUnwatchedSeconds && program.imports.handlers.empty()) return;
  if (const auto arm = interrupt_source.load()) arm();
  watchdog_ = &per_process<Watchdog>();
  watchdog_->add(*this);
}

Watch::~Watch() {
  if (watchdog_) watchdog_->remove(*this);
}

CancelFlag& Watch::start() {
  started_.store(true, std::memory_order_relaxed);
  return flag_;
}

}  // namespace keel
