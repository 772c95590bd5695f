// keel_cholesky: a -> (factor, status). Only one triangle counts, and the factor's other triangle is zero.
// The status is the first column, from 1, whose pivot is not positive. The factor's triangle is then NaN.
#include "xla_ffi/handlers/linalg/blocks.h"

KEEL_BEGIN_FMA
namespace keel::linalg {
namespace {

// The rows that are finished together, while a strip of the rows above them is in cache. It holds whole tiles.
constexpr int kPanel = 48;

// Factors the block on the diagonal at `u`, from which all earlier rows have been taken. It gives the block's adjoint,
// and leaves the factor's diagonal in `roots`.
template <typename N>
KEEL_INLINE void factor_block(const N* u, int64_t row_step, int64_t top, int64_t order, Triangle<N, Real<N>>& triangle,
                              Real<N>* roots, Real<N>& status) {
  using R = Real<N>;
  triangle.is_unit = false;
  KEEL_UNROLL
  for (int r = 0; r < kBlock; ++r) {
    R pivot = real(u[r * row_step + r]);
    KEEL_UNROLL
    for (int k = 0; k < r; ++k) {
      N x = conjugate(u[k * row_step + r]);
      KEEL_UNROLL
      for (int i = 0; i < k; ++i) x = less_product<true>(x, triangle.below[k][i], triangle.below[r][i]);
      triangle.below[r][k] = x = triangle.reciprocals[k] * x;
      pivot = -plus_square(-pivot, x);
    }
    if (top + r < order) status = (status == 0) & ((pivot <= 0) | (pivot != pivot)) ? splat<R>(top + r + 1) : status;
    roots[r] = root(pivot);
    triangle.reciprocals[r] = 1 / roots[r];
  }
}

// Turns the upper triangle of a matrix into U, where the matrix is U* U.
template <typename N>
Real<N> factor(const Matrix<N> u) {
  const int64_t order = u.rows, step = u.row_step;
  Real<N> status{};
  for (int64_t top = 0; top < order; top += kPanel) {
    const int64_t bottom = std::min(top + kPanel, order);
    Triangle<N, Real<N>> triangles[kPanel / kBlock];
    for (int64_t i = top; i < bottom; i += kBlock) {
      Triangle<N, Real<N>>& triangle = triangles[(i - top) / kBlock];
      Real<N> roots[kBlock];
      const int64_t left = pack_start<N>(i), next = pack_start<N>(i + kBlock);
      subtract_products<true>(&u(i, left), Factors(u.transposed(), i), &u(0, left), step, i, bottom - left);
      factor_block(&u(i, i), step, i, order, triangle, roots, status);
      triangle.solve(&u(i, next), step, bottom - next);
      KEEL_UNROLL
      for (int r = 0; r < kBlock; ++r) {
        KEEL_UNROLL
        for (int k = 0; k < r; ++k) u(i + k, i + r) = conjugate(triangle.below[r][k]);
        u(i + r, i + r) = number<N>(roots[r]);
      }
    }
    const int64_t strips = (order - bottom + kTileWidth<N> - 1) / kTileWidth<N>;
    const int64_t cycles = product_cycles<N>(kPanel * kTileWidth<N> * (top + kPanel / 2));
    parallel_for(strips, grain(strips, cycles, kPartCycles), [&](int64_t begin, int64_t end) {
      for (int64_t left = bottom + begin * kTileWidth<N>; begin < end; ++begin, left += kTileWidth<N>) {
        const int64_t width = std::min<int64_t>(kTileWidth<N>, order - left);
        for (int64_t i = top; i < bottom; i += kBlock) {
          subtract_products<true>(&u(i, left), Factors(u.transposed(), i), &u(0, left), step, i, width);
          triangles[(i - top) / kBlock].solve(&u(i, left), step, width);
        }
      }
    });
  }
  return status;
}

template <typename N>
void finish(const Matrix<N> u, Real<N> status) {
  const Real<N> nan = splat<Real<N>>(std::numeric_limits<Scalar<N>>::quiet_NaN());
  const bool has_failed = any(status != 0);
  for (int64_t i = 0; i < u.rows; ++i) {
    N* const row = &u(i, 0);
    for (int64_t j = 0; j < i; j += kWidth<N>) store(row + j, joined<N>(Pack<N>{}, i - j, load(row + j)));
    for (int64_t j = i; has_failed && j < u.rows; ++j) row[j] = choose(status != 0, number<N>(nan, nan), row[j]);
  }
}

template <typename N>
void run(const Problem& problem) {
  const auto a = problem.input<Element<N>>(0), result = problem.output<Element<N>>(0);
  int32_t* const statuses = problem.integers(1, 1);
  const int64_t order = a.rows, step = padded_row<N>(order);
  problem.require(a.columns == order && result.rows == order && result.columns == order);
  problem.for_members<N>(round_up(order, kBlock) * step, [&](Members members, N* scratch) {
    const Matrix<N> u{scratch, order, order, step};
    // The transpose of a lower factor is the upper factor of the transpose.
    read(a, members, u.transposed(problem.has(kLower)));
    const Real<N> status = factor(u);
    finish(u, status);
    write(u.transposed(problem.has(kLower)), members, result);
    write_integer(status, members, statuses);
  });
}

}  // namespace
}  // namespace keel::linalg
KEEL_END_FMA

namespace keel::linalg {

static void cholesky(const Call& call) {
  const Problem problem(call);
  problem.with_number([&]<typename N>(std::type_identity<N>) { run<N>(problem); });
}

KEEL_HANDLER("keel_cholesky", cholesky);

}  // namespace keel::linalg
