"""Gathers what Keel cannot run into the fewest segments for stock XLA:CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from jax_keel.config import Options
from jax_keel.errors import FallbackWarning, KeelError
from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import TOKEN
from jax_keel.ir.editing import needed_for, rebind, receive, remove_dead, set_results, take_over
from jax_keel.ir.graph import Graph, Op, Source, Value
from jax_keel.ir.stablehlo.writer import write

_PYTHON_CALLBACKS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")
# These read XLA's own execution context, which only stock XLA provides.
_STOCK_ONLY = ("xla_buffer_python_cpu_callback",)

_warned: set[str] = set()


def partition(graph: Graph, options: Options, is_known: Callable[[str], bool]) -> Graph:
    """`is_known` says whether the runtime can call the FFI target of that name."""
    for body in graph.bodies():
        body.ops = list(map(_bind_callback, body.ops))
        foreign = {op: why for op in body.ops if (why := _obstacle(op, is_known))}
        for op, why in foreign.items():
            # A segment runs alone on one stock device, where these would give wrong values.
            if any(map(_needs_all_devices, Graph(ops=[op]).walk())):
                raise KeelError(f"Keel cannot run {op!r} on several devices. Run the program on one.")
            if options.fallback == "error":
                raise KeelError(
                    f'Keel cannot run {op.label} at {op.source or Source()}: {why}, and fallback is "error". '
                    'Set fallback to "warn" or "allow" to run it on stock XLA:CPU.'
                )
            report_fallback(op.label, options, op.source)
        if foreign:
            _make_segments(body, foreign)
    return graph


def report_fallback(kind: str, options: Options, source: Source | None = None) -> None:
    if options.fallback == "warn" and kind not in _warned:
        _warned.add(kind)
        place = f" at {source}" if source and source.file else ""
        message = f'{kind}{place} runs on stock XLA:CPU, not on Keel. Set fallback to "allow" to hide this warning.'
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _needs_all_devices(op: Op) -> bool:
    """By name, since a collective with an unfamiliar attribute is read as `Unknown`."""
    return issubclass(Op.named.get(op.name, Op), ops.Collective) or op.name.startswith("sdy.")


def _bind_callback(op: Op) -> Op:
    if not isinstance(op, ops.CustomCall) or op.call_target_name not in _PYTHON_CALLBACKS:
        return op
    number = int(op.backend_config["index"])
    return take_over(op, ops.Callback(op.operands, (), has_effect=op.has_effect, updates=op.updates, number=number))


def _obstacle(op: Op, is_known: Callable[[str], bool]) -> str | None:
    """Why Keel cannot run this op, if it cannot."""
    if isinstance(op, ops.Foreign):
        return "Keel has no kernel for it"
    if isinstance(op, ops.STRUCTURED) and not all(map(regions.is_elementwise, op.regions)):
        return "its function does more than scalar arithmetic"
    if not isinstance(op, ops.CustomCall):
        return None
    if op.api_version is not None:
        return "it does not use XLA's typed FFI"
    if op.call_target_name in _STOCK_ONLY or not is_known(op.call_target_name):
        return 'it has no stateless FFI handler registered for "cpu" or "keel"'
    return None


def _make_segments(graph: Graph, foreign: dict[Op, str]) -> None:
    """Keel and stock take turns, Keel the even ones, and each op runs in its side's earliest possible turn."""
    turns: dict[Op, int] = {}
    by_turn: dict[int, list[Op]] = {}
    last_effect = 0
    for op in graph.ops:
        turn = max([last_effect if op.has_effect else 0, *[turns.get(x.producer, 0) for x in op.operands]])
        turn = turns[op] = turn + (turn % 2 != (op in foreign))
        by_turn.setdefault(turn, []).append(op)
        if op.has_effect:
            last_effect = turn
    escaping = {x for op in graph.ops for x in op.operands if turns.get(x.producer) != turns[op]} | {*graph.results}
    graph.ops = []
    for turn, members in sorted(by_turn.items()):
        results = [x for op in members for x in op.results if x in escaping]
        graph.ops += [_segment(members, results, foreign)] if turn % 2 else members
    remove_dead(graph)


def _segment(members: list[Op], results: list[Value], foreign: dict[Op, str]) -> Op:
    """The call takes over `results`. The segment returns no tokens, and the call has empty results in their place."""
    inside = set(members)
    inputs = list(dict.fromkeys(x for op in members for x in op.operands if x.producer not in inside))
    parameters, stand_ins = receive([Value(*x.type) for x in inputs], inputs)
    replaced = dict(zip(inputs, stand_ins.values(), strict=True))
    segment = rebind(Graph(ops=members), parameters, replaced, [x for x in results if x.dtype is not TOKEN])
    reasons = tuple((op.label, op.source, foreign[op]) for op in members)
    text, source = write(segment, "fallback"), members[0].source
    call = ops.Fallback(needed_for(inputs), (), [], source, segment.has_effect, text=text, reasons=reasons)
    set_results(call, results)
    return call
