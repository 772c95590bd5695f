// The vector registers as a cache of the frame, so that a value which dies within its block need never be stored.
//
// Entries may overlap. Whoever stores into a slot that may be cached must `forget` it.
#pragma once

#include <algorithm>
#include <array>

#include "xla_ffi/runtime/interpreter/x86.h"

namespace keel::interpreter {

// These two are not part of the cache.
inline constexpr int kSpare = 14, kOtherSpare = 15;

class Registers {
 public:
  explicit Registers(Assembler& code) : code_(code) {}

  // A register that starts with 4, 8, 16 or 32 bytes of the frame. The last dozen that were given out stay as they are.
  int read(int32_t at, int32_t bytes) {
    if (const int found = find(at, bytes); found >= 0) return use(found);
    const int whole = find(at - 16, 32);
    if (whole >= 0 && bytes <= 16) {
      use(whole);
      const int half = fresh();
      code_.vector(kExtractHalf, 32, whole, 0, half, 1);
      return hold(half, at, bytes, false);
    }
    const int loaded = fresh();
    code_.load_vector(loaded, in_memory(at, bytes), bytes);
    return hold(loaded, at, bytes, false);
  }

  // A register whose contents, once the code has made them, stand for these bytes.
  int write(int32_t at, int32_t bytes) {
    const int number = fresh();
    forget(at, bytes);
    return hold(number, at, bytes, true);
  }

  bool holds(int32_t at, int32_t bytes) const { return find(at, bytes) >= 0; }

  Place in_memory(int32_t at, int32_t bytes) {
    for (Entry& entry : entries_) {
      if (entry.overlaps(at, bytes)) store(entry);
    }
    return {kFrame, at};
  }

  // Nothing will read them again.
  void forget(int32_t at, int32_t bytes) {
    for (Entry& entry : entries_) {
      if (entry.overlaps(at, bytes)) entry = {};
    }
  }

  // Before a jump or a call. It leaves the flags alone.
  void clear() {
    for (Entry& entry : entries_) store(entry), entry = {};
  }

 private:
  struct Entry {
    int32_t at = 0, bytes = 0, last_use = 0;
    bool is_dirty = false;

    bool overlaps(int32_t start, int32_t size) const { return bytes && at < start + size && start < at + bytes; }
  };

  int find(int32_t at, int32_t bytes) const {
    const auto found = std::ranges::find_if(entries_, [&](const Entry& x) { return x.at == at && x.bytes >= bytes; });
    return found == entries_.end() ? -1 : found - entries_.begin();
  }

  int use(int number) { return entries_[number].last_use = ++time_, number; }

  int hold(int number, int32_t at, int32_t bytes, bool is_dirty) {
    return entries_[number] = {at, bytes, ++time_, is_dirty}, number;
  }

  int fresh() {
    const auto oldest = std::ranges::min_element(entries_, {}, &Entry::last_use);
    store(*oldest), *oldest = {};
    return oldest - entries_.begin();
  }

  void store(Entry& entry) {
    if (entry.is_dirty) code_.store_vector({kFrame, entry.at}, &entry - entries_.data(), entry.bytes);
    entry.is_dirty = false;
  }

  Assembler& code_;
  std::array<Entry, kSpare> entries_;
  int32_t time_ = 0;
};

}  // namespace keel::interpreter
