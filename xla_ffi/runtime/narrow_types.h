// Types narrower than a byte. XLA and Keel's devices pack their elements, the first lowest. NumPy and a program's own
// values give each a byte.
#pragma once

#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"

namespace keel {

// Zero for a type that XLA does not pack.
int packed_bits(XLA_FFI_DataType dtype);
inline size_t packed_bytes(size_t count, int bits) { return (count * bits + 7) / 8; }
// From a byte for each of `count` elements, and back. Spare bits become zero.
void pack_elements(void* packed, const void* elements, size_t count, int bits);
void unpack_elements(void* elements, const void* packed, size_t count, int bits);

// Points a call's narrow arrays at packed copies. A result that is an operand stays so.
class PackedArrays {
 public:
  explicit PackedArrays(const Call& call);
  // Writes the results out, and points the call at its own arrays again.
  void unpack_results();

 private:
  struct Entry {
    XLA_FFI_Buffer* buffer;
    uint8_t* unpacked;
    bool is_result;
    Block packed;
  };

  void add(void* buffer, bool is_result);

  std::vector<Entry> entries_;
};

}  // namespace keel
