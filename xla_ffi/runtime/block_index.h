// The planner's two search structures. Both take times that have been renumbered from zero.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "xla_ffi/runtime/planner.h"

namespace keel {

// A k-d tree over (lower, upper) that finds, of the blocks with such lifetimes as a query asks for, the one with the
// least rank. The node of positions [begin, end) is the block in their middle.
class BlockIndex {
 public:
  static constexpr int kAbsent = std::numeric_limits<int>::max();

  // All four bounds are included.
  struct Box {
    int min_lower, max_lower, min_upper, max_upper;

    bool meets(const Box& other) const {
      return min_lower <= other.max_lower && other.min_lower <= max_lower && min_upper <= other.max_upper &&
             other.min_upper <= max_upper;
    }
  };
  static Box within(int lower, int upper) { return {lower, upper, lower, upper}; }
  static Box meeting(int lower, int upper) { return {0, upper - 1, lower + 1, kAbsent}; }

  explicit BlockIndex(std::span<const PlannedBlock> blocks) : nodes_(blocks.size() + 1), positions_(blocks.size()) {
    for (size_t i = 0; i < blocks.size(); ++i) {
      nodes_[i] = {.lower = int(blocks[i].lower), .upper = int(blocks[i].upper), .block = int(i)};
    }
    root_ = build(0, blocks.size(), none(), true);
  }

  // Makes every block present, with its position in `order` as its rank.
  void rank(std::span<const int> order) {
    for (size_t i = 0; i < order.size(); ++i) nodes_[positions_[order[i]]].rank = i;
    for (int node : children_first_) refresh(node);
  }

  void remove(int block) { set_rank(block, kAbsent); }

  void set_rank(int block, int rank) {
    nodes_[positions_[block]].rank = rank;
    for (int node = positions_[block]; node != none() && refresh(node);) node = nodes_[node].parent;
  }

  // kAbsent if there is no such block.
  int least_rank(const Box& box) const {
    int best = kAbsent;
    if (nodes_[root_].least != kAbsent) search(root_, box, best);
    return best;
  }

  template <typename Visit>
  void for_each(const Box& box, Visit&& visit) const {
    enumerate(root_, box, visit);
  }

 private:
  struct Node {
    int lower = 0, upper = 0, block = 0;
    int left = 0, right = 0, parent = 0;
    int rank = kAbsent;
    // Of this node and those below it.
    int least = kAbsent;
    Box bounds = {};

    Box point() const { return {lower, lower, upper, upper}; }
  };

  // A node that is always absent stands for a missing one.
  int none() const { return positions_.size(); }

  int build(int begin, int end, int parent, bool by_lower) {
    if (begin == end) return none();
    const int middle = (begin + end) / 2;
    std::nth_element(&nodes_[begin], &nodes_[middle], &nodes_[end],
                     [&](const Node& x, const Node& y) { return by_lower ? x.lower < y.lower : x.upper < y.upper; });
    Node& node = nodes_[middle];
    positions_[node.block] = middle;
    node.parent = parent;
    node.left = build(begin, middle, middle, !by_lower);
    node.right = build(middle + 1, end, middle, !by_lower);
    Box& box = node.bounds = node.point();
    for (int child : {node.left, node.right}) {
      if (child == none()) continue;
      const Box& inner = nodes_[child].bounds;
      box = {std::min(box.min_lower, inner.min_lower), std::max(box.max_lower, inner.max_lower),
             std::min(box.min_upper, inner.min_upper), std::max(box.max_upper, inner.max_upper)};
    }
    children_first_.push_back(middle);
    return middle;
  }

  // Whether anything changed.
  bool refresh(int position) {
    Node& node = nodes_[position];
    const int before = node.least;
    node.least = std::min({node.rank, nodes_[node.left].least, nodes_[node.right].least});
    return node.least != before;
  }

  void search(int position, const Box& box, int& best) const {
    const Node& node = nodes_[position];
    if (!node.bounds.meets(box)) return;
    if (node.rank < best && node.point().meets(box)) best = node.rank;
    int first = node.left, second = node.right;
    if (nodes_[second].least < nodes_[first].least) std::swap(first, second);
    if (nodes_[first].least < best) search(first, box, best);
    if (nodes_[second].least < best) search(second, box, best);
  }

  template <typename Visit>
  void enumerate(int position, const Box& box, Visit& visit) const {
    const Node& node = nodes_[position];
    if (node.least == kAbsent || !node.bounds.meets(box)) return;
    if (node.rank != kAbsent && node.point().meets(box)) visit(node.block);
    enumerate(node.left, box, visit);
    enumerate(node.right, box, visit);
  }

  std::vector<Node> nodes_;
  std::vector<int> positions_, children_first_;
  int root_;
};

// The bytes that are live at each time.
class Load {
 public:
  Load(std::span<const PlannedBlock> blocks, int times) {
    while (leaves_ < times) leaves_ *= 2;
    added_.resize(2 * leaves_);
    greatest_.resize(2 * leaves_);
    for (const PlannedBlock& block : blocks) add(block, block.size);
  }

  void add(const PlannedBlock& block, int64_t bytes) { add(1, 0, leaves_, block, bytes); }
  int64_t peak() const { return greatest_[1]; }
  int64_t peak_during(const PlannedBlock& block) const { return peak_during(1, 0, leaves_, block); }

  int peak_time() const {
    int node = 1;
    while (node < leaves_) node = 2 * node + (greatest_[2 * node + 1] > greatest_[2 * node]);
    return node - leaves_;
  }

 private:
  void add(int node, int begin, int end, const PlannedBlock& block, int64_t bytes) {
    if (block.upper <= begin || end <= block.lower) return;
    if (block.lower <= begin && end <= block.upper) {
      added_[node] += bytes;
      greatest_[node] += bytes;
      return;
    }
    add(2 * node, begin, (begin + end) / 2, block, bytes);
    add(2 * node + 1, (begin + end) / 2, end, block, bytes);
    greatest_[node] = added_[node] + std::max(greatest_[2 * node], greatest_[2 * node + 1]);
  }

  int64_t peak_during(int node, int begin, int end, const PlannedBlock& block) const {
    if (block.upper <= begin || end <= block.lower) return 0;
    if (block.lower <= begin && end <= block.upper) return greatest_[node];
    const int middle = (begin + end) / 2;
    return added_[node] +
           std::max(peak_during(2 * node, begin, middle, block), peak_during(2 * node + 1, middle, end, block));
  }

  int leaves_ = 1;
  // A segment tree: what was added to a node's whole range, and the greatest load in it, counting from the node down.
  std::vector<int64_t> added_, greatest_;
};

// The positions of `count` things, greatest key first, and in their own order where keys are equal.
template <typename Key>
std::vector<int> descending(size_t count, Key&& key) {
  std::vector<decltype(key(0))> keys;
  for (size_t i = 0; i < count; ++i) keys.push_back(key(i));
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int x, int y) { return keys[x] > keys[y]; });
  return order;
}

}  // namespace keel
