// Carries batches from the thread that pulls a loader to a sunk loop, and the steps' outputs back.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "xla_ffi/runtime/executor.h"

namespace keel {

// A ring of equal slots with one producer and one consumer, which serves launch after launch.
// A batch leaves it only when its step is whole, so what an interrupted launch did not finish is the next one's start.
class DataQueue {
 public:
  DataQueue(size_t batch_bytes, size_t output_bytes, size_t capacity);
  ~DataQueue();
  DataQueue(const DataQueue&) = delete;
  DataQueue& operator=(const DataQueue&) = delete;

  // What a program passes to the handlers. `find` throws if no queue has it.
  uint32_t key() const { return key_; }
  static DataQueue& find(uint32_t key);

  // The producer's side. Counts are of the current launch.
  void forget_launch() { first_ = head_.load(); }
  void begin_launch();
  // The slot that `push` will hand over. There must be room.
  std::span<std::byte> vacant_slot();
  void push();
  // Sleeps until half the ring is free, so that one wake-up serves many steps. False after the timeout.
  bool wait_for_room(std::chrono::duration<double> timeout);
  // Sleeps until every batch's step is whole.
  bool wait_until_drained(std::chrono::duration<double> timeout);
  // The launch ends after the batches that it has.
  void close();
  // The launch ends after the step that it is in.
  void stop();
  // Gives up the step that the launch is in, if that has not begun to write its state.
  void abandon_step();
  bool wait_until_ended(std::chrono::duration<double> timeout);
  bool has_room() const { return backlog() < capacity_ && !ended_; }
  size_t backlog() const { return tail_ - head_; }
  size_t pushed() const { return tail_ - first_; }
  size_t finished() const { return head_ - first_; }
  bool ended() const { return ended_; }
  // One record for each step. Only for when the launch has ended.
  std::span<const std::byte> outputs() const { return outputs_; }

  // The consumer's side. Given how many steps are whole, waits for the next batch. False ends the launch.
  // A step that `may_be_abandoned` must call `commit` before it writes its state.
  bool await_batch(size_t finished, bool may_be_abandoned);
  void commit();
  CancelFlag& cancel_flag() { return cancel_; }
  std::span<const std::byte> front() const;
  // Never allocates: a step cannot be allowed to fail once it has begun to write its state.
  void write_output(size_t offset, std::span<const std::byte> bytes);
  void end_launch(size_t finished);

 private:
  bool wait_for_backlog(size_t most, std::chrono::duration<double> timeout);

  const size_t batch_bytes_, output_bytes_, capacity_;
  const Block slots_;
  uint32_t key_;

  // Guards every change, and `outputs_`. The atomics are also read without it.
  std::mutex mutex_;
  std::condition_variable arrived_, drained_;
  // Batches ever pushed, ever finished, and finished before this launch.
  std::atomic<size_t> tail_ = 0, head_ = 0, first_ = 0;
  std::atomic<bool> closed_ = true, stopped_ = false, ended_ = true;
  size_t awaited_backlog_ = 0;
  bool may_be_abandoned_ = false;
  alignas(64) CancelFlag cancel_ = 0;
  std::vector<std::byte> outputs_;
};

}  // namespace keel
