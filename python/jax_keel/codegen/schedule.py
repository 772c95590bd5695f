"""Gives each fusion its kernel, from the schedule of its family."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Hashable

from jax_keel.codegen import nest
from jax_keel.codegen.kernel import Kernel
from jax_keel.graph.ir import Graph, Op
from jax_keel.graph.rewrite import frozen, structure
from jax_keel.target import Target


def _schedule_one(fusion: Op, target: Target, generic: bool) -> Kernel:
    if fusion.family == "nest":
        return nest.schedule(fusion, target, generic=generic)
    # A family is the module of its name, imported by the first program that needs it.
    family = importlib.import_module(f"jax_keel.codegen.{fusion.family}")
    kernel: Kernel = family.schedule(fusion, target)
    return kernel


def schedule(
    graph: Graph, target: Target, *, generic: bool = False, started: Callable[[Kernel], None] | None = None
) -> Graph:
    """Equal fusions share one kernel. `started` is told of each new one, so that building can begin."""
    kernels: dict[Hashable, Kernel] = {}
    fusions = [op for body in graph.bodies() for op in body.ops if op.name == "fusion"]
    for fusion in fusions:
        key = (frozen(fusion.attributes), *map(structure, fusion.regions)) if len(fusions) > 1 else None
        if key not in kernels:
            kernels[key] = _schedule_one(fusion, target, generic)
            if started:
                started(kernels[key])
        fusion.attributes["kernel"] = kernels[key]
    return graph
