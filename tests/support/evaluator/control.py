"""Ops that run regions. Where it is unsettled which way the program goes, so are the results."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.evaluator.bounded import Bounded, moved, unsettled
from support.evaluator.table import apply, meaning, run

MOST_TRIPS = 2000


class Endless(Exception):
    """A loop takes more trips than are worth evaluating. A wrong pass can do that to it, and so can shrinking."""


@meaning("while")
def _while(op, *operands):
    condition, body = op.regions
    carries, invariants = operands[: len(op.results)], operands[len(op.results) :]
    for trips in range(MOST_TRIPS):
        (goes_on,) = run(condition, [*carries, *invariants])
        if goes_on.error is not None:
            return [unsettled(result) for result in op.results]
        if not goes_on.value:
            claimed = getattr(op, "trip_count", None)
            assert claimed in (None, trips), f"{op!r} takes {trips} trips, but its trip_count is {claimed}"
            return carries
        carries = run(body, [*carries, *invariants])
    raise Endless(f"{op!r} has not ended after {MOST_TRIPS} trips")


@meaning("case", "if")
def _branch(op, index, *operands):
    if index.error is not None:
        return [unsettled(result) for result in op.results]
    number = int(index.value) if op.name == "case" else int(not index.value)
    return run(op.regions[number if 0 <= number < len(op.regions) else -1], operands)


_block = threading.local()


def gather_blocks(op, part):
    """Blocks in lockstep are threads, which meet here."""
    _block.parts[_block.number] = part
    _block.barrier.wait()
    return _block.gathered[0]


@meaning("parallel")
def _parallel(op, *operands):
    parts, gathered = [None] * op.count, [None]

    def gather():
        gathered[0] = moved(lambda *arrays: np.stack(arrays), *parts)

    barrier = threading.Barrier(op.count, gather, timeout=60)

    def run_block(number):
        vars(_block).update(number=number, barrier=barrier, parts=parts, gathered=gathered)
        with np.errstate(all="ignore"):
            return run(op.body, [Bounded(np.int32(number)), *operands])

    with ThreadPoolExecutor(op.count if op.is_lockstep else 1) as threads:
        blocks = list(threads.map(run_block, range(op.count)))

    def join(axis, extent, *arrays):
        beyond = extent - (op.count - 1) * arrays[0].shape[axis]
        return np.concatenate([*arrays[:-1], np.take(arrays[-1], range(-beyond, 0), axis)], axis)

    return [
        column[0] if axis is None else moved(functools.partial(join, axis, result.shape[axis]), *column)
        for result, axis, column in zip(op.results, op.axes, zip(*blocks), strict=True)
    ]


@meaning("fusion")
def _fusion(op, *operands):
    if getattr(op, "family", None) == "blank":
        return [unsettled(result) for result in op.results]
    return run(op.regions[0], operands)


@meaning("map")
def _map(op, *operands):
    return apply(op.regions[0], operands)


@meaning("call")
def _call(op, *operands):
    return run(op.callee, operands)
