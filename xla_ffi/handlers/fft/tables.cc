#include "xla_ffi/handlers/fft/tables.h"

#include <bit>
#include <list>
#include <mutex>

#include "xla_ffi/runtime/system.h"

namespace keel::fft {
namespace {

// Beyond either bound, the tables that were used longest ago go. The newest stay, whatever their size.
constexpr size_t kCacheBytes = 128 << 20, kCacheEntries = 256;

class Cache {
 public:
  std::shared_ptr<const Tables> get(MakeTables make, int64_t length, int variant) {
    std::unique_lock lock(mutex_);
    if (const auto* found = find(make, length, variant)) return *found;
    // Making tables asks for others.
    lock.unlock();
    const std::shared_ptr<const Tables> made = make(length, variant);
    lock.lock();
    if (const auto* found = find(make, length, variant)) return *found;
    entries_.push_front({make, length, variant, made});
    bytes_ += made->bytes();
    while (entries_.size() > 1 && (bytes_ > kCacheBytes || entries_.size() > kCacheEntries)) {
      bytes_ -= entries_.back().tables->bytes();
      entries_.pop_back();
    }
    return made;
  }

 private:
  struct Entry {
    MakeTables make;
    int64_t length;
    int variant;
    std::shared_ptr<const Tables> tables;
  };

  const std::shared_ptr<const Tables>* find(MakeTables make, int64_t length, int variant) {
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->make != make || entry->length != length || entry->variant != variant) continue;
      entries_.splice(entries_.begin(), entries_, entry);
      return &entry->tables;
    }
    return nullptr;
  }

  std::mutex mutex_;
  // The most recently used come first.
  std::list<Entry> entries_;
  size_t bytes_ = 0;
};

}  // namespace

Roots::Roots(int64_t order) : order_(order), shift_(std::bit_width(static_cast<uint64_t>(order)) / 2) {
  for (int64_t part = 0; part <= order; part += int64_t{1} << shift_) coarse_.push_back(within_octant(part, order));
  for (int64_t part = 0; part >> shift_ == 0; ++part) fine_.push_back(within_octant(part, order));
}

Complex<double> Roots::operator[](int64_t power) const {
  return root_of_unity(power, order_,
                       [this](int64_t part) { return coarse_[part >> shift_] * fine_[part & (fine_.size() - 1)]; });
}

std::vector<int64_t> factors_of(int64_t number) {
  std::vector<int64_t> factors;
  for (int64_t factor = 2; factor * factor <= number; factor += 1 + factor % 2) {
    for (; number % factor == 0; number /= factor) factors.push_back(factor);
  }
  if (number > 1) factors.push_back(number);
  return factors;
}

std::shared_ptr<const Tables> find_tables(MakeTables make, int64_t length, int variant) {
  return per_process<Cache>().get(make, length, variant);
}

}  // namespace keel::fft
