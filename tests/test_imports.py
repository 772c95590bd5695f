"""Imports point one way, so each room can be read without those above it."""

import ast
import graphlib
from pathlib import Path
from typing import NamedTuple

import pytest

import jax_keel

PACKAGE = Path(jax_keel.__file__).parent

# A module belongs to the longest name here that it starts with, and may import those on its row and earlier ones.
LAYERS = [
    ["errors", "config", "_native", "driver.forks"],
    ["machine"],
    ["ir", "bridge"],
    ["analysis"],
    ["passes", "codegen"],
    ["plan"],
    # The session runs these two.
    ["debug.probes", "debug.graph_files"],
    ["driver"],
    ["api", "debug"],
    ["", "__main__"],
]
LEVELS = {room: level for level, rooms in enumerate(LAYERS) for room in rooms}

# What a function may import, with the milliseconds of CPU time that it spares a process that does not need it.
# Each was imported after jax and what Keel would have loaded by then. The compiler itself takes 200.
DEFERRED = {
    # JAX imports the device in every process, whether Keel is used or not.
    "api.device": 13,
    "_native": 1,
    "bridge.lowering": 7,
    "driver.pjrt": 200,
    # A first eager op needs none of these.
    "bridge.stock": 41,
    "bridge.wire": 41,
    "passes.distributed.spmd": 5,
    "plan.budget": 4,
    "debug.probes": 9,
    "llvmlite.binding": 49,
    "tqdm.auto": 10,
}
# These import what may be missing, in order to say so.
DIAGNOSING = {"__main__", "bridge", "bridge.backends", "bridge.lowering"}


class Import(NamedTuple):
    importer: str
    module: str
    is_own: bool
    is_deferred: bool


def name_of(path):
    return ".".join(part for part in path.relative_to(PACKAGE).with_suffix("").parts if part != "__init__")


MODULES = {name_of(path): path for path in sorted(PACKAGE.rglob("*.py"))}


def imports(importer, node, is_deferred=False):
    """Those that run. What only annotations need is left out."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        assert not getattr(node, "level", 0), f"{importer} has a relative import"
        for alias in node.names:
            full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if not (is_own := full.split(".")[0] == "jax_keel"):
                yield Import(importer, getattr(node, "module", full), is_own, is_deferred)
            else:
                name = full.partition(".")[2]
                is_module = name in MODULES or name == "_native"
                yield Import(importer, name if is_module else name.rpartition(".")[0], is_own, is_deferred)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(importer, child, is_deferred or isinstance(node, ast.FunctionDef))


def room_of(module):
    return max((room for room in LEVELS if f"{module}.".startswith(f"{room}.")), key=len)


@pytest.fixture(scope="module")
def edges():
    return [x for name, path in MODULES.items() for x in imports(name, ast.parse(path.read_text()))]


def test_the_root_holds_few_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 6


def test_no_room_imports_one_above_it(edges):
    assert not [x for x in edges if x.is_own and LEVELS[room_of(x.module)] > LEVELS[room_of(x.importer)]]


def test_passes_and_codegen_do_not_know_each_other(edges):
    assert not [x for x in edges if x.is_own and {room_of(x.module), room_of(x.importer)} == {"passes", "codegen"}]


def test_there_is_no_cycle(edges):
    order = graphlib.TopologicalSorter()
    for x in edges:
        if x.is_own and x.module != x.importer:
            order.add(x.importer, x.module)
    assert set(order.static_order()) >= {"ir.graph", "driver.session"}


def test_a_function_imports_only_what_is_worth_deferring(edges):
    assert not [x for x in edges if x.is_deferred and x.module not in DEFERRED and x.importer not in DIAGNOSING]


def test_only_the_bridge_imports_jax_internals(edges):
    assert {room_of(x.importer) for x in edges if x.module.startswith("jax._src")} == {"bridge"}
