#include "xla_ffi/runtime/allocator.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <thread>

#include "xla_ffi/runtime/system.h"
#include "xla_ffi/runtime/tuning.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

void blocks_are_aligned_and_apart() {
  std::vector<Block> blocks;
  for (size_t bytes = 0; bytes < 5 << 20; bytes += bytes / 5 + 1) {
    const Block& block = blocks.emplace_back(Allocator::of_device(0).allocate(bytes));
    CHECK(block.data() && reinterpret_cast<uintptr_t>(block.data()) % kAlignment == 0);
    std::memset(block.data(), blocks.size(), bytes);
  }
  for (int fill = 1; const Block& block : blocks) {
    CHECK(std::count(block.data(), block.data() + block.bytes(), std::byte(fill++)) == std::ptrdiff_t(block.bytes()));
  }
}

void a_freed_block_is_used_again_and_later_given_back() {
  Allocator& allocator = Allocator::of_device(1);
  const std::byte* first = allocator.allocate(8 << 20).data();
  CHECK(allocator.allocate((8 << 20) - 1000).data() == first);
  const Allocator::Statistics statistics = allocator.statistics();
  CHECK(statistics.bytes_in_use == 0 && statistics.peak_bytes_in_use == 8 << 20 && statistics.allocations == 2);
  while (allocator.statistics().pool_bytes) std::this_thread::sleep_for(tuning::kCachePeriod / 20);
}

void ever_new_sizes_do_not_pile_up() {
  Allocator& allocator = Allocator::of_device(2);
  for (size_t megabytes = 1; megabytes <= 256; ++megabytes) allocator.allocate(megabytes << 20);
  CHECK(allocator.statistics().peak_pool_bytes <= (384 << 20) + tuning::kCacheSlackBytes);
}

void too_much_is_refused() {
  for (const size_t bytes : {size_t{1} << 50, SIZE_MAX}) {
    CHECK(error_of([&] { Allocator::shared().allocate(bytes); })->code == Code::kResourceExhausted);
  }
}

void the_tightest_control_group_is_named() {
  std::string folder = std::filesystem::temp_directory_path() / "keel-XXXXXX";
  const std::string folders[] = {std::string(mkdtemp(folder.data())) + "/inner.", folder + "/outer."};
  const auto holds = [&](size_t bytes, std::string_view origin) {
    const MemoryLimit limit = memory_limit(1000, 50, folders);
    return limit.bytes == bytes && limit.origin.ends_with(origin);
  };
  std::ofstream(folders[0] + "memory.max") << "max\n";
  CHECK(holds(1050, "this machine"));
  std::ofstream(folders[1] + "memory.max") << "600\n";
  CHECK(holds(650, "memory.max"));
  std::ofstream(folders[0] + "memory.swap.max") << "0\n";
  CHECK(holds(600, "memory.max"));
  std::ofstream(folders[0] + "memory.memsw.limit_in_bytes") << "500\n";
  CHECK(holds(500, "memory.memsw.limit_in_bytes"));
  std::filesystem::remove_all(folder);
}

void scratch_is_kept_and_nests() {
  const std::byte* first = Scratch(1000).data();
  const Scratch outer(500), inner(500);
  CHECK(outer.data() == first && inner.data() != first);
}

}  // namespace
}  // namespace keel

int main() {
  using namespace keel;
  blocks_are_aligned_and_apart();
  a_freed_block_is_used_again_and_later_given_back();
  ever_new_sizes_do_not_pile_up();
  too_much_is_refused();
  the_tightest_control_group_is_named();
  scratch_is_kept_and_nests();
}
