// The two handlers behind most tasks: launching a generated kernel, and copying.
#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/interpreter/function.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/trace.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

using Kernel = void (*)(void* const* buffers, const int64_t* extents, int64_t begin, int64_t end, void* scratch,
                        const CancelFlag* cancel);

// The loader writes this one attribute, an int64 array, and lets nothing else call the handler. So nothing is checked.
enum Field { kAddressSlot, kChunks, kGrain, kScratchBytes, kPackedArgument, kPackedKey, kPackedBytes, kExtents };
// After its operands, a kernel gets a packed copy to read and one to fill. At least one of them is null.
constexpr size_t kPackedBuffers = 2;

std::shared_ptr<PackedCopies::Copy> packed_copy(const Instance& instance, const int64_t* fields) {
  const Binding& binding = *instance.binding;
  PackedCopies* copies = binding.copies.empty() ? nullptr : binding.copies[fields[kPackedArgument]];
  return copies ? copies->borrow(fields[kPackedKey], fields[kPackedBytes], run_id(instance), *binding.allocator)
                : nullptr;
}

// Unique in the process. Each thread draws from a range of its own.
uint64_t new_serial() {
  constexpr uint64_t kRange = 1 << 24;
  static std::atomic<uint64_t> ranges = 0;
  thread_local uint64_t next = 0;
  if (next % kRange == 0) next = ++ranges * kRange;
  return next++;
}

size_t bytes_of(const Call& call) {
  size_t bytes = 0;
  for (size_t i = 0; i < call.inputs(); ++i) bytes += call.input(i).bytes();
  for (size_t i = 0; i < call.outputs(); ++i) bytes += call.output(i).bytes();
  return bytes;
}

[[gnu::always_inline]] inline void launch_on(XLA_FFI_CallFrame& frame, void** buffers) {
  const int64_t inputs = frame.args.size, outputs = frame.rets.size;
  for (int64_t i = 0; i < inputs; ++i) buffers[i] = static_cast<XLA_FFI_Buffer*>(frame.args.args[i])->data;
  for (int64_t i = 0; i < outputs; ++i) buffers[inputs + i] = static_cast<XLA_FFI_Buffer*>(frame.rets.rets[i])->data;
  const auto* fields = static_cast<const int64_t*>(static_cast<XLA_FFI_Array*>(frame.attrs.attrs[0])->data);
  const CancelFlag* cancel = Frame::of(&frame).next.instance->cancel;
  const auto copy = fields[kPackedArgument] < 0 ? nullptr : packed_copy(*Frame::of(&frame).next.instance, fields);
  buffers[inputs + outputs] = buffers[inputs + outputs + 1] = nullptr;
  if (copy) buffers[inputs + outputs + !copy->is_filled] = copy->block.data();
  const auto kernel = [=](int64_t begin, int64_t end, void* scratch) {
    const std::atomic_ref address(*reinterpret_cast<uintptr_t*>(fields[kAddressSlot]));
    while (begin < end) {
      const uintptr_t code = address.load(std::memory_order_acquire);
      const auto* interpreted = interpreter::Function::at(code);
      if (!interpreted) [[likely]]
        return reinterpret_cast<Kernel>(code)(buffers, fields + kExtents, begin, end, scratch, cancel);
      // Better code takes over at the next grain.
      const int64_t stop = begin + std::clamp<int64_t>(fields[kGrain], 1, end - begin);
      interpreted->launch(buffers, fields + kExtents, std::exchange(begin, stop), stop, scratch, cancel);
    }
  };
  const uint64_t serial = fields[kScratchBytes] ? new_serial() : 0;
  const Pacer* pacer = Frame::of(&frame).pacer;
  const int64_t grain = pacer && !pacer->stays_alone() ? fields[kGrain] : fields[kChunks];
  if (trace && grain < fields[kChunks]) [[unlikely]]
    mark(Mark::kBytes, bytes_of(Call(&frame)));
  parallel_for(fields[kChunks], grain, [=](int64_t begin, int64_t end) {
    if (fields[kScratchBytes] == 0) return kernel(begin, end, nullptr);
    const uint64_t last = Scratch::serial;
    const Scratch scratch(fields[kScratchBytes]);
    Scratch::serial = serial;
    // Tells the kernel that what it left in scratch is gone, unless this thread's last call was of the same launch.
    if (last != serial || size_t(fields[kScratchBytes]) > tuning::kKeptScratchBytes) {
      std::memset(scratch.data(), 0xFF, sizeof(int64_t));
    }
    kernel(begin, end, scratch.data());
  });
  if (copy) copy->is_filled = true;
}

void launch(const Call& call) {
  constexpr size_t kUsualBuffers = 128;
  if (const size_t count = call.inputs() + call.outputs() + kPackedBuffers; count > kUsualBuffers) {
    return launch_on(*call.frame(), std::vector<void*>(count).data());
  }
  void* buffers[kUsualBuffers];
  launch_on(*call.frame(), buffers);
}

void copy(const Call& call) {
  const Array source = call.input(0), destination = call.output(0);
  const size_t bytes = source.bytes();
  if (bytes != destination.bytes()) throw Error(Code::kInvalidArgument, "A copy cannot change the size.");
  const std::byte *from = source.data(), *to = destination.data();
  if (from == to || bytes == 0) return;
  // A loop carry may be a shifted view of itself.
  if (bytes <= tuning::kCopyGrainBytes || (from < to + bytes && to < from + bytes)) {
    std::memmove(destination.data(), from, bytes);
  } else {
    copy_bytes(destination.data(), from, bytes);
  }
}

KEEL_HANDLER("keel_launch", launch);
KEEL_HANDLER("keel_copy", copy);

}  // namespace
}  // namespace keel
