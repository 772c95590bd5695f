"""The levels that a graph passes through, and what must hold at each."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

from jax_keel.errors import KeelError
from jax_keel.ir import ops, regions
from jax_keel.ir.graph import PARAMETER, Control, Graph, Op, Value, types_of


class Level(enum.IntEnum):
    """docs/architecture.md says what each means."""

    GLOBAL = enum.auto()
    LOCAL = enum.auto()
    READ = enum.auto()
    INLINED = enum.auto()
    CANONICAL = enum.auto()
    NATIVE = enum.auto()
    ROUNDED = enum.auto()
    ENCODED = enum.auto()
    SELECTED = enum.auto()
    FUSED = enum.auto()
    SCHEDULED = enum.auto()
    ORDERED = enum.auto()


GLOBAL, LOCAL, READ, INLINED, CANONICAL, NATIVE, ROUNDED, ENCODED, SELECTED, FUSED, SCHEDULED, ORDERED = Level

# The first and the last level at which an op may stand outside a kernel. The first row that names its class holds.
_LIFETIMES: list[tuple[Any, Level, Level]] = [
    (ops.Call, READ, ORDERED),
    ((ops.If, ops.Collective), READ, INLINED),
    (ops.Foreign, READ, CANONICAL),
    (ops.Communication, INLINED, ENCODED),
    (ops.LinearAlgebra, READ, ENCODED),
    (ops.Dot, READ, ENCODED),
    (ops.Contraction, SELECTED, SELECTED),
    (ops.FUSABLE, READ, SELECTED),
    (ops.Fusion, NATIVE, ORDERED),
    (ops.Alias, SELECTED, ORDERED),
    ((ops.Callback, ops.Fallback, ops.Parallel), NATIVE, ORDERED),
    ((ops.Constant, ops.While, ops.Case, ops.Barrier, ops.CustomCall, ops.Probe), READ, ORDERED),
]
_IN_LOOP_NESTS = (*ops.FUSABLE, ops.Constant, ops.Unpack)
_IN_REGISTERS = (*ops.FUSABLE, ops.Constant, ops.While, ops.Case, ops.Barrier, ops.Elimination)

# From a level on, every op of these classes must be so.
_INVARIANTS: list[tuple[Level, Any, str, Callable[[Any], object]]] = [
    (CANONICAL, ops.CustomCall, "take row-major buffers", lambda op: op.operand_layouts is None),
    (NATIVE, ops.CustomCall, "be of the typed FFI", lambda op: op.api_version is None),
    (NATIVE, ops.STRUCTURED, "have a region of maps", lambda op: all(map(regions.is_elementwise, op.regions))),
    (SELECTED, (ops.Fold, ops.Cumulative), "have an accumulator", lambda op: op.accumulator),
    (SELECTED, ops.Contraction, "have a family", lambda op: op.family),
    (SCHEDULED, ops.Fusion, "have a kernel", lambda op: op.scheduled),
]


def _fault(op: Op, defined: set[Value], level: Level, allowed: tuple[type[Op], ...] | None) -> str | None:
    """`allowed` are the ops of the kernel or the scalar region that this one is in, if it is in one."""
    if not defined.issuperset(op.operands):
        return "reads a value that is not defined before it in its graph"
    if any(x in defined or x.producer is not op or x.index != index for index, x in enumerate(op.results)):
        return "appears twice, or does not own its results"
    if not op.has_effect and any(region.has_effect for region in op.regions):
        return "holds an effect, but is not marked as having one"
    if wrong := set(op.fields).symmetric_difference(getattr(op, "__dict__", ())):
        return f"must have exactly the attributes of its class, but differs in {', '.join(sorted(wrong))}"
    first, last = next((row[1:] for row in _LIFETIMES if isinstance(op, row[0])), (ORDERED, READ))
    if not (first <= level <= last if allowed is None else isinstance(op, allowed)):
        return f"is a {type(op).__name__}, which cannot be {'here' if allowed else f'at level {level.name}'}"
    if isinstance(op, ops.Call) and level > READ and (op.has_effect or ops.Call in map(type, op.callee.walk())):
        return "has stayed a call, though its function has an effect or calls of its own"
    if isinstance(op, ops.Fold) and op.blocks and level < SELECTED and allowed is None:
        return "has blocks before it is selected"
    if isinstance(op, ops.Barrier) and op.operands and level >= ORDERED and allowed is None:
        return "still has operands, though the order is settled"
    if level < CANONICAL:
        return None
    for start, kinds, duty, holds in _INVARIANTS:
        if level >= start and isinstance(op, kinds) and not holds(op):
            return f"must {duty} at level {level.name}"
    try:
        fits = op.infer() == types_of(op.results) and op.is_valid()
    except (IndexError, KeyError, TypeError, ValueError) as error:
        return f"is malformed ({error!r})"
    return None if fits else f"cannot make {op.results} from {op.operands} with {getattr(op, '__dict__', {})}"


def verify(graph: Graph, level: Level, stage: str = "a pass") -> None:
    """Raises KeelError at the first fault. Types are checked from CANONICAL on, since StableHLO allows more."""
    pending: list[tuple[Graph, tuple[type[Op], ...] | None]] = [(graph, None)]
    functions = {graph}
    while pending:
        graph, allowed = pending.pop()
        defined = set(graph.parameters)
        if len(defined) != len(graph.parameters) or any(x.producer is not PARAMETER for x in defined):
            raise KeelError(f"After {stage}, a graph's parameters are not all distinct parameters.")
        for op in graph.ops:
            if fault := _fault(op, defined, level, allowed):
                raise KeelError(f"After {stage}, {op!r} {fault}.")
            defined.update(op.results)
            inner = allowed
            if isinstance(op, ops.Fusion):
                inner = _IN_REGISTERS if isinstance(op, ops.RegisterFusion) else _IN_LOOP_NESTS
            elif level >= NATIVE and not isinstance(op, Control):
                inner = (ops.Map, ops.Constant)
            pending += [(region, inner) for region in op.regions]
            if isinstance(op, ops.Call) and op.callee not in functions:
                functions.add(op.callee)
                pending.append((op.callee, None))
        if not defined.issuperset(graph.results):
            raise KeelError(f"After {stage}, a graph returns a value that it does not define.")
