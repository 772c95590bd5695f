#include "xla_ffi/runtime/system.h"

#include <sched.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <string>
#include <system_error>
#include <thread>
#include <vector>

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

size_t usable_memory() {
  static const size_t bytes = [] {
    struct sysinfo machine = {};
    if (sysinfo(&machine) != 0) return SIZE_MAX;
    double memory = static_cast<double>(machine.totalram) * machine.mem_unit;
    for (const std::string& folder : group_folders("memory")) {
      for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
        if (const double limit = number_in(folder + file); limit > 0) memory = std::min(memory, limit);
      }
    }
    return static_cast<size_t>(memory) + machine.totalswap * machine.mem_unit;
  }();
  return bytes;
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
