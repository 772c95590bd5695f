#include "xla_ffi/runtime/interpreter/function.h"

#include <sys/mman.h>

#include <cstring>

#include "xla_ffi/runtime/allocator.h"

namespace keel::interpreter {

Function::~Function() {
  if (code_) munmap(code_, code_bytes_);
}

bool Function::place(std::span<const uint8_t> code) {
  void* pages = mmap(nullptr, code.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  if (pages == MAP_FAILED) return false;
  std::memcpy(code_ = pages, code.data(), code_bytes_ = code.size());
  return mprotect(code_, code_bytes_, PROT_READ | PROT_EXEC) == 0;
}

void Function::link(size_t import, uintptr_t address) {
  std::memcpy(&constants_[constants_.size() + import_slots_.at(import)], &address, sizeof(address));
}

void Function::call(const std::byte* base, const int32_t* arguments, std::byte* result) const {
  auto* start = static_cast<std::byte*>(__builtin_alloca_with_align(constants_.size() + value_bytes_, 8 * kAlignment));
  if (!constants_.empty()) std::memcpy(start, constants_.data(), constants_.size());
  std::byte* frame = start + constants_.size();
  for (const Slot& parameter : parameters_) std::memcpy(frame + parameter.at, base + *arguments++, parameter.bytes);
  reinterpret_cast<void (*)(std::byte*)>(code_)(frame);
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
