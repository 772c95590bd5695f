// keel_fft: complex Fourier transforms of a length with small prime factors, one in each lane of a vector.
// passes/canonical/fourier.py builds every other transform from this one.
//
// Operands: the data, as complex[outer, length, middle, inner]; the length's roots of unity, exp(-2 pi i k / length);
// and, unless middle is 1, factors[length, middle] that multiply the transform. The result is
// complex[outer, middle, length, inner]. Data and result may be declared as arrays of real and imaginary parts.
//
// With `real`, it transforms rows of 2 * length real numbers into length + 1 frequencies, or back. The factors are
// then exp(-pi i k / length), for k below length.
#include <algorithm>
#include <array>
#include <complex>
#include <cstdint>
#include <utility>

#include "xla_ffi/handlers/wide.h"
#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"

namespace keel {
namespace {

constexpr int kLargestRadix = 61;
// Work for a few microseconds.
constexpr int64_t kGrainElements = 256;
// Numbers between the two work arrays. Strides are powers of two, so without it both would use the same cache sets.
constexpr int64_t kStagger = 17;

// One complex number of each of several transforms.
template <typename T>
struct Numbers {
  Vector<T> re, im;

  Numbers operator+(const Numbers& other) const { return {re + other.re, im + other.im}; }
  Numbers operator-(const Numbers& other) const { return {re - other.re, im - other.im}; }
  Numbers operator*(T factor) const { return {re * factor, im * factor}; }
  Numbers operator*(std::complex<T> w) const { return {re * w.real() - im * w.imag(), re * w.imag() + im * w.real()}; }
  Numbers operator*(const Numbers& w) const { return {re * w.re - im * w.im, re * w.im + im * w.re}; }
  Numbers conjugate() const { return {re, -im}; }
  // This plus, and minus, i times the other.
  Numbers plus_i(const Numbers& other) const { return {re - other.im, im + other.re}; }
  Numbers minus_i(const Numbers& other) const { return {re + other.im, im - other.re}; }
};

// The transform of the numbers x(0) to x(radix - 1). `roots[k * step]` is the k-th root of unity of that order.
template <typename T, int fixed>
void butterfly(const auto& x, Numbers<T>* y, int radix, const std::complex<T>* roots, int64_t step) {
  if constexpr (fixed == 2) {
    y[0] = x(0) + x(1);
    y[1] = x(0) - x(1);
  } else if constexpr (fixed == 4) {
    const Numbers<T> even = x(0) + x(2), even_gap = x(0) - x(2), odd = x(1) + x(3), odd_gap = x(1) - x(3);
    y[0] = even + odd;
    y[1] = even_gap.minus_i(odd_gap);
    y[2] = even - odd;
    y[3] = even_gap.plus_i(odd_gap);
  } else {
    // Terms j and radix - j have conjugate roots: their sum meets the cosine, and their difference the sine.
    const int half = radix / 2;
    Numbers<T> sums[(fixed ? fixed : kLargestRadix) / 2], gaps[(fixed ? fixed : kLargestRadix) / 2];
    y[0] = x(0);
    for (int j = 1; j <= half; ++j) {
      sums[j - 1] = x(j) + x(radix - j);
      gaps[j - 1] = x(j) - x(radix - j);
      y[0] = y[0] + sums[j - 1];
    }
    for (int k = 1; k <= half; ++k) {
      Numbers<T> cosines = x(0), sines{};
      for (int j = 0, power = k; j < half; ++j, power += power + k < radix ? k : k - radix) {
        cosines = cosines + sums[j] * roots[power * step].real();
        sines = sines + gaps[j] * roots[power * step].imag();
      }
      y[k] = cosines.plus_i(sines);
      y[radix - k] = cosines.minus_i(sines);
    }
  }
}

// A step of Stockham's algorithm, after steps whose radices multiply to `done`. `fixed` is the radix, or 0 for any.
template <typename T, int fixed>
void stage(const Numbers<T>* __restrict from, Numbers<T>* __restrict to, const std::complex<T>* __restrict roots,
           int64_t length, int64_t done, int any_radix) {
  const int radix = fixed ? fixed : any_radix;
  const int64_t step = length / radix;
  const auto group = [&]<bool twiddled>(int64_t first) {
    for (int64_t i = 0; i < done; ++i) {
      Numbers<T> y[fixed ? fixed : kLargestRadix];
      butterfly<T, fixed>([=](int j) -> const Numbers<T>& { return from[first + i + j * step]; }, y, radix, roots,
                          step);
      for (int k = 0; k < radix; ++k) {
        const Numbers<T> value = twiddled && k ? y[k] * roots[first * k] : y[k];
        to[first * radix + i + k * done].re = value.re;
        to[first * radix + i + k * done].im = value.im;
      }
    }
  };
  group.template operator()<false>(0);
  for (int64_t first = done; first < step; first += done) group.template operator()<true>(first);
}

// The radix to take out of `rest` next, or 0 if its factors are too large.
int next_radix(int64_t rest) {
  if (rest % 4 == 0) return 4;
  for (int radix = 2; radix <= kLargestRadix; ++radix) {
    if (rest % radix == 0) return radix;
  }
  return 0;
}

template <typename T>
std::pair<Vector<T>, Vector<T>> interleave(const Vector<T>& x, const Vector<T>& y) {
  if constexpr (kLanes<T> == 8) {
    return {__builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11),
            __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15)};
  } else {
    return {__builtin_shufflevector(x, y, 0, 4, 1, 5), __builtin_shufflevector(x, y, 2, 6, 3, 7)};
  }
}

