// keel_argsort: the positions of the k least keys of each row, in order, with equal keys in the order they came.
//
// A key is a sequence of 32-bit words, most significant first. Each operand is one word, uint32[rows, n], and the
// result is int32[rows, k]. Rows are sorted by their first word, and only runs of ties by the next.
#include <algorithm>
#include <bit>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <tuple>
#include <utility>
#include <vector>

#include "xla_ffi/handlers/wide.h"
#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/trace.h"

namespace keel {
namespace {

// A word above a position, so that comparing items is comparing stably.
using Item = uint64_t;
Item make_item(uint32_t word, uint32_t position) { return Item{word} << 32 | position; }
uint32_t word_of(Item item) { return item >> 32; }
uint32_t position_of(Item item) { return static_cast<uint32_t>(item); }

// Up to here, comparing all pairs in vectors is faster than counting digits.
constexpr int64_t kRanked = 128;
// Two arrays of this many items fit the second-level cache. More are first split by their leading digit.
constexpr int64_t kCached = 1 << 15;
// The counters of a digit, and a cache line for each of its values, about fill the first-level cache.
constexpr int kDigitBits = 11;
// One thread that counts a narrow range of keys is as fast as this many that share the radix sort.
constexpr int kCountingThreads = 4;
// Work for a few microseconds.
constexpr int64_t kGrainItems = 1024;
// Picking the least k first pays if a row is this many times longer.
constexpr int64_t kSelectionRatio = 6;
// Insertion takes a step for each word and wanted place, but serves a row in each lane.
constexpr int kInsertionWanted = 24;
constexpr int64_t kInsertionLength = 256;
constexpr int64_t kInsertionSteps = 1024;

// The words of some items lie in [least, most], and agree in all bits that are clear in `varying`.
struct Range {
  uint32_t least, most, varying;

  int end_bit() const { return std::bit_width(most - least); }
};

Range range_of(const Item* items, int64_t count, uint32_t sample) {
  return with_wide_vectors([=] {
    uint32_t least = sample, most = sample, varying = 0;
    for (int64_t i = 0; i < count; ++i) {
      const uint32_t word = word_of(items[i]);
      least = std::min(least, word);
      most = std::max(most, word);
      varying |= word ^ sample;
    }
    return Range{least, most, varying};
  });
}

// Each item goes to the place that the number of items before it gives.
void rank_sort(const Item* items, Item* sorted, int count) {
  with_wide_vectors([=] {
    constexpr int lanes = kLanes<int32_t>;
    const auto signed_word = [=](int i) { return static_cast<int32_t>(word_of(items[i]) ^ 0x80000000u); };
    int32_t words[kRanked];
    for (int i = 0; i < count; ++i) words[i] = signed_word(i);
    for (int first = 0; first < count; first += lanes) {
      const int end = std::min(first + lanes, count);
      const Vector<int32_t> own_position = Vector<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} + first;
      Vector<int32_t> own{}, rank = Vector<int32_t>{} + first;
      for (int i = first; i < end; ++i) own = own_position == i ? Vector<int32_t>{} + words[i] : own;
      // A comparison that holds gives -1.
      for (int i = 0; i < first; ++i) rank += words[i] > own;
      for (int i = first; i < end; ++i) rank -= (words[i] < own) | ((words[i] == own) & (i < own_position));
      for (int i = end; i < count; ++i) rank -= words[i] < own;
      for (int i = first; i < end; ++i) sorted[rank[i - first]] = items[i];
    }
  });
}

// Least significant digit first. It ends in `items` if the number of passes is even, and else in `spare`.
template <int passes>
[[gnu::noinline]] void radix_sort(Item* items, Item* spare, int64_t count, uint32_t least, int shift, int bits) {
  const uint32_t mask = (1u << bits) - 1;
  uint32_t starts[passes][1 << kDigitBits];
  for (auto& counters : starts) std::fill_n(counters, mask + 1, 0);
  for (int64_t i = 0; i < count; ++i) {
    uint32_t digits = (word_of(items[i]) - least) >> shift;
    for (int pass = 0; pass < passes; ++pass, digits >>= bits) ++starts[pass][digits & mask];
  }
  uint32_t totals[passes] = {};
  for (uint32_t digit = 0; digit <= mask; ++digit) {
    for (int pass = 0; pass < passes; ++pass) totals[pass] += std::exchange(starts[pass][digit], totals[pass]);
  }
  const Item base = make_item(least, 0);
  for (int pass = 0; pass < passes; ++pass, shift += bits) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const Item item = items[i];
      spare[starts[pass][(item - base) >> (32 + shift) & mask]++] = item;
    }
    std::swap(items, spare);
  }
}

