#include "xla_ffi/runtime/swap_file.h"

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "xla_ffi/runtime/error.h"
#include "xla_ffi/runtime/system.h"

namespace keel {
namespace {

// The most that is in the page cache at once. Smaller pieces would wait for the disk too often.
constexpr size_t kPieceBytes = 8 << 20;

}  // namespace

SwapFile::SwapFile() {
  const char* const folders[] = {std::getenv("TMPDIR"), "/var/tmp", "/tmp", std::getenv("HOME")};
  for (const char* folder : folders) {
    if (!folder || (descriptor_ = open_unnamed_on_disk(folder)) < 0) continue;
    folder_ = folder;
    return;
  }
  throw Error(Code::kFailedPrecondition,
              "memory_budget needs a swap file, but none of $TMPDIR, /var/tmp, /tmp and $HOME is a writable folder on "
              "a disk. Point TMPDIR at one, or raise the budget.");
}

SwapFile::~SwapFile() { close_file(descriptor_); }

void SwapFile::write(int64_t offset, std::span<const std::byte> data) const {
  for (size_t done = 0; done < data.size();) {
    const int64_t count =
        write_uncached(descriptor_, offset + done, data.subspan(done, std::min(kPieceBytes, data.size() - done)));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail("write", data.size(), errno);
    done += count;
  }
}

void SwapFile::read(int64_t offset, std::span<std::byte> data) const {
  for (size_t done = 0; done < data.size();) {
    const int64_t count =
        read_at(descriptor_, offset + done, data.subspan(done, std::min(kPieceBytes, data.size() - done)));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail("read", data.size(), count < 0 ? errno : EIO);
    done += count;
    // What the system has read ahead is of use only while the value goes on.
    done < data.size() ? forget_cached(descriptor_, offset, done) : forget_cached(descriptor_);
  }
}

void SwapFile::fail(const char* action, size_t bytes, int error) const {
  const bool is_full = error == ENOSPC || error == EDQUOT || error == EFBIG;
  throw Error(is_full ? Code::kResourceExhausted : Code::kInternal,
              std::string("Could not ") + action + " " + format_bytes(bytes) + " of the swap file in " + folder_ +
                  ": " + std::generic_category().message(error) +
                  ". Free some disk space, point TMPDIR at another disk, or raise memory_budget.");
}

}  // namespace keel
