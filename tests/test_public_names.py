"""What is public must keep working in every later release. These tables may grow, and never shrink."""

import dataclasses
import inspect
import subprocess
import sys

import pytest

import jax_keel
from jax_keel import config

FUNCTIONS = {
    "dump": "(directory, ops=None, runs=None, tensors=False)",
    "enable": "(*, as_cpu=False)",
    "explain": "(f, *args, **kwargs)",
    "extra_pass": "(function)",
    "jit": "(f, *, static_argnums=None, static_argnames=None, donate_argnums=None)",
    "monitor": "(callback, *, inputs=False)",
    "options": "(**overrides)",
    "plan_memory": "(buffers, *, seconds=0)",
    "sink": "(step, state, batches, *, sink_size=100, progress=False)",
    "summaries": "()",
    "summary": "(name, value)",
}
# Each with its base and its members.
CLASSES = {
    "Control": (tuple, "cur_loop epoch next_loop"),
    "Event": (object, "index inputs iteration op scope source value"),
    "FallbackWarning": (UserWarning, ""),
    "KeelError": (RuntimeError, ""),
    "Report": (
        object,
        "allocations arena_bytes declined fallbacks flops kernels live_bytes name profile recomputed_bytes save "
        "scratch_bytes stages swapped_bytes",
    ),
    "Sink": (object, "state steps"),
}


def test_these_are_all_the_public_names():
    assert sorted(jax_keel.__all__) == sorted([*FUNCTIONS, *CLASSES])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_signature(name):
    function = getattr(jax_keel, name)
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
    assert str(bare) == FUNCTIONS[name]
    assert function.__doc__


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_keeps_its_base_and_members(name):
    cls, (base, members) = getattr(jax_keel, name), CLASSES[name]
    assert issubclass(cls, base)
    assert {x for x in (*vars(cls), *inspect.get_annotations(cls)) if not x.startswith("_")} == set(members.split())


def test_options_and_variables_keep_their_names_and_defaults():
    options = {"fallback": "warn", "memory_budget": None, "check_nans": False, "save_graphs": None}
    assert dataclasses.asdict(config.Options()) == options | {"winograd": False, "stacks": False}
    assert dataclasses.asdict(config.Settings()) == {
        "cache_dir": None,
        "threads": None,
        "devices": None,
        "cpu": None,
        "as_cpu": False,
        "packed_weights": None,
    }


def test_importing_the_package_loads_neither_jax_nor_llvm():
    script = "import sys, jax_keel; assert not {'jax', 'llvmlite'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