// Sorts by the items' words. Gives whichever of the two arrays then holds them.
Item* sort_in_cache(Item* items, Item* spare, int64_t count) {
  if (count <= 2) {
    if (count == 2 && items[1] < items[0]) std::swap(items[0], items[1]);
    return items;
  }
  if (count <= kRanked) {
    rank_sort(items, spare, static_cast<int>(count));
    return spare;
  }
  const Range range = range_of(items, count, word_of(items[0]));
  if (!range.varying) return items;
  const int shift = std::countr_zero(range.varying), bits = range.end_bit() - shift;
  const int widest = count < (1 << kDigitBits) ? 8 : kDigitBits, passes = (bits + widest - 1) / widest;
  constexpr decltype(&radix_sort<1>) sorts[] = {radix_sort<1>, radix_sort<2>, radix_sort<3>, radix_sort<4>};
  sorts[passes - 1](items, spare, count, range.least, shift, (bits + passes - 1) / passes);
  return passes % 2 ? spare : items;
}

// Writes the positions of words that span one digit at most, in order. Gives false, and writes nothing, for others.
bool counting_sort(const uint32_t* words, int32_t* result, int64_t count) {
  constexpr int64_t block = 256;
  uint32_t least = words[0], most = words[0];
  for (int64_t first = 0; first < count; first += block) {
    std::tie(least, most) = with_wide_vectors([=, end = std::min(first + block, count)] {
      uint32_t low = least, high = most;
      for (int64_t i = first; i < end; ++i) low = std::min(low, words[i]), high = std::max(high, words[i]);
      return std::pair(low, high);
    });
    if (most - least >= std::min<int64_t>(1 << kDigitBits, 4 * count)) return false;
  }
  uint32_t starts[1 << kDigitBits];
  uint32_t* const stop = std::fill_n(starts, most - least + 1, 0);
  for (int64_t i = 0; i < count; ++i) ++starts[words[i] - least];
  std::exclusive_scan(starts, stop, starts, 0u);
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) result[starts[words[i] - least]++] = static_cast<int32_t>(i);
  return true;
}

// Sorts `rows` short rows at once, one in each lane, by inserting each key among the least `wanted` so far. They start
// at `first` in each word's array.
template <int width>
void insertion_sort(const uint32_t* const* words, int64_t first, int32_t* result, int rows, int length, int wanted) {
  with_wide_vectors([=] {
    using Lanes = Vector<int32_t>;
    // An entry is a key's words, and then its position.
    Lanes least[kInsertionWanted + 1][width + 1];
    for (int place = 0; place <= wanted; ++place) {
      for (Lanes& part : least[place]) part = Lanes{};
    }
    const auto column = [=]<int... lane>(const uint32_t* top, std::integer_sequence<int, lane...>) {
      return Lanes{static_cast<int32_t>(top[std::min(lane, rows - 1) * length])...} ^ INT32_MIN;
    };
    constexpr auto each_lane = std::make_integer_sequence<int, kLanes<int32_t>>();
    Lanes key[width + 1] = {};
    for (int i = 0; i < length; ++i, key[width] += 1) {
      for (int k = 0; k < width; ++k) key[k] = column(words[k] + first + i, each_lane);
      // A place takes the entry from the place before it if that is greater than the new one. Else it takes the new
      // one if it held a greater one itself, or none.
      Lanes moves = Lanes{} - 1;
      for (int place = std::min(i, wanted); place > 0; --place) {
        const Lanes* before = least[place - 1];
        Lanes before_moves = key[width - 1] < before[width - 1];
        for (int k = width - 2; k >= 0; --k) {
          before_moves = (key[k] < before[k]) | ((key[k] == before[k]) & before_moves);
        }
#pragma GCC unroll 3
        for (int k = 0; k <= width; ++k) least[place][k] = before_moves ? before[k] : moves ? key[k] : least[place][k];
        moves = before_moves;
      }
      for (int k = 0; k <= width; ++k) least[0][k] = moves ? key[k] : least[0][k];
    }
    for (int row = 0; row < rows; ++row) {
      for (int place = 0; place < wanted; ++place) result[row * wanted + place] = least[place][width][row];
    }
  });
}

// A stretch of a row that is still to be sorted: its items, as many spare ones, and where in the row it starts.
struct Run {
  Item* items;
  Item* spare;
  int64_t count;
  int64_t start;

  Run part(int64_t begin, int64_t end) const { return {items + begin, spare + begin, end - begin, start + begin}; }
};

class RowSorter {
 public:
  RowSorter(const Call& call, std::span<const uint32_t* const> words, int64_t length, int64_t wanted)
      : call_(call), words_(words), length_(length), wanted_(wanted), memory_(2 * length * sizeof(Item)) {}

