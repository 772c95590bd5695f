// Runs a whole loaded program as one custom call, which is how Keel's programs run on the stock CPU device.
#include "xla_ffi/handlers/run_program.h"

#include <unordered_map>
#include <vector>

#include "xla_ffi/runtime/executor.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/interrupt.h"

namespace keel {
namespace {

std::atomic<void (*)(std::string_view)> program_loader;

// Digest to key. Guarded by the free-list mutex, and never destroyed, because XLA's threads outlive `main`.
auto& keys_by_digest = *std::make_unique<std::unordered_map<int64_t, int64_t>>().release();

std::shared_ptr<const Program> find_published(int64_t digest) {
  std::unique_lock lock(free_list_mutex());
  const auto found = keys_by_digest.find(digest);
  if (found == keys_by_digest.end()) return nullptr;
  const int64_t key = found->second;
  lock.unlock();
  return Program::find(key);
}

std::shared_ptr<const Program> program_of(const Call& call) {
  const int64_t name = call.scalar<int64_t>("program");
  if (!call.has("stablehlo")) return Program::find(name);
  if (auto program = find_published(name)) return program;
  if (const auto load = program_loader.load()) load(call.string("stablehlo"));
  return find_published(name);
}

void* checked(const Array& array, const Port& port) {
  if (port.bytes == 0) return array.data();
  if (array.bytes() != port.bytes) throw Error(Code::kInvalidArgument, "An operand does not fit the program.");
  return array.data();
}

// The handlers that the program calls are on the device, and in the run, that this one is.
void inherit_context(const XLA_FFI_CallFrame& frame, Binding& binding) {
  const auto succeeds = [&](XLA_FFI_Error* error) {
    XLA_FFI_Error_Destroy_Args args = {sizeof args, nullptr, error};
    if (error) frame.api->XLA_FFI_Error_Destroy(&args);
    return !error;
  };
  XLA_FFI_DeviceOrdinal_Get_Args device = {sizeof device, nullptr, frame.ctx};
  if (succeeds(frame.api->XLA_FFI_DeviceOrdinal_Get(&device))) binding.ordinal = device.device_ordinal;
  XLA_FFI_RunId_Get_Args run = {sizeof run, nullptr, frame.ctx};
  if (succeeds(frame.api->XLA_FFI_RunId_Get(&run))) binding.run_id = run.run_id;
}

void run_program(const Call& call) {
  const std::shared_ptr<const Program> program = program_of(call);
  if (!program) {
    throw Error(
        Code::kFailedPrecondition,
        "The Keel program behind this call is not loaded in this process. Trace and compile the function here.");
  }
  if (call.inputs() != program->arguments.size() || call.outputs() != program->results.size()) {
    throw Error(Code::kInvalidArgument, "The call has other operands than its program.");
  }
  std::vector<void*> ports;
  ports.reserve(call.inputs() + call.outputs());
  for (size_t i = 0; i < call.inputs(); ++i) ports.push_back(checked(call.input(i), program->arguments[i]));
  for (size_t i = 0; i < call.outputs(); ++i) ports.push_back(checked(call.output(i), program->results[i]));
  Binding binding{ports, &Allocator::shared()};
  if (program->calls_users) inherit_context(*call.frame(), binding);
  Watch watch(*program);
  execute(*program, {&binding, 1}, watch.start());
}

KEEL_HANDLER("keel_run_program", run_program);

}  // namespace

void publish_program(int64_t digest, int64_t key) {
  const std::lock_guard lock(free_list_mutex());
  keys_by_digest[digest] = key;
}

void withdraw_program(int64_t digest, int64_t key) {
  const std::lock_guard lock(free_list_mutex());
  if (const auto found = keys_by_digest.find(digest); found != keys_by_digest.end() && found->second == key)
    keys_by_digest.erase(found);
}

void set_program_loader(void (*load)(std::string_view stablehlo)) { program_loader = load; }

}  // namespace keel
