// Concatenates any number of arrays. A generated kernel would need code for each of them.
#include <algorithm>
#include <cstring>

#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {
namespace {

// About two microseconds of copying.
constexpr int64_t kChunkBytes = 32 << 10;

// Pieces whose rows are shorter than this on average are copied a block of rows at a time.
constexpr int64_t kShortRowBytes = 64;

// Rows of kWord to 2 * kWord bytes, each as two moves that may overlap. Shorter ones go to the next smaller word.
template <int64_t kWord>
void copy_rows(std::byte* to, int64_t stride, const std::byte* from, int64_t bytes, int64_t rows) {
  if constexpr (kWord > 1) {
    if (bytes < kWord) return copy_rows<kWord / 2>(to, stride, from, bytes, rows);
  }
  for (; rows > 0; --rows, to += stride, from += bytes) {
    if (bytes > 2 * kWord) {
      std::memcpy(to, from, bytes);
    } else {
      std::memcpy(to, from, kWord);
      if (bytes > kWord) std::memcpy(to + bytes - kWord, from + bytes - kWord, kWord);
    }
  }
}

// Each row of the result is one row of every input in turn. `ends` says at which byte of a row each input's part ends.
void concatenate(const Call& call) {
  const auto ends = call.array<int64_t>("ends");
  const Array result = call.output(0);
  const auto total = static_cast<int64_t>(result.bytes());
  const auto start_of = [&](size_t piece) { return piece ? ends[piece - 1] : 0; };
  bool fits = !ends.empty() && ends.size() == call.inputs() && ends.back() > 0 && total % ends.back() == 0;
  for (size_t piece = 0; fits && piece < ends.size(); ++piece) {
    fits = ends[piece] > start_of(piece) && ends[piece] <= ends.back() &&
           static_cast<int64_t>(call.input(piece).bytes()) == total / ends.back() * (ends[piece] - start_of(piece));
  }
  if (!fits) throw Error(Code::kInvalidArgument, "The pieces of a concatenation do not fill its result.");

  const int64_t stride = ends.back(), rows = total / stride;
  if (rows > 1 && stride < kShortRowBytes * std::ssize(ends)) {
    // A block of the result stays in the first cache while the pieces go by.
    const int64_t block = std::max<int64_t>(kChunkBytes / 2 / stride, 8);
    return parallel_for((rows + block - 1) / block, 2, [&](int64_t first, int64_t last) {
      for (int64_t row = first * block; row < std::min(last * block, rows); row += block) {
        for (size_t piece = 0; piece < ends.size(); ++piece) {
          const int64_t bytes = ends[piece] - start_of(piece);
          copy_rows<32>(result.data() + row * stride + start_of(piece), stride, call.input(piece).data() + row * bytes,
                        bytes, std::min(block, rows - row));
        }
      }
    });
  }
  parallel_for((total + kChunkBytes - 1) / kChunkBytes, 2, [&](int64_t first, int64_t last) {
    int64_t at = first * kChunkBytes, row = at / ends.back(), column = at % ends.back();
    const int64_t stop = std::min(last * kChunkBytes, total);
    size_t piece = std::ranges::upper_bound(ends, column) - ends.begin();
    while (at < stop) {
      const int64_t start = start_of(piece), count = std::min(ends[piece] - column, stop - at);
      std::memcpy(result.data() + at, call.input(piece).data() + row * (ends[piece] - start) + column - start, count);
      at += count;
      column += count;
      if (++piece == ends.size()) {
        piece = column = 0;
        ++row;
      }
    }
  });
}

KEEL_HANDLER("keel_concatenate", concatenate);

}  // namespace
}  // namespace keel
