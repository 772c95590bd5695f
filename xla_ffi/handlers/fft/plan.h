// The transform of one length, in place on a panel that stays in cache.
//
// The length is a product of radices, and a row's position is a number with one digit for each. A pass transforms
// along one digit. Powers of different primes need no twiddle factors between them (Good and Thomas), and those of one
// prime do (Cooley and Tukey). Both reorder the elements, which costs nothing: they are copied in and out anyway.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "xla_ffi/handlers/fft/butterflies.h"
#include "xla_ffi/handlers/fft/rows.h"
#include "xla_ffi/handlers/fft/tables.h"

namespace keel::fft {

enum class Input {
  kComplex,
  // Of odd length. Half of the results are conjugates of the others, so the butterflies that lead to them are left out.
  kReal,
};

template <typename T>
class Plan : public Tables {
 public:
  Plan(int64_t length, Input input);
  ~Plan() override;
  size_t bytes() const override;

  int64_t length() const { return length_; }
  // The rows that a panel must have.
  int64_t rows() const { return rows_ + extra_rows_; }
  // Where the elements go, and where the results are. Both end with one spare row.
  Order entries() const { return entries_; }
  Order exits() const { return exits_; }
  // The results of the inverse transform, but for its scale, are the same ones in another order.
  Order exits(bool inverse) const { return Order(inverse ? inverse_exits_ : exits_).first(length_); }

  void run(Panel<T> panel) const;

 private:
  struct Pass;

  int64_t length_, rows_, extra_rows_ = 0;
  Input input_;
  std::vector<uint32_t> entries_, exits_, inverse_exits_;
  std::vector<Pass> passes_;
  // The results in the first half that come from the second.
  std::vector<Move> mirrored_;
};

// Bluestein: j k = (j^2 + k^2 - (k - j)^2) / 2, so a transform is a convolution between two products with a chirp.
struct Chirp {
  explicit Chirp(int64_t length);

  // exp(-pi i j^2 / length)
  std::vector<Complex<double>> factors;
  // The other operand of the cyclic convolution, divided by its length, which is one that transforms quickly.
  std::vector<Complex<double>> kernel;
};

template <typename T>
std::vector<Complex<T>> rounded(const std::vector<Complex<double>>& numbers) {
  std::vector<Complex<T>> result(numbers.size());
  for (size_t i = 0; i < numbers.size(); ++i) result[i] = numbers[i].to<T>();
  return result;
}

}  // namespace keel::fft
