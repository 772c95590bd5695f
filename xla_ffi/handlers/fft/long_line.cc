#include "xla_ffi/handlers/fft/long_line.h"

#include <cmath>

namespace keel::fft {
namespace {

// Up to this length each twiddle factor of the four steps is in a table. Beyond it, each is a product of two.
constexpr int64_t kLongestWholeTable = 1 << 16;

enum class Kind { kForward, kInverse, kOddReal };

// The largest divisor up to the square root.
int64_t shorter_side(int64_t length) {
  int64_t side = std::sqrt(length);
  while (length % side) --side;
  return side;
}

}  // namespace

bool splits_well(int64_t length) {
  const int64_t side = shorter_side(length);
  return side >= 4 && length / side <= std::max<int64_t>(1 << 13, 64 * side);
}

// The line as a matrix: a transform of each column, twiddle factors, a transposition, and one of each column again.
// The first three are one sweep from source to target, and the last is in place.
template <typename T>
class FourStep : public Tables {
 public:
  FourStep(int64_t length, Kind kind) : kind_(kind) {
    const int64_t side = shorter_side(length), columns = length / side;
    first_ = shared<Plan<T>>(side, kind == Kind::kOddReal ? Input::kReal : Input::kComplex);
    second_ = shared<Plan<T>>(columns, Input::kComplex);
    kept_ = kind == Kind::kOddReal ? side / 2 + 1 : side;
    most_ = lines_in_panel(*first_, columns);
    const Roots roots(length);
    const auto twiddle = [&](int64_t k, int64_t column) {
      const Complex<T> w = roots[column < columns ? k * column : 0].template to<T>();
      return kind == Kind::kInverse ? w.conjugate() : w;
    };
    const int64_t panels = (columns + most_ - 1) / most_, listed = length <= kLongestWholeTable ? panels : 1;
    fine_.reserve(listed * kept_ * most_);
    for (int64_t panel = 0; panel < listed; ++panel) {
      for (int64_t k = 0; k < kept_; ++k) {
        for (int line = 0; line < most_; ++line) fine_.push_back(twiddle(k, panel * most_ + line));
      }
    }
    coarse_.resize(listed < panels ? panels * kept_ : 0);
    for (int64_t i = 0; i < std::ssize(coarse_); ++i) coarse_[i] = twiddle(i % kept_, i / kept_ * most_);
  }

  size_t bytes() const override { return bytes_of(fine_, coarse_); }
  int64_t side() const { return first_->length(); }
  // Result k1 + side() * k2 is at k1 + kept() * k2. Of real elements, only half of the k1 are kept.
  int64_t kept() const { return kept_; }

  void run(Workers workers, T* source, T* target, T scale) const {
    const bool inverse = kind_ == Kind::kInverse, real = kind_ == Kind::kOddReal;
    const int64_t columns = second_->length(), parts = real ? 1 : 2;
    const Counts counts{1, 1, columns};
    const auto from = Layout<T>::rows(source, parts * columns, parts), to = Layout<T>::rows(target, 2, 2 * kept_);
    const Order entries = first_->entries().first(side()), exits = first_->exits(inverse).first(kept_);
    sweep(workers, *first_, columns, most_, [&](int64_t first, int count, Panel<T> panel) {
      (real ? Rows<T>::gather_reals : Rows<T>::gather)(from.lines(counts, first, count), entries, panel);
      first_->run(panel);
      const Complex<T>* fine = &fine_[coarse_.empty() ? first * kept_ : 0];
      const Complex<T>* coarse = coarse_.empty() ? nullptr : &coarse_[first / most_ * kept_];
      Rows<T>::twist(panel, exits, &fine->re, 2 * most_, coarse);
      Rows<T>::scatter(panel, exits, 1, to.lines(counts, first, count));
    });
    const auto transposed = Layout<T>::rows(target, 2 * kept_, 2);
    transform_lines(workers, *second_, inverse, scale, {1, 1, kept_}, transposed, transposed);
  }

