#include "xla_ffi/runtime/user_call.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "xla_ffi/runtime/ffi_api.h"
#include "xla_ffi/runtime/handler.h"
#include "xla_ffi/runtime/instance.h"
#include "xla_ffi/runtime/narrow_types.h"

namespace keel {
namespace {

// A handler's tasks may wait for each other and for the handler, so they cannot share the threads that run launches.
class UserThreads {
 public:
  void post(std::function<void()> task) {
    std::unique_lock lock(mutex_);
    if (std::ssize(tasks_) >= idle_ && started_ < thread_count()) {
      started_ += start_thread("keel-handler", [](void* self) { static_cast<UserThreads*>(self)->serve(); }, this);
    }
    if (started_ == 0) {
      lock.unlock();
      return task();
    }
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

 private:
  void serve() {
    const FloatMode mode(FloatMode::kFlush);
    for (;;) next()();
  }

  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    ++idle_;
    posted_.wait(lock, [&] { return !tasks_.empty(); });
    --idle_;
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
  int started_ = 0, idle_ = 0;
};

std::optional<Error> take(XLA_FFI_Error* error) {
  return error ? std::optional(std::unique_ptr<XLA_FFI_Error>(error)->error) : std::nullopt;
}

template <typename Function>
std::optional<Error> failure_of(const Function& function) {
  try {
    return function();
  } catch (...) {
    return current_error();
  }
}

}  // namespace

// It ends when the handler has returned and its future, if any, is set. After a failure that future may never be set,
// so it then ends with its last task, which may use the call's arrays until then.
class UserCall : public std::enable_shared_from_this<UserCall> {
 public:
  explicit UserCall(const Call& call) : packed_(call) {}

  XLA_FFI_Error* run(const Call& call, XLA_FFI_Handler* handler) {
    std::optional<Error> failure = failure_of([&] { return take(handler(call.frame())); });
    XLA_FFI_Future* future = std::exchange(call.frame()->future, nullptr);
    std::unique_lock lock(mutex_);
    if (!future && !failure && !failure_) {
      packed_.unpack_results();
      return nullptr;
    }
    completion_ = call.defer();
    settle(std::move(lock), std::move(failure));
    const auto then = [self = shared_from_this()](XLA_FFI_Error* error) { self->end_future(error); };
    if (XLA_FFI_Error* error = nullptr; future && !attach(future, then, error)) then(error);
    return nullptr;
  }

  void schedule(TaskFunction function, void* data) {
    {
      const std::lock_guard lock(mutex_);
      ++tasks_;
    }
    per_process<UserThreads>().post([self = shared_from_this(), function, data] {
      self->end_task(failure_of([=] { return function(data), std::optional<Error>(); }));
    });
  }

 private:
  void end_task(std::optional<Error> failure) {
    std::unique_lock lock(mutex_);
    --tasks_;
    settle(std::move(lock), std::move(failure));
  }

  void end_future(XLA_FFI_Error* error) {
    std::unique_lock lock(mutex_);
    future_is_set_ = true;
    settle(std::move(lock), take(error));
  }

  void settle(std::unique_lock<std::mutex> lock, std::optional<Error> failure) {
    if (!failure_) failure_ = std::move(failure);
    if (!completion_ || !(failure_ ? tasks_ == 0 : future_is_set_)) return;
    if (!failure_) packed_.unpack_results();
    const Completion complete = std::exchange(completion_, nullptr);
    failure = failure_;
    lock.unlock();
    complete(std::move(failure));
  }

  PackedArrays packed_;
  std::mutex mutex_;
  int tasks_ = 0;
  bool future_is_set_ = false;
  std::optional<Error> failure_;
  Completion completion_;
};

XLA_FFI_Error* call_users_handler(XLA_FFI_CallFrame* ffi) {
  Frame& frame = Frame::of(ffi);
  const auto call = frame.user_call = std::make_shared<UserCall>(Call(ffi));
  return call->run(Call(ffi), frame.next.instance->program.calls[frame.next.previous].users_handler);
}

void schedule_for_user(Frame& frame, TaskFunction function, void* data) { frame.user_call->schedule(function, data); }

}  // namespace keel
