"""Gives each fusion its kernel, from the schedule of its family."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Hashable

from jax_keel.codegen import elements, nest
from jax_keel.codegen.kernel import Kernel
from jax_keel.graph import ops
from jax_keel.graph.ir import Graph, Op
from jax_keel.graph.rewrite import frozen, structure
from jax_keel.graph.vocabulary import CONTROL, MAPS
from jax_keel.target import Target

# A nest with less than this share of a program's work is built for a short compile, and runs a tenth slower.
HOT_SHARE = 0.05
# Tiles do this many steps of a product in the time of one map on one element.
TILE_ADVANTAGE = 2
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
    works = [_work(fusions[0]) * sum([runs[fusion] for fusion in fusions]) for fusions in twins.values()]
    threshold = HOT_SHARE * sum(works)
    for fusions, work in zip(twins.values(), works, strict=True):
        if fusions[0].family == "nest":
            is_hot, repeats = work >= threshold, max([runs[fusion] for fusion in fusions])
            kernel = nest.schedule(fusions[0], target, generic=generic, is_hot=is_hot, repeats=repeats)
        elif fusions[0].family == "cumulative":
            from jax_keel.codegen import cumulative

            kernel = cumulative.schedule(fusions[0], target, generic=generic)
        else:
            # A family is the module of its name, imported by the first program that needs it.
            kernel = importlib.import_module(f"jax_keel.codegen.{fusions[0].family}").schedule(fusions[0], target)
        if started:
            started(kernel)
        for fusion in fusions:
            fusion.attributes["kernel"] = kernel
    return graph


def _runs(graph: Graph) -> dict[Op, float]:
    """How often each fusion runs in one launch."""
    runs: dict[Op, float] = {}
    pending = [(graph, 1.0)]
    for body, count in pending:
        for op in body.ops:
            if op.name == "fusion":
                runs[op] = count
            elif op.name in CONTROL:
                # A sunk step counts once, so that it gets the kernels, and the bits, that it would get by itself.
                is_loop = op.name == "while" and not op.attributes.get("atomic")
                trips = op.attributes.get("trip_count", UNKNOWN_TRIPS) if is_loop else 1
                pending += [(region, min(count * trips, 1e15)) for region in op.regions]
    return runs


def _work(fusion: Op) -> float:
    """In maps on one element, very roughly."""
    region = fusion.regions[0]
    if "roots" not in fusion.attributes:
        return len(region.ops)
    points = math.prod(ops.iteration_space(region.ops[fusion.roots[0]])[0])
    if fusion.family == "contraction":
        return points / TILE_ADVANTAGE
    maps = sum([elements.cost(op) for op in region.ops if op.name in MAPS])
    return max(points, *[result.size for op in region.ops for result in op.results if op.name in MAPS], 0) * (2 + maps)
