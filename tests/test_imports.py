"""Imports point one way, so each layer can be read without those above it."""

import ast
from pathlib import Path

import pytest

import jax_keel

PACKAGE = Path(jax_keel.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))

# A part may import itself and the parts on earlier rows.
LAYERS = [
    {"forks"},
    {"errors", "config", "_native", "collector", "placement"},
    {"target", "disk_cache", "serialized"},
    {"graph", "bridge"},
    {"codegen"},
    {"plan"},
    {"passes", "graph_files"},
    {"handlers"},
    {"compiled"},
    {"loading"},
    {"session"},
    {"device", "sunk_arrays"},
    {"custom_call", "sunk_program"},
    {"loop_sink", "debug"},
    {"__init__"},
    {"__main__"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def part_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports(path):
    """Those inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.fixture(scope="module")
def edges():
    return [(path, name) for path in MODULES for name in imports(path)]


def test_every_part_has_a_layer():
    assert {part_of(path) for path in MODULES} == LEVELS.keys() - {"_native"}


def test_no_part_imports_one_above_or_beside_it(edges):
    wrong = []
    for path, name in edges:
        package, imported, *_ = *name.split("."), "__init__"
        if package == "jax_keel" and imported != part_of(path):
            if LEVELS.get(imported, LEVELS["__init__"]) >= LEVELS.get(part_of(path), len(LAYERS)):
                wrong.append(f"{path.relative_to(PACKAGE)} imports {name}")
    assert not wrong


def test_only_the_bridge_imports_jax_internals(edges):
    assert {part_of(path) for path, name in edges if name.startswith("jax._src")} == {"bridge"}
