#include "plugin/client.h"

#include <algorithm>
#include <numeric>
#include <optional>

#include "plugin/api.h"
#include "plugin/host.h"
#include "xla_ffi/runtime/system.h"

namespace keel::pjrt {
namespace {

constexpr std::string_view kVersion = "keel 1";
// As for JAX_KEEL_DEVICES.
constexpr int64_t kMostDevices = 4096;

// What every device is. Only this file asks for its attributes.
struct DescribedDevice : Device {
  std::vector<NamedValue> attributes;
};

std::vector<NamedValue>& attributes_of(Device* device) { return static_cast<DescribedDevice*>(device)->attributes; }

keel::Error too_few_devices(const std::string& missing, size_t count) {
  return keel::Error(Code::kInvalidArgument, "There is no keel device " + missing + ": there are " +
                                                 std::to_string(count) + ". JAX_KEEL_DEVICES sets how many.");
}

void define_devices(Table& table) {
  table.define([](DeviceDescription_Id& args) { args.id = args.device_description->id; });
  table.define([](DeviceDescription_ProcessIndex& args) { args.process_index = args.device_description->process; });
  table.define([](DeviceDescription_Attributes& args) {
    args.num_attributes = attributes_of(args.device_description).size();
    args.attributes = attributes_of(args.device_description).data();
  });
  table.define([](DeviceDescription_Kind& args) { args.device_kind = args.device_description->kind; });
  table.define([](DeviceDescription_DebugString& args) { args.debug_string = args.device_description->short_text; });
  table.define([](DeviceDescription_ToString& args) { args.to_string = args.device_description->text; });
  table.define([](Device_GetDescription& args) { args.device_description = args.device; });
  table.define([](Device_GetAttributes& args) {
    args.attributes = attributes_of(args.device);
    args.device_attributes = nullptr;
    args.attributes_deleter = [](void*) {};
  });
  table.define([](Device_IsAddressable& args) { args.is_addressable = args.device->ordinal >= 0; });
  table.define([](Device_LocalHardwareId& args) { args.local_hardware_id = args.device->ordinal; });
  table.define([](Device_AddressableMemories& args) { args.memories = args.device->memories; });
  table.define([](Device_DefaultMemory& args) { args.memory = args.device->memories[0]; });
  table.define([](Device_MemoryStats& args) {
    const Allocator::Statistics statistics = args.device->allocator->statistics();
    const auto known = [](size_t value) { return Statistic{static_cast<int64_t>(value), true}; };
    args.bytes_in_use = statistics.bytes_in_use;
    args.peak_bytes_in_use = known(statistics.peak_bytes_in_use);
    args.num_allocs = known(statistics.allocations);
    args.largest_alloc_size = known(statistics.largest_allocation);
    args.bytes_limit = known(usable_memory());
    args.bytes_reserved = args.peak_bytes_reserved = args.bytes_reservable_limit = args.largest_free_block_bytes = {};
    args.pool_bytes = known(statistics.pool_bytes);
    args.peak_pool_bytes = known(statistics.peak_pool_bytes);
  });
  table.define([](Device_ClearMemoryStats& args) { args.device->allocator->reset_peaks(); });

  table.define([](Memory_Id& args) { args.id = args.memory->id; });
  table.define([](Memory_Kind& args) { args.kind = kMemoryKinds[args.memory->kind]; });
  table.define([](Memory_Kind_Id& args) { args.kind_id = args.memory->kind; });
  table.define([](Memory_DebugString& args) { args.debug_string = args.memory->text; });
  table.define([](Memory_ToString& args) { args.to_string = args.memory->text; });
  table.define([](Memory_AddressableByDevices& args) { args.devices = std::span(&args.memory->device, 1); });
}

void define_topology(Table& table) {
  table.define([](Client_TopologyDescription& args) { args.topology = args.client; });
  table.define([](TopologyDescription_Destroy&) {});
  table.define([](TopologyDescription_PlatformName& args) { args.platform_name = args.topology->platform; });
  table.define([](TopologyDescription_PlatformVersion& args) { args.platform_version = kVersion; });
  table.define([](TopologyDescription_GetDeviceDescriptions& args) { args.descriptions = args.topology->devices; });
  table.define([](TopologyDescription_Attributes& args) { args.attributes = std::span<const NamedValue>(); });
  table.define([](TopologyDescription_Serialize& args) {
    args.serialized_bytes = give(std::to_string(args.topology->devices.size()));
  });
  table.define([](TopologyDescription_Fingerprint& args) { args.fingerprint = args.topology->devices.size(); });
}

}  // namespace

Client::Client(std::span<const int64_t> ids, std::span<const int64_t> processes, int process, bool as_cpu)
    : platform(as_cpu ? "cpu" : "keel"), process(process) {
  const std::string title = as_cpu ? "Cpu" : "Keel";
  for (size_t index = 0; index < ids.size(); ++index) {
    const int id = ids[index], owner = processes[index], ordinal = owner == process ? std::ssize(own_devices) : -1;
    const std::string number = std::to_string(id);
    Device* device = by_id[id] = devices.emplace_back(create<DescribedDevice>(
        Device{id, owner, ordinal, ordinal < 0 ? nullptr : &Allocator::of_device(ordinal), platform,
               std::string(platform) + ":" + number, title + "Device(id=" + number + ")"}));
    if (ordinal >= 0) own_devices.push_back(device);
    for (int kind = 0; kind < std::ssize(kMemoryKinds); ++kind) {
      const std::string text = title + "Memory(device=" + number + ", kind=" + std::string(kMemoryKinds[kind]) + ")";
      const int memory_id = index * kMemoryKinds.size() + kind;
      device->memories[kind] = create<Memory>(Memory{nullptr, device, memory_id, kind, text});
      if (ordinal >= 0) memories.push_back(device->memories[kind]);
    }
  }
}

Device* Client::device(int id) const {
  if (const auto found = by_id.find(id); found != by_id.end()) return found->second;
  throw too_few_devices(std::to_string(id), devices.size());
}

void define_client(Table& table) {
  table.define([](Client_Create& args) {
    std::optional<int64_t> devices;
    bool as_cpu = false;
    int process = 0;
    // In a job of several processes, these list the devices of all.
    std::vector<int64_t> ids, processes, machines;
    for (const NamedValue& option : args.create_options) {
      if (option.type == kInt64List) {
        const int64_t *first = option.int64_array_value, *last = first + option.value_size;
        if (std::string_view(option.name) == "device_ids") ids.assign(first, last);
        if (std::string_view(option.name) == "device_processes") processes.assign(first, last);
        if (std::string_view(option.name) == "device_slices") machines.assign(first, last);
      }
      if (option.type != kInt64) continue;
      if (std::string_view(option.name) == "process") process = option.int64_value;
      if (std::string_view(option.name) == "devices") devices = option.int64_value;
      if (std::string_view(option.name) == "as_cpu") as_cpu = option.int64_value;
    }
    const int64_t count = devices.value_or(join_session());
    if (count < 1 || count > kMostDevices) {
      throw keel::Error(Code::kInvalidArgument, "The option devices is " + std::to_string(count) +
                                                    ", but must be from 1 to " + std::to_string(kMostDevices) + ".");
    }
    if (ids.empty()) {
      ids.resize(count);
      std::iota(ids.begin(), ids.end(), 0);
    }
    processes.resize(ids.size(), process);
    args.client = create<Client>(ids, processes, process, as_cpu);
    // JAX's mesh_utils and Orbax tell a job's machines apart by these.
    for (size_t index = 0; index < std::min(machines.size(), ids.size()); ++index) {
      for (const std::string_view name : {"slice_index", "partition_index"}) {
        attributes_of(args.client->devices[index]).emplace_back(named(name, kInt64)).int64_value = machines[index];
      }
    }
  });
  table.define([](Client_Destroy&) {});
  // Under jax.distributed, jaxlib aborts if this fails.
  table.define([](Client_UpdateGlobalProcessInfo&) {});
  table.define([](Client_PlatformName& args) { args.platform_name = args.client->platform; });
  table.define([](Client_PlatformVersion& args) { args.platform_version = kVersion; });
  table.define([](Client_ProcessIndex& args) { args.process_index = args.client->process; });
  table.define([](Client_Devices& args) { args.devices = args.client->devices; });
  table.define([](Client_AddressableDevices& args) { args.addressable_devices = args.client->own_devices; });
  table.define([](Client_AddressableMemories& args) { args.addressable_memories = args.client->memories; });
  table.define([](Client_LookupDevice& args) { args.device = args.client->device(args.id); });
  table.define([](Client_LookupAddressableDevice& args) {
    const size_t ordinal = args.local_hardware_id;
    if (ordinal >= args.client->own_devices.size()) {
      throw keel::Error(Code::kInvalidArgument, "This process has no keel device " + std::to_string(ordinal) + ".");
    }
    args.addressable_device = args.client->own_devices[ordinal];
  });
  table.define([](Client_DefaultDeviceAssignment& args) {
    const Client& client = *args.client;
    const size_t count = args.default_assignment_size;
    const std::vector<Device*>& devices = count <= client.own_devices.size() ? client.own_devices : client.devices;
    if (count > devices.size()) throw too_few_devices(std::to_string(count - 1), devices.size());
    for (size_t index = 0; index < count; ++index) args.default_assignment[index] = devices[index]->id;
  });
  define_devices(table);
  define_topology(table);
}

}  // namespace keel::pjrt
