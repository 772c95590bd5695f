// What Keel needs from the operating system and the processor. system.cc holds every call that is Linux's own, so
// another system takes another such file. Elsewhere there are only POSIX's signal handlers and hooks of fork.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

namespace keel {

using Clock = std::chrono::steady_clock;

// Those of the affinity mask.
int allowed_cores();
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

// How long the calling thread has been ready to run while others had its core. Zero if the system does not say.
Clock::duration time_without_core();

// Starts a thread that lives as long as the process. False if the system has none to give.
bool start_thread(const char* name, void (*function)(void*), void* data);

// Whether it is the thread that the process began with.
bool is_first_thread();

// The system's numbers for the calling thread, which is not 0, and for the core that it is on.
int current_thread();
int current_core();

// While it lives, a thread may not use the caller's core, unless it has no other. If it waits for that core it moves at
// once, and if it is woken it starts elsewhere. Two of these must not overlap for one thread.
class KeptAway {
 public:
  explicit KeptAway(int thread);
  KeptAway(const KeptAway&) = delete;
  ~KeptAway();

 private:
  int thread_ = 0;
  std::array<uint64_t, 16> allowed_;
};

size_t page_bytes();
// Fresh pages at a multiple of `alignment`, or null. As many whole huge pages as fit into `huge_bytes` are asked for.
std::byte* map_pages(size_t bytes, size_t alignment, size_t huge_bytes);
void unmap_pages(std::byte* start, size_t bytes);

// A semaphore that lives as long as the process. Ringing it is safe in a signal handler.
struct Doorbell;
Doorbell* new_doorbell();
void ring(Doorbell& doorbell);
void await(Doorbell& doorbell);

// The process's one timer, which sends SIGINT. A child of fork must make it again.
bool make_interrupt_timer();
// Sets it, or stops it if `delay` is zero, and gives what was left. It is safe in a signal handler.
std::optional<std::chrono::nanoseconds> set_interrupt_timer(std::chrono::nanoseconds delay);

// A file without a name, or -1 unless the folder is a writable one on a disk.
int open_unnamed_on_disk(const std::string& folder);
void close_file(int file);
// These give the bytes that they have moved, or -1 and `errno`. What is written is on the disk, and not in the page
// cache.
int64_t write_uncached(int file, int64_t offset, std::span<const std::byte> data);
int64_t read_at(int file, int64_t offset, std::span<std::byte> data);
// Drops a range from the page cache, by default the whole file.
void forget_cached(int file, int64_t offset = 0, int64_t bytes = 0);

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
