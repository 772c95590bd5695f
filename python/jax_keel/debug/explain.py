"""Compiles a function as the device would, and reports what each stage made of it."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.bridge import tracing
from jax_keel.bridge.request import request
from jax_keel.debug import work
from jax_keel.debug.probes import naming
from jax_keel.debug.profiling import Profiler
from jax_keel.debug.report import Allocation, Decision, Fallback, Kernel, Report, Stage
from jax_keel.driver import artifacts, loading, session
from jax_keel.ir import decisions, ops
from jax_keel.ir.graph import Graph, Op, Source
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import main_of
from jax_keel.ir.stablehlo.reader import module_attributes, read
from jax_keel.machine.target import host_target
from jax_keel.passes.layout.ports import port_layouts
from jax_keel.plan.layout import Step
from jax_keel.plan.program import Space

# Trip counts, or None where one is not known.
Loops = tuple[int | None, ...]

# These move bits without computing on them.
_EXACT = (ops.Select, ops.BitcastConvert, ops.DynamicUpdateSlice, ops.Sort)


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """What Keel makes of `f(*args)`, under this thread's options and whatever the default device. It runs nothing.

    `f` may be jitted, also by `eqx.filter_jit` or `nnx.jit`, which is the way to give it static or donated arguments.
    """
    if not callable(f):
        raise TypeError(
            f"explain takes a function and its arguments, as in explain(f, x), but got a {type(f).__name__}."
        )
    if unwrapped := tracing.unwrap_library_jit(f, *args, **kwargs):
        return explain(unwrapped[0], *unwrapped[1])
    code, lowered = tracing.lower(f, *args, **kwargs)
    stopwatch = _Stopwatch()
    with mlir.opened(code) as parsed:
        partitions = module_attributes(parsed).get("mhlo.num_partitions", 1)
        arguments, results = port_layouts(main_of(parsed))
    local = session.localise(session.Bytecode(code, partitions, arguments + results))
    module = read(local.code)
    asked = request(module.attributes)
    # A fallback is something to report here, not to refuse; and probes are no part of the user's program.
    options = dataclasses.replace(asked.options, fallback="allow", check_nans=False)
    asked = dataclasses.replace(asked, options=options, modes=frozenset())
    compilation = session.Session(module, asked, host_target(), packs_ports=True)
    with decisions.recording() as declined:
        layout = session.plan(compilation, lambda stage, graph, _: stopwatch.note(stage.name, graph))
    stopwatch.note("memory", layout.graph)
    product = artifacts.assemble(layout, compilation.builds)
    stopwatch.note("build", layout.graph)
    program = loading.bind(product, asked, module.sources)
    stopwatch.note("load", layout.graph)
    leaves = tracing.flat_arguments(f, lowered, *args, **kwargs)
    steps = list(_steps(layout.steps, ()))
    sites = {step: site for site, (step, _, _) in enumerate(steps)}
    return Report(
        name=module.name,
        stages=stopwatch.stages,
        kernels=[_kernel(step, loops, waits, sites) for step, loops, waits in steps if not step.regions],
        fallbacks=[
            Fallback(name, str(source or Source()), reason, segment)
            for segment, op in enumerate(op for op in layout.graph.walk() if isinstance(op, ops.Fallback))
            for name, source, reason in op.reasons
        ],
        declined=list(
            dict.fromkeys(Decision(op.label, str(op.source or Source()), x.choice, x.reason) for op, x in declined)
        ),
        allocations=[
            Allocation(None if x.space is Space.ARENA else x.index, x.offset, x.size, x.first, x.last, repr(x.op))
            for x in layout.buffers
        ],
        scratch_bytes=program.temp_bytes,
        arena_bytes=layout.arena_bytes,
        live_bytes=layout.live_bytes,
        recomputed_bytes=layout.recomputed_bytes,
        swapped_bytes=layout.swapped_bytes,
        flops=_flops(layout.steps),
        _measure=Profiler(local, asked, module.devices, layout, program, list(_with_workers(layout.steps, 1)), leaves),
        _shows_stacks=options.stacks,
    )


class _Stopwatch:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.start = time.perf_counter()

    def note(self, name: str, graph: Graph) -> None:
        seconds = time.perf_counter() - self.start
        count = _count_ops(graph, {})
        self.stages.append(Stage(name, self.stages[-1].ops_after if self.stages else count, count, seconds))
        self.start = time.perf_counter()


def _count_ops(graph: Graph, known: dict[Graph, int]) -> int:
    """A call counts as the ops of its function."""
    if graph not in known:
        listed = [op for body in graph.bodies() for op in body.ops]
        known[graph] = sum(_count_ops(op.callee, known) if isinstance(op, ops.Call) else 1 for op in listed)
    return known[graph]


def _flops(steps: list[Step]) -> int:
    """A loop of unknown length counts once, and a `case` as its costliest branch."""
    return sum([max(map(_flops, x.regions)) * int(x.runs_or(1)) if x.regions else work.flops(x, {}) for x in steps])


def _with_workers(steps: list[Step], workers: int) -> Iterator[tuple[Step, int]]:
    """In the order of the program's sites."""
    for step in steps:
        yield step, workers
        for region in step.regions:
            yield from _with_workers(region, workers * step.workers)