  // `threads` share the work of this one row.
  void sort(int64_t row, int32_t* result, int threads) {
    offset_ = row * length_;
    result_ = result;
    Item* items = reinterpret_cast<Item*>(memory_.data());
    Run run{items, items + length_, length_, 0};
    const uint32_t* words = words_[0] + offset_;
    const bool is_whole = words_.size() == 1 && wanted_ == length_;
    if (is_whole && length_ > kRanked / 4 && threads <= kCountingThreads && counting_sort(words, result, length_))
      return;
    if (length_ > kRanked / 2 && wanted_ * kSelectionRatio <= length_) {
      run.count = select_candidates(words, run);
    } else {
      parallel_for(length_, threads > 1 ? kCached / 2 : length_, [=](int64_t begin, int64_t end) {
        with_wide_vectors([=] {
          for (int64_t i = begin; i < end; ++i) items[i] = make_item(words[i], static_cast<uint32_t>(i));
        });
      });
    }
    sort_run(run, 0, threads);
  }

 private:
  // Keeps the items whose word is at most the k-th least of the minima of some groups. At least k are, and seldom
  // many more. The groups interleave, so a row that is already in order is no harder.
  int64_t select_candidates(const uint32_t* words, const Run& run) const {
    constexpr int64_t block = 4 * kLanes<uint32_t>;
    const int64_t groups = (2 * wanted_ + block - 1) / block * block, length = length_;
    uint32_t* minima = reinterpret_cast<uint32_t*>(run.spare);
    std::copy_n(words, groups, minima);
    with_wide_vectors([=] {
      for (int64_t first = groups; first + groups <= length; first += groups) {
        for (int64_t i = 0; i < groups; i += kLanes<uint32_t>) {
          const Vector<uint32_t> known = load_vector(minima + i), next = load_vector(words + first + i);
          store_vector(minima + i, next < known ? next : known);
        }
      }
    });
    std::nth_element(minima, minima + wanted_ - 1, minima + groups);
    const uint32_t bound = minima[wanted_ - 1];
    return with_wide_vectors([=, items = run.items] {
      int64_t count = 0;
      for (int64_t first = 0; first < length; first += block) {
        if (first + block <= length && least_of_block(words + first) > bound) continue;
        for (int64_t i = first; i < std::min(first + block, length); ++i) {
          items[count] = make_item(words[i], static_cast<uint32_t>(i));
          count += words[i] <= bound;
        }
      }
      return count;
    });
  }

  static uint32_t least_of_block(const uint32_t* words) {
    const auto least = [](const Vector<uint32_t>& x, const Vector<uint32_t>& y) { return x < y ? x : y; };
    Vector<uint32_t> x = load_vector(words);
    for (int i = 1; i < 4; ++i) x = least(x, load_vector(words + i * kLanes<uint32_t>));
    x = least(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
    x = least(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
    return std::min(x[0], x[1]);
  }

  // The items hold word number `word` of their keys, and agree in all earlier words.
  void sort_run(Run run, size_t word, int threads) const {
    if (run.start >= wanted_) return;
    if (run.count > kCached) {
      if (call_.cancelled() || split(run, word, threads)) return;
    } else if (sort_in_cache(run.items, run.spare, run.count) != run.items) {
      std::swap(run.items, run.spare);
    }
    const int64_t kept = std::min(run.count, wanted_ - run.start);
    int32_t* result = result_ + run.start;
    for (int64_t i = 0; i < kept; ++i) result[i] = static_cast<int32_t>(position_of(run.items[i]));
    if (++word == words_.size()) return;
    const uint32_t* next = words_[word] + offset_;
    for (int64_t begin = 0, end; begin < kept; begin = end) {
      for (end = begin + 1; end < run.count && word_of(run.items[end]) == word_of(run.items[begin]);) ++end;
      if (end == begin + 1) continue;
      for (Item& item : std::span(run.items + begin, run.items + end)) {
        item = make_item(next[position_of(item)], position_of(item));
      }
      sort_run(run.part(begin, end), word, threads);
    }
  }

  // Moves the items into buckets by their leading digit and sorts each. Does nothing if all words are equal.
  bool split(const Run& run, size_t word, int threads) const {
    constexpr int64_t buckets = 1 << kDigitBits;
    const int64_t blocks = std::min<int64_t>(threads, run.count / (kCached / 4));
    const auto each_block = [&](const auto& body) {
      parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) body(i, run.part(run.count * i / blocks, run.count * (i + 1) / blocks));
      });
    };
    std::vector<Range> ranges(blocks);
    each_block([&](int64_t i, Run block) { ranges[i] = range_of(block.items, block.count, word_of(run.items[0])); });
    Range range = ranges[0];
    for (const Range& other : ranges) {
      range = {std::min(range.least, other.least), std::max(range.most, other.most), 0};
    }
    if (range.least == range.most) return false;

