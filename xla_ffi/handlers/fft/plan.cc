#include "xla_ffi/handlers/fft/plan.h"

#include <algorithm>
#include <cmath>

namespace keel::fft {
namespace {

struct Digit {
  int64_t radix;
  // The products of the same prime's radices before and after this one.
  int64_t before, after;
  int64_t stride = 0;
};

// Each prime's power is cut into as few radices as there can be, of about one size, with the smaller first.
std::vector<Digit> digits_of(int64_t length) {
  const std::vector<int64_t> factors = factors_of(length);
  std::vector<Digit> digits;
  for (size_t first = 0; first < factors.size();) {
    const int64_t prime = factors[first], most = prime == 2 ? 4 : prime == 3 ? 2 : 1;
    int64_t left = std::ranges::count(factors, prime), before = 1, after = 1;
    first += left;
    for (int64_t i = 0; i < left; ++i) after *= prime;
    for (int64_t count = (left + most - 1) / most; count > 0; --count) {
      int64_t radix = 1;
      for (int64_t taken = left / count; taken > 0; --taken, --left) radix *= prime;
      digits.push_back({radix, before, after /= radix});
      before *= radix;
    }
  }
  return digits;
}

// Rough cycles for a vector of lines, with a copy before the passes.
double cycles_of(int64_t length) {
  double each = 1.5;
  for (const Digit& digit : digits_of(length)) {
    if (digit.radix > kLargestRadix) return INFINITY;
    each += (digit.after > 1) * 0.8 + (digit.radix <= 16 ? 0.6 + 0.5 * std::log2(digit.radix) : 3 + 0.3 * digit.radix);
  }
  return each * length;
}

// The quickest length of a cyclic convolution that holds Bluestein's.
int64_t padded_length(int64_t length) {
  int64_t best = 0;
  for (int64_t padded : {1, 3, 5, 7, 9, 15, 21, 25, 27, 35, 45, 63, 75, 81}) {
    while (padded < 2 * length - 1) padded *= 2;
    if (!best || cycles_of(padded) < cycles_of(best)) best = padded;
  }
  return best;
}

// The powers of the least generator of the numbers modulo a prime.
std::vector<uint32_t> generated(int64_t prime) {
  std::vector<uint32_t> powers;
  for (int64_t generator = 2; std::ssize(powers) != prime - 1; ++generator) {
    powers = {1};
    for (int64_t power = generator; power != 1; power = power * generator % prime) powers.push_back(power);
  }
  return powers;
}

void transform_table(std::vector<Complex<double>>& numbers) {
  const auto plan = shared<Plan<double>>(numbers.size(), Input::kComplex);
  std::vector<double> memory(plan->rows() * kLanes<double>);
  const Panel<double> panel{memory.data(), kLanes<double>};
  for (size_t j = 0; j < numbers.size(); ++j) store_complex(panel.row(plan->entries()[j]), numbers[j]);
  plan->run(panel);
  for (size_t k = 0; k < numbers.size(); ++k) numbers[k] = load_complex(panel.row(plan->exits()[k]));
}

// The butterfly of a large prime, as a cyclic convolution. Rader's is over the powers of a generator, and is taken if
// their number has small factors. Else it is Bluestein's.
template <typename T>
class Convolution {
 public:
  Convolution(int64_t prime, uint32_t stride) {
    std::vector<Complex<double>> kernel;
    if (const int64_t count = prime - 1; cycles_of(count) <= cycles_of(padded_length(prime))) {
      plan_ = shared<Plan<T>>(count, Input::kComplex);
      const std::vector<uint32_t> powers = generated(prime);
      const Roots roots(prime);
      for (int64_t j = 0; j < count; ++j) {
        in_.push_back({powers[j] * stride, plan_->entries()[j]});
        out_.push_back({plan_->exits()[j], powers[j] * stride});
        kernel.push_back(roots[powers[(count - j) % count]]);
      }
      transform_table(kernel);
      // These are Gauss sums, whose sizes are known exactly.
      for (Complex<double>& z : kernel) {
        const auto wide = z.to<long double>();
        z = (wide * (std::sqrt(prime / (wide.re * wide.re + wide.im * wide.im)) / count)).template to<double>();
      }
      kernel[0] = {-1.0 / count, 0};
    } else {
      Chirp chirp(prime);
      chirp_ = rounded<T>(chirp.factors);
      kernel = std::move(chirp.kernel);
      transform_table(kernel);
      plan_ = shared<Plan<T>>(kernel.size(), Input::kComplex);
      for (uint32_t j = 0; j < prime; ++j) {
        in_.push_back({j * stride, plan_->entries()[j]});
        out_.push_back({plan_->exits(true)[j], j * stride});
      }
    }
    spectrum_ = rounded<T>(kernel);
    for (int64_t k = 0; k < plan_->length(); ++k) across_.push_back({plan_->exits()[k], plan_->entries()[k]});
  }

