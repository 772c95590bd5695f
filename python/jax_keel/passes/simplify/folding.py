"""Computes ops on small constants at compile time, where NumPy gives what a kernel would."""

from __future__ import annotations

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
_RELATIONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_EXACT: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "ceil": np.ceil,
    "floor": np.floor,
    "is_finite": np.isfinite,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "round_nearest_even": np.rint,
    "sqrt": np.sqrt,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
# Computed in float64 and rounded once.
_ELEMENTARY: dict[str, Callable[..., Any]] = {
    "cosine": np.cos,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "power": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sine": np.sin,
    "tanh": np.tanh,
}
_SHIFTS = {"shift_left": "u", "shift_right_logical": "u", "shift_right_arithmetic": "i"}


def known(x: Value) -> np.ndarray | None:
    """The elements of a small value that depends on no argument."""
    op = x.producer
    if x.size > LARGEST:
        return None
    if isinstance(op, ops.Constant):
        return op.value
    if isinstance(op, ops.Iota) and x.dtype in _PLAIN:
        return _spread(np.arange(x.shape[op.iota_dimension]).astype(x.dtype.numpy), (op.iota_dimension,), x.shape)
    if isinstance(op, ops.BroadcastInDim) and isinstance(op.operands[0].producer, (ops.Constant, ops.Iota)):
        inner = known(op.operands[0])
        return None if inner is None else _spread(inner, op.broadcast_dimensions, x.shape)
    return None


def _spread(array: np.ndarray, axes: tuple[int, ...], shape: tuple[int, ...]) -> np.ndarray:
    extents = [1] * len(shape)
    for axis, extent in zip(axes, array.shape, strict=True):
        extents[axis] = extent
    spread = np.empty(shape, array.dtype)
    spread[...] = array.transpose(sorted(range(len(axes)), key=axes.__getitem__)).reshape(extents)
    return spread


def _operands(op: Op) -> list[np.ndarray] | None:
    for x in op.operands:
        if not isinstance(x.producer, (ops.Constant, ops.Iota, ops.BroadcastInDim)):
            return None
    arrays = []
    for x in op.operands:
        if (array := known(x)) is None:
            return None
        arrays.append(array)
    return arrays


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
    match op.name:
        case "reshape":
            folded = arrays[0].reshape(op.result.shape)
        case "transpose":
            folded = arrays[0].transpose(op.permutation)
        case "slice":
            folded = arrays[0][tuple(map(slice, op.start_indices, op.limit_indices, op.strides))]
        case "reverse":
            folded = np.flip(arrays[0], op.dimensions)
        case _:
            folded = np.concatenate(arrays, op.dimension)
    return _constant(folded, op.result)


@rule(
    *_EXACT,
    *_ELEMENTARY,
    *_SHIFTS,
    *"bitcast_convert clamp compare convert divide maximum minimum remainder sign".split(),
)
def fold_map(op: Op) -> Value | None:
    """Denormals and NaNs are left to the kernels, which flush the former and choose the bits of the latter."""
    if (arrays := _operands(op)) is None:
        return None
    source, result = op.operands[0].dtype, op.result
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
    return all(x == 0 or abs(x) >= smallest for x in array.astype(np.float64).ravel().tolist())


def _evaluate(op: Op, source: DType, arrays: list[np.ndarray]) -> Any:
    name, x, y = op.name, arrays[0], arrays[-1]
    if name in _EXACT:
        return _EXACT[name](*arrays)
    if name in _ELEMENTARY:
        return _ELEMENTARY[name](*[array.astype(np.float64) for array in arrays]) if source in (F32, F64) else None
    if name in _SHIFTS:
        if not ((y >= 0) & (y < source.bits)).all():
            return None
        kind = f"{_SHIFTS[name]}{source.size}"
        return x.view(kind) << y.view(kind) if name == "shift_left" else x.view(kind) >> y.view(kind)
    match name:
        case "bitcast_convert":
            return x.view(op.result.dtype.numpy)
        case "clamp":
            return np.minimum(np.maximum(arrays[1], x), y) if source.is_integer else None
        case "sign":
            return np.where(x == 0, x, np.sign(x))
        case "convert":
            return x if _converts_like_numpy(x, source, op.result.dtype) else None
        case "compare":
            return None if op.compare_type else _RELATIONS[op.comparison_direction](x, y)
        case "maximum" | "minimum":
            if source.is_float and ((x == y) & (np.signbit(x) != np.signbit(y))).any():
                return None
            return np.maximum(x, y) if name == "maximum" else np.minimum(x, y)
    if source.is_float:
        return x / y if name == "divide" else None
    if (x >= 0).all() and (y > 0).all():
        return x // y if name == "divide" else x % y
    return None


def _converts_like_numpy(x: np.ndarray, source: DType, target: DType) -> bool:
    if source.is_float and target.is_integer:
        low = -(2.0 ** (target.bits - 1)) if target.kind is Kind.SIGNED else 0.0
        return all(low <= value < low + 2.0**target.bits for value in x.astype(np.float64).ravel().tolist())
    # NumPy may round to float32 on the way.
    return target not in (F16, BF16) or bool((x.astype(np.float32).astype(x.dtype) == x).all())


@rule(ops.Select)
def fold_select(op: ops.Select) -> Value | None:
    arrays = _operands(op)
    return None if arrays is None else _constant(np.where(*arrays), op.result)


RULES = rules_in(globals())
