// A sunk loop's calls to its data queue. The first operand of each is the queue's key.
#include "xla_ffi/runtime/data_queue.h"

#include <algorithm>

#include "xla_ffi/runtime/handler.h"

namespace keel {
namespace {

uint32_t word(const Array& array) {
  if (array.bytes() != sizeof(uint32_t)) throw Error(Code::kInvalidArgument, "A data queue takes 32-bit scalars.");
  return *array.as<uint32_t>();
}

// (key, steps finished in this launch) -> whether there is another batch
void await_batch(const Call& call) {
  const bool arrived = DataQueue::find(word(call.input(0))).await_batch(word(call.input(1)), call.has("commits"));
  std::fill_n(call.output(0).data(), call.output(0).bytes(), std::byte{arrived});
}

// (key, what must be computed first) -> nothing
void commit(const Call& call) { DataQueue::find(word(call.input(0))).commit(); }

// (key) -> the batch's arrays
void dequeue(const Call& call) {
  std::span<const std::byte> rest = DataQueue::find(word(call.input(0))).front();
  for (size_t index = 0; index < call.outputs(); ++index) {
    const Array array = call.output(index);
    if (array.bytes() > rest.size()) throw Error(Code::kInvalidArgument, "A batch is larger than its queue's slots.");
    std::ranges::copy(rest.first(array.bytes()), array.data());
    rest = rest.subspan(array.bytes());
  }
}

// (key, the step's output arrays) -> 1
void emit(const Call& call) {
  DataQueue& queue = DataQueue::find(word(call.input(0)));
  size_t offset = 0;
  for (size_t index = 1; index < call.inputs(); ++index) {
    const Array array = call.input(index);
    queue.write_output(offset, {array.data(), array.bytes()});
    offset += array.bytes();
  }
  if (call.output(0).bytes() == sizeof(int32_t)) *call.output(0).as<int32_t>() = 1;
}

KEEL_HANDLER("keel_await_batch", await_batch);
KEEL_HANDLER("keel_commit", commit);
KEEL_HANDLER("keel_dequeue", dequeue);
KEEL_HANDLER("keel_emit", emit);

}  // namespace
}  // namespace keel
