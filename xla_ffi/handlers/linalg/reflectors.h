// Householder reflectors, I - tau v v*, with LAPACK's conventions. Reflector j has zeros above v[j] = 1, and the rest
// of v is stored below the diagonal. Columns are contiguous, and padded with zeros to whole packs.
#pragma once

#include "xla_ffi/handlers/linalg/matrices.h"

KEEL_BEGIN_FMA
namespace keel::linalg {

// The columns that meet each reflector together: a multiple of four that stays in the first cache, if any does.
template <typename N>
constexpr int64_t group_of(int64_t rows) {
  return std::max<int64_t>((24 << 10) / (4 * rows * sizeof(N)), 1) * 4;
}

// A matrix in scratch whose columns can be reflected, and the numbers that it takes.
template <typename N>
constexpr int64_t column_step(int64_t rows) {
  return kInLanes<N> ? rows : padded_row<N>(rows);
}
template <typename N>
Matrix<N> blank_columns(N* scratch, int64_t rows, int64_t columns) {
  const Matrix<N> matrix{scratch, rows, columns, 1, column_step<N>(rows)};
  for (int64_t j = 0; j < columns && rows % kWidth<N>; ++j) store(&matrix(pack_start<N>(rows), j), Pack<N>{});
  return matrix;
}

// -(v* x) for `count` columns x, from row `top` on. `head` stands for the first pack of v.
template <int count, typename N>
KEEL_INLINE void negated_dots(Pack<N> head, const N* v, int64_t top, int64_t rows, const N* x, int64_t step, N* dots) {
  // Enough sums that none waits for itself.
  constexpr int ways = kInLanes<N> ? 1 : std::clamp((kIsComplex<N> ? 4 : 8) / count, 1, 4), width = kWidth<N>;
  NegatedSum<N> sums[count][ways] = {};
  int64_t i = pack_start<N>(top);
  KEEL_UNROLL
  for (int c = 0; c < count; ++c) sums[c][ways - 1].add(head, joined<N>(Pack<N>{}, top - i, load(x + c * step + i)));
  for (i += width; i + (ways - 1) * width < rows; i += ways * width) {
    KEEL_UNROLL
    for (int way = 0; way < ways; ++way) {
      KEEL_UNROLL
      for (int c = 0; c < count; ++c) sums[c][way].add(load(v + i + way * width), load(x + c * step + i + way * width));
    }
  }
  for (; ways > 1 && i < rows; i += width) {
    KEEL_UNROLL
    for (int c = 0; c < count; ++c) sums[c][0].add(load(v + i), load(x + c * step + i));
  }
  KEEL_UNROLL
  for (int c = 0; c < count; ++c) {
    KEEL_UNROLL
    for (int way = 1; way < ways; ++way) sums[c][0].add(sums[c][way]);
    dots[c] = sums[c][0].template total<true>();
  }
}

// The sum of the squares from row `top` on.
template <typename N>
[[gnu::noinline]] Real<N> squares(const N* x, int64_t top, int64_t rows) {
  if (top >= rows) return Real<N>{};
  N dot;
  negated_dots<1>(joined<N>(Pack<N>{}, top % kWidth<N>, load(x + pack_start<N>(top))), x, top, rows, x, 0, &dot);
  return Real<N>{} - real(dot);
}

// Applies reflector j, whose column is v, to `count` columns.
template <int count, typename N>
[[gnu::noinline]] void reflect(const N* v, int64_t j, int64_t rows, const N& tau, N* x, int64_t step) {
  const int64_t first = pack_start<N>(j);
  Pack<N> head;
  if constexpr (kInLanes<N>) {
    head = number<N>(splat<Real<N>>(1));
  } else {
    const Pack<N> ones = alternating<Pack<N>>(1, !kIsComplex<N>, LaneIndices<Pack<N>>{});
    head = joined<N>(joined<N>(Pack<N>{}, j - first, ones), j + 1 - first, load(v + first));
  }
  N weights[count];
  negated_dots<count>(head, v, j, rows, x, step, weights);
  KEEL_UNROLL
  for (int c = 0; c < count; ++c) {
    // The identity must not spread a NaN.
    weights[c] = choose(magnitude(tau) == 0, N{}, product(-tau, weights[c]));
    const Pack<N> old = load(x + c * step + first);
    store(x + c * step + first, joined<N>(old, j - first, less_product(old, weights[c], head)));
  }
#pragma GCC unroll 2
  for (int64_t i = first + kWidth<N>; i < rows; i += kWidth<N>) {
    const Pack<N> pack = load(v + i);
    KEEL_UNROLL
    for (int c = 0; c < count; ++c) store(x + c * step + i, less_product(load(x + c * step + i), weights[c], pack));
  }
}

// The same for the columns from `left` to `right` of a matrix.
template <typename N>
KEEL_INLINE void reflect(const N* v, int64_t j, const N& tau, const Matrix<N>& x, int64_t left, int64_t right) {
  if constexpr (!kInLanes<N>) {
    for (; right - left >= 4; left += 4) reflect<4>(v, j, x.rows, tau, &x(0, left), x.column_step);
    for (; right - left >= 2; left += 2) reflect<2>(v, j, x.rows, tau, &x(0, left), x.column_step);
  }
  for (; left < right; ++left) reflect<1>(v, j, x.rows, tau, &x(0, left), 0);
}

// As LAPACK's larfg: makes x[j] real and the rest of x zero. It leaves v there instead, and gives tau.
template <typename N>
[[gnu::noinline]] N make_reflector(N* x, int64_t j, int64_t rows) {
  using R = Real<N>;
  // A sum of squares between the first two has lost nothing. The third, or its inverse, brings any other between them.
  constexpr Scalar<N> least = kIsSingle<N> ? 0x1p-80 : 0x1p-900, most = kIsSingle<N> ? 0x1p100 : 0x1p900;
  constexpr Scalar<N> boost = kIsSingle<N> ? 0x1p80 : 0x1p600;
  const N original = x[j];
  N alpha = original;
  R tail = squares(x, j + 1, rows), total = plus_square(tail, alpha), unscale = splat<R>(1);
  if (any(!((tail > least) & (total < most)))) {
    const R scale = total <= least ? splat<R>(boost) : total >= most ? splat<R>(1 / boost) : splat<R>(1);
    tail = magnitude(imaginary(alpha));
    for (int64_t i = j + 1; i < rows; ++i) {
      tail += magnitude(x[i]);
      x[i] = scale * x[i];
    }
    alpha = scale * alpha;
    total = plus_square(squares(x, j + 1, rows), alpha);
    unscale = 1 / scale;
  }
  const auto is_identity = tail == 0;
  const R beta = -with_sign(root(magnitude(total)), real(alpha));
  const N factor = choose(is_identity, number<N>(splat<R>(1)), reciprocal(alpha - number<N>(beta)));
  int64_t i = pack_start<N>(j + 1);
  if (i < rows) store(x + i, joined<N>(load(x + i), j + 1 - i, product(factor, load(x + i))));
  for (i += kWidth<N>; i < rows; i += kWidth<N>) store(x + i, product(factor, load(x + i)));
  x[j] = choose(is_identity, original, number<N>(beta * unscale));
  return choose(is_identity, N{}, number<N>((beta - real(alpha)) / beta, -imaginary(alpha) / beta));
}

// As LAPACK's geqrf, with reflectors for the first `steps` columns. Each group meets all the reflectors before it.
template <typename N>
void factor_qr(const Matrix<N> a, int64_t steps, N* taus) {
  const int64_t group = group_of<N>(a.rows);
  for (int64_t left = 0, right; left < a.columns; left = right) {
    right = a.columns - left < group + 4 ? a.columns : left + group;
    for (int64_t j = 0; j < std::min(right, steps); ++j) {
      if (j >= left) taus[j] = make_reflector(&a(0, j), j, a.rows);
      reflect(&a(0, j), j, conjugate(taus[j]), a, std::max(left, j + 1), right);
    }
  }
}

}  // namespace keel::linalg
KEEL_END_FMA
