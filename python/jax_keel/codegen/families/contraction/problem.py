"""A dot as `sum[batch, row, column] = left[batch, row, depth] * right[batch, depth, column]`.

Each of the four is one flat axis, however many of the dot's axes it stands for. Vectors run along the columns.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.analysis.storage import integer_type
from jax_keel.codegen import index as indexing
from jax_keel.codegen import isa
from jax_keel.codegen.expression import Apply, Constant, Load, Lookup, Node, outer_loads, walk
from jax_keel.codegen.index import Atom, Axis, Index, Quotient
from jax_keel.codegen.isa.table import SIGN_BITS, MicroKernel
from jax_keel.codegen.lowering import Lowering, Place, apply, convert, operand_places
from jax_keel.ir import ops
from jax_keel.ir.dtypes import F32, I8, I16, I32, U32, DType
from jax_keel.ir.graph import Op, Value
from jax_keel.machine.costs import GATHER_CYCLES
from jax_keel.machine.target import Target

# For a short vector that is loaded and shuffled.
_SPREAD_CYCLES = 2


@dataclass(frozen=True)
class Problem:
    dtype: DType
    batch: Axis
    rows: Axis
    columns: Axis
    depth: Axis
    left: Node
    right: Node
    # Where the sum lies in the dot's result.
    place: Place
    address: Index
    # A step of the depth, and an element of an operand, is one of its groups.
    micro_kernel: MicroKernel


def pose(dot: ops.Contraction, lowering: Lowering, target: Target) -> Iterator[Problem]:
    """The ways to see a dot. Either operand may be the right one, and its outer axes may count as batch."""
    batch, *free = _roles(dot)
    for side in sorted((0, 1), key=lambda side: free[side][-1:], reverse=True):
        operands = integer_type(dot.operands[1 - side]), integer_type(dot.operands[side])
        row = isa.best(target, operands, arithmetic_type(dot.result.dtype), dot.sizes.depth)
        for outer in range(len(free[side])):
            axes = [sorted(batch + free[side][:outer]), free[1 - side], free[side][outer:]]
            yield _problem(dot, lowering, side, axes, row)


def pose_stream(dot: ops.Contraction, lowering: Lowering, parts: Axis, target: Target) -> Problem:
    """The matrix is the right operand. If the sum is cut into blocks, `parts` counts them."""
    assert dot.stream
    side, dtype, (batch, *free) = dot.stream.slot, arithmetic_type(dot.result.dtype), _roles(dot)
    row = isa.best(target, (dtype, dtype), dtype, depth=1)
    problem = _problem(dot, lowering, side, [batch, free[1 - side], free[side]], row)
    if not dot.blocks:
        return problem
    place = (indexing.of(parts), *problem.place)
    return replace(problem, place=place, address=indexing.flatten(place, dot.result.shape))


def _roles(dot: ops.Contraction) -> list[list[int]]:
    """The axes of the result that are the batch, the first operand's own, and the second's."""
    groups: list[list[int]] = [[], [], []]
    for axis, (extent, (left, right)) in enumerate(zip(dot.iteration_space()[0], dot.result_axes(), strict=False)):
        if extent > 1:
            groups[2 if left is None else 1 if right is None else 0].append(axis)
    return groups


def _problem(dot: ops.Contraction, lowering: Lowering, side: int, groups: list[list[int]], row: MicroKernel) -> Problem:
    dtype, shape = arithmetic_type(dot.result.dtype), dot.result.shape[bool(dot.blocks) :]
    (batch, rows, columns), place = indexing.group_axes(shape, groups)
    summed = [dot.operands[0].shape[axis] for axis in dot.lhs.contracting]
    depth = Axis(dot.sizes.depth // row.depth_group)
    steps = [indexing.unflatten(indexing.of(depth) * row.depth_group + k, summed) for k in range(row.depth_group)]
    places = zip(*[operand_places(dot, (*place, *step)) for step in steps], strict=True)
    pairs = zip(dot.operands, places, strict=True)
    nodes = [_group([lowering.element(x, at) for at in group], x.dtype, dtype) for x, group in pairs]
    if row.flips_left:
        nodes[1 - side] = apply(ops.Xor, dtype, nodes[1 - side], Constant(dtype, SIGN_BITS))
    address = indexing.flatten(place, shape)
    return Problem(dtype, batch, rows, columns, depth, nodes[1 - side], nodes[side], place, address, row)


def _group(nodes: list[Node], dtype: DType, lane: DType) -> Node:
    """One element converted to a lane's type, or the bits of several bfloat16 or integers that share 32 bits."""
    count, bits = len(nodes), 32 // len(nodes)
    if count == 1:
        return convert(nodes[0], dtype, lane)
    if type(first := nodes[0]) is Apply and dtype.is_integer and _extends(first.op):
        dtype, nodes = first.op.operand.dtype, [node.children()[0] for node in nodes]
    if dtype.bits == bits and (whole := _together(nodes, lane)):
        return whole
    if dtype.bits == 8 and count == 2 and (whole := _together(nodes, I16)):
        return _bitcast(_spread_bytes(whole, dtype is I8), I32, lane)
    fields = []
    for k, node in enumerate(reversed(nodes)):
        if dtype.is_float:
            top = _bitcast(convert(node, dtype, F32), F32, U32)
        else:
            top = apply(ops.ShiftLeft, U32, convert(node, dtype, U32), Constant(U32, 32 - bits))
        fields.append(apply(ops.ShiftRightLogical, U32, top, Constant(U32, k * bits)) if k else top)
    return _bitcast(functools.reduce(lambda high, low: apply(ops.Or, U32, low, high), fields), U32, lane)


