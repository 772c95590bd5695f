// keel_fft: a Fourier transform along any axes of an array, with the result in the same layout.
//
// `axes` rise, and `inverse` gives the direction; an inverse transform is divided by its size. If the operand is real,
// or the result of an inverse transform is, the last axis is among the axes, and the complex side has n / 2 + 1 of its
// n frequencies. The result must not overlap the operand.
//
// Axes go one after another, each in place in the result but for the first, so there is no second array. An inverse
// real transform's result is one column too narrow for that, and this column is kept aside.
#include <algorithm>
#include <optional>
#include <vector>

#include "xla_ffi/handlers/fft/long_line.h"

namespace keel::fft {
namespace {

// The most complex numbers in a line that goes through panels, if its elements are neighbours and if they are not.
constexpr int64_t kLongestRow = 1 << 13, kLongestColumn = 1 << 16;
// Lines that fill at most half a vector are cut up from the first length on, and at any cost from the second.
constexpr int64_t kShortestCut = 128, kShortestConvolved = 1024;
// Small arrays of a batch go through all their axes in groups of this size, which stay in cache.
constexpr int64_t kGroupBytes = 64 << 10;

// The transforms along one axis. How they are computed follows from the shape alone.
template <typename T>
class Axis {
 public:
  // Each run of `related` lines belongs to one transform of several axes.
  Axis(int64_t length, int64_t lines, int64_t related, bool is_last, bool real, bool inverse, T scale)
      : length_(length), related_(related), inverse_(inverse), scale_(scale) {
    const bool is_halved = real && length % 2 == 0;
    const int64_t count = is_halved ? length / 2 : length;
    const bool is_lone = is_last && 2 * lines <= kNumbers<T> && count >= kShortestCut;
    if (count > (is_last ? kLongestRow : kLongestColumn) ||
        (is_lone && (count >= kShortestConvolved || splits_well(count)))) {
      long_.emplace(length, real, inverse);
      return;
    }
    // Two lines of reals can be one complex line, unless the errors and NaN of one must not reach the other.
    const bool are_paired = real && !is_halved && related > 1;
    plan_ = shared<Plan<T>>(count, real && !is_halved && !are_paired ? Input::kReal : Input::kComplex);
    if (are_paired) {
      const Order order = inverse ? plan_->entries() : plan_->exits();
      partners_.assign(order.rbegin(), order.rbegin() + length / 2 + 1);
    }
    static_assert(kLongestRow / 2 < Untangling<T>::kFine);
    if (is_halved) untangling_ = shared<Untangling<T>>(length, inverse);
  }

  void complex(Workers workers, const Counts& counts, const Layout<T>& source, const Layout<T>& target) const {
    if (plan_) return transform_lines(workers, *plan_, inverse_, scale_, counts, source, target);
    for_each_line(workers, counts[0] * counts[1] * counts[2], [&](Workers own, int64_t line) {
      T *const from = source.lines(counts, line, 1).starts[0], *const to = target.lines(counts, line, 1).starts[0];
      if (source.step == 2 && target.step == 2 && from != to) return long_->complex(own, from, to, scale_);
      const Temporary<T> memory(4 * length_);
      T *const before = memory.data(), *const after = before + 2 * length_;
      for_each_element(own, length_,
                       [&](int64_t j) { store_complex(before + 2 * j, load_complex(from + j * source.step)); });
      long_->complex(own, before, after, scale_);
      for_each_element(own, length_,
                       [&](int64_t k) { store_complex(to + k * target.step, load_complex(after + 2 * k)); });
    });
  }

