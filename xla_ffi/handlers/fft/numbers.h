// Complex arithmetic, on scalars and on vectors that hold real and imaginary parts in turn, as arrays do.
#pragma once

#include <cstdint>
#include <type_traits>

#include "xla_ffi/handlers/wide.h"

namespace keel::fft {

template <typename T>
struct Complex {
  T re, im;

  constexpr Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  constexpr Complex operator-(Complex z) const { return {re - z.re, im - z.im}; }
  constexpr Complex operator*(Complex z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
  constexpr Complex operator*(T factor) const { return {re * factor, im * factor}; }
  constexpr Complex conjugate() const { return {re, -im}; }
  template <typename U>
  constexpr Complex<U> to() const {
    return {static_cast<U>(re), static_cast<U>(im)};
  }
};

template <typename T>
Complex<T> load_complex(const T* parts) {
  return {parts[0], parts[1]};
}

template <typename T>
void store_complex(T* parts, Complex<T> z) {
  parts[0] = z.re;
  parts[1] = z.im;
}

// Complex numbers in a vector.
template <typename T>
inline constexpr int kNumbers = kLanes<T> / 2;

#if defined(__x86_64__)
// Vectors pass by reference, since an unoptimised caller has another calling convention for them.
template <bool alternating, typename V>
[[gnu::target("avx2,fma")]] void accumulate_fused(V& sum, const V& x, const V& y) {
  if constexpr (std::is_same_v<V, Vector<float>>) {
    sum = alternating ? __builtin_ia32_vfmaddsubps256(x, y, sum) : __builtin_ia32_vfmaddps256(x, y, sum);
  } else {
    sum = alternating ? __builtin_ia32_vfmaddsubpd256(x, y, sum) : __builtin_ia32_vfmaddpd256(x, y, sum);
  }
}

// Left to itself, GCC loads neighbouring numbers together and spends shuffles on parting them.
template <typename T>
[[gnu::target("avx2,fma")]] void broadcast(Vector<T>& vector, const T& number) {
  if constexpr (std::is_same_v<T, float>) {
    asm("vbroadcastss %1, %0" : "=x"(vector) : "m"(number));
  } else {
    asm("vbroadcastsd %1, %0" : "=x"(vector) : "m"(number));
  }
}
#endif

// With `wide`, for an x86 CPU that has AVX2 and FMA.
template <typename T, bool wide>
struct Arithmetic {
  using Real = T;
  using V = Vector<T>;

  static V all(T re, T im) {
    if constexpr (kLanes<T> == 8) {
      return V{re, im, re, im, re, im, re, im};
    } else {
      return V{re, im, re, im};
    }
  }
  static V all(T part) { return all(part, part); }
  // Of a number in a table.
  static V spread(const T& part) {
#if defined(__x86_64__)
    if constexpr (wide) {
      V vector;
      broadcast<T>(vector, part);
      return vector;
    }
#endif
    return all(part);
  }

  // Each number's two parts, picked from its own two.
  template <int re, int im>
  static V pick(V z) {
    if constexpr (kLanes<T> == 8) {
      return __builtin_shufflevector(z, z, re, im, re + 2, im + 2, re + 4, im + 4, re + 6, im + 6);
    } else {
      return __builtin_shufflevector(z, z, re, im, re + 2, im + 2);
    }
  }
  static V swapped(V z) { return pick<1, 0>(z); }
  static V without_imaginary(V z) {
    if constexpr (kLanes<T> == 8) {
      return __builtin_shufflevector(z, V{}, 0, 9, 2, 11, 4, 13, 6, 15);
    } else {
      return __builtin_shufflevector(z, V{}, 0, 5, 2, 7);
    }
  }
  // The numbers in the opposite order.
  static V reversed(V z) {
    if constexpr (kLanes<T> == 8) {
      return __builtin_shufflevector(z, z, 6, 7, 4, 5, 2, 3, 0, 1);
    } else {
      return __builtin_shufflevector(z, z, 2, 3, 0, 1);
    }
  }

  // x * y + z, part by part.
  static V multiply_add(V x, V y, V z) {
#if defined(__x86_64__)
    if constexpr (!wide) return x * y + z;
    accumulate_fused<false>(z, x, y);
#else
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      if constexpr (std::is_same_v<T, float>) {
        z[lane] = __builtin_fmaf(x[lane], y[lane], z[lane]);
      } else {
        z[lane] = __builtin_fma(x[lane], y[lane], z[lane]);
      }
    }
#endif
    return z;
  }

  // x + i y and x - i y.
  static V plus_i(V x, V y) { return multiply_add(swapped(y), all(-1, 1), x); }
  static V minus_i(V x, V y) { return multiply_add(-swapped(y), all(-1, 1), x); }

  // z (re + i im), where both parts of each number of `re` and `im` are alike.
  static V times(V z, V re, V im) {
#if defined(__x86_64__)
    if constexpr (wide) {
      V sum = swapped(z) * im;
      accumulate_fused<true>(sum, z, re);
      return sum;
    }
#endif
    return multiply_add(z, re, swapped(z) * (im * all(-1, 1)));
  }
  static V times(V z, const Complex<T>& w) { return times(z, spread(w.re), spread(w.im)); }
  static V times(V z, V w) { return times(z, pick<0, 0>(w), pick<1, 1>(w)); }
};

// Calls `body(Arithmetic<T, ...>())`, compiled for this CPU. The body should capture by value: it is copied to the
// stack, where no store to an array can be taken to change it.
template <typename T, typename Body>
[[gnu::flatten]] void with_arithmetic(const Body& body) {
#if defined(__x86_64__)
  if (has_avx2()) return with_avx2([&body] { Body{body}(Arithmetic<T, true>()); });
#endif
  Body{body}(Arithmetic<T, false>());
}

// Rows of vectors in a worker's scratch. A row holds one element of each of several lines that are transformed alike.
template <typename T>
struct Panel {
  T* data;
  // The real numbers in a row, which fill whole vectors.
  int64_t pitch;

  T* row(int64_t index) const { return data + index * pitch; }
  Panel from(int64_t index) const { return {row(index), pitch}; }
};

}  // namespace keel::fft
