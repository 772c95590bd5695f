// Ctrl-C. Python only notes a signal, and acts on it between bytecodes, so a running launch would never hear of it.
#include "plugin/keyboard.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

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
  bool start(std::chrono::nanoseconds delay, itimerspec* before = nullptr) {
    const itimerspec once = {{}, {delay / std::chrono::seconds(1), delay.count() % std::nano::den}};
    return has_timer && timer_settime(timer, 0, &once, before) == 0;
  }

  bool stop() {
    itimerspec before;
    return start({}, &before) && (before.it_value.tv_sec || before.it_value.tv_nsec);
  }

  std::atomic<bool> is_shielded = false, is_held = false, has_timer = false;
  timer_t timer;
} hold;

void make_timer() {
  // A child of fork inherits no timer.
  [[maybe_unused]] static const int forgets =
      pthread_atfork(nullptr, nullptr, [] { hold.is_shielded = hold.is_held = hold.has_timer = false; });
  sigevent event = {};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = SIGINT;
  hold.has_timer = timer_create(CLOCK_MONOTONIC, &event, &hold.timer) == 0;
}

// Only that one gets KeyboardInterrupt.
bool is_main_thread() {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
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

// Python makes pending calls where it looks for signals, but afterwards. So this one is seen at the next such place.
int raise_next_time(void*) {
  PyErr_SetInterrupt();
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
  if (!is_main_thread() || hold.is_shielded) return;
  arm_keyboard_interrupt();
  if (!hold.has_timer) make_timer();
  is_outermost_ = hold.is_shielded = true;
  was_held_ = hold.is_held && hold.stop() && hold.start(tuning::kInterruptGrace);
}

InterruptShield::~InterruptShield() {
  if (!is_outermost_) return;
  hold.is_shielded = false;
  if (std::uncaught_exceptions()) release_held_interrupt();
  if (!hold.is_held || !hold.stop()) return;
  // A loop of nothing but such calls leaves the timer no gap to end in.
  if (was_held_ && Py_AddPendingCall(raise_next_time, nullptr) == 0) {
    hold.is_held = false;
  } else {
    hold.start(tuning::kInterruptDelay);
  }
}

void release_held_interrupt() {
  if (!hold.is_held || hold.is_shielded || !is_main_thread() || !hold.stop()) return;
  hold.is_held = false;
  python_handler.load()(SIGINT);
}

}  // namespace keel