  void from_reals(Workers workers, int64_t rows, T* source, T* target) const {
    const int64_t kept = length_ / 2 + 1;
    if (long_) {
      return for_each_line(workers, rows, [&](Workers own, int64_t row) {
        long_->from_reals(own, source + row * length_, target + 2 * row * kept);
      });
    }
    const Counts counts{1, 1, rows};
    const auto from = Layout<T>::rows(source, untangling_ ? 2 : 1, length_), to = Layout<T>::rows(target, 2, 2 * kept);
    const Order entries = plan_->entries().first(plan_->length()), exits = plan_->exits().first(kept);
    if (!partners_.empty()) {
      return sweep_pairs(workers, rows, [&](const auto& lines, Panel<T> panel) {
        Rows<T>::gather_pairs(lines(from, 0), lines(from, 1), entries, panel);
        plan_->run(panel);
        Rows<T>::separate_pairs(panel, plan_->exits(), false);
        Rows<T>::scatter(panel, partners_, 1, lines(to, 1));
        Rows<T>::scatter(panel, exits, 1, lines(to, 0));
      });
    }
    sweep(workers, *plan_, rows, lines_in_panel(*plan_), [&](int64_t first, int count, Panel<T> panel) {
      (untangling_ ? Rows<T>::gather : Rows<T>::gather_reals)(from.lines(counts, first, count), entries, panel);
      plan_->run(panel);
      if (untangling_) Rows<T>::untangle(panel, exits, untangling_->fine.data(), false);
      Rows<T>::scatter(panel, exits, 1, to.lines(counts, first, count));
    });
  }

  // `last` has each row's last frequency. The target may be the source.
  void to_reals(Workers workers, int64_t rows, const Layout<T>& source, const Layout<T>& last, T* target) const {
    if (long_) {
      return for_each_line(workers, rows, [&](Workers own, int64_t row) {
        long_->to_reals(own, source.base + row * source.strides[2], last.base + row * last.strides[2],
                        target + row * length_, scale_);
      });
    }
    const Counts counts{1, 1, rows};
    const auto to = Layout<T>::rows(target, untangling_ ? 2 : 1, length_);
    const Order entries = plan_->entries().first(length_ / 2 + 1);
    if (!partners_.empty()) {
      return sweep_pairs(workers, rows, [&](const auto& lines, Panel<T> panel) {
        for (const int side : {0, 1}) {
          const Order order = side ? Order(partners_) : entries;
          Rows<T>::gather(lines(source, side), order.first(length_ / 2), panel);
          Rows<T>::gather(lines(last, side), order.last(1), panel);
        }
        Rows<T>::separate_pairs(panel, plan_->entries(), true);
        plan_->run(panel);
        Rows<T>::scatter_pairs(panel, plan_->exits(true), scale_, lines(to, 0), lines(to, 1));
      });
    }
    sweep(workers, *plan_, rows, lines_in_panel(*plan_), [&](int64_t first, int count, Panel<T> panel) {
      Rows<T>::gather(source.lines(counts, first, count), entries.first(length_ / 2), panel);
      Rows<T>::gather(last.lines(counts, first, count), entries.last(1), panel);
      if (untangling_) {
        Rows<T>::untangle(panel, entries, untangling_->fine.data(), true);
        plan_->run(panel);
        Rows<T>::scatter(panel, plan_->exits(true), 2 * scale_, to.lines(counts, first, count));
      } else {
        // Hartley's transform is its own inverse, and follows from the forward transform.
        Rows<T>::to_hartley(panel, plan_->entries().first(length_));
        plan_->run(panel);
        Rows<T>::to_hartley(panel, plan_->exits(false));
        Rows<T>::scatter_reals(panel, plan_->exits(false), scale_, to.lines(counts, first, count));
      }
    });
  }

 private:
  // Calls `body(lines, panel)`, where `lines(layout, side)` gives the first or the second row of the panel's pairs. The
  // last of an odd number is its own partner.
  void sweep_pairs(Workers workers, int64_t rows, const auto& body) const {
    const int64_t pairs = (related_ + 1) / 2, total = rows / related_ * pairs;
    sweep(workers, *plan_, total, lines_in_panel(*plan_), [&](int64_t first, int count, Panel<T> panel) {
      const auto lines = [&](const Layout<T>& layout, int side) {
        Lines<T> found;
        found.count = count;
        found.step = layout.step;
        for (int64_t i = 0, run = first / pairs, pair = first % pairs; i < count; ++i) {
          found.starts[i] =
              layout.base + (run * related_ + std::min(2 * pair + side, related_ - 1)) * layout.strides[2];
          if (++pair == pairs) pair = 0, ++run;
        }
        return found;
      };
      body(lines, panel);
    });
  }

