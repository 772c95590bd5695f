// The end of a launch or a transfer.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "plugin/pjrt_types.h"
#include "xla_ffi/runtime/error.h"

namespace keel {

class Outcome {
 public:
  // Gets the error, or null.
  using Listener = std::function<void(const Error*)>;

  Outcome();

  void set(std::optional<Error> error);
  bool is_known() const { return known_.load(std::memory_order_acquire) || is_orphan(); }
  void wait();
  // Waits, and throws the error if there is one.
  void check();
  // Calls the listener now, or later on the thread that sets the outcome.
  void listen(Listener listener);

 private:
  // In a child of fork, nothing will ever set what was pending in the parent.
  bool is_orphan() const;
  const Error* error() const;

  const void* process_;
  std::atomic<bool> known_ = false;
  std::optional<Error> error_;
  std::mutex mutex_;
  std::condition_variable condition_;
  std::vector<Listener> listeners_;
};

// A null outcome stands for a success that is already known.
pjrt::Event* make_event(std::shared_ptr<Outcome> outcome);

}  // namespace keel
