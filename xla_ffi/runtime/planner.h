// Gives offsets to blocks of memory, so that blocks whose lifetimes meet do not overlap.
#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

namespace keel {

// `size` bytes that are in use during [lower, upper).
struct PlannedBlock {
  int64_t lower, upper, size;
};

struct Placement {
  // For each block: the vacancy that holds it, or -1 for the arena; and its offset there.
  std::vector<int> homes;
  std::vector<int64_t> offsets;
  int64_t arena_bytes = 0;
  // The most bytes that are live in the arena at once. No placement needs less.
  int64_t live_bytes = 0;
};

// A vacancy is memory outside the arena that is free during its lifetime. Offsets are sums of blocks' sizes.
//
// The effort is fixed and the answer reproducible, unless `keep_searching` is given: then the search goes on until
// that returns false, or the arena is as small as it can be.
Placement plan_memory(std::span<const PlannedBlock> blocks, std::span<const PlannedBlock> vacancies,
                      const std::function<bool()>& keep_searching = nullptr);

}  // namespace keel
