// What the parts of the executor share: a launch, and the running of its instructions.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <thread>

#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/ffi_api.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {

struct Launch {
  void fail(XLA_FFI_Error* error, uint32_t call, uint32_t previous) {
    std::unique_ptr<XLA_FFI_Error> owned(error);
    // Whatever goes wrong in a launch that is being cancelled is a consequence.
    if (cancel.exchange(1) != 0) return;
    failure = std::move(owned);
    failed_call = call;
    previous_call = previous;
  }

  CancelFlag& cancel;
  Observer* observer;
  std::span<const std::unique_ptr<Instance>> instances;
  // Counts the strands that run, are ready or wait for a future.
  TaskGroup strands;
  std::thread::id caller = std::this_thread::get_id();
  std::atomic<int64_t> id = 0;
  std::unique_ptr<XLA_FFI_Error> failure;
  uint32_t failed_call = kNoCall, previous_call = kNoCall;
};

// Where a block of a parallel region has got to. It never changes threads by itself.
struct Cursor {
  enum State { kRunning, kStopped, kFinished };

  Strand strand;
  State state = kRunning;
  // It stops at a meeting and, without this, before a call of Python.
  bool may_call_host = false;
  // What the tasks of a region inside it are part of.
  const TaskGroup* group = nullptr;
};

// Runs until the strand finishes, must wait, or the launch is cancelled. A block's strand is its cursor's.
void run_strand(Strand strand, Cursor* cursor = nullptr);

// Makes a call of a block and waits for its end. False if it has failed the launch.
bool complete_call(Instance& instance, uint32_t call, uint32_t previous);

// Runs all blocks, unless the launch is cancelled.
void run_region(Instance& instance, const Region& region, const TaskGroup& parent);

}  // namespace keel
