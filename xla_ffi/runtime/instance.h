// The mutable side of a program: call frames, counters and events. A launch borrows one for each device, so
// concurrent launches share nothing.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "xla/ffi/api/c_api.h"
#include "xla_ffi/runtime/pacer.h"
#include "xla_ffi/runtime/program.h"

namespace keel {

struct Binding;
struct Launch;
class SwapFile;
class UserCall;

inline constexpr uint32_t kNoCall = UINT32_MAX;

// Where a stream goes on.
struct Strand {
  Instance* instance = nullptr;
  uint32_t position = 0;
  // The call that ran last, for the report of a failure.
  uint32_t previous = kNoCall;
};

// The context of `ffi` is this frame.
struct Frame {
  XLA_FFI_CallFrame ffi;
  XLA_FFI_Handler* handler;
  // Only for a kernel that threads could share.
  const Pacer* pacer = nullptr;
  // Only for a user's handler: its latest call.
  std::shared_ptr<UserCall> user_call;
  // At this call, and behind it.
  Strand here, next;
  // How many devices have reached this collective. A group counts in the frame of its first device.
  std::atomic<uint32_t> arrivals = 0;

  // Only for a frame that the executor built.
  static Frame& of(const XLA_FFI_CallFrame* frame) { return *reinterpret_cast<Frame*>(frame->ctx); }
};

struct Instance {
  struct alignas(64) Event {
    std::atomic<uint32_t> missing;
    Strand strand;
  };

  explicit Instance(const Program& program);
  // Points the operands at the arguments and results, and at the arena.
  void bind(std::span<void* const> ports, std::byte* arena);

  // Makes sure that there are this many instances for the workers of a parallel region, in the same launch.
  void hire(size_t count);
  void leave_launch();

  const Program& program;
  // One of each for every operand of the program.
  std::vector<XLA_FFI_Buffer> buffers;
  std::vector<void*> buffer_pointers;
  std::vector<XLA_FFI_ArgType> argument_types;
  std::vector<XLA_FFI_RetType> result_types;
  std::vector<uint32_t> port_operands, arena_operands;
  std::byte* bound_arena = nullptr;

  std::vector<Frame> frames;
  std::vector<Event> events;
  std::vector<int64_t> counters;
  std::vector<Pacer> pacers;
  // Regions on different streams share them, as streams share this one. It has room for the largest region's.
  std::vector<std::unique_ptr<Instance>> workers;
  std::mutex workers_mutex;

  // These belong to the launch that has borrowed it.
  Launch* launch = nullptr;
  const Binding* binding = nullptr;
  const std::atomic<int32_t>* cancel = nullptr;
  Block arena;
  std::shared_ptr<SwapFile> swap_file;
  std::mutex swap_mutex;

  // The position among the launch's devices, and the number of that device.
  int device = 0, ordinal = 0;
  bool finished = false;
  Strand start;
};

}  // namespace keel
