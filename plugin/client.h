// The client, its devices and their memories. None is ever destroyed, so buffers may outlive jaxlib's client.
#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plugin/pjrt_types.h"
#include "xla_ffi/runtime/allocator.h"

namespace keel::pjrt {

// All three are the same memory. They exist so that code that offloads to the host runs unchanged.
inline constexpr std::array<std::string_view, 3> kMemoryKinds = {"device", "pinned_host", "unpinned_host"};

struct Memory {
  // jaxlib looks here for a table of functions, and does without.
  const void* vtable = nullptr;
  Device* device;
  int id, kind;
  std::string text;
};

struct Device {
  int id, process;
  // Its position among this process's devices. For a device of another, -1 and null.
  int ordinal;
  Allocator* allocator;
  std::string_view kind;
  std::string short_text, text;
  std::array<Memory*, kMemoryKinds.size()> memories;
};

struct Client {
  // The devices of all processes, and which of those this one is.
  Client(std::span<const int64_t> ids, std::span<const int64_t> processes, int process, bool as_cpu);
  Device* device(int id) const;

  std::string_view platform;
  int process;
  std::vector<Device*> devices, own_devices;
  std::map<int, Device*> by_id;
  // Of its own devices.
  std::vector<Memory*> memories;
};

}  // namespace keel::pjrt
