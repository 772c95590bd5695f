// Two ways to turn an order of blocks into offsets. Times have been renumbered from zero, and no block is empty.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/block_index.h"
#include "xla_ffi/runtime/planner.h"

namespace keel {

// Fills memory from the bottom: the lowest stretch of the skyline takes the first block in the order that fits in it.
// Some order gives an optimal placement, which makes this the decoder for a search over orders.
class Skyline {
 public:
  Skyline(std::span<const PlannedBlock> blocks, int times);

  // Valid until the next call.
  const std::vector<int64_t>& pack(std::span<const int> order);

 private:
  // Stretches are known by the time at which they begin.
  struct Stretch {
    int64_t height;
    int previous, end;
  };

  void push(int begin);
  void split(int begin, int at);
  void raise(int begin, int64_t height);

  std::span<const PlannedBlock> blocks_;
  int times_;
  BlockIndex index_;
  std::vector<Stretch> stretches_;
  // A heap of (height, begin), with entries that have gone stale.
  std::vector<std::pair<int64_t, int>> lowest_;
  std::vector<int64_t> offsets_;
};

// Takes the blocks in order, and puts each in the lowest gap that holds it. That is quadratic where most lifetimes
// meet, so it gives up after looking at `effort` pairs.
std::optional<std::vector<int64_t>> first_fit(std::span<const PlannedBlock> blocks, std::span<const int> order,
                                              int64_t effort);

}  // namespace keel
