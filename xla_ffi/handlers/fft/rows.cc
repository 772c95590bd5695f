#include "xla_ffi/handlers/fft/rows.h"

#include <algorithm>

namespace keel::fft {
namespace {

// Rows of an array that lie far apart are asked for this many ahead, since no CPU foresees them. They often come from
// another core's cache, which may take as long as memory.
constexpr int64_t kRowsAhead = 12;

// A line that is fetched to be read must be asked for again when it is written.
void prefetch_to_write(const void* address) {
#if defined(__x86_64__)
  asm("prefetchw %a0" : : "r"(address));
#else
  __builtin_prefetch(address, 1);
#endif
}

// Of complex numbers.
template <typename T>
void transpose(Vector<T> (&rows)[kNumbers<T>]) {
  using Words = Vector<double>;
  const auto exchange_halves = [&rows](int first, const Words& x, const Words& y) {
    rows[first] = reinterpret_cast<Vector<T>>(__builtin_shufflevector(x, y, 0, 1, 4, 5));
    rows[first + kNumbers<T> / 2] = reinterpret_cast<Vector<T>>(__builtin_shufflevector(x, y, 2, 3, 6, 7));
  };
  const Words a = reinterpret_cast<Words>(rows[0]), b = reinterpret_cast<Words>(rows[1]);
  if constexpr (kNumbers<T> == 2) {
    exchange_halves(0, a, b);
  } else {
    const Words c = reinterpret_cast<Words>(rows[2]), d = reinterpret_cast<Words>(rows[3]);
    exchange_halves(0, __builtin_shufflevector(a, b, 0, 4, 2, 6), __builtin_shufflevector(c, d, 0, 4, 2, 6));
    exchange_halves(1, __builtin_shufflevector(a, b, 1, 5, 3, 7), __builtin_shufflevector(c, d, 1, 5, 3, 7));
  }
}

// How many lines from `first` on lie side by side, in whole vectors.
template <typename T>
int neighbours(const Lines<T>& lines, int first) {
  int count = 1;
  while (first + count < lines.count && lines.starts[first + count] == lines.starts[first] + 2 * count) ++count;
  return count - count % kNumbers<T>;
}

// The starts of one vector's lines. The last line is repeated.
template <typename T>
std::array<T*, kNumbers<T>> starts_from(const Lines<T>& lines, int first) {
  std::array<T*, kNumbers<T>> starts;
#pragma GCC unroll 4
  for (int lane = 0; lane < kNumbers<T>; ++lane) starts[lane] = lines.starts[std::min(first + lane, lines.count - 1)];
  return starts;
}

// How far on the next vector's lines most likely start.
template <typename T>
int64_t to_next(const std::array<T*, kNumbers<T>>& starts) {
  return kNumbers<T> * (starts[1] - starts[0]);
}

template <typename T, bool real>
Vector<T> collect(const std::array<T*, kNumbers<T>>& starts, int64_t at) {
  const auto re = [&](int lane) { return starts[lane][at]; };
  const auto im = [&](int lane) { return real ? T(0) : starts[lane][at + 1]; };
  if constexpr (kNumbers<T> == 2) {
    return Vector<T>{re(0), im(0), re(1), im(1)};
  } else if constexpr (real) {
    return Vector<T>{re(0), 0, re(1), 0, re(2), 0, re(3), 0};
  } else {
    double words[4];
#pragma GCC unroll 4
    for (int lane = 0; lane < 4; ++lane) std::memcpy(&words[lane], starts[lane] + at, sizeof(double));
    return reinterpret_cast<Vector<T>>(Vector<double>{words[0], words[1], words[2], words[3]});
  }
}

template <typename T, bool real>
void read(const Lines<T>& lines, Order order, Panel<T> panel) {
  with_arithmetic<T>([&lines, order, panel](auto) {
    const int64_t length = order.size(), step = lines.step;
    for (int first = 0; first < lines.count;) {
      const Panel<T> part{panel.data + 2 * first, panel.pitch};
      if (const int run = real ? 0 : neighbours(lines, first)) {
        const T* from = lines.starts[first];
        for (int64_t j = 0; j < length; ++j) {
          T* const to = part.row(order[j]);
          for (int i = 0; i < 2 * run; i += kLanes<T>) {
            __builtin_prefetch(from + (j + kRowsAhead) * step + i);
            store_vector(to + i, load_vector(from + j * step + i));
          }
        }
        first += run;
        continue;
      }
      const auto starts = starts_from(lines, first);
      const int64_t ahead = to_next<T>(starts);
      int64_t j = 0;
      for (; !real && step == 2 && j + kNumbers<T> <= length; j += kNumbers<T>) {
        Vector<T> block[kNumbers<T>];
#pragma GCC unroll 4
        for (int lane = 0; lane < kNumbers<T>; ++lane) {
          __builtin_prefetch(starts[lane] + 2 * j + ahead);
          block[lane] = load_vector(starts[lane] + 2 * j);
        }
        transpose<T>(block);
#pragma GCC unroll 4
        for (int i = 0; i < kNumbers<T>; ++i) store_vector(part.row(order[j + i]), block[i]);
      }
      for (; j < length; ++j) store_vector(part.row(order[j]), collect<T, real>(starts, j * step));
      first += kNumbers<T>;
    }
  });
}

template <typename T, bool real>
void write(Panel<T> panel, Order order, T scale, const Lines<T>& lines) {
  with_arithmetic<T>([&lines, order, scale, panel](auto) {
    const int64_t length = order.size(), step = lines.step;
    for (int first = 0; first < lines.count;) {
      const Panel<T> part{panel.data + 2 * first, panel.pitch};
      if (const int run = real ? 0 : neighbours(lines, first)) {
        T* const to = lines.starts[first];
        for (int64_t j = 0; j < length; ++j) {
          const T* from = part.row(order[j]);
          for (int i = 0; i < 2 * run; i += kLanes<T>) {
            prefetch_to_write(to + (j + kRowsAhead) * step + i);
            store_vector(to + j * step + i, load_vector(from + i) * scale);
          }
        }
        first += run;
        continue;
      }
      const auto starts = starts_from(lines, first);
      const int64_t ahead = to_next<T>(starts);
      const int count = lines.count - first;
      int64_t j = 0;
      for (; !real && step == 2 && count >= kNumbers<T> && j + kNumbers<T> <= length; j += kNumbers<T>) {
        Vector<T> block[kNumbers<T>];
#pragma GCC unroll 4
        for (int i = 0; i < kNumbers<T>; ++i) block[i] = load_vector(part.row(order[j + i])) * scale;
        transpose<T>(block);
#pragma GCC unroll 4
        for (int lane = 0; lane < kNumbers<T>; ++lane) {
          prefetch_to_write(starts[lane] + 2 * j + ahead);
          store_vector(starts[lane] + 2 * j, block[lane]);
        }
      }
      for (; j < length; ++j) {
        const T* from = part.row(order[j]);
#pragma GCC unroll 4
        for (int lane = 0; lane < kNumbers<T>; ++lane) {
          if (lane >= count) continue;
          if constexpr (real) {
            starts[lane][j * step] = from[2 * lane] * scale;
          } else {
            store_complex(starts[lane] + j * step, load_complex(from + 2 * lane) * scale);
          }
        }
      }
      first += kNumbers<T>;
    }
  });
}

// Numbers x[j] + i y[j], in the order of `paired`, from vectors of reals. With `back`, the reverse.
template <typename T, bool back>
void weave(Vector<T>& x, Vector<T>& y) {
  const Vector<T> a = x, b = y;
  if constexpr (kLanes<T> == 4) {
    x = __builtin_shufflevector(a, b, 0, 4, 2, 6);
    y = __builtin_shufflevector(a, b, 1, 5, 3, 7);
  } else if constexpr (back) {
    x = __builtin_shufflevector(a, b, 0, 2, 8, 10, 4, 6, 12, 14);
    y = __builtin_shufflevector(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
  } else {
    x = __builtin_shufflevector(a, b, 0, 8, 1, 9, 4, 12, 5, 13);
    y = __builtin_shufflevector(a, b, 2, 10, 3, 11, 6, 14, 7, 15);
  }
}

// The j of number i in the first or the second of those vectors.
template <typename T>
constexpr int paired(int vector, int i) {
  constexpr int kHalf = kNumbers<T> / 2;
  return i / kHalf * kNumbers<T> + vector * kHalf + i % kHalf;
}

// Between pairs of contiguous lines of reals and a panel. The last pair's copies in spare lanes are written too.
template <typename T, bool to_lines>
void exchange_pairs(const Lines<T>& reals, const Lines<T>& imaginaries, Order order, T scale, Panel<T> panel) {
  with_arithmetic<T>([&reals, &imaginaries, order, scale, panel](auto) {
    for (int first = 0; first < reals.count; first += kNumbers<T>) {
      const Panel<T> part{panel.data + 2 * first, panel.pitch};
      const std::array<T*, kNumbers<T>> starts[] = {starts_from(reals, first), starts_from(imaginaries, first)};
      size_t j = 0;
      for (; j + kLanes<T> <= order.size(); j += kLanes<T>) {
        Vector<T> x[kNumbers<T>], y[kNumbers<T>];
#pragma GCC unroll 4
        for (int i = 0; i < kNumbers<T>; ++i) {
          x[i] = load_vector(to_lines ? part.row(order[j + paired<T>(0, i)]) : starts[0][i] + j);
          y[i] = load_vector(to_lines ? part.row(order[j + paired<T>(1, i)]) : starts[1][i] + j);
          if (!to_lines) weave<T, false>(x[i], y[i]);
        }
        transpose<T>(x);
        transpose<T>(y);
#pragma GCC unroll 4
        for (int i = 0; i < kNumbers<T>; ++i) {
          if (to_lines) weave<T, true>(x[i], y[i]), x[i] *= scale, y[i] *= scale;
          store_vector(to_lines ? starts[0][i] + j : part.row(order[j + paired<T>(0, i)]), x[i]);
          store_vector(to_lines ? starts[1][i] + j : part.row(order[j + paired<T>(1, i)]), y[i]);
        }
      }
      for (; j < order.size(); ++j) {
        for (int lane = 0; lane < kLanes<T>; ++lane) {
          T &in_line = starts[lane % 2][lane / 2][j], &in_panel = part.row(order[j])[lane];
          to_lines ? in_line = in_panel* scale : in_panel = in_line;
        }
      }
    }
  });
}

template <typename T>
void map_row(const T* from, T* to, int64_t pitch, const auto& function) {
  int64_t i = 0;
  do {
    store_vector(to + i, function(load_vector(from + i), i));
  } while ((i += kLanes<T>) < pitch);
}

}  // namespace

template <typename T>
void Rows<T>::gather(const Lines<T>& lines, Order order, Panel<T> panel) {
  read<T, false>(lines, order, panel);
}

template <typename T>
void Rows<T>::gather_reals(const Lines<T>& lines, Order order, Panel<T> panel) {
  read<T, true>(lines, order, panel);
}

template <typename T>
void Rows<T>::scatter(Panel<T> panel, Order order, T scale, const Lines<T>& lines) {
  write<T, false>(panel, order, scale, lines);
}

template <typename T>
void Rows<T>::scatter_reals(Panel<T> panel, Order order, T scale, const Lines<T>& lines) {
  write<T, true>(panel, order, scale, lines);
}

template <typename T>
void Rows<T>::gather_pairs(const Lines<T>& reals, const Lines<T>& imaginaries, Order order, Panel<T> panel) {
  exchange_pairs<T, false>(reals, imaginaries, order, 1, panel);
}

template <typename T>
void Rows<T>::scatter_pairs(Panel<T> panel, Order order, T scale, const Lines<T>& reals, const Lines<T>& imaginaries) {
  exchange_pairs<T, true>(reals, imaginaries, order, scale, panel);
}

template <typename T>
void Rows<T>::separate_pairs(Panel<T> panel, Order order, bool inverse) {
  T *const first = panel.row(order.front()), *const spare = panel.row(order.back());
  if (inverse) {
    drop_imaginary(first, panel.pitch);
    drop_imaginary(spare, panel.pitch);
  } else {
    std::copy_n(first, panel.pitch, spare);
  }
  with_arithmetic<T>([=]<typename A>(A) {
    for (size_t k = 0; 2 * k < order.size(); ++k) {
      T *const lows = panel.row(order[k]), *const highs = panel.row(order[order.size() - 1 - k]);
      map_row(lows, lows, panel.pitch, [=](Vector<T> low, int64_t i) {
        const Vector<T> high = load_vector(highs + i), mirror = high * A::all(0.5, -0.5);
        store_vector(highs + i, inverse ? A::multiply_add(low, A::all(1, -1), A::swapped(high))
                                        : A::swapped(A::multiply_add(low, A::all(-0.5, 0.5), high * T(0.5))));
        return inverse ? A::plus_i(low, high) : A::multiply_add(low, A::all(0.5), mirror);
      });
    }
  });
}

template <typename T>
void Rows<T>::move(Panel<T> from, Panel<T> to, std::span<const Move> moves, const Complex<T>* factors) {
  with_arithmetic<T>([=]<typename A>(A) {
    for (size_t k = 0; !factors && k < moves.size(); ++k) {
      map_row(from.row(moves[k].from), to.row(moves[k].to), to.pitch, [](Vector<T> z, int64_t) { return z; });
    }
    for (size_t k = 0; factors && k < moves.size(); ++k) {
      const Vector<T> re = A::spread(factors[k].re), im = A::spread(factors[k].im);
      map_row(from.row(moves[k].from), to.row(moves[k].to), to.pitch,
              [&](Vector<T> z, int64_t) { return A::times(z, re, im); });
    }
  });
}

template <typename T>
void Rows<T>::conjugate(Panel<T> panel, std::span<const Move> moves) {
  with_arithmetic<T>([=]<typename A>(A) {
    for (const Move move : moves) {
      map_row(panel.row(move.from), panel.row(move.to), panel.pitch,
              [](Vector<T> z, int64_t) { return z * A::all(1, -1); });
    }
  });
}

template <typename T>
void Rows<T>::add(const T* row, T* sum, int64_t pitch) {
  with_arithmetic<T>(
      [=](auto) { map_row(row, sum, pitch, [=](Vector<T> z, int64_t i) { return z + load_vector(sum + i); }); });
}

template <typename T>
void Rows<T>::drop_imaginary(T* row, int64_t pitch) {
  with_arithmetic<T>(
      [=]<typename A>(A) { map_row(row, row, pitch, [](Vector<T> z, int64_t) { return A::without_imaginary(z); }); });
}

template <typename T>
void Rows<T>::twist(Panel<T> panel, Order order, const T* fine, int64_t pitch, const Complex<T>* coarse) {
  with_arithmetic<T>([=]<typename A>(A) {
    for (size_t k = 1; k < order.size(); ++k) {
      map_row(panel.row(order[k]), panel.row(order[k]), panel.pitch, [=](Vector<T> z, int64_t i) {
        return A::times(coarse ? A::times(z, coarse[k]) : z, load_vector(fine + k * pitch + i));
      });
    }
  });
}

template <typename T>
void Rows<T>::untangle(Panel<T> panel, Order order, const Complex<T>* factors, bool inverse) {
  with_arithmetic<T>([=]<typename A>(A) {
    const int64_t half = order.size() - 1;
    T *const first = panel.row(order[0]), *const last = panel.row(order[half]);
    for (int64_t i = 0; i < panel.pitch; i += kLanes<T>) {
      const Vector<T> z = load_vector(first + i);
      if (inverse) {
        const Vector<T> mirror = A::template pick<0, 0>(load_vector(last + i));
        store_vector(first + i, A::multiply_add(mirror, A::all(1, -1), A::template pick<0, 0>(z)) * T(0.5));
      } else {
        store_vector(first + i, A::without_imaginary(z + A::swapped(z)));
        store_vector(last + i, A::without_imaginary(z - A::swapped(z)));
      }
    }
    for (int64_t k = 1; 2 * k <= half; ++k) {
      T *const lows = panel.row(order[k]), *const highs = panel.row(order[half - k]);
      map_row(lows, lows, panel.pitch, [highs, &w = factors[k]](Vector<T> low, int64_t i) {
        Vector<T> high = load_vector(highs + i);
        untangle_pair<A>(low, high, [&w](Vector<T> z) { return A::times(z, w); });
        store_vector(highs + i, high);
        return low;
      });
    }
  });
}

template <typename T>
void Rows<T>::to_hartley(Panel<T> panel, Order order) {
  drop_imaginary(panel.row(order[0]), panel.pitch);
  with_arithmetic<T>([=]<typename A>(A) {
    for (size_t k = 1; 2 * k < order.size(); ++k) {
      T *const lows = panel.row(order[k]), *const highs = panel.row(order[order.size() - k]);
      map_row(lows, lows, panel.pitch, [highs](Vector<T> z, int64_t i) {
        store_vector(highs + i, A::without_imaginary(z + A::swapped(z)));
        return A::without_imaginary(z - A::swapped(z));
      });
    }
  });
}

template struct Rows<float>;
template struct Rows<double>;

}  // namespace keel::fft