 private:
  Kind kind_;
  std::shared_ptr<const Plan<T>> first_, second_;
  int64_t kept_;
  int most_;
  // [panel][k][line]. With `coarse_`, as [panel][k], only the first panel's.
  std::vector<Complex<T>> fine_, coarse_;
};

// Bluestein's, by two transforms in four steps.
template <typename T>
class LongConvolution : public Tables {
 public:
  LongConvolution(int64_t length, int) {
    Chirp chirp(length);
    const int64_t padded = chirp.kernel.size();
    std::vector<Complex<double>> spectrum(padded);
    // Nothing may cancel the making of a table.
    shared<FourStep<double>>(padded, Kind::kForward)->run({nullptr, true}, &chirp.kernel[0].re, &spectrum[0].re, 1);
    chirp_ = rounded<T>(chirp.factors);
    spectrum_ = rounded<T>(spectrum);
    four_step_ = shared<FourStep<T>>(padded, Kind::kForward);
  }

  size_t bytes() const override { return bytes_of(chirp_, spectrum_); }

  // Calls `put(k, z)` with each of the first `count` results of the transform of the numbers `get(j)`.
  void run(Workers workers, const auto& get, int64_t count, const auto& put) const {
    const int64_t length = chirp_.size(), padded = spectrum_.size();
    const Temporary<T> memory(4 * padded);
    T *const first = memory.data(), *const second = first + 2 * padded;
    const Complex<T>* chirp = chirp_.data();
    for_each_element(workers, padded,
                     [=](int64_t j) { store_complex(first + 2 * j, j < length ? get(j) * chirp[j] : Complex<T>{}); });
    four_step_->run(workers, first, second, 1);
    const T* spectrum = &spectrum_[0].re;
    workers.share(padded / kNumbers<T>, kVectorBytes, [=](int64_t begin, int64_t end) {
      with_arithmetic<T>([=]<typename A>(A) {
        for (int64_t i = begin * kLanes<T>; i < end * kLanes<T>; i += kLanes<T>) {
          store_vector(second + i, A::times(load_vector(second + i), load_vector(spectrum + i)));
        }
      });
    });
    four_step_->run(workers, second, first, 1);
    for_each_element(workers, count,
                     [=](int64_t k) { put(k, load_complex(first + 2 * (k ? padded - k : 0)) * chirp[k]); });
  }

 private:
  std::shared_ptr<const FourStep<T>> four_step_;
  // The second fills whole vectors.
  std::vector<Complex<T>> chirp_, spectrum_;
};

template <typename T>
Untangling<T>::Untangling(int64_t length, bool inverse) {
  const Roots roots(length);
  const auto directed = [&](Complex<double> z) { return (inverse ? z.conjugate() : z).template to<T>(); };
  for (int64_t k = 0; k < std::min(kFine, length / 4 + 1); ++k) {
    const Complex<double> w = roots[k];
    fine.push_back(directed({w.im / 2, -w.re / 2}));
  }
  for (int64_t k = 0; k <= length / 4; k += kFine) coarse.push_back(directed(roots[k]));
}

template <typename T>
LongLine<T>::LongLine(int64_t length, bool real, bool inverse) : length_(length), inverse_(inverse) {
  const bool is_halved = real && length % 2 == 0;
  const int64_t count = is_halved ? length / 2 : length;
  if (is_halved) untangling_ = shared<Untangling<T>>(length, inverse);
  if (splits_well(count)) {
    const Kind kind = real && !is_halved ? Kind::kOddReal : inverse ? Kind::kInverse : Kind::kForward;
    four_step_ = shared<FourStep<T>>(count, kind);
  } else {
    convolution_ = shared<LongConvolution<T>>(count);
  }
}

template <typename T>
void LongLine<T>::complex(Workers workers, T* source, T* target, T scale) const {
  if (four_step_) return four_step_->run(workers, source, target, scale);
  const int64_t count = untangling_ ? length_ / 2 : length_;
  convolution_->run(
      workers, [=](int64_t j) { return load_complex(source + 2 * j); }, count,
      [=, inverse = inverse_](int64_t k, Complex<T> z) {
        store_complex(target + 2 * (inverse && k ? count - k : k), z * scale);
      });
}

template <typename T>
void LongLine<T>::half_spectrum(Workers workers, T* source, const auto& put) const {
  const int64_t count = length_ / 2 + 1;
  if (convolution_) return convolution_->run(workers, [=](int64_t j) { return Complex<T>{source[j], 0}; }, count, put);
  const int64_t side = four_step_->side(), kept = four_step_->kept(), rows = length_ / side;
  const Temporary<T> memory(2 * rows * kept);
  four_step_->run(workers, source, memory.data(), 1);
  workers.share(rows / 2 + 1, side * sizeof(Complex<T>), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const T *own = memory.data() + 2 * row * kept, *mirror = memory.data() + 2 * (rows - 1 - row) * kept;
      for (int64_t k = 0; k < kept; ++k) put(row * side + k, load_complex(own + 2 * k));
      for (int64_t k = kept; k < side && row < rows / 2; ++k) {
        put(row * side + k, load_complex(mirror + 2 * (side - k)).conjugate());
      }
    }
  });
}

