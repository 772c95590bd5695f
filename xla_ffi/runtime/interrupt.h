// Turns an interrupt, such as Ctrl-C, into the cancellation of the launches that outlast it.
#pragma once

#include <atomic>
#include <cstdint>
#include <list>

#include "xla_ffi/runtime/executor.h"

namespace keel {

// Safe in a signal handler. Each launch that is watched now is cancelled if it runs on for the grace period.
void interrupt();

// `arm` is called whenever a watch begins, to make sure that interrupts reach `interrupt`.
void set_interrupt_source(void (*arm)());

// The cancel flag of one launch, from its submission to its end.
class Watch {
 public:
  // A launch that is sure to be short is not watched, which saves a system call.
  explicit Watch(const Program& program);
  Watch(const Watch&) = delete;
  ~Watch();

  // The launch begins to run.
  CancelFlag& start();
  void cancel() { flag_ = 1; }

 private:
  friend class Watchdog;

  alignas(64) CancelFlag flag_ = 0;
  class Watchdog* watchdog_ = nullptr;
  std::list<Watch*>::iterator entry_;
  // How many interrupts came before the submission.
  uint32_t interrupts_ = 0;
  std::atomic<bool> started_ = false;
  Clock::time_point deadline_ = Clock::time_point::max();
};

}  // namespace keel
