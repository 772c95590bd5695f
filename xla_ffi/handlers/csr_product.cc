// The product of a matrix in compressed sparse rows with a dense vector or matrix.
#include <algorithm>
#include <complex>

#include "xla_ffi/handlers/wide.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {
namespace {

// About five microseconds of work, counted in entries that meet one vector's worth of columns.
constexpr int64_t kGrainEntries = 8192;
// The vectors of a result's row that are summed in registers at once.
constexpr int kStrip = 4;

template <typename T>
T times(T x, T y) {
  return x * y;
}
// The standard operator would call a function that mends infinities, which a dense dot does not do.
template <typename T>
std::complex<T> times(std::complex<T> x, std::complex<T> y) {
  return {x.real() * y.real() - x.imag() * y.imag(), x.real() * y.imag() + x.imag() * y.real()};
}

template <typename T, typename Index>
struct Product {
  const T* values;
  const Index *starts, *columns;
  const T* dense;
  T* result;
  int64_t entries;
  uint64_t depth;
  int64_t width;

  // Entries [first, stop) times a column of the dense operand, in four sums that do not wait for each other.
  T sum(int64_t first, int64_t stop, const T* column, int64_t stride) const {
    const auto term = [&](int64_t entry) {
      const uint64_t at = int64_t{columns[entry]};
      return __builtin_expect(at < depth, 1) ? times(values[entry], column[at * stride]) : T{};
    };
    T a{}, b{}, c{}, d{};
    for (; first + 4 <= stop; first += 4) {
      a += term(first);
      b += term(first + 1);
      c += term(first + 2);
      d += term(first + 3);
    }
    for (; first < stop; ++first) a += term(first);
    return (a + b) + (c + d);
  }

  // The same for as many strips of `kVectors` vectors as fit from `column` on. Gives the column after them.
  template <int kVectors>
  int64_t strips(int64_t first, int64_t stop, int64_t column, T* row) const {
    for (; column + kVectors * kLanes<T> <= width; column += kVectors * kLanes<T>) {
      Vector<T> sums[kVectors] = {};
      for (int64_t entry = first; entry < stop; ++entry) {
        const uint64_t at = int64_t{columns[entry]};
        if (at >= depth) continue;
#pragma GCC unroll 4
        for (int k = 0; k < kVectors; ++k) {
          sums[k] += values[entry] * load_vector(dense + at * width + column + k * kLanes<T>);
        }
      }
#pragma GCC unroll 4
      for (int k = 0; k < kVectors; ++k) store_vector(row + column + k * kLanes<T>, sums[k]);
    }
    return column;
  }

  void rows(int64_t begin, int64_t end) const {
    for (int64_t row = begin; row < end; ++row) {
      const int64_t first = std::clamp<int64_t>(starts[row], 0, entries);
      const int64_t stop = std::min<int64_t>(starts[row + 1], entries);
      if (width == 1) {
        result[row] = sum(first, stop, dense, 1);
        continue;
      }
      T* const out = result + row * width;
      int64_t column = 0;
      if constexpr (std::is_floating_point_v<T>)
        column = strips<1>(first, stop, strips<kStrip>(first, stop, 0, out), out);
      for (; column < width; ++column) out[column] = sum(first, stop, dense + column, width);
    }
  }
};

template <typename T, typename Index>
void multiply(const Call& call) {
  const Array values = call.input(0), dense = call.input(3), result = call.output(0);
  const int64_t rows = result.shape()[0], width = result.size() / rows;
  const Product<T, Index> product{values.as<T>(),
                                  call.input(1).as<Index>(),
                                  call.input(2).as<Index>(),
                                  dense.as<T>(),
                                  result.as<T>(),
                                  values.size(),
                                  static_cast<uint64_t>(dense.shape()[0]),
                                  width};
  const int64_t each = (values.size() / rows + 2) * (1 + width / kLanes<T>);
  parallel_for(rows, kGrainEntries / each + 1, [&](int64_t begin, int64_t end) {
    with_wide_vectors([product, begin, end] { product.rows(begin, end); });
  });
}

template <typename T>
void multiply(const Call& call) {
  call.input(1).dtype() == XLA_FFI_DataType_S32 ? multiply<T, int32_t>(call) : multiply<T, int64_t>(call);
}

// The operands are the entries' values, where each row starts, the entries' columns, and the dense array. An entry
// whose column is out of range counts for nothing, as does the part of a row that lies outside the entries.
void csr_product(const Call& call) {
  const Array values = call.input(0), starts = call.input(1), columns = call.input(2), dense = call.input(3);
  const Array result = call.output(0);
  const bool has_indices = starts.dtype() == XLA_FFI_DataType_S32 || starts.dtype() == XLA_FFI_DataType_S64;
  if (!has_indices || columns.dtype() != starts.dtype() || columns.size() != values.size() ||
      values.dtype() != result.dtype() || dense.dtype() != result.dtype() || dense.shape().empty() ||
      result.shape().empty() || starts.size() != result.shape()[0] + 1 ||
      !std::ranges::equal(dense.shape().subspan(1), result.shape().subspan(1))) {
    throw Error(Code::kInvalidArgument, "The operands of a sparse product do not fit its result.");
  }
  if (result.size() == 0) return;
  switch (result.dtype()) {
    case XLA_FFI_DataType_F32:
      return multiply<float>(call);
    case XLA_FFI_DataType_F64:
      return multiply<double>(call);
    case XLA_FFI_DataType_C64:
      return multiply<std::complex<float>>(call);
    case XLA_FFI_DataType_C128:
      return multiply<std::complex<double>>(call);
    default:
      throw Error(Code::kInvalidArgument, "A sparse product takes float32, float64 and their complex types.");
  }
}

KEEL_HANDLER("keel_csr_product", csr_product);

}  // namespace
}  // namespace keel
