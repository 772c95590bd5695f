"""Gives dots their family, and the layout and split with which register tiles run them well."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.codegen.families import contraction
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import rewrite, rule
from jax_keel.machine.target import Target

# A result with this many blocks, of a size at which packing costs little, keeps any number of threads busy.
WANTED_BLOCKS = 32
BLOCK_ROWS, BLOCK_COLUMNS = 192, 128
# A part of a split sum has at least this many steps, and one for each so many of its results: the parts make a round
# trip through memory, and the larger they are the further it is.
LEAST_STEPS = 256
RESULTS_PER_STEP = 32
# float32 holds every integer up to this. A sum that could pass it is cut into at most so many dots.
EXACT_FLOAT, MOST_EXACT_PARTS = 1 << 24, 16


def arrange_dots(graph: Graph, target: Target) -> Graph:
    for body in graph.bodies():
        _absorb_transposes(body)

    @rule(ops.Dot)
    def choose_family(op: ops.Dot) -> Value | None:
        if "family" in op.attributes:
            return None
        _order_depth(op)
        if product := _by_parts(op, target) if op.result.dtype.is_complex else _widened(op, target):
            return product
        is_tiled = contraction.accepts(op, target)
        if is_tiled and op.result.dtype.is_integer and (product := _in_floats(op)):
            return product
        op.family = "contraction" if is_tiled else "nest"
        return _split_depth(op) if is_tiled else None

    return rewrite(graph, choose_family)


def _absorb_transposes(body: Graph) -> None:
    """transpose(dot(x, y), p) = dot(x, y, permutation=p), where nothing else reads the dot."""
    transposes = [
        op for op in body.ops if isinstance(op, ops.Transpose) and isinstance(op.operands[0].producer, ops.Product)
    ]
    users = body.uses() if transposes else {}
    for op in transposes:
        (product,) = op.operands
        if len(users[product]) == 1 and product not in body.results:
            op.name, op.operands, op.source = "dot_general", list(product.producer.operands), product.producer.source
            op.attributes = product.producer.attributes | {"permutation": op.permutation}


def _is_view(x: Value) -> bool:
    """Its axes then say nothing of the order of its memory."""
    return isinstance((x.producer.operands[0] if isinstance(x.producer, ops.Reshape) else x).producer, ops.View)


def _order_depth(dot: Op) -> None:
    """Sums in the order of the larger operand's memory, where einsum lists contracted axes by their letters."""
    keys = ["lhs_contracting_dimensions", "rhs_contracting_dimensions"]
    side = dot.operands[1].size > dot.operands[0].size
    if len(dot.attributes[keys[0]]) > 1 and not any(map(_is_view, dot.operands)):
        pairs = sorted(zip(*(dot.attributes[key] for key in keys), strict=True), key=lambda pair: pair[side])
        dot.attributes.update(zip(keys, zip(*pairs, strict=True), strict=True))


def _by_parts(dot: Op, target: Target) -> Value | None:
    """(a + bi)(c + di) = (ac - bd) + (ad + bc)i, where tiles take the real dots."""
    (a, b), (c, d) = ([ops.map(part, x) for part in ("real", "imag")] for x in dot.operands)
    dtype = dtypes.component(dot.result.dtype)
    ac, bd, ad, bc = (
        ops.make(dot.name, pair, dtype, dot.result.shape, **dot.attributes) for pair in ((a, c), (b, d), (a, d), (b, c))
    )
    if not contraction.accepts(ac.producer, target):
        return None
    return ops.Complex.of(ops.Subtract.of(ac, bd), ops.Add.of(ad, bc))


def _widened(dot: Op, target: Target) -> Value | None:
    """A sum of narrow integers is the low bits of the wide sum, and one of booleans says if that is not zero."""
    dtype = dot.result.dtype
    if dtype.is_float or dtype.bits >= 32 or dot.sizes.depth >= 1 << 31:
        return None
    operands = [x if x.dtype.is_integer else ops.convert(x, dtypes.U8) for x in dot.operands]
    wide = ops.make(dot.name, operands, dtypes.I32, dot.result.shape, **dot.attributes)
    return ops.convert(wide, dtype) if contraction.accepts(wide.producer, target) else None


