// The planner's placements are free of overlap, whatever the blocks and vacancies.
#include "xla_ffi/runtime/planner.h"

#include <cstdio>
#include <random>
#include <vector>

namespace {

using keel::PlannedBlock;

std::vector<PlannedBlock> random_blocks(std::minstd_rand& random, size_t count, int longest) {
  std::vector<PlannedBlock> blocks;
  while (blocks.size() < count) {
    const int64_t lower = int64_t(random() % 40) - 10;
    blocks.push_back({lower, lower + int64_t(random() % longest), int64_t(random() % 9) << random() % 4});
  }
  return blocks;
}

bool is_valid(const std::vector<PlannedBlock>& blocks, const std::vector<PlannedBlock>& vacancies,
              const keel::Placement& placement) {
  for (size_t i = 0; i < blocks.size(); ++i) {
    const PlannedBlock& block = blocks[i];
    if (block.size == 0 || block.lower == block.upper) continue;
    const int home = placement.homes[i];
    const int64_t begin = placement.offsets[i], end = begin + block.size;
    const PlannedBlock room =
        home < 0 ? PlannedBlock{block.lower, block.upper, placement.arena_bytes} : vacancies[home];
    if (begin < 0 || end > room.size || block.lower < room.lower || block.upper > room.upper) return false;
    for (size_t j = 0; j < i; ++j) {
      const bool meet = std::max(block.lower, blocks[j].lower) < std::min(block.upper, blocks[j].upper);
      const bool overlap = std::max(begin, placement.offsets[j]) < std::min(end, placement.offsets[j] + blocks[j].size);
      if (meet && overlap && placement.homes[j] == home) return false;
    }
  }
  return placement.live_bytes <= placement.arena_bytes;
}

}  // namespace

int main() {
  for (int seed = 1; seed <= 150; ++seed) {
    std::minstd_rand random(seed);
    const auto blocks = random_blocks(random, seed % 50, 12), vacancies = random_blocks(random, seed % 4, 40);
    if (is_valid(blocks, vacancies, keel::plan_memory(blocks, vacancies))) continue;
    std::fprintf(stderr, "The placement for seed %d is wrong.\n", seed);
    return 1;
  }
}
