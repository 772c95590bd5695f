#include "xla_ffi/handlers/linalg/lapack_batches.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "xla_ffi/handlers/linalg/matrices.h"
#include "xla_ffi/runtime/ffi_api.h"

namespace keel::linalg {
namespace {

// Beyond this, routines divide and conquer on OpenBLAS's own threads, and two callers at once take many times as long.
constexpr int64_t kMostElements = 25 * 25;
// OpenBLAS takes one lock for each of its buffers, so more callers would mostly wait.
constexpr int64_t kMostParts = 8;
// A routine takes at least about this long for each matrix, and for each of its elements.
constexpr int64_t kMatrixCycles = 500, kElementCycles = 20;
// Each call asks LAPACK how much workspace it wants, and allocates that.
constexpr int64_t kCallCycles = 50'000;

// Calls the handler on the matrices from `begin` to `end` of a batch that has so many axes.
void call_on_part(XLA_FFI_Handler* lapack, const XLA_FFI_CallFrame& whole, int64_t axes, int64_t begin, int64_t end) {
  const int64_t inputs = whole.args.size, count = inputs + whole.rets.size;
  std::vector<XLA_FFI_Buffer> buffers(count);
  std::vector<std::vector<int64_t>> shapes(count);
  std::vector<void*> pointers(count);
  for (int64_t i = 0; i < count; ++i) {
    XLA_FFI_Buffer& buffer = buffers[i];
    buffer = *static_cast<XLA_FFI_Buffer*>(i < inputs ? whole.args.args[i] : whole.rets.rets[i - inputs]);
    shapes[i].assign(buffer.dims + axes - 1, buffer.dims + buffer.rank);
    shapes[i][0] = 1;
    buffer.dims = shapes[i].data();
    buffer.rank = shapes[i].size();
    buffer.data = Array(&buffer).data() + begin * Array(&buffer).bytes();
    shapes[i][0] = end - begin;
    pointers[i] = &buffer;
  }
  XLA_FFI_CallFrame part = whole;
  part.args.args = pointers.data();
  part.rets.rets = pointers.data() + inputs;
  if (const std::unique_ptr<XLA_FFI_Error> failure{lapack(&part)}) throw failure->error;
}

XLA_FFI_Error* split(XLA_FFI_Handler* lapack, const Call& call) {
  std::span<const int64_t> longest;
  for (size_t i = 0; i < call.inputs(); ++i) {
    if (call.input(i).shape().size() > longest.size()) longest = call.input(i).shape();
  }
  if (longest.size() < 3) return lapack(call.frame());
  const std::span<const int64_t> batch = longest.first(longest.size() - 2);
  const int64_t elements = longest.back() * longest[batch.size()];
  bool splits = elements <= kMostElements;
  for (size_t i = 0; i < call.inputs() + call.outputs(); ++i) {
    const auto shape = (i < call.inputs() ? call.input(i) : call.output(i - call.inputs())).shape();
    splits = splits && shape.size() >= batch.size() && std::ranges::equal(shape.first(batch.size()), batch);
  }
  if (!splits) return lapack(call.frame());
  int64_t matrices = 1;
  for (const int64_t extent : batch) matrices *= extent;
  const int64_t cycles = kMatrixCycles + elements * kElementCycles;
  const int64_t part = std::max(grain(matrices, cycles, kCallCycles), matrices / kMostParts);
  parallel_for(matrices, part, [&](int64_t begin, int64_t end) {
    if (!call.cancelled()) call_on_part(lapack, *call.frame(), batch.size(), begin, end);
  });
  return nullptr;
}

// A handler is a bare function, so each of jaxlib's gets one of these, which finds it in a slot of its own.
std::array<std::atomic<XLA_FFI_Handler*>, 96> slots;

[[gnu::noinline]] XLA_FFI_Error* call_slot(size_t slot, XLA_FFI_CallFrame* frame) {
  if (frame->extension_start || frame->api != ffi_api()) return slots[slot].load()(frame);
  try {
    return split(slots[slot], Call(frame));
  } catch (const std::exception&) {
    return report_current_error(frame);
  }
}

template <size_t... slot>
constexpr std::array<XLA_FFI_Handler*, sizeof...(slot)> handlers(std::index_sequence<slot...>) {
  return {[](XLA_FFI_CallFrame* frame) { return call_slot(slot, frame); }...};
}

}  // namespace

XLA_FFI_Handler* split_over_batch(XLA_FFI_Handler* lapack) {
  static constexpr auto kHandlers = handlers(std::make_index_sequence<slots.size()>{});
  for (size_t slot = 0; slot < slots.size(); ++slot) {
    XLA_FFI_Handler* held = nullptr;
    if (slots[slot].compare_exchange_strong(held, lapack) || held == lapack) return kHandlers[slot];
  }
  return lapack;
}

}  // namespace keel::linalg
