#include "xla_ffi/runtime/interpreter/function.h"

#include <algorithm>
#include <cstring>

#include "xla_ffi/runtime/allocator.h"

namespace keel::interpreter {

void Function::link(size_t import, uintptr_t address) {
  std::memcpy(&constants_[constants_.size() + import_slots_.at(import)], &address, sizeof(address));
}

void Function::call(const std::byte* base, const int32_t* arguments, std::byte* result) const {
  auto* start = static_cast<std::byte*>(__builtin_alloca_with_align(constants_.size() + value_bytes_, 8 * kAlignment));
  std::byte* frame = std::ranges::copy(constants_, start).out;
  for (const Slot& parameter : parameters_) std::memcpy(frame + parameter.at, base + *arguments++, parameter.bytes);
  for (const Step* step = steps_.data(); step;) step = step->run(step, frame);
  if (result_.bytes) std::memcpy(result, frame + result_.at, result_.bytes);
}

void Function::launch(void* const* buffers, const int64_t* extents, int64_t begin, int64_t end, void* scratch,
                      const void* cancel) const {
  static constexpr int32_t kPlaces[] = {0, 8, 16, 24, 32, 40};
  const auto word = [](const void* pointer) { return reinterpret_cast<int64_t>(pointer); };
  const int64_t words[] = {word(buffers), word(extents), begin, end, word(scratch), word(cancel)};
  call(reinterpret_cast<const std::byte*>(words), kPlaces, nullptr);
}

}  // namespace keel::interpreter
