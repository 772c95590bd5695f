"""A bitcast between widths becomes shifts, so that every remaining one is a map. The lowest piece comes first."""

from __future__ import annotations

import functools

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import BOOL, DType
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in


@rule(ops.BitcastConvert)
def bitcast_by_shifts(op: ops.BitcastConvert) -> Value | None:
    x, (dtype, shape) = op.operands[0], op.result.type
    if x.dtype.is_complex:
        parts = [ops.reshape(part.of(x), (*x.shape, 1)) for part in (ops.Real, ops.Imag)]
        return _recast(ops.concatenate(parts, x.rank), dtype, shape)
    if dtype.is_complex:
        pairs = _recast(x, dtypes.component(dtype), (*shape, 2))
        return ops.Complex.of(_piece(pairs, 0), _piece(pairs, 1))
    if x.dtype.bits == dtype.bits:
        return None
    return _split(x, dtype) if x.dtype.bits > dtype.bits else _join(x, dtype)


def _recast(x: Value, dtype: DType, shape: tuple[int, ...]) -> Value:
    """The same bytes under any type and shape."""
    if x.dtype.bits < dtype.bits:
        return _join(ops.reshape(x, (*shape, dtype.bits // x.dtype.bits)), dtype)
    return ops.reshape(_split(x, dtype) if x.dtype.bits > dtype.bits else ops.bitcast_convert(x, dtype), shape)


def _unsigned(dtype: DType) -> DType:
    return dtype if dtype is BOOL else dtypes.integer(dtype.bits, signed=False)


def _piece(x: Value, position: int) -> Value:
    return ops.reshape(ops.slice_axis(x, x.rank - 1, position, position + 1), x.shape[:-1])


def _split(x: Value, dtype: DType) -> Value:
    wide = _unsigned(x.dtype)
    shifts = ops.constant(np.arange(0, wide.bits, dtype.bits), wide)
    shape = (*x.shape, shifts.size)
    whole = ops.broadcast_in_dim(ops.bitcast_convert(x, wide), shape, range(x.rank))
    shifted = ops.ShiftRightLogical.of(whole, ops.broadcast_in_dim(shifts, shape, (x.rank,)))
    if dtype is BOOL:
        shifted = ops.And.of(shifted, ops.splat_like(1, shifted))
    return ops.bitcast_convert(ops.convert(shifted, _unsigned(dtype)), dtype)


def _join(x: Value, dtype: DType) -> Value:
    wide = ops.convert(ops.bitcast_convert(x, _unsigned(x.dtype)), _unsigned(dtype))
    pieces = [_piece(wide, position) for position in range(x.shape[-1])]
    shifted = [ops.ShiftLeft.of(y, ops.splat_like(n * x.dtype.bits, y)) for n, y in enumerate(pieces)]
    return ops.bitcast_convert(functools.reduce(ops.Or.of, shifted), dtype)


RULES = rules_in(globals())