template <typename T>
Numbers<T> separate(const Vector<T>& x, const Vector<T>& y) {
  if constexpr (kLanes<T> == 8) {
    return {__builtin_shufflevector(x, y, 0, 2, 4, 6, 8, 10, 12, 14),
            __builtin_shufflevector(x, y, 1, 3, 5, 7, 9, 11, 13, 15)};
  } else {
    return {__builtin_shufflevector(x, y, 0, 2, 4, 6), __builtin_shufflevector(x, y, 1, 3, 5, 7)};
  }
}

template <typename T>
void transpose(Vector<T> (&rows)[kLanes<T>]) {
#pragma GCC unroll 3
  for (int round = 1; round < kLanes<T>; round *= 2) {
    Vector<T> woven[kLanes<T>];
    for (int i = 0; i < kLanes<T> / 2; ++i) {
      std::tie(woven[2 * i], woven[2 * i + 1]) = interleave<T>(rows[i], rows[i + kLanes<T> / 2]);
    }
    for (int i = 0; i < kLanes<T>; ++i) rows[i] = woven[i];
  }
}

// Where the transforms of one vector lie in an array: element j of lane l is at starts[l] + j * stride.
// Distances count real numbers. Lanes past the last transform repeat it.
template <typename T>
struct Lines {
  static constexpr int lanes = kLanes<T>;
  std::array<T*, lanes> starts;
  int64_t stride;

  bool are_neighbours() const {
    for (int lane = 1; lane < lanes; ++lane) {
      if (starts[lane] != starts[0] + 2 * lane) return false;
    }
    return true;
  }

  template <typename Take>
  void read(int64_t length, const Take& take) const {
    int64_t j = 0;
    if (are_neighbours()) {
      for (const T* at = starts[0]; j < length; ++j, at += stride) {
        take(j, separate<T>(load_vector(at), load_vector(at + lanes)));
      }
    }
    for (; stride == 2 && j + lanes / 2 <= length; j += lanes / 2) {
      Vector<T> block[lanes];
      for (int lane = 0; lane < lanes; ++lane) block[lane] = load_vector(starts[lane] + 2 * j);
      transpose<T>(block);
      for (int i = 0; i < lanes / 2; ++i) take(j + i, Numbers<T>{block[2 * i], block[2 * i + 1]});
    }
    for (; j < length; ++j) {
      const auto part = [&]<size_t... lane>(int64_t at, std::index_sequence<lane...>) {
        return Vector<T>{starts[lane][at]...};
      };
      constexpr std::make_index_sequence<lanes> all;
      take(j, Numbers<T>{part(j * stride, all), part(j * stride + 1, all)});
    }
  }

  template <typename Give>
  void write(int64_t length, const Give& give) const {
    int64_t j = 0;
    if (are_neighbours()) {
      for (T* at = starts[0]; j < length; ++j, at += stride) {
        const Numbers<T> numbers = give(j);
        const auto [low, high] = interleave<T>(numbers.re, numbers.im);
        store_vector(at, low);
        store_vector(at + lanes, high);
      }
    }
    for (; stride == 2 && j + lanes / 2 <= length; j += lanes / 2) {
      Vector<T> block[lanes];
      for (int i = 0; i < lanes / 2; ++i) {
        const Numbers<T> numbers = give(j + i);
        block[2 * i] = numbers.re;
        block[2 * i + 1] = numbers.im;
      }
      transpose<T>(block);
      for (int lane = 0; lane < lanes; ++lane) store_vector(starts[lane] + 2 * j, block[lane]);
    }
    for (; j < length; ++j) {
      const Numbers<T> numbers = give(j);
      for (int lane = 0; lane < lanes; ++lane) {
        starts[lane][j * stride] = numbers.re[lane];
        starts[lane][j * stride + 1] = numbers.im[lane];
      }
    }
  }
};

// Turns the transform of x[0::2] + i x[1::2] into frequencies 1 to length - 1 of the real x. It also turns the
// conjugates of those back into the conjugate of that transform.
template <typename T>
void untangle(Numbers<T>* z, int64_t length, const std::complex<T>* factors) {
  for (int64_t k = 1; 2 * k <= length; ++k) {
    const Numbers<T> mirror = z[length - k].conjugate();
    const Numbers<T> even = (z[k] + mirror) * T(0.5), odd = (z[k] - mirror) * (factors[k] * T(0.5));
    z[k] = even.minus_i(odd);
    z[length - k] = even.plus_i(odd).conjugate();
  }
}

template <typename T>
struct Transforms {
  T *data, *factors, *result;
  const std::complex<T>* roots;
  int64_t outer, length, middle, inner;
  // The inverse transform is the conjugate of the transform of the conjugate: -1 for that, and else 1.
  T sign, scale;
  // Of a real transform, and else null.
  const std::complex<T>* real_factors;

