// The end of the process. Keel serves every exit handler, and stops between the last of them and the interpreter's end.
#include <vector>

#include "plugin/python.h"

namespace keel {
namespace {

// Set by our own exit handler, which does not run if the module is first imported by another.
bool handlers_have_begun = false;
std::vector<py::handle> last_calls;

bool is_exiting() {
  return handlers_have_begun || !py::module_::import("threading").attr("main_thread")().attr("is_alive")().cast<bool>();
}

// `atexit` is also cleared in a child of `multiprocessing`, which goes on.
void shut_down() {
  if (!is_exiting()) return;
  host().unlocked(drain_launches);
  host().last_thread = std::this_thread::get_id();
  host().is_alive = false;
  for (const py::handle function : last_calls) function();
}

}  // namespace
}  // namespace keel

KEEL_BINDINGS(module) {
  using namespace keel;
  module.def("call_at_shutdown", [](py::object function) { last_calls.push_back(function.release()); });
  module.def("keep_for_ever", [](const py::handle& object) { object.inc_ref(); });
  // Handlers run last to first, so no handler of ours can follow those that were registered earlier. But `atexit` lets
  // go of their arguments only when all have run.
  const py::cpp_function handler([](py::handle) { handlers_have_begun = true; });
  py::module_::import("atexit").attr("register")(handler, py::capsule(&shut_down));
}
