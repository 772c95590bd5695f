"""A dot as `sum[batch, row, column] = left[batch, row, depth] * right[batch, depth, column]`.

Each of the four is one flat axis, however many of the dot's axes it stands for. Vectors run along the columns.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Apply, Constant, Load, Lookup, Node, walk
from jax_keel.codegen.index import Atom, Axis, Index, Quotient
from jax_keel.codegen.lowering import Lowering, Place, convert, operand_places
from jax_keel.ir import ops
from jax_keel.ir.dtypes import BF16, F32, F64, U32, DType
from jax_keel.ir.graph import Value
from jax_keel.machine.target import Target

# Cycles for each lane of a vector whose elements are not neighbours in memory.
SCATTERED_CYCLES = 1.5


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
    # Each step takes two bfloat16 products, and an operand's element is the bits of both factors.
    is_paired: bool


def pose(dot: ops.Contraction, lowering: Lowering, target: Target) -> Iterator[Problem]:
    """The ways to see a dot. Either operand may be the right one, and its outer axes may count as batch."""
    shape, (lhs, _) = dot.result.shape, dot.operands
    natural = dot.permutation or range(len(shape))
    batched, lhs_end = len(dot.lhs.batch), lhs.rank - len(dot.lhs.contracting)
    groups: list[list[int]] = [[], [], []]
    for axis, extent in enumerate(shape):
        if extent > 1:
            groups[(natural[axis] >= batched) + (natural[axis] >= lhs_end)].append(axis)
    batch, *free = groups
    is_paired = target.has_bf16_dot and lhs.dtype is BF16 and dot.result.dtype is not F64 and dot.sizes.depth % 2 == 0
    for side in sorted((0, 1), key=lambda side: free[side][-1:], reverse=True):
        for outer in range(len(free[side])):
            axes = sorted(batch + free[side][:outer]), free[1 - side], free[side][outer:]
            yield _problem(dot, lowering, side, axes, is_paired)


def _problem(
    dot: ops.Contraction, lowering: Lowering, side: int, groups: Sequence[Sequence[int]], is_paired: bool
) -> Problem:
    dtype, shape = arithmetic_type(dot.result.dtype), dot.result.shape
    place, axes = [indexing.ZERO] * len(shape), []
    for group in groups:
        extents = [shape[axis] for axis in group]
        axes.append(Axis(math.prod(extents)))
        for axis, at in zip(group, indexing.unflatten(indexing.of(axes[-1]), extents), strict=True):
            place[axis] = at
    summed = [dot.operands[0].shape[axis] for axis in dot.lhs.contracting]
    depth = Axis(math.prod(summed) // (1 + is_paired))

    def factors(step: Index) -> list[Node]:
        places = operand_places(dot, (*place, *indexing.unflatten(step, summed)))
        return [lowering.element(value, at) for value, at in zip(dot.operands, places, strict=True)]

    step = indexing.of(depth)
    if is_paired:
        nodes = list(map(_pair, factors(step * 2), factors(step * 2 + 1)))
    else:
        nodes = [convert(node, dot.operands[0].dtype, dtype) for node in factors(step)]
    (batch, rows, columns), address = axes, indexing.flatten(place, shape)
    return Problem(dtype, batch, rows, columns, depth, nodes[1 - side], nodes[side], tuple(place), address, is_paired)


def _pair(low: Node, high: Node) -> Node:
    """A float32 with the bits of two bfloat16. It is only ever moved."""
    if type(low) is Load and type(high) is Load and (high.buffer, high.address) == (low.buffer, low.address + 1):
        if all(number % 2 == 0 for number in (low.address.constant, *low.address.terms.values())):
            return Load(F32, low.buffer, low.size // 2, low.address // 2)
    word = Value(U32, ())
    to_bits = ops.bitcast_convert(Value(F32, ()), U32).producer
    low, high = (Apply(to_bits, [convert(node, BF16, F32)]) for node in (low, high))
    low = Apply(ops.ShiftRightLogical.of(word, word).producer, [low, Constant(U32, 16)])
    return Apply(ops.bitcast_convert(word, F32).producer, [Apply(ops.Or.of(word, word).producer, [low, high])])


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


def is_contiguous(index: Index, axis: Axis, lanes: int) -> bool:
    """Whether each aligned vector along an axis has neighbouring addresses, or a single one."""
    return index.stride(axis) in (0, 1, -1) and all(
        atom is axis or (type(atom) is Quotient and _is_aligned(atom, axis, lanes)) for atom in part(index, axis).terms
    )


def _is_aligned(quotient: Quotient, axis: Axis, lanes: int) -> bool:
    others = quotient.dividend - indexing.of(axis)
    steps = (quotient.divisor, others.constant, *others.terms.values())
    return not part(others, axis).terms and all(step % lanes == 0 for step in steps)


def vector_cycles(root: Node, axis: Axis, lanes: int) -> float:
    """An estimate for evaluating one vector along an axis."""
    cycles = 0.0
    for node, times in walk([root]):
        if type(node) is Apply:
            cycles += times * node.op.cycles
        elif type(node) is Load:
            cycles += times * (1 if is_contiguous(node.address, axis, lanes) else SCATTERED_CYCLES * lanes)
        else:
            cycles += times * len(node.indices())
    return cycles
