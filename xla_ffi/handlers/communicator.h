// What carries a collective: shared memory within a process, and a courier between processes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "xla_ffi/runtime/handler.h"

namespace keel {

// The devices that meet in one collective, in the order that the program gives them.
struct Group {
  // The calls of the members that are in this process.
  std::vector<Call> calls;
  // For a permutation: who sends to each member, or -1.
  std::span<const int64_t> senders;

  // The rest is set only if there are others. The group's processes are ranked from 0.
  struct Member {
    int rank;
    // Its place in `calls`, or -1.
    int call;
  };
  std::vector<Member> members;
  int rank = 0, ranks = 1;
};

// Each function does the work of all the members in this process. ir/ops/collectives.py says what they compute.
class Communicator {
 public:
  virtual void all_reduce(const Group& group) = 0;
  virtual void reduce_scatter(const Group& group) = 0;
  virtual void all_gather(const Group& group) = 0;
  virtual void all_to_all(const Group& group) = 0;
  virtual void permute(const Group& group) = 0;

 protected:
  ~Communicator() = default;
};

using Collective = void (Communicator::*)(const Group&);

// Straight from each device's operands into each device's results, on the whole thread pool.
void run_in_shared_memory(Collective collective, const Group& group);
// Returns when this process has its results.
class Courier;
void run_between_processes(Collective collective, const Group& group, Courier& courier);

// Throws unless the condition holds.
void require_agreement(bool condition);

// Sums with equally many terms and copies of the result, as one job for the thread pool.
class Sums {
 public:
  Sums(size_t terms, size_t results) : terms_(terms), results_(results) {}

  // After this, `at` must be given each term in the order of adding, and then each result. A result may be a term.
  void add(XLA_FFI_DataType dtype, size_t bytes);
  void at(std::byte* address) { addresses_.push_back(address); }
  void compute() const;

 private:
  struct Sum {
    void (*add)(std::byte* sum, const std::byte* left, const std::byte* right, size_t bytes);
    size_t bytes, first_piece;
  };

  size_t terms_, results_, pieces_ = 0;
  std::vector<Sum> sums_;
  std::vector<std::byte*> addresses_;
};

}  // namespace keel
