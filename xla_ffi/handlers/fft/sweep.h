// How the lines of an array are cut into panels and shared among threads. Each lane computes its own line, so no result
// depends on either.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>

#include "xla_ffi/handlers/fft/plan.h"
#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/trace.h"

namespace keel::fft {

// A thread takes work on about this many bytes at a time, a few microseconds' worth. Work on fewer than the second is
// done before another core has fetched its share.
inline constexpr int64_t kGrainBytes = 32 << 10, kSharedBytes = 128 << 10;
// A wide panel spreads the cost of its tables and loops, until it is well past the first-level cache. One of columns
// grows up to the second size to take whole cache lines, and twice as many from an array that exceeds the third.
inline constexpr int64_t kPanelBytes = 52 << 10, kLargePanelBytes = 300 << 10, kDistantBytes = 2 << 20;

// Who does a piece of work: all threads, or only this one.
struct Workers {
  const Call* call;
  bool are_all;

  // Whether so many pieces keep them all busy to the end.
  bool are_filled_by(int64_t pieces) const { return !are_all || pieces >= 4 * sharing_threads(); }
  Workers alone() const { return {call, false}; }
  bool are_cancelled() const { return call && call->cancelled(); }

  // Calls `body(begin, end)` on ranges of pieces, each of about `bytes`.
  void share(int64_t pieces, int64_t bytes, const auto& body) const {
    if (!are_all || pieces * bytes < kSharedBytes) return body(int64_t{0}, pieces);
    parallel_for(pieces, (kGrainBytes + bytes - 1) / bytes, body);
  }
};

// Lines are numbered by three indices, of which the last runs fastest.
using Counts = std::array<int64_t, 3>;

// Where lines lie. Distances count real numbers.
template <typename T>
struct Layout {
  T* base;
  // From one element of a line to the next.
  int64_t step;
  Counts strides;

  static Layout rows(T* base, int64_t step, int64_t pitch) { return {base, step, {0, 0, pitch}}; }

  Lines<T> lines(const Counts& counts, int64_t first, int count) const {
    Lines<T> lines;
    lines.count = count;
    lines.step = step;
    for (int done = 0; done < count;) {
      const int64_t outer = (first + done) / counts[2], inner = (first + done) % counts[2];
      T* const start = base + outer / counts[1] * strides[0] + outer % counts[1] * strides[1];
      for (int64_t i = inner; i < counts[2] && done < count; ++i) lines.starts[done++] = start + i * strides[2];
    }
    return lines;
  }
};

// The lines in a panel of a plan. If they are an array's columns, `columns` says how many it has.
template <typename T>
int lines_in_panel(const Plan<T>& plan, int64_t columns = 0) {
  const int64_t bytes = plan.rows() * kVectorBytes, is_distant = bytes * columns / kNumbers<T> > kDistantBytes;
  const int64_t least = columns ? std::clamp<int64_t>(kLargePanelBytes / bytes, 2, 4 << is_distant) : 1;
  return std::bit_floor<uint32_t>(std::clamp<int64_t>(kPanelBytes / bytes, least, kWidest)) * kNumbers<T>;
}

// Calls `body(first, count, panel)` for each run of `most` lines.
template <typename T>
void sweep(Workers workers, const Plan<T>& plan, int64_t lines, int most, const auto& body) {
  const auto pitch = [](int64_t count) { return (count + kNumbers<T> - 1) / kNumbers<T> * kLanes<T>; };
  const int64_t bytes = plan.rows() * pitch(std::min<int64_t>(most, lines)) * sizeof(T);
  workers.share((lines + most - 1) / most, bytes, [&](int64_t begin, int64_t end) {
    const Scratch memory(bytes);
    for (int64_t first = begin * most; first < end * most && !workers.are_cancelled(); first += most) {
      const int count = std::min<int64_t>(most, lines - first);
      body(first, count, Panel<T>{reinterpret_cast<T*>(memory.data()), pitch(count)});
    }
  });
}

// Complex transforms of lines. The target may be the source.
template <typename T>
void transform_lines(Workers workers, const Plan<T>& plan, bool inverse, T scale, const Counts& counts,
                     const Layout<T>& source, const Layout<T>& target) {
  const int64_t lines = counts[0] * counts[1] * counts[2];
  const int most = lines_in_panel(plan, source.step == 2 ? 0 : lines);
  sweep(workers, plan, lines, most, [&](int64_t first, int count, Panel<T> panel) {
    Rows<T>::gather(source.lines(counts, first, count), plan.entries().first(plan.length()), panel);
    plan.run(panel);
    Rows<T>::scatter(panel, plan.exits(inverse), scale, target.lines(counts, first, count));
  });
}

}  // namespace keel::fft