  size_t bytes() const { return bytes_of(in_, across_, out_, chirp_, spectrum_); }
  int64_t rows() const { return 2 * plan_->rows(); }

  void run(Panel<T> data, Panel<T> first) const {
    const Panel<T> second = first.from(plan_->rows());
    const Complex<T>* chirp = chirp_.empty() ? nullptr : chirp_.data();
    if (chirp) std::fill(first.data, second.data, 0);
    Rows<T>::move(data, first, in_, chirp);
    plan_->run(first);
    Rows<T>::move(first, second, across_, spectrum_.data());
    if (!chirp) {
      // Element 0 is a term of every result, and result 0 is the plain sum.
      Rows<T>::add(data.row(0), second.row(across_[0].to), data.pitch);
      Rows<T>::add(first.row(across_[0].from), data.row(0), data.pitch);
    }
    plan_->run(second);
    Rows<T>::move(second, data, out_, chirp);
  }

 private:
  std::shared_ptr<const Plan<T>> plan_;
  std::vector<Move> in_, across_, out_;
  // The first is empty for Rader's.
  std::vector<Complex<T>> chirp_, spectrum_;
};

// A row of the panel, with the element that it takes and the result that it gives.
struct Slot {
  int64_t row, element, result;
};

// In the order of their rows.
std::vector<Slot> slots_of(int64_t length, const std::vector<Digit>& digits) {
  std::vector<Slot> slots{{0, 0, 0}};
  for (const Digit& digit : digits) {
    const int64_t power = digit.before * digit.radix * digit.after, others = length / power;
    // 1 modulo this prime's power, and 0 modulo the others.
    int64_t unit = others;
    while (unit % power != 1) unit += others;
    std::vector<Slot> finer;
    finer.reserve(slots.size() * digit.radix);
    for (const Slot& slot : slots) {
      for (int64_t i = 0; i < digit.radix; ++i) {
        finer.push_back({slot.row + i * digit.stride, (slot.element + i * digit.after * others) % length,
                         (slot.result + i * digit.before * unit) % length});
      }
    }
    slots = std::move(finer);
  }
  return slots;
}

}  // namespace

Chirp::Chirp(int64_t length) : factors(length), kernel(padded_length(length)) {
  const Roots roots(2 * length);
  for (int64_t j = 0, square = 0; j < length; square = (square + 2 * j + 1) % (2 * length), ++j) {
    factors[j] = roots[square];
    const double count = kernel.size();
    kernel[j] = kernel[j ? kernel.size() - j : 0] = {factors[j].re / count, -factors[j].im / count};
  }
}

template <typename T>
struct Plan<T>::Pass {
  explicit Pass(const Digit& digit) : radix(digit.radix), stride(digit.stride) {
    if (digit.after > 1) {
      const Roots roots(radix * digit.after);
      for (int64_t j = 1; j < digit.after; ++j) {
        for (int64_t k = 1; k < radix; ++k) twiddles.push_back(roots[j * k].to<T>());
      }
    }
    if (radix > kLargestRadix) {
      convolution = std::make_unique<Convolution<T>>(radix, stride);
      for (uint32_t k = 1; digit.after > 1 && k < radix; ++k) results.push_back({k * stride, k * stride});
    } else if (radix >= 11 && radix % 2) {
      const Roots roots(radix);
      for (int64_t first = 1; first <= radix / 2; first += kMatrixRows) {
        for (int64_t j = 1; j <= radix / 2; ++j) {
          for (int64_t k = first; k < first + kMatrixRows; ++k) matrix.push_back(roots[j * k % radix].to<T>());
        }
      }
    }
  }

