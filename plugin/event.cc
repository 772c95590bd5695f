#include "plugin/event.h"

#include <utility>

#include "plugin/api.h"
#include "plugin/host.h"
#include "xla_ffi/runtime/system.h"

namespace keel {

struct pjrt::Event {
  std::shared_ptr<Outcome> outcome;
};

namespace {

struct Process {};
pjrt::Event succeeded;

}  // namespace

Outcome::Outcome() : process_(&per_process<Process>()) {}

bool Outcome::is_orphan() const { return process_ != &per_process<Process>(); }

const Error* Outcome::error() const {
  static const Error orphaned(Code::kFailedPrecondition,
                              "This array was still being computed when the process forked. Call block_until_ready "
                              "before forking, or start processes with the 'spawn' method.");
  if (!known_.load(std::memory_order_acquire)) return &orphaned;
  return error_ ? &*error_ : nullptr;
}

void Outcome::set(std::optional<Error> error) {
  std::unique_lock lock(mutex_);
  // Only the text crosses PJRT, and the cause would keep a Python traceback alive.
  if (error) error_.emplace(error->code, error->what());
  known_.store(true, std::memory_order_release);
  const std::vector<Listener> listeners = std::move(listeners_);
  lock.unlock();
  condition_.notify_all();
  for (const Listener& listener : listeners) listener(this->error());
}

void Outcome::wait() {
  if (is_known()) return;
  host().unlocked([this] {
    std::unique_lock lock(mutex_);
    condition_.wait(lock, [this] { return known_.load(); });
  });
}

void Outcome::check() {
  wait();
  if (const Error* failure = error()) throw *failure;
}

void Outcome::listen(Listener listener) {
  if (!is_known()) {
    const std::lock_guard lock(mutex_);
    if (!known_) return listeners_.push_back(std::move(listener));
  }
  listener(error());
}

pjrt::Event* make_event(std::shared_ptr<Outcome> outcome) {
  return outcome ? pjrt::create<pjrt::Event>(pjrt::Event{std::move(outcome)}) : &succeeded;
}

void pjrt::define_events(Table& table) {
  table.define([](Event_Destroy& args) {
    if (args.event != &succeeded) destroy(args.event);
  });
  table.define([](Event_IsReady& args) { args.is_ready = !args.event->outcome || args.event->outcome->is_known(); });
  table.define([](Event_Error& args) {
    if (args.event->outcome) args.event->outcome->check();
  });
  table.define([](Event_Await& args) {
    if (args.event->outcome) args.event->outcome->check();
  });
  table.define([](Event_OnReady& args) {
    // The callback may destroy the event.
    const std::shared_ptr<Outcome> outcome = args.event->outcome;
    if (!outcome) return args.callback(nullptr, args.user_arg);
    outcome->listen([callback = args.callback, data = args.user_arg](const keel::Error* error) {
      callback(error ? make_error(*error) : nullptr, data);
    });
  });
}

}  // namespace keel
