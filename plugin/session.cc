// Finds the compiler for a host that has loaded the plugin by its path, as PJRT's hosts do.
#include "plugin/python.h"

namespace keel {

int join_session() {
  if (!&Py_IsInitialized || !Py_IsInitialized()) {
    throw Error(Code::kFailedPrecondition,
                "Keel's compiler is written in Python, but this process runs no Python interpreter. Load the plugin "
                "from Python, or start an interpreter that can import jax_keel before creating the client.");
  }
  const int devices =
      call_python([] { return py::module_::import("jax_keel.api.device").attr("connect")().cast<int>(); });
  if (!host().compile) {
    throw Error(Code::kFailedPrecondition,
                "This library is not the one of the installed jax_keel package. Load the one whose path "
                "`python -m jax_keel` prints.");
  }
  return devices;
}

}  // namespace keel
