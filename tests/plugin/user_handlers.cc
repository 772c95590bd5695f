// Users' FFI handlers, written with jaxlib's C++ header.
#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;
using namespace std::chrono_literals;
using Ints = ffi::Buffer<ffi::S32>;
using Result = ffi::Result<Ints>;

#define HANDLER(name, binding) XLA_FFI_DEFINE_HANDLER_SYMBOL(name, name##_body, ffi::Ffi::Bind() binding)

// False if the others have not come within ten seconds.
static bool meet(std::atomic<int>& arrived, int count) {
  const auto deadline = std::chrono::steady_clock::now() + 10s;
  for (++arrived; arrived < count && std::chrono::steady_clock::now() < deadline;) std::this_thread::sleep_for(1ms);
  return arrived >= count;
}

static std::atomic<int> calls;
extern "C" int take_calls() { return calls.exchange(0); }

static ffi::Error count_body(ffi::RemainingArgs, ffi::RemainingRets) { return ++calls, ffi::Error::Success(); }
HANDLER(count, .RemainingArgs().RemainingRets());

static ffi::Error with_token_body(ffi::Token, ffi::Result<ffi::Token>) { return ffi::Error::Success(); }
HANDLER(with_token, .Arg<ffi::Token>().Ret<ffi::Token>());

// Sleeps for that many milliseconds and then appends a line to the file.
static ffi::Error write_late_body(Ints x, Result y, std::string_view path) {
  std::this_thread::sleep_for(1ms * (*y->typed_data() = *x.typed_data()));
  std::ofstream(std::string(path), std::ios::app) << *x.typed_data() << "\n";
  return ffi::Error::Success();
}
HANDLER(write_late, .Arg<Ints>().Ret<Ints>().Attr<std::string_view>("path"));

static ffi::Error copy_bytes_body(ffi::AnyBuffer x, ffi::Result<ffi::AnyBuffer> y, int64_t bytes) {
  if (reinterpret_cast<uintptr_t>(x.untyped_data()) % 64) return ffi::Error::Internal("misaligned");
  std::memmove(y->untyped_data(), x.untyped_data(), bytes);
  return ffi::Error::Success();
}
HANDLER(copy_bytes, .Arg<ffi::AnyBuffer>().Ret<ffi::AnyBuffer>().Attr<int64_t>("bytes"));

// Throws a std::exception for -1, and something else for -2.
static ffi::Error throwing_body(Ints x, Result y) {
  if (*x.typed_data() == -1) throw std::runtime_error("negative input");
  if (*x.typed_data() == -2) throw 2;
  *y->typed_data() = *x.typed_data();
  return ffi::Error::Success();
}
HANDLER(throwing, .Arg<Ints>().Ret<Ints>());

// The same in a task, which then never sets the future.
static ffi::Future throwing_later_body(ffi::ThreadPool pool, Ints x, Result y) {
  ffi::Promise promise;
  ffi::Future future(promise);
  pool.Schedule([=]() mutable {
    (void)throwing_body(x, y);
    promise.SetAvailable();
  });
  return future;
}
HANDLER(throwing_later, .Ctx<ffi::ThreadPool>().Arg<Ints>().Ret<Ints>());

// Meets a task on each of the pool's threads, and gives how many that is.
static ffi::Error team_body(ffi::ThreadPool pool, Result y) {
  const auto arrived = std::make_shared<std::atomic<int>>(0);
  const int count = *y->typed_data() = pool.num_threads();
  for (int i = 0; i < count; ++i) pool.Schedule([=] { meet(*arrived, count + 1); });
  return meet(*arrived, count + 1) ? ffi::Error::Success() : ffi::Error::Internal("a task never came");
}
HANDLER(team, .Ctx<ffi::ThreadPool>().Ret<Ints>());

static ffi::Error meet_devices_body(Ints x, Result y) {
  *y->typed_data() = meet(calls, *x.typed_data());
  return ffi::Error::Success();
}
HANDLER(meet_devices, .Arg<Ints>().Ret<Ints>());

static ffi::Error whereabouts_body(int32_t ordinal, ffi::RunId run, Ints, Result y) {
  y->typed_data()[0] = ordinal;
  y->typed_data()[1] = run.run_id;
  return ffi::Error::Success();
}
HANDLER(whereabouts, .Ctx<ffi::DeviceOrdinal>().Ctx<ffi::RunId>().Arg<Ints>().Ret<Ints>());

#if XLA_FFI_API_MINOR >= 5
static ffi::Error options_body(ffi::Dictionary options, Result y) {
  *y->typed_data() = options.contains("missing");
  return ffi::Error::Success();
}
HANDLER(options, .Ctx<ffi::CustomOptions>().Ret<Ints>());
#endif
