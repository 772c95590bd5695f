// keel_eigenvalues: a Hermitian matrix, of which one triangle counts -> (eigenvalues in rising order, status).
// keel_singular_values: a -> (singular values in falling order, status).
//
// Both run in lanes. A lane that has converged stands still, so no result depends on its neighbours. The status is 1
// where the matrix is not finite or the iteration has not converged.
#include "xla_ffi/handlers/linalg/reflectors.h"

KEEL_BEGIN_FMA
namespace keel::linalg {
namespace {

// LAPACK's limits: for each eigenvalue, and for Jacobi's method.
constexpr int kSweeps = 30;

template <typename R>
constexpr Scalar<R> kRounding = std::numeric_limits<Scalar<R>>::epsilon() / 2;

// The power of two that takes `largest` to where squares have the most room below them, and sums of squares fit.
template <FloatVector R>
KEEL_INLINE R scale_for(R largest) {
  constexpr Scalar<R> goal = kIsSingle<R> ? 0x1p40 : 0x1p400, least = kIsSingle<R> ? 0x1p-80 : 0x1p-600;
  const R infinity = splat<R>(std::numeric_limits<Scalar<R>>::infinity());
  return goal / (R)((Bits<R>)larger(largest, splat<R>(least)) & (Bits<R>)infinity);
}

// Scales a matrix with contiguous columns, or its lower triangle, and gives the factor. One that is not finite fails,
// and is cleared.
template <typename N>
Real<N> normalise(const Matrix<N> a, bool is_triangle, Real<N>& status) {
  using R = Real<N>;
  R largest{}, poison{};
  for (int64_t j = 0; j < a.columns; ++j) {
    for (int64_t i = is_triangle ? j : 0; i < a.rows; ++i) {
      largest = larger(largest, larger(magnitude(real(a(i, j))), magnitude(imaginary(a(i, j)))));
      poison += real(a(i, j) - a(i, j)) + imaginary(a(i, j) - a(i, j));
    }
  }
  status = poison == 0 ? status : splat<R>(1);
  const R scale = poison == 0 ? scale_for(largest) : splat<R>(1);
  for (int64_t j = 0; j < a.columns; ++j) {
    for (int64_t i = is_triangle ? j : 0; i < a.rows; ++i) store(&a(i, j), choose(poison == 0, scale * a(i, j), N{}));
  }
  return scale;
}

// Into rising order.
template <FloatVector R>
void sort(R* values, int64_t count) {
  for (int64_t i = 1; i < count; ++i) {
    R carried = values[i];
    for (int64_t k = 0; k < i; ++k) {
      const R held = values[k];
      values[k] = smaller(held, carried);
      carried = carried < held ? held : carried;
    }
    values[i] = carried;
  }
}

// As LAPACK's hetd2 on the lower triangle. It gives the diagonal, and the squares of the numbers beside it.
template <typename N>
void tridiagonalise(const Matrix<N> a, N* w, Real<N>* diagonal, Real<N>* couplings) {
  using R = Real<N>;
  const int64_t order = a.rows;
  for (int64_t j = 0; j + 2 < order; ++j) {
    N* const v = &a(0, j);
    const N tau = make_reflector(v, j + 1, order);
    couplings[j] = plus_square(R{}, v[j + 1]);
    v[j + 1] = number<N>(splat<R>(1));
    for (int64_t k = j + 1; k < order; ++k) store(w + k, N{});
    // w = -A v, column by column.
    for (int64_t k = j + 1; k < order; ++k) {
      const N *const column = &a(0, k), weight = load(v + k);
      N total = less(load(w + k), real(column[k]), weight);
      for (int64_t i = k + 1; i < order; ++i) {
        store(w + i, less_product(load(w + i), load(column + i), weight));
        total = less_product<true>(total, load(column + i), load(v + i));
      }
      store(w + k, product(-tau, total));
    }
    N dot{};
    for (int64_t k = j + 1; k < order; ++k) dot = less_product<true>(dot, load(w + k), load(v + k));
    const N shift = splat<R>(-0.5) * product(tau, dot);
    for (int64_t k = j + 1; k < order; ++k) store(w + k, less_product(load(w + k), shift, load(v + k)));
    for (int64_t k = j + 1; k < order; ++k) {
      N *const column = &a(0, k), of_v = load(w + k), of_w = load(v + k);
      for (int64_t i = k; i < order; ++i) {
        store(column + i,
              less_product<true>(less_product<true>(load(column + i), of_v, load(v + i)), of_w, load(w + i)));
      }
    }
  }
  if (order > 1) couplings[order - 2] = plus_square(R{}, a(order - 1, order - 2));
  for (int64_t j = 0; j < order; ++j) diagonal[j] = real(a(j, j));
}

// The QL iteration of Pal, Walker and Kahan, as LAPACK's sterf. `e` holds squares, and the eigenvalues replace `d`.
template <FloatVector R>
void diagonalise(R* d, R* e, int64_t order, R& status) {
  using T = Scalar<R>;
  // A graded matrix keeps its small eigenvalues if they come first.
  const auto flips = magnitude(d[order - 1]) < magnitude(d[0]);
  for (auto [values, count] : {std::pair{d, order}, std::pair{e, order - 1}}) {
    for (R *low = values, *high = values + count - 1; low < high; ++low, --high) {
      const R first = *low;
      *low = flips ? *high : first;
      *high = flips ? first : *high;
    }
  }
  for (int64_t top = 0; top + 1 < order; ++top) {
    for (int sweep = 0;; ++sweep) {
      // In each lane, the last row of the block that starts at the top.
      R last = splat<R>(order - 1), place = last;
      for (int64_t i = order - 2; i >= top; --i) {
        place -= 1;
        // A coupling whose square is this small would be lost in the sweep, which then stalls.
        const R bound = larger(kRounding<R> * kRounding<R> * magnitude(d[i] * d[i + 1]),
                               splat<R>(std::numeric_limits<T>::min() / (kRounding<R> * kRounding<R>)));
        e[i] = e[i] > bound ? e[i] : R{};
        last = e[i] == 0 ? place : last;
      }
      const auto goes_on = last > T(top);
      if (!any(goes_on)) break;
      if (sweep == 2 * kSweeps) {
        status = goes_on ? splat<R>(1) : status;
        break;
      }
      const R half_gap = T(0.5) * (d[top + 1] - d[top]);
      const R shift = d[top] - e[top] / (half_gap + with_sign(root(plus_square(e[top], half_gap)), half_gap));
      const int64_t bottom = int64_t(folded<Fold::kLargest, 1>(last)[0]);
      R cosine = splat<R>(1), sine{}, gamma = d[bottom] - shift, p = gamma * gamma;
      place = splat<R>(bottom);
      for (int64_t i = bottom - 1; i >= top; --i) {
        place -= 1;
        const auto is_inside = place < last;
        const R sum = p + e[i], old_cosine = cosine, old_gamma = gamma, shifted = d[i] - shift;
        if (i + 1 < bottom) e[i + 1] = place + 1 < last ? sine * sum : e[i + 1];
        cosine = is_inside ? p / sum : splat<R>(1);
        sine = is_inside ? e[i] / sum : R{};
        gamma = is_inside ? less(cosine * shifted, sine, old_gamma) : shifted;
        d[i + 1] = is_inside ? old_gamma + (d[i] - gamma) : d[i + 1];
        p = cosine != 0 ? gamma * (gamma / cosine) : old_cosine * e[i];
      }
      e[top] = goes_on ? sine * p : e[top];
      d[top] = goes_on ? shift + gamma : d[top];
    }
  }
}

template <typename N>
void find_eigenvalues(const Problem& problem) {
  using R = Real<N>;
  const auto a = problem.input<Element<N>>(0);
  const auto values = problem.output<Scalar<N>>(0, 1);
  int32_t* const statuses = problem.integers(1, 1);
  const int64_t order = a.rows;
  problem.require(a.columns == order && values.columns == order);
  problem.for_members<N>(order * (order + 3), [&](Members members, N* scratch) {
    const Matrix<N> work = blank_columns(scratch, order, order);
    R *const d = reinterpret_cast<R*>(scratch + order * (order + 1)), *const e = d + order, status{};
    read(a, members, work.transposed(!problem.has(kLower)));
    for (int64_t j = 0; j < order; ++j) work(j, j) = number<N>(real(work(j, j)));
    const R unscale = 1 / normalise(work, true, status);
    tridiagonalise(work, scratch + order * order, d, e);
    diagonalise(d, e, order, status);
    for (int64_t j = 0; j < order; ++j) d[j] *= unscale;
    sort(d, order);
    write(Matrix<R>{d, 1, order, order}, members, values);
    write_integer(status, members, statuses);
  });
}

// Hestenes' method: rotates pairs of columns until all are orthogonal.
template <typename N>
void orthogonalise(const Matrix<N> a, Real<N>& status) {
  using R = Real<N>;
  const Scalar<N> tolerance = kRounding<R> * (2 + root(Scalar<N>(a.rows)));
  // Columns that lie in fewer dimensions than their number shrink for ever. Below this, squares are not exact either.
  const Scalar<N> least = std::numeric_limits<Scalar<N>>::min() / (kRounding<R> * kRounding<R>);
  for (int sweep = 0;; ++sweep) {
    Bits<R> has_moved{};
    // Pairs with equal sums share no column, so their rotations overlap.
    for (int64_t sum = 1; sum < 2 * a.columns - 2; ++sum) {
      for (int64_t left = std::max<int64_t>(sum - a.columns + 1, 0); 2 * left < sum; ++left) {
        N *const x = &a(0, left), *const y = &a(0, sum - left), dot{};
        R xx{}, yy{};
        for (int64_t i = 0; i < a.rows; ++i) {
          xx = plus_square(xx, load(x + i));
          yy = plus_square(yy, load(y + i));
          dot = less_product<true>(dot, load(x + i), load(y + i));
        }
        const R length = root(xx) * root(yy), size = magnitude(dot);
        const auto moves = (size > tolerance * length) & (smaller(xx, yy) > least);
        if (!any(moves)) continue;
        has_moved |= moves;
        // The tangent is dot / (gap + sign(gap) sqrt(gap^2 + |dot|^2)), in units in which the squares fit.
        const R gap = Scalar<N>(0.5) * (yy - xx), unit = 1 / (magnitude(gap) + size);
        const R span = magnitude(unit * gap) + root(plus_square(plus_square(R{}, unit * gap), unit * dot));
        const N tangent = (1 / with_sign(span, gap)) * (unit * dot);
        // As corrections to the columns, since a cosine that rounds to 1 would lengthen them each time.
        const R square = plus_square(R{}, tangent), secant = root(1 + square), loss = square / (secant + square + 1);
        const N sine = (1 - loss) * tangent;
        for (int64_t i = 0; i < a.rows; ++i) {
          const N p = load(x + i), q = load(y + i);
          store(x + i, choose(moves, p - less_product<true>(loss * p, sine, q), p));
          store(y + i, choose(moves, q - less_product(loss * q, -sine, p), q));
        }
      }
    }
    if (!any(has_moved)) return;
    if (sweep == 2 * kSweeps) {
      status = has_moved ? splat<R>(1) : status;
      return;
    }
  }
}

template <typename N>
void find_singular_values(const Problem& problem) {
  using R = Real<N>;
  const auto a = problem.input<Element<N>>(0);
  const auto values = problem.output<Scalar<N>>(0, 1);
  int32_t* const statuses = problem.integers(1, 1);
  const int64_t rows = std::max(a.rows, a.columns), count = std::min(a.rows, a.columns);
  problem.require(values.columns == count);
  problem.for_members<N>(count * (rows + 1), [&](Members members, N* scratch) {
    Matrix<N> work = blank_columns(scratch, rows, count);
    R *const found = reinterpret_cast<R*>(scratch + count * rows), status{};
    read(a, members, work.transposed(a.rows < a.columns));
    const R unscale = 1 / normalise(work, false, status);
    if (rows > count) {
      factor_qr(work, count, scratch + count * rows);
      work.rows = count;
      for (int64_t j = 0; j < count; ++j) {
        for (int64_t i = j + 1; i < count; ++i) store(&work(i, j), N{});
      }
    }
    orthogonalise(work, status);
    for (int64_t j = 0; j < count; ++j) {
      const R scale = normalise(work.block(0, j, count, 1), false, status);
      found[j] = root(squares(&work(0, j), 0, count)) / scale * unscale;
    }
    sort(found, count);
    std::reverse(found, found + count);
    write(Matrix<R>{found, 1, count, count}, members, values);
    write_integer(status, members, statuses);
  });
}

}  // namespace
}  // namespace keel::linalg
KEEL_END_FMA

namespace keel::linalg {

static void eigenvalues(const Call& call) {
  const Problem problem(call);
  problem.with_element([&]<typename E>(std::type_identity<E>) { find_eigenvalues<InLanes<E>>(problem); });
}

static void singular_values(const Call& call) {
  const Problem problem(call);
  problem.with_element([&]<typename E>(std::type_identity<E>) { find_singular_values<InLanes<E>>(problem); });
}

KEEL_HANDLER("keel_eigenvalues", eigenvalues);
KEEL_HANDLER("keel_singular_values", singular_values);

}  // namespace keel::linalg
