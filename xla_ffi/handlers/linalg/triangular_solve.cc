// keel_triangular_solve: (a, b) -> x, as BLAS's trsm. Only one triangle of a is read, where it lies.
//
// Every case is turned into a lower triangle on the left: x a = b is a' x' = b', an upper triangle is a lower one read
// backwards, and conj(a) x = b is a conj(x) = conj(b).
#include "xla_ffi/handlers/linalg/blocks.h"

KEEL_BEGIN_FMA
namespace keel::linalg {
namespace {

// A strip of right-hand sides takes about half of the first cache.
constexpr int64_t kStripBytes = 16 << 10;

// One right-hand side, whose numbers are `direction` apart, as are those of the matrix along one of its axes.
//
// Each unknown waits for the one before. So the numbers next to the diagonal go one by one, in registers, while the
// rest go in packs, far enough away that nothing waits for them.
template <typename E, int direction>
struct Substitution {
  // How many of the numbers before a block of rows, or after a block of columns, go in packs.
  KEEL_INLINE static int64_t packed(int64_t count) { return pack_start<E>(std::max<int64_t>(count - kBlock, 0)); }
  // Where the pack of the numbers from `index` on lies.
  KEEL_INLINE static int64_t pack(int64_t index) { return direction > 0 ? index : 1 - kWidth<E> - index; }

  // The rows that make no whole block.
  KEEL_INLINE static void one_by_one(const Matrix<E>& a, E* x, int64_t begin, int64_t end, bool is_unit) {
    for (int64_t i = begin; i < end; ++i) {
      E rest = x[i * direction];
      for (int64_t k = begin; k < i; ++k) rest = less_product(rest, a(i, k), x[k * direction]);
      x[i * direction] = is_unit ? rest : product(reciprocal(a(i, i)), rest);
    }
  }

  // `corner` is on the diagonal.
  KEEL_INLINE static void solve_block(const E* corner, int64_t down, int64_t across, E (&x)[kBlock], bool is_unit) {
    KEEL_UNROLL
    for (int r = 0; r < kBlock; ++r) {
      KEEL_UNROLL
      for (int k = 0; k < r; ++k) x[r] = less_product(x[r], corner[r * down + k * across], x[k]);
      if (!is_unit) x[r] = product(reciprocal(corner[r * (down + across)]), x[r]);
    }
  }

  static void by_rows(const Matrix<E> a, E* x, bool is_unit) {
    const int64_t down = a.row_step;
    one_by_one(a, x, 0, a.rows % kBlock, is_unit);
    for (int64_t i = a.rows % kBlock; i < a.rows; i += kBlock) {
      const E* const rows = a.data + i * down;
      const int64_t far = packed(i);
      E block[kBlock];
      KEEL_UNROLL
      for (int r = 0; r < kBlock; ++r) block[r] = x[(i + r) * direction];
      if (far) {
        NegatedSum<E> sums[kBlock] = {};
        for (int64_t k = 0; k < far; k += kWidth<E>) {
          const Pack<E> known = load(x + pack(k));
          KEEL_UNROLL
          for (int r = 0; r < kBlock; ++r) sums[r].add(known, load(rows + r * down + pack(k)));
        }
        KEEL_UNROLL
        for (int r = 0; r < kBlock; ++r) block[r] = block[r] + sums[r].template total<false>();
      }
      for (int64_t k = far; k < i; ++k) {
        KEEL_UNROLL
        for (int r = 0; r < kBlock; ++r)
          block[r] = less_product(block[r], rows[r * down + k * direction], x[k * direction]);
      }
      solve_block(rows + i * direction, down, direction, block, is_unit);
      KEEL_UNROLL
      for (int r = 0; r < kBlock; ++r) x[(i + r) * direction] = block[r];
    }
  }

