#include "xla_ffi/runtime/allocator.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <map>
#include <thread>

#include "xla_ffi/runtime/error.h"
#include "xla_ffi/runtime/packed_copies.h"
#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

// Multiples of the alignment up to four of them, and from there on four classes to each doubling.
size_t class_of(size_t bytes) {
  const size_t units = (std::max<size_t>(bytes, 1) - 1) / kAlignment;
  const int shift = std::max(static_cast<int>(std::bit_width(units)), 3) - 3;
  return 4 * shift + (units >> shift);
}

size_t capacity_of(size_t size_class) {
  return kAlignment * (size_class < 8 ? size_class + 1 : (size_class % 4 + 5) << (size_class / 4 - 1));
}

// A model's weights are many blocks too small for huge pages of their own, and on small pages they are read a fifth
// slower. So once a process has kCarvingBytes in use, blocks of up to kCarvedBytes lie side by side in regions.
constexpr size_t kCarvingBytes = 16 << 20, kCarvedBytes = 4 << 20, kRegionBytes = 32 << 20;

constexpr size_t kColourRange = 16 << 10;
static_assert(tuning::kColours * tuning::kColourBytes <= kColourRange);

size_t mapped_bytes(size_t capacity) {
  const size_t unit = std::max(page_bytes(), kColourRange);
  return (capacity + kColourRange + unit - 1) / unit * unit;
}

// The next bytes of a region of huge pages, which neighbouring blocks share. Each is still unmapped by itself.
std::byte* carve(size_t length) {
  static std::byte* next = nullptr;
  static size_t left = 0;
  const std::lock_guard lock(free_list_mutex());
  if (left < length) {
    std::byte* region = map_pages(kRegionBytes, tuning::kHugePageBytes, kRegionBytes);
    if (!region) return nullptr;
    if (left) unmap_pages(next, left);
    next = region;
    left = kRegionBytes;
  }
  left -= length;
  return std::exchange(next, next + length);
}

std::byte* obtain(size_t bytes, size_t capacity, bool shares_pages) {
  if (capacity < tuning::kMappedBytes) return static_cast<std::byte*>(std::aligned_alloc(kAlignment, capacity));
  const size_t length = mapped_bytes(capacity), page = tuning::kHugePageBytes;
  std::byte* start = shares_pages && capacity <= kCarvedBytes ? carve(length) : nullptr;
  // A huge page is resident as a whole, so only those that the request fills are asked for.
  if (!start) start = bytes >= page ? map_pages(length, page, bytes) : map_pages(length, kColourRange, 0);
  if (!start) return nullptr;
  static std::atomic<size_t> colour;
  return start + colour++ % tuning::kColours * tuning::kColourBytes;
}

void give_back(const std::vector<std::pair<std::byte*, size_t>>& blocks) {
  for (const auto& [data, capacity] : blocks) {
    if (capacity < tuning::kMappedBytes) {
      std::free(data);
    } else {
      unmap_pages(data - reinterpret_cast<uintptr_t>(data) % kColourRange, mapped_bytes(capacity));
    }
  }
}

// These three need the free-list mutex.
std::map<int, Allocator>& allocators() {
  static auto* all = std::make_unique<std::map<int, Allocator>>().release();
  return *all;
}
uint32_t current_period = 0;
// All devices draw on one memory.
size_t total_bytes_in_use = 0;

thread_local Block kept_scratch;

}  // namespace

// Frees the blocks that nobody has wanted for a while. It sleeps while there are none.
class Janitor {
 public:
  void call() {
    if (called_.load(std::memory_order_relaxed) || called_.exchange(true)) return;
    const std::lock_guard lock(mutex_);
    if (!started_)
      started_ = start_thread("keel-janitor", [](void* self) { static_cast<Janitor*>(self)->run(); }, this);
    condition_.notify_one();
  }

 private:
  void run() {
    for (;;) {
      {
        std::unique_lock lock(mutex_);
        condition_.wait(lock, [&] { return called_.load(); });
      }
      std::unique_lock lock(free_list_mutex());
      const uint32_t period = ++current_period;
      lock.unlock();
      std::this_thread::sleep_for(tuning::kCachePeriod);
      called_ = false;
      if (Allocator::trim_before(period)) called_ = true;
    }
  }

  std::atomic<bool> called_ = false;
  bool started_ = false;
  std::mutex mutex_;
  std::condition_variable condition_;
};

Block::~Block() {
  if (owner_) owner_->keep(data_, bytes_);
}

Allocator& Allocator::of_device(int ordinal) {
  const std::lock_guard lock(free_list_mutex());
  return allocators()[ordinal];
}

Allocator& Allocator::shared() {
  static Allocator& allocator = of_device(-1);
  return allocator;
}

