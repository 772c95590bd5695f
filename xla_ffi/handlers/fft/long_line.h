// The transform of one line that is too long for a panel, or has too few like it to fill one. Vectors and threads work
// on its parts.
#pragma once

#include <cstdint>
#include <memory>

#include "xla_ffi/handlers/fft/sweep.h"

namespace keel::fft {

// Whether a length is a product of two that are fit for panels. Any other needs a convolution of twice its size.
bool splits_well(int64_t length);

// -i w^k / 2, which `Rows::untangle` multiplies by, as fine[k % size] * coarse[k / size].
template <typename T>
struct Untangling : Tables {
  static constexpr int64_t kFine = 1 << 13;

  Untangling(int64_t length, bool inverse);
  size_t bytes() const override { return bytes_of(fine, coarse); }

  std::vector<Complex<T>> fine, coarse;
};

template <typename T>
class FourStep;
template <typename T>
class LongConvolution;

// Elements are contiguous.
template <typename T>
class LongLine {
 public:
  LongLine(int64_t length, bool real, bool inverse);

  // These two need a target apart from the source.
  void complex(Workers workers, T* source, T* target, T scale) const;
  void from_reals(Workers workers, T* source, T* target) const;
  // The last frequency is at `last`.
  void to_reals(Workers workers, T* source, const T* last, T* target, T scale) const;

 private:
  // Calls `put(k, z)` with each frequency in the first half of the transform of an odd number of reals.
  void half_spectrum(Workers workers, T* source, const auto& put) const;
  // All but the first and the last number.
  void untangle(Workers workers, const T* source, T* target) const;

  int64_t length_;
  bool inverse_;
  // One of these two.
  std::shared_ptr<const FourStep<T>> four_step_;
  std::shared_ptr<const LongConvolution<T>> convolution_;
  std::shared_ptr<const Untangling<T>> untangling_;
};

// Memory for a whole line, or a column of an array.
template <typename T>
class Temporary {
 public:
  explicit Temporary(int64_t reals) : memory_(reals * sizeof(T)) {}
  T* data() const { return reinterpret_cast<T*>(memory_.data()); }

 private:
  Scratch memory_;
};

// Calls `body(k)` for each k below `count`.
void for_each_element(Workers workers, int64_t count, const auto& body) {
  workers.share(count, sizeof(Complex<float>), [&body](int64_t begin, int64_t end) {
    for (const auto own = body; begin < end; ++begin) own(begin);
  });
}

}  // namespace keel::fft
