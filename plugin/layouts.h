// The order in which an array's axes lie in memory. There are no tiles and no padding.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plugin/pjrt_types.h"
#include "xla/ffi/api/c_api.h"

namespace keel {

// Equal layouts are one object, which is never freed.
struct pjrt::Layout {
  std::vector<int64_t> minor_to_major;
  // Only of one that is spelled out: `device_bits`.
  int element_bits = 0;
};

// The bits of an element on a device, if several share a byte. Otherwise zero.
int device_bits(XLA_FFI_DataType dtype);

// Null stands for row-major, here and below. Throws unless the axes are a permutation.
pjrt::Layout* layout_of(std::span<const int64_t> minor_to_major);
// The same for one that a caller has described, or left out.
pjrt::Layout* layout_of(const pjrt::Buffer_MemoryLayout* described, size_t rank);
// For jaxlib, which takes no null.
pjrt::Layout* spelled_out(pjrt::Layout* layout, size_t rank, XLA_FFI_DataType dtype);

std::vector<int64_t> byte_strides(const pjrt::Layout* layout, std::span<const int64_t> shape, size_t element_bytes);
// Puts what belongs to each axis, such as its extent, in the order in which the layout stores the axes.
std::vector<int64_t> in_stored_order(const pjrt::Layout* layout, std::span<const int64_t> values);

}  // namespace keel
