"""Gives dots their family, and the layout and split with which register tiles run them well."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.analysis.storage import integer_type, storage
from jax_keel.analysis.tiles import choose_stream, decline_tiles
from jax_keel.ir import dtypes, ops
from jax_keel.ir.editing import take_over
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.rewrite import Replacement, rewrite, rule
from jax_keel.machine.splitting import DOT_BLOCKS
from jax_keel.machine.target import Target
from jax_keel.passes.select.complex_dots import as_real_dot

# The size of a block of results at which packing costs little.
BLOCK_ROWS, BLOCK_COLUMNS = 192, 128
# So few rows cost little to read again, so these many columns make enough narrow blocks, as in a layer of a model.
FEW_ROWS, MANY_COLUMNS = 64, 384
# A part of a split sum has at least this many steps, and one for each so many of its results: the parts make a round
# trip through memory, and the larger they are the further it is.
LEAST_STEPS = 256
RESULTS_PER_STEP = 32
# Where neither operand runs along the depth, as in a weight's gradient, each block of results packs both. Parts let
# the blocks be larger, which repays the round trip of more results.
RESULTS_PER_PACKED_STEP = 256
# A part of a streamed matrix has about this many bytes, and this many times as many as its sums, which pass from core
# to core at a far higher price. It has at least and at most so many steps, which bounds the rounding error.
STREAM_PART_BYTES, STREAM_PART_SHARE, STREAM_PART_STEPS = 48 << 10, 256, (16, 2048)
# float32 holds every integer up to this. A sum that could pass it is cut into at most so many dots.
EXACT_FLOAT, MOST_EXACT_PARTS = 1 << 24, 16


def arrange_dots(graph: Graph, target: Target) -> Graph:
    for body in graph.bodies():
        _make_contractions(body)

    @rule(ops.Contraction)
    def choose_family(op: ops.Contraction) -> Replacement:
        if op.family:
            return None
        _order_depth(op)
        if product := as_real_dot(op) if op.result.dtype.is_complex else _widened(op, target):
            return product
        if stream := choose_stream(op, target):
            op.family, op.stream = "contraction", stream
            return None if stream.is_along else _split_stream(op, stream.slot)
        if declined := decline_tiles(op, target):
            op.family = "nest"
            return declined
        if op.result.dtype.is_integer and (product := _in_floats(op, target)):
            return product
        op.family = "contraction"
        return _split_depth(op)

    return rewrite(graph, choose_family)


def _make_contractions(body: Graph) -> None:
    """transpose(dot(x, y), p) = contraction(x, y, permutation=p), where nothing else reads the dot."""
    uses = body.uses() if any(isinstance(op, ops.Transpose) for op in body.ops) else None
    for position, op in enumerate(body.ops):
        if isinstance(op, ops.Dot):
            body.ops[position] = take_over(op, ops.Contraction(op.operands, (), **vars(op)))
        elif isinstance(op, ops.Transpose) and isinstance(dot := op.operand.producer, ops.Contraction):
            if uses and uses.is_read_once(op.operand) and dot.permutation is None:
                body.ops[position] = take_over(op, dot.like(dot.operands, (), permutation=op.permutation))


def _is_view(x: Value) -> bool:
    """Its axes then say nothing of the order of its memory."""
    return isinstance((x.producer.operands[0] if isinstance(x.producer, ops.Reshape) else x).producer, ops.View)


def _order_depth(dot: ops.Contraction) -> None:
    """Sums in the order of the larger operand's memory, where einsum lists contracted axes by their letters."""
    side = dot.operands[1].size > dot.operands[0].size
    if len(dot.lhs.contracting) > 1 and not any(map(_is_view, dot.operands)):
        left, right = zip(
            *sorted(zip(dot.lhs.contracting, dot.rhs.contracting, strict=True), key=lambda pair: pair[side])
        )
        dot.lhs, dot.rhs = dot.lhs._replace(contracting=left), dot.rhs._replace(contracting=right)


