#include "xla_ffi/runtime/instance.h"

#include <algorithm>

#include "xla_ffi/runtime/ffi_api.h"

namespace keel {

Instance::Instance(const Program& program)
    : program(program),
      buffers(program.operands.size()),
      buffer_pointers(program.operands.size()),
      frames(program.calls.size()),
      events(program.instructions.events.size()),
      counters(program.instructions.trip_counts.size()),
      pacers(program.instructions.paced_calls.size()),
      workers(program.most_workers),
      start{this} {
  const uint32_t ports = program.arguments.size() + program.results.size();
  // Handlers take the dimensions as mutable, and never change them.
  int64_t* dimensions = const_cast<int64_t*>(program.dimensions.data());
  for (uint32_t index = 0; index < buffers.size(); ++index) {
    const Operand& operand = program.operands[index];
    buffers[index] = {XLA_FFI_Buffer_STRUCT_SIZE,          nullptr, operand.dtype, nullptr, operand.rank,
                      dimensions + operand.first_dimension};
    buffer_pointers[index] = &buffers[index];
    if (operand.buffer < ports) {
      port_operands.push_back(index);
    } else if (operand.buffer == program.arena_buffer()) {
      arena_operands.push_back(index);
    } else if (operand.buffer < program.arena_buffer()) {
      buffers[index].data = program.constants[operand.buffer - ports].data() + operand.offset;
    }
  }

  size_t most = 0;
  for (const CallTask& call : program.calls) most = std::max<size_t>({most, call.inputs, call.outputs});
  argument_types.assign(most, XLA_FFI_ArgType_BUFFER);
  result_types.assign(most, XLA_FFI_RetType_BUFFER);
  for (uint32_t position = 0; position < program.instructions.code.size(); ++position) {
    const Instruction& instruction = program.instructions.code[position];
    if (instruction.opcode != Instruction::kCall) continue;
    const CallTask& call = program.calls[instruction.subject];
    Frame& frame = frames[instruction.subject];
    void** operands = buffer_pointers.data() + call.first_operand;
    frame.ffi = {XLA_FFI_CallFrame_STRUCT_SIZE,
                 nullptr,
                 ffi_api(),
                 reinterpret_cast<decltype(frame.ffi.ctx)>(&frame),
                 XLA_FFI_ExecutionStage_EXECUTE,
                 {XLA_FFI_Args_STRUCT_SIZE, nullptr, call.inputs, argument_types.data(), operands},
                 {XLA_FFI_Rets_STRUCT_SIZE, nullptr, call.outputs, result_types.data(), operands + call.inputs},
                 call.attributes->view()};
    frame.handler = call.handler;
    // To Keel a token is an empty array, and to XLA a scalar.
    for (XLA_FFI_Buffer& buffer : std::span(buffers).subspan(call.first_operand, call.inputs + call.outputs)) {
      if (call.users_handler && buffer.dtype == XLA_FFI_DataType_TOKEN) buffer.rank = 0;
    }
    frame.next = {this, position + 1, instruction.subject};
  }
  for (size_t index = 0; index < pacers.size(); ++index) {
    for (uint32_t call : program.instructions.paced_calls[index]) frames[call].pacer = &pacers[index];
  }
  for (size_t index = 0; index < events.size(); ++index) {
    events[index].missing = program.instructions.events[index].parties;
    events[index].strand = {this, program.instructions.events[index].position};
  }
}

void Instance::bind(std::span<void* const> ports, std::byte* arena) {
  for (uint32_t index : port_operands) {
    const Operand& operand = program.operands[index];
    buffers[index].data = static_cast<std::byte*>(ports[operand.buffer]) + operand.offset;
  }
  if (arena == bound_arena) return;
  bound_arena = arena;
  for (uint32_t index : arena_operands) buffers[index].data = arena + program.operands[index].offset;
}

void Instance::hire(size_t count) {
  const std::lock_guard lock(workers_mutex);
  for (std::unique_ptr<Instance>& worker : std::span(workers).first(count)) {
    if (!worker) worker = std::make_unique<Instance>(program);
    if (worker->launch) continue;
    worker->launch = launch;
    worker->binding = binding;
    worker->cancel = cancel;
    worker->device = device;
    worker->ordinal = ordinal;
  }
}

void Instance::leave_launch() {
  launch = nullptr;
  arena = Block();
  swap_file.reset();
  for (const std::unique_ptr<Instance>& worker : workers) {
    if (worker && worker->launch) worker->leave_launch();
  }
}

}  // namespace keel
