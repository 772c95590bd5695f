// What the runtime needs from the operating system and the processor.
#pragma once

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>

namespace keel {

using Clock = std::chrono::steady_clock;

// Both respect the limits of the process's control groups; the first also its affinity mask.
int usable_cores();
size_t usable_memory();

struct MemoryLimit {
  size_t bytes;
  // Who sets it, such as "on this machine".
  std::string origin;
};

// The tightest limit of a machine with that memory and swap space, and of the control groups in these folders.
MemoryLimit memory_limit(size_t memory, size_t swap, std::span<const std::string> group_folders);
// The tightest of all limits, those of `ulimit` too. Such as "2.0 GiB under ulimit -v (RLIMIT_AS)".
std::string describe_memory_limit();

// Starts a thread that lives as long as the process. False if the system has none to give.
bool start_thread(const char* name, void (*function)(void*), void* data);

// Guards the free lists of the whole process. It is held across fork, so a child finds them intact.
std::mutex& free_list_mutex();

// The one T of this process, for state that owns threads. It is never destroyed, because they outlive `main`, and a
// child of fork gets a new one, because they do not survive it.
template <typename T>
T& per_process() {
  static std::atomic<T*> instance;
  if (T* found = instance.load(std::memory_order_acquire)) [[likely]]
    return *found;
  [[maybe_unused]] static const int forgets = pthread_atfork(nullptr, nullptr, [] { instance = nullptr; });
  auto fresh = std::make_unique<T>();
  T* winner = nullptr;
  return instance.compare_exchange_strong(winner, fresh.get()) ? *fresh.release() : *winner;
}

// One turn of a busy wait.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#else
  asm volatile("isb");
#endif
}

// Sets this thread's floating-point mode for a scope: round to nearest, no traps, and denormals as chosen.
class FloatMode {
 public:
  enum Denormals { kKeep, kFlush };

  explicit FloatMode(Denormals denormals) : saved_(read()) { write(denormals == kFlush ? kFlushing : kStandard); }
  FloatMode(const FloatMode&) = delete;
  ~FloatMode() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kStandard = 0x1f80, kFlushing = 0x9fc0;
  static uint64_t read() { return __builtin_ia32_stmxcsr(); }
  static void write(uint64_t mode) { __builtin_ia32_ldmxcsr(static_cast<unsigned>(mode)); }
#else
  static constexpr uint64_t kStandard = 0, kFlushing = 1 << 24;
  static uint64_t read() {
    uint64_t mode;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

  uint64_t saved_;
};

}  // namespace keel
