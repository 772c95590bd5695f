"""Ops that run regions. Where it is unsettled which way the program goes, so are the results."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np

from support.evaluator.bounded import Bounded, distance, moved, unsettled, within
from support.evaluator.sums import bounded_sum
from support.evaluator.table import apply, meaning, run

MOST_TRIPS = 2000


class Endless(Exception):
    """A loop takes more trips than are worth evaluating. A wrong pass can do that to it, and so can shrinking."""


def _summed_products(body):
    """For each carry to which a trip only adds a product, that product."""
    found = {}
    for slot, (carry, total) in enumerate(zip(body.parameters, body.results)):
        if total.producer.name == "add" and carry in (pair := total.producer.operands):
            term = product = pair[pair[0] is carry]
            while product.producer.name in ("transpose", "reshape"):
                product = product.producer.operands[0]
            if product.producer.name == "dot_general" and total.dtype.numpy in (np.float32, np.float64):
                found[slot] = term
    return found


def _in_any_order(total, terms):
    """Such products may be summed after the loop, and the carry's first value added last."""
    stack = moved(lambda *arrays: np.stack(arrays), *terms)
    other = bounded_sum(lambda x: x.sum(0), [stack], len(terms), total.dtype)
    reach = np.where(other.errors > 0, other.errors + distance(total.value, other.value), 0)
    return within(total.value, np.maximum(total.errors, reach))


@meaning("while")
def _while(op, *operands):
    condition, body = op.regions
    carries, invariants = operands[: len(op.results)], operands[len(op.results) :]
    products = _summed_products(body)
    terms = {slot: [carries[slot]] for slot in products}
    body = SimpleNamespace(parameters=body.parameters, ops=body.ops, results=[*body.results, *products.values()])
    for trips in range(MOST_TRIPS):
        (goes_on,) = run(condition, [*carries, *invariants])
        if goes_on.error is not None:
            return [unsettled(result) for result in op.results]
        if not goes_on.value:
            claimed = getattr(op, "trip_count", None)
            assert claimed in (None, trips), f"{op!r} takes {trips} trips, but its trip_count is {claimed}"
            return [_in_any_order(x, terms[slot]) if trips and slot in terms else x for slot, x in enumerate(carries)]
        found = run(body, [*carries, *invariants])
        carries = found[: len(carries)]
        for slot, term in zip(terms, found[len(carries) :], strict=True):
            terms[slot].append(term)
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
