#include "xla_ffi/runtime/packed_copies.h"

#include <algorithm>
#include <mutex>
#include <optional>
#include <set>
#include <utility>

#include "xla_ffi/runtime/error.h"
#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

std::atomic<size_t> packed_bytes = 0;

// These two need the free-list mutex.
std::optional<size_t> chosen_limit;
std::set<PackedCopies*>& holders() {
  static auto* all = std::make_unique<std::set<PackedCopies*>>().release();
  return *all;
}

}  // namespace

PackedCopies::Copy::Copy(size_t bytes) : bytes(bytes) { packed_bytes += bytes; }

PackedCopies::Copy::~Copy() { packed_bytes -= bytes; }

PackedCopies::~PackedCopies() {
  if (!is_listed_) return;
  const std::lock_guard lock(free_list_mutex());
  holders().erase(this);
}

std::shared_ptr<PackedCopies::Copy> PackedCopies::borrow(int64_t key, size_t bytes, int64_t launch,
                                                         Allocator& allocator) {
  const size_t memory = usable_memory();
  std::unique_lock lock(free_list_mutex());
  if (exposures_ > 0) return nullptr;
  auto entry = std::ranges::find(entries_, key, &Entry::key);
  if (entry == entries_.end()) entry = entries_.insert(entry, {key, launch, 0, nullptr});
  if (entry->copy) return entry->copy->is_filled && entry->copy->bytes == bytes ? entry->copy : nullptr;
  entry->sights = launch == entry->first_launch ? std::min(entry->sights + 1, tuning::kSightsInOneLaunch)
                                                : tuning::kSightsInOneLaunch;
  if (entry->sights < tuning::kSightsInOneLaunch) return nullptr;
  if (packed_bytes + bytes > chosen_limit.value_or(memory / tuning::kPackedPart)) return nullptr;
  if (Allocator::bytes_in_use() + bytes > memory / tuning::kPackingPart) return nullptr;
  holders().insert(this);
  is_listed_ = true;
  const std::shared_ptr<Copy> copy = entry->copy = std::make_shared<Copy>(bytes);
  lock.unlock();
  try {
    copy->block = allocator.allocate(bytes);
    return copy;
  } catch (const Error&) {
    return nullptr;
  }
}

void PackedCopies::expose() {
  std::vector<Entry> dropped;
  const std::lock_guard lock(free_list_mutex());
  ++exposures_;
  dropped.swap(entries_);
}

void PackedCopies::conceal() {
  const std::lock_guard lock(free_list_mutex());
  --exposures_;
}

void PackedCopies::set_limit(size_t bytes) {
  const std::lock_guard lock(free_list_mutex());
  chosen_limit = bytes;
}

void PackedCopies::drop_all() {
  std::vector<std::vector<Entry>> dropped;
  const std::lock_guard lock(free_list_mutex());
  dropped.reserve(holders().size());
  for (PackedCopies* holder : holders()) dropped.push_back(std::exchange(holder->entries_, {}));
}

}  // namespace keel
