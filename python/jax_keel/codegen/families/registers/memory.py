"""Arrays that stay in a kernel's buffers, and moving parts of them to and from registers."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_keel.codegen import elements
from jax_keel.codegen.elements import Element
from jax_keel.codegen.families.registers.bank import NOTHING, Array, Bank, Group, chunks, power_of_two, transpose
from jax_keel.codegen.index import strides
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I64
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType


@dataclass(frozen=True)
class Stored:
    """Strides count elements. In a batched kernel, `pointer` is the first lane's, and `shape` is one lane's."""

    pointer: Reg
    dtype: DType
    shape: Shape
    strides: Sequence[int]
    lane_stride: int = 0
    # The kernel never writes it.
    is_fixed: bool = True
    # A small array that never changes is in registers as well.
    loaded: Array | None = None

    def offsets(self, shape: Shape) -> np.ndarray:
        """Of the elements of a window that begins at `pointer`."""
        offsets = np.zeros((), int)
        for extent, stride in zip(shape, self.strides, strict=True):
            offsets = offsets[..., None] + np.arange(extent) * stride
        return offsets

    def at(self, offset: Reg | int) -> Reg:
        scale = 1 + self.dtype.is_complex
        return self.pointer.builder.offset(self.pointer, elements.storage_type(self.dtype), offset * scale)

    def advanced(self, offset: Reg) -> Stored:
        """An offset that differs between lanes leaves a pointer for each lane."""
        if offset.lanes == 1:
            return replace(self, pointer=self.at(offset), loaded=None)
        offset += offset.builder.vector(I64, [lane * self.lane_stride for lane in range(offset.lanes)])
        return replace(self, pointer=self.at(offset), lane_stride=0, loaded=None)


def _read(stored: Stored, offset: int, count: int = 1) -> Element:
    """Consecutive elements. Of a complex type, only one."""
    b, type_, pointer = stored.pointer.builder, elements.storage_type(stored.dtype), stored.at(offset)
    if stored.dtype.is_complex:
        return elements.Complex(*[b.load(type_, b.offset(pointer, type_, k), fixed=stored.is_fixed) for k in (0, 1)])
    value = b.load(type_, pointer, count, fixed=stored.is_fixed)
    padding = [NOTHING] * (power_of_two(count) - count)
    return elements.decode(b, stored.dtype, b.shuffle(value, [*range(count), *padding]) if padding else value)


def _write(stored: Stored, offset: int, value: Element, count: int = 1, mask: Reg | None = None) -> None:
    b, pointer = stored.pointer.builder, stored.at(offset)
    if isinstance(value, Reg):
        bits = elements.encode(b, stored.dtype, value)
        if pointer.lanes == 1:
            bits = b.shuffle(bits, range(count)) if bits.lanes > 1 else b.splat(bits, count)
        b.store(bits, pointer, mask)
    else:
        for half, part in enumerate(value):
            b.store(part, b.offset(pointer, part.type, half), mask)


def _runs(offsets: list[int], groups: list[Group], dtype: DType) -> list[Group]:
    """Splits the groups whose elements are not consecutive in memory."""
    runs = []
    for group in groups:
        is_run = all(offsets[at] == offsets[group[0]] + lane for lane, at in enumerate(group))
        runs += [group] if is_run and not dtype.is_complex else chunks(group, 1)
    return runs


def _batch_runs(offsets: list[int], lanes: int) -> list[Group]:
    runs: list[Group] = []
    for at in sorted(range(len(offsets)), key=offsets.__getitem__):
        if runs and len(runs[-1]) < lanes and offsets[at] == offsets[runs[-1][-1]] + 1:
            runs[-1].append(at)
        else:
            runs.append([at])
    return runs


def _load_batch(bank: Bank, stored: Stored, offsets: list[int]) -> list[Element]:
    b, lanes, stride = bank.b, bank.batch_lanes, stored.lane_stride
    if stride == 1 and not stored.dtype.is_complex:
        return [_read(stored, offset, lanes) for offset in offsets]
    values: dict[int, Element] = {}
    type_ = elements.storage_type(stored.dtype)
    for run in _batch_runs(offsets, 1 if stored.dtype.is_complex else lanes):
        starts = [offsets[run[0]] + lane * stride for lane in range(lanes)]
        if len(run) == 1:
            scalars = zip(*[elements.parts(_read(stored, start)) for start in starts], strict=True)
            values[run[0]] = elements.assemble(stored.dtype, [b.pack(part) for part in scalars])
            continue
        if len(run) == stride <= 4:
            block = b.load(type_, stored.at(starts[0]), lanes * stride, fixed=stored.is_fixed)
            columns = [b.shuffle(block, range(k, lanes * stride, stride)) for k in range(stride)]
        else:
            # A row may run on into the next lane's elements, which spares a load in pieces.
            counts = [lanes if start + lanes <= starts[-1] + len(run) else len(run) for start in starts]
            rows = [b.load(type_, stored.at(x), n, fixed=stored.is_fixed) for x, n in zip(starts, counts, strict=True)]
            columns = transpose([b.shuffle(x, [*range(x.lanes)] + [NOTHING] * (lanes - x.lanes)) for x in rows])
        values |= {at: elements.decode(b, stored.dtype, column) for at, column in zip(run, columns, strict=False)}
    return [values[at] for at in range(len(offsets))]


def _store_batch(bank: Bank, stored: Stored, offsets: list[int], values: list[Element]) -> None:
    b, lanes, stride = bank.b, bank.batch_lanes, stored.lane_stride
    for run in _batch_runs(offsets, 1 if stored.dtype.is_complex or stride == 1 else lanes):
        first = offsets[run[0]]
        if stride == 1 and not stored.dtype.is_complex:
            _write(stored, first, values[run[0]], lanes)
        elif len(run) == 1:
            for lane in range(lanes):
                parts = [b.extract(part, lane) for part in elements.parts(values[run[0]])]
                _write(stored, first + lane * stride, elements.assemble(stored.dtype, parts))
        else:
            columns = [b.splat(elements.encode(b, stored.dtype, *elements.parts(values[at])), lanes) for at in run]
            if len(run) == stride <= 4:
                front, back = (b.shuffle(columns[k], range(2 * lanes), columns[k + 1]) for k in (0, -2))
                places = [k if k < 2 else k + 4 - stride for k in range(stride)]
                interleaved = [k * lanes + lane for lane in range(lanes) for k in places]
                b.store(b.shuffle(front, interleaved, back), stored.at(first))
            else:
                for lane, row in enumerate(transpose(columns + columns[:1] * (lanes - len(run)))):
                    b.store(b.shuffle(row, range(len(run))), stored.at(first + lane * stride))


def load(bank: Bank, stored: Stored, shape: Shape) -> Array:
    """The window of this shape that begins at the pointer."""
    offsets = stored.offsets(shape).ravel().tolist()
    if stored.lane_stride:
        return np.array([bank.add(value) for value in _load_batch(bank, stored, offsets)], int).reshape(shape)
    references = [NOTHING] * len(offsets)
    for run in _runs(offsets, bank.layout(shape, stored.dtype, by_rows=True), stored.dtype):
        bank.place(references, run, _read(stored, offsets[run[0]], len(run)))
    return np.array(references, int).reshape(shape)


def store(bank: Bank, stored: Stored, array: Array, condition: Reg | None = None) -> None:
    """Writes a window that begins at the pointer. The condition differs between lanes only if the pointer does."""
    offsets, references = stored.offsets(array.shape).ravel().tolist(), array.ravel().tolist()
    if stored.pointer.lanes > 1:
        for offset, reference in zip(offsets, references, strict=True):
            _write(stored, offset, bank.scalar(reference), mask=condition)
        return
    with contextlib.nullcontext() if condition is None else bank.b.when(condition):
        if stored.lane_stride:
            _store_batch(bank, stored, offsets, [bank.scalar(reference) for reference in references])
            return
        for run in _runs(offsets, bank.layout(array.shape, stored.dtype, by_rows=True), stored.dtype):
            chosen = [references[at] for at in run]
            if bank.is_packed(chosen) or len(set(chosen)) == 1:
                _write(stored, offsets[run[0]], bank.gather(references, run), len(run))
            else:
                for at in run:
                    _write(stored, offsets[at], bank.scalar(references[at]))


def spill(bank: Bank, array: Array, dtype: DType) -> Stored:
    """A copy on the stack, which an index can address."""
    stack = bank.b.stack(array.size * dtype.size)
    stored = Stored(stack, dtype, array.shape, strides(array.shape), is_fixed=False)
    store(bank, stored, array)
    return stored
