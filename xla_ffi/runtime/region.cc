// Runs the blocks of a parallel region. A worker has call frames and an arena of its own, and writes nothing else until
// its block has ended. Only the thread that entered the region calls Python.
#include <algorithm>
#include <cstring>
#include <limits>
#include <optional>
#include <vector>

#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/launch.h"
#include "xla_ffi/runtime/trace.h"

namespace keel {
namespace {

class Crew {
 public:
  Crew(Instance& instance, const Region& region, const TaskGroup& parent)
      : instance_(instance), program_(instance.program), region_(region), tasks_(&parent), workers_(region.workers) {
    instance.hire(region.workers);
    for (Worker& worker : workers_) worker.crew = this;
  }

  // Blocks are claimed in order. Once one stops for Python no more are, and those that have stopped are finished one
  // after the other. So calls, and the errors that they raise, come in the order of the blocks.
  void run_freely() {
    while (next_ < region_.count && !is_cancelled()) {
      is_held_ = false;
      mark(Mark::kFork, workers_.size());
      work(workers_[0]);
      tasks_.wait();
      mark(Mark::kJoin);
      while (is_held_ && !is_cancelled()) {
        const auto order = [](const Worker& worker) { return worker.block < worker.end ? worker.block : kNever; };
        Worker& first = *std::ranges::min_element(workers_, {}, order);
        if (order(first) == kNever) break;
        first.cursor.may_call_host = true;
        finish_claim(first);
        first.cursor.may_call_host = false;
      }
    }
  }

  // All blocks take the same way through their instructions, so they stop at the same ones.
  void run_in_lockstep() {
    const auto advance = [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) {
        workers_[block].block = block;
        resume(workers_[block]);
      }
    };
    for (;;) {
      parallel_for(region_.count, 1, advance);
      if (is_cancelled()) return;
      const Cursor& first = workers_[0].cursor;
      for (const Worker& worker : workers_) {
        const bool is_beside =
            first.state == Cursor::kFinished || worker.cursor.strand.position == first.strand.position;
        if (worker.cursor.state != first.state || !is_beside) {
          throw Error(Code::kInternal, "The blocks of a parallel region have parted ways. This is a bug in Keel.");
        }
      }
      if (first.state == Cursor::kFinished || !meet(first.strand)) return;
    }
  }

  void wait() { tasks_.wait(); }

 private:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  struct alignas(64) Worker {
    Crew* crew;
    // Null until its operands have been bound.
    Instance* instance = nullptr;
    Cursor cursor;
    // What is left of its claim.
    int64_t block = 0, end = 0;
  };

  bool is_cancelled() const { return instance_.cancel->load(std::memory_order_relaxed); }

  static std::byte* address(const Instance& instance, uint32_t operand) {
    return static_cast<std::byte*>(instance.buffers[operand].data);
  }

  // Each worker calls two more, if there are blocks left for them.
  void work(Worker& worker) {
    size_t next_worker = 2 * (&worker - workers_.data()) + 1;
    const size_t last_worker = std::min(next_worker + 2, workers_.size());
    while (!is_held_.load(std::memory_order_relaxed) && !is_cancelled()) {
      worker.block = next_.fetch_add(region_.grain, std::memory_order_relaxed);
      worker.end = std::min(worker.block + region_.grain, region_.count);
      if (worker.block >= worker.end) return;
      for (; next_worker < last_worker && worker.end < region_.count; ++next_worker) {
        tasks_.post([](void* data) { static_cast<Worker*>(data)->crew->work(*static_cast<Worker*>(data)); },
                    &workers_[next_worker]);
      }
      if (!finish_claim(worker)) {
        is_held_ = true;
        return;
      }
      mark(Mark::kPiece);
    }
  }

  bool finish_claim(Worker& worker) {
    while (worker.block < worker.end && resume(worker)) ++worker.block;
    return worker.block == worker.end;
  }

