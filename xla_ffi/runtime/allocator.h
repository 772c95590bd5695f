// Memory for arrays, arenas and worker scratch. Freed blocks are kept for a while, because fresh pages are slow.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace keel {

inline constexpr size_t kAlignment = 64;

class Allocator;

// Owns memory that is aligned to kAlignment, and hands it back to its allocator.
class Block {
 public:
  Block() = default;
  Block(Block&& other) noexcept { swap(other); }
  Block& operator=(Block other) noexcept {
    swap(other);
    return *this;
  }
  ~Block();

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  friend class Allocator;
  void swap(Block& other) {
    std::swap(owner_, other.owner_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
  }

  Allocator* owner_ = nullptr;
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

class Allocator {
 public:
  struct Statistics {
    size_t bytes_in_use = 0, peak_bytes_in_use = 0, allocations = 0, largest_allocation = 0;
    // What the allocator has from the system, whether in use or kept.
    size_t pool_bytes = 0, peak_pool_bytes = 0;
  };

  // Allocators last as long as the process, so a block may outlive everything else.
  static Allocator& of_device(int ordinal);
  // For what belongs to no device.
  static Allocator& shared();

  // Throws Code::kResourceExhausted.
  Block allocate(size_t bytes);
  Statistics statistics() const;
  void reset_peaks();
  // By all allocators. Needs the free-list mutex.
  static size_t bytes_in_use();
  // Gives every kept block back to the system.
  static void trim_all();

 private:
  friend class Block;
  friend class Janitor;
  struct Kept {
    std::byte* data;
    uint32_t period;
  };
  using Doomed = std::vector<std::pair<std::byte*, size_t>>;

  void keep(std::byte* data, size_t bytes);
  // These need the free-list mutex. The blocks are freed after it is released.
  void evict(size_t size_class, size_t count, Doomed& doomed);
  void make_room(size_t capacity, Doomed& doomed);
  // Frees what was kept before a period, and says whether anything is still kept.
  static bool trim_before(uint32_t period);

  // For each size class, oldest first.
  std::array<std::vector<Kept>, 192> kept_;
  size_t kept_bytes_ = 0;
  // The most capacity that was in use at once, but no more than the janitor last left.
  size_t recent_peak_ = 0;
  Statistics statistics_;
};

// Temporary memory of the calling thread, aligned to kAlignment.
class Scratch {
 public:
  explicit Scratch(size_t bytes);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  std::byte* data() const { return block_.data(); }

  // Of the launch whose kernel last used this thread's scratch. Every other use clears it.
  static inline thread_local uint64_t serial = 0;

 private:
  Block block_;
};

// memcpy, on several threads if that pays. Nothing happens if the two are one.
void copy_bytes(void* destination, const void* source, size_t bytes);

}  // namespace keel
