// What the handlers of linear algebra share: their operands, the way into and out of scratch, and their threads.
//
// A handler copies a matrix into scratch, in the order that its algorithm wants and with padding for whole packs, and
// copies the answer out. So a result may share an operand's memory, and either may lie by rows or by columns.
// passes/select/linear_algebra.py makes the calls. Each has the attributes `flags`, and `cycles` for one matrix.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "xla_ffi/handlers/linalg/numbers.h"
#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel::linalg {

enum Flag : uint32_t {
  // Each lane of a vector takes a matrix of its own.
  kLanes = 1,
  // The first operand, or the first result, holds the transposes of its matrices.
  kOperandByColumns = 2,
  kResultByColumns = 4,
  kLower = 8,
  // The matrix that is applied stands on the right; is conjugated; is a transposed Q; has ones on its diagonal.
  kRight = 16,
  kConjugate = 32,
  kTranspose = 64,
  kUnit = 128,
};

// A thread claims work for this many cycles at once, and less than twice that is not shared.
inline constexpr int64_t kGrainCycles = 12'000;
// The parts of one matrix must move between the cores' caches, so it takes more to share them.
inline constexpr int64_t kPartCycles = 25'000;

constexpr int64_t round_up(int64_t number, int64_t multiple) { return (number + multiple - 1) / multiple * multiple; }

// How many pieces of work of `cycles` each a thread should claim at once.
constexpr int64_t grain(int64_t pieces, int64_t cycles, int64_t least_cycles) {
  return pieces * cycles < 2 * least_cycles ? pieces : least_cycles / cycles + 1;
}

template <typename N>
struct Matrix {
  N* data;
  int64_t rows, columns, row_step, column_step = 1;

  N& operator()(int64_t row, int64_t column) const { return data[row * row_step + column * column_step]; }
  Matrix transposed(bool wanted = true) const {
    return wanted ? Matrix{data, columns, rows, column_step, row_step} : *this;
  }
  Matrix block(int64_t top, int64_t left, int64_t height, int64_t width) const {
    return {&(*this)(top, left), height, width, row_step, column_step};
  }
};

// The matrices of an operand or a result: the first, and the distance to each next.
template <typename E>
struct Stack : Matrix<E> {
  int64_t step;

  Matrix<E> operator[](int64_t index) const {
    return {this->data + index * step, this->rows, this->columns, this->row_step, this->column_step};
  }
};

// The matrices that are worked on at once. Lanes beyond `count` repeat the last.
struct Members {
  int64_t first;
  int count;
};

// A call, with the checks that keep a malformed one within its buffers.
class Problem {
 public:
  // Throws if the CPU lacks fused multiply-adds.
  explicit Problem(const Call& call);

  bool has(Flag flag) const { return flags_ & flag; }
  void require(bool condition) const;

  // `rank` is 2 for matrices, 1 for single rows, and 0 for single numbers.
  template <typename E>
  Stack<E> input(size_t index, int rank = 2) const {
    return stack<E>(call.input(index), rank, index == 0 && has(kOperandByColumns));
  }
  template <typename E>
  Stack<E> output(size_t index, int rank = 2) const {
    return stack<E>(call.output(index), rank, index == 0 && has(kResultByColumns));
  }
  // `each` integers for each matrix.
  int32_t* integers(size_t index, int64_t each) const;

  // Calls `body` with the type of the first operand's elements.
  void with_element(const auto& body) const {
    switch (call.input(0).dtype()) {
      case XLA_FFI_DataType_F32:
        return body(std::type_identity<float>{});
      case XLA_FFI_DataType_F64:
        return body(std::type_identity<double>{});
      case XLA_FFI_DataType_C64:
        return body(std::type_identity<Complex<float>>{});
      case XLA_FFI_DataType_C128:
        return body(std::type_identity<Complex<double>>{});
      default:
        require(false);
    }
  }
  // The same, but in lanes if the flags say so.
  void with_number(const auto& body) const {
    with_element([&]<typename E>(std::type_identity<E> element) {
      has(kLanes) ? body(std::type_identity<InLanes<E>>{}) : body(element);
    });
  }

  // Calls `body(members, scratch)` for the whole batch, with scratch for so many numbers.
  template <typename N>
  void for_members(int64_t numbers, const auto& body) const {
    for_pieces((batch + kMembers<N> - 1) / kMembers<N>, cycles * kMembers<N>, numbers * sizeof(N),
               [&](int64_t group, std::byte* scratch) {
                 const int64_t first = group * kMembers<N>;
                 body(Members{first, int(std::min<int64_t>(kMembers<N>, batch - first))},
                      reinterpret_cast<N*>(scratch));
               });
  }
  void for_pieces(int64_t pieces, int64_t piece_cycles, size_t scratch_bytes, const auto& body) const {
    parallel_for(pieces, grain(pieces, piece_cycles, kGrainCycles), [&](int64_t begin, int64_t end) {
      const Scratch scratch(scratch_bytes);
      for (int64_t piece = begin; piece < end && (piece == begin || !call.cancelled()); ++piece) {
        body(piece, scratch.data());
      }
    });
  }

  const Call& call;
  int64_t batch = 1, cycles;

 private:
  // Its rows and columns.
  std::pair<int64_t, int64_t> extents(const Array& array, int rank, size_t element_size) const;

  template <typename E>
  Stack<E> stack(const Array& array, int rank, bool by_columns) const {
    const auto [rows, columns] = extents(array, rank, sizeof(E));
    return {Matrix<E>{array.as<E>(), rows, columns, columns}.transposed(by_columns), rows * columns};
  }

  uint32_t flags_;
};

// The numbers from one row of a matrix in scratch to the next: whole packs and blocks of four, and in distinct sets
// of the cache.
template <typename N>
constexpr int64_t padded_row(int64_t columns) {
  const int64_t length = round_up(columns, std::max(kWidth<N>, 4));
  return length * sizeof(N) % 512 ? length : length + 64 / sizeof(N);
}

KEEL_BEGIN_FMA

// Copies as much as `to` holds. In each, the rows or the columns must be contiguous.
template <typename E>
void copy(const Matrix<E>& from, const Matrix<E>& to);

// Between the top left corners of the members' matrices and scratch. `read` fills `to`, and `write` empties `from`.
template <typename N>
void read(const Stack<Element<N>>& from, Members members, const Matrix<N>& to);
template <typename N>
void write(const Matrix<N>& from, Members members, const Stack<Element<N>>& to);

// Writes a whole number for each member, `step` apart.
template <RealNumber R>
KEEL_INLINE void write_integer(R value, Members members, int32_t* to, int64_t step = 1) {
  for (int i = 0; i < members.count; ++i) to[(members.first + i) * step] = int32_t(lane(value, i));
}

// Of a matrix in scratch, with contiguous rows.
template <typename N>
void conjugate_all(const Matrix<N>& x) {
  if constexpr (kIsComplex<N>) {
    for (int64_t i = 0; i < x.rows; ++i) {
      for (N *at = &x(i, 0), *end = at + x.columns; at < end; ++at) at->im = -at->im;
    }
  }
}

KEEL_END_FMA

}  // namespace keel::linalg
