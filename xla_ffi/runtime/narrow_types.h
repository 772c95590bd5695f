// Keel gives each element of a type narrower than a byte a byte of its own, where XLA packs them, the first lowest.
#pragma once

#include <vector>

#include "xla_ffi/runtime/allocator.h"
#include "xla_ffi/runtime/handler.h"

namespace keel {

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
