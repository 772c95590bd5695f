// Layouts, and their extension. Without it, jaxlib converts each program to HLO to see how its arrays are stored.
#include "plugin/layouts.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <numeric>
#include <string>
#include <utility>

#include "plugin/api.h"
#include "plugin/buffer.h"
#include "plugin/executable.h"
#include "xla_ffi/runtime/narrow_types.h"

namespace keel {
namespace {

class Layouts {
 public:
  pjrt::Layout* intern(const std::vector<int64_t>& minor_to_major, int element_bits = 0) {
    const std::lock_guard lock(mutex_);
    return &layouts_.try_emplace({minor_to_major, element_bits}, pjrt::Layout{minor_to_major, element_bits})
                .first->second;
  }

  static Layouts& instance() {
    static Layouts* const layouts = pjrt::create<Layouts>();
    return *layouts;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<std::vector<int64_t>, int>, pjrt::Layout> layouts_;
};

std::vector<int64_t> row_major(size_t rank) {
  std::vector<int64_t> axes(rank);
  std::iota(axes.rbegin(), axes.rend(), 0);
  return axes;
}

}  // namespace

// StableHLO cannot tell an integer of one bit from a bool, which takes a byte.
int device_bits(XLA_FFI_DataType dtype) { return packed_bits(dtype) > 1 ? packed_bits(dtype) : 0; }

pjrt::Layout* layout_of(std::span<const int64_t> minor_to_major) {
  const std::vector<int64_t> usual = row_major(minor_to_major.size());
  if (std::ranges::equal(minor_to_major, usual)) return nullptr;
  if (!std::ranges::is_permutation(minor_to_major, usual)) {
    throw Error(Code::kInvalidArgument, "A layout must name each axis of its array once.");
  }
  return Layouts::instance().intern({minor_to_major.begin(), minor_to_major.end()});
}

pjrt::Layout* layout_of(const pjrt::Buffer_MemoryLayout* described, size_t rank) {
  if (!described) return nullptr;
  const pjrt::Buffer_MemoryLayout_Tiled& tiled = described->tiled;
  if (described->type != 0 || tiled.num_tiles > 0 || tiled.minor_to_major.size != rank) {
    throw Error(Code::kUnimplemented, "Keel takes only layouts that order all of an array's axes, without tiles.");
  }
  return layout_of(std::span(tiled.minor_to_major.data, rank));
}

pjrt::Layout* spelled_out(pjrt::Layout* layout, size_t rank, XLA_FFI_DataType dtype) {
  return Layouts::instance().intern(layout ? layout->minor_to_major : row_major(rank), device_bits(dtype));
}

std::vector<int64_t> byte_strides(const pjrt::Layout* layout, std::span<const int64_t> shape, size_t element_bytes) {
  std::vector<int64_t> strides(shape.size());
  int64_t stride = element_bytes;
  for (int64_t axis : layout ? layout->minor_to_major : row_major(shape.size())) {
    strides[axis] = stride;
    stride *= shape[axis];
  }
  return strides;
}

std::vector<int64_t> in_stored_order(const pjrt::Layout* layout, std::span<const int64_t> values) {
  std::vector<int64_t> ordered(values.begin(), values.end());
  if (layout) std::ranges::transform(layout->minor_to_major, ordered.rbegin(), [&](int64_t x) { return values[x]; });
  return ordered;
}

pjrt::Extension_Base* pjrt::layouts_extension(Extension_Base* next) {
  static Extension<7> extension(kLayoutsExtension, next);
  Table table(extension.functions);
  table.define([](Layouts_MemoryLayout_Destroy&) {});
  table.define([](Layouts_MemoryLayout_Serialize& args) {
    std::string text;
    for (int64_t axis : args.layout->minor_to_major) text += (text.empty() ? "" : ",") + std::to_string(axis);
    if (const int bits = args.layout->element_bits) text += ":E(" + std::to_string(bits) + ")";
    args.serialized_bytes = give("{" + text + "}");
  });
  table.define([](Layouts_PJRT_Client_GetDefaultLayout& args) {
    args.layout = spelled_out(nullptr, args.dims.size, xla_type(args.type));
  });
  table.define([](Layouts_PJRT_Topology_GetDefaultLayout& args) {
    args.layout = spelled_out(nullptr, args.dims.size, xla_type(args.type));
  });
  table.define([](Layouts_PJRT_Buffer_MemoryLayout& args) {
    args.layout = spelled_out(args.buffer->layout, pjrt_shape(args.buffer->port).size(), args.buffer->port.dtype);
  });
  table.define([](Layouts_PJRT_Executable_GetOutputLayouts& args) {
    args.num_outputs = args.executable->loaded->spelled_result_layouts.size();
    args.layouts = args.executable->loaded->spelled_result_layouts.data();
  });
  table.define([](Layouts_PJRT_Executable_GetParameterLayouts& args) {
    args.num_parameters = args.executable->loaded->spelled_argument_layouts.size();
    args.layouts = args.executable->loaded->spelled_argument_layouts.data();
  });
  return &extension.base;
}

}  // namespace keel