  size_t bytes() const {
    return bytes_of(plain, twiddled, twiddles, matrix, results) + (convolution ? convolution->bytes() : 0);
  }

  void run(Panel<T> panel, Panel<T> extra) const {
    if (!convolution) {
      Butterflies<T>{static_cast<int>(radix), stride, plain, nullptr, matrix.data()}.run(panel);
      Butterflies<T>{static_cast<int>(radix), stride, twiddled, twiddles.data(), matrix.data()}.run(panel);
      return;
    }
    for (const Butterfly butterfly : plain) convolution->run(panel.from(butterfly.row), extra);
    for (const Butterfly butterfly : twiddled) {
      const Panel<T> own = panel.from(butterfly.row);
      convolution->run(own, extra);
      Rows<T>::move(own, own, results, &twiddles[butterfly.twiddles]);
    }
  }

  int64_t radix;
  uint32_t stride;
  std::vector<Butterfly> plain, twiddled;
  std::vector<Complex<T>> twiddles, matrix;
  std::unique_ptr<Convolution<T>> convolution;
  // The rows that twiddles multiply after a convolution.
  std::vector<Move> results;
};

template <typename T>
Plan<T>::Plan(int64_t length, Input input) : length_(length), rows_(1), input_(input) {
  std::vector<Digit> digits = digits_of(length);
  for (auto digit = digits.rbegin(); digit != digits.rend(); ++digit) {
    // With a gap, the rows of a butterfly fall in different cache sets.
    digit->stride = rows_ + (rows_ % 8 == 0);
    rows_ = digit->stride * digit->radix;
  }
  const uint32_t spare = rows_++;
  entries_ = exits_ = std::vector<uint32_t>(length + 1, spare);
  inverse_exits_.resize(length);
  const std::vector<Slot> slots = slots_of(length, digits);
  for (const Slot& slot : slots) {
    entries_[slot.element] = exits_[slot.result] = inverse_exits_[slot.result ? length - slot.result : 0] = slot.row;
  }
  const auto is_computed = [&](const Slot& slot) {
    return input == Input::kComplex || slot.row <= inverse_exits_[slot.result];
  };
  for (const Slot& slot : slots) {
    if (2 * slot.result < length && !is_computed(slot)) {
      mirrored_.push_back({inverse_exits_[slot.result], exits_[slot.result]});
    }
  }

  int64_t block = length;
  for (const Digit& digit : digits) {
    Pass& pass = passes_.emplace_back(digit);
    if (pass.convolution) extra_rows_ = std::max(extra_rows_, pass.convolution->rows());
    const int64_t count = block / digit.radix;
    for (auto first = slots.begin(); first != slots.end(); first += block) {
      if (std::none_of(first, first + block, is_computed)) continue;
      for (int64_t i = 0; i < count; ++i) {
        const uint32_t row = first[i].row, j = i / (count / digit.after);
        (j ? pass.twiddled : pass.plain).push_back({row, j ? static_cast<uint32_t>((j - 1) * (digit.radix - 1)) : 0});
      }
    }
    block = count;
  }
}

template <typename T>
Plan<T>::~Plan() = default;

template <typename T>
size_t Plan<T>::bytes() const {
  size_t total = bytes_of(entries_, exits_, inverse_exits_, mirrored_);
  for (const Pass& pass : passes_) total += pass.bytes();
  return total;
}

template <typename T>
void Plan<T>::run(Panel<T> panel) const {
  for (const Pass& pass : passes_) pass.run(panel, panel.from(rows_));
  if (input_ == Input::kReal) {
    Rows<T>::conjugate(panel, mirrored_);
    Rows<T>::drop_imaginary(panel.row(exits_[0]), panel.pitch);
  }
}

template class Plan<float>;
template class Plan<double>;

}  // namespace keel::fft
