#include "xla_ffi/handlers/linalg/matrices.h"

namespace keel::linalg {

Problem::Problem(const Call& call)
    : call(call), cycles(call.scalar<int64_t>("cycles")), flags_(call.scalar<uint32_t>("flags")) {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) {
    throw Error(Code::kUnimplemented, "Keel's linear algebra needs a CPU with AVX2 and FMA.");
  }
#endif
  const std::span<const int64_t> shape = call.input(0).shape();
  require(shape.size() >= 2 && cycles > 0);
  for (const int64_t extent : shape.first(shape.size() - 2)) batch *= extent;
}

void Problem::require(bool condition) const {
  if (!condition) throw Error(Code::kInvalidArgument, "The arrays of a call of Keel's linear algebra do not fit.");
}

int32_t* Problem::integers(size_t index, int64_t each) const {
  const Array array = call.output(index);
  require(array.dtype() == XLA_FFI_DataType_S32 && array.size() == batch * each);
  return array.as<int32_t>();
}

std::pair<int64_t, int64_t> Problem::extents(const Array& array, int rank, size_t element_size) const {
  const std::span<const int64_t> shape = array.shape();
  require(std::ssize(shape) >= rank);
  const int64_t rows = rank > 1 ? shape[shape.size() - 2] : 1, columns = rank > 0 ? shape.back() : 1;
  require(rows > 0 && columns > 0 && array.bytes() == batch * rows * columns * element_size);
  return {rows, columns};
}

KEEL_BEGIN_FMA
namespace {

// Exchanges the odd blocks of `size` lanes of x with the even blocks of y.
template <size_t size, FloatVector V, size_t... i>
KEEL_INLINE void exchange(V& x, V& y, std::index_sequence<i...>) {
  constexpr size_t lanes = sizeof...(i);
  const V evens = __builtin_shufflevector(x, y, (i & size ? lanes + i - size : i)...);
  y = __builtin_shufflevector(x, y, (i & size ? lanes + i : i + size)...);
  x = evens;
}

// Of a square whose elements take `lanes / count` lanes each.
template <size_t count, size_t distance = 1, FloatVector V>
KEEL_INLINE void transpose(V* rows) {
  if constexpr (distance < count) {
    KEEL_UNROLL
    for (size_t i = 0; i < count; ++i) {
      if (!(i & distance)) exchange<distance * kMembers<V> / count>(rows[i], rows[i + distance], LaneIndices<V>{});
    }
    transpose<count, 2 * distance>(rows);
  }
}

// The start of the block of `width` after the one at `start`. The last block overlaps the one before.
KEEL_INLINE int64_t next_block(int64_t start, int64_t width, int64_t extent) {
  return start + width == extent ? extent : std::min(start + width, extent - width);
}

// Moves numbers between the members' matrices in `memory`, whose rows are contiguous, and `lanes`.
template <bool inward, typename N>
void move_lanes(Matrix<Element<N>> memory, int64_t step, int count, Matrix<N> lanes) {
  using T = Scalar<N>;
  using V = Vector<N>;
  constexpr int members = kMembers<N>, parts = 1 + kIsComplex<N>, width = members / parts;
  int64_t offsets[members];
  for (int i = 0; i < members; ++i) offsets[i] = std::min(i, count - 1) * step * parts;
  for (int64_t row = 0; row < lanes.rows; ++row) {
    T* const line = reinterpret_cast<T*>(&memory(row, 0));
    V* const held = reinterpret_cast<V*>(&lanes(row, 0));
    const int64_t apart = lanes.column_step * parts;
    if (lanes.columns < width) {
      for (int64_t k = 0; k < lanes.columns * parts; ++k) {
        V& number = held[k / parts * apart + k % parts];
        V all = inward ? V{} : number;
        KEEL_UNROLL
        for (int i = 0; i < members; ++i) inward ? all[i] = line[offsets[i] + k] : line[offsets[i] + k] = all[i];
        if (inward) number = all;
      }
      continue;
    }
    for (int64_t column = 0; column < lanes.columns; column = next_block(column, width, lanes.columns)) {
      V block[members];
      KEEL_UNROLL
      for (int i = 0; i < members; ++i) {
        block[i] = inward ? load(line + offsets[i] + column * parts) : held[(column + i / parts) * apart + i % parts];
      }
      transpose<members>(block);
      KEEL_UNROLL
      for (int i = 0; i < members; ++i) {
        if (inward) {
          held[(column + i / parts) * apart + i % parts] = block[i];
        } else {
          store(line + offsets[i] + column * parts, block[i]);
        }
      }
    }
  }
}

}  // namespace

