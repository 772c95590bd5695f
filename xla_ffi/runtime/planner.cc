#include "xla_ffi/runtime/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <random>
#include <tuple>

#include "xla_ffi/runtime/block_index.h"
#include "xla_ffi/runtime/packing.h"

namespace keel {
namespace {

// The fixed effort: how many blocks the search may place in all (a few milliseconds' worth), and in how many attempts.
constexpr int64_t kSearchPlacements = 20'000;
constexpr int64_t kSearchAttempts = 300;
// It stops within this fraction of the lower bound.
constexpr double kCloseEnough = 0.01;
// A step that raises the cost by this fraction is kept about one time in three. Tuned on the minimalloc problems.
constexpr double kTemperature = 0.04;
// How many pairs of blocks the steps that could be quadratic may compare.
constexpr int64_t kPairs = 1'000'000;

// Renumbers times from zero, keeping their order. Gives how many there are.
int renumber(std::span<PlannedBlock> blocks) {
  std::vector<int64_t> times;
  for (const PlannedBlock& block : blocks) times.insert(times.end(), {block.lower, block.upper});
  std::ranges::sort(times);
  times.erase(std::unique(times.begin(), times.end()), times.end());
  for (PlannedBlock& block : blocks) {
    block.lower = std::ranges::lower_bound(times, block.lower) - times.begin();
    block.upper = std::ranges::lower_bound(times, block.upper) - times.begin();
  }
  return times.size();
}

// Moves blocks out of the arena: always the largest at the present peak, to the smallest vacancy with room.
void fill_vacancies(std::span<const PlannedBlock> blocks, std::span<const PlannedBlock> vacancies,
                    Placement& placement) {
  std::vector<PlannedBlock> renumbered(blocks.begin(), blocks.end());
  const int times = renumber(renumbered);
  Load load(renumbered, times);
  const auto order = descending(blocks.size(), [&](int i) {
    return std::pair(blocks[i].size, blocks[i].size ? renumbered[i].upper - renumbered[i].lower : 0);
  });
  BlockIndex untried(renumbered);
  untried.rank(order);
  const auto by_size =
      descending(vacancies.size(), [&](int i) { return std::pair(-vacancies[i].size, -vacancies[i].upper); });
  // Each in the order of their offsets.
  std::vector<std::vector<int>> tenants(vacancies.size());

  for (int64_t effort = 10 * kPairs; effort > 0 && load.peak() > 0;) {
    const int time = load.peak_time(), rank = untried.least_rank(BlockIndex::meeting(time, time + 1));
    if (rank == BlockIndex::kAbsent) return;
    const int position = order[rank];
    const PlannedBlock& block = blocks[position];
    untried.remove(position);
    const auto large_enough =
        std::ranges::partition_point(by_size, [&](int i) { return vacancies[i].size < block.size; });
    for (int home : std::span(large_enough, by_size.end())) {
      --effort;
      if (block.lower < vacancies[home].lower || block.upper > vacancies[home].upper) continue;
      effort -= tenants[home].size();
      int64_t offset = 0;
      for (int other : tenants[home]) {
        if (blocks[other].upper <= block.lower || block.upper <= blocks[other].lower) continue;
        if (offset + block.size <= placement.offsets[other]) break;
        offset = std::max(offset, placement.offsets[other] + blocks[other].size);
      }
      if (offset + block.size > vacancies[home].size) continue;
      placement.homes[position] = home;
      placement.offsets[position] = offset;
      const auto offset_of = [&](int i) { return placement.offsets[i]; };
      tenants[home].insert(std::ranges::upper_bound(tenants[home], offset, {}, offset_of), position);
      load.add(renumbered[position], -block.size);
      break;
    }
  }
}

// Looks for a small arena.
class Search {
 public:
  explicit Search(std::vector<PlannedBlock> blocks)
      : blocks_(std::move(blocks)), times_(renumber(blocks_)), load_(blocks_, times_), skyline_(blocks_, times_) {}

  int64_t bound() const { return load_.peak(); }
  int64_t size() const { return size_; }
  const std::vector<int64_t>& offsets() const { return offsets_; }

