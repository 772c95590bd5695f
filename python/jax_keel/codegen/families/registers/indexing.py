"""Reads and writes at indices that only the running kernel knows: by address in memory, by selects in registers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jax_keel.codegen import elements
from jax_keel.codegen.families.registers import memory
from jax_keel.codegen.families.registers.bank import Array, Bank
from jax_keel.codegen.families.registers.memory import Stored
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import BOOL, I32, I64, U32, U64
from jax_keel.ir import dtypes, ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Op

Held = Array | Stored
Start = Reg | int

# With more places than this for a window to be, a trip through the stack is cheaper than a select for each.
_SELECTED_PLACES = 4
# Likewise for a gather from memory, where each lane has a place of its own.
_SELECTED_LANE_PLACES = 16


def in_registers(held: Held) -> Array:
    array = held.loaded if isinstance(held, Stored) else held
    assert array is not None, "a large array is used whole"
    return array


def _unsigned(index: Reg, high: int) -> Reg:
    """In a type in which negative numbers become larger than `high`."""
    wide = index.lanes == 1 or index.type.bits == 64 or high >= 1 << 31
    return index.to(I64 if wide else I32).bitcast(U64 if wide else U32)


def clamp(index: Reg, high: int) -> Start:
    b = index.builder
    if index.constant is not None or high == 0:
        return min(max(int(index.constant or 0), 0), high)
    index = _unsigned(b.maximum(index, 0) if index.type.is_signed else index, high)
    return b.minimum(index, high)


def _advance(stored: Stored, starts: Sequence[Start]) -> Stored:
    b = stored.pointer.builder
    terms = [
        (start.to(I64) if isinstance(start, Reg) else b.constant(I64, start)) * stride
        for start, stride in zip(starts, stored.strides, strict=True)
    ]
    return stored.advanced(sum(terms, b.constant(I64, 0)))


def choose(bank: Bank, dtype: DType, condition: Array, then: Array, otherwise: Array) -> Array:
    return bank.map(lambda c, x, y: [elements.select(bank.b, c, x, y)], [condition, then, otherwise], dtype)[0]


def read(bank: Bank, source: Held, dtype: DType, starts: Sequence[Start], sizes: Shape) -> Array:
    """A window. The starts keep it in bounds."""
    moving = [(axis, start) for axis, start in enumerate(starts) if isinstance(start, Reg)]
    places = math.prod([source.shape[axis] - sizes[axis] + 1 for axis, _ in moving])
    is_addressed = places > _SELECTED_LANE_PLACES or (moving and all(x.lanes == 1 for _, x in moving))
    if isinstance(source, Stored) and (source.loaded is None or is_addressed):
        return memory.load(bank, _advance(source, starts), sizes)
    array = in_registers(source)
    if places > _SELECTED_PLACES and bank.batch_lanes == 1:
        return memory.load(bank, _advance(memory.spill(bank, array, dtype), starts), sizes)
    known = [slice(None) if isinstance(x, Reg) else slice(x, x + n) for x, n in zip(starts, sizes, strict=True)]
    array = array[(*known, ...)]
    for axis, start in moving:
        windows = [array.take(range(at, at + sizes[axis]), axis) for at in range(array.shape[axis] - sizes[axis] + 1)]
        array = windows[0]
        for at, window in enumerate(windows[1:], 1):
            array = choose(bank, dtype, bank.single(start.eq(at)), window, array)
    return array


def write(
    bank: Bank, target: Held, dtype: DType, starts: Sequence[Start], update: Array, condition: Reg | None = None
) -> Held:
    """A large array is changed in place. The starts keep the window in bounds."""
    if isinstance(target, Stored) and target.loaded is None:
        memory.store(bank, _advance(target, starts), update, condition)
        return target
    result = in_registers(target).copy()
    known = [slice(None) if isinstance(x, Reg) else slice(x, x + n) for x, n in zip(starts, update.shape, strict=True)]
    band = result[(*known, ...)]
    moving = {axis: start for axis, start in enumerate(starts) if isinstance(start, Reg)}
    # One slab of the update at a time: it goes where the position along each moving axis is the slab's.
    for place in itertools.product(*[range(update.shape[axis]) for axis in moving]):
        slab, mask = update, bank.single(bank.b.constant(BOOL, 1) if condition is None else condition)
        for (axis, start), at in zip(moving.items(), place, strict=True):
            slab = slab.take([at], axis)
            line = (np.arange(band.shape[axis]) - at).reshape([-1 if k == axis else 1 for k in range(band.ndim)])
            operands = [mask, bank.constant(dtypes.I32, line), bank.single(start.to(I32))]
            mask = bank.map(lambda held, position, wanted: [held & position.eq(wanted)], operands, dtypes.I32)[0]
        band[...] = choose(bank, dtype, mask, slab, band) if moving or condition is not None else slab
    return result


def dynamic_slice(bank: Bank, op: Op, operands: Sequence[Held], shape: Shape) -> Held:
    source, starts = operands[0], _starts(bank, operands[0], operands[1:], shape)
    window = read(bank, source, op.result.dtype, starts, shape)
    if isinstance(source, Stored) and source.is_fixed and all(isinstance(x, int) or x.lanes == 1 for x in starts):
        # A further index into the window can then go straight to memory.
        return replace(_advance(source, starts), shape=shape, loaded=window)
    return window


def reshape(held: Held, shape: Shape) -> Held:
    """Keeps an array's place in memory if only axes of extent 1 come and go."""
    array = in_registers(held).reshape(shape)
    if not isinstance(held, Stored) or [n for n in held.shape if n != 1] != [n for n in shape if n != 1]:
        return array
    strides = (stride for stride, extent in zip(held.strides, held.shape, strict=True) if extent != 1)
    return replace(held, shape=shape, strides=tuple([0 if n == 1 else next(strides) for n in shape]), loaded=array)


