"""Stops a launch at the first NaN that is made, whatever would become of it.

The unit is one call of a JAX function. Many of those compute both sides of a `where`, and a NaN that they mask
themselves is none of the user's. A cheap test in the program finds a NaN in what such a call gives. Python then tells a
new NaN from one that the call was given, and raises.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jax_keel.bridge.request import Request
from jax_keel.debug.probes import naming, wiring
from jax_keel.debug.probes.nan_replay import Arrays, Finding, describe
from jax_keel.debug.probes.provenance import can_be_nan, is_nan
from jax_keel.ir import ops
from jax_keel.ir.graph import Frame, Graph, Op, Source, Value

# So many values share one test, which keeps them all in memory until it has run.
_SHARED = 16
# These only pass elements on.
_MOVING = (ops.View, ops.DynamicUpdateSlice, ops.Barrier, ops.Sort, *ops.SOURCES)


@dataclass(frozen=True)
class _Watched:
    # Later passes give the value other producers.
    maker: Op
    value: Value
    inputs: list[Value]
    # Each element follows from the same element of each input.
    is_elementwise: bool


def add_nan_stops(graph: Graph, users_ops: set[Op], request: Request) -> None:
    # All is found before anything is added, since the tests read values too.
    watched: dict[Op, list[_Watched]] = {}
    _find(graph, None, users_ops, watched)
    for body, counters in wiring.count_trips(graph).items():
        listed, body.ops = body.ops, []
        waiting: list[_Watched] = []
        for op in listed:
            # A loop may never end on a NaN, and a callback may have its own complaint about one.
            must_wait = op.has_effect or isinstance(op, (ops.Control, ops.HandlerCall, ops.Collective))
            if waiting and (must_wait or len(waiting) >= _SHARED):
                body.ops.append(_stop(waiting, counters, request))
                waiting = []
            body.ops.append(op)
            waiting += watched.get(op, ())
        if waiting:
            body.ops.append(_stop(waiting, counters, request))
    wiring.settle(graph)


def _find(graph: Graph, owner: Frame | None, users_ops: set[Op], watched: dict[Op, list[_Watched]]) -> bool:
    """`owner` is the call that the region is a part of. Says whether any op in the region is of another call."""
    listed = [op for op in graph.ops if op in users_ops]
    sites = {op: naming.call_site(op) for op in listed}
    leaving = {x for op in listed for x in op.operands if sites[op] is None or sites.get(x.producer) != sites[op]}
    leaving.update(x for x in graph.results if owner is None or sites.get(x.producer) != owner)
    # A loop or a branch that holds the user's own ops is watched from within.
    entered = {
        op
        for op in listed
        if isinstance(op, ops.Control) and any([_find(x, sites[op], users_ops, watched) for x in op.regions])
    }
    for op in listed:
        values = [x for x in op.results if x in leaving and can_be_nan(x) and naming.literal(x) is None]
        if values and op not in entered and not isinstance(op, ops.Collective):
            inputs, inside = naming.call_inputs(op)
            if not all(isinstance(inner, _MOVING) or inner in entered for inner in inside):
                is_elementwise = all(map(_keeps_places, inside))
                watched[op] = [_Watched(op, x, list(filter(can_be_nan, inputs)), is_elementwise) for x in values]
    return bool(entered) or any(site is None or site != owner for site in sites.values())


def _keeps_places(op: Op) -> bool:
    return isinstance(op, ops.Map) or (isinstance(op, ops.BroadcastInDim) and not op.operand.shape)


def _stop(watched: Sequence[_Watched], counters: wiring.Counters, request: Request) -> Op:
    given = list(dict.fromkeys([*[x for _, x in counters], *[y for x in watched for y in (x.value, *x.inputs)]]))

    def check(inputs: Arrays, outputs: Arrays) -> None:
        arrays = dict(zip(given, inputs, strict=True))
        for each in watched:
            operands = [arrays[x] for x in each.inputs]
            if _is_new(arrays[each.value], operands, each.is_elementwise):
                op = each.maker
                trips = [(loop.source or Source(), int(arrays[counter])) for loop, counter in counters]
                finding = Finding(op.label, op.source or Source(), type(op), trips, inputs=operands)
                raise FloatingPointError(f"A NaN was made by {describe(finding, None, request.options.stacks)}")

    hit = functools.reduce(ops.Or.of, [ops.reduce(is_nan(x.value), range(x.value.rank), "or") for x in watched])
    return wiring.host_call_if(hit, request.add_probe(check), given)


def _is_new(result: np.ndarray, inputs: Arrays, is_elementwise: bool) -> bool:
    new = np.isnan(result)
    for x in inputs:
        new = new & ~(np.isnan(x) if is_elementwise else np.isnan(x).any())
    return bool(new.any())
