"""What crosses the border of a region: no value twice, and none that the region can make for nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax_keel.analysis.ranges import Ranges
from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value, clone, new_ops
from jax_keel.ir.rewrite import Replacement
from jax_keel.passes.simplify.folding import LARGEST


def is_free(x: Value) -> bool:
    """Whether a region had better make this value again than be given it."""
    name = x.producer.name
    return name == "iota" or name == "broadcast_in_dim" or (name == "constant" and x.size <= LARGEST) or not x.size


def needed_for(values: Sequence[Value]) -> list[Value]:
    """What a region must be given to have all these values."""
    needed: dict[Value, None] = {}
    for x in values:
        while isinstance(x.producer, ops.BroadcastInDim):
            x = x.producer.operands[0]
        if not is_free(x):
            needed[x] = None
    return list(needed)


def receive(parameters: Sequence[Value], values: Sequence[Value]) -> tuple[list[Value], dict[Value, Value]]:
    """For parameters that stand for `values`: parameters for `needed_for(values)`, and what replaces each old one."""
    own = dict(zip(reversed(values), reversed(parameters), strict=True))
    given = {x: own.get(x) or Value(*x.type) for x in needed_for(values)}

    def remake(x: Value) -> Value:
        if x in given:
            return given[x]
        return (
            clone(x.producer, [remake(operand) for operand in x.producer.operands]).result if x.size else ops.nothing(x)
        )

    return list(given.values()), {parameter: remake(x) for parameter, x in zip(parameters, values, strict=True)}


def rebind(region: Graph, parameters: list[Value], replaced: Mapping[Value, Value], results: Sequence[Value]) -> Graph:
    """Moves the region's ops into a new graph, which the sweep will therefore visit again."""
    for op in region.ops:
        op.operands = [replaced.get(x, x) for x in op.operands]
    made = new_ops(replaced.values(), {PARAMETER})
    return Graph(parameters, made + region.ops, [replaced.get(x, x) for x in results])


def pass_ranges(ranges: Ranges, op: Op, count: int) -> bool:
    """Tells the regions the bounds of the op's last `count` operands. Says whether any is news."""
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
    if any(inner.has_effect for inner in branch.ops):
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
    if op.has_effect and len(passed_on) == len(op.results):
        # The sweep finds a new op through its results.
        if not op.results:
            return None
        del passed_on[0]
    needed = needed_for(values)
    if not pass_ranges(ranges, op, len(values)) and needed == values and not passed_on:
        return None
    branches = [
        rebind(b, *receive(b.parameters, values), [x for n, x in enumerate(b.results) if n not in passed_on])
        for b in op.regions
    ]
    results = iter(ops.control("case", (index, *needed), branches))
    return [passed_on.get(position) or next(results) for position in range(len(op.results))]
