#include "xla_ffi/runtime/swap_file.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <vector>

#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

size_t cached_pages(const SwapFile& file, size_t bytes) {
  void* mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file.descriptor(), 0);
  std::vector<unsigned char> pages(bytes / getpagesize() + 1);
  CHECK(mapped != MAP_FAILED && mincore(mapped, bytes, pages.data()) == 0);
  munmap(mapped, bytes);
  return std::ranges::count_if(pages, [](unsigned char page) { return page & 1; });
}

void bytes_come_back_and_do_not_stay_in_the_page_cache() {
  constexpr size_t kOffset = 1 << 16, kBytes = (9 << 20) + 123;
  std::vector<std::byte> written(kBytes), read(kBytes);
  for (size_t i = 0; i < kBytes; i += 61) written[i] = std::byte(i % 251);
  // The kernel may keep pages that it is busy with at that moment.
  const size_t few = kBytes / getpagesize() / 8;
  const SwapFile file;
  file.write(kOffset, written);
  CHECK(cached_pages(file, kOffset + kBytes) < few);
  file.read(kOffset, read);
  CHECK(cached_pages(file, kOffset + kBytes) < few);
  CHECK(read == written);
  CHECK(says(error_of([&] { file.read(2 * kOffset, read); }), "Could not read"));
}

void the_file_has_no_name_and_is_never_in_memory() {
  setenv("TMPDIR", "/dev/shm", 1);
  const SwapFile file;
  struct stat status;
  struct statfs system;
  CHECK(fstat(file.descriptor(), &status) == 0 && status.st_nlink == 0);
  CHECK(fstatfs(file.descriptor(), &system) == 0 && system.f_type != TMPFS_MAGIC);
}

}  // namespace
}  // namespace keel

int main() {
  keel::bytes_come_back_and_do_not_stay_in_the_page_cache();
  keel::the_file_has_no_name_and_is_never_in_memory();
}
