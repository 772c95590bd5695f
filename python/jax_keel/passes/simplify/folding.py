"""Computes ops on small constants at compile time, where NumPy gives what a kernel would."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import BF16, BOOL, F16, F32, F64, DType, Kind
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.rewrite import rule, rules_in

# Enough for index vectors and the small matrices of a filter, and too little for folding to cost time or memory.
LARGEST = 64

_PLAIN = frozenset(d for d in dtypes.ALL.values() if d.is_integer and d.bits >= 8) | {BOOL, F16, BF16, F32, F64}
_EXACT: dict[type[Op], Callable[..., Any]] = {
    ops.Abs: np.abs,
    ops.Add: np.add,
    ops.And: np.bitwise_and,
    ops.Ceil: np.ceil,
    ops.Floor: np.floor,
    ops.IsFinite: np.isfinite,
    ops.Multiply: np.multiply,
    ops.Negate: np.negative,
    ops.NextAfter: np.nextafter,
    ops.Not: np.invert,
    ops.Or: np.bitwise_or,
    ops.RoundNearestEven: np.rint,
    ops.Sqrt: np.sqrt,
    ops.Subtract: np.subtract,
    ops.Xor: np.bitwise_xor,
}
# Computed in float64 and rounded once.
_ELEMENTARY: dict[type[Op], Callable[..., Any]] = {
    ops.Cosine: np.cos,
    ops.Exponential: np.exp,
    ops.ExponentialMinusOne: np.expm1,
    ops.Log: np.log,
    ops.LogPlusOne: np.log1p,
    ops.Power: np.power,
    ops.Rsqrt: lambda x: 1 / np.sqrt(x),
    ops.Sine: np.sin,
    ops.Tanh: np.tanh,
}
_KNOWN = frozenset((ops.Constant, ops.Iota, ops.BroadcastInDim))
_SHIFTS: dict[type[Op], str] = {ops.ShiftLeft: "u", ops.ShiftRightLogical: "u", ops.ShiftRightArithmetic: "i"}


def known(x: Value) -> np.ndarray | None:
    """The elements of a small value that depends on no argument."""
    op = x.producer
    if x.size > LARGEST:
        return None
    if isinstance(op, ops.Constant):
        return op.value
    if isinstance(op, ops.Iota) and x.dtype in _PLAIN:
        return np.indices(x.shape)[op.iota_dimension].astype(x.dtype.numpy)
    if isinstance(op, ops.BroadcastInDim) and isinstance(op.operands[0].producer, (ops.Constant, ops.Iota)):
        inner = known(op.operands[0])
        return None if inner is None else np.array(ops.rearranged(op, inner, x.shape), order="C")
    return None


def _operands(op: Op) -> list[np.ndarray] | None:
    for x in op.operands:
        if type(x.producer) not in _KNOWN:
            return None
    arrays = [array for array in map(known, op.operands) if array is not None]
    return arrays if len(arrays) == len(op.operands) else None


def _constant(array: Any, like: Value) -> Value:
    array = np.array(array, like.dtype.numpy, order="C")
    if array.size > 1 and array.tobytes() == array.flat[0].tobytes() * array.size:
        return ops.splat_like(array.flat[0], like)
    return ops.constant(array, like.dtype)


@rule(ops.Reshape, ops.Transpose, ops.Slice, ops.Reverse, ops.Concatenate)
def fold_view(op: ops.Op) -> Value | None:
    if isinstance(op, ops.Reshape) and isinstance(op.operands[0].producer, ops.Constant):
        return ops.constant(op.operands[0].producer.value.reshape(op.result.shape), op.result.dtype)
    if op.result.size > LARGEST or (arrays := _operands(op)) is None:
        return None
    if isinstance(op, ops.Concatenate):
        return _constant(np.concatenate(arrays, op.dimension), op.result)
    return _constant(ops.rearranged(op, arrays[0], op.result.shape), op.result)


@rule(ops.Map)
def fold_map(op: Op) -> Value | None:
    """Denormals and NaNs are left to the kernels, which flush the former and choose the bits of the latter."""
    if (arrays := _operands(op)) is None:
        return None
    source, result = op.operands[0].dtype, op.result
    if isinstance(op, ops.Select):
        return _constant(np.where(*arrays), result)
    if source not in _PLAIN or result.dtype not in _PLAIN:
        return None
    with np.errstate(all="ignore"):
        if source.is_float and not all(_is_ordinary(array, source) for array in arrays):
            return None
        folded = _evaluate(op, source, arrays)
        if folded is None:
            return None
        folded = np.asarray(folded).astype(result.dtype.numpy)
        if result.dtype.is_float and not _is_ordinary(folded, result.dtype):
            return None
    return _constant(folded, result)


def _is_ordinary(array: np.ndarray, dtype: DType) -> bool:
    smallest = 2.0**-1022 if dtype is F64 else 2.0**-126
    numbers = array.astype(np.float64).ravel().tolist() if array.ndim else [float(array)]
    return all([x == 0 or abs(x) >= smallest for x in numbers])


def _evaluate(op: Op, source: DType, arrays: list[np.ndarray]) -> Any:
    kind, x, y = type(op), arrays[0], arrays[-1]
    if kind in _EXACT:
        return _EXACT[kind](*arrays)
    if kind in _ELEMENTARY:
        return _ELEMENTARY[kind](*[array.astype(np.float64) for array in arrays]) if source in (F32, F64) else None
    if kind in _SHIFTS:
        if not ((y >= 0) & (y < source.bits)).all():
            return None
        bits = f"{_SHIFTS[kind]}{source.size}"
        return x.view(bits) << y.view(bits) if kind is ops.ShiftLeft else x.view(bits) >> y.view(bits)
    match op:
        case ops.BitcastConvert():
            return x.view(op.result.dtype.numpy)
        case ops.Clamp():
            return np.minimum(np.maximum(arrays[1], x), y) if source.is_integer else None
        case ops.Sign():
            return np.where(x == 0, x, np.sign(x))
        case ops.Convert():
            return x if _converts_like_numpy(x, source, op.result.dtype) else None
        case ops.Compare():
            return None if op.compare_type else getattr(operator, op.comparison_direction.lower())(x, y)
        case ops.Maximum() | ops.Minimum():
            if source.is_float and ((x == y) & (np.signbit(x) != np.signbit(y))).any():
                return None
            return np.maximum(x, y) if kind is ops.Maximum else np.minimum(x, y)
        case ops.Divide() if source.is_float:
            return x / y
        case ops.Divide() | ops.Remainder() if not source.is_float and (x >= 0).all() and (y > 0).all():
            return x // y if kind is ops.Divide else x % y
    return None


def _converts_like_numpy(x: np.ndarray, source: DType, target: DType) -> bool:
    if source.is_float and target.is_integer:
        low = -(2.0 ** (target.bits - 1)) if target.kind is Kind.SIGNED else 0.0
        return all(low <= value < low + 2.0**target.bits for value in x.astype(np.float64).ravel().tolist())
    # NumPy may round to float32 on the way.
    return target not in (F16, BF16) or bool((x.astype(np.float32).astype(x.dtype) == x).all())


RULES = rules_in(globals())
