#include "plugin/strided_copy.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

struct Axis {
  int64_t extent, from, to;
};

// The cache lines that a tile of a transposition touches fit the first-level cache.
constexpr int64_t kTile = 32;

// A `fixed` size of zero stands for any, at the price of a call for each piece.
template <size_t fixed>
void copy_tile(std::byte* to, const std::byte* from, Axis rows, Axis columns, size_t bytes) {
  for (int64_t start = 0; start < columns.extent; start += kTile) {
    const int64_t stop = std::min(columns.extent, start + kTile);
    for (int64_t row = 0; row < rows.extent; ++row) {
      for (int64_t column = start; column < stop; ++column) {
        std::memcpy(to + row * rows.to + column * columns.to, from + row * rows.from + column * columns.from,
                    fixed ? fixed : bytes);
      }
    }
  }
}

}  // namespace

bool is_row_major(std::span<const int64_t> shape, std::span<const int64_t> strides, size_t element_bytes) {
  int64_t expected = element_bytes;
  for (size_t axis = strides.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return std::ranges::count(shape, 0) > 0;
  }
  return true;
}

void copy_strided(std::byte* destination, const std::byte* source, std::span<const int64_t> shape,
                  std::span<const int64_t> strides, size_t element_bytes) {
  // Innermost first. Trailing axes that are contiguous make one larger piece.
  std::vector<Axis> axes;
  int64_t piece = element_bytes, total = element_bytes;
  for (size_t axis = shape.size(); axis-- > 0; total *= shape[axis]) {
    if (shape[axis] == 1) continue;
    if (axes.empty() && (strides.empty() || strides[axis] == piece)) {
      piece *= shape[axis];
    } else {
      axes.push_back({shape[axis], strides[axis], total});
    }
  }
  if (total == 0) return;
  if (axes.empty()) return copy_bytes(destination, source, total);

  // A tile spans the axis that is fastest in the destination, and of the others the one that is in the source.
  if (axes.size() == 1) axes.push_back({1, 0, 0});
  std::iter_swap(axes.begin() + 1, std::min_element(axes.begin() + 1, axes.end(), [](Axis left, Axis right) {
                   return std::abs(left.from) < std::abs(right.from);
                 }));
  const Axis columns = axes[0], rows = axes[1];
  const auto copy = piece == 1   ? copy_tile<1>
                    : piece == 2 ? copy_tile<2>
                    : piece == 4 ? copy_tile<4>
                    : piece == 8 ? copy_tile<8>
                                 : copy_tile<0>;
  const int64_t bands = (rows.extent + kTile - 1) / kTile;
  const int64_t chunks = total / piece / columns.extent / rows.extent * bands;
  parallel_for(chunks, tuning::kCopyGrainBytes / (total / chunks) + 1, [&](int64_t begin, int64_t end) {
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      const int64_t first = chunk % bands * kTile;
      int64_t from = first * rows.from, to = first * rows.to, rest = chunk / bands;
      for (const Axis& axis : std::span(axes).subspan(2)) {
        from += rest % axis.extent * axis.from;
        to += rest % axis.extent * axis.to;
        rest /= axis.extent;
      }
      copy(destination + to, source + from, {std::min(kTile, rows.extent - first), rows.from, rows.to}, columns, piece);
    }
  });
}

}  // namespace keel