def _in_floats(dot: Op) -> Value | None:
    """Sums small integers in float32, which multiplies twice as fast, in parts so short that nothing is rounded."""
    operands = list(map(_before_widening, dot.operands))
    largest = math.prod([2 ** (x.dtype.bits - (x.dtype.kind is dtypes.Kind.SIGNED)) for x in operands])
    pairs = zip(dot.lhs.contracting, dot.rhs.contracting, strict=True)
    axes = max(pairs, key=lambda pair: operands[0].shape[pair[0]])
    extent = operands[0].shape[axes[0]]
    longest = EXACT_FLOAT // largest * extent // dot.sizes.depth
    if EXACT_FLOAT // largest < LEAST_STEPS or longest * MOST_EXACT_PARTS < extent:
        return None
    parts, attributes = -(-extent // longest), dot.attributes | {"allows_winograd": False}
    sums = []
    for start, stop in itertools.pairwise([extent * part // parts for part in range(parts + 1)]):
        pieces = [ops.slice_axis(x, axis, start, stop) for x, axis in zip(operands, axes, strict=True)]
        factors = [ops.convert(piece, dtypes.F32) for piece in pieces]
        sums.append(ops.convert(ops.make(dot.name, factors, dtypes.F32, dot.result.shape, **attributes), dtypes.I32))
    return ops.convert(functools.reduce(ops.Add.of, sums), dot.result.dtype)


def _before_widening(x: Value) -> Value:
    """An integer with the same low 32 bits, which are all that the sum depends on."""
    if x.dtype.bits == 32 and isinstance(x.producer, ops.Convert):
        (source,) = x.producer.operands
        if source.dtype.is_integer or source.dtype is dtypes.BOOL:
            return source
    return x


def _dot_like(dot: Op, operands: Sequence[Value], split: int | None = None) -> Value:
    """The same dot of other operands, unrounded. Those have a new batch axis before contracted axis number `split`."""
    attributes = {key: value for key, value in dot.attributes.items() if key != "family"}
    shape = dot.result.shape
    if split is not None:
        for side in ("lhs", "rhs"):
            new = dot.attributes[f"{side}_contracting_dimensions"][split]
            for key, first in ((f"{side}_batching_dimensions", (new,)), (f"{side}_contracting_dimensions", ())):
                attributes[key] = (*first, *(axis + (axis >= new) for axis in attributes[key]))
        if "permutation" in attributes:
            attributes["permutation"] = (0, *(axis + 1 for axis in dot.permutation))
        attributes["family"] = dot.family
        shape = (operands[1].shape[new], *shape)
    return ops.make(dot.name, operands, arithmetic_type(dot.result.dtype), shape, **attributes)


def _choose_split(extents: Sequence[int], wanted: int) -> tuple[int, int]:
    """Which contracted axis to cut, and into how many parts: evenly if that can be, and best an even number."""
    for position, extent in enumerate(extents):
        for parts in range(wanted, wanted // 3, -1):
            if extent % parts == 0 and (parts % 2 == 0 or parts > 8):
                return position, parts
    return extents.index(max(extents)), min(wanted // 2 * 2, max(extents))


def _merge_depth(dot: Op) -> None:
    """Makes one axis of contracted axes that are neighbours in the memory of both operands."""
    groups = dot.lhs.contracting, dot.rhs.contracting
    if any(map(_is_view, dot.operands)):
        return
    if any(axes != tuple(range(axes[0], axes[0] + len(axes))) for axes in groups):
        return
    for position, (side, axes) in enumerate(zip(("lhs", "rhs"), groups, strict=True)):
        x, first, stop = dot.operands[position], axes[0], axes[-1] + 1
        dot.operands[position] = ops.reshape(x, (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]))
        batching = dot.attributes[f"{side}_batching_dimensions"]
        dot.attributes[f"{side}_batching_dimensions"] = tuple([a - (len(axes) - 1) * (a > first) for a in batching])
        dot.attributes[f"{side}_contracting_dimensions"] = (first,)


def _split_depth(dot: Op) -> Value | None:
    """dot(x, y) = the sum of the dots of parts of the depth, where the result alone is too small to share out."""
    size = dot.sizes
    narrow, wide = sorted((size.lhs, size.rhs))
    blocks = size.batch * -(-wide // BLOCK_ROWS) * -(-narrow // BLOCK_COLUMNS)
    wanted = min(WANTED_BLOCKS // blocks, size.depth // max(LEAST_STEPS, dot.result.size // RESULTS_PER_STEP))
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
    total = ops.reduce(_dot_like(dot, evens, split), (0,), "add")
    if rest:
        rests = [ops.slice_axis(x, axis, parts * length, extents[split]) for x, axis in sides]
        total = ops.Add.of(total, _dot_like(dot, rests))
    return ops.convert(total, dot.result.dtype)