def dynamic_update_slice(bank: Bank, op: Op, operands: Sequence[Held], shape: Shape) -> Held:
    update = in_registers(operands[1])
    return write(bank, operands[0], op.result.dtype, _starts(bank, operands[0], operands[2:], update.shape), update)


def _starts(bank: Bank, whole: Held, indices: Sequence[Held], sizes: Shape) -> list[Start]:
    triples = zip(indices, whole.shape, sizes, strict=True)
    return [clamp(bank.number(in_registers(index)), extent - size) for index, extent, size in triples]


def _index_vectors(indices: Held, axis: int) -> Array:
    array = in_registers(indices)
    return array[..., None] if axis == array.ndim else np.moveaxis(array, axis, -1)


def _batch_starts(rank: int, place: Shape, axes: Sequence[int], index_axes: Sequence[int], skipped: int) -> list[Start]:
    starts: list[Start] = [0] * rank
    for axis, index_axis in zip(axes, index_axes, strict=True):
        starts[axis] = place[index_axis - (index_axis > skipped)]
    return starts


def gather(bank: Bank, op: ops.Gather, operands: Sequence[Held], shape: Shape) -> Held:
    source, vectors = operands[0], _index_vectors(operands[1], op.index_vector_dim)
    sizes = tuple([max(min(size, extent), 1) for size, extent in zip(op.slice_sizes, source.shape, strict=True)])
    result = np.empty(shape, int)
    windows = np.moveaxis(result, op.offset_dims, range(-len(op.offset_dims), 0))
    for place in np.ndindex(vectors.shape[:-1]):
        batching = op.operand_batching_dims, op.start_indices_batching_dims
        starts = _batch_starts(len(sizes), place, *batching, op.index_vector_dim)
        for axis, reference in zip(op.start_index_map, vectors[place], strict=True):
            starts[axis] = clamp(bank.number(reference), source.shape[axis] - sizes[axis])
        windows[place] = read(bank, source, op.result.dtype, starts, sizes).reshape(windows.shape[len(place) :])
    return result


def scatter(bank: Bank, op: ops.Scatter, operands: Sequence[Held], shape: Shape) -> Held:
    """Of one operand. A window that is partly out of bounds is dropped whole."""
    target, dtype, vectors = operands[0], op.result.dtype, _index_vectors(operands[1], op.index_vector_dim)
    windows = np.moveaxis(in_registers(operands[2]), op.update_window_dims, range(-len(op.update_window_dims), 0))
    extents = iter(windows.shape[vectors.ndim - 1 :])
    dropped = (*op.inserted_window_dims, *op.input_batching_dims)
    sizes = tuple([1 if axis in dropped else next(extents) for axis in range(len(shape))])

    def combine(old: elements.Element, new: elements.Element) -> list[elements.Element]:
        return elements.apply_region(bank.b, op.regions[0], [old, new])

    for place in np.ndindex(vectors.shape[:-1]):
        batching = op.input_batching_dims, op.scatter_indices_batching_dims
        starts = _batch_starts(len(shape), place, *batching, op.index_vector_dim)
        inside = bank.b.constant(BOOL, 1)
        for axis, reference in zip(op.scatter_dims_to_operand_dims, vectors[place], strict=True):
            index, high = bank.number(reference), shape[axis] - sizes[axis]
            inside &= _unsigned(index, high) <= high
            start = clamp(index, high)
            # Lanes that differ in whether they write need an address each.
            starts[axis] = bank.b.splat(bank.b.constant(I64, 0), index.lanes) if index.lanes > 1 > high else start
        if inside.constant == 0:
            continue
        update = np.reshape(windows[place], sizes)
        if op.combiner != "assign":
            update = bank.map(combine, [read(bank, target, dtype, starts, sizes), update], dtype)[0]
        target = write(bank, target, dtype, starts, update, None if inside.constant else inside)
    return target
