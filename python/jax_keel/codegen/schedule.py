"""Gives each fusion its kernel, from the schedule of its family."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable

from jax_keel.analysis.hashing import frozen, structure
from jax_keel.codegen.families import nest
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph, Op
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.target import Target

# The guess for a loop without a trip count.
UNKNOWN_TRIPS = 100


def schedule(
    graph: Graph, target: Target, *, generic: bool = False, started: Callable[[Kernel], None] | None = None
) -> Graph:
    """Equal fusions share one kernel. `started` is told of each new one, so that building can begin."""
    runs = _runs(graph)
    twins: dict[Hashable, list[Op]] = {}
    for fusion in runs:
        key = (frozen(fusion.attributes), *map(structure, fusion.regions)) if len(runs) > 1 else None
        twins.setdefault(key, []).append(fusion)
    for fusions in twins.values():
        if fusions[0].family == "nest":
            repeats = max([runs[fusion] for fusion in fusions])
            kernel = nest.schedule(fusions[0], target, generic=generic, repeats=repeats)
        elif fusions[0].family == "cumulative":
            from jax_keel.codegen.families import cumulative

            kernel = cumulative.schedule(fusions[0], target, generic=generic)
        else:
            # A family is the module of its name, imported by the first program that needs it.
            kernel = importlib.import_module(f"jax_keel.codegen.{fusions[0].family}").schedule(fusions[0], target)
        if started:
            started(kernel)
        for fusion in fusions:
            fusion.kernel = kernel
    return graph


def _runs(graph: Graph) -> dict[Op, float]:
    """How often each fusion runs in one launch."""
    runs: dict[Op, float] = {}
    pending = [(graph, 1.0)]
    for body, count in pending:
        for op in body.ops:
            if isinstance(op, ops.Fusion):
                runs[op] = count
            elif isinstance(op, ops.Control):
                # A sunk step counts once, so that it gets the kernels, and the bits, that it would get by itself.
                is_loop = isinstance(op, ops.While) and not op.atomic
                trips = op.attributes.get("trip_count", UNKNOWN_TRIPS) if is_loop else 1
                pending += [(region, min(count * trips, 1e15)) for region in op.regions]
    return runs