  // Threads take whole lines if there are enough, or if these are short. Else they share each line in turn.
  void for_each_line(Workers workers, int64_t lines, const auto& body) const {
    const int64_t bytes = length_ * sizeof(Complex<T>);
    const bool are_whole = workers.are_filled_by(lines) || bytes < lines * kGrainBytes;
    (are_whole ? workers : workers.alone()).share(lines, bytes, [&](int64_t begin, int64_t end) {
      for (; begin < end && !workers.are_cancelled(); ++begin) body(are_whole ? workers.alone() : workers, begin);
    });
  }

  int64_t length_, related_;
  bool inverse_;
  T scale_;
  std::optional<LongLine<T>> long_;
  std::shared_ptr<const Plan<T>> plan_;
  std::shared_ptr<const Untangling<T>> untangling_;
  // If lines go in pairs, the rows of the second one's frequencies.
  std::vector<uint32_t> partners_;
};

enum class Sides { kComplex, kFromReals, kToReals };

// Both arrays are seen as rows, which run along the last axis.
template <typename T>
class Transform {
 public:
  // `shape` is that of the real side, if there is one.
  Transform(const Call& call, Sides sides, std::span<const int64_t> shape, std::span<const int64_t> axes, bool inverse)
      : sides_(sides),
        shape_(shape),
        axes_(axes),
        columns_(sides == Sides::kComplex ? shape.back() : shape.back() / 2 + 1),
        source_{call.input(0).as<T>(), sides == Sides::kFromReals ? shape.back() : 2 * columns_},
        target_{call.output(0).as<T>(), sides == Sides::kToReals ? shape.back() : 2 * columns_},
        aside_(sides == Sides::kToReals && axes.size() > 1 ? 2 * rows_from(0) : 0) {
    double size = 1;
    for (const int64_t axis : axes) size *= shape[axis];
    const int64_t related = axes.size() > 1 && axes.end()[-2] + 2 == std::ssize(shape) ? shape.end()[-2] : 1;
    along_.reserve(axes.size());
    for (const size_t axis : axes) {
      const bool is_last = axis + 1 == shape.size(), is_scaled = inverse && along_.size() + 1 == axes.size();
      along_.emplace_back(shape[axis], rows_from(0), related, is_last, is_last && sides != Sides::kComplex, inverse,
                          is_scaled ? 1 / size : 1);
    }
  }

  // The transforms along `axes_[level]` and later ones, within so many rows from `first` on.
  void run(Workers workers, size_t level, int64_t first, int64_t rows) const {
    if (level + 1 == axes_.size()) return run_axis(workers, level, first, rows);
    const int64_t row_bytes = target_.pitch * sizeof(T), each = rows_from(axes_[level]);
    const int64_t group = std::max<int64_t>(kGroupBytes / (each * row_bytes), 1) * each;
    if (const int64_t groups = (rows + group - 1) / group; groups > 1 && workers.are_filled_by(groups)) {
      return workers.share(groups, group * row_bytes, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin * group; i < end * group; i += group) {
          run(workers.alone(), level, first + i, std::min(group, rows - i));
        }
      });
    }
    if (sides_ == Sides::kToReals) run_axis(workers, level, first, rows);
    run(workers, level + 1, first, rows);
    if (sides_ != Sides::kToReals) run_axis(workers, level, first, rows);
  }

  // In an array of this axis and the later ones.
  int64_t rows_from(size_t axis) const {
    int64_t rows = 1;
    for (; axis + 1 < shape_.size(); ++axis) rows *= shape_[axis];
    return rows;
  }