  // Starts the worker's block, or goes on from where it has stopped. True once it has ended.
  bool resume(Worker& worker) {
    Cursor& cursor = worker.cursor;
    if (!worker.instance) bind(worker);
    if (cursor.state != Cursor::kStopped) {
      const int32_t block = worker.block;
      std::memcpy(address(*worker.instance, region_.index), &block, sizeof block);
      cursor.strand = {worker.instance, program_.instructions.entries[&region_ - program_.regions.data()]};
    }
    cursor.state = Cursor::kRunning;
    run_strand(cursor.strand, &cursor);
    if (cursor.state != Cursor::kFinished) return false;
    for (const Region::Result& result : region_.results) deliver(worker, result);
    return true;
  }

  void bind(Worker& worker) {
    const size_t number = &worker - workers_.data();
    std::byte* arena = address(instance_, region_.arenas) + number * region_.arena_bytes;
    worker.instance = instance_.workers[number].get();
    worker.cursor.group = &tasks_;
    for (uint32_t index = region_.index; index < region_.end_of_operands; ++index) {
      const Operand& operand = program_.operands[index];
      worker.instance->buffers[index].data =
          operand.buffer == region_.buffer ? arena + operand.offset : address(instance_, index);
    }
  }

  void deliver(const Worker& worker, const Region::Result& result) {
    const size_t width = program_.operands[result.part].bytes / result.rows;
    const size_t whole_width = program_.operands[result.whole].bytes / result.rows;
    if (width == 0 || size_t(worker.block) > (whole_width - 1) / width) return;
    const size_t start = worker.block * width, bytes = std::min(width, whole_width - start);
    const std::byte* from = address(*worker.instance, result.part) + width - bytes;
    std::byte* to = address(instance_, result.whole) + start;
    for (size_t row = 0; row < result.rows; ++row) copy_bytes(to + row * whole_width, from + row * width, bytes);
  }

  // Does once, for all blocks, what they have stopped at. False if that fails.
  bool meet(Strand at) {
    const auto [opcode, number, _] = program_.instructions.code[at.position];
    const CallTask& call = program_.calls[number];
    Instance& first = *at.instance;
    const uint32_t results = call.first_operand + call.inputs;
    if (opcode == Instruction::kMeet) {
      const size_t bytes = program_.operands[call.first_operand].bytes;
      for (const Worker& worker : workers_) {
        std::memmove(address(first, results) + worker.block * bytes, address(*worker.instance, call.first_operand),
                     bytes);
      }
    } else if (!complete_call(first, number, at.previous)) {
      return false;
    }
    for (Worker& worker : workers_) {
      for (uint32_t result = results; result < results + call.outputs; ++result) {
        copy_bytes(address(*worker.instance, result), address(first, result), program_.operands[result].bytes);
      }
      // A call follows the instruction that leads to the caller's thread.
      worker.cursor.strand = {worker.instance, at.position + (opcode == Instruction::kMeet ? 1 : 2), number};
    }
    return true;
  }

  Instance& instance_;
  const Program& program_;
  const Region& region_;
  TaskGroup tasks_;
  std::vector<Worker> workers_;
  std::atomic<bool> is_held_ = false;
  alignas(64) std::atomic<int64_t> next_ = 0;
};

// The loader knows a meeting by this handler, and turns it into an instruction.
void gather_blocks(const Call&) { throw Error(Code::kInvalidArgument, "Only the blocks of a region can meet."); }

KEEL_HANDLER("keel_gather_blocks", gather_blocks);

}  // namespace

void run_region(Instance& instance, const Region& region, const TaskGroup& parent) {
  // Workers use the crew until they have all returned, so it outlives whatever is thrown.
  std::optional<Crew> crew;
  try {
    crew.emplace(instance, region, parent);
    region.is_lockstep ? crew->run_in_lockstep() : crew->run_freely();
  } catch (const std::exception&) {
    instance.launch->fail(std::make_unique<XLA_FFI_Error>(XLA_FFI_Error{current_error()}).release(), kNoCall, kNoCall);
    if (crew) crew->wait();
  }
}

}  // namespace keel
