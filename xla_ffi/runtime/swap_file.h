// Where a launch under a memory budget keeps the values that it has swapped out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

namespace keel {

// The file is on a real disk and has no name, so it goes with its descriptor however the process ends. Its pages are
// dropped from the page cache as soon as they are written or read, or no memory would have been freed.
class SwapFile {
 public:
  // In the first of $TMPDIR, /var/tmp, /tmp and $HOME that can be written and is not held in memory.
  SwapFile();
  SwapFile(const SwapFile&) = delete;
  ~SwapFile();

  // Offsets are multiples of the page size.
  void write(int64_t offset, std::span<const std::byte> data) const;
  void read(int64_t offset, std::span<std::byte> data) const;

  int descriptor() const { return descriptor_; }

 private:
  [[noreturn]] void fail(const char* action, size_t bytes, int error) const;

  int descriptor_ = -1;
  std::string folder_;
};

}  // namespace keel