  // Transforms number `first` and those in the following lanes. Both arrays have room for length + 1.
  void run(int64_t first, Numbers<T>* from, Numbers<T>* to) const {
    const int64_t taken = length + (real_factors && sign < 0), given = length + (real_factors && sign > 0);
    Lines<T> source{{}, 2 * middle * inner}, twiddles{{}, 2 * middle}, target{{}, 2 * inner};
    int64_t i = first % inner, m = first / inner % middle, o = first / inner / middle;
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      source.starts[lane] = data + 2 * ((o * taken * middle + m) * inner + i);
      twiddles.starts[lane] = factors ? factors + 2 * m : nullptr;
      target.starts[lane] = result + 2 * ((o * middle + m) * given * inner + i);
      if (first + lane + 1 < outer * middle * inner && ++i == inner) {
        i = 0;
        if (++m == middle) m = 0, ++o;
      }
    }
    source.read(taken, [from, sign = sign](int64_t j, const Numbers<T>& x) { from[j] = {x.re, x.im * sign}; });
    if (taken > length) {
      from[0] = Numbers<T>{from[0].re + from[length].re, from[length].re - from[0].re} * T(0.5);
      untangle(from, length, real_factors);
    }
    for (int64_t done = 1; done < length; std::swap(from, to)) {
      const int radix = next_radix(length / done);
      if (radix == 4) {
        stage<T, 4>(from, to, roots, length, done, radix);
      } else if (radix == 2) {
        stage<T, 2>(from, to, roots, length, done, radix);
      } else if (radix == 3) {
        stage<T, 3>(from, to, roots, length, done, radix);
      } else if (radix == 5) {
        stage<T, 5>(from, to, roots, length, done, radix);
      } else {
        stage<T, 0>(from, to, roots, length, done, radix);
      }
      done *= radix;
    }
    if (factors) twiddles.read(length, [from](int64_t j, const Numbers<T>& w) { from[j] = from[j] * w; });
    if (given > length) {
      from[length] = {from[0].re - from[0].im, Vector<T>{}};
      from[0] = {from[0].re + from[0].im, Vector<T>{}};
      untangle(from, length, real_factors);
    }
    target.write(given, [from, re = scale, im = scale * sign](int64_t j) {
      return Numbers<T>{from[j].re * re, from[j].im * im};
    });
  }
};

template <typename T>
void transform(const Call& call) {
  const bool real = call.scalar<bool>("real"), inverse = call.scalar<bool>("inverse");
  const int64_t length = call.input(1).size(), inner = call.scalar<int64_t>("inner");
  const bool has_factors = real || call.inputs() > 2;
  const int64_t middle = has_factors && length ? call.input(2).size() / length : 1;
  const size_t step = middle * inner * sizeof(std::complex<T>), plane = (length + (real && inverse)) * step;
  const int64_t outer = plane ? call.input(0).bytes() / plane : 0;
  bool valid = outer > 0 && call.output(0).bytes() == outer * (length + (real && !inverse)) * step &&
               (!has_factors || call.input(2).dtype() == call.input(1).dtype());
  for (int64_t rest = length; valid && rest > 1; rest /= std::max(next_radix(rest), 1)) valid = next_radix(rest);
  if (!valid) throw Error(Code::kInvalidArgument, "keel_fft needs whole transforms of a length with small factors.");

  const Transforms<T> transforms{.data = call.input(0).as<T>(),
                                 .factors = has_factors && !real ? call.input(2).as<T>() : nullptr,
                                 .result = call.output(0).as<T>(),
                                 .roots = call.input(1).as<std::complex<T>>(),
                                 .outer = outer,
                                 .length = length,
                                 .middle = middle,
                                 .inner = inner,
                                 .sign = T(inverse ? -1 : 1),
                                 .scale = T(call.scalar<double>("scale")),
                                 .real_factors = real ? call.input(2).as<std::complex<T>>() : nullptr};
  const int64_t vectors = (transforms.outer * middle * inner + kLanes<T> - 1) / kLanes<T>;
  parallel_for(vectors, (kGrainElements + length - 1) / length, [&](int64_t begin, int64_t end) {
    Scratch memory(2 * (length + kStagger) * sizeof(Numbers<T>));
    auto* numbers = reinterpret_cast<Numbers<T>*>(memory.data());
    with_wide_vectors([&] {
      for (int64_t i = begin; i < end; ++i) transforms.run(i * kLanes<T>, numbers, numbers + length + kStagger);
    });
  });
}

void fft(const Call& call) {
  const XLA_FFI_DataType dtype = call.input(1).dtype();
  if (dtype != XLA_FFI_DataType_C64 && dtype != XLA_FFI_DataType_C128) {
    throw Error(Code::kInvalidArgument, "keel_fft needs complex roots of unity.");
  }
  dtype == XLA_FFI_DataType_C64 ? transform<float>(call) : transform<double>(call);
}

KEEL_HANDLER("keel_fft", fft);

}  // namespace
}  // namespace keel
