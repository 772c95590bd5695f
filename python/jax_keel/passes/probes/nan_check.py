"""Checks a program's results for NaN. Only a hit reaches Python, with the inputs from which to replay the run."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from jax_keel.bridge.request import Request
from jax_keel.graph import ops
from jax_keel.graph.dtypes import I64
from jax_keel.graph.ir import Graph, Op, Value
from jax_keel.graph.vocabulary import CONTROL
from jax_keel.passes.probes import wiring
from jax_keel.passes.probes.nan_replay import Compiler, Log, Replay, checked_values, is_emission, unrepeatable_ops
from jax_keel.passes.probes.provenance import is_nan

Arrays = Sequence[np.ndarray]

# A launch that fails for another reason leaves its log behind, until this many later ones have begun.
_KEPT_LOGS = 64


class _Logs:
    """What callbacks and effects inside control flow have returned, for each launch that is running."""

    def __init__(self) -> None:
        self.by_launch: dict[int, Log] = {}
        self.launches = itertools.count()

    def begin(self, inputs: Arrays, outputs: Arrays) -> None:
        outputs[0][...] = launch = next(self.launches)
        self.by_launch[launch] = defaultdict(list)
        self.by_launch.pop(launch - _KEPT_LOGS, None)

    def record(self, site: int, inputs: Arrays, outputs: Arrays) -> None:
        if (log := self.by_launch.get(int(inputs[0]))) is not None:
            log[site].append([np.array(x) for x in inputs[1:]])

    def end(self, inputs: Arrays, outputs: Arrays = ()) -> Log:
        return self.by_launch.pop(int(inputs[-1]), None) or defaultdict(list)


def add_nan_check(graph: Graph, request: Request, compile_graph: Compiler | None) -> None:
    """The loop of `sink` is checked step by step, before a step's output leaves and its state is written."""
    sunk = next((op for op in graph.ops if op.name == "while" and any(map(is_emission, op.regions[1].ops))), None)
    unit = sunk.regions[1] if sunk else graph
    checked = [x for _, x in checked_values(unit)]
    if not checked:
        return
    replay = Replay(unit.copy(), request, compile_graph, is_step=sunk is not None)
    sites = dict(enumerate(unrepeatable_ops(unit)))
    outermost = set(unit.ops)
    direct = {site: op for site, op in sites.items() if op in outermost}
    nested = {op: site for site, op in sites.items() if op not in outermost and any(x.size for x in op.results)}
    given = [*unit.parameters, *[x for op in direct.values() for x in op.results]]
    count, logs = len(unit.parameters), _Logs()

    def explain(inputs: Arrays, outputs: Arrays) -> None:
        log, rest = logs.end(inputs) if nested else defaultdict(list), iter(inputs[count:])
        for site, op in direct.items():
            log[site].append([next(rest) for _ in op.results])
        raise FloatingPointError(replay.explain(inputs[:count], log, int(next(rest)) if sunk else None))

    if sunk:
        given.append(wiring.add_carry(sunk, ops.constant(0, I64))[1])
        unit.results.append(ops.map("add", given[-1], ops.constant(1, I64)))
    if nested:
        unit.ops.insert(0, wiring.host_call(request.add_probe(logs.begin), (), [(I64, ())]))
        given.append(unit.ops[0].result)
        _record(unit, given[-1], nested, logs, request)
    hits = [ops.reduce(is_nan(x), range(x.rank), "or") for x in dict.fromkeys(checked)]
    ending = [
        wiring.host_call_if(functools.reduce(functools.partial(ops.map, "or"), hits), request.add_probe(explain), given)
    ]
    if nested:
        ending.append(wiring.host_call(request.add_probe(logs.end), given[-1:]))
    unit.ops = [*itertools.filterfalse(is_emission, unit.ops), *ending, *filter(is_emission, unit.ops)]
    wiring.settle(graph)


def _record(graph: Graph, launch: Value, sites: dict[Op, int], logs: _Logs, request: Request) -> None:
    listed, graph.ops = graph.ops, []
    for op in listed:
        graph.ops.append(op)
        if op in sites:
            record = request.add_probe(functools.partial(logs.record, sites[op]))
            graph.ops.append(wiring.host_call(record, [launch, *op.results]))
        elif op.name in CONTROL and any(inner in sites for region in op.regions for inner in region.walk()):
            for region, inside in zip(op.regions, wiring.add_input(op, launch), strict=True):
                _record(region, inside, sites, logs, request)
