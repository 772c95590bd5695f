#include "xla_ffi/runtime/system.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sched.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

#include "xla_ffi/runtime/error.h"

namespace keel {
namespace {

// The folders of the control groups that limit `controller` for this process, in either version of the hierarchy.
std::vector<std::string> group_folders(const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (!controllers.empty() && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string root = "/sys/fs/cgroup/" + (controllers.empty() ? "" : controller);
    for (std::string path = line.substr(second + 1);; path.resize(path.rfind('/'))) {
      folders.push_back(root + path + "/");
      if (path.find('/') == std::string::npos) break;
    }
  }
  return folders;
}

// Zero for a missing file and for "max".
double number_in(const std::string& path, int position = 0) {
  std::ifstream file(path);
  double number = 0;
  for (int i = 0; i <= position; ++i) {
    if (!(file >> number)) return 0;
  }
  return number;
}

const MemoryLimit& own_memory_limit() {
  static const MemoryLimit& limit = *[] {
    struct sysinfo machine = {};
    sysinfo(&machine);
    const size_t memory = machine.totalram ? machine.totalram * machine.mem_unit : SIZE_MAX;
    return std::make_unique<MemoryLimit>(
               memory_limit(memory, machine.totalswap * machine.mem_unit, group_folders("memory")))
        .release();
  }();
  return limit;
}

size_t round_up(size_t value, size_t multiple) { return (value + multiple - 1) / multiple * multiple; }

timer_t interrupt_timer;

}  // namespace

int allowed_cores() {
  cpu_set_t mask;
  return sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask)
                                                       : std::max(1u, std::thread::hardware_concurrency());
}

int usable_cores() {
  double cores = allowed_cores();
  auto limit = [&](double quota, double period) {
    if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
  };
  for (const std::string& folder : group_folders("cpu")) {
    limit(number_in(folder + "cpu.max"), number_in(folder + "cpu.max", 1));
    limit(number_in(folder + "cpu.cfs_quota_us"), number_in(folder + "cpu.cfs_period_us"));
  }
  return std::max(1, static_cast<int>(cores));
}

MemoryLimit memory_limit(size_t memory, size_t swap, std::span<const std::string> group_folders) {
  MemoryLimit resident{memory, "on this machine"}, total{SIZE_MAX};
  const auto tighten = [](MemoryLimit& limit, const std::string& folder, const std::string& file) {
    size_t bytes;
    if (std::ifstream(folder + file) >> bytes && bytes < limit.bytes) {
      limit = {bytes, "under the control group's (cgroup's) " + file};
    }
  };
  MemoryLimit swapped{swap};
  for (const std::string& folder : group_folders) {
    tighten(resident, folder, "memory.max");
    tighten(resident, folder, "memory.limit_in_bytes");
    tighten(swapped, folder, "memory.swap.max");
    tighten(total, folder, "memory.memsw.limit_in_bytes");
  }
  resident.bytes += swapped.bytes;
  return total.bytes < resident.bytes ? total : resident;
}

size_t usable_memory() { return own_memory_limit().bytes; }

std::string describe_memory_limit() {
  MemoryLimit tightest = own_memory_limit();
  for (const auto& [resource, name] :
       {std::pair(RLIMIT_AS, "ulimit -v (RLIMIT_AS)"), std::pair(RLIMIT_DATA, "ulimit -d (RLIMIT_DATA)")}) {
    // These count the whole process's addresses, used or not, so one may be reached first though it is the larger.
    if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
      const std::string origin = std::string("under ") + name + " for the whole process";
      tightest =
          limit.rlim_cur < tightest.bytes
              ? MemoryLimit{limit.rlim_cur, origin}
              : MemoryLimit{tightest.bytes, tightest.origin + " and " + format_bytes(limit.rlim_cur) + " " + origin};
    }
  }
  return format_bytes(tightest.bytes) + " " + tightest.origin;
}

Clock::duration time_without_core() {
  return std::chrono::nanoseconds(static_cast<int64_t>(number_in("/proc/thread-self/schedstat", 1)));
}

bool start_thread(const char* name, void (*function)(void*), void* data) {
  try {
    std::thread([=] {
      pthread_setname_np(pthread_self(), name);
      function(data);
    }).detach();
    return true;
  } catch (const std::system_error&) {
    return false;
  }
}

