"""Loops: carries that never change become invariants, counters get bounds and trip counts, short loops are unrolled."""

from __future__ import annotations

from collections.abc import Hashable

from jax_keel.analysis.ranges import Ranges, limits
from jax_keel.ir import ops
from jax_keel.ir.editing import needed_for, rebind, receive
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import Replacement
from jax_keel.passes.simplify.control import pass_ranges

# Unrolled, the steps of a loop this short fuse and index by constants. The pivots of a small LU are the usual case.
_UNROLLED_TRIPS = 4
_UNROLLED_OPS = 160
_UNROLLABLE = MAPS | VIEWS | SOURCES | {"dynamic_update_slice", "scatter"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def step_of(body: Graph, position: int) -> int | None:
    """What each trip adds to an integer carry, if that is a constant."""
    carry, op = body.parameters[position], body.results[position].producer
    if carry.shape or not carry.dtype.is_integer or not isinstance(op, (ops.Add, ops.Subtract)):
        return None
    x, y = op.operands[::-1] if isinstance(op, ops.Add) and op.operands[1] is carry else op.operands
    if x is not carry or (step := ops.number(y)) is None:
        return None
    # An unsigned counter goes down by adding a large number.
    half = 1 << carry.dtype.bits - 1
    return ((step if isinstance(op, ops.Add) else -step) + half) % (2 * half) - half


def narrow_loop(ranges: Ranges, op: Op) -> Replacement:
    """Leaves a loop only distinct carries that change, and distinct invariants that are not free."""
    count, body = len(op.results), op.regions[1]
    fixed, twins = _classify_carries(op)
    carries = [position for position in range(count) if position not in fixed and position not in twins]
    if not carries:
        return None if op.has_effect else op.operands[:count]
    others = [*sorted(fixed), *range(count, len(op.operands))]
    values = [op.operands[position] for position in others]
    needed = needed_for(values)
    if len(carries) == count and needed == values:
        if pass_ranges(ranges, op, len(values)) | _bound_counters(ranges, op):
            regions = [Graph(region.parameters, region.ops, region.results) for region in op.regions]
            return ops.control("while", op.operands, regions, **op.attributes)
        return None
    regions = []
    for region, results in zip(op.regions, (op.regions[0].results, [body.results[n] for n in carries]), strict=True):
        parameters = region.parameters
        invariants, replaced = receive([parameters[position] for position in others], values)
        replaced |= {parameters[position]: parameters[twin] for position, twin in twins.items()}
        regions.append(rebind(region, [parameters[position] for position in carries] + invariants, replaced, results))
    operands = [op.operands[position] for position in carries] + needed
    loop = ops.control("while", operands, regions, **op.attributes)
    # Now, so that the one sweep that is coming can use them.
    pass_ranges(ranges, loop[0].producer, len(needed))
    _bound_counters(ranges, loop[0].producer)
    finals = dict(zip(carries, loop, strict=True))
    return [op.operands[n] if n in fixed else finals[twins.get(n, n)] for n in range(count)]


def _classify_carries(op: Op) -> tuple[set[int], dict[int, int]]:
    """The positions of carries that keep their first value, and of those that always equal an earlier one."""
    count, body = len(op.results), op.regions[1]
    invariants = dict(zip(body.parameters[count:], op.operands[count:], strict=True))
    fixed, twins = set(), {}
    seen: dict[Hashable, int] = {}
    for position, (first, carry, following) in enumerate(zip(op.operands, body.parameters, body.results, strict=False)):
        if following is carry or not carry.size or invariants.get(following) is first or _same_splat(first, following):
            fixed.add(position)
        elif (twin := seen.setdefault((first, step_of(body, position) or following), position)) != position:
            twins[position] = twin
    return fixed, twins


def _same_splat(x: Value, y: Value) -> bool:
    left, right = ops.splat_value(x), ops.splat_value(y)
    return left is not None and right is not None and left.tobytes() == right.tobytes()


def _bound_counters(ranges: Ranges, op: Op) -> bool:
    """From each `counter < limit`, or the like, that the condition requires. Says whether a bound is news."""
    condition, body = op.regions
    positions = {parameter: position for position, parameter in enumerate(condition.parameters[: len(op.results)])}
    news = False
    tests = [condition.results[0].producer]
    for test in tests:
        if isinstance(test, ops.And):
            tests += [x.producer for x in test.operands if x.producer not in tests]
        if not isinstance(test, ops.Compare) or test.comparison_direction not in _MIRRORED:
            continue
        (counter, limit), direction = test.operands, test.comparison_direction
        if counter not in positions or not step_of(body, positions[counter]):
            counter, limit, direction = limit, counter, _MIRRORED[direction]
        step = step_of(body, positions[counter]) if counter in positions else None
        if not step or (step > 0) != (direction in ("LT", "LE")):
            continue
        firsts, bounds = ranges.of(op.operands[positions[counter]]), ranges.of(limit)
        slack = direction in ("LT", "GT")
        first, last = (firsts[0], bounds[1] - slack) if step > 0 else (firsts[1], bounds[0] + slack)
        if not limits(counter.dtype)[0] <= last + step <= limits(counter.dtype)[1]:
            continue
        if test is tests[0] and firsts[0] == firsts[1] and bounds[0] == bounds[1] and not _has_effect(condition):
            op.trip_count = max((last - first) // step + 1, 0)
        news |= ranges.assume(body.parameters[positions[counter]], (first, last) if step > 0 else (last, first))
    trips = op.attributes.get("trip_count", 0)
    for position in range(len(op.results) if trips else 0):
        if step := step_of(body, position):
            low, high = ranges.of(op.operands[position])
            low, high = low + min(step * (trips - 1), 0), high + max(step * (trips - 1), 0)
            smallest, largest = limits(op.operands[position].dtype)
            if smallest <= low and high <= largest:
                news |= ranges.assume(body.parameters[position], (low, high))
    return news


def _has_effect(region: Graph) -> bool:
    return any(op.has_effect for op in region.ops)


def unroll_short_loop(op: Op) -> Replacement:
    trips, body, count = op.trip_count, op.regions[1], len(op.results)
    if trips is None or (trips and op.has_effect):
        return None
    if trips > 1 and (
        trips > _UNROLLED_TRIPS
        or trips * len(body.ops) > _UNROLLED_OPS
        or any(inner.name not in _UNROLLABLE for inner in body.ops)
    ):
        return None
    carries = op.operands[:count]
    for _ in range(trips):
        carries = body.copy_into([], carries + op.operands[count:])
    return carries
