#include "xla_ffi/runtime/executor.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/ffi_api.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/launch.h"
#include "xla_ffi/runtime/profile.h"
#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/runtime/trace.h"

namespace keel {
namespace {

char parked_marker;

void post(Strand& strand, bool needs_caller = false);

bool needs_helpers(const Launch& launch) {
  return launch.instances[0]->program.calls_users && launch.instances.size() > 1;
}

// True for the last to arrive. An event is ready for the next iteration of a loop before anything goes on from it.
bool arrive_at(Instance& instance, uint32_t event) {
  mark(Mark::kArrive, instance.program.instructions.events[event].position);
  if (instance.events[event].missing.fetch_sub(1, std::memory_order_acq_rel) != 1) return false;
  instance.events[event].missing.store(instance.program.instructions.events[event].parties, std::memory_order_relaxed);
  return true;
}

// True if the future is still pending, and the strand is now in its setter's hands.
bool await_future(Frame& frame, XLA_FFI_Error*& error) {
  Launch& launch = *frame.next.instance->launch;
  const auto resume = [&launch, &next = frame.next](XLA_FFI_Error* failure) {
    failure ? launch.fail(failure, next.previous, kNoCall) : post(next);
    launch.strands.release();
  };
  launch.strands.hold();
  if (attach(std::exchange(frame.ffi.future, nullptr), resume, error)) return true;
  launch.strands.release();
  return false;
}

// Other strands still use the launch, and a worker has nobody to throw to.
[[gnu::always_inline]] inline XLA_FFI_Error* call_handler(Frame& frame) {
  try {
    return frame.handler(&frame.ffi);
  } catch (const std::exception&) {
    return report_current_error(&frame.ffi);
  }
}

template <typename T>
T read_operand(const Instance& instance, uint32_t operand) {
  T value;
  std::memcpy(&value, instance.buffers[operand].data, sizeof value);
  return value;
}

// A block keeps its thread while a future is pending.
XLA_FFI_Error* wait_for_future(Frame& frame) {
  TaskGroup pending;
  XLA_FFI_Error *early = nullptr, *late = nullptr;
  pending.hold();
  const auto resume = [&](XLA_FFI_Error* failure) {
    late = failure;
    pending.release();
  };
  if (!attach(std::exchange(frame.ffi.future, nullptr), resume, early)) return early;
  pending.wait();
  return late;
}

}  // namespace

bool complete_call(Instance& instance, uint32_t call, uint32_t previous) {
  Launch& launch = *instance.launch;
  Frame& frame = instance.frames[call];
  const Clock::time_point start = launch.observer ? Clock::now() : Clock::time_point();
  XLA_FFI_Error* error = call_handler(frame);
  if (!error && frame.ffi.future) error = wait_for_future(frame);
  if (launch.observer) launch.observer->record(instance.program, call, instance.ordinal, start, Clock::now());
  if (error) launch.fail(error, call, previous);
  return !error;
}

void run_strand(Strand strand, Cursor* cursor) {
  Instance& instance = *strand.instance;
  Launch& launch = *instance.launch;
  const Instructions& instructions = instance.program.instructions;
  const Instruction* const code = instructions.code.data();
  Frame* const frames = instance.frames.data();
  const CancelFlag& cancel = launch.cancel;
  Observer* const observer = launch.observer;
  uint32_t position = strand.position, previous = strand.previous;
  if (!cursor) mark(Mark::kResume, position);
  const auto stop = [&] {
    cursor->strand = {&instance, position - 1, previous};
    cursor->state = Cursor::kStopped;
  };
  while (!cancel.load(std::memory_order_relaxed)) {
    const auto [opcode, subject, target] = code[position++];
    if (opcode == Instruction::kCall && cursor) {
      if (!complete_call(instance, subject, std::exchange(previous, subject))) return;
      continue;
    }
    if (opcode == Instruction::kCall) [[likely]] {
      Frame& frame = frames[subject];
      const Clock::time_point start = observer ? Clock::now() : Clock::time_point();
      XLA_FFI_Error* error = call_handler(frame);
      if (observer) observer->record(instance.program, subject, instance.ordinal, start, Clock::now());
      // Another thread may be past a parked call already, so its frame is not looked at.
      if (error == parked() || (!error && frame.ffi.future && await_future(frame, error))) return;
      if (error) return launch.fail(error, subject, previous);
      previous = subject;
      continue;
    }
    switch (opcode) {
      case Instruction::kParallel:
        run_region(instance, instance.program.regions[subject], cursor ? *cursor->group : launch.strands);
        position = target;
        break;
      case Instruction::kMeet:
        return stop();
      case Instruction::kGoToCaller:
        if (cursor && cursor->may_call_host) break;
        if (cursor) return stop();
        if (std::this_thread::get_id() == launch.caller || (target && launch.instances.size() > 1)) break;
        frames[subject].here = {&instance, position, previous};
        return post(frames[subject].here, true);
      case Instruction::kJump:
        position = target;
        break;
      case Instruction::kJumpIf:
        if (read_operand<uint8_t>(instance, subject)) position = target;
        break;
      case Instruction::kSwitch:
        position += std::min(read_operand<uint32_t>(instance, subject), target - 1);
        break;
      case Instruction::kStartCount:
        instance.counters[subject] = instructions.trip_counts[subject];
        break;
      case Instruction::kCountDown:
        if (instance.counters[subject]-- > 0) position = target;
        break;
      case Instruction::kEnter:
        instance.pacers[subject].enter(Clock::now());
        break;
      case Instruction::kLap:
        if (!trace) instance.pacers[subject].lap(Clock::now(), target);
        break;
      case Instruction::kSignal:
        if (arrive_at(instance, subject)) {
          instance.events[subject].strand.previous = previous;
          post(instance.events[subject].strand);
        }
        // A lone thread must step aside for a bucket to set out, and is back as soon as the courier has it.
        if (instance.binding->roster && !has_workers() && !needs_helpers(launch)) launch.strands.run_posted();
        break;
      case Instruction::kWait:
        if (!arrive_at(instance, subject)) return;
        position = instructions.events[subject].position;
        mark(Mark::kResume, position);
        break;
      default:
        if (cursor) {
          cursor->state = Cursor::kFinished;
        } else {
          instance.finished = true;
        }
        return;
    }
  }
}

namespace {

void post(Strand& strand, bool needs_caller) {
  strand.instance->launch->strands.post([](void* data) { run_strand(*static_cast<Strand*>(data)); }, &strand,
                                        needs_caller);
}

std::unique_ptr<Instance> borrow(const Program& program) {
  std::unique_lock lock(free_list_mutex());
  if (program.idle_instances.empty()) {
    lock.unlock();
    try {
      return std::make_unique<Instance>(program);
    } catch (const std::bad_alloc&) {
      throw NotStarted(program, current_error().what());
    }
  }
  std::unique_ptr<Instance> instance = std::move(program.idle_instances.back());
  program.idle_instances.pop_back();
  return instance;
}

void prepare(Instance& instance, const Binding& binding) {
  const Program& program = instance.program;
  // Empty arrays lie in the arena, and some handlers take a null pointer for a missing operand.
  alignas(kAlignment) static std::byte nowhere[kAlignment];
  if (program.arena_bytes) instance.arena = allocate_for(program, *binding.allocator, program.arena_bytes);
  instance.bind(binding.ports, program.arena_bytes ? instance.arena.data() : nowhere);
  instance.binding = &binding;
  instance.ordinal = binding.ordinal;
  instance.finished = false;
  for (size_t index = 0; index < program.results.size(); ++index) {
    const Port& result = program.results[index];
    if (result.donor < 0) continue;
    copy_bytes(binding.ports[program.arguments.size() + index], binding.ports[result.donor], result.bytes);
  }
}

// A user's handler or callback may block until it has been called on another device, as it can in XLA's runtime. With a
// thread for each device, one is always left for a device that is not blocked.
std::vector<std::jthread> hire_helpers(Launch& launch) {
  std::vector<std::jthread> helpers;
  helpers.reserve(launch.instances.size());
  try {
    while (helpers.size() + 1 < launch.instances.size()) {
      helpers.emplace_back([&launch] {
        const FloatMode mode(FloatMode::kFlush);
        launch.strands.assist();
      });
    }
  } catch (const std::system_error&) {
    // Calls that do not wait for each other need none.
  }
  return helpers;
}

void run_devices(Launch& launch) {
  const FloatMode mode(FloatMode::kFlush);
  std::vector<std::jthread> helpers;
  if (needs_helpers(launch)) {
    launch.strands.hold();
    helpers = hire_helpers(launch);
  }
  for (const auto& instance : launch.instances.subspan(1)) post(instance->start);
  run_strand(launch.instances[0]->start);
  if (needs_helpers(launch)) launch.strands.release();
  launch.strands.wait();
}

Error explain(const Program& program, const Launch& launch) {
  if (!launch.failure) {
    if (launch.cancel) return Error(Code::kCancelled, "The program was interrupted, so its results do not exist.");
    return Error(Code::kFailedPrecondition,
                 "Some devices wait in a collective that the others never reach. Every device of a group must take the "
                 "same branches and loop as often around a collective.");
  }
  const Error& error = launch.failure->error;
  if (launch.failed_call == kNoCall) return error;
  std::string message = program.describe(launch.failed_call) + " failed: " + error.what();
  if (launch.previous_call != kNoCall)
    message += "\nJust before it ran " + program.describe(launch.previous_call) + ".";
  return Error(error.code, message, error.cause);
}

}  // namespace

void execute(const Program& program, std::span<const Binding> devices, CancelFlag& cancel, Observer* observer) {
  std::unique_ptr<Instance> only;
  std::vector<std::unique_ptr<Instance>> several(devices.size() > 1 ? devices.size() : 0);
  const std::span instances = several.empty() ? std::span(&only, 1) : std::span(several);
  Launch launch{cancel, observer ? observer : active_profile(), instances};
  for (size_t device = 0; device < devices.size(); ++device) {
    Instance& instance = *(instances[device] = borrow(program));
    instance.launch = &launch;
    instance.cancel = &cancel;
    instance.device = device;
    prepare(instance, devices[device]);
  }
  launch.id.store(devices[0].run_id, std::memory_order_relaxed);
  program.has_run.store(true, std::memory_order_relaxed);
  run_devices(launch);
  // The events of an unfinished instance are in no known state, so it is not used again.
  if (!std::ranges::all_of(instances, &Instance::finished)) throw explain(program, launch);
  for (const auto& instance : instances) instance->leave_launch();
  const std::lock_guard lock(free_list_mutex());
  for (auto& instance : instances) program.idle_instances.push_back(std::move(instance));
}

NotStarted::NotStarted(const Program& program, const std::string& reason)
    : Error(Code::kResourceExhausted,
            reason + " The program needs " + format_bytes(program.temporary_bytes()) +
                " of scratch besides its results, and its largest arrays are:" + program.describe_largest_arrays() +
                "\nUse smaller arrays, or set memory_budget to trade time for scratch.") {}

void check_fits(const Program& program) {
  size_t bytes = program.arena_bytes;
  for (const Port& result : program.results) {
    if (bytes <= usable_memory()) bytes += result.bytes;
  }
  if (bytes <= usable_memory()) return;
  throw NotStarted(program,
                   "Out of memory: cannot allocate " + format_bytes(bytes) + ", of " + describe_memory_limit() + ".");
}

Block allocate_for(const Program& program, Allocator& allocator, size_t bytes) {
  try {
    return allocator.allocate(bytes);
  } catch (const Error& error) {
    throw NotStarted(program, error.what());
  }
}

void* closure_of(const Call& call) {
  const Strand& next = Frame::of(call.frame()).next;
  return next.instance->program.calls[next.previous].closure;
}

int device_of(const Call& call) {
  if (call.frame()->api != ffi_api()) throw Error(Code::kInvalidArgument, "Only Keel's runtime can run a collective.");
  return Frame::of(call.frame()).next.instance->device;
}

const Binding& binding_of(const Call& call) { return *Frame::of(call.frame()).next.instance->binding; }

Call peer_of(const Call& call, int64_t device) {
  const Strand& next = Frame::of(call.frame()).next;
  const auto& instances = next.instance->launch->instances;
  if (device < 0 || device >= std::ssize(instances)) {
    throw Error(Code::kInvalidArgument, "A collective names a device that is not part of the launch.");
  }
  return Call(&instances[device]->frames[next.previous].ffi);
}

bool arrive(const Call& call, std::span<const int64_t> group) {
  std::atomic<uint32_t>& arrivals = Frame::of(peer_of(call, group[0]).frame()).arrivals;
  if (arrivals.fetch_add(1, std::memory_order_acq_rel) + 1 < group.size()) return false;
  arrivals.store(0, std::memory_order_relaxed);
  return true;
}

void dismiss(const Call& call, std::span<const int64_t> group) {
  for (int64_t device : group) {
    if (device != device_of(call)) post(Frame::of(peer_of(call, device).frame()).next);
  }
}

XLA_FFI_Error* parked() { return reinterpret_cast<XLA_FFI_Error*>(&parked_marker); }

int64_t run_id(const Instance& instance) {
  static std::atomic<int64_t> last;
  int64_t unset = 0;
  instance.launch->id.compare_exchange_strong(unset, ++last);
  return instance.launch->id;
}

}  // namespace keel