def _widened(dot: ops.Contraction, target: Target) -> Value | None:
    """A sum of narrow integers is the low bits of the wide sum, and one of booleans says if that is not zero."""
    dtype = dot.result.dtype
    if dtype.is_float or dtype.bits >= 32 or dot.sizes.depth >= 1 << 31:
        return None
    operands = [x if x.dtype.is_integer else ops.convert(x, dtypes.U8) for x in dot.operands]
    wide = dot.like(operands, [(dtypes.I32, dot.result.shape)])
    return None if decline_tiles(wide, target) else ops.convert(wide.result, dtype)


def _in_floats(dot: ops.Contraction, target: Target) -> Value | None:
    """Sums small integers in float32, in parts so short that nothing is rounded.

    That is twice as fast as int32, but slower than the CPU's own products of bytes, where it has them.
    """
    operands, types = list(map(_before_widening, dot.operands)), list(map(integer_type, dot.operands))
    if target.byte_dot_depth and dot.sizes.depth % target.byte_dot_depth == 0 and max(x.bits for x in types) <= 8:
        return None
    largest = math.prod([2 ** (x.dtype.bits - (x.dtype.kind is dtypes.Kind.SIGNED)) for x in operands])
    pairs = zip(dot.lhs.contracting, dot.rhs.contracting, strict=True)
    axes = max(pairs, key=lambda pair: operands[0].shape[pair[0]])
    extent = operands[0].shape[axes[0]]
    longest = EXACT_FLOAT // largest * extent // dot.sizes.depth
    if EXACT_FLOAT // largest < LEAST_STEPS or longest * MOST_EXACT_PARTS < extent:
        return None
    parts, sums = -(-extent // longest), []
    for start, stop in itertools.pairwise([extent * part // parts for part in range(parts + 1)]):
        pieces = [ops.slice_axis(x, axis, start, stop) for x, axis in zip(operands, axes, strict=True)]
        factors = [ops.convert(piece, dtypes.F32) for piece in pieces]
        exact = dot.like(factors, [(dtypes.F32, dot.result.shape)], allows_winograd=False)
        sums.append(ops.convert(exact.result, dtypes.I32))
    return ops.convert(functools.reduce(ops.Add.of, sums), dot.result.dtype)


def _before_widening(x: Value) -> Value:
    """An integer with the same low 32 bits, which are all that the sum depends on."""
    if x.dtype.bits == 32 and isinstance(x.producer, ops.Convert):
        (source,) = x.producer.operands
        if source.dtype.is_integer or source.dtype is dtypes.BOOL:
            return source
    return x


def _over_parts(dot: ops.Contraction, operands: Sequence[Value], split: int) -> Value:
    """The same dot, unrounded, of operands that have a new batch axis before contracted axis number `split`."""
    sides = []
    for side in dot.sides:
        new = side.contracting[split]
        batch, contracting = (tuple([axis + (axis >= new) for axis in axes]) for axes in side)
        sides.append(ops.Side((new, *batch), contracting))
    permutation = dot.permutation and (0, *(axis + 1 for axis in dot.permutation))
    types = [(arithmetic_type(dot.result.dtype), (operands[1].shape[new], *dot.result.shape))]
    return dot.like(operands, types, lhs=sides[0], rhs=sides[1], permutation=permutation).result


def _choose_split(extents: Sequence[int], wanted: int) -> tuple[int, int]:
    """Which contracted axis to cut, and into how many parts: evenly if that can be, and best an even number."""
    for position, extent in enumerate(extents):
        for parts in range(wanted, wanted // 3, -1):
            if extent % parts == 0 and (parts % 2 == 0 or parts > 8):
                return position, parts
    return extents.index(max(extents)), min(wanted // 2 * 2, max(extents))


def _merge_depth(dot: ops.Contraction) -> None:
    """Makes one axis of contracted axes that are neighbours in the memory of both operands."""
    groups = dot.lhs.contracting, dot.rhs.contracting
    if any(map(_is_view, dot.operands)):
        return
    if any(axes != tuple(range(axes[0], axes[0] + len(axes))) for axes in groups):
        return
    sides = []
    for position, (batch, axes) in enumerate(dot.sides):
        x, first, stop = dot.operands[position], axes[0], axes[-1] + 1
        dot.operands[position] = ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]))
        sides.append(ops.Side(tuple([a - (len(axes) - 1) * (a > first) for a in batch]), (first,)))
    dot.lhs, dot.rhs = sides


def _split_stream(dot: ops.Contraction, slot: int) -> Value | None:
    """Threads share out the lines of a matrix that is stored [in, out], since parts of lines are fetched far slower."""
    size, matrix, dtype = dot.sizes, dot.operands[slot], arithmetic_type(dot.result.dtype)
    nbytes, (shortest, longest) = storage(matrix).nbytes, STREAM_PART_STEPS
    by_sums = max(nbytes // (STREAM_PART_SHARE * dot.result.size * dtype.size), 2)
    wanted = min(nbytes // size.batch // STREAM_PART_BYTES, DOT_BLOCKS // size.batch, by_sums, size.depth // shortest)
    parts = max(1 << max(wanted.bit_length() - 1, 0), -(-size.depth // longest))
    if parts == 1:
        return None
    rows, side, other = dot.operands[1 - slot], dot.sides[slot], dot.sides[1 - slot]
    # The parts' sums have the matrix's axes last, whatever the result has.
    pairs = [(pair[1 - slot], pair[slot]) for pair in dot.result_axes()]
    order: list[tuple[int | None, int | None]] = [*zip(other.batch, side.batch, strict=True)]
    order += [*[(x, None) for x in other.free(rows)], *[(None, x) for x in side.free(matrix)]]
    shape = (parts, *[dot.result.shape[pairs.index(pair)] for pair in order])
    changes = {"lhs": other, "rhs": side, "permutation": None, "stream": ops.Stream(1, False), "blocks": parts}
    total = ops.reduce(dot.like([rows, matrix], [(dtype, shape)], **changes).result, (0,), "add")
    assert isinstance(total.producer, ops.Reduce)
    total.producer.in_order = total.producer.is_final = parts <= DOT_BLOCKS
    return ops.transpose(ops.convert(total, dot.result.dtype), [order.index(pair) for pair in pairs])


def _split_depth(dot: ops.Contraction) -> Value | None:
    """dot(x, y) = the sum of the dots of parts of the depth, where the result alone is too small to share out."""
    size = dot.sizes
    if size.depth < 2 * LEAST_STEPS:
        return None
    narrow, wide = sorted((size.lhs, size.rhs))
    blocks = size.batch * -(-wide // BLOCK_ROWS) * -(-narrow // BLOCK_COLUMNS)
    packs_both = all(storage(x).minor in side.free(x) for x, side in zip(dot.operands, dot.sides, strict=True))
    if narrow <= FEW_ROWS and wide >= MANY_COLUMNS and not packs_both:
        return None
    steps = max(LEAST_STEPS, dot.result.size // (RESULTS_PER_PACKED_STEP if packs_both else RESULTS_PER_STEP))
    wanted = min(DOT_BLOCKS // blocks, size.depth // steps)
    if wanted < 2:
        return None
    _merge_depth(dot)
    extents = [dot.operands[0].shape[axis] for axis in dot.lhs.contracting]
    split, parts = _choose_split(extents, wanted)
    length, rest = divmod(extents[split], parts)
    axes = dot.lhs.contracting[split], dot.rhs.contracting[split]
    sides = list(zip(dot.operands, axes, strict=True))
    evens = [
        ops.reshape(ops.slice_axis(x, axis, 0, parts * length), (*x.shape[:axis], parts, length, *x.shape[axis + 1 :]))
        for x, axis in sides
    ]
    total = ops.reduce(_over_parts(dot, evens, split), (0,), "add")
    if rest:
        rests = [ops.slice_axis(x, axis, parts * length, extents[split]) for x, axis in sides]
        total = ops.Add.of(total, dot.like(rests, [total.type], family=None).result)
    return ops.convert(total, dot.result.dtype)
