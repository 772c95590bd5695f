#include "xla_ffi/runtime/data_queue.h"

#include <algorithm>
#include <thread>
#include <unordered_map>

#include "xla_ffi/runtime/error.h"

namespace keel {
namespace {

// A loader in Python takes microseconds for a batch, and waking a thread takes tens of them.
constexpr std::chrono::microseconds kSpinTime{50};

struct Registry {
  std::mutex mutex;
  std::unordered_map<uint32_t, DataQueue*> queues;
  uint32_t last_key = 0;
};

Registry& registry() {
  // Never destroyed: Python may drop a queue after static destructors have run.
  static Registry& instance = *std::make_unique<Registry>().release();
  return instance;
}

}  // namespace

DataQueue::DataQueue(size_t batch_bytes, size_t output_bytes, size_t capacity)
    : batch_bytes_(batch_bytes),
      output_bytes_(output_bytes),
      capacity_(capacity),
      slots_(Allocator::shared().allocate(batch_bytes * capacity)) {
  const std::lock_guard lock(registry().mutex);
  key_ = ++registry().last_key;
  registry().queues[key_] = this;
}

DataQueue::~DataQueue() {
  const std::lock_guard lock(registry().mutex);
  registry().queues.erase(key_);
}

DataQueue& DataQueue::find(uint32_t key) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().queues.find(key);
  if (found == registry().queues.end()) throw Error(Code::kFailedPrecondition, "No sunk loop has this data queue.");
  return *found->second;
}

void DataQueue::begin_launch() {
  const std::lock_guard lock(mutex_);
  first_ = head_.load();
  outputs_.resize(pushed() * output_bytes_);
  closed_ = stopped_ = ended_ = may_be_abandoned_ = false;
  cancel_ = 0;
}

std::span<std::byte> DataQueue::vacant_slot() {
  if (tail_ - head_ == capacity_) throw Error(Code::kFailedPrecondition, "The data queue is full.");
  return {slots_.data() + tail_ % capacity_ * batch_bytes_, batch_bytes_};
}

void DataQueue::push() {
  {
    const std::lock_guard lock(mutex_);
    outputs_.resize((pushed() + 1) * output_bytes_);
    ++tail_;
  }
  arrived_.notify_one();
}

bool DataQueue::wait_for_backlog(size_t most, std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  awaited_backlog_ = most;
  return drained_.wait_for(lock, timeout, [&] { return ended_ || tail_ - head_ <= most; });
}

bool DataQueue::wait_for_room(std::chrono::duration<double> timeout) {
  return wait_for_backlog(capacity_ / 2, timeout);
}

bool DataQueue::wait_until_drained(std::chrono::duration<double> timeout) { return wait_for_backlog(0, timeout); }

void DataQueue::close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  arrived_.notify_one();
}

void DataQueue::stop() {
  stopped_ = true;
  close();
}

void DataQueue::abandon_step() {
  const std::lock_guard lock(mutex_);
  if (may_be_abandoned_) cancel_ = 1;
}

void DataQueue::commit() {
  const std::lock_guard lock(mutex_);
  may_be_abandoned_ = false;
}

bool DataQueue::wait_until_ended(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  awaited_backlog_ = 0;
  return drained_.wait_for(lock, timeout, [&] { return ended_.load(); });
}

bool DataQueue::await_batch(size_t finished, bool may_be_abandoned) {
  const auto is_decided = [&] { return tail_ > head_ || closed_; };
  std::unique_lock lock(mutex_);
  head_ = std::min<size_t>(first_ + finished, tail_);
  if (tail_ - head_ <= awaited_backlog_) drained_.notify_one();
  if (!is_decided()) {
    lock.unlock();
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (!is_decided() && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    lock.lock();
    arrived_.wait(lock, is_decided);
  }
  const bool goes_on = tail_ > head_ && !stopped_;
  may_be_abandoned_ = goes_on && may_be_abandoned;
  return goes_on;
}

std::span<const std::byte> DataQueue::front() const {
  return {slots_.data() + head_ % capacity_ * batch_bytes_, batch_bytes_};
}

void DataQueue::write_output(size_t offset, std::span<const std::byte> bytes) {
  const std::lock_guard lock(mutex_);
  if (head_ == tail_ || offset + bytes.size() > output_bytes_) {
    throw Error(Code::kInvalidArgument, "A step's output does not fit its data queue.");
  }
  std::ranges::copy(bytes, outputs_.data() + finished() * output_bytes_ + offset);
}

void DataQueue::end_launch(size_t finished) {
  const std::lock_guard lock(mutex_);
  head_ = std::min<size_t>(first_ + finished, tail_);
  ended_ = true;
  drained_.notify_one();
}

}  // namespace keel
