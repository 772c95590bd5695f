"""Reductions, dots and cumulative ops of arrays in registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax_keel.analysis.numerics import arithmetic_type
from jax_keel.analysis.registers import FEW
from jax_keel.codegen import accumulators, elements
from jax_keel.codegen.elements import Element
from jax_keel.codegen.families.registers.bank import Array, Bank, Function, along, chunks, power_of_two, vector_axis
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir import dtypes, ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType

# A dot of scalars with up to this many products stays scalar.
_SCALAR_PRODUCTS = 27
# A sum of more products than this runs as two chains, to halve its latency.
_CHAIN = 5


def _convert(bank: Bank, array: Array, source: DType, to: DType) -> Array:
    return array if source is to else bank.map(lambda x: [elements.convert(bank.b, source, to, x)], [array], to)[0]


def _combiner(bank: Bank, name: str, dtype: DType) -> Function:
    return lambda x, y: [elements.combine(bank.b, name, dtype, x, y)]


def _tree(bank: Bank, function: Function, arrays: list[Array], dtype: DType) -> list[Array]:
    """Folds the last axis by halves, in an order that suits vectors. The function must be commutative."""
    while (count := arrays[0].shape[-1]) > 1:
        half = power_of_two(count) // 2
        pairs = count - half
        joined = bank.map(function, [x[..., :pairs] for x in arrays] + [x[..., half:] for x in arrays], dtype)
        arrays = [np.concatenate([new, old[..., pairs:half]], -1) for new, old in zip(joined, arrays, strict=True)]
    return [array[..., 0] for array in arrays]


def _to_last(array: Array, axes: Sequence[int]) -> Array:
    """With these axes as one, at the end."""
    moved = np.moveaxis(array, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: array.ndim - len(axes)], math.prod([array.shape[axis] for axis in axes]))


def reduce(bank: Bank, op: ops.Reduce, operands: Sequence[Array], shape: Shape) -> list[Array]:
    count, source = len(op.results), op.result.dtype
    inputs, values = [_to_last(x, op.dimensions) for x in operands[:count]], list(operands[count:])

    def region(*arguments: Element) -> list[Element]:
        return elements.apply_region(bank.b, op.regions[0], arguments)

    if not op.combiner or not inputs[0].size:
        for step in range(inputs[0].shape[-1]):
            values = bank.map(region, values + [x[..., step] for x in inputs], source)
        return [np.broadcast_to(value, shape) for value in values]
    if count > 1 and _counts_up(bank, op, inputs[1], values):
        return _first_extreme(bank, op, *inputs)
    if count > 1:
        return bank.map(region, values + _tree(bank, region, inputs, source), source)
    held = op.held
    terms, initial = (_convert(bank, x, source, held.dtype) for x in (inputs[0], values[0]))
    return [_convert(bank, _fold(bank, op.combiner, held, initial, terms), held.dtype, source)]


def _fold(bank: Bank, combiner: ops.Combiner, held: ops.Accumulator, initial: Array, terms: Array) -> Array:
    """Of the last axis. All are of the accumulator's type."""
    dtype, combine = held.dtype, _combiner(bank, combiner, held.dtype)
    if held.is_ordered:
        for step in range(terms.shape[-1]):
            (initial,) = bank.map(combine, [initial, terms[..., step]], dtype)
        return initial
    if held.is_compensated:
        arrays = [terms, np.full(terms.shape, bank.constant(dtype, 0))]
        arrays = _tree(bank, lambda *x: accumulators.add_compensated(dtype, x[:2], x[2:]), arrays, dtype)
        (folded,) = bank.map(lambda *x: [accumulators.settle(dtype, x)], arrays, dtype)
    else:
        (folded,) = _tree(bank, combine, [terms], dtype)
    is_neutral = initial == bank.constant(dtype, ops.neutral(combiner, dtype))
    return folded if is_neutral else bank.map(combine, [initial, folded], dtype)[0]


def _counts_up(bank: Bank, op: ops.Reduce, indices: Array, initials: list[Array]) -> bool:
    """Whether an argmax or argmin counts from zero without wrapping, and its initial values can never win."""
    dtype, index_type = (result.dtype for result in op.results)
    if dtype.is_complex or not index_type.is_integer or indices.shape[-1] > 1 << index_type.bits - 1:
        return False
    worst = bank.constant(dtype, ops.identity("maximum" if op.combiner == "argmax" else "minimum", dtype))
    numbers = bank.constant(index_type, np.arange(indices.shape[-1]))
    return bool(initials[0] == worst and initials[1] == numbers[0] and (indices == numbers).all())


