// The shortest transforms, in place on rows of a panel.
#pragma once

#include <cstdint>
#include <span>

#include "xla_ffi/handlers/fft/numbers.h"

namespace keel::fft {

// A prime up to this has butterflies of its own, whose error is half that of a convolution.
inline constexpr int kLargestRadix = 109;
// Results of a butterfly by a matrix, beside their mirror images, that are summed at once.
inline constexpr int kMatrixRows = 4;

struct Butterfly {
  // Its first row, and the position of the factor for its second result.
  uint32_t row, twiddles;
};

template <typename T>
struct Butterflies {
  // A prime, or 4, 8, 9 or 16.
  int radix;
  // From one row of a butterfly to the next.
  int64_t stride;
  std::span<const Butterfly> list;
  // Null if the results are not multiplied.
  const Complex<T>* twiddles;
  // The roots w^(j k) for j and k from 1 to radix / 2, as [k / kMatrixRows][j][k % kMatrixRows].
  const Complex<T>* matrix;

  void run(Panel<T> panel) const;
};

}  // namespace keel::fft
