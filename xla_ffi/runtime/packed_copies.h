// Copies of one array in the order in which kernels read it, kept from launch to launch.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "xla_ffi/runtime/allocator.h"

namespace keel {

// Belongs to the array's bytes, which must not change while it lives, except while they are exposed.
class PackedCopies {
 public:
  struct Copy {
    explicit Copy(size_t bytes);
    ~Copy();

    const size_t bytes;
    // Only the kernel that fills it may look at it before `is_filled` is set.
    Block block;
    std::atomic<bool> is_filled = false;
  };

  PackedCopies() = default;
  PackedCopies(const PackedCopies&) = delete;
  ~PackedCopies();

  // For a kernel that is about to read the array, in the order that `key` names: a filled copy, one that it must fill,
  // or null. A training step's weights are new at each launch, so the first launch to ask gets none, unless it goes on
  // asking.
  std::shared_ptr<Copy> borrow(int64_t key, size_t bytes, int64_t launch, Allocator& allocator);
  // Others may write the array from `expose` until as many calls of `conceal`.
  void expose();
  void conceal();

  // For all copies together. By default it is a part of the usable memory.
  static void set_limit(size_t bytes);
  static void drop_all();

 private:
  struct Entry {
    int64_t key, first_launch;
    int sights;
    std::shared_ptr<Copy> copy;
  };

  // Guarded by the free-list mutex, under which no copy may be destroyed.
  std::vector<Entry> entries_;
  int exposures_ = 0;
  bool is_listed_ = false;
};

}  // namespace keel