template <typename T>
void LongLine<T>::untangle(Workers workers, const T* source, T* target) const {
  const int64_t half = length_ / 2, vectors = half / 2 / kNumbers<T>;
  constexpr int64_t kFine = Untangling<T>::kFine;
  const Complex<T>*fine = untangling_->fine.data(), *coarse = untangling_->coarse.data();
  const auto one_by_one = [&](int64_t begin, int64_t end) {
    for (int64_t k = begin; k < end; ++k) {
      const Complex<T> low = load_complex(source + 2 * k), high = load_complex(source + 2 * (half - k)).conjugate();
      const Complex<T> even = (low + high) * T(0.5), odd = (low - high) * fine[k % kFine] * coarse[k / kFine];
      store_complex(target + 2 * (half - k), even.conjugate() - odd.conjugate());
      store_complex(target + 2 * k, even + odd);
    }
  };
  one_by_one(1, kNumbers<T>);
  one_by_one(vectors * kNumbers<T>, half / 2 + 1);
  workers.share(vectors - 1, 2 * kVectorBytes, [=](int64_t begin, int64_t end) {
    with_arithmetic<T>([=]<typename A>(A) {
      for (uint64_t k = (begin + 1) * kNumbers<T>, last = end * kNumbers<T>; k <= last; k += kNumbers<T>) {
        const int64_t mirror = half - k - (kNumbers<T> - 1);
        Vector<T> low = load_vector(source + 2 * k), high = A::reversed(load_vector(source + 2 * mirror));
        untangle_pair<A>(low, high, [=](Vector<T> z) {
          return A::times(k < kFine ? z : A::times(z, coarse[k / kFine]), load_vector(&fine[k % kFine].re));
        });
        store_vector(target + 2 * k, low);
        store_vector(target + 2 * mirror, A::reversed(high));
      }
    });
  });
}

template <typename T>
void LongLine<T>::from_reals(Workers workers, T* source, T* target) const {
  if (!untangling_) {
    half_spectrum(workers, source, [=](int64_t k, Complex<T> z) { store_complex(target + 2 * k, z); });
    target[1] = 0;
    return;
  }
  complex(workers, source, target, 1);
  const Complex<T> z = load_complex(target);
  store_complex(target, {z.re + z.im, 0});
  store_complex(target + length_, {z.re - z.im, 0});
  untangle(workers, target, target);
}

template <typename T>
void LongLine<T>::to_reals(Workers workers, T* source, const T* last, T* target, T scale) const {
  const int64_t length = length_;
  const Temporary<T> memory(length);
  T* const middle = memory.data();
  if (untangling_) {
    store_complex(middle, Complex<T>{source[0] + last[0], source[0] - last[0]} * T(0.5));
    untangle(workers, source, middle);
    return complex(workers, middle, target, 2 * scale);
  }
  // Hartley's transform is its own inverse, and follows from the forward transform.
  const auto hartley = [length](T* reals, int64_t k, Complex<T> z, T factor) {
    if (k) reals[length - k] = (z.re + z.im) * factor;
    reals[k] = (k ? z.re - z.im : z.re) * factor;
  };
  for_each_element(workers, length / 2, [=](int64_t k) { hartley(middle, k, load_complex(source + 2 * k), 1); });
  hartley(middle, length / 2, load_complex(last), 1);
  half_spectrum(workers, middle, [=](int64_t k, Complex<T> z) { hartley(target, k, z, scale); });
}

template struct Untangling<float>;
template struct Untangling<double>;
template class LongLine<float>;
template class LongLine<double>;

}  // namespace keel::fft
