"""Ops without operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_keel.ir import dtypes
from jax_keel.ir.axes import AxisMap
from jax_keel.ir.dtypes import I32, DType
from jax_keel.ir.graph import Op, Value
from jax_keel.ir.ops.views import BroadcastInDim, broadcast_in_dim


class Constant(Op, name="constant"):
    """An array whose elements are all alike is a broadcast of a constant of rank 0."""

    value: np.ndarray

    def is_valid(self) -> bool:
        return (self.value.dtype, self.value.shape) == (self.result.dtype.numpy, self.result.shape)


class Iota(Op, name="iota"):
    iota_dimension: int

    def is_valid(self) -> bool:
        return 0 <= self.iota_dimension < self.result.rank

    def axis_map(self) -> AxisMap:
        return self._axis_map(mixed=[self.iota_dimension])


SOURCES = (Constant, Iota)


def constant(value: Any, dtype: DType | None = None) -> Value:
    array = np.asarray(value) if dtype is None else np.asarray(value, dtype.numpy)
    return Constant([], [(dtype or dtypes.from_numpy(array.dtype), array.shape)], value=array).result


def index(value: int) -> Value:
    return constant(value, I32)


def nothing(like: Value) -> Value:
    """An array without elements, or a token."""
    return constant(np.zeros(like.shape, like.dtype.numpy), like.dtype)


def splat(value: Any, dtype: DType, shape: Sequence[int]) -> Value:
    return broadcast_in_dim(constant(value, dtype), shape, ())


def splat_like(value: Any, like: Value) -> Value:
    return splat(value, like.dtype, like.shape)


def splat_value(x: Value) -> Any:
    """The NumPy scalar that every element of `x` is known to be, or None."""
    op = x.producer
    if isinstance(op, BroadcastInDim):
        op = op.operands[0].producer
    if not isinstance(op, Constant) or op.results[0].size != 1:
        return None
    return op.value.reshape(())[()]


def number(x: Value) -> Any:
    """The Python bool, int or float that every element is known to be, or None. Exotic types give None."""
    value = splat_value(x)
    if value is None:
        return None
    if x.dtype in dtypes.PLAIN_FLOATS:
        return float(value)
    return int(value) if x.dtype.is_integer else bool(value) if x.dtype is dtypes.BOOL else None


def iota(dtype: DType, shape: Sequence[int], dimension: int) -> Value:
    return Iota([], [(dtype, tuple(shape))], iota_dimension=dimension).result
