// The data types of the PJRT C ABI that Keel uses. jaxlib does not ship the official header.
#pragma once

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>

namespace keel::pjrt {

// Handles, which only the plugin looks into. A device is its own description, and a client its own topology.
struct Buffer;
struct Client;
struct Device;
struct Error;
struct Event;
struct Executable;
struct Layout;
struct Memory;

inline constexpr int kMinorVersion = 112;
inline constexpr size_t kSlots = 138;

// The ABI spells these as consecutive fields.
template <typename T>
struct List {
  template <typename Range>
  void operator=(const Range& range) {
    data = std::data(range);
    size = std::size(range);
  }
  T* begin() const { return data; }
  T* end() const { return data + size; }

  T* data;
  size_t size;
};

struct Text {
  void operator=(std::string_view text) {
    data = text.data();
    size = text.size();
  }
  operator std::string_view() const { return {data, size}; }

  const char* data;
  size_t size;
};

struct OwnedText {
  Text text;
  void* owner;
  void (*deleter)(void* owner);
};

struct Texts {
  size_t count;
  const char* const* data;
  const size_t* sizes;
};

struct Statistic {
  int64_t value;
  bool is_set;
};

enum ExtensionType { kProfilerExtension = 1, kLayoutsExtension = 4, kShardingsExtension = 19 };

struct Extension_Base {
  size_t struct_size;
  ExtensionType type;
  Extension_Base* next;
};

// Callers may be older or newer than these declarations, so a late field exists only if `struct_size` covers it.
struct Header {
  template <typename Field>
  bool has(const Field& field) const {
    return reinterpret_cast<const char*>(&field + 1) <= reinterpret_cast<const char*>(this) + struct_size;
  }

  size_t struct_size;
  Extension_Base* extension_start;
};

template <size_t slot>
struct Args : Header {
  static constexpr size_t kSlot = slot;
};

struct Api_Version : Header {
  int major_version;
  int minor_version;
};

enum NamedValueType { kString, kInt64, kInt64List, kFloat, kBool };

struct NamedValue : Header {
  Text name;
  NamedValueType type;
  union {
    int64_t int64_value;
    const int64_t* int64_array_value;
    float float_value;
  };
  size_t value_size;
};

struct Error_FunctionTable {
  size_t struct_size;
  size_t instance_size;
  Extension_Base* extension_start;
  void (*destroy)(Error*);
  void (*message)(const Error*, const char**, size_t*);
  int (*get_code)(const Error*);
  void (*for_each_payload)(const Error*, void*, void*);
};

struct Program : Header {
  List<char> code;
  Text format;
};

enum HostBufferSemantics { kImmutableZeroCopy = 2 };

struct Buffer_MemoryLayout_Tiled : Header {
  List<const int64_t> minor_to_major;
  const int64_t* tile_dims;
  const size_t* tile_dim_sizes;
  size_t num_tiles;
};

struct Buffer_MemoryLayout : Header {
  Buffer_MemoryLayout_Tiled tiled;
  // Zero if it is tiled.
  int type;
};

struct LogicalDeviceIds {
  int replica;
  int partition;
};

struct ExecuteOptions : Header {
  void* unused[4];
  int launch_id;
  List<const int64_t> non_donatable_input_indices;
};

}  // namespace keel::pjrt
