#include "xla_ffi/runtime/narrow_types.h"

#include <algorithm>

namespace keel {
namespace {

// Zero for a type that XLA does not pack.
int packed_bits(XLA_FFI_DataType dtype) {
  switch (dtype) {
    case XLA_FFI_DataType_S1:
    case XLA_FFI_DataType_U1:
      return 1;
    case XLA_FFI_DataType_S2:
    case XLA_FFI_DataType_U2:
      return 2;
    case XLA_FFI_DataType_S4:
    case XLA_FFI_DataType_U4:
    case XLA_FFI_DataType_F4E2M1FN:
      return 4;
    default:
      return 0;
  }
}

}  // namespace

PackedArrays::PackedArrays(const Call& call) {
  for (size_t index = 0; index < call.inputs(); ++index) add(call.frame()->args.args[index], false);
  for (size_t index = 0; index < call.outputs(); ++index) add(call.frame()->rets.rets[index], true);
}

void PackedArrays::add(void* pointer, bool is_result) {
  auto* buffer = static_cast<XLA_FFI_Buffer*>(pointer);
  const int bits = packed_bits(buffer->dtype);
  const int64_t size = bits ? Array(buffer).size() : 0;
  if (size == 0) return;
  Entry entry{buffer, static_cast<uint8_t*>(buffer->data), is_result};
  const auto updated = is_result ? std::ranges::find(entries_, entry.unpacked, &Entry::unpacked) : entries_.end();
  if (updated != entries_.end()) {
    buffer->data = updated->buffer->data;
  } else {
    entry.packed = Allocator::shared().allocate((size * bits + 7) / 8);
    auto* packed = static_cast<uint8_t*>(buffer->data = entry.packed.data());
    std::fill_n(packed, entry.packed.bytes(), 0);
    for (int64_t i = 0; i < size && !is_result; ++i) {
      packed[i * bits >> 3] |= (entry.unpacked[i] & ((1 << bits) - 1)) << (i * bits & 7);
    }
  }
  entries_.push_back(std::move(entry));
}

void PackedArrays::unpack_results() {
  for (const Entry& entry : entries_) {
    const auto* packed = static_cast<const uint8_t*>(entry.buffer->data);
    const int bits = packed_bits(entry.buffer->dtype);
    const int64_t size = entry.is_result ? Array(entry.buffer).size() : 0;
    for (int64_t i = 0; i < size; ++i) entry.unpacked[i] = packed[i * bits >> 3] >> (i * bits & 7) & ((1 << bits) - 1);
    entry.buffer->data = entry.unpacked;
  }
  entries_.clear();
}

}  // namespace keel
