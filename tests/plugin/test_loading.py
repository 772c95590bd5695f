"""PJRT's standard way in: a host loads the library by its path."""

import os
import shutil
import subprocess
from pathlib import Path

from jax_keel import _native
from support.processes import run

ROOT = Path(__file__).parents[2]
COMPUTE = """
x = jax.jit(lambda x: jax.pure_callback(abs, x, -2 * x))(jax.numpy.eye(2))
print(x.device, len(jax.devices()), jax.numpy.linalg.eigvalsh(x)[0], jax.devices("keel") == jax.devices())
"""
HOST = """
#include <dlfcn.h>
#include <cstdio>
#include "plugin/pjrt_calls.h"
using namespace keel::pjrt;

int main(int, char** paths) {
  void* library = dlopen(paths[1], RTLD_NOW);
  if (!library) return std::puts(dlerror()), 1;
  struct Api : Header { Api_Version version; Error* (*functions[kSlots])(void*); };
  const Api* api = reinterpret_cast<const Api* (*)()>(dlsym(library, "GetPjrtApi"))();
  Client_Create create{{{sizeof create}}};
  Error_Message text{{{sizeof text}}, api->functions[create.kSlot](&create)};
  api->functions[text.kSlot](&text);
  std::printf("%.*s", static_cast<int>(text.message.size), text.message.data);
}
"""


def test_the_variable_that_names_libraries_gives_a_working_platform():
    variables = {"PJRT_NAMES_AND_LIBRARY_PATHS": f"keel:{_native.__file__}", "JAX_KEEL_DEVICES": "2"}
    # JAX warns of every plugin that it does not know.
    assert run("import jax" + COMPUTE, quiet=False, JAX_PLATFORMS="keel", **variables) == ["keel:0", "2", "2.0", "True"]


def test_register_plugin_takes_any_name_and_a_number_of_devices():
    source = f"""import jax, jax._src.xla_bridge as backends
backends.register_plugin("mine", library_path={_native.__file__!r}, options={{"devices": 3}})"""
    assert run(source + COMPUTE, quiet=False) == ["keel:0", "3", "2.0", "True"]


def test_a_copy_of_the_library_says_which_one_to_load(tmp_path):
    source = "import jax, pytest\nwith pytest.raises(RuntimeError, match='python -m jax_keel'): jax.devices()"
    run(source, quiet=False, PJRT_NAMES_AND_LIBRARY_PATHS=f"keel:{shutil.copy(_native.__file__, tmp_path)}")


def test_a_host_without_python_is_told_that_it_needs_one(tmp_path):
    command = [os.environ.get("CXX", "c++"), "-std=c++20", f"-I{ROOT}", "-xc++", "-", "-o", tmp_path / "host", "-ldl"]
    subprocess.run(command, input=HOST, text=True, check=True)
    assert "runs no Python interpreter" in subprocess.check_output([tmp_path / "host", _native.__file__], text=True)
