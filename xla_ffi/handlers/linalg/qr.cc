// keel_qr: a -> (factors, taus), as LAPACK's geqrf. The first result may have fewer rows, and gets the top ones.
// (a, c) -> (factors, taus, the product of the adjoint of Q with c) is the same, with the first step of least squares.
// keel_multiply_by_q: (factors, taus, c) -> the product of c with Q or its adjoint, as ormqr. Without c it gives the
// first columns of Q, as orgqr.
#include "xla_ffi/handlers/linalg/reflectors.h"

KEEL_BEGIN_FMA
namespace keel::linalg {
namespace {

template <typename N>
void factor(const Problem& problem) {
  const auto a = problem.input<Element<N>>(0);
  const auto result = problem.output<Element<N>>(0), taus = problem.output<Element<N>>(1, 1);
  const bool has_sides = problem.call.inputs() > 1;
  const auto c = has_sides ? problem.input<Element<N>>(1) : a, product = has_sides ? problem.output<Element<N>>(2) : a;
  const int64_t steps = std::min(a.rows, a.columns), sides = has_sides ? c.columns : 0;
  const int64_t size = column_step<N>(a.rows) * (a.columns + sides);
  problem.require(c.rows == a.rows && product.rows == a.rows && product.columns == c.columns);
  problem.require(result.rows <= a.rows && result.columns == a.columns && taus.columns == steps);
  problem.for_members<N>(size + steps, [&](Members members, N* scratch) {
    const Matrix<N> work = blank_columns(scratch, a.rows, a.columns + sides);
    read(a, members, work.block(0, 0, a.rows, a.columns));
    if (has_sides) read(c, members, work.block(0, a.columns, a.rows, sides));
    factor_qr(work, steps, scratch + size);
    if (has_sides) write(work.block(0, a.columns, a.rows, sides), members, product);
    write(work.block(0, 0, result.rows, a.columns), members, result);
    write(Matrix<N>{scratch + size, 1, steps, steps}, members, taus);
  });
}

// The reflectors of the first two operands, in scratch.
template <typename N>
struct Reflectors {
  Matrix<N> vectors;
  N* taus;

  // Multiplies x by Q or its adjoint. If x starts as the identity, reflectors leave the columns before theirs alone.
  void apply(const Matrix<N>& x, bool is_adjoint, bool is_identity) const {
    const int64_t width = std::min<int64_t>(group_of<N>(x.rows), 8), groups = (x.columns + width - 1) / width;
    const int64_t count = vectors.columns;
    const int64_t cycles = count * (40 + width * x.rows * sizeof(N) * (1 + kIsComplex<N>) / 24);
    parallel_for(groups, grain(groups, cycles, kPartCycles), [&](int64_t group, int64_t end) {
      for (int64_t left = group * width; group < end; ++group, left += width) {
        const int64_t right = std::min(left + width, x.columns), used = is_identity ? std::min(right, count) : count;
        for (int64_t turn = 0; turn < used; ++turn) {
          const int64_t j = is_adjoint ? turn : used - 1 - turn;
          const N tau = is_adjoint ? conjugate(taus[j]) : taus[j];
          reflect(&vectors(0, j), j, tau, x, is_identity ? std::max(left, j) : left, right);
        }
      }
    });
  }
};

// With a third operand it applies Q to that, and otherwise to the identity. c Q is the adjoint of Q* c*.
template <typename N>
void multiply(const Problem& problem) {
  using E = Element<N>;
  const bool is_identity = problem.call.inputs() < 3, is_right = !is_identity && problem.has(kRight);
  const Stack<E> a = problem.input<E>(0), taus = problem.input<E>(1, 1), result = problem.output<E>(0);
  const Stack<E> c = is_identity ? result : problem.input<E>(2);
  const int64_t rows = a.rows, count = taus.columns, columns = is_right ? c.rows : c.columns;
  problem.require(count <= std::min(rows, a.columns) && c.step == rows * columns && result.rows == c.rows &&
                  result.columns == c.columns && (!is_identity || columns <= rows));
  const int64_t step = column_step<N>(rows);
  problem.for_members<N>(step * (count + columns) + count, [&](Members members, N* scratch) {
    const Reflectors<N> reflectors{blank_columns(scratch, rows, count), scratch + step * (count + columns)};
    const Matrix<N> x = blank_columns(scratch + step * count, rows, columns);
    read(a, members, reflectors.vectors);
    read(taus, members, Matrix<N>{reflectors.taus, 1, count, count});
    if (is_identity) {
      std::memset(x.data, 0, step * columns * sizeof(N));
      for (int64_t j = 0; j < columns; ++j) x(j, j) = number<N>(splat<Real<N>>(1));
    } else {
      read(c, members, x.transposed(is_right));
    }
    if (is_right) conjugate_all(x.transposed());
    reflectors.apply(x, !is_identity && problem.has(kTranspose) != is_right, is_identity);
    if (is_right) conjugate_all(x.transposed());
    write(x.transposed(is_right), members, result);
  });
}

}  // namespace
}  // namespace keel::linalg
KEEL_END_FMA

namespace keel::linalg {

static void qr(const Call& call) {
  const Problem problem(call);
  problem.with_number([&]<typename N>(std::type_identity<N>) { factor<N>(problem); });
}

static void multiply_by_q(const Call& call) {
  const Problem problem(call);
  problem.with_number([&]<typename N>(std::type_identity<N>) { multiply<N>(problem); });
}

KEEL_HANDLER("keel_qr", qr);
KEEL_HANDLER("keel_multiply_by_q", multiply_by_q);

}  // namespace keel::linalg
