// A tree of task lists as flat instructions.
//
// A position in them is all the state that a stream has, so a stream that must wait simply returns, and whichever
// thread ends the wait goes on from there. No thread ever blocks on another, however few there are.
#pragma once

#include <cstdint>
#include <vector>

namespace keel {

struct Task {
  enum Kind { kCall, kWhile, kRepeat, kCase, kParallel, kMeet };

  Kind kind = kCall;
  uint32_t stream = 0;
  // Earlier positions in the same list.
  std::vector<uint32_t> waits;
  // The call, the region, or the operand that holds the predicate or the branch index.
  uint32_t subject = 0;
  int64_t trip_count = 0;
  // A callback must see the thread-local state of whoever launched it.
  bool needs_caller = false;
  // Not so a user's on several devices, which may wait for each other.
  bool is_users = false;
  // A kernel with enough chunks for several threads.
  bool is_shareable = false;
  // The condition and the body, the body alone, or the branches.
  std::vector<std::vector<Task>> lists;
};

struct Instruction {
  enum Opcode : uint32_t {
    kCall,        // Makes call `subject`.
    kGoToCaller,  // Moves the strand, which is about to make call `subject`, to the thread that launched it.
                  // If `target` is set, only in a launch on one device.
    kJump,        // Goes to `target`.
    kJumpIf,      // Goes to `target` if the bool in operand `subject` is set.
    kSwitch,      // Skips as many of the `target` jumps that follow as operand `subject` says.
    kStartCount,  // Sets counter `subject` to its trip count.
    kCountDown,   // Decrements counter `subject` and goes to `target`, unless it is zero.
    kSignal,      // Arrives at event `subject`. The last to arrive starts a new strand at the event's position.
    kWait,        // Arrives at event `subject`. The last to arrive goes there itself; the others end.
    kEnter,       // Tells pacer `subject` that its loop begins.
    kLap,         // Tells pacer `subject` that an iteration with `target` shareable kernels has ended.
    kParallel,    // Runs all blocks of region `subject`, whose instructions follow, and goes to `target`.
    kMeet,        // The blocks of a region exchange the operand of call `subject`.
    kFinish,      // Ends the program, or a block.
  };

  Opcode opcode;
  uint32_t subject = 0, target = 0;
};

struct Instructions {
  struct Event {
    uint32_t parties = 0, position = 0;
  };

  std::vector<Instruction> code;
  std::vector<Event> events;
  std::vector<int64_t> trip_counts;
  // Where the blocks of each region start.
  std::vector<uint32_t> entries;
  // The calls that each pacer decides for. To a pacer, a launch is an iteration of the whole program.
  std::vector<std::vector<uint32_t>> paced_calls;
};

Instructions flatten(const std::vector<Task>& tasks);

}  // namespace keel
