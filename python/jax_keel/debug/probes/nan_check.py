"""Checks a program's results for NaN. Only a hit reaches Python, with the inputs from which to replay the run."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict, deque
from collections.abc import Callable

import numpy as np

from jax_keel.bridge.exceptions import raise_in_caller
from jax_keel.bridge.request import Request
from jax_keel.debug.probes import nan_replay, wiring
from jax_keel.debug.probes.nan_replay import ELSEWHERE, Arrays, Compiler, Log, Replay, is_emission
from jax_keel.debug.probes.provenance import is_nan
from jax_keel.ir import ops
from jax_keel.ir.dtypes import I32, I64
from jax_keel.ir.editing import add_input
from jax_keel.ir.graph import Graph, Op, Value

# A launch that fails for another reason leaves its log behind, until this many later ones have begun.
_KEPT_LOGS = 64
_IN_OTHER_PROCESS = "A NaN reached a result in another process of the job, whose error says where it was made."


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


def add_nan_check(graph: Graph, request: Request, compile_graph: Compiler, devices: int) -> None:
    """The loop of `sink` is checked step by step, before a step's output leaves and its state is written."""
    sunk = next((op for op in graph.ops if isinstance(op, ops.While) and any(map(is_emission, op.body.ops))), None)
    unit = sunk.regions[1] if sunk else graph
    checked = dict.fromkeys(x for _, x in nan_replay.checked_values(unit))
    if not checked:
        return
    replay = Replay(unit.copy(), request, compile_graph, is_step=sunk is not None)
    sites = dict(enumerate(nan_replay.unrepeatable_ops(unit)))
    outermost, late = set(unit.ops), _from_emission_on(unit)
    direct = {site: op for site, op in sites.items() if op in outermost and op not in late}
    nested = {op: site for site, op in sites.items() if op not in outermost and any(x.size for x in op.results)}
    # Recording these would take a call of Python on every trip of a clean run.
    is_traceable = not any(isinstance(op, ops.Collective) for op in nested)
    is_logged = is_traceable and bool(nested)
    given = [*unit.parameters, *[x for op in direct.values() for x in op.results]]
    count, logs = len(unit.parameters), _Logs()
    # Counted now, since an op that a later stage replaces loses its results.
    result_counts = {site: len(op.results) for site, op in direct.items()}

    def explain(inputs: Arrays) -> str:
        if not is_traceable:
            return "A NaN reached a result. With collectives in loops or branches, it is traced only on one device."
        log, rest = logs.end(inputs) if is_logged else defaultdict(list), iter(inputs[count:])
        for site, results in result_counts.items():
            log[site].append(list(itertools.islice(rest, results)))
        return replay.explain(inputs[:count], log, int(next(rest)) if sunk else None)

    if sunk:
        given.append(wiring.add_counter(sunk).current)
    if is_logged:
        unit.ops.insert(0, wiring.host_call(request.add_probe(logs.begin), (), [(I64, ())]))
        given.append(unit.ops[0].result)
        _record(unit, given[-1], nested, logs, request)
    hit = functools.reduce(ops.Or.of, [ops.reduce(is_nan(x), range(x.rank), "or") for x in checked])
    ending = _raise_if(hit, explain, given, _fail_launch if sunk else raise_in_caller, request, devices)
    if is_logged:
        ending.append(wiring.host_call(request.add_probe(logs.end), given[-1:]))
    unit.ops = [*[op for op in unit.ops if op not in late], *ending, *[op for op in unit.ops if op in late]]
    wiring.settle(graph)


def _from_emission_on(graph: Graph) -> set[Op]:
    late: set[Op] = set()
    for op in graph.ops:
        if is_emission(op) or any(x.producer in late for x in op.operands):
            late.add(op)
    return late


def _fail_launch(error: Exception) -> None:
    raise error


def _raise_if(
    hit: Value,
    explain: Callable[[Arrays], str],
    given: list[Value],
    throw: Callable[[Exception], None],
    request: Request,
    devices: int,
) -> list[Op]:
    """Several devices first meet, so that all raise what the device that made the NaN has found."""
    findings: deque[str] = deque(maxlen=devices)

    def note(inputs: Arrays, outputs: Arrays) -> None:
        findings.append(explain(inputs))

    def fail(inputs: Arrays, outputs: Arrays) -> None:
        messages = [explain(inputs)] if devices == 1 else list(findings)[-int(inputs[0]) :]
        throw(FloatingPointError(min(messages, key=lambda message: ELSEWHERE in message, default=_IN_OTHER_PROCESS)))

    if devices == 1:
        return [wiring.host_call_if(hit, request.add_probe(fail), given)]
    noted = wiring.host_call_if(hit, request.add_probe(note), given)
    for number, branch in enumerate(noted.regions):
        branch.results.append(ops.index(number))
    hits = ops.AllReduce([wiring.add_result(noted, ops.index(0))], [(I32, ())], [ops.combiner_region("add", I32)])
    is_hit = ops.compare("GT", hits.result, ops.index(0))
    return [noted, wiring.host_call_if(is_hit, request.add_probe(fail), hits.results)]


def _record(graph: Graph, launch: Value, sites: dict[Op, int], logs: _Logs, request: Request) -> None:
    listed, graph.ops = graph.ops, []
    for op in listed:
        graph.ops.append(op)
        if op in sites:
            record = request.add_probe(functools.partial(logs.record, sites[op]))
            graph.ops.append(wiring.host_call(record, [launch, *op.results]))
        elif isinstance(op, ops.Control) and any(inner in sites for region in op.regions for inner in region.walk()):
            for region, inside in zip(op.regions, add_input(op, launch), strict=True):
                _record(region, inside, sites, logs, request)
