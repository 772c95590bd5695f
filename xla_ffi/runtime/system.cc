#include "xla_ffi/runtime/system.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cmath>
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

}  // namespace

int usable_cores() {
  cpu_set_t mask;
  double cores = sched_getaffinity(0, sizeof mask, &mask) == 0 ? CPU_COUNT(&mask) : std::thread::hardware_concurrency();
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

std::mutex& free_list_mutex() {
  static std::mutex mutex;
  [[maybe_unused]] static const int guards =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

}  // namespace keel
