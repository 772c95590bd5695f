#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace keel {

// Copies an array with any byte strides, negative and zero ones too, into row-major order.
void copy_strided(std::byte* destination, const std::byte* source, std::span<const int64_t> shape,
                  std::span<const int64_t> strides, size_t element_bytes);

// Whether those strides are row-major already. An empty list says so too.
bool is_row_major(std::span<const int64_t> shape, std::span<const int64_t> strides, size_t element_bytes);

}  // namespace keel
