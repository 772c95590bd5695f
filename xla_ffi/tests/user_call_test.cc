#include <latch>
#include <stdexcept>

#include "xla_ffi/runtime/thread_pool.h"
#include "xla_ffi/tests/programs.h"
#include "xla_ffi/tests/testing.h"

namespace keel {
namespace {

constexpr int kDevices = 6;

void schedule(const Call& call, std::function<void()> task) {
  using Task = std::function<void()>;
  XLA_FFI_ThreadPool_Schedule_Args args = {sizeof args, nullptr, call.frame()->ctx,
                                           [](void* data) { (*std::unique_ptr<Task>(static_cast<Task*>(data)))(); },
                                           std::make_unique<Task>(std::move(task)).release()};
  CHECK(!call.frame()->api->XLA_FFI_ThreadPool_Schedule(&args));
}

// Its tasks meet, and the last to leave ends the call. For a zero, one of them throws instead.
void team(const Call& call) {
  const auto all = std::make_shared<std::latch>(thread_count());
  const auto left = std::make_shared<std::atomic<int>>(thread_count());
  const Completion done = call.defer();
  uint64_t* result = call.output(0).as<uint64_t>();
  for (int index = 0; index < thread_count(); ++index) {
    schedule(call, [=, fails = *call.input(0).as<uint64_t>() == 0] {
      all->arrive_and_wait();
      if (--*left > 0) return;
      ++*result;
      // Setting the future as well spares the leak checker.
      done(fails ? std::optional(Error(Code::kInternal, "no good")) : std::nullopt);
      if (fails) throw std::runtime_error("no good");
    });
  }
}

XLA_FFI_Error* throw_while_a_task_runs(XLA_FFI_CallFrame* frame) {
  schedule(Call(frame), [result = Call(frame).output(0).as<uint64_t>()] { *result = 77; });
  throw 1;
}

std::latch devices(kDevices);
void meet(const Call&) { devices.arrive_and_wait(); }

std::shared_ptr<Program> program_of(XLA_FFI_Handler* handler, int64_t trips = 1) {
  return load({repeat({}, trips, {call({}, 0, {cell(0)}, {cell(1)})})}, {.handlers = {{handler, nullptr, true}}});
}

void a_handlers_tasks_run_at_once_and_end_its_call() {
  const auto program = program_of(as_handler<team>, 100);
  CHECK(run(*program, {Cells(kCells, 1)})[0][1] == 101);
  CHECK(says(error_of([&] { run(*program, {Cells(kCells, 0)}); }), "no good"));
}

void a_failed_call_outlasts_its_tasks() {
  const auto program = program_of(throw_while_a_task_runs);
  for (int again = 0; again < 100; ++again) {
    CHECK(says(error_of([&] { run(*program, {Cells(kCells)}); }), "no std::exception"));
  }
}

void more_devices_than_threads_meet_in_a_handler() {
  CHECK(run(*program_of(as_handler<meet>), std::vector(kDevices, Cells(kCells))).size() == kDevices);
}

}  // namespace
}  // namespace keel

int main() {
  using namespace keel;
  set_thread_count(3, true);
  a_handlers_tasks_run_at_once_and_end_its_call();
  a_failed_call_outlasts_its_tasks();
  more_devices_than_threads_meet_in_a_handler();
}
