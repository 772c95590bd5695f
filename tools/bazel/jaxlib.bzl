"""The XLA FFI headers of the jaxlib that $PYTHON imports."""

_FIND = "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"

_BUILD = """
cc_library(
    name = "ffi_headers",
    hdrs = glob(["include/xla/ffi/api/*.h"]),
    includes = ["include"],
    visibility = ["//visibility:public"],
)
"""

def _implementation(context):
    python = context.os.environ.get("PYTHON", "python3")
    found = context.execute([python, "-c", _FIND])
    if found.return_code != 0:
        fail("%s has no jaxlib. Install it, or pass --repo_env=PYTHON=<a Python that has it>." % python)
    context.symlink(found.stdout.strip() + "/include", "include")
    context.file("BUILD", _BUILD)

jaxlib_headers = repository_rule(_implementation, environ = ["PYTHON"], local = True)
