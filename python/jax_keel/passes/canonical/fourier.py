"""Every Fourier transform is one call of a handler (xla_ffi/handlers/fft/), which makes its own tables."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Type, Value
from jax_keel.ir.rewrite import rule, rules_in
from jax_keel.machine import costs

# For each byte of the result: to pass along an axis, and for each halving of its length.
_AXIS_CYCLES, _LEVEL_CYCLES = 0.1, 0.02
# Along an axis other than the last, vectors hold neighbouring lines. That takes this many, of at most this length.
FEWEST_NEIGHBOURS, LONGEST_STRIDED = 4, 1 << 13


@rule(ops.Fft)
def call_fft(op: ops.Fft) -> Value:
    """fft(transpose(x)) = transpose(the fft along other axes of x), which undoes how JAX moves an axis to the end"""
    x, result = op.operand, op.result
    is_real, inverse = x.dtype is not result.dtype, op.fft_type in ("IFFT", "IRFFT")
    last = x.rank - 1
    axes = [a for a in range(x.rank - len(op.fft_length), x.rank) if x.shape[a] > 1 or (is_real and a == last)]
    if not axes:
        return x
    if isinstance(view := x.producer, ops.Transpose):
        order = view.permutation
        moved = sorted(order[axis] for axis in axes)
        if (not is_real or order[last] == last) and all(_suits_vectors(view.operand, axis) for axis in moved):
            shape = tuple(result.shape[order.index(axis)] for axis in range(x.rank))
            return ops.transpose(_call(view.operand, (result.dtype, shape), moved, inverse), order)
    return _call(x, result.type, axes, inverse)


def _suits_vectors(x: Value, axis: int) -> bool:
    neighbours = math.prod(x.shape[axis + 1 :])
    return axis == x.rank - 1 or (neighbours >= FEWEST_NEIGHBOURS and x.shape[axis] <= LONGEST_STRIDED)


def _call(x: Value, type_: Type, axes: Sequence[int], inverse: bool) -> Value:
    config = {"axes": np.array(axes, np.int64), "inverse": np.bool_(inverse)}
    call = ops.CustomCall([x], [type_], call_target_name="keel_fft", backend_config=config)
    levels = sum(math.log2(x.shape[axis]) for axis in axes)
    call.seconds = costs.seconds(call.result.nbytes * (len(axes) * _AXIS_CYCLES + levels * _LEVEL_CYCLES))
    return call.result


RULES = rules_in(globals())