  // No one order is best on all programs, so it tries those that are best on some.
  void try_heuristics() {
    const size_t count = blocks_.size();
    const auto bytes = [&](int i) { return blocks_[i].size; };
    const auto length = [&](int i) { return blocks_[i].upper - blocks_[i].lower; };
    const auto area = [&](int i) { return double(bytes(i)) * length(i); };
    const auto pressure = [&](int i) { return load_.peak_during(blocks_[i]); };
    const auto attempt = [&](auto key) {
      if (size_ == bound()) return;
      std::vector<int> order = descending(count, key);
      if (const double cost = evaluate(skyline_.pack(order)); cost < cost_) cost_ = cost, order_ = order;
      if (size_ == bound()) return;
      if (const auto offsets = first_fit(blocks_, order, kPairs / 4)) evaluate(*offsets);
    };
    attempt([&](int i) { return std::pair(length(i), bytes(i)); });
    attempt([&](int i) { return std::pair(bytes(i), length(i)); });
    // First fit in this order is optimal where all sizes are equal.
    attempt([&](int i) { return std::pair(bytes(i), -blocks_[i].lower); });
    attempt([&](int i) { return std::tuple(pressure(i), length(i), bytes(i)); });
    attempt(area);
  }

  // Changes the skyline's order a little, and keeps the change unless it makes things much worse.
  void step() {
    const int count = order_.size();
    candidate_ = order_;
    const int from = random_() % count, to = random_() % count;
    if (random_() % 2) {
      std::swap(candidate_[from], candidate_[to]);
    } else {
      candidate_.erase(candidate_.begin() + from);
      candidate_.insert(candidate_.begin() + to, order_[from]);
    }
    const double cost = evaluate(skyline_.pack(candidate_));
    const double chance = (random_() + 1.0) / (random_.max() + 1.0);
    if (cost <= cost_ * (1 - kTemperature * std::log(chance))) cost_ = cost, order_.swap(candidate_);
  }

 private:
  // Keeps the offsets if they are the best so far. The cost counts every block that sticks out above the lower
  // bound, since the arena's size alone stays the same for most steps and so gives the search no direction.
  double evaluate(const std::vector<int64_t>& offsets) {
    int64_t size = 0;
    double cost = 0;
    for (size_t i = 0; i < blocks_.size(); ++i) {
      const int64_t top = offsets[i] + blocks_[i].size;
      size = std::max(size, top);
      cost += std::max<int64_t>(top - bound(), 0);
    }
    if (size < size_) size_ = size, offsets_ = offsets;
    return cost;
  }

  std::vector<PlannedBlock> blocks_;
  int times_;
  Load load_;
  Skyline skyline_;
  std::minstd_rand random_;
  std::vector<int> order_, candidate_;
  double cost_ = std::numeric_limits<double>::infinity();
  std::vector<int64_t> offsets_;
  int64_t size_ = std::numeric_limits<int64_t>::max();
};

}  // namespace

Placement plan_memory(std::span<const PlannedBlock> blocks, std::span<const PlannedBlock> vacancies,
                      const std::function<bool()>& keep_searching) {
  Placement placement{std::vector<int>(blocks.size(), -1), std::vector<int64_t>(blocks.size())};
  if (!vacancies.empty()) fill_vacancies(blocks, vacancies, placement);

  std::vector<int> positions;
  std::vector<PlannedBlock> remaining;
  for (size_t i = 0; i < blocks.size(); ++i) {
    if (placement.homes[i] >= 0 || blocks[i].size == 0 || blocks[i].lower == blocks[i].upper) continue;
    positions.push_back(i);
    remaining.push_back(blocks[i]);
  }
  if (remaining.empty()) return placement;

  Search search(std::move(remaining));
  search.try_heuristics();
  int64_t attempts = std::min<int64_t>(kSearchAttempts, kSearchPlacements / positions.size());
  while (attempts-- > 0 && search.size() > search.bound() * (1 + kCloseEnough)) search.step();
  while (keep_searching && search.size() > search.bound() && keep_searching()) search.step();

  for (size_t i = 0; i < positions.size(); ++i) placement.offsets[positions[i]] = search.offsets()[i];
  placement.arena_bytes = search.size();
  placement.live_bytes = search.bound();
  return placement;
}

}  // namespace keel