Block Allocator::allocate(size_t bytes) {
  // The system would promise more than it has, and kill the process when that is touched.
  const auto refuse = [&](size_t in_use) {
    return Error(Code::kResourceExhausted, "Out of memory: cannot allocate " + format_bytes(bytes) + " with " +
                                               format_bytes(in_use) + " in use, of " + describe_memory_limit() + ".");
  };
  const size_t limit = std::min<size_t>(usable_memory(), size_t{1} << 50);
  std::unique_lock lock(free_list_mutex());
  if (bytes <= limit && total_bytes_in_use + bytes > limit) {
    lock.unlock();
    PackedCopies::drop_all();
    lock.lock();
  }
  const size_t in_use = total_bytes_in_use;
  if (bytes > limit || in_use + bytes > limit) throw refuse(in_use);
  const size_t size_class = class_of(bytes), capacity = capacity_of(size_class);
  Block block;
  if (std::vector<Kept>& kept = kept_[size_class]; !kept.empty()) {
    block.data_ = kept.back().data;
    kept.pop_back();
    kept_bytes_ -= capacity;
  } else {
    Doomed doomed;
    make_room(capacity, doomed);
    lock.unlock();
    give_back(doomed);
    if (!(block.data_ = obtain(bytes, capacity, in_use >= kCarvingBytes))) {
      PackedCopies::drop_all();
      trim_all();
      if (!(block.data_ = obtain(bytes, capacity, false))) throw refuse(in_use);
    }
    lock.lock();
    statistics_.pool_bytes += capacity;
    statistics_.peak_pool_bytes = std::max(statistics_.peak_pool_bytes, statistics_.pool_bytes);
  }
  recent_peak_ = std::max(recent_peak_, statistics_.pool_bytes - kept_bytes_);
  statistics_.bytes_in_use += bytes;
  total_bytes_in_use += bytes;
  statistics_.peak_bytes_in_use = std::max(statistics_.peak_bytes_in_use, statistics_.bytes_in_use);
  statistics_.largest_allocation = std::max(statistics_.largest_allocation, bytes);
  ++statistics_.allocations;
  block.owner_ = this;
  block.bytes_ = bytes;
  return block;
}

void Allocator::keep(std::byte* data, size_t bytes) {
  const size_t size_class = class_of(bytes);
  std::unique_lock lock(free_list_mutex());
  kept_[size_class].push_back({data, current_period});
  kept_bytes_ += capacity_of(size_class);
  statistics_.bytes_in_use -= bytes;
  total_bytes_in_use -= bytes;
  const bool worth_a_thread = kept_bytes_ >= tuning::kHugePageBytes;
  lock.unlock();
  if (worth_a_thread) per_process<Janitor>().call();
}

void Allocator::evict(size_t size_class, size_t count, Doomed& doomed) {
  std::vector<Kept>& kept = kept_[size_class];
  const size_t capacity = capacity_of(size_class);
  for (size_t i = 0; i < count; ++i) doomed.emplace_back(kept[i].data, capacity);
  kept.erase(kept.begin(), kept.begin() + count);
  kept_bytes_ -= count * capacity;
  statistics_.pool_bytes -= count * capacity;
}

void Allocator::make_room(size_t capacity, Doomed& doomed) {
  const size_t peak = std::max(recent_peak_, statistics_.pool_bytes - kept_bytes_ + capacity);
  const size_t limit = std::min(peak + peak / 2 + tuning::kCacheSlackBytes, usable_memory() / 2);
  for (size_t size_class = kept_.size(); size_class-- > 0 && statistics_.pool_bytes + capacity > limit;) {
    const size_t excess = statistics_.pool_bytes + capacity - limit, each = capacity_of(size_class);
    evict(size_class, std::min(kept_[size_class].size(), (excess + each - 1) / each), doomed);
  }
}

bool Allocator::trim_before(uint32_t period) {
  Doomed doomed;
  bool any_kept = false;
  {
    const std::lock_guard lock(free_list_mutex());
    for (auto& [ordinal, allocator] : allocators()) {
      for (size_t size_class = 0; size_class < allocator.kept_.size(); ++size_class) {
        const std::vector<Kept>& kept = allocator.kept_[size_class];
        allocator.evict(size_class, std::ranges::lower_bound(kept, period, {}, &Kept::period) - kept.begin(), doomed);
      }
      allocator.recent_peak_ = std::min(allocator.recent_peak_, allocator.statistics_.pool_bytes);
      any_kept |= allocator.kept_bytes_ > 0;
    }
  }
  give_back(doomed);
  return any_kept;
}

size_t Allocator::bytes_in_use() { return total_bytes_in_use; }

void Allocator::trim_all() { trim_before(UINT32_MAX); }

Allocator::Statistics Allocator::statistics() const {
  const std::lock_guard lock(free_list_mutex());
  return statistics_;
}

void Allocator::reset_peaks() {
  const std::lock_guard lock(free_list_mutex());
  statistics_.peak_bytes_in_use = statistics_.bytes_in_use;
  statistics_.peak_pool_bytes = statistics_.pool_bytes;
}

Scratch::Scratch(size_t bytes) {
  if (bytes == 0) return;
  serial = 0;
  block_ = kept_scratch.bytes() >= bytes ? std::move(kept_scratch) : Allocator::shared().allocate(bytes);
}

Scratch::~Scratch() {
  const size_t bytes = block_.bytes();
  if (bytes && bytes <= tuning::kKeptScratchBytes && bytes > kept_scratch.bytes()) kept_scratch = std::move(block_);
}

void copy_bytes(void* destination, const void* source, size_t bytes) {
  if (destination == source) return;
  constexpr size_t kPiece = 4096;
  parallel_for((bytes + kPiece - 1) / kPiece, tuning::kCopyGrainBytes / kPiece, [&](size_t begin, size_t end) {
    std::memcpy(static_cast<char*>(destination) + begin * kPiece, static_cast<const char*>(source) + begin * kPiece,
                std::min(end * kPiece, bytes) - begin * kPiece);
  });
}

}  // namespace keel
