"""One table holds all that Keel touches in JAX, and stock JAX does not notice that Keel is installed."""

import ast
import types
from pathlib import Path

import pytest

from jax_keel import bridge
from jax_keel.bridge import hooks
from support.processes import run

MODULES = sorted(Path(bridge.__file__).parent.glob("*.py"))


def private_uses(path):
    """Each "module:name" that the file takes from a private module of JAX's, and whether it assigns to it."""
    nodes, modules = list(ast.walk(ast.parse(path.read_text()))), {}
    for node in nodes:
        for alias in node.names if isinstance(node, ast.ImportFrom) and node.module.startswith("jax") else ():
            full = f"{node.module}.{alias.name}"
            if "._" in full and not full.startswith("jax_keel"):
                if isinstance(getattr(__import__(node.module, fromlist=[alias.name]), alias.name), types.ModuleType):
                    modules[alias.asname or alias.name] = full
                else:
                    yield f"{node.module}:{alias.name}", False
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield f"{modules[node.value.id]}:{node.attr}", isinstance(node.ctx, ast.Store)


@pytest.mark.parametrize("path", MODULES, ids=lambda path: path.name)
def test_the_table_lists_every_private_name_and_nothing_is_patched_past_it(path):
    listed = [*hooks.PATCHES, *[f"{module}:{x}" for module, names in hooks.NAMES.items() for x in names.split()]]
    heads = {f"{module}:{name.split('.')[0]}" for module, name in (x.split(":") for x in listed)}
    uses = set(private_uses(path))
    assert {name for name, _ in uses} <= heads
    assert {name for name, assigns in uses if assigns} <= {"jax._src.xla_bridge:_default_backend"}


def test_merely_installed_keel_starts_nothing_and_wraps_only_what_tells_it_that_it_is_named():
    source = """
        import sys, jax, jax.extend.backend, jax.extend.xla
        jax.extend.xla.register_hlo_module_transformation(lambda _: None, name="mine")
        jax.numpy.linalg.inv(jax.numpy.eye(2))
        assert "keel/" not in jax.jit(jax.numpy.sin).lower(1.0).as_text(debug_info=True).replace(sys.prefix, "")
        from jax_keel.bridge import hooks
        print(*jax.extend.backend.backends(), "jax_keel._native" in sys.modules, jax.config.jax_platforms)
        print(*sorted(path.split(":")[1] for path in hooks.applied))

        # It is all there as soon as it is named.
        exported = jax.export.export(jax.jit(jax.numpy.linalg.eigvalsh), platforms=["keel"])(jax.numpy.eye(2))
        with jax.default_device(jax.devices("keel")[0]):
            print(exported.call(jax.numpy.eye(2)).device, jax.default_backend())
    """
    assert run(source) == "cpu False None canonicalize_platform lower_jaxpr_to_module keel:0 cpu".split()


def test_a_missing_hook_disables_keel_and_leaves_stock_alone():
    source = """
        import jax, jax_keel
        del jax._src.export._export.call_exported_p
        print(jax.numpy.add(1, 2), jax_keel.bridge.hooks.applied)
        for select in (jax_keel.enable, lambda: jax_keel.enable(as_cpu=True), lambda: jax.devices("keel")):
            try:
                select()
            except RuntimeError as error:
                print("call_exported_p" in str(error))
    """
    assert run(source) == ["3", "set()", "True", "True", "True"]


def test_a_hook_whose_parameters_have_changed_counts_as_missing(monkeypatch):
    assert bridge.missing_hook() is None
    monkeypatch.setattr("jax._src.compiler._get_cache_key", lambda computation, options, backend: None)
    assert "_get_cache_key(options, backend, computation)" in bridge.missing_hook()
