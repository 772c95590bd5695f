// Runs a loaded program, on one device or on several at once.
#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/packed_copies.h"
#include "xla_ffi/runtime/program.h"
#include "xla_ffi/runtime/system.h"

namespace keel {

// Once it is not zero, no further task starts and generated loops end.
using CancelFlag = std::atomic<int32_t>;

struct Roster;

// One device's part of a launch.
struct Binding {
  // The arguments and then the results. A result that is not at its donor's address is copied from there first.
  std::span<void* const> ports;
  // Lends the arena.
  Allocator* allocator;
  int ordinal = 0;
  // For a launch that is part of one of XLA's: what handlers are told of that.
  int64_t run_id = 0;
  // For a launch with devices in other processes: all its devices, and its number among their launches.
  const Roster* roster = nullptr;
  uint64_t stamp = 0;
  // Empty, or for each argument its packed copies, or null if its bytes may change.
  std::span<PackedCopies* const> copies = {};
};

// Hears of every call that a launch has made, on the thread that made it.
class Observer {
 public:
  virtual void record(const Program& program, uint32_t call, int ordinal, Clock::time_point start,
                      Clock::time_point end) = 0;

 protected:
  ~Observer() = default;
};

// Returns when every device has finished. The first failure stops them all and is thrown, naming its task.
void execute(const Program& program, std::span<const Binding> devices, CancelFlag& cancel,
             Observer* observer = nullptr);

// A launch could not get its memory, and has changed nothing. The message lists the program's largest arrays.
struct NotStarted : Error {
  NotStarted(const Program& program, const std::string& reason);
};

// These throw NotStarted: the first if the program could not run even with the machine to itself.
void check_fits(const Program& program);
Block allocate_for(const Program& program, Allocator& allocator, size_t bytes);

// The rest is for handlers, on frames that this executor built.

// What the call's handler was imported with.
void* closure_of(const Call& call);
// The position of the call's device among the launch's bindings, and that binding.
int device_of(const Call& call);
const Binding& binding_of(const Call& call);
// The same call on another device of the launch.
Call peer_of(const Call& call, int64_t device);
// True for the last of `group` to reach the call. That one does the work of all and then dismisses the others, whose
// handlers must return `parked()` at once. A parked stream takes no thread, and is dropped if the launch fails.
bool arrive(const Call& call, std::span<const int64_t> group);
void dismiss(const Call& call, std::span<const int64_t> group);
XLA_FFI_Error* parked();

// For the FFI interface.
int64_t run_id(const Instance& instance);

}  // namespace keel
