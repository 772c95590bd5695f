"""Counts what the compiler does: the rules that fire, the stages that change the graph, the kernels and handlers."""

import ast
import collections
import contextlib
import functools
from pathlib import Path
from unittest import mock

import jax_keel
from jax_keel.analysis.hashing import frozen
from jax_keel.driver import session
from jax_keel.ir import rewrite
from jax_keel.ir.decisions import Declined

FAMILIES = "attention blank contraction cumulative nest registers scatter sort".split()
HANDLERS = "keel_argsort keel_concatenate keel_csr_product keel_draw keel_fft keel_gather_blocks".split()
# These act only under a debug mode, on several devices, with layouts, HLO passes or the fallback, or in `sink`.
IDLE_STAGES = """spmd hlo_transformations ports processes read instrument collectives buckets crossings partition
    sunk_loops""".split()
IDLE_RULES = {"rule call_the_runtime"}
IDLE_MODULES = {"distributed"}


def wanted():
    """What a long run must reach. Rules that are made without the decorator are added as sweeps meet them."""
    names = [f"stage {x.name}" for x in session.STAGES if x.name not in IDLE_STAGES]
    names += [f"family {name}" for name in FAMILIES] + [f"handler {name}" for name in HANDLERS]
    for path in (Path(jax_keel.__file__).parent / "passes").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if IDLE_MODULES.isdisjoint([*path.parts, path.stem]) else ():
            if any(ast.unparse(decorator).startswith("rule(") for decorator in getattr(node, "decorator_list", ())):
                names.append(f"rule {node.name}")
    return [*names, "budget met by another plan"]


def _outline(op):
    return op, op.name, *op.operands, *[inner for region in op.regions for inner in region.ops]


@contextlib.contextmanager
def counting():
    """Gives a Counter. It has a zero for each rule that was offered and did not fire."""
    counts, start_sweep, last = collections.Counter(), rewrite._Sweep.__init__, []

    def counted(function):
        plain = function.func if isinstance(function, functools.partial) else function
        name = f"rule {plain.__name__}"
        counts[name] += 0
        # A rule may also edit the op, and replace nothing.
        state = lambda op: (_outline(op), frozen(getattr(op, "__dict__", {})))

        def try_rule(op):
            before, replacement = state(op), function(op)
            counts[name] += not isinstance(replacement, Declined | None) or state(op) != before
            return replacement

        return try_rule

    def wrap(rules):
        return rewrite.Rules(tuple((kinds, counted(function)) for kinds, function in rules.entries))

    def start_counted_sweep(sweep, rules, merge, scalar_regions, on_entry):
        start_sweep(sweep, [*map(wrap, rules)], merge, scalar_regions, wrap(on_entry))

    def observe(stage, graph, _):
        stage, outline = stage.name, [_outline(op) for body in graph.bodies() for op in body.ops]
        if stage != "read" and (outline != last or stage == "schedule"):
            counts[f"stage {stage}"] += 1
        last[:] = outline
        for op, *_ in outline if stage == "schedule" else ():
            if op.name in ("fusion", "custom_call"):
                counts[f"family {op.family}" if op.name == "fusion" else f"handler {op.call_target_name}"] += 1

    with mock.patch.object(rewrite._Sweep, "__init__", start_counted_sweep), observing(observe):
        yield counts


@contextlib.contextmanager
def observing(observer):
    session.observers.append(observer)
    try:
        yield
    finally:
        session.observers.remove(observer)
