// Ctrl-C. Python only notes a signal, and acts on it between bytecodes, so a running launch would never hear of it.
#include "plugin/keyboard.h"

#include <dlfcn.h>
#include <signal.h>

#include <atomic>
#include <chrono>
#include <exception>

#include "plugin/python.h"
#include "xla_ffi/runtime/interrupt.h"
#include "xla_ffi/runtime/tuning.h"

namespace keel {
namespace {

std::atomic<void (*)(int)> python_handler = nullptr;
std::atomic<bool> interrupts_launches = false;

// A held interrupt is a running timer that will send SIGINT. Whoever stops it must deliver it, or start it again.
struct Hold {
  // False if there is no timer. Both are safe in a signal handler.
  bool start(std::chrono::nanoseconds delay) { return has_timer && set_interrupt_timer(delay); }
  bool stop() { return has_timer && set_interrupt_timer({}) > std::chrono::nanoseconds(0); }

  std::atomic<bool> is_shielded = false, is_held = false, has_timer = false;
  // These are the main thread's alone.
  bool is_in_call = false, awaits_python = false;
  // Held since an earlier call. A loop of nothing but such calls leaves the timer no gap to end in.
  bool is_overdue = false;
} hold;

void make_timer() {
  // A child of fork inherits no timer.
  [[maybe_unused]] static const int forgets = pthread_atfork(
      nullptr, nullptr, [] { hold.is_in_call = hold.is_shielded = hold.is_held = hold.has_timer = false; });
  hold.has_timer = make_interrupt_timer();
}

// Only that one gets KeyboardInterrupt.
bool is_main_thread() {
  thread_local const bool is_main = is_first_thread();
  return is_main;
}

void on_signal(int signal) {
  if (interrupts_launches) interrupt();
  if (hold.is_held.exchange(false)) {
    hold.stop();
  } else if (interrupts_launches && hold.is_shielded && hold.start(tuning::kInterruptGrace)) {
    hold.is_held = true;
    return;
  }
  python_handler.load()(signal);
}

// Python runs this when the call has returned, just after it has looked for signals. So one that is raised here is
// seen at the next such place, when the results have been stored.
int after_call(void*) {
  hold.awaits_python = false;
  if (hold.is_in_call) return 0;
  hold.is_shielded = false;
  if (!hold.is_held || !hold.stop()) return 0;
  if (hold.is_overdue) {
    hold.is_held = false;
    PyErr_SetInterrupt();
  } else {
    hold.start(tuning::kInterruptDelay);
  }
  return 0;
}

// Another library's handler may itself call ours, so only the interpreter's own is wrapped.
bool belongs_to_python(const struct sigaction& action) {
  Dl_info handler, python;
  return !(action.sa_flags & SA_SIGINFO) && dladdr(reinterpret_cast<void*>(action.sa_handler), &handler) &&
         dladdr(reinterpret_cast<void*>(&PyErr_CheckSignals), &python) && handler.dli_fbase == python.dli_fbase;
}

bool raises_keyboard_interrupt() {
  PyObject* module = PyImport_ImportModule("_signal");
  PyObject* installed = module ? PyObject_CallMethod(module, "getsignal", "i", SIGINT) : nullptr;
  PyObject* standard = installed ? PyObject_GetAttrString(module, "default_int_handler") : nullptr;
  const bool same = standard && installed == standard;
  for (PyObject* object : {module, installed, standard}) Py_XDECREF(object);
  PyErr_Clear();
  return same;
}

}  // namespace

// `signal.signal` always replaces our handler. So while ours is there, Python's is the one that we looked at.
void arm_keyboard_interrupt() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  if (action.sa_handler == on_signal || action.sa_handler == SIG_IGN || action.sa_handler == SIG_DFL) return;
  if ((action.sa_handler != python_handler && !belongs_to_python(action)) || !host().is_alive) return;
  const Locked lock;
  interrupts_launches = raises_keyboard_interrupt();
  sigaction(SIGINT, nullptr, &action);
  if (belongs_to_python(action)) {
    python_handler = action.sa_handler;
    action.sa_handler = on_signal;
    sigaction(SIGINT, &action, nullptr);
  }
}

InterruptShield::InterruptShield() {
  if (!is_main_thread() || hold.is_in_call) return;
  arm_keyboard_interrupt();
  if (!hold.has_timer) make_timer();
  is_outermost_ = hold.is_in_call = hold.is_shielded = true;
  hold.is_overdue = hold.is_held && hold.stop() && hold.start(tuning::kInterruptGrace);
}

// The shield lasts while jaxlib takes the interpreter's lock again and wraps the results.
InterruptShield::~InterruptShield() {
  if (!is_outermost_) return;
  hold.is_in_call = false;
  const bool lasts = !std::uncaught_exceptions() && host().is_alive &&
                     (hold.awaits_python || (hold.awaits_python = Py_AddPendingCall(after_call, nullptr) == 0));
  if (lasts) return;
  hold.is_shielded = false;
  release_held_interrupt();
}

void release_held_interrupt() {
  if (!hold.is_held || hold.is_shielded || !is_main_thread() || !hold.stop()) return;
  hold.is_held = false;
  python_handler.load()(SIGINT);
}

}  // namespace keel