  static void by_columns(const Matrix<E> a, E* x, bool is_unit) {
    const int64_t across = a.column_step, order = a.rows;
    for (int64_t j = 0; j + kBlock <= order; j += kBlock) {
      const E* const columns = a.data + j * across;
      const int64_t far = order - packed(order - j - kBlock);
      E block[kBlock];
      KEEL_UNROLL
      for (int c = 0; c < kBlock; ++c) block[c] = x[(j + c) * direction];
      solve_block(columns + j * direction, direction, across, block, is_unit);
      KEEL_UNROLL
      for (int c = 0; c < kBlock; ++c) x[(j + c) * direction] = block[c];
      for (int64_t i = j + kBlock; i < far; ++i) {
        E rest = x[i * direction];
        KEEL_UNROLL
        for (int c = 0; c < kBlock; ++c) rest = less_product(rest, block[c], columns[c * across + i * direction]);
        x[i * direction] = rest;
      }
      for (int64_t i = far; i < order; i += kWidth<E>) {
        Pack<E> rest = load(x + pack(i));
        KEEL_UNROLL
        for (int c = 0; c < kBlock; ++c) rest = less_product(rest, block[c], load(columns + c * across + pack(i)));
        store(x + pack(i), rest);
      }
    }
    one_by_one(a, x, order - order % kBlock, order, is_unit);
  }

  static void solve(const Matrix<E>& a, E* x, bool is_unit) {
    a.column_step == direction ? by_rows(a, x, is_unit) : by_columns(a, x, is_unit);
  }
};

// The rows of x are padded, and there is room for a block after the last.
template <typename E>
void solve_strip(const Matrix<E> a, const Matrix<E> x, bool is_unit) {
  for (int64_t i = 0; i < a.rows; i += kBlock) {
    const Factors<E> rows(a, i);
    subtract_products(&x(i, 0), rows, x.data, x.row_step, i, x.columns);
    Triangle<E>::of(rows, i, a.columns, is_unit).solve(&x(i, 0), x.row_step, x.columns);
  }
}

template <typename E>
void run(const Problem& problem) {
  const Stack<E> a = problem.input<E>(0), b = problem.input<E>(1), x = problem.output<E>(0);
  const bool is_right = problem.has(kRight), is_unit = problem.has(kUnit), is_conjugate = problem.has(kConjugate);
  const bool is_backward = problem.has(kLower) == is_right;
  const int64_t order = a.rows, sides = is_right ? b.rows : b.columns;
  problem.require(a.columns == order && b.step == order * sides && x.rows == b.rows && x.columns == b.columns);
  const auto lower = [&](int64_t member) {
    const Matrix<E> t = a[member].transposed(is_right);
    return is_backward ? Matrix<E>{&t(order - 1, order - 1), order, order, -t.row_step, -t.column_step} : t;
  };

  if (sides == 1) {
    return parallel_for(problem.batch, grain(problem.batch, problem.cycles, kGrainCycles), [&](int64_t i, int64_t end) {
      if (x.data != b.data) std::copy(b[i].data, b[end].data, x[i].data);
      for (; i < end; ++i) {
        const Matrix<E> row{x[i].data, 1, order, order};
        if (is_conjugate) conjugate_all(row);
        is_backward ? Substitution<E, -1>::solve(lower(i), &row(0, order - 1), is_unit)
                    : Substitution<E, 1>::solve(lower(i), row.data, is_unit);
        if (is_conjugate) conjugate_all(row);
      }
    });
  }

  const int64_t tiles = std::max<int64_t>(kStripBytes / (order * kTileWidth<E> * sizeof(E)), 1);
  const int64_t step = std::min(tiles * kTileWidth<E>, round_up(sides, kWidth<E>)), strips = (sides + step - 1) / step;
  const size_t bytes = (order + 2 * kBlock) * step * sizeof(E);
  problem.for_pieces(
      problem.batch * strips, problem.cycles / strips + 1, bytes, [&](int64_t piece, std::byte* scratch) {
        const int64_t member = piece / strips, left = piece % strips * step, width = std::min(step, sides - left);
        const Matrix<E> strip{reinterpret_cast<E*>(scratch) + kBlock * step, order, width, step};
        copy(b[member].transposed(is_right).block(0, left, order, width), strip);
        if (is_conjugate) conjugate_all(strip);
        solve_strip(lower(member), is_backward ? Matrix<E>{&strip(order - 1, 0), order, width, -step} : strip, is_unit);
        if (is_conjugate) conjugate_all(strip);
        copy(strip, x[member].transposed(is_right).block(0, left, order, width));
      });
}

}  // namespace
}  // namespace keel::linalg
KEEL_END_FMA

namespace keel::linalg {

static void triangular_solve(const Call& call) {
  const Problem problem(call);
  problem.with_element([&]<typename E>(std::type_identity<E>) { run<E>(problem); });
}

KEEL_HANDLER("keel_triangular_solve", triangular_solve);

}  // namespace keel::linalg