template <typename E>
void copy(const Matrix<E>& source, const Matrix<E>& target) {
  constexpr int width = kWidth<E>;
  const bool is_flipped = target.column_step != 1 || (target.columns == 1 && target.row_step == 1);
  const Matrix<E> from = source.transposed(is_flipped), to = target.transposed(is_flipped);
  const int64_t rows = to.rows, columns = to.columns;
  if (columns >= width && from.column_step == 1) {
    for (int64_t i = 0; i < rows; ++i) {
      const E* const in = from.data + i * from.row_step;
      E* const out = to.data + i * to.row_step;
      for (int64_t j = 0; j < columns - width; j += width) store(out + j, load(in + j));
      store(out + columns - width, load(in + columns - width));
    }
  } else if (columns >= width && rows >= width && from.row_step == 1) {
    // The inner loop runs along the longer side.
    const bool is_wide = columns >= rows;
    const int64_t outer = is_wide ? rows : columns, inner = is_wide ? columns : rows;
    for (int64_t p = 0; p < outer; p = next_block(p, width, outer)) {
      for (int64_t q = 0; q < inner; q = next_block(q, width, inner)) {
        const int64_t i = is_wide ? p : q, j = is_wide ? q : p;
        Vector<E> block[width];
        KEEL_UNROLL
        for (int k = 0; k < width; ++k) block[k] = load(from.data + i + (j + k) * from.column_step);
        transpose<width>(block);
        KEEL_UNROLL
        for (int k = 0; k < width; ++k) store(to.data + (i + k) * to.row_step + j, block[k]);
      }
    }
  } else {
    const Matrix<E> in = from.transposed(rows > columns), out = to.transposed(rows > columns);
    for (int64_t i = 0; i < out.rows; ++i) {
      for (int64_t j = 0; j < out.columns; ++j) out(i, j) = in(i, j);
    }
  }
}

template <typename N>
void read(const Stack<Element<N>>& from, Members members, const Matrix<N>& to) {
  const Matrix<Element<N>> first = from[members.first];
  if constexpr (kInLanes<N>) {
    const bool by_columns = first.column_step != 1;
    move_lanes<true>(first.transposed(by_columns), from.step, members.count, to.transposed(by_columns));
  } else {
    copy(first, to);
  }
}

template <typename N>
void write(const Matrix<N>& from, Members members, const Stack<Element<N>>& to) {
  const Matrix<Element<N>> first = to[members.first].block(0, 0, from.rows, from.columns);
  if constexpr (kInLanes<N>) {
    const bool by_columns = first.column_step != 1;
    move_lanes<false>(first.transposed(by_columns), to.step, members.count, from.transposed(by_columns));
  } else {
    copy(from, first);
  }
}

#define KEEL_MOVES(N)                                                      \
  template void read(const Stack<Element<N>>&, Members, const Matrix<N>&); \
  template void write(const Matrix<N>&, Members, const Stack<Element<N>>&)
#define KEEL_COPIES(E)                                    \
  template void copy(const Matrix<E>&, const Matrix<E>&); \
  KEEL_MOVES(E);                                          \
  KEEL_MOVES(InLanes<E>)
KEEL_COPIES(float);
KEEL_COPIES(double);
KEEL_COPIES(Complex<float>);
KEEL_COPIES(Complex<double>);

KEEL_END_FMA

}  // namespace keel::linalg
