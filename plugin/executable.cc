#include "plugin/executable.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "plugin/buffer.h"
#include "plugin/layouts.h"

namespace keel {
namespace {

size_t total_bytes(const std::vector<Port>& ports, bool only_donated = false) {
  size_t total = 0;
  for (const Port& port : ports) total += only_donated && port.donor < 0 ? 0 : port.bytes;
  return total;
}

void lay_out(const std::vector<Port>& ports, const std::vector<std::vector<int64_t>>& orders,
             std::vector<pjrt::Layout*>& layouts, std::vector<pjrt::Layout*>& spelled) {
  for (size_t index = 0; index < ports.size(); ++index) {
    layouts.push_back(index < orders.size() ? layout_of(orders[index]) : nullptr);
    spelled.push_back(spelled_out(layouts.back(), pjrt_shape(ports[index]).size(), ports[index].dtype));
  }
}

pjrt::Executable* load(Compiled compiled, const pjrt::Client& client) {
  return pjrt::create<pjrt::Executable>(std::make_shared<Loaded>(std::move(compiled), client));
}

void describe_memory(pjrt::Executable_GetCompiledMemoryStats& args) {
  const Loaded& loaded = *args.executable->loaded;
  std::memset(&args.generated_code_size_in_bytes, 0, args.struct_size - sizeof(pjrt::Header) - sizeof args.executable);
  args.generated_code_size_in_bytes = loaded.code_bytes;
  args.argument_size_in_bytes = total_bytes(loaded.program->arguments);
  args.output_size_in_bytes = total_bytes(loaded.program->results);
  args.alias_size_in_bytes = total_bytes(loaded.program->results, true);
  args.temp_size_in_bytes = loaded.program->temporary_bytes();
  const int64_t peak =
      args.argument_size_in_bytes + args.output_size_in_bytes - args.alias_size_in_bytes + args.temp_size_in_bytes;
  if (args.has(args.total_size_in_bytes)) args.peak_memory_in_bytes = args.total_size_in_bytes = peak;
}

// jaxlib asks twice: for the size, and then for the bytes.
void describe_program(pjrt::Executable_OptimizedProgram& args) {
  Loaded& loaded = *args.executable->loaded;
  host().unlocked([&] {
    const std::lock_guard lock(loaded.text_mutex);
    if (loaded.text.empty()) loaded.text = loaded.stablehlo();
  });
  args.program->format = "mlir";
  if (args.program->code.data) {
    if (args.program->code.size < loaded.text.size()) throw Error(Code::kInvalidArgument, "The buffer is too small.");
    std::ranges::copy(loaded.text, args.program->code.data);
  }
  args.program->code.size = loaded.text.size();
}

}  // namespace

Loaded::Loaded(Compiled compiled, const pjrt::Client& client)
    : Compiled(std::move(compiled)), seconds(program->estimated_seconds) {
  const int partitions = devices.size() / replicas;
  std::vector<int> processes;
  for (int position = 0; position < std::ssize(devices); ++position) {
    fingerprint += ":" + std::to_string(devices[position]);
    pjrt::Device* device = client.device(devices[position]);
    processes.push_back(device->process);
    if (device->process != client.process) continue;
    placement.push_back(device);
    logical_ids.push_back({position / partitions, position % partitions});
  }
  if (placement.size() < devices.size()) roster.emplace(*program, devices, std::move(processes), client.process);
  for (const auto& [property, value] : cost) {
    cost_values.emplace_back(pjrt::named(property, pjrt::kFloat)).float_value = value;
  }
  lay_out(program->arguments, argument_orders, argument_layouts, spelled_argument_layouts);
  lay_out(program->results, result_orders, result_layouts, spelled_result_layouts);
  for (const Port& port : program->results) {
    result_types.push_back(pjrt_type(port.dtype));
    const std::span shape = pjrt_shape(port);
    result_dimensions.insert(result_dimensions.end(), shape.begin(), shape.end());
    result_ranks.push_back(shape.size());
  }
  argument_memories.resize(program->arguments.size(), std::string(pjrt::kMemoryKinds[0]));
  result_memories.resize(program->results.size(), std::string(pjrt::kMemoryKinds[0]));
  for (const std::string& kind : result_memories) {
    const auto found = std::ranges::find(pjrt::kMemoryKinds, kind);
    if (found == pjrt::kMemoryKinds.end()) throw Error(Code::kInvalidArgument, "There is no memory kind " + kind + ".");
    result_kinds.push_back(found - pjrt::kMemoryKinds.begin());
  }
  argument_memory_texts.assign(std::move(argument_memories));
  result_memory_texts.assign(std::move(result_memories));
  argument_sharding_texts.assign(std::move(argument_shardings));
  result_sharding_texts.assign(std::move(result_shardings));
}

void pjrt::define_executables(Table& table) {
  table.define([](Client_Compile& args) {
    if (std::string_view(args.program->format) != "mlir") {
      throw keel::Error(Code::kUnimplemented, "Keel compiles StableHLO, not HLO.");
    }
    const std::string_view code(args.program->code.data, args.program->code.size);
    args.executable = load(host().compile(code, args.compile_options), *args.client);
  });
  table.define([](Executable_DeserializeAndLoad& args) {
    const Text& options = args.overridden_serialized_compile_options;
    const std::string_view overridden = args.has(options) && options.data ? options : std::string_view();
    args.loaded_executable = load(host().deserialize(args.serialized_executable, overridden), *args.client);
  });
  table.define([](Executable_Serialize& args) { args.serialized_bytes = give(args.executable->loaded->serialize()); });
  table.define([](Executable_Destroy& args) { destroy(args.executable); });
  table.define([](Executable_Name& args) { args.executable_name = args.executable->loaded->name; });
  table.define([](Executable_NumReplicas& args) { args.num_replicas = args.executable->loaded->replicas; });
  table.define([](Executable_NumPartitions& args) {
    args.num_partitions = args.executable->loaded->devices.size() / args.executable->loaded->replicas;
  });
  table.define([](Executable_NumOutputs& args) { args.num_outputs = args.executable->loaded->result_types.size(); });
  table.define(
      [](Executable_SizeOfGeneratedCodeInBytes& args) { args.size_in_bytes = args.executable->loaded->code_bytes; });
  table.define([](Executable_GetCostAnalysis& args) {
    args.num_properties = args.executable->loaded->cost_values.size();
    args.properties = args.executable->loaded->cost_values.data();
  });
  table.define([](Executable_GetCompiledMemoryStats& args) { describe_memory(args); });
  table.define([](Executable_OutputElementTypes& args) { args.output_types = args.executable->loaded->result_types; });
  table.define([](Executable_OutputDimensions& args) {
    const Loaded& loaded = *args.executable->loaded;
    args.num_outputs = loaded.result_ranks.size();
    args.dims = loaded.result_dimensions.data();
    args.dim_sizes = loaded.result_ranks.data();
  });
  table.define([](Executable_OutputMemoryKinds& args) {
    args.memory_kinds = args.executable->loaded->result_memory_texts.view();
  });
  table.define([](Executable_ParameterMemoryKinds& args) {
    args.memory_kinds = args.executable->loaded->argument_memory_texts.view();
  });
  table.define([](Executable_OptimizedProgram& args) { describe_program(args); });
  table.define(
      [](Executable_Fingerprint& args) { args.executable_fingerprint = args.executable->loaded->fingerprint; });
  table.define(
      [](Executable_GetCompileOptions& args) { args.serialized_bytes = give(args.executable->loaded->options); });

  table.define([](LoadedExecutable_Destroy& args) { destroy(args.executable); });
  table.define([](LoadedExecutable_GetExecutable& args) {
    args.executable = create<Executable>(args.loaded_executable->loaded);
  });
  table.define([](LoadedExecutable_GetDeviceAssignment& args) {
    args.serialized_bytes = give(args.executable->loaded->device_assignment);
  });
  table.define(
      [](LoadedExecutable_AddressableDevices& args) { args.addressable_devices = args.executable->loaded->placement; });
  table.define([](LoadedExecutable_AddressableDeviceLogicalIds& args) {
    args.addressable_device_logical_ids = args.executable->loaded->logical_ids;
  });
  table.define([](LoadedExecutable_Delete& args) { args.executable->deleted = true; });
  table.define([](LoadedExecutable_IsDeleted& args) { args.is_deleted = args.executable->deleted; });
}

pjrt::Extension_Base* pjrt::shardings_extension(Extension_Base* next) {
  static Extension<2> extension(kShardingsExtension, next);
  Table table(extension.functions);
  table.define([](Shardings_PJRT_Executable_ParameterShardings& args) {
    args.shardings = args.executable->loaded->argument_sharding_texts.view();
  });
  table.define([](Shardings_PJRT_Executable_OutputShardings& args) {
    args.shardings = args.executable->loaded->result_sharding_texts.view();
  });
  return &extension.base;
}

}  // namespace keel
