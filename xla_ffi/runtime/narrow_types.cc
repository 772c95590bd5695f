#include "xla_ffi/runtime/narrow_types.h"

#include <algorithm>

#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

// Compilers vectorise a loop of a fixed length without being asked to.
constexpr size_t kVectorBytes = 32;

// Calls `visit(byte, elements in it)` for each byte of a packed run.
template <size_t each, typename Visit>
[[gnu::always_inline]] inline void for_each_byte(size_t count, const Visit& visit) {
  size_t byte = 0;
  for (; byte + kVectorBytes <= count / each; byte += kVectorBytes) {
    for (size_t lane = 0; lane < kVectorBytes; ++lane) visit(byte + lane, each);
  }
  for (; byte * each < count; ++byte) visit(byte, std::min(each, count - byte * each));
}

template <int bits>
void pack_run(uint8_t* __restrict packed, const uint8_t* __restrict elements, size_t count) {
  for_each_byte<8 / bits>(count, [=](size_t byte, size_t present) {
    uint8_t joined = 0;
#pragma GCC unroll 8
    for (size_t k = 0; k < present; ++k) joined |= (elements[byte * (8 / bits) + k] & ((1 << bits) - 1)) << k * bits;
    packed[byte] = joined;
  });
}

template <int bits>
void unpack_run(uint8_t* __restrict elements, const uint8_t* __restrict packed, size_t count) {
  for_each_byte<8 / bits>(count, [=](size_t byte, size_t present) {
    const uint8_t joined = packed[byte];
#pragma GCC unroll 8
    for (size_t k = 0; k < present; ++k) elements[byte * (8 / bits) + k] = joined >> k * bits & ((1 << bits) - 1);
  });
}

// Shares out `visit(first, length)` over runs of elements that start at a whole byte.
template <typename Visit>
void for_each_run(size_t count, const Visit& visit) {
  constexpr size_t length = tuning::kCopyGrainBytes;
  parallel_for((count + length - 1) / length, 1, [&](int64_t begin, int64_t end) {
    visit(begin * length, std::min(end * length, count) - begin * length);
  });
}

}  // namespace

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

void pack_elements(void* packed, const void* elements, size_t count, int bits) {
  const auto run = bits == 4 ? pack_run<4> : bits == 2 ? pack_run<2> : pack_run<1>;
  for_each_run(count, [&](size_t first, size_t length) {
    run(static_cast<uint8_t*>(packed) + first * bits / 8, static_cast<const uint8_t*>(elements) + first, length);
  });
}

void unpack_elements(void* elements, const void* packed, size_t count, int bits) {
  const auto run = bits == 4 ? unpack_run<4> : bits == 2 ? unpack_run<2> : unpack_run<1>;
  for_each_run(count, [&](size_t first, size_t length) {
    run(static_cast<uint8_t*>(elements) + first, static_cast<const uint8_t*>(packed) + first * bits / 8, length);
  });
}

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
    entry.packed = Allocator::shared().allocate(packed_bytes(size, bits));
    buffer->data = entry.packed.data();
    if (is_result) {
      std::fill_n(entry.packed.data(), entry.packed.bytes(), std::byte());
    } else {
      pack_elements(buffer->data, entry.unpacked, size, bits);
    }
  }
  entries_.push_back(std::move(entry));
}

void PackedArrays::unpack_results() {
  for (const Entry& entry : entries_) {
    if (entry.is_result) {
      unpack_elements(entry.unpacked, entry.buffer->data, Array(entry.buffer).size(), packed_bits(entry.buffer->dtype));
    }
    entry.buffer->data = entry.unpacked;
  }
  entries_.clear();
}

}  // namespace keel
