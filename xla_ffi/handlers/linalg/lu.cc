// keel_lu: a -> (factors, pivots, status), as LAPACK's getrf. Pivots count from 1, and so does the status, which is the
// first column whose pivot is zero.
//
// keel_permutation: pivots from 0 -> the order in which their exchanges leave the rows.
#include <numeric>

#include "xla_ffi/handlers/linalg/blocks.h"

KEEL_BEGIN_FMA
namespace keel::linalg {
namespace {

// The columns that are eliminated together.
template <typename E>
constexpr int kPanel = std::max(2 * kWidth<E>, kBlock);

// The first of the largest numbers from `first` on. Those before it in its pack are zero or NaN, and neither wins.
template <typename E>
KEEL_INLINE int64_t find_pivot(const E* column, int64_t first, int64_t end) {
  using V = Vector<E>;
  using T = Scalar<E>;
  V best{}, where = splat<V>(first), place = places<E>() + T(pack_start<E>(first));
  for (int64_t i = pack_start<E>(first); i < end; i += kWidth<E>, place += T(kWidth<E>)) {
    V size = magnitude(load(column + i));
    if constexpr (kIsComplex<E>) size += exchanged<1>(size);
    where = size > best ? place : where;
    best = larger(best, size);
  }
  where = best == folded<Fold::kLargest, 1>(best) ? where : splat<V>(end);
  return int64_t(folded<Fold::kSmallest, 1>(where)[0]);
}

// Eliminates the columns of a panel from row and column `top` on. They are copied to `columns`, where each is
// contiguous. A finished row goes back at once and leaves zeros behind, so that loops can run over whole packs.
template <typename E>
void eliminate(const Matrix<E> a, int64_t top, E* columns, int32_t* pivots, int32_t& status) {
  const int64_t height = a.rows - top, width = std::min<int64_t>(kPanel<E>, a.columns - top);
  const int64_t steps = std::min(height, width), end = round_up(height, kWidth<E>), step = padded_row<E>(height);
  const Matrix<E> panel{columns, height, width, 1, step};
  for (int64_t k = 0; k < width; ++k) store(columns + k * step + end - kWidth<E>, Pack<E>{});
  copy(a.block(top, top, height, width), panel);
  for (int64_t j = 0; j < steps; ++j) {
    E *const column = columns + j * step, *const row = &a(top + j, 0);
    const int64_t winner = find_pivot(column, j, end), first = pack_start<E>(j + 1);
    pivots[top + j] = top + winner + 1;
    E upper[kPanel<E>] = {};
    for (int64_t k = 0; k < width; ++k) {
      E* const other = columns + k * step;
      upper[k] = other[winner];
      other[winner] = other[j];
      other[j] = E{};
    }
    if (winner != j) {
      E* const loser = &a(top + winner, 0);
      for (int64_t k = 0; k < a.columns; k += kWidth<E>) {
        const Pack<E> pack = load(row + k);
        store(row + k, load(loser + k));
        store(loser + k, pack);
      }
    }
    for (int64_t k = 0; k < width; ++k) row[top + k] = upper[k];
    if (magnitude(upper[j]) != 0) {
      const Divisor<E> divide(upper[j]);
      for (int64_t i = first; i < end; i += kWidth<E>) store(column + i, divide(load(column + i)));
    } else if (!status) {
      status = top + j + 1;
    }
    int64_t k = j + 1;
    for (; k + 1 < width; k += 2) {
      E *const x = columns + k * step, *const y = x + step;
      const E of_x = upper[k], of_y = upper[k + 1];
      for (int64_t i = first; i < end; i += kWidth<E>) {
        const Pack<E> multipliers = load(column + i);
        store(x + i, less_product(load(x + i), of_x, multipliers));
        store(y + i, less_product(load(y + i), of_y, multipliers));
      }
    }
    if (k < width) {
      E* const x = columns + k * step;
      const E of_x = upper[k];
      for (int64_t i = first; i < end; i += kWidth<E>) store(x + i, less_product(load(x + i), of_x, load(column + i)));
    }
  }
  if (height > steps)
    copy(panel.block(steps, 0, height - steps, width), a.block(top + steps, top, height - steps, width));
}

// Crout's order: each panel, and then each of its rows, gets all that it is owed at once.
template <typename E>
int32_t factor(const Matrix<E> a, E* columns, int32_t* pivots) {
  int32_t status = 0;
  for (int64_t top = 0; top < std::min(a.rows, a.columns); top += kPanel<E>) {
    const int64_t right = std::min(top + kPanel<E>, a.columns), bottom = std::min(top + kPanel<E>, a.rows);
    const int64_t blocks = top ? (a.rows - top + kBlock - 1) / kBlock : 0;
    for (int64_t i = top; i < top + blocks * kBlock; i += kBlock) {
      subtract_products(&a(i, top), Factors(a, i), &a(0, top), a.row_step, top, right - top);
    }
    eliminate(a, top, columns, pivots, status);
    // A strip stays in cache for all the panel's rows.
    constexpr int strip = 2 * kTileWidth<E>;
    for (int64_t left = right; left < a.columns; left += strip) {
      const int64_t width = std::min<int64_t>(strip, a.columns - left);
      for (int64_t i = top; i < bottom; i += kBlock) {
        const Factors<E> lower(a, i);
        subtract_products(&a(i, left), lower, &a(0, left), a.row_step, i, width);
        Triangle<E>::of(lower, i, a.columns, true).solve(&a(i, left), a.row_step, width);
      }
    }
  }
  return status;
}

// Each lane exchanges rows of its own.
template <typename N>
Real<N> factor_in_lanes(const Matrix<N> a, Members members, int32_t* pivots) {
  using R = Real<N>;
  const int64_t steps = std::min(a.rows, a.columns);
  R status{};
  for (int64_t j = 0; j < steps; ++j) {
    N* const row = &a(j, 0);
    R best{}, winner = splat<R>(j), place = winner;
    for (int64_t i = j; i < a.rows; ++i, place += 1) {
      const R size = magnitude(a(i, j));
      winner = size > best ? place : winner;
      best = larger(best, size);
    }
    write_integer(winner + 1, members, pivots + j, steps);
    // Either each row below is tried, or the winner of each lane.
    const bool by_rows = a.rows - j <= kMembers<N>;
    for (int64_t turn = by_rows; turn < std::min<int64_t>(a.rows - j, kMembers<N>); ++turn) {
      const int64_t i = by_rows ? j + turn : int64_t(winner[turn]);
      const auto moves = by_rows ? winner == Scalar<N>(i) : places<Scalar<N>>() == Scalar<N>(turn);
      N* const other = &a(i, 0);
      for (int64_t k = 0; k < a.columns && i != j; ++k) {
        const N x = load(row + k), y = load(other + k);
        store(row + k, choose(moves, y, x));
        store(other + k, choose(moves, x, y));
      }
    }
    const auto is_zero = magnitude(row[j]) == 0;
    status = (status == 0) & is_zero ? splat<R>(j + 1) : status;
    const Divisor<N> divide(choose(is_zero, number<N>(splat<R>(1)), row[j]));
    for (int64_t i = j + 1; i < a.rows; ++i) {
      N* const other = &a(i, 0);
      const N multiplier = divide(load(other + j));
      store(other + j, multiplier);
      for (int64_t k = j + 1; k < a.columns; ++k)
        store(other + k, less_product(load(other + k), multiplier, load(row + k)));
    }
  }
  return status;
}

template <typename N>
void run(const Problem& problem) {
  const auto a = problem.input<Element<N>>(0), result = problem.output<Element<N>>(0);
  const int64_t steps = std::min(a.rows, a.columns), step = kInLanes<N> ? a.columns : padded_row<N>(a.columns);
  int32_t *const pivots = problem.integers(1, steps), *const statuses = problem.integers(2, 1);
  // A float holds the number of a row.
  problem.require(result.rows == a.rows && result.columns == a.columns && a.rows < 1 << 23);
  const int64_t size = round_up(a.rows, kBlock) * step;
  const int64_t panel = kInLanes<N> ? 0 : kPanel<N> * (padded_row<N>(a.rows) + 64 / sizeof(N));
  // A result that needs no padding serves as the scratch.
  const bool is_direct = !kInLanes<N> && size == result.step && a.column_step == 1 && result.column_step == 1;
  problem.for_members<N>(panel + (is_direct ? 0 : size), [&](Members members, N* scratch) {
    N* const place = is_direct ? reinterpret_cast<N*>(result[members.first].data) : scratch + panel;
    const Matrix<N> work{place, a.rows, a.columns, step};
    if (!is_direct || a.data != result.data) read(a, members, work);
    if constexpr (kInLanes<N>) {
      write_integer(factor_in_lanes(work, members, pivots), members, statuses);
    } else {
      statuses[members.first] = factor(work, scratch, pivots + members.first * steps);
    }
    if (!is_direct) write(work, members, result);
  });
}

}  // namespace
}  // namespace keel::linalg
KEEL_END_FMA

