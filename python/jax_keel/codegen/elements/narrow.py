"""The bits of floats narrower than 32, to and from F32. Rounding is to nearest, ties to even."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from jax_keel.codegen import isa
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F16, F32, I32, U8, U16, U32
from jax_keel.ir import dtypes
from jax_keel.ir.dtypes import DType

_EXPONENT_ONLY = dtypes.by_name("float8_e8m0fnu")


@dataclass(frozen=True)
class _Format:
    mantissa_bits: int
    # Of the smallest normal number.
    least_exponent: int
    sign: int
    # The codes of positive values. A format without infinity or NaN has there what such a value becomes.
    largest: int
    infinity: int
    nan: int
    has_infinity: bool
    has_nan: bool

    @property
    def rebias(self) -> int:
        """What F32's exponent field exceeds this one's by, in place."""
        return (126 + self.least_exponent) << self.mantissa_bits


@functools.cache
def _format(dtype: DType) -> _Format:
    info = ml_dtypes.finfo(dtype.numpy)
    values = np.array([float(info.max), math.inf, math.nan], np.float32).astype(dtype.numpy)
    largest, infinity, nan = values.view(f"u{dtype.size}").tolist()
    has = bool(np.isinf(values[1])), bool(np.isnan(values[2]))
    return _Format(int(info.nmant), int(info.minexp), 1 << (dtype.bits - 1), largest, infinity, nan, *has)


def widen(b: Builder, dtype: DType, stored: Reg) -> Reg:
    if dtype is dtypes.BF16:
        return (stored.to(U32) << 16).bitcast(F32)
    if dtype is dtypes.F16 and isa.has(b.target, "convert_float16"):
        return stored.bitcast(F16).to(F32)
    code = stored.to(I32)
    if dtype is _EXPONENT_ONLY:
        return b.select(code.eq(255), math.nan, b.maximum(code << 23, 1 << 22).bitcast(F32))
    form = _format(dtype)
    magnitude = code & (form.sign - 1)
    normal = ((magnitude + form.rebias) << (23 - form.mantissa_bits)).bitcast(F32)
    subnormal = magnitude.to(F32) * 2.0 ** (form.least_exponent - form.mantissa_bits)
    value = b.select(magnitude < 1 << form.mantissa_bits, subnormal, normal)
    if form.has_nan:
        value = b.select(code.eq(form.sign) if form.nan == form.sign else magnitude > form.largest, math.nan, value)
    if form.has_infinity:
        value = b.select(magnitude.eq(form.infinity), math.inf, value)
    return (value.bitcast(I32) | (code & form.sign) << (32 - dtype.bits)).bitcast(F32)


def add_rounding(bits: Reg, dropped: int) -> Reg:
    """Adds what makes dropping the low bits round to nearest, ties to even."""
    return bits + ((1 << (dropped - 1)) - 1) + (bits >> dropped & 1)


def round_to_bfloat(b: Builder, value: Reg) -> Reg:
    """The U32 bits of the nearest F32 that is a bfloat16."""
    bits = value.bitcast(U32)
    return b.select(b.is_nan(value), bits | 1 << 22, add_rounding(bits, 16)) & 0xFFFF0000


def shorten(b: Builder, dtype: DType, value: Reg) -> Reg:
    if dtype is dtypes.BF16:
        return (round_to_bfloat(b, value) >> 16).to(U16)
    if dtype is dtypes.F16 and isa.has(b.target, "convert_float16"):
        return value.to(F16).bitcast(U16)
    bits = value.bitcast(I32)
    if dtype is _EXPONENT_ONLY:
        code = b.select(bits < 3 << 21, 0, (bits + (1 << 22)) >> 23)
        return b.select((bits > 0) & (bits < 0x7F800000), code, 255).to(U8)
    form = _format(dtype)
    magnitude, dropped = bits & 0x7FFFFFFF, 23 - form.mantissa_bits
    # In the sum with this, the last bit is worth the smallest subnormal.
    shift = value.like(2.0 ** (form.least_exponent + dropped))
    subnormal = (magnitude.bitcast(F32) + shift).bitcast(I32) - shift.bitcast(I32)
    normal = (add_rounding(magnitude, dropped) >> dropped) - form.rebias
    code = b.select(magnitude < (127 + form.least_exponent) << 23, subnormal, normal)
    code = b.select(b.is_nan(value), form.nan, b.select(code > form.largest, form.infinity, code))
    sign = bits >> 31 & form.sign
    if form.nan == form.sign and form.has_nan:
        # The code of negative zero means NaN.
        sign = b.select(code.eq(0), 0, sign)
    return (code | sign).to(U8 if dtype.size == 1 else U16)