def _first_extreme(bank: Bank, op: ops.Reduce, values: Array, indices: Array) -> list[Array]:
    """Pairs neighbours, so that a tie goes to the left one without a look at the indices."""
    b = bank.b

    def pick(left: Reg, left_index: Reg, right: Reg, right_index: Reg) -> list[Element]:
        stays = left >= right if op.combiner == "argmax" else left <= right
        if left.type.is_float:
            stays |= b.is_nan(left)
        return [b.select(stays, left, right), b.select(stays, left_index, right_index)]

    arrays = [values, indices]
    while (count := arrays[0].shape[-1]) > 1:
        end = count - count % 2
        joined = bank.map(pick, [x[..., side:end:2] for side in (0, 1) for x in arrays], op.result.dtype)
        arrays = [np.concatenate([new, old[..., end:]], -1) for new, old in zip(joined, arrays, strict=True)]
    return [array[..., 0] for array in arrays]


def cumulative(bank: Bank, op: ops.Cumulative, operands: Sequence[Array], shape: Shape) -> list[Array]:
    source, held = op.result.dtype, op.held
    dtype = held.dtype

    def step(*arguments: Element) -> Sequence[Element]:
        return accumulators.advance(bank.b, op, held, arguments[:-1], arguments[-1])

    result = _convert(bank, operands[0], source, dtype).copy()
    slabs = np.moveaxis(result, op.dimension, 0)[:: -1 if op.reverse else 1]
    running = [slabs[0, ...], *[bank.constant(dtype, 0)] * held.is_compensated]
    for at in range(1, len(slabs)):
        running = settled = bank.map(step, [*running, slabs[at, ...]], dtype)
        if held.is_compensated:
            settled = bank.map(lambda *x: [accumulators.settle(dtype, x)], running, dtype)
        slabs[at] = settled[0]
    return [_convert(bank, result, dtype, source)]


def _factors(op: ops.Dot, operands: Sequence[Array], shape: Shape) -> list[Array]:
    """Both operands, with the result's axes and then one for all that are contracted."""
    space = (*shape, *[operands[0].shape[axis] for axis in op.lhs.contracting])
    axis_map, points = op.axis_map(), np.indices(space, sparse=True)
    factors = [np.broadcast_to(x[axis_map.locate(slot, points, 0)], space) for slot, x in enumerate(operands)]
    return [factor.reshape(*shape, -1) for factor in factors]


def dot_general(bank: Bank, op: ops.Dot, operands: Sequence[Array], shape: Shape) -> list[Array]:
    b, dtype, held = bank.b, arithmetic_type(op.result.dtype), op.held
    plus: ops.Combiner
    times, plus = ("and", "or") if dtype is dtypes.BOOL else ("multiply", "add")
    if not operands[0].size:
        return [np.full(shape, bank.constant(op.result.dtype, 0))]
    converted = [_convert(bank, x, value.dtype, dtype) for x, value in zip(operands, op.operands, strict=True)]
    left, right = _factors(op, converted, shape)
    size, steps, width = math.prod(shape), left.shape[-1], bank.width(dtype)
    is_packed = any(bank.is_packed(x.ravel().tolist()) for x in converted)
    runs_along_depth = width > 1 and steps > FEW and steps >= 2 * max(shape, default=1)
    if held.dtype is not dtype or held.is_compensated or runs_along_depth:
        products = _convert(bank, bank.map(_combiner(bank, times, dtype), [left, right], dtype)[0], dtype, held.dtype)
        total = _fold(bank, plus, held, bank.constant(held.dtype, 0), products)
        return [_convert(bank, total, held.dtype, op.result.dtype)]

    def accumulate(total: Element, pair: tuple[Element, Element]) -> Element:
        x, y = pair
        if dtype.is_float and isinstance(x, Reg) and isinstance(y, Reg) and isinstance(total, Reg):
            return b.multiply_add(x, y, total)
        return elements.combine(b, plus, dtype, total, elements.combine(b, times, dtype, x, y))

    def chain(pairs: list[tuple[Element, Element]]) -> Element:
        # It starts from +0, as every dot does, so that products of -0 sum to +0.
        return functools.reduce(accumulate, pairs, elements.constant(b, dtype, 0))

    def inner(*factors: Element) -> list[Element]:
        pairs = list(zip(factors[:steps], factors[steps:], strict=True))
        if steps <= _CHAIN or len(groups) > 2:
            return [chain(pairs)]
        return [elements.combine(b, plus, dtype, chain(pairs[0::2]), chain(pairs[1::2]))]

    if size == 1 or (not is_packed and size * steps <= _SCALAR_PRODUCTS):
        groups = chunks(list(range(size)), 1)
    else:
        groups = along(shape, vector_axis(shape, width), width)
    columns = left.reshape(size, steps).T.tolist() + right.reshape(size, steps).T.tolist()
    sums = np.array(bank.apply(inner, columns, groups)[0]).reshape(shape)
    return [_convert(bank, sums, dtype, op.result.dtype)]