namespace keel::linalg {

static void lu(const Call& call) {
  const Problem problem(call);
  problem.with_number([&]<typename N>(std::type_identity<N>) { run<N>(problem); });
}

// A pivot out of range does what JAX's indexing does: a negative one counts from the end, a read is clamped, and a
// write is dropped.
static void permutation(const Call& call) {
  const Array pivots = call.input(0), orders = call.output(0);
  const int64_t steps = pivots.shape().empty() ? 0 : pivots.shape().back();
  const int64_t rows = orders.shape().empty() ? 0 : orders.shape().back(), batch = steps ? pivots.size() / steps : 0;
  if (pivots.dtype() != XLA_FFI_DataType_S32 || orders.dtype() != XLA_FFI_DataType_S32 || steps < 1 || steps > rows ||
      orders.size() != batch * rows) {
    throw Error(Code::kInvalidArgument, "keel_permutation needs int32 pivots, at most one for each row.");
  }
  parallel_for(batch, grain(batch, 4 * rows, kGrainCycles), [&](int64_t begin, int64_t end) {
    for (int64_t member = begin; member < end; ++member) {
      const int32_t* const pivot = pivots.as<int32_t>() + member * steps;
      int32_t* const order = orders.as<int32_t>() + member * rows;
      std::iota(order, order + rows, 0);
      for (int64_t i = 0; i < steps; ++i) {
        const int64_t other = pivot[i] < 0 ? pivot[i] + rows : pivot[i];
        if (other >= 0 && other < rows) {
          std::swap(order[i], order[other]);
        } else {
          order[i] = order[other < 0 ? 0 : rows - 1];
        }
      }
    }
  });
}

KEEL_HANDLER("keel_lu", lu);
KEEL_HANDLER("keel_permutation", permutation);

}  // namespace keel::linalg
