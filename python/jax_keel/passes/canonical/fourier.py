"""Every Fourier transform, as maps round one handler for short complex ones (xla_ffi/handlers/fft.cc).

The handler runs one transform in each lane. Long or lonely transforms are split into many short ones, lengths with a
large prime factor become convolutions, and real transforms of even length become complex ones of half of it.
Tables are computed here, in double precision, and are constants of the program.
"""

from __future__ import annotations

import math

import numpy as np

from jax_keel.ir import dtypes, ops
from jax_keel.ir.axes import Shape
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule, rules_in
from jax_keel.machine import costs

_LARGEST_RADIX = 61
# Up to this length the handler's two arrays of vectors stay in the second-level cache.
_LONGEST = 2048
# Fewer transforms than this leave lanes idle, which matters from this length on.
_FULL_LANES = 4
_SHORTEST_SPLIT = 64
_CYCLES_PER_ELEMENT_AND_LEVEL = 0.67


@rule(ops.Fft)
def expand_fft(op: ops.Fft) -> Value:
    x, lengths = op.operands[0], op.fft_length
    *others, last = range(x.rank - len(lengths), x.rank)
    inverse = op.fft_type in ("IFFT", "IRFFT")
    if op.fft_type != "IRFFT":
        x = _real_transform(x) if op.fft_type == "RFFT" else _transform(x, last, inverse)
    for axis in others:
        x = _transform(x, axis, inverse)
    return _inverse_real_transform(x, lengths[-1]) if op.fft_type == "IRFFT" else x


def _transform(x: Value, axis: int, inverse: bool) -> Value:
    shape = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    return ops.reshape(_along_middle(x, shape, inverse, x.dtype), x.shape)


