// The arguments of the PJRT functions that Keel implements, as far as it uses them. Each knows its slot in the table.
// tests/plugin/test_abi.py checks slots, offsets and sizes against the official header.
#pragma once

#include "plugin/pjrt_types.h"

namespace keel::pjrt {

// clang-format off
// Errors and events
struct Error_Destroy : Args<0> { Error* error; };
struct Error_Message : Args<1> { const Error* error; Text message; };
struct Error_GetCode : Args<2> { const Error* error; int code; };
struct Error_ForEachPayload : Args<132> {};
struct Plugin_Initialize : Args<3> {};
struct Plugin_Attributes : Args<4> { List<const NamedValue> attributes; };
struct Event_Destroy : Args<5> { Event* event; };
struct Event_IsReady : Args<6> { Event* event; bool is_ready; };
struct Event_Error : Args<7> { Event* event; };
struct Event_Await : Args<8> { Event* event; };
struct Event_OnReady : Args<9> { Event* event; void (*callback)(Error*, void*); void* user_arg; };

// The client
struct Client_Create : Args<10> { List<const NamedValue> create_options; void* unused[4]; Client* client; };
struct Client_Destroy : Args<11> { Client* client; };
struct Client_PlatformName : Args<12> { Client* client; Text platform_name; };
struct Client_ProcessIndex : Args<13> { Client* client; int process_index; };
struct Client_PlatformVersion : Args<14> { Client* client; Text platform_version; };
struct Client_Devices : Args<15> { Client* client; List<Device* const> devices; };
struct Client_AddressableDevices : Args<16> { Client* client; List<Device* const> addressable_devices; };
struct Client_LookupDevice : Args<17> { Client* client; int id; Device* device; };
struct Client_LookupAddressableDevice : Args<18> { Client* client; int local_hardware_id; Device* addressable_device; };
struct Client_AddressableMemories : Args<19> { Client* client; List<Memory* const> addressable_memories; };
struct Client_DefaultDeviceAssignment : Args<21> {
  Client* client; int num_replicas; int num_partitions; size_t default_assignment_size; int* default_assignment;
};
struct Client_UpdateGlobalProcessInfo : Args<113> {};
struct Client_TopologyDescription : Args<95> { Client* client; Client* topology; };
struct TopologyDescription_Destroy : Args<83> {};
struct TopologyDescription_PlatformName : Args<84> { Client* topology; Text platform_name; };
struct TopologyDescription_PlatformVersion : Args<85> { Client* topology; Text platform_version; };
struct TopologyDescription_GetDeviceDescriptions : Args<86> { Client* topology; List<Device* const> descriptions; };
struct TopologyDescription_Attributes : Args<88> { Client* topology; List<const NamedValue> attributes; };
struct TopologyDescription_Serialize : Args<87> { Client* topology; OwnedText serialized_bytes; };
struct TopologyDescription_Fingerprint : Args<133> { Client* topology; uint64_t fingerprint; };

// Devices and memories
struct DeviceDescription_Id : Args<23> { Device* device_description; int id; };
struct DeviceDescription_ProcessIndex : Args<24> { Device* device_description; int process_index; };
struct DeviceDescription_Attributes : Args<25> {
  Device* device_description; size_t num_attributes; const NamedValue* attributes;
};
struct DeviceDescription_Kind : Args<26> { Device* device_description; Text device_kind; };
struct DeviceDescription_DebugString : Args<27> { Device* device_description; Text debug_string; };
struct DeviceDescription_ToString : Args<28> { Device* device_description; Text to_string; };
struct Device_GetDescription : Args<29> { Device* device; Device* device_description; };
struct Device_GetAttributes : Args<128> {
  Device* device; List<const NamedValue> attributes; void* device_attributes; void (*attributes_deleter)(void*);
};
struct Device_IsAddressable : Args<30> { Device* device; bool is_addressable; };
struct Device_LocalHardwareId : Args<31> { Device* device; int local_hardware_id; };
struct Device_AddressableMemories : Args<32> { Device* device; List<Memory* const> memories; };
struct Device_DefaultMemory : Args<33> { Device* device; Memory* memory; };
struct Device_MemoryStats : Args<34> {
  Device* device; int64_t bytes_in_use; Statistic peak_bytes_in_use; Statistic num_allocs; Statistic largest_alloc_size;
  Statistic bytes_limit; Statistic bytes_reserved; Statistic peak_bytes_reserved; Statistic bytes_reservable_limit;
  Statistic largest_free_block_bytes; Statistic pool_bytes; Statistic peak_pool_bytes;
};
struct Device_ClearMemoryStats : Args<135> { Device* device; };
struct Memory_Id : Args<35> { Memory* memory; int id; };
struct Memory_Kind : Args<36> { Memory* memory; Text kind; };
struct Memory_Kind_Id : Args<97> { Memory* memory; int kind_id; };
struct Memory_DebugString : Args<37> { Memory* memory; Text debug_string; };
struct Memory_ToString : Args<38> { Memory* memory; Text to_string; };
struct Memory_AddressableByDevices : Args<39> { Memory* memory; List<Device* const> devices; };

// Buffers
struct Client_BufferFromHostBuffer : Args<22> {
  Client* client; const void* data; int type; List<const int64_t> dims; List<const int64_t> byte_strides;
  int host_buffer_semantics; Device* device; Memory* memory; Buffer_MemoryLayout* device_layout;
  Event* done_with_host_buffer; Buffer* buffer;
};
struct Client_CreateViewOfDeviceBuffer : Args<93> {
  Client* client; void* device_buffer_ptr; List<const int64_t> dims; int element_type; Buffer_MemoryLayout* layout;
  Device* device; void (*on_delete_callback)(void*, void*); void* on_delete_callback_arg; intptr_t stream;
  Buffer* buffer; Memory* memory;
};
struct Buffer_Destroy : Args<58> { Buffer* buffer; };
struct Buffer_ElementType : Args<59> { Buffer* buffer; int type; };
struct Buffer_Dimensions : Args<60> { Buffer* buffer; List<const int64_t> dims; };
struct Buffer_UnpaddedDimensions : Args<61> { Buffer* buffer; List<const int64_t> unpadded_dims; };
struct Buffer_DynamicDimensionIndices : Args<62> { Buffer* buffer; List<const size_t> dynamic_dim_indices; };
struct Buffer_OnDeviceSizeInBytes : Args<64> { Buffer* buffer; size_t on_device_size_in_bytes; };
struct Buffer_Device : Args<65> { Buffer* buffer; Device* device; };
struct Buffer_Memory : Args<66> { Buffer* buffer; Memory* memory; };
struct Buffer_Delete : Args<67> { Buffer* buffer; };
struct Buffer_IsDeleted : Args<68> { Buffer* buffer; bool is_deleted; };
struct Buffer_CopyToDevice : Args<69> { Buffer* buffer; Device* dst_device; Buffer* dst_buffer; };
struct Buffer_CopyToMemory : Args<92> { Buffer* buffer; Memory* dst_memory; Buffer* dst_buffer; };
struct Buffer_ToHostBuffer : Args<70> {
  Buffer* src; Buffer_MemoryLayout* host_layout; void* dst; size_t dst_size; Event* event;
};
struct Buffer_IsOnCpu : Args<71> { Buffer* buffer; bool is_on_cpu; };
struct Buffer_ReadyEvent : Args<72> { Buffer* buffer; Event* event; };
struct Buffer_UnsafePointer : Args<73> { Buffer* buffer; void* buffer_pointer; };
struct Buffer_IncreaseExternalReferenceCount : Args<74> { Buffer* buffer; };
struct Buffer_DecreaseExternalReferenceCount : Args<75> { Buffer* buffer; };
struct Buffer_OpaqueDeviceMemoryDataPointer : Args<76> { Buffer* buffer; void* device_memory_ptr; };

// Executables
struct Client_Compile : Args<20> {
  Client* client; const Program* program; Text compile_options; Executable* executable;
};
struct Executable_DeserializeAndLoad : Args<56> {
  Client* client; Text serialized_executable; Executable* loaded_executable; Text overridden_serialized_compile_options;
};
struct Executable_Destroy : Args<40> { Executable* executable; };
struct Executable_Name : Args<41> { Executable* executable; Text executable_name; };
struct Executable_NumReplicas : Args<42> { Executable* executable; size_t num_replicas; };
struct Executable_NumPartitions : Args<43> { Executable* executable; size_t num_partitions; };
struct Executable_NumOutputs : Args<44> { Executable* executable; size_t num_outputs; };
struct Executable_SizeOfGeneratedCodeInBytes : Args<45> { Executable* executable; int64_t size_in_bytes; };
struct Executable_GetCostAnalysis : Args<46> {
  Executable* executable; size_t num_properties; const NamedValue* properties;
};
struct Executable_GetCompiledMemoryStats : Args<96> {
  Executable* executable; int64_t generated_code_size_in_bytes; int64_t argument_size_in_bytes;
  int64_t output_size_in_bytes; int64_t alias_size_in_bytes; int64_t temp_size_in_bytes; int64_t unused[5];
  int64_t peak_memory_in_bytes; int64_t total_size_in_bytes;
};
struct Executable_OutputElementTypes : Args<90> { Executable* executable; List<const int> output_types; };
struct Executable_OutputDimensions : Args<91> {
  Executable* executable; size_t num_outputs; const int64_t* dims; const size_t* dim_sizes;
};
struct Executable_OutputMemoryKinds : Args<47> { Executable* executable; Texts memory_kinds; };
struct Executable_ParameterMemoryKinds : Args<134> { Executable* executable; Texts memory_kinds; };
struct Executable_OptimizedProgram : Args<48> { Executable* executable; Program* program; };
struct Executable_Fingerprint : Args<94> { Executable* executable; Text executable_fingerprint; };
struct Executable_Serialize : Args<49> { Executable* executable; OwnedText serialized_bytes; };
struct Executable_GetCompileOptions : Args<124> { Executable* executable; OwnedText serialized_bytes; };
struct LoadedExecutable_Destroy : Args<50> { Executable* executable; };
struct LoadedExecutable_GetExecutable : Args<51> { Executable* loaded_executable; Executable* executable; };
struct LoadedExecutable_GetDeviceAssignment : Args<117> { Executable* executable; OwnedText serialized_bytes; };
struct LoadedExecutable_AddressableDevices : Args<52> {
  Executable* executable; List<Device* const> addressable_devices;
};
struct LoadedExecutable_AddressableDeviceLogicalIds : Args<130> {
  Executable* executable; List<const LogicalDeviceIds> addressable_device_logical_ids;
};
struct LoadedExecutable_Delete : Args<53> { Executable* executable; };
struct LoadedExecutable_IsDeleted : Args<54> { Executable* executable; bool is_deleted; };
struct LoadedExecutable_Execute : Args<55> {
  Executable* executable; ExecuteOptions* options; Buffer* const* const* argument_lists; size_t num_devices;
  size_t num_args; Buffer** const* output_lists; Event** device_complete_events; Device* execute_device;
};

// The layouts extension
struct Layouts_MemoryLayout_Destroy : Args<0> { Layout* layout; };
struct Layouts_MemoryLayout_Serialize : Args<1> { Layout* layout; OwnedText serialized_bytes; };
struct Layouts_PJRT_Client_GetDefaultLayout : Args<2> {
  Client* client; int type; List<const int64_t> dims; Layout* layout;
};
struct Layouts_PJRT_Buffer_MemoryLayout : Args<3> { Buffer* buffer; Layout* layout; };
struct Layouts_PJRT_Topology_GetDefaultLayout : Args<4> {
  Client* topology_description; int type; List<const int64_t> dims; Layout* layout;
};
struct Layouts_PJRT_Executable_GetOutputLayouts : Args<5> {
  Executable* executable; size_t num_outputs; Layout* const* layouts;
};
struct Layouts_PJRT_Executable_GetParameterLayouts : Args<6> {
  Executable* executable; size_t num_parameters; Layout* const* layouts;
};

// The shardings extension
struct Shardings_PJRT_Executable_ParameterShardings : Args<0> { Executable* executable; Texts shardings; };
struct Shardings_PJRT_Executable_OutputShardings : Args<1> { Executable* executable; Texts shardings; };
// clang-format on

}  // namespace keel::pjrt
