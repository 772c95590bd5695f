"""Gives each fusion its kernel, from the schedule of its family."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Hashable
from types import ModuleType

from jax_keel.analysis.hashing import operation
from jax_keel.codegen.families import nest
from jax_keel.codegen.shared import small_dots, small_scatters
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.costs import UNKNOWN_TRIPS
from jax_keel.machine.target import Target

# A loop in registers is taken to work as long as a kernel on this many elements.
_LOOP_WORK = 1e9


def schedule(
    graph: Graph,
    target: Target,
    *,
    threads: int = 1,
    generic: bool = False,
    started: Callable[[Kernel, float, float, int], None] | None = None,
) -> Graph:
    """Equal fusions share one kernel.

    So that building can begin, `started` is told of each new one, how often it runs at least and how often it is likely
    to, and how many are still to come.
    """
    runs, least_runs = _runs(graph, UNKNOWN_TRIPS), _runs(graph, 1)
    sharing = _sharing(graph, threads)
    twins: dict[Hashable, list[ops.Fusion]] = {}
    for fusion in runs:
        twins.setdefault(operation(fusion) if len(runs) > 1 else None, []).append(fusion)
    # Those that will want LLVM come first, so that it works while the others are written.
    pending = sorted(twins.values(), key=lambda same: _work(same[0]) * sum([runs[x] for x in same]))
    while pending:
        same = pending.pop()
        repeats = max([runs[x] for x in same])
        kernel = _kernel(same[0], target, generic, repeats, max([sharing[x] for x in same]))
        if started:
            started(kernel, sum([least_runs[x] for x in same]), sum([runs[x] for x in same]), len(pending))
        for fusion in same:
            fusion.scheduled, fusion.repeats = kernel, repeats
    return graph


def _work(fusion: ops.Fusion) -> float:
    """A guess, by the largest array."""
    if fusion.family == "registers" and any(isinstance(op, ops.While) for op in fusion.regions[0].ops):
        return _LOOP_WORK
    return max([x.size for x in (*fusion.operands, *fusion.results)], default=0)


def import_families() -> None:
    """Those that most programs need."""
    for name in ("contraction", "registers", "scatter"):
        _family(name)


def _family(name: str) -> ModuleType:
    # Importing them all would add 30 ms to a process's first eager op.
    return importlib.import_module(f"jax_keel.codegen.families.{name}")


def reschedule(graph: Graph, target: Target, threads: int = 1) -> Graph:
    """For the fusions that a pass has since changed or added. Each counts as often as it did, and so keeps its bits."""
    kernels: dict[Hashable, Kernel] = {}
    for fusion in (sharing := _sharing(graph, threads)):
        if fusion.scheduled is None:
            if (key := operation(fusion)) not in kernels:
                kernels[key] = _kernel(fusion, target, False, fusion.repeats, sharing[fusion])
            fusion.scheduled = kernels[key]
    return graph


def _kernel(fusion: ops.Fusion, target: Target, generic: bool, repeats: float, threads: int) -> Kernel:
    region = fusion.regions[0]
    packed = {region.parameters.index(op.operand) for op in region.ops if type(op) is ops.Unpack}
    if not packed:
        return _of_family(fusion, target, generic, repeats, threads)
    # Where an element lies in its byte follows from the extents, so the code serves no other shape. And an element's
    # address is not its byte's, so no result can overwrite the bytes in step.
    kernel = _of_family(fusion, target, False, repeats, threads)
    return dataclasses.replace(kernel, reuses=tuple([pair for pair in kernel.reuses if pair[1] not in packed]))


def _of_family(fusion: ops.Fusion, target: Target, generic: bool, repeats: float, threads: int) -> Kernel:
    if fusion.family == "nest":
        return nest.schedule(fusion, target, generic=generic, repeats=repeats)
    if fusion.family == "scatter" and generic and (shared := small_scatters.schedule(fusion, target)):
        return shared
    # In a loop even a few per cent repay code of its own.
    if fusion.family == "contraction" and repeats <= 1 and (shared := small_dots.schedule(fusion, target)):
        return shared
    options = {"threads": threads} if fusion.family in ("contraction", "scatter") else {}
    options |= {"generic": generic} if fusion.family == "cumulative" else {}
    kernel: Kernel = _family(fusion.family).schedule(fusion, target, **options)
    return kernel


def _sharing(graph: Graph, threads: int) -> dict[ops.Fusion, int]:
    """How many threads may share each fusion. The blocks of a parallel region divide them among themselves."""
    sharing: dict[ops.Fusion, int] = {}
    pending = [(graph, threads)]
    for body, count in pending:
        for op in body.ops:
            if isinstance(op, ops.Fusion):
                sharing[op] = count
            elif isinstance(op, ops.Control):
                pending += [(x, -(-count // op.count) if isinstance(op, ops.Parallel) else count) for x in op.regions]
    return sharing


def _runs(graph: Graph, unknown_trips: float) -> dict[ops.Fusion, float]:
    """How often each fusion runs in one launch."""
    runs: dict[ops.Fusion, float] = {}
    pending = [(graph, 1.0)]
    for body, count in pending:
        for op in body.ops:
            if isinstance(op, ops.Fusion):
                runs[op] = count
            elif isinstance(op, ops.Control):
                # A sunk step counts once, so that it gets the kernels, and the bits, that it would get by itself.
                trips = op.trips_or(unknown_trips) if isinstance(op, ops.While) and not op.atomic else 1
                trips = op.count if isinstance(op, ops.Parallel) else trips
                pending += [(region, min(count * trips, 1e15)) for region in op.regions]
    return runs
