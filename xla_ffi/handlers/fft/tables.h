// Roots of unity, and the cache in which all programs share the tables made from them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <numbers>
#include <vector>

#include "xla_ffi/handlers/fft/numbers.h"

namespace keel::fft {

// exp(i pi / 4 * part / whole), for part <= whole.
constexpr Complex<long double> within_octant(int64_t part, int64_t whole) {
  const long double angle = std::numbers::pi_v<long double> / 4 * part / whole;
  long double cosine = 1, sine = 1;
  for (int k = 20; k > 0; k -= 2) {
    cosine = 1 - cosine * (angle * angle / (k * (k - 1)));
    sine = 1 - sine * (angle * angle / (k * (k + 1)));
  }
  return {cosine, sine * angle};
}

// exp(-2 pi i power / order), by symmetry from `octant(part)`, which is `within_octant(part, order)`. Quarter turns
// are exact.
constexpr Complex<double> root_of_unity(int64_t power, int64_t order, const auto& octant) {
  const int64_t eighths = 8 * power / order, rest = 8 * power % order;
  Complex<double> z = octant(eighths % 2 ? order - rest : rest).template to<double>();
  if ((eighths + 1) & 2) z = {z.im, z.re};
  return {(eighths + 2) & 4 ? -z.re : z.re, eighths & 4 ? z.im : -z.im};
}

// The roots of one order, each as a product of two from short tables, which is rounded to double once.
class Roots {
 public:
  explicit Roots(int64_t order);
  // For a power from 0 up to, but without, the order.
  Complex<double> operator[](int64_t power) const;

 private:
  int64_t order_;
  int shift_;
  std::vector<Complex<long double>> coarse_, fine_;
};

// Prime factors in rising order, with repeats.
std::vector<int64_t> factors_of(int64_t number);

// What the cache holds. It never changes once it is made.
struct Tables {
  virtual ~Tables() = default;
  virtual size_t bytes() const = 0;
};

template <typename... Vectors>
size_t bytes_of(const Vectors&... vectors) {
  return (... + (vectors.capacity() * sizeof(vectors[0])));
}

using MakeTables = std::shared_ptr<const Tables> (*)(int64_t length, int variant);
std::shared_ptr<const Tables> find_tables(MakeTables make, int64_t length, int variant);

// `Kind(length, variant)`, made on first use.
template <typename Kind, typename Variant = int>
std::shared_ptr<const Kind> shared(int64_t length, Variant variant = {}) {
  const MakeTables make = [](int64_t length, int variant) -> std::shared_ptr<const Tables> {
    return std::make_shared<Kind>(length, static_cast<Variant>(variant));
  };
  return std::static_pointer_cast<const Kind>(find_tables(make, length, static_cast<int>(variant)));
}

}  // namespace keel::fft
