// The layouts extension. Every array is row-major; without being told so, jaxlib converts each program to HLO to see.
#include <string>

#include "plugin/api.h"
#include "plugin/buffer.h"
#include "plugin/executable.h"

namespace keel {

// The handle is the rank itself, plus one so that it is not null.
pjrt::Layout* row_major(size_t rank) { return reinterpret_cast<pjrt::Layout*>(rank + 1); }

pjrt::Extension_Base* pjrt::layouts_extension(Extension_Base* next) {
  static Extension<7> extension(kLayoutsExtension, next);
  Table table(extension.functions);
  table.define([](Layouts_MemoryLayout_Destroy&) {});
  table.define([](Layouts_MemoryLayout_Serialize& args) {
    std::string text = "{";
    for (size_t axis = reinterpret_cast<size_t>(args.layout) - 1; axis-- > 0;) {
      text += std::to_string(axis) + (axis ? "," : "");
    }
    args.serialized_bytes = give(text + "}");
  });
  table.define([](Layouts_PJRT_Client_GetDefaultLayout& args) { args.layout = row_major(args.dims.size); });
  table.define([](Layouts_PJRT_Topology_GetDefaultLayout& args) { args.layout = row_major(args.dims.size); });
  table.define([](Layouts_PJRT_Buffer_MemoryLayout& args) { args.layout = row_major(args.buffer->port.shape.size()); });
  table.define([](Layouts_PJRT_Executable_GetOutputLayouts& args) {
    args.num_outputs = args.executable->loaded->result_layouts.size();
    args.layouts = args.executable->loaded->result_layouts.data();
  });
  table.define([](Layouts_PJRT_Executable_GetParameterLayouts& args) {
    args.num_parameters = args.executable->loaded->argument_layouts.size();
    args.layouts = args.executable->loaded->argument_layouts.data();
  });
  return &extension.base;
}

}  // namespace keel
