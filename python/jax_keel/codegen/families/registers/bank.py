"""Small arrays in registers.

An array is a NumPy array of references, each to one lane of one register. So a view is NumPy's own view and costs
nothing, and lanes move only when a map needs its operands side by side.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from jax_keel.analysis.registers import FEW, vector_axis
from jax_keel.codegen import elements
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.elements import Complex, Element
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.transposes import swap_blocks
from jax_keel.ir.dtypes import DType

Array = np.ndarray
Function = Callable[..., Sequence[Element]]
# The flat positions of the elements that share a register, lane by lane.
Group = list[int]

# In a group or a list of references: a lane that nobody reads.
NOTHING = -1
# A reference is a register's slot times this, plus the lane.
_SLOT = 64


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def chunks(items: list[int], width: int) -> list[Group]:
    return [items[at : at + width] for at in range(0, len(items), width)]


def along(shape: Sequence[int], axis: int, width: int) -> list[Group]:
    lines = np.moveaxis(np.arange(math.prod(shape)).reshape(shape), axis, -1).reshape(-1, shape[axis])
    return [group for line in lines.tolist() for group in chunks(line, width)]


def transpose(rows: Sequence[Reg]) -> list[Reg]:
    """Of a square: swaps ever smaller blocks across the diagonal, each swap being one instruction on most CPUs."""
    sizes = [len(rows) >> level for level in range(1, len(rows).bit_length())]
    return functools.reduce(swap_blocks, sizes, list(rows))


class Bank:
    """In a batched kernel the lanes belong to the batch, so each element has a register to itself."""

    def __init__(self, b: KernelBuilder, batch_lanes: int = 1, *, is_hot: bool = True) -> None:
        # Code that runs once had better be short than shallow.
        self._few = FEW if is_hot else 1
        self.b = b
        self.batch_lanes = batch_lanes
        self._registers: list[Element] = []
        # How many elements each register has room for.
        self._widths: list[int] = []
        self._slots: dict[Hashable, int] = {}
        self._columns: dict[tuple[Reg, ...], list[Reg]] = {}

    def width(self, dtype: DType) -> int:
        """How many elements a map takes at once."""
        size = max(elements.register_type(dtype).size, 4)
        return 1 if self.batch_lanes > 1 else self.b.target.lanes(size)

    def add(self, value: Element) -> int:
        """The reference to a register's first element."""
        parts = elements.parts(value)
        lanes = max([part.lanes for part in parts])
        key = tuple([(part.name, part.type) for part in parts])
        if key not in self._slots:
            if isinstance(value, Complex):
                value = Complex(self.b.splat(value.real, lanes), self.b.splat(value.imag, lanes))
            self._slots[key] = len(self._registers) * _SLOT
            self._registers.append(value)
            self._widths.append(lanes if self.batch_lanes == 1 else 1)
        return self._slots[key]

    def single(self, value: Element) -> Array:
        return np.array(self.add(value))

    def constant(self, dtype: DType, values: Any) -> Array:
        array = np.asarray(values)
        references = [self.add(elements.constant(self.b, dtype, value)) for value in array.ravel().tolist()]
        return np.array(references, int).reshape(array.shape)

    def is_packed(self, references: Sequence[int]) -> bool:
        """Whether several distinct elements are here, and some share a register."""
        distinct = set(references)
        return len(distinct) > 1 and any(self._widths[reference // _SLOT] > 1 for reference in distinct)

    def scalar(self, reference: int | Array) -> Element:
        slot, lane = divmod(int(reference), _SLOT)
        value = self._registers[slot]
        if self._widths[slot] == 1:
            return value
        if isinstance(value, Complex):
            return Complex(self.b.extract(value.real, lane), self.b.extract(value.imag, lane))
        return self.b.extract(value, lane)

    def number(self, reference: int | Array) -> Reg:
        """An element that is not complex."""
        return elements.parts(self.scalar(reference))[0]

    def vector(self, references: Sequence[int]) -> Element:
        """These elements side by side, or one scalar if they are all the same scalar."""
        distinct = set(references) - {NOTHING}
        first = next(iter(distinct))
        if len(references) == 1 or (len(distinct) == 1 and self._widths[first // _SLOT] == 1):
            return self.scalar(first)
        if isinstance(self._registers[first // _SLOT], Complex):
            return Complex(self._assemble(references, 0), self._assemble(references, 1))
        return self._assemble(references, 0)

    def _assemble(self, references: Sequence[int], part: int) -> Reg:
        b, count = self.b, len(references)
        picks: dict[Reg, dict[int, int]] = {}
        for lane, reference in enumerate(references):
            if reference != NOTHING:
                source = elements.parts(self._registers[reference // _SLOT])[part]
                picks.setdefault(source, {})[lane] = reference % _SLOT
        if len(picks) > FEW and (column := self._column(picks, count)) is not None:
            return column
        known = {lane: x.constant for x, lanes in picks.items() if x.constant is not None for lane in lanes}
        # What changes least often comes first, so that its share of the work is hoisted out of loops.
        sources = sorted([x for x in picks if x.constant is None], key=lambda x: (x.block.depth, -x.lanes))
        if known:
            filler = next(iter(known.values()))
            result = b.vector(next(iter(picks)).type, [known.get(lane, filler) for lane in range(count)])
            placed = {lane: lane for lane in known}
        else:
            result, placed = sources[0], picks[sources.pop(0)]
        for source in sources:
            taken = picks[source]
            if source.lanes == 1 or source.lanes != result.lanes:
                result, placed = self._move(result, placed, count), {lane: lane for lane in placed}
                if source.lanes == len(taken) == 1:
                    result = b.insert(result, source, *taken)
                    placed |= {lane: lane for lane in taken}
                    continue
                source, taken = self._move(source, taken, count), {lane: lane for lane in taken}
            placed = placed | {lane: at + result.lanes for lane, at in taken.items()}
            result = b.shuffle(result, [placed.get(lane, NOTHING) for lane in range(count)], source)
            placed = {lane: lane for lane in placed}
        return self._move(result, placed, count)

    def _column(self, picks: dict[Reg, dict[int, int]], count: int) -> Reg | None:
        """One lane of each of many rows. Its neighbours are likely to be wanted too, and share most of the work."""
        rows = {lane: row for row, taken in picks.items() for lane in taken}
        wanted = {at for taken in picks.values() for at in taken.values()}
        if len(wanted) > 1 or len(rows) > len(picks) or any(row.lanes != count for row in picks):
            return None
        square = tuple([rows.get(lane, next(iter(picks))) for lane in range(count)])
        if square not in self._columns or not all(x.block.is_open for x in self._columns[square]):
            self._columns[square] = transpose(square)
        return self._columns[square][wanted.pop()]

    def _move(self, source: Reg, picks: dict[int, int], count: int) -> Reg:
        if source.lanes == 1:
            return self.b.splat(source, count)
        if source.lanes == count and all(lane == at for lane, at in picks.items()):
            return source
        distinct = set(picks.values())
        filler = distinct.pop() if len(distinct) == 1 and len(picks) > 1 else NOTHING
        return self.b.shuffle(source, [picks.get(lane, filler) for lane in range(count)])

    def layout(self, shape: Sequence[int], dtype: DType, *, by_rows: bool = False) -> list[Group]:
        """How an array lies in registers where nothing else decides: along its last axis, unless another is far better.

        `by_rows` keeps each register's elements next to each other in memory.
        """
        extents = [extent for extent in shape if extent != 1]
        positions, width = np.arange(math.prod(extents)), self.width(dtype)
        if positions.size <= self._few or width == 1:
            return chunks(positions.tolist(), 1)
        axis = vector_axis(extents, width)
        if (by_rows and axis < len(extents) - 1) or extents[axis] <= 2:
            return chunks(positions.tolist(), width)
        return along(extents, axis, width)

    def gather(self, references: list[int], group: Group, *, fill: bool = False) -> Element:
        """With `fill`, unused lanes repeat a used one, so that junk cannot send a function down its slow path."""
        spare = references[max(group)] if fill else NOTHING
        lanes = [references[at] if at != NOTHING else spare for at in group]
        return self.vector(lanes + [spare] * (power_of_two(len(lanes)) - len(lanes)))

    def place(self, references: list[int], group: Group, value: Element) -> None:
        """Records that `value` holds the elements of a group."""
        first = self.add(value)
        step = self._widths[first // _SLOT] > 1
        for lane, at in enumerate(group):
            if at != NOTHING:
                references[at] = first + lane * step

    def apply(
        self, function: Function, columns: list[list[int]], groups: list[Group], *, fill: bool = False
    ) -> list[list[int]]:
        """Calls `function` once for each group. A column has the references of one operand."""
        results: list[list[int]] = []
        for group in groups:
            values = function(*[self.gather(column, group, fill=fill) for column in columns])
            results = results or [[NOTHING] * len(columns[0]) for _ in values]
            for references, value in zip(results, values, strict=True):
                self.place(references, group, value)
        return results

    def map(self, function: Function, arrays: Sequence[Array], dtype: DType, *, is_costly: bool = False) -> list[Array]:
        """`function` of each element of arrays that broadcast together and are not empty. `dtype` is the widest."""
        if all(array.size == 1 for array in arrays):
            shape = max([array.shape for array in arrays], key=len)
            values = function(*[self.scalar(array.item()) for array in arrays])
            return [np.array(self.add(value)).reshape(shape) for value in values]
        if len({array.shape for array in arrays}) > 1:
            arrays = np.broadcast_arrays(*arrays)
        shape = arrays[0].shape
        numbers: dict[tuple[int, ...], int] = {}
        rows = zip(*[array.ravel().tolist() for array in arrays], strict=True)
        inverse = [numbers.setdefault(row, len(numbers)) for row in rows]
        columns = [list(column) for column in zip(*numbers, strict=True)]
        groups = self._arrange(columns, shape if len(numbers) == len(inverse) else (len(numbers),), dtype, is_costly)
        results = self.apply(function, columns, groups, fill=is_costly)
        return [np.array(references)[inverse].reshape(shape) for references in results]

    def _arrange(self, columns: list[list[int]], shape: Sequence[int], dtype: DType, is_costly: bool) -> list[Group]:
        """Follows an operand that is already well packed, so that it needs no shuffle."""
        count, width = len(columns[0]), self.width(dtype)
        dense = chunks(list(range(count)), width)
        if width == 1 or count == 1:
            return dense
        best: tuple[tuple[int, int], list[int]] | None = None
        packed = [column for column in columns if self.is_packed(column)]
        for column in packed:
            slots = {reference // _SLOT for reference in column}
            if len(set(column)) == count and len(slots) <= (len(dense) if is_costly else max(count // 3, len(dense))):
                depth = max([elements.parts(self._registers[slot])[0].block.depth for slot in slots])
                if best is None or (-depth, len(slots)) < best[0]:
                    best = (-depth, len(slots)), column
        if best is not None and max([reference % _SLOT for reference in best[1]]) < 2 * width:
            lanes: dict[int, dict[int, int]] = {}
            for at, reference in enumerate(best[1]):
                lanes.setdefault(reference // _SLOT, {})[reference % _SLOT] = at
            return [
                [found.get(lane, NOTHING) for lane in range(max(found) + 1)] if len(found) > 1 else [*found.values()]
                for found in lanes.values()
            ]
        return dense if is_costly or (packed and count <= FEW) else self.layout(shape, dtype)

    def flatten(self, array: Array, groups: list[Group]) -> list[Reg]:
        """Registers whose types and lanes follow from `groups` alone, as a loop or a branch must pass them on."""
        references = array.ravel().tolist()
        return [
            self.b.splat(part, max(power_of_two(len(group)), part.lanes))
            for group in groups
            for part in elements.parts(self.gather(references, group))
        ]

    def restore(self, registers: Sequence[Reg], groups: list[Group], dtype: DType) -> Array:
        """The inverse of `flatten`, as a flat array."""
        references = [NOTHING] * sum(map(len, groups))
        count = 1 + dtype.is_complex
        for at, group in enumerate(groups):
            self.place(references, group, elements.assemble(dtype, registers[at * count : (at + 1) * count]))
        return np.array(references, int)
