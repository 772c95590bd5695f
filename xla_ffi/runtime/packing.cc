#include "xla_ffi/runtime/packing.h"

#include <algorithm>
#include <functional>
#include <limits>

namespace keel {

namespace {
constexpr int64_t kWall = std::numeric_limits<int64_t>::max();
constexpr int64_t kMerged = -1;
}  // namespace

Skyline::Skyline(std::span<const PlannedBlock> blocks, int times)
    : blocks_(blocks), times_(times), index_(blocks), stretches_(times + 1), offsets_(blocks.size()) {}

const std::vector<int64_t>& Skyline::pack(std::span<const int> order) {
  index_.rank(order);
  stretches_[0] = {0, times_, times_};
  // The wall stands for what is before the first stretch, as well as after the last.
  stretches_[times_] = {kWall, 0, times_};
  lowest_.assign({{0, 0}});
  for (size_t placed = 0; placed < blocks_.size();) {
    std::ranges::pop_heap(lowest_, std::greater());
    const auto [height, begin] = lowest_.back();
    lowest_.pop_back();
    const Stretch stretch = stretches_[begin];
    if (stretch.height != height) continue;
    const int rank = index_.least_rank(BlockIndex::within(begin, stretch.end));
    if (rank == BlockIndex::kAbsent) {
      raise(begin, std::min(stretches_[stretch.previous].height, stretches_[stretch.end].height));
      continue;
    }
    const PlannedBlock& block = blocks_[order[rank]];
    index_.remove(order[rank]);
    offsets_[order[rank]] = height;
    ++placed;
    if (block.upper < stretch.end) {
      split(begin, block.upper);
      push(block.upper);
    }
    if (begin < block.lower) {
      split(begin, block.lower);
      push(begin);
    }
    raise(block.lower, height + block.size);
  }
  return offsets_;
}

void Skyline::push(int begin) {
  lowest_.emplace_back(stretches_[begin].height, begin);
  std::ranges::push_heap(lowest_, std::greater());
}

void Skyline::split(int begin, int at) {
  Stretch& stretch = stretches_[begin];
  stretches_[at] = {stretch.height, begin, stretch.end};
  stretches_[stretch.end].previous = at;
  stretch.end = at;
}

void Skyline::raise(int begin, int64_t height) {
  const auto absorb_next = [&](int first) {
    Stretch& next = stretches_[stretches_[first].end];
    next.height = kMerged;
    stretches_[first].end = next.end;
    stretches_[next.end].previous = first;
  };
  Stretch& stretch = stretches_[begin];
  stretch.height = height;
  if (stretches_[stretch.end].height == height) absorb_next(begin);
  if (stretches_[stretch.previous].height == height) {
    absorb_next(stretch.previous);
  } else {
    push(begin);
  }
}

std::optional<std::vector<int64_t>> first_fit(std::span<const PlannedBlock> blocks, std::span<const int> order,
                                              int64_t effort) {
  BlockIndex placed(blocks);
  std::vector<int64_t> offsets(blocks.size());
  std::vector<std::pair<int64_t, int64_t>> taken;
  for (int position : order) {
    const PlannedBlock& block = blocks[position];
    taken.clear();
    placed.for_each(BlockIndex::meeting(block.lower, block.upper),
                    [&](int other) { taken.emplace_back(offsets[other], offsets[other] + blocks[other].size); });
    if ((effort -= taken.size()) < 0) return std::nullopt;
    std::ranges::sort(taken);
    int64_t offset = 0;
    for (const auto& [begin, end] : taken) {
      if (offset + block.size <= begin) break;
      offset = std::max(offset, end);
    }
    offsets[position] = offset;
    placed.set_rank(position, 0);
  }
  return offsets;
}

}  // namespace keel
