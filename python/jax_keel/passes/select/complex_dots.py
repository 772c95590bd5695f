"""A complex dot as one real dot, which reads the interleaved pairs where they lie.

With (a + bi)(c + di) = (ac - bd) + (ad + bc)i, there are two ways. Either the pair (a, b) is summed over, against the
matrix [[c, d], [-d, c]], which takes a copy of twice one operand's size. Or all four sums are made, and combined
afterwards, which takes twice the result's. Both form exactly the products of the definition.
"""

from __future__ import annotations

from jax_keel.analysis.storage import last_axis
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Value

# The larger operand of a smaller product, or of one that uses its other operand fewer times, does not repay a kernel.
LEAST_ELEMENTS, LEAST_USES = 1 << 10, 8
# Up to this many complex columns fill no vector, so vectors run along the depth.
FEW_COLUMNS = 2


def as_real_dot(dot: ops.Contraction) -> Value | None:
    """None for a small product, for one whose vectors can run along a batch, and where an operand is better inlined."""
    size, (lhs, rhs) = dot.sizes, dot.operands
    narrow, wide = sorted((size.lhs, size.rhs))
    if not lhs.dtype.is_complex or wide < LEAST_USES or wide * size.depth < LEAST_ELEMENTS or size.depth < 3:
        return None
    if any(last_axis(x) in side.batch for x, side in zip(dot.operands, dot.sides, strict=True)):
        return None
    larger = _unconjugated(rhs if rhs.size > lhs.size else lhs)[0].producer
    if narrow <= FEW_COLUMNS and isinstance(larger, (ops.Map, ops.View)) and not isinstance(larger, ops.Reshape):
        return None
    # Tiles' vectors run along the result's last axis, and so along the operand that has it.
    across = int(dot.result_axes()[last_axis(dot.result) or 0][1] is not None)
    for copied in (across, 1 - across):
        other = dot.operands[1 - copied]
        if last_axis(other) in dot.sides[1 - copied].contracting:
            if dot.operands[copied].size <= max(other.size, dot.result.size):
                return _summing_pairs(dot, copied)
    return _combining_sums(dot, across)


def _unconjugated(x: Value) -> tuple[Value, bool]:
    """y and True if x = conj(y), which then need not be stored."""
    if isinstance(x.producer, ops.Complex):
        real, negation = (part.producer for part in x.producer.operands)
        if isinstance(real, ops.Real) and isinstance(negation, ops.Negate):
            imag = negation.operand.producer
            if isinstance(imag, ops.Imag) and imag.operand is real.operand and real.operand.dtype is x.dtype:
                return real.operand, True
    return x, False


def _pairs(x: Value) -> Value:
    return ops.Alias([x], [(dtypes.component(x.dtype), (*x.shape, 2))], offset=0).result


def _real_dot(
    dot: ops.Contraction, operands: list[Value], sides: list[ops.Side], wanted: list[tuple[int, int]]
) -> Value:
    """`wanted` names each axis of the result by an operand's position and axis."""
    made = [(0, axis) for axis in (*sides[0].batch, *sides[0].free(operands[0]))]
    made += [(1, axis) for axis in sides[1].free(operands[1])]
    types = [(dtypes.component(dot.result.dtype), tuple([operands[slot].shape[axis] for slot, axis in wanted]))]
    order = None if wanted == made else tuple(map(made.index, wanted))
    return dot.like(operands, types, lhs=sides[0], rhs=sides[1], permutation=order).result


def _named_axes(dot: ops.Contraction) -> list[tuple[int, int]]:
    return [(1, right or 0) if left is None else (0, left) for left, right in dot.result_axes()]


def _summing_pairs(dot: ops.Contraction, copied: int) -> Value:
    (kept, is_conjugate), kept_side = _unconjugated(dot.operands[1 - copied]), dot.sides[1 - copied]
    x, side = dot.operands[copied], dot.sides[copied]
    # The depth runs in the order of the kept operand's memory.
    kept_depth, depth = zip(*sorted(zip(kept_side.contracting, side.contracting, strict=True)), strict=True)
    free = side.free(x)
    is_narrow = dot.sizes[1 + copied] <= FEW_COLUMNS
    outer, inner = ([*side.batch, *free], list(depth)) if is_narrow else ([*side.batch, *depth], free)
    split, last = len(outer), x.rank + 1
    x = ops.transpose(x, outer + inner)
    x = ops.reshape(x, (*x.shape[:split], 1, *x.shape[split:]))
    # Each row has parts of its own. Shared ones would be stored.
    (c, d), first = ((ops.Real.of(x), ops.Imag.of(x)) for _ in range(2))
    rows = [first, (d, ops.Negate.of(c)) if is_conjugate else (ops.Negate.of(d), c)]
    copy = ops.concatenate([ops.Complex.of(*pair) for pair in (zip(*rows) if is_narrow else rows)], split)
    places = {axis: place + (place >= split) for place, axis in enumerate(outer + inner)}
    summed, part = (last, split) if is_narrow else (split, last)

    operands, sides = [_pairs(kept)] * 2, [ops.Side(kept_side.batch, (*kept_depth, kept.rank))] * 2
    operands[copied] = _pairs(copy)
    sides[copied] = ops.Side(tuple(range(len(side.batch))), (*[places[axis] for axis in depth], summed))
    wanted = [(slot, places[axis] if slot == copied else axis) for slot, axis in _named_axes(dot)]
    return ops.Alias([_real_dot(dot, operands, sides, [*wanted, (copied, part)])], [dot.result.type], offset=0).result


def _combining_sums(dot: ops.Contraction, across: int) -> Value:
    operands, are_conjugates = zip(*map(_unconjugated, dot.operands), strict=True)
    first, last = ((slot, operands[slot].rank) for slot in (1 - across, across))
    sums = _real_dot(dot, list(map(_pairs, operands)), list(dot.sides), [first, *_named_axes(dot), last])

    def term(one: int, other: int) -> Value:
        """With the sign that it has in the product."""
        x = ops.slice_axis(ops.slice_axis(sums, 0, one, one + 1), sums.rank - 1, other, other + 1)
        minuses = one * other + one * are_conjugates[1 - across] + other * are_conjugates[across]
        return ops.reshape(ops.Negate.of(x) if minuses % 2 else x, dot.result.shape)

    return ops.Complex.of(ops.Add.of(term(0, 0), term(1, 1)), ops.Add.of(term(0, 1), term(1, 0)))
