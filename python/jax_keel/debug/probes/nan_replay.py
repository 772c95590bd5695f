"""Explains a NaN by running the program again from the same inputs, with recorded callback results and no effects.

The first replay finds the stamp of the NaN (see `provenance.py`). Each further one stops by the op of a stamp.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from jax_keel.bridge.request import Request
from jax_keel.config import Options
from jax_keel.debug.probes import naming, wiring
from jax_keel.debug.probes.provenance import INFINITE, NONE, Provenance, can_be_nan, is_nan, least
from jax_keel.debug.probes.statistics import statistics
from jax_keel.ir import ops
from jax_keel.ir.dtypes import I64, TOKEN
from jax_keel.ir.editing import take_over
from jax_keel.ir.graph import Graph, Op, Source, Value

Arrays = Sequence[np.ndarray]
Compiler = Callable[[Graph, Request], Callable[[list[np.ndarray]], list[np.ndarray]]]
# For each of `unrepeatable_ops`, by position: its results, each time it ran.
Log = dict[int, list[list[np.ndarray]]]

ELSEWHERE = "another device"


def is_emission(op: Op) -> bool:
    """Whether this is the call by which a sunk step hands over its output."""
    return ops.is_call_of(op, "keel_emit")


def checked_values(graph: Graph) -> list[tuple[str, Value]]:
    """Each value that must hold no NaN, with what the user calls it."""
    emissions = [op for op in graph.ops if is_emission(op)]
    results = [x for x in graph.results if x.dtype is not TOKEN]
    named = [("the step's state" if emissions else f"result {n}", x) for n, x in enumerate(results)]
    named += [("the step's output", x) for op in emissions for x in op.operands]
    return [(name, x) for name, x in named if can_be_nan(x)]


def unrepeatable_ops(graph: Graph) -> list[Op]:
    return [
        op
        for body in graph.bodies()
        for op in body.ops
        if isinstance(op, (ops.Collective, ops.Rng))
        or (isinstance(op, ops.CustomCall) and (op.has_effect or "_python_" in op.call_target_name))
    ]


@dataclass
class Finding:
    """One execution of an op. Operands that are no floats have shadows too, so that the lists match."""

    label: str
    source: Source
    kind: type[Op]
    trips: list[tuple[Source, int]] = dataclasses.field(default_factory=list)
    operands: Arrays = ()
    shadows: Arrays = ()
    result_shadow: np.ndarray | None = None
    # What the JAX function that the op belongs to was given, where that says more than the op's own operands.
    inputs: Arrays | None = None


@dataclass
class Replay:
    graph: Graph
    request: Request
    compile_graph: Compiler
    is_step: bool

    def explain(self, arguments: Arrays, log: Log, step: int | None) -> str:
        names, stacks = [name for name, _ in checked_values(self.graph)], self.request.options.stacks
        stamps, _ = self._run(arguments, log, None)
        stamp = min(stamps)
        if stamp > NONE:
            return "A NaN reached a result, but did not recur in a replay. It may hang on the last bit of a rounding."
        opening = f"A NaN reached {names[stamps.index(stamp)]}."
        if stamp >= INFINITE:
            return f"{opening} It is a constant of the program."
        if stamp < len(arguments):
            return f"{opening} It was already in {self._argument(stamp, arguments)}."
        finding = self._run(arguments, log, stamp)[1]
        assert finding is not None
        if issubclass(finding.kind, ops.Collective) and all(np.isfinite(x).all() for x in finding.operands):
            return f"{opening} It came from {ELSEWHERE}, through {describe(finding, step, stacks)}"
        lines = [f"{opening} It was first made by {describe(finding, step, stacks)}"]
        if (cause := _infinite_cause(finding, stamp)) is not None:
            if cause < len(arguments):
                lines.append(f"An infinity led to it, which was already in {self._argument(cause, arguments)}.")
            elif (earlier := self._run(arguments, log, cause)[1]) is not None:
                lines.append(f"An infinity led to it, which was first made by {describe(earlier, step, stacks)}")
        return "\n".join(lines)

    def _argument(self, position: int, arguments: Arrays) -> str:
        tokens = sum(x.dtype is TOKEN for x in self.graph.parameters[:position])
        name = "the step's state or a constant" if self.is_step else f"argument {position - tokens}"
        return f"{name} ({_summary(arguments[position])})"

    def _run(self, arguments: Arrays, log: Log, wanted: int | None) -> tuple[list[int], Finding | None]:
        """The least stamp of a NaN in each checked value (above NONE if it has none), or the wanted stamp's op."""
        graph, request = self.graph.copy(), Request(Options(fallback="allow"))
        checked = checked_values(graph)
        originals: dict[Op, Op] = {}
        sites = {op: site for site, op in enumerate(unrepeatable_ops(graph))}
        for body in graph.bodies():
            for position, op in enumerate(body.ops):
                if op in sites:
                    # It keeps its operands, so that a NaN is traced through it.
                    recall = request.add_probe(partial(_recall, iter(log.get(sites[op], ()))))
                    body.ops[position] = take_over(op, wiring.host_call(recall, op.operands))
                    originals[body.ops[position]] = op
        counters = wiring.count_trips(graph)
        provenance = Provenance(graph)
        graph.results = [
            least(ops.select(is_nan(x), provenance.shadow(x), ops.splat(NONE + 1, I64, x.shape))) for _, x in checked
        ]
        finding = None
        if wanted is not None:
            op, body, stamp = provenance.sites[wanted % provenance.period]
            original = originals.get(op, op)
            finding = Finding(original.label, op.source or Source(), type(original))
            loops = [loop.source or Source() for loop, _ in counters[body]]
            operands = [x for x in op.operands if x.dtype is not TOKEN]
            # JAX marks a failure, such as a factorisation's, by choosing a NaN.
            inputs = list(filter(can_be_nan, naming.call_inputs(op)[0])) if isinstance(op, ops.Select) else None
            shown = [*(x for _, x in counters[body]), *operands, *map(provenance.shadow, (*operands, op.results[0]))]
            probe = request.add_probe(partial(_note, finding, loops, len(shown), inputs is not None))
            shown += inputs or ()
            is_now = ops.compare("EQ", stamp, ops.constant(wanted, I64))
            # Only what leads to the op is compiled then.
            graph.results = []
            body.ops.insert(body.ops.index(op) + 1, wiring.host_call_if(is_now, probe, shown))
        wiring.settle(graph)
        return [int(stamp) for stamp in self.compile_graph(graph, request)(list(arguments))], finding


