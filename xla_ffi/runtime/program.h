// A loaded program: immutable, checked, and flattened into instructions. plan/encode.py writes what it loads.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/attributes.h"
#include "xla_ffi/runtime/instructions.h"

namespace keel {

// An argument or a result.
struct Port {
  XLA_FFI_DataType dtype;
  std::vector<int64_t> shape;
  size_t bytes;
  // For a result: the argument whose bytes it starts with and whose memory it may take over, or -1.
  int donor = -1;
};

struct Operand {
  // Counts the arguments, the results, the constants, the arena, and then a worker's arena for each depth of regions.
  uint32_t buffer;
  XLA_FFI_DataType dtype;
  size_t offset, bytes;
  // A range of Program::dimensions.
  uint32_t first_dimension, rank;
};

// One call of a handler. Kernel launches and copies are such calls too.
struct CallTask {
  XLA_FFI_Handler* handler;
  // What the handler was imported with, see `closure_of`.
  void* closure;
  const Attributes* attributes;
  // The inputs and then the outputs are a range of Program::operands.
  uint32_t first_operand, inputs, outputs;
  uint32_t stream, site;
  // If `handler` is `call_users_handler`: the one that it stands for.
  XLA_FFI_Handler* users_handler = nullptr;
};

// A parallel region: one list of tasks that runs for each of `count` blocks. All numbers of operands are positions in
// Program::operands.
struct Region {
  // Both are `rows` rows of bytes. Block k's part goes into the whole at k times its width. If it would reach past the
  // end, only its own end is written, and nothing if it would start there.
  struct Result {
    uint32_t part, whole;
    size_t rows;
  };

  int64_t count, grain;
  // Each block has an arena of its own, and all stop wherever one meets the others or calls Python.
  bool is_lockstep;
  // A row for each worker, and the `Operand::buffer` that stands for its row.
  uint32_t arenas, buffer;
  size_t workers, arena_bytes;
  // Where the block's number goes. It is the first of the operands that a worker has for itself.
  uint32_t index, end_of_operands;
  std::vector<Result> results;
};

// What a program's names stand for in this process.
struct Imports {
  struct Handler {
    XLA_FFI_Handler* function;
    void* closure = nullptr;
    // It may have any effect, and may wait for its call on another device.
    bool is_users = false;
  };

  // While the program runs, an address may be atomically replaced by that of faster code for the same kernel.
  mutable std::vector<uintptr_t> kernels;
  std::vector<Handler> handlers;
  // Such as "dot_general at model.py:41". Only errors and profiles ask.
  std::function<std::string(uint32_t site)> describe;
  // Whatever keeps the code and the closures alive.
  std::shared_ptr<void> owner;
};

struct Instance;

struct Program : std::enable_shared_from_this<Program> {
  // Throws Code::kInvalidArgument unless every operand lies within its buffer and every wait can end.
  static std::shared_ptr<Program> load(std::string_view encoded, Imports imports);
  // The program with that key, if it is still alive. A key is safe to pass where a pointer is not.
  static std::shared_ptr<const Program> find(int64_t key);

  Program();
  ~Program();

  uint32_t arena_buffer() const { return arguments.size() + results.size() + constants.size(); }
  // The arena and the scratch of all workers.
  size_t temporary_bytes() const { return arena_bytes + scratch_bytes; }
  // Whether a launch may leave more behind than its results.
  bool has_effects() const { return calls_host || calls_users; }
  std::string describe(uint32_t call) const;
  // One line for each of the largest arrays that the program makes.
  std::string describe_largest_arrays() const;

  int64_t key = 0;
  Imports imports;
  std::vector<Port> arguments, results;
  std::vector<Block> constants;
  size_t arena_bytes = 0, scratch_bytes = 0;
  double estimated_seconds = 0;
  // Whether it calls a handler with a closure, such as a Python function.
  bool calls_host = false;
  bool calls_users = false;
  // Whether a kernel can use a packed copy of an argument.
  bool packs_arguments = false;
  mutable std::atomic<bool> has_run = false;

  std::vector<int64_t> dimensions;
  std::vector<Operand> operands;
  std::deque<Attributes> attributes;
  std::vector<CallTask> calls;
  std::vector<Region> regions;
  size_t most_workers = 0;
  Instructions instructions;

  // Call frames that no launch is using. Guarded by the free-list mutex.
  mutable std::vector<std::unique_ptr<Instance>> idle_instances;

 private:
  // Gives the program its key.
  void publish();
};

}  // namespace keel
