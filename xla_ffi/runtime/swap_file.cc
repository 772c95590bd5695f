#include "xla_ffi/runtime/swap_file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <system_error>

#include "xla_ffi/runtime/error.h"

namespace keel {
namespace {

// The most that is in the page cache at once. Smaller pieces would wait for the disk too often.
constexpr size_t kPieceBytes = 8 << 20;

bool is_on_disk(const char* folder) {
  struct statfs status;
  if (statfs(folder, &status) != 0) return false;
  const auto type = static_cast<uint32_t>(status.f_type);
  return type != TMPFS_MAGIC && type != RAMFS_MAGIC;
}

int open_unnamed(const std::string& folder) {
  if (const int opened = open(folder.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600); opened >= 0) {
    return opened;
  }
  // Some file systems cannot make a file without a name.
  std::string path = folder + "/keel-swap-XXXXXX";
  const int opened = mkostemp(path.data(), O_CLOEXEC);
  if (opened >= 0) unlink(path.c_str());
  return opened;
}

}  // namespace

SwapFile::SwapFile() {
  const char* const folders[] = {std::getenv("TMPDIR"), "/var/tmp", "/tmp", std::getenv("HOME")};
  for (const char* folder : folders) {
    if (!folder || !is_on_disk(folder) || (descriptor_ = open_unnamed(folder)) < 0) continue;
    folder_ = folder;
    return;
  }
  throw Error(Code::kFailedPrecondition,
              "memory_budget needs a swap file, but none of $TMPDIR, /var/tmp, /tmp and $HOME is a writable folder on "
              "a disk. Point TMPDIR at one, or raise the budget.");
}

SwapFile::~SwapFile() { close(descriptor_); }

void SwapFile::write(int64_t offset, std::span<const std::byte> data) const {
  for (size_t done = 0; done < data.size();) {
    const ssize_t count = pwrite(descriptor_, &data[done], std::min(kPieceBytes, data.size() - done), offset + done);
    if (count < 0 && errno == EINTR) continue;
    // Only clean pages can be dropped.
    if (count < 0 || fdatasync(descriptor_) != 0) fail("write", data.size(), errno);
    posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    done += count;
  }
}

void SwapFile::read(int64_t offset, std::span<std::byte> data) const {
  for (size_t done = 0; done < data.size();) {
    const ssize_t count = pread(descriptor_, &data[done], std::min(kPieceBytes, data.size() - done), offset + done);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail("read", data.size(), count < 0 ? errno : EIO);
    done += count;
    // What the system has read ahead is of use only while the value goes on.
    done < data.size() ? posix_fadvise(descriptor_, offset, done, POSIX_FADV_DONTNEED)
                       : posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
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