def _recall(recorded: Iterator[list[np.ndarray]], inputs: Arrays, outputs: Arrays) -> None:
    """A replay that has taken another path than the run finds no record, and goes on with zeros."""
    for output, value in zip(outputs, next(recorded, [0] * len(outputs)), strict=True):
        output[...] = value


def _note(finding: Finding, loops: list[Source], count: int, has_inputs: bool, inputs: Arrays, outputs: Arrays) -> None:
    """The first `count` are the counters, the operands, their shadows and the result's."""
    finding.inputs = [np.array(x) for x in inputs[count:]] if has_inputs else None
    finding.trips = [(loop, int(counter)) for loop, counter in zip(loops, inputs, strict=False)]
    *arrays, finding.result_shadow = (np.array(x) for x in inputs[len(loops) : count])
    finding.operands, finding.shadows = arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :]


def _infinite_cause(finding: Finding, stamp: int) -> int | None:
    """The stamp of the first infinity among the elements from which the op made its NaNs."""
    earliest, result = NONE, finding.result_shadow
    for shadow in finding.shadows:
        if issubclass(finding.kind, ops.Map) and result is not None and shadow.shape == result.shape:
            shadow = shadow[result == stamp]
        earliest = min(earliest, int(shadow[shadow >= INFINITE].min(initial=NONE)))
    return None if earliest == NONE else earliest - INFINITE


def _summary(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}: {statistics(array)}"


def describe(finding: Finding, step: int | None, with_stack: bool) -> str:
    source, label = finding.source, finding.label
    place = name = naming.name_of(label, source)
    if name != label and finding.inputs is None:
        place += f" (in its {label})"
    place += f" at {naming.place_of(source)}" + (f" in {source.scope}" if source.scope else "")
    trips = [] if step is None else [f"iteration {step} of this launch of the sunk loop"]
    trips += [f"iteration {index} of the loop at {naming.place_of(loop)}" for loop, index in finding.trips]
    shown = finding.operands if finding.inputs is None else finding.inputs
    lines = [f"operand {position}: {_summary(x)}" for position, x in enumerate(shown)]
    lines += naming.stack_of(source) if with_stack else ()
    return "\n  ".join([", in ".join((place, *trips)) + ".", *lines])