def _steps(steps: list[Step], loops: Loops) -> Iterator[tuple[Step, Loops, list[Step]]]:
    """In the order of the program's sites, each with the loops round it and the steps that it waits for."""
    for step in steps:
        yield step, loops, [steps[position] for position in step.waits]
        own = (step.op.trip_count,) if isinstance(step.op, ops.While) else ()
        own = (step.op.count,) if isinstance(step.op, ops.Parallel) else own
        for region in step.regions:
            yield from _steps(region, loops + own)


def _kernel(step: Step, loops: Loops, waits: list[Step], sites: dict[Step, int]) -> Kernel:
    op = step.op
    fusion = op if isinstance(op, ops.Fusion) and not step.is_copy else None
    inside = list(op.regions[0].walk()) if fusion else []
    members = [x for body in op.regions[0].bodies() for x in body.ops] if fusion else [op]
    working = [x for x in members if not isinstance(x, (*ops.SOURCES, ops.StridedView, ops.Unpack))] or members or [op]
    # The leading op comes first, and then the costliest.
    ranked = sorted(working, key=lambda x: (x.source is not op.source, -x.flops))
    sources, lead = [x.source for x in working if x.source and x.source.file], op.source or Source()
    frame = lead.frames[0] if lead.frames else None
    return Kernel(
        site=sites[step],
        name="copy" if step.is_copy else op.label,
        family=fusion.family if fusion else "copy" if step.is_copy else "handler",
        ops=() if step.is_copy else tuple(x.label for x in working),
        sources=tuple(dict.fromkeys(map(str, sources))),
        scopes=tuple(dict.fromkeys(source.scope for source in sources if source.scope)),
        results=tuple(repr(place.value) for place in step.outputs),
        stream=step.stream,
        waits=tuple(sites[other] for other in waits),
        loops=loops,
        flops=work.flops(step, {}),
        bytes=work.bytes_moved(step),
        precision=tuple(dict.fromkeys(change for x in inside if (change := _precision_change(x)))),
        estimated_seconds=step.seconds,
        called=()
        if step.is_copy
        else tuple(dict.fromkeys(naming.name_of(x.label, x.source or Source()) for x in ranked)),
        libraries=tuple(dict.fromkeys(x.library for x in (lead, *sources) if x.library)),
        function=f"{frame.function.rpartition('<locals>.')[2]} in {frame.short_file}"
        if frame
        else "an unknown function",
        stack=naming.stack_of(lead),
    )


def _precision_change(op: Op) -> str | None:
    """Where floats are computed in another type than they are given in."""
    if not op.operands or isinstance(op, _EXACT) or not isinstance(op, (ops.Map, *ops.STRUCTURED)):
        return None
    given = op.operands[0].dtype
    if not given.is_float:
        return None
    if isinstance(op, ops.Convert):
        used = op.result.dtype
    else:
        used = arithmetic_type(op.accumulator.dtype if isinstance(op, ops.Combining) and op.accumulator else given)
    if not used.is_float or used is given:
        return None
    return f"{given} {'raised' if used.bits > given.bits else 'reduced'} to {used}"
