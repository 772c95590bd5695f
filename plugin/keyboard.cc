// Ctrl-C. Python only notes a signal, and acts on it between bytecodes, so a running launch would never hear of it.
#include "plugin/keyboard.h"

#include <Python.h>
#include <dlfcn.h>
#include <signal.h>

#include <atomic>

#include "plugin/host.h"
#include "xla_ffi/runtime/interrupt.h"

namespace keel {
namespace {

std::atomic<void (*)(int)> python_handler = nullptr;
std::atomic<bool> interrupts_launches = false;

void on_signal(int signal) {
  if (interrupts_launches) interrupt();
  python_handler.load()(signal);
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
  const PyGILState_STATE lock = PyGILState_Ensure();
  interrupts_launches = raises_keyboard_interrupt();
  sigaction(SIGINT, nullptr, &action);
  if (belongs_to_python(action)) {
    python_handler = action.sa_handler;
    action.sa_handler = on_signal;
    sigaction(SIGINT, &action, nullptr);
  }
  PyGILState_Release(lock);
}

}  // namespace keel
