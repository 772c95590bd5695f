"""Shows every op's values to whoever listens at the time of the launch."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from jax_keel.bridge import context
from jax_keel.bridge.request import OBSERVE, OBSERVE_INPUTS, Request
from jax_keel.debug.probes import wiring
from jax_keel.ir import ops
from jax_keel.ir.dtypes import TOKEN
from jax_keel.ir.graph import Graph, Op, Source


@dataclass(frozen=True, eq=False)
class Event:
    """One result of one execution of an op. Its arrays are copies, and safe to keep."""

    # StableHLO's name, such as "dot_general"; for a custom call, its target.
    op: str
    # Such as "model.py:41".
    source: str
    # The path of `jax.named_scope` names, such as "encoder/attention".
    scope: str
    # The index from 0 of each enclosing loop, outermost first.
    iteration: tuple[int, ...]
    value: np.ndarray
    # Which of the op's results this is.
    index: int = 0
    # The op's operands, if they were asked for.
    inputs: tuple[np.ndarray, ...] | None = None


@dataclass(eq=False)
class Listener:
    on_event: Callable[[Event], object]
    wants_inputs: bool = False
    # Asked before anything is copied, with the op's name and scope.
    wants: Callable[[str, str], bool] = lambda op, scope: True
    # The launches that have begun.
    runs: int = 0
    thread: int = field(default_factory=threading.get_ident)


_listeners: list[Listener] = []


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    modes = context.current().modes | {OBSERVE_INPUTS if listener.wants_inputs else OBSERVE}
    _listeners.append(listener)
    try:
        with context.changed(modes=modes):
            yield
    finally:
        _listeners.remove(listener)


def _current_listeners() -> list[Listener]:
    """A launch that another thread runs for its caller cannot tell who that is, and speaks to all."""
    everyone = list(_listeners)
    return [listener for listener in everyone if listener.thread == threading.get_ident()] or everyone


def _begin_run(inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> None:
    for listener in _current_listeners():
        listener.runs += 1


def _tell(name: str, source: Source, depth: int, count: int, arrays: Sequence[np.ndarray], _: object) -> None:
    """`arrays` are `depth` counters, `count` results, and perhaps the operands."""
    iteration = tuple([int(counter) for counter in arrays[:depth]])
    for listener in _current_listeners():
        if listener.wants(name, source.scope):
            inputs = tuple([np.array(x) for x in arrays[depth + count :]]) if listener.wants_inputs else None
            # What a listener itself computes with JAX is not observed.
            with context.changed(modes=frozenset()):
                for index, value in enumerate(arrays[depth : depth + count]):
                    listener.on_event(Event(name, str(source), source.scope, iteration, np.array(value), index, inputs))


def add_observers(graph: Graph, observed: set[Op], request: Request) -> None:
    for body, counters in wiring.count_trips(graph).items():
        listed, body.ops = body.ops, []
        for op in listed:
            body.ops.append(op)
            results = [x for x in op.results if x.dtype is not TOKEN]
            if op not in observed or not results or isinstance(op, ops.Control) or _is_literal(op):
                continue
            tell = partial(_tell, op.label, op.source or Source(), len(counters), len(results))
            inputs = [x for x in op.operands if x.dtype is not TOKEN] if OBSERVE_INPUTS in request.modes else []
            body.ops.append(wiring.host_call(request.add_probe(tell), [*(x for _, x in counters), *results, *inputs]))
            body.ops[-1].source = op.source
    graph.ops.insert(0, wiring.host_call(request.add_probe(_begin_run), ()))
    wiring.settle(graph)


def _is_literal(op: Op) -> bool:
    return isinstance(op, ops.Constant) or ops.splat_value(op.results[0]) is not None