 private:
  void run_axis(Workers workers, size_t level, int64_t first, int64_t rows) const {
    const Axis<T>& along = along_[level];
    const bool is_first = level == (sides_ == Sides::kToReals ? 0 : axes_.size() - 1);
    const Panel<T> from = (is_first ? source_ : target_).from(first), to = target_.from(first);
    const auto last_column = [&](bool of_source) {
      return (of_source ? Panel<T>{source_.data + source_.pitch - 2, source_.pitch} : Panel<T>{aside_.data(), 2})
          .from(first);
    };
    if (const size_t axis = axes_[level]; axis + 1 < shape_.size()) {
      const int64_t each = rows_from(axis), apart = rows_from(axis + 1);
      const auto run_columns = [&](int64_t columns, Panel<T> source, Panel<T> target) {
        const auto layout = [&](Panel<T> x) {
          return Layout<T>{x.data, apart * x.pitch, {each * x.pitch, x.pitch, 2}};
        };
        if (columns) along.complex(workers, {rows / each, apart, columns}, layout(source), layout(target));
      };
      run_columns(columns_ - (sides_ == Sides::kToReals), from, to);
      if (sides_ == Sides::kToReals) run_columns(1, last_column(is_first), last_column(false));
      return;
    }
    const auto layout = [](Panel<T> x) { return Layout<T>::rows(x.data, 2, x.pitch); };
    switch (sides_) {
      case Sides::kComplex:
        return along.complex(workers, {1, 1, rows}, layout(from), layout(to));
      case Sides::kFromReals:
        return along.from_reals(workers, rows, from.data, to.data);
      case Sides::kToReals:
        return along.to_reals(workers, rows, layout(from), layout(last_column(is_first)), to.data);
    }
  }

  Sides sides_;
  std::span<const int64_t> shape_, axes_;
  // Of the complex side.
  int64_t columns_;
  Panel<T> source_, target_;
  Temporary<T> aside_;
  std::vector<Axis<T>> along_;
};

template <typename T>
void transform(const Call& call, XLA_FFI_DataType real, XLA_FFI_DataType complex) {
  const Array x = call.input(0), y = call.output(0);
  const std::span<const int64_t> axes = call.array<int64_t>("axes");
  const bool inverse = call.scalar<bool>("inverse");
  // The first may be real.
  const Array signal = inverse ? y : x, spectrum = inverse ? x : y;
  const Sides sides = signal.dtype() != real ? Sides::kComplex : inverse ? Sides::kToReals : Sides::kFromReals;
  const std::span<const int64_t> shape = signal.shape();
  const int64_t last = std::ssize(shape) - 1;
  if (spectrum.dtype() != complex || (sides == Sides::kComplex && signal.dtype() != complex) || axes.empty() ||
      axes.front() < 0 || axes.back() > last || std::ranges::adjacent_find(axes, std::greater_equal()) != axes.end() ||
      (sides != Sides::kComplex && axes.back() != last) || signal.size() == 0 ||
      spectrum.shape().size() != shape.size() || !std::ranges::equal(shape.first(last), spectrum.shape().first(last)) ||
      spectrum.shape().back() != (sides == Sides::kComplex ? shape.back() : shape.back() / 2 + 1)) {
    throw Error(Code::kInvalidArgument, "keel_fft needs rising axes, and arrays of matching types and shapes.");
  }
  const Transform<T> whole(call, sides, shape, axes, inverse);
  whole.run({&call, true}, 0, 0, whole.rows_from(0));
}

void fft(const Call& call) {
  const XLA_FFI_DataType dtype = call.input(0).dtype();
  if (dtype == XLA_FFI_DataType_F32 || dtype == XLA_FFI_DataType_C64) {
    transform<float>(call, XLA_FFI_DataType_F32, XLA_FFI_DataType_C64);
  } else {
    transform<double>(call, XLA_FFI_DataType_F64, XLA_FFI_DataType_C128);
  }
}

KEEL_HANDLER("keel_fft", fft);

}  // namespace
}  // namespace keel::fft
