"""A stable merge sort by any comparator. Plain orders never get here: `unify` gives them to a radix sort.

The operands that the comparator reads move with their positions between two sets of scratch columns. The results
are then read through the positions. No comparator, however inconsistent, can lead an access astray.
"""

from __future__ import annotations

from dataclasses import dataclass

from jax_keel.codegen import elements
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Element
from jax_keel.codegen.index import Index
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering
from jax_keel.codegen.point import Point, counter
from jax_keel.codegen.types import I64
from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# A step of a merge waits for a load, the comparator and a conditional move.
_STEP_CYCLES = 12


@dataclass(frozen=True)
class _Column:
    """Two halves of `length + 1` elements: a merge looks at the element past the end of a run that is used up."""

    dtype: DType
    memory: Reg
    length: int

    def _address(self, half: Reg, position: Reg) -> Index:
        return counter(half * (self.length + 1) + position, 2 * self.length + 2)

    def load(self, point: Point, half: Reg, position: Reg) -> Element:
        return point.load(self.dtype, self.memory, 2 * self.length + 2, self._address(half, position))

    def store(self, point: Point, half: Reg, position: Reg, value: Element) -> None:
        point.store(self.dtype, value, self.memory, self._address(half, position))


def schedule(fusion: ops.Fusion, target: Target) -> Kernel:
    region = fusion.regions[0]
    op = fusion.lead
    assert isinstance(op, ops.Sort)
    comparator, shape, axis = op.regions[0], op.result.shape, op.dimension
    (rows, along), place = indexing.group_axes(shape, ([x for x in range(len(shape)) if x != axis], [axis]))
    length = along.extent
    lowering = Lowering(region)
    inputs = [lowering.element(operand, place) for operand in op.operands]

    b = KernelBuilder(target)

    def column(dtype: DType) -> _Column:
        return _Column(dtype, b.scratch((2 * length + 2) * dtype.size), length)

    read = {*comparator.results, *(operand for inner in comparator.ops for operand in inner.operands)}
    keys = {
        number: column(operand.dtype)
        for number, operand in enumerate(op.operands)
        if not read.isdisjoint(comparator.parameters[2 * number : 2 * number + 2])
    }
    positions = column(dtypes.I32 if length < 1 << 31 else dtypes.I64)
    passes = (length - 1).bit_length()
    with b.loop(b.begin, b.end) as chunk:
        row = Point(b).at({rows: counter(chunk.index, rows.extent)})
        with b.loop(0, length) as loop:
            point, half = row.at({along: counter(loop.index, length)}), b.constant(I64, 0)
            positions.store(point, half, loop.index, elements.from_index(b, positions.dtype, loop.index))
            for number, key in keys.items():
                key.store(point, half, loop.index, point.value(inputs[number]))
        if passes:
            with b.loop(0, passes) as loop:
                _merge_runs(row, comparator, keys, positions, loop.index)
        with b.loop(0, length) as loop:
            point = row.at({along: counter(loop.index, length)})
            (origin,) = elements.parts(positions.load(point, b.constant(I64, passes % 2), loop.index))
            source = row.at({along: counter(origin.to(I64), length)})
            for number, result in enumerate(region.results, len(region.parameters)):
                value = source.value(inputs[result.index])
                point.store(result.dtype, value, b.buffer(number), indexing.flatten(place, shape))
    return b.kernel(chunks=rows.extent, seconds=costs.seconds(op.result.size * (passes + 1) * _STEP_CYCLES))


def _merge_runs(point: Point, comparator: Graph, keys: dict[int, _Column], positions: _Column, level: Reg) -> None:
    """Merges each two runs of 2^level elements of one half into the other half."""
    b, length = point.b, positions.length
    width, half = level.like(1) << level, level & 1
    with b.loop(0, length, width * 2) as pair:
        middle, end = b.minimum(pair.index + width, length), b.minimum(pair.index + width * 2, length)
        with b.loop(pair.index, end, carried=[pair.index, middle]) as loop:
            left, right = loop.carried
            arguments = [
                keys[number // 2].load(point, half, left if number % 2 else right)
                if number // 2 in keys
                else elements.constant(b, parameter.dtype, parameter.dtype.numpy.type(1))
                for number, parameter in enumerate(comparator.parameters)
            ]
            (right_is_less,) = elements.parts(elements.apply_region(b, comparator, arguments)[0])
            takes_right = (left >= middle) | ((right < end) & right_is_less)
            taken = b.select(takes_right, right, left)
            for column in (*keys.values(), positions):
                column.store(point, half ^ 1, loop.index, column.load(point, half, taken))
            loop.next = [left + (~takes_right).to(I64), right + takes_right.to(I64)]