bool is_first_thread() { return current_thread() == getpid(); }

int current_thread() { return syscall(SYS_gettid); }

int current_core() { return sched_getcpu(); }

KeptAway::KeptAway(int thread) {
  cpu_set_t cores;
  const int own = current_core();
  if (own < 0 || sched_getaffinity(thread, sizeof cores, &cores) || CPU_COUNT(&cores) < 2) return;
  allowed_ = std::bit_cast<decltype(allowed_)>(cores);
  CPU_CLR(own, &cores);
  if (sched_setaffinity(thread, sizeof cores, &cores) == 0) thread_ = thread;
}

KeptAway::~KeptAway() {
  if (!thread_) return;
  const auto cores = std::bit_cast<cpu_set_t>(allowed_);
  sched_setaffinity(thread_, sizeof cores, &cores);
}

size_t page_bytes() { return getpagesize(); }

std::byte* map_pages(size_t bytes, size_t alignment, size_t huge_bytes) {
  const size_t length = round_up(bytes, getpagesize());
  alignment = round_up(alignment, getpagesize());
  void* mapping = mmap(nullptr, length + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const size_t address = reinterpret_cast<uintptr_t>(mapping), lead = round_up(address, alignment) - address;
  std::byte* start = static_cast<std::byte*>(mapping) + lead;
  if (lead) munmap(mapping, lead);
  munmap(start + length, alignment - lead);
  if (huge_bytes) madvise(start, huge_bytes / alignment * alignment, MADV_HUGEPAGE);
  return start;
}

void unmap_pages(std::byte* start, size_t bytes) { munmap(start, bytes); }

struct Doorbell {
  sem_t semaphore;
};

Doorbell* new_doorbell() {
  auto doorbell = std::make_unique<Doorbell>();
  sem_init(&doorbell->semaphore, 0, 0);
  return doorbell.release();
}

void ring(Doorbell& doorbell) {
  const int saved = errno;
  sem_post(&doorbell.semaphore);
  errno = saved;
}

void await(Doorbell& doorbell) { sem_wait(&doorbell.semaphore); }

bool make_interrupt_timer() {
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGINT;
  return timer_create(CLOCK_MONOTONIC, &event, &interrupt_timer) == 0;
}

std::optional<std::chrono::nanoseconds> set_interrupt_timer(std::chrono::nanoseconds delay) {
  const itimerspec once = {{}, {delay / std::chrono::seconds(1), delay.count() % std::nano::den}};
  itimerspec before;
  if (timer_settime(interrupt_timer, 0, &once, &before) != 0) return std::nullopt;
  return std::chrono::seconds(before.it_value.tv_sec) + std::chrono::nanoseconds(before.it_value.tv_nsec);
}

int open_unnamed_on_disk(const std::string& folder) {
  struct statfs status;
  if (statfs(folder.c_str(), &status) != 0) return -1;
  if (const auto type = static_cast<uint32_t>(status.f_type); type == TMPFS_MAGIC || type == RAMFS_MAGIC) return -1;
  if (const int opened = open(folder.c_str(), O_TMPFILE | O_RDWR | O_EXCL | O_CLOEXEC, 0600); opened >= 0) {
    return opened;
  }
  // Some file systems cannot make a file without a name.
  std::string path = folder + "/keel-swap-XXXXXX";
  const int opened = mkostemp(path.data(), O_CLOEXEC);
  if (opened >= 0) unlink(path.c_str());
  return opened;
}

void close_file(int file) { close(file); }

int64_t write_uncached(int file, int64_t offset, std::span<const std::byte> data) {
  const ssize_t count = pwrite(file, data.data(), data.size(), offset);
  // Only clean pages can be dropped.
  if (count < 0 || fdatasync(file) != 0) return -1;
  forget_cached(file);
  return count;
}

int64_t read_at(int file, int64_t offset, std::span<std::byte> data) {
  return pread(file, data.data(), data.size(), offset);
}

void forget_cached(int file, int64_t offset, int64_t bytes) { posix_fadvise(file, offset, bytes, POSIX_FADV_DONTNEED); }

std::mutex& free_list_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int guards =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace keel
