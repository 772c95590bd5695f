"""Branches: takes one whose index is known, merges equal operands, and moves cheap operands into the branches."""

from __future__ import annotations

from jax_keel.analysis.ranges import Ranges
from jax_keel.ir import ops
from jax_keel.ir.editing import needed_for, rebind, receive
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import Replacement


def pass_ranges(ranges: Ranges, op: Op, count: int) -> bool:
    """Tells the regions the bounds of the op's last `count` operands. Says whether any is new."""
    news = False
    for position in range(-count, 0):
        if op.operands[position].dtype.is_integer:
            bounds = ranges.of(op.operands[position])
            for region in op.regions:
                news |= ranges.assume(region.parameters[position], bounds)
    return news


def take_known_branch(op: Op) -> Replacement:
    index = 0 if len(op.regions) == 1 else ops.number(op.operands[0])
    if index is None:
        return None
    branch = op.regions[index if 0 <= index < len(op.regions) else -1]
    if branch.has_effect:
        return None
    return branch.copy_into([], op.operands[1:])


def narrow_case(ranges: Ranges, op: Op) -> Replacement:
    """Also, a result that every branch merely passes on is the operand itself."""
    index, *values = op.operands
    outside = [dict(zip(branch.parameters, values, strict=True)) for branch in op.regions]
    passed_on: dict[int, Value] = {}
    for position, result in enumerate(op.results):
        origins = {known.get(branch.results[position]) for branch, known in zip(op.regions, outside, strict=True)}
        if len(origins) == 1 and (origin := origins.pop()):
            passed_on[position] = origin
        elif not result.size:
            passed_on[position] = ops.nothing(result)
    if op.has_effect and op.results and len(passed_on) == len(op.results):
        # The sweep finds the new op through this result.
        del passed_on[0]
    needed = needed_for(values)
    if not pass_ranges(ranges, op, len(values)) and needed == values and not passed_on:
        return None
    branches = [
        rebind(b, *receive(b.parameters, values), [x for n, x in enumerate(b.results) if n not in passed_on])
        for b in op.regions
    ]
    case = ops.Case([index, *needed], None, branches)
    results = iter(case.results)
    return [passed_on.get(position) or next(results) for position in range(len(op.results))] or case
