"""Loops: carries that never change become invariants, counters get bounds and trip counts, short loops are unrolled."""

from __future__ import annotations

from collections.abc import Hashable

from jax_keel.analysis.induction import step_of
from jax_keel.analysis.ranges import Ranges, limits
from jax_keel.ir import ops
from jax_keel.ir.editing import Input, LoopEditor, needed_for, receive
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import Replacement
from jax_keel.passes.simplify.control import pass_ranges

# Unrolled, the steps of a loop this short fuse and index by constants. The pivots of a small LU are the usual case.
_UNROLLED_TRIPS = 4
_UNROLLED_OPS = 160
_UNROLLABLE = (ops.Map, ops.View, *ops.SOURCES, ops.DynamicUpdateSlice, ops.Scatter)
_MIRRORED: dict[ops.Direction, ops.Direction] = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def narrow_loop(ranges: Ranges, op: ops.While) -> Replacement:
    """Merges equal carries, turns constant ones into invariants, and moves cheap invariants into the loop."""
    editor, (fixed, twins) = LoopEditor(op), _classify_carries(op)
    carries = editor.carries
    editor.carries = [carry for n, carry in enumerate(carries) if n not in fixed and n not in twins]
    if not editor.carries:
        return None if op.has_effect else op.operands[: len(carries)]
    others = [*[carries[position] for position in sorted(fixed)], *editor.invariants]
    values = [x.first for x in others]
    needed = needed_for(values)
    if len(editor.carries) == len(carries) and needed == values:
        is_news = pass_ranges(ranges, op, len(values)) | _bound_counters(ranges, op)
        return editor.rebuild().results if is_news else None
    (tested, replaced), (current, in_body) = (receive([x.parameters[k] for x in others], values) for k in (0, 1))
    editor.invariants = list(map(Input, needed, tested, current))
    for position, twin in twins.items():
        replaced.update(zip(carries[position].parameters, carries[twin].parameters, strict=True))
    loop = editor.rebuild(replaced | in_body)
    # Now, so that the one sweep that is coming can use them.
    pass_ranges(ranges, loop, len(needed))
    _bound_counters(ranges, loop)
    return [carry.first if n in fixed else carries[twins.get(n, n)].final for n, carry in enumerate(carries)]


def _classify_carries(op: ops.While) -> tuple[set[int], dict[int, int]]:
    """The positions of carries that keep their first value, and of those that always equal an earlier one."""
    body, invariants = op.body, op.invariants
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


def _bound_counters(ranges: Ranges, op: ops.While) -> bool:
    """From each `counter < limit`, or the like, that the condition requires. Says whether a bound is new."""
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
        if test is tests[0] and firsts[0] == firsts[1] and bounds[0] == bounds[1] and not condition.has_effect:
            op.trip_count = max((last - first) // step + 1, 0)
        news |= ranges.assume(body.parameters[positions[counter]], (first, last) if step > 0 else (last, first))
    trips = op.trip_count or 0
    for position in range(len(op.results) if trips else 0):
        if step := step_of(body, position):
            low, high = ranges.of(op.operands[position])
            low, high = low + min(step * (trips - 1), 0), high + max(step * (trips - 1), 0)
            smallest, largest = limits(op.operands[position].dtype)
            if smallest <= low and high <= largest:
                news |= ranges.assume(body.parameters[position], (low, high))
    return news


def unroll_short_loop(op: ops.While) -> Replacement:
    trips, body, count = op.trip_count, op.regions[1], len(op.results)
    if trips is None or (trips and op.has_effect):
        return None
    is_short = trips <= _UNROLLED_TRIPS and trips * len(body.ops) <= _UNROLLED_OPS
    if trips > 1 and not (is_short and all(isinstance(inner, _UNROLLABLE) for inner in body.ops)):
        return None
    carries = op.operands[:count]
    for _ in range(trips):
        carries = body.copy_into([], carries + op.operands[count:])
    return carries
