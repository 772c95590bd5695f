// Work on the rows of a panel other than butterflies: from and to arrays, and the steps of real transforms.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "xla_ffi/handlers/fft/numbers.h"

namespace keel::fft {

// The most vectors in a panel's row.
inline constexpr int kWidest = 16;

// For each element of a line, its row in a panel.
using Order = std::span<const uint32_t>;

// Where the lines of a panel lie in an array: element j of line l is at starts[l] + j * step.
template <typename T>
struct Lines {
  std::array<T*, kWidest * kNumbers<T>> starts;
  int count;
  int64_t step;
};

struct Move {
  uint32_t from, to;
};

template <typename T>
struct Rows {
  // Lanes past the last line get some line's values, and are never written back.
  static void gather(const Lines<T>& lines, Order order, Panel<T> panel);
  static void gather_reals(const Lines<T>& lines, Order order, Panel<T> panel);
  static void scatter(Panel<T> panel, Order order, T scale, const Lines<T>& lines);
  static void scatter_reals(Panel<T> panel, Order order, T scale, const Lines<T>& lines);

  // Two contiguous lines of reals, x and y, as the one line x + i y.
  static void gather_pairs(const Lines<T>& reals, const Lines<T>& imaginaries, Order order, Panel<T> panel);
  static void scatter_pairs(Panel<T> panel, Order order, T scale, const Lines<T>& reals, const Lines<T>& imaginaries);
  // Turns the transform of such a line, of odd length, into the first halves of x's and y's, or back. `order` ends with
  // a spare row. x's half starts at its front, and y's at its back.
  static void separate_pairs(Panel<T> panel, Order order, bool inverse);

  // Each row is multiplied by its factor on the way, unless these are null.
  static void move(Panel<T> from, Panel<T> to, std::span<const Move> moves, const Complex<T>* factors);
  static void conjugate(Panel<T> panel, std::span<const Move> moves);
  static void add(const T* row, T* sum, int64_t pitch);
  static void drop_imaginary(T* row, int64_t pitch);

  // Multiplies element k of line l by fine[k][l], whose rows are `pitch` apart, and by coarse[k] unless that is null.
  static void twist(Panel<T> panel, Order order, const T* fine, int64_t pitch, const Complex<T>* coarse);

  // Turns the transform of x[0::2] + i x[1::2] into the first half of that of the real x, which is one row longer, or
  // back. `factors[k]` is -i w^k / 2, or its conjugate, where w is the first root of unity of x's length.
  static void untangle(Panel<T> panel, Order order, const Complex<T>* factors, bool inverse);

  // Turns the first half of the transform of an odd number of reals into all of their Hartley transform, re - im.
  static void to_hartley(Panel<T> panel, Order order);
};

// One step of `untangle`, on the numbers k and half - k. `times` multiplies by factor k.
template <typename A, typename V>
void untangle_pair(V& low, V& high, const auto& times) {
  const V sum = A::multiply_add(high, A::all(1, -1), low), odd = times(A::multiply_add(-high, A::all(1, -1), low));
  low = A::multiply_add(sum, A::all(0.5), odd);
  high = A::multiply_add(sum, A::all(0.5, -0.5), -(odd * A::all(1, -1)));
}

}  // namespace keel::fft