    const auto digit = [base = make_item(range.least, 0), shift = 32 + std::max(range.end_bit() - kDigitBits, 0)](
                           Item item) { return (item - base) >> shift; };
    std::vector<uint32_t> starts(blocks * buckets), bounds(buckets + 1);
    each_block([&, digit](int64_t i, Run block) {
      uint32_t* counts = &starts[i * buckets];
      for (Item item : std::span(block.items, block.count)) ++counts[digit(item)];
    });
    // One thread does this, so it goes along the counts, in vectors, and leaves the buckets' own starts to the blocks.
    for (int64_t i = 0; i < blocks; ++i) {
      uint32_t* __restrict counts = &starts[i * buckets], * __restrict totals = &bounds[1];
      for (int64_t bucket = 0; bucket < buckets; ++bucket)
        totals[bucket] += std::exchange(counts[bucket], totals[bucket]);
    }
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    each_block([&starts, &bounds, digit, spare = run.spare](int64_t i, Run block) {
      uint32_t* next = &starts[i * buckets];
      std::transform(next, next + buckets, bounds.begin(), next, std::plus());
      const auto own_digit = digit;
      for (Item item : std::span(block.items, block.count)) spare[next[own_digit(item)]++] = item;
    });

    // Buckets differ widely in size, so threads claim stretches of items, and sort the buckets that start in them.
    const Run moved{run.spare, run.items, run.count, run.start};
    parallel_for(run.count, threads > 1 ? 4 * kGrainItems : run.count, [&](int64_t begin, int64_t end) {
      for (auto bound = std::lower_bound(bounds.begin(), bounds.end(), begin); *bound < end; ++bound) {
        // One with more than half a thread's share, as floats of one exponent may be, is shared in its turn.
        const int64_t shares = 2 * threads * int64_t{bound[1] - bound[0]} / run.count;
        if (bound[1] > bound[0]) sort_run(moved.part(bound[0], bound[1]), word, shares && threads > 1 ? threads : 1);
      }
    });
    return true;
  }

  const Call& call_;
  std::span<const uint32_t* const> words_;
  int64_t length_, wanted_;
  Scratch memory_;
  int64_t offset_ = 0;
  int32_t* result_ = nullptr;
};

void argsort(const Call& call) {
  const Array result = call.output(0);
  const auto shape = call.input(0).shape();
  bool valid = shape.size() == 2 && result.shape().size() == 2 && result.dtype() == XLA_FFI_DataType_S32 &&
               result.shape()[0] == shape[0] && result.shape()[1] <= shape[1] &&
               shape[1] <= std::numeric_limits<int32_t>::max();
  std::vector<const uint32_t*> words;
  for (size_t i = 0; i < call.inputs(); ++i) {
    valid = valid && call.input(i).dtype() == XLA_FFI_DataType_U32 && std::ranges::equal(call.input(i).shape(), shape);
    words.push_back(call.input(i).as<uint32_t>());
  }
  if (!valid) throw Error(Code::kInvalidArgument, "keel_argsort takes uint32[rows, n] and gives int32[rows, k <= n].");
  if (!result.size()) return;

  const int64_t rows = shape[0], length = shape[1], wanted = result.shape()[1];
  if (words.size() <= 2 && rows > 2 && wanted <= kInsertionWanted && length <= kInsertionLength &&
      length * wanted * std::ssize(words) <= kInsertionSteps) {
    constexpr int64_t lanes = kLanes<int32_t>;
    const auto sort = words.size() == 1 ? insertion_sort<1> : insertion_sort<2>;
    parallel_for((rows + lanes - 1) / lanes, 4 * kGrainItems / (lanes * length), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin * lanes; row < end * lanes; row += lanes) {
        sort(words.data(), row * length, result.as<int32_t>() + row * wanted, std::min(lanes, rows - row), length,
             wanted);
      }
    });
    return;
  }
  const bool shares_rows = length > kCached && rows < 2 * sharing_threads() && wanted * kSelectionRatio > length;
  parallel_for(rows, shares_rows ? rows : (kGrainItems + length - 1) / length, [&](int64_t begin, int64_t end) {
    RowSorter sorter(call, words, length, wanted);
    for (int64_t row = begin; row < end; ++row) {
      sorter.sort(row, result.as<int32_t>() + row * wanted, shares_rows ? sharing_threads() : 1);
    }
  });
}

KEEL_HANDLER("keel_argsort", argsort);

}  // namespace
}  // namespace keel
