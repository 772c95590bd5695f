#include "xla_ffi/handlers/fft/butterflies.h"

#include <algorithm>
#include <array>

#include "xla_ffi/handlers/fft/tables.h"

namespace keel::fft {
namespace {

// A root as whole vectors, which an instruction takes straight from memory.
template <typename T>
struct alignas(kVectorBytes) Rotation {
  // (cos, cos) and (-sin, sin)
  T cosine[kLanes<T>], sine[kLanes<T>];
};

template <typename T, int order>
constexpr std::array<Rotation<T>, order> kRoots = [] {
  std::array<Rotation<T>, order> roots{};
  for (int k = 0; k < order; ++k) {
    const Complex<double> w = root_of_unity(k, order, [](int64_t part) { return within_octant(part, order); });
    for (int lane = 0; lane < kLanes<T>; ++lane) {
      roots[k].cosine[lane] = w.re;
      roots[k].sine[lane] = lane % 2 ? w.im : -w.im;
    }
  }
  return roots;
}();

// Calls `put(k, y)` with each result of the transform of `get(0)` to `get(radix - 1)`, after the last `get`.
template <typename A, int radix>
void transform(const auto& get, const auto& put) {
  using V = typename A::V;
  const auto cosine = [](int k) { return load_vector(kRoots<typename A::Real, radix>[k % radix].cosine); };
  const auto sine = [](int k) { return load_vector(kRoots<typename A::Real, radix>[k % radix].sine); };
  if constexpr (radix == 2) {
    const V x = get(0), y = get(1);
    put(0, x + y);
    put(1, x - y);
  } else if constexpr (radix == 4) {
    const V x0 = get(0), x2 = get(2), even = x0 + x2, even_gap = x0 - x2;
    const V x1 = get(1), x3 = get(3), odd = x1 + x3, odd_gap = x1 - x3;
    put(0, even + odd);
    put(2, even - odd);
    put(1, A::minus_i(even_gap, odd_gap));
    put(3, A::plus_i(even_gap, odd_gap));
  } else if constexpr (radix == 8 || radix == 9 || radix == 16) {
    constexpr int first = radix == 9 ? 3 : 4, second = radix / first;
    V middle[first][second];
#pragma GCC unroll 4
    for (int j = 0; j < second; ++j) {
      transform<A, first>(
          [&](int i) { return get(i * second + j); },
          [&](int k, V y) {
            const V turned = A::swapped(y) * sine(j * k);
            middle[k][j] = j * k == 0 ? y : 4 * j * k == radix ? turned : A::multiply_add(y, cosine(j * k), turned);
          });
    }
#pragma GCC unroll 4
    for (int k = 0; k < first; ++k) {
      transform<A, second>([&](int j) { return middle[k][j]; }, [&](int i, V y) { put(i * first + k, y); });
    }
  } else {
    // Terms j and radix - j have conjugate roots: their sum meets the cosine, and their difference the sine.
    constexpr int half = radix / 2;
    const V x0 = get(0);
    V sums[half], gaps[half], total = x0;
#pragma GCC unroll 8
    for (int j = 0; j < half; ++j) {
      const V x = get(j + 1), y = get(radix - 1 - j);
      sums[j] = x + y;
      gaps[j] = A::swapped(x - y);
      total += sums[j];
    }
    put(0, total);
#pragma GCC unroll 8
    for (int k = 1; k <= half; ++k) {
      V cosines = A::multiply_add(sums[0], cosine(k), x0), sines = gaps[0] * sine(k);
#pragma GCC unroll 8
      for (int j = 1; j < half; ++j) {
        cosines = A::multiply_add(sums[j], cosine((j + 1) * k), cosines);
        sines = A::multiply_add(gaps[j], sine((j + 1) * k), sines);
      }
      put(k, cosines + sines);
      put(radix - k, cosines - sines);
    }
  }
}

// Terms that are summed by themselves, so that the error of a long sum grows slowly.
constexpr int kRun = 8;

// The same for any odd radix.
template <typename A>
void transform_by_matrix(int radix, const Complex<typename A::Real>* matrix, const auto& get, const auto& put) {
  using V = typename A::V;
  const int half = radix / 2;
  const V x0 = get(0);
  V sums[kLargestRadix / 2], gaps[kLargestRadix / 2], total = x0;
  for (int j = 0; j < half; ++j) {
    const V x = get(j + 1), y = get(radix - 1 - j);
    sums[j] = x + y;
    gaps[j] = x - y;
    total += sums[j];
  }
  put(0, total);
  for (int k = 1; k <= half; k += kMatrixRows) {
    V cosines[kMatrixRows], sines[kMatrixRows];
#pragma GCC unroll 4
    for (int i = 0; i < kMatrixRows; ++i) cosines[i] = x0, sines[i] = V{};
    for (int first = 0; first < half; first += kRun) {
      V cosine[kMatrixRows], sine[kMatrixRows];
#pragma GCC unroll 4
      for (int i = 0; i < kMatrixRows; ++i) cosine[i] = sine[i] = V{};
      for (int j = first; j < std::min(first + kRun, half); ++j, matrix += kMatrixRows) {
#pragma GCC unroll 4
        for (int i = 0; i < kMatrixRows; ++i) {
          cosine[i] = A::multiply_add(sums[j], A::spread(matrix[i].re), cosine[i]);
          sine[i] = A::multiply_add(gaps[j], A::spread(matrix[i].im), sine[i]);
        }
      }
#pragma GCC unroll 4
      for (int i = 0; i < kMatrixRows; ++i) cosines[i] += cosine[i], sines[i] += sine[i];
    }
#pragma GCC unroll 4
    for (int i = 0; i < kMatrixRows; ++i) {
      if (k + i > half) continue;
      put(k + i, A::plus_i(cosines[i], sines[i]));
      put(radix - k - i, A::minus_i(cosines[i], sines[i]));
    }
  }
}

// `radix` is 0 for one that goes by its matrix.
template <typename T, int radix, bool twiddled>
[[gnu::noinline]] void run_all(const Butterflies<T>& all, Panel<T> panel) {
  with_arithmetic<T>([=]<typename A>(A) {
    for (const Butterfly butterfly : all.list) {
      const Complex<T>* twiddles = twiddled ? all.twiddles + butterfly.twiddles : nullptr;
      T* at = panel.row(butterfly.row);
      const T* const end = at + panel.pitch;
      do {
        int64_t step = all.stride * panel.pitch;
        // Multiples of the step are cheaper to compute again than to hoist, spill and reload.
        asm volatile("" : "+r"(step));
        const auto get = [=](int j) { return load_vector(at + j * step); };
        const auto put = [=](int k, Vector<T> y) {
          store_vector(at + k * step, twiddled && k ? A::times(y, twiddles[k - 1]) : y);
        };
        if constexpr (radix) {
          transform<A, radix>(get, put);
        } else {
          transform_by_matrix<A>(all.radix, all.matrix, get, put);
        }
      } while ((at += kLanes<T>) != end);
    }
  });
}

}  // namespace

template <typename T>
void Butterflies<T>::run(Panel<T> panel) const {
  if (list.empty()) return;
  // The largest power of a prime comes last, so 2 has no twiddles. The square of 11 or 13 is rare.
  switch (twiddles ? -radix : radix) {
      // clang-format off
    case 2: return run_all<T, 2, false>(*this, panel);
    case 3: return run_all<T, 3, false>(*this, panel);
    case 4: return run_all<T, 4, false>(*this, panel);
    case 5: return run_all<T, 5, false>(*this, panel);
    case 7: return run_all<T, 7, false>(*this, panel);
    case 8: return run_all<T, 8, false>(*this, panel);
    case 9: return run_all<T, 9, false>(*this, panel);
    case 11: return run_all<T, 11, false>(*this, panel);
    case 13: return run_all<T, 13, false>(*this, panel);
    case 16: return run_all<T, 16, false>(*this, panel);
    case -3: return run_all<T, 3, true>(*this, panel);
    case -4: return run_all<T, 4, true>(*this, panel);
    case -5: return run_all<T, 5, true>(*this, panel);
    case -7: return run_all<T, 7, true>(*this, panel);
    case -8: return run_all<T, 8, true>(*this, panel);
    case -9: return run_all<T, 9, true>(*this, panel);
    case -16: return run_all<T, 16, true>(*this, panel);
    default: return twiddles ? run_all<T, 0, true>(*this, panel) : run_all<T, 0, false>(*this, panel);
      // clang-format on
  }
}

template struct Butterflies<float>;
template struct Butterflies<double>;

}  // namespace keel::fft
