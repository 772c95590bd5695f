"""Ops that run regions. Where it is unsettled which way the program goes, so are the results."""

from support.evaluator.bounded import unsettled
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