def _along_middle(x: Value, shape: Shape, inverse: bool, dtype: DType, scale: float | None = None) -> Value:
    """Transforms the bytes of `x`, read as complex numbers of a shape of rank 3. The result is flat.

    Both `x` and `dtype` may be real, for arrays of real and imaginary parts in turn.
    """
    outer, length, inner = shape
    scale = scale or (1 / length if inverse else 1.0)
    factors = _small_factors(length)
    if math.prod(factors) < length:
        return _as(_by_convolution(ops.reshape(_as(x, _complex(dtype)), shape), inverse, scale), dtype)
    if length == 1:
        return _as(x, dtype)
    if _is_direct(outer * inner, length):
        return _call(x, length, None, dtype, x.nbytes // dtype.size, inner=inner, inverse=inverse, scale=scale)
    # Cooley and Tukey: a transform of each column of a matrix, twiddle factors, and then one of each row.
    first = 1
    for factor in reversed(factors):
        if first * factor <= _LONGEST and first * first * factor <= length:
            first *= factor
    twiddles = _roots(np.outer(np.arange(first), np.arange(length // first)), length)
    columns = _call(x, first, twiddles, _complex(dtype), math.prod(shape), inner=inner, inverse=inverse, scale=1.0)
    return _along_middle(columns, (outer, length // first, first * inner), inverse, dtype, scale)


def _is_direct(count: int, length: int) -> bool:
    """Whether the handler takes so many transforms of this length as they are."""
    if length > _LONGEST or (count < _FULL_LANES and length >= _SHORTEST_SPLIT):
        return False
    return math.prod(_small_factors(length)) == length


def _call(x: Value, length: int, factors: np.ndarray | None, dtype: DType, size: int, **config: float) -> Value:
    tables = [_roots(np.arange(length), length), *([] if factors is None else [factors])]
    return ops.CustomCall(
        [x, *[ops.constant(table, _complex(dtype)) for table in tables]],
        [(dtype, (size,))],
        call_target_name="keel_fft",
        backend_config={name: np.asarray(value)[()] for name, value in {"inner": 1, "real": False, **config}.items()},
        seconds=costs.seconds(x.nbytes / 8 * (math.log2(length) + 4) * _CYCLES_PER_ELEMENT_AND_LEVEL),
    ).result


def _call_real(x: Value, half: int, inverse: bool, dtype: DType, shape: Shape) -> Value:
    factors, scale = _roots(np.arange(half), 2 * half), 1 / half if inverse else 1.0
    return ops.reshape(_call(x, half, factors, dtype, math.prod(shape), real=True, inverse=inverse, scale=scale), shape)


def _by_convolution(x: Value, inverse: bool, scale: float) -> Value:
    """Bluestein: jk = (j^2 + k^2 - (k - j)^2) / 2, so the transform is a convolution between two chirps."""
    length = x.shape[1]
    padded = min(odd << ((2 * length - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15))
    chirp = _roots(np.arange(length) ** 2 % (2 * length), 2 * length)
    chirp = chirp.conj() if inverse else chirp
    kernel = np.concatenate([chirp, np.zeros(padded - 2 * length + 1), chirp[:0:-1]]).conj()
    x = ops.pad(_times(x, chirp), ops.constant(0, x.dtype), (0, 0, 0), (0, padded - length, 0))
    x = _transform(_times(_transform(x, 1, False), np.fft.fft(kernel) * scale), 1, True)
    return _times(ops.slice_axis(x, 1, 0, length), chirp)


def _real_transform(x: Value) -> Value:
    """With z the transform of x[0::2] + i x[1::2], the result is (z[k] + z*[-k]) / 2 + w^k (z[k] - z*[-k]) / 2i."""
    *batch, length = x.shape
    rows, half, dtype = math.prod(batch), length // 2, _complex(x.dtype)
    if length % 2:
        return ops.slice_axis(_transform(ops.convert(x, dtype), len(batch), False), len(batch), 0, half + 1)
    if _is_direct(rows, half):
        return _call_real(x, half, False, dtype, (*batch, half + 1))
    z = ops.reshape(_along_middle(x, (rows, half, 1), False, dtype), (rows, half))
    first = ops.slice_axis(z, 1, 0, 1)
    re, im, zero = ops.Real.of(first), ops.Imag.of(first), ops.splat(0, x.dtype, first.shape)
    ends = [ops.Complex.of(kind.of(re, im), zero) for kind in (ops.Add, ops.Subtract)]
    between = _untangle(ops.slice_axis(z, 1, 1, half), _roots(np.arange(1, half), length) / 1j)
    return ops.reshape(ops.concatenate([ends[0], between, ends[1]], 1), (*batch, half + 1))


def _inverse_real_transform(x: Value, length: int) -> Value:
    """The imaginary parts of the frequencies that are their own mirror images are ignored."""
    *batch, count = x.shape
    rows, half, real = math.prod(batch), length // 2, dtypes.component(x.dtype)
    if length % 2 == 0 and _is_direct(rows, half):
        return _call_real(x, half, True, real, (*batch, length))
    x = ops.reshape(x, (rows, count))
    first, last = (ops.Real.of(ops.slice_axis(x, 1, at, at + 1)) for at in (0, count - 1))
    if length % 2:
        rest = ops.slice_axis(x, 1, 1, count)
        whole = ops.concatenate([ops.convert(first, x.dtype), rest, _mirror(rest)], 1)
        return ops.reshape(ops.Real.of(_transform(whole, 1, True)), (*batch, length))
    halves = [ops.Multiply.of(kind.of(first, last), ops.splat_like(0.5, last)) for kind in (ops.Add, ops.Subtract)]
    rest = _untangle(ops.slice_axis(x, 1, 1, half), _roots(-np.arange(1, half), length) * 1j)
    parts = [ops.Complex.of(*halves), rest]
    return ops.reshape(_along_middle(ops.concatenate(parts, 1), (rows, half, 1), True, real), (*batch, length))


def _untangle(z: Value, twiddles: np.ndarray) -> Value:
    """((z + m) + twiddles * (z - m)) / 2, where m is the mirror image of z."""
    return ops.Add.of(_times(z, (1 + twiddles) / 2), _times(_mirror(z), (1 - twiddles) / 2))


def _mirror(z: Value) -> Value:
    z = ops.reverse(z, (1,))
    return ops.Complex.of(ops.Real.of(z), ops.Negate.of(ops.Imag.of(z)))


def _times(x: Value, table: np.ndarray) -> Value:
    """Along axis 1. The table is held as two real arrays, which load without shuffles."""
    real = dtypes.component(x.dtype)
    parts = [ops.broadcast_in_dim(ops.constant(part.copy(), real), x.shape, (1,)) for part in (table.real, table.imag)]
    return ops.Multiply.of(x, ops.Complex.of(*parts))


def _as(x: Value, dtype: DType) -> Value:
    """The same bytes as a flat array of complex numbers, or of their parts."""
    if x.dtype is dtype:
        return ops.reshape(x, (x.size,))
    if dtype.is_complex:
        flat = ops.reshape(x, (x.size,))
        return ops.Complex.of(*[ops.slice_axis(flat, 0, part, x.size, 2) for part in (0, 1)])
    column = ops.reshape(x, (x.size, 1))
    return ops.reshape(ops.concatenate([ops.Real.of(column), ops.Imag.of(column)], 1), (2 * x.size,))


def _complex(dtype: DType) -> DType:
    return dtypes.C64 if dtypes.component(dtype) is dtypes.F32 else dtypes.C128


def _roots(powers: np.ndarray, order: int) -> np.ndarray:
    """exp(-2 pi i powers / order). Whole quarter turns are taken out first, so they are exact."""
    quarters, rest = np.divmod(4 * powers + order // 2, order)
    return np.array([1, -1j, -1, 1j])[quarters % 4] * np.exp((rest - order // 2) * (-0.5j * np.pi / order))


def _small_factors(length: int) -> list[int]:
    factors = []
    for factor in range(2, _LARGEST_RADIX + 1):
        while length % factor == 0:
            factors.append(factor)
            length //= factor
    return factors


RULES = rules_in(globals())
