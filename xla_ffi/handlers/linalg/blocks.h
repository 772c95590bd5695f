// The two steps of blocked elimination, each on four rows of a matrix in scratch.
//
// They work on whole packs and on all four rows. What lies in the padding is computed too, but reaches nothing else.
#pragma once

#include "xla_ffi/handlers/linalg/matrices.h"

KEEL_BEGIN_FMA
namespace keel::linalg {

inline constexpr int kBlock = 4;
// The packs in a row of a tile, so that its sums and operands fill 16 registers; and the numbers in them.
template <typename N>
inline constexpr int kTilePacks = !kIsComplex<N> ? 3 : 2 - kInLanes<N>;
template <typename N>
inline constexpr int kTileWidth = kTilePacks<N> * kWidth<N>;

// Four rows of factors, whose numbers are `step` apart.
template <typename N>
struct Factors {
  const N* rows[kBlock];
  int64_t step;

  // From row `top` on. Rows past the last repeat it.
  KEEL_INLINE Factors(const Matrix<N>& matrix, int64_t top) : step(matrix.column_step) {
    KEEL_UNROLL
    for (int r = 0; r < kBlock; ++r) rows[r] = matrix.data + std::min(top + r, matrix.rows - 1) * matrix.row_step;
  }
  KEEL_INLINE N operator()(int row, int64_t column) const { return rows[row][column * step]; }
};

template <bool conjugated, int packs, typename N>
KEEL_INLINE void subtract_tile(N* c, const Factors<N>& a, const N* b, int64_t row_step, int64_t depth) {
  Pack<N> sums[kBlock][packs];
  KEEL_UNROLL
  for (int r = 0; r < kBlock; ++r) {
    KEEL_UNROLL
    for (int p = 0; p < packs; ++p) sums[r][p] = load(c + r * row_step + p * kWidth<N>);
  }
  int64_t at = 0;
  do {
    Pack<N> row[packs];
    KEEL_UNROLL
    for (int p = 0; p < packs; ++p) row[p] = load(b + p * kWidth<N>);
    KEEL_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      KEEL_UNROLL
      for (int p = 0; p < packs; ++p) sums[r][p] = less_product<conjugated>(sums[r][p], a.rows[r][at], row[p]);
    }
    at += a.step;
    b += row_step;
  } while (--depth);
  KEEL_UNROLL
  for (int r = 0; r < kBlock; ++r) {
    KEEL_UNROLL
    for (int p = 0; p < packs; ++p) store(c + r * row_step + p * kWidth<N>, sums[r][p]);
  }
}

// c -= a b, for `width` columns, where b has `depth` rows. In both c and b, rows are `row_step` apart.
template <bool conjugated = false, typename N>
[[gnu::noinline]] void subtract_products(N* c, const Factors<N>& a, const N* b, int64_t row_step, int64_t depth,
                                         int64_t width) {
  constexpr int most = kTilePacks<N>;
  int64_t packs = depth ? (width + kWidth<N> - 1) / kWidth<N> : 0;
  // A tile of one pack waits for its own sums, so four packs are better as two and two.
  for (; packs >= most && (most < 3 || packs != 4); packs -= most, c += kTileWidth<N>, b += kTileWidth<N>) {
    subtract_tile<conjugated, most>(c, a, b, row_step, depth);
  }
  for (; most > 2 && packs >= 2; packs -= 2, c += 2 * kWidth<N>, b += 2 * kWidth<N>) {
    subtract_tile<conjugated, 2>(c, a, b, row_step, depth);
  }
  if (most > 1 && packs > 0) subtract_tile<conjugated, 1>(c, a, b, row_step, depth);
}

// A lower triangle of four rows. `Diagonal` is real where the diagonal is known to be.
template <typename N, typename Diagonal = N>
struct Triangle {
  N below[kBlock][kBlock];
  Diagonal reciprocals[kBlock];
  bool is_unit;

  // The block of `a` that starts at a column.
  KEEL_INLINE static Triangle of(const Factors<N>& a, int64_t left, int64_t columns, bool is_unit) {
    Triangle triangle;
    triangle.is_unit = is_unit;
    KEEL_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      KEEL_UNROLL
      for (int k = 0; k < r; ++k) triangle.below[r][k] = a(r, std::min(left + k, columns - 1));
      triangle.reciprocals[r] = is_unit ? N{} : reciprocal(a(r, std::min(left + r, columns - 1)));
    }
    return triangle;
  }

  // Forward substitution, on four numbers or four packs.
  template <typename P>
  KEEL_INLINE void solve(P (&x)[kBlock]) const {
    KEEL_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      KEEL_UNROLL
      for (int k = 0; k < r; ++k) x[r] = less_product(x[r], below[r][k], x[k]);
      if (!is_unit) x[r] = product(reciprocals[r], x[r]);
    }
  }

  // The same on `width` columns of four rows.
  KEEL_INLINE void solve(N* rows, int64_t row_step, int64_t width) const {
    for (int64_t j = 0; j < width; j += kWidth<N>) {
      Pack<N> x[kBlock];
      KEEL_UNROLL
      for (int r = 0; r < kBlock; ++r) x[r] = load(rows + r * row_step + j);
      solve(x);
      KEEL_UNROLL
      for (int r = 0; r < kBlock; ++r) store(rows + r * row_step + j, x[r]);
    }
  }
};

// Roughly, for the products of so many numbers.
template <typename N>
constexpr int64_t product_cycles(int64_t products) {
  return products * (kIsComplex<N> ? 2 : 1) * sizeof(N) / 64 + 1;
}

}  // namespace keel::linalg
KEEL_END_FMA