def _spread_bytes(pair: Node, is_signed: bool) -> Node:
    """Two bytes, each extended to 16 bits."""

    def by(kind: type[Op], node: Node, number: int) -> Node:
        return apply(kind, I32, node, Constant(I32, number))

    word = convert(pair, I16, I32)
    high = by(ops.And, by(ops.ShiftLeft, word, 8), -1 << 16 if is_signed else 0xFF << 16)
    if not is_signed:
        return apply(ops.Or, I32, high, by(ops.And, word, 0xFF))
    low = by(ops.ShiftRightArithmetic, by(ops.ShiftLeft, word, 24), 8)
    return apply(ops.Or, I32, high, by(ops.ShiftRightLogical, low, 16))


def _extends(op: Op) -> bool:
    return isinstance(op, ops.Convert) and op.operand.dtype.is_integer and op.result.dtype.bits == 32


def _together(nodes: list[Node], dtype: DType) -> Load | None:
    """One load of a type as wide as all of them, if they are neighbours."""
    first, count = nodes[0], len(nodes)
    if type(first) is not Load or any(x % count for x in (first.address.constant, *first.address.terms.values())):
        return None
    run = [(first.buffer, first.address + k) for k in range(count)]
    is_run = run == [type(node) is Load and (node.buffer, node.address) for node in nodes]
    return Load(dtype, first.buffer, first.size // count, first.address // count) if is_run else None


def _bitcast(node: Node, source: DType, to: DType) -> Node:
    return Apply(ops.BitcastConvert([Value(source, ())], [(to, ())]), [node])


def depends(atom: Atom, axis: Axis) -> bool:
    if type(atom) is Quotient:
        return any(depends(inner, axis) for inner in atom.dividend.terms)
    if type(atom) is Lookup:
        indices = (index for node, _ in walk([atom.node]) for index in node.indices())
        return any(axis in index.atoms() for index in indices)
    return atom is axis


def part(index: Index, axis: Axis) -> Index:
    """The terms that depend on an axis."""
    return Index({atom: coefficient for atom, coefficient in index.terms.items() if depends(atom, axis)})


def stride(index: Index, axis: Axis) -> int | None:
    """The one step that an index takes along the whole of an axis, if there is one."""
    return index.stride(axis) if all(atom is axis for atom in part(index, axis).terms) else None


def panels(index: Index, axis: Axis) -> tuple[int, int] | None:
    """If an index runs through panels of an axis: how many elements each has, and the step from one to the next."""
    others = [(atom, step) for atom, step in part(index, axis).terms.items() if atom is not axis]
    if len(others) != 1 or index.stride(axis) != 1 or type(quotient := others[0][0]) is not Quotient:
        return None
    return (quotient.divisor, quotient.divisor + others[0][1]) if quotient.dividend == indexing.of(axis) else None


def is_contiguous(index: Index, axis: Axis, lanes: int) -> bool:
    """Whether each aligned vector along an axis has neighbouring addresses, or a single one."""
    return index.stride(axis) in (0, 1, -1) and all(
        atom is axis or (type(atom) is Quotient and _is_aligned(atom, axis, lanes)) for atom in part(index, axis).terms
    )


def _is_aligned(quotient: Quotient, axis: Axis, lanes: int) -> bool:
    others = quotient.dividend - indexing.of(axis)
    steps = (quotient.divisor, others.constant, *others.terms.values())
    return not part(others, axis).terms and all(step % lanes == 0 for step in steps)


def _is_spread(index: Index, axis: Axis, lanes: int) -> bool:
    """Whether a vector repeats each element of a shorter one, as where several codes share a word."""
    (atom, step), *others = part(index, axis).terms.items() or [(axis, 0)]
    is_divided = type(atom) is Quotient and atom.dividend == indexing.of(axis) and lanes % atom.divisor == 0
    return is_divided and step == 1 and not others


def vector_cycles(root: Node, axis: Axis, lanes: int) -> float:
    """An estimate for evaluating one vector along an axis."""
    cycles = 0.0
    for node, times in walk([root]):
        if type(node) is Apply:
            cycles += times * node.op.cycles
        elif type(node) is Load:
            scattered = _SPREAD_CYCLES if _is_spread(node.address, axis, lanes) else GATHER_CYCLES * lanes
            cycles += times * (1 if is_contiguous(node.address, axis, lanes) else scattered)
        else:
            cycles += times * len(node.indices())
    return cycles


def largest_load(root: Node) -> Load | None:
    """Of a widened operand: what reads its stored elements, and not their scales."""
    return max(outer_loads([root]), key=lambda load: load.size, default=None)
