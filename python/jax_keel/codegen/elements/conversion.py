"""Conversions between element types: of values, of bits, and to a lower precision."""

from __future__ import annotations

import math

import ml_dtypes

from jax_keel.codegen import isa, types
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import floats, narrow
from jax_keel.codegen.elements.representation import (
    Complex,
    Element,
    decode,
    encode,
    fit,
    in_words,
    is_narrow_float,
    register_type,
    storage_type,
)
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import F32, F64, I32, I64, U64
from jax_keel.ir import dtypes
from jax_keel.ir.dtypes import DType, Kind


def convert(b: Builder, source: DType, to: DType, value: Element) -> Element:
    if source is to:
        return value
    if to.is_complex:
        type_ = register_type(to)
        if isinstance(value, Complex):
            return Complex(value.real.to(type_), value.imag.to(type_))
        return Complex(value.to(type_), b.constant(type_, 0))
    if isinstance(value, Complex):
        value = value.real
    if to.kind is Kind.BOOL:
        return value.ne(0)
    if source.is_integer and (to.is_float or to.bits >= 32):
        value = in_words(value, to)
    if to.is_integer and value.type.is_float:
        return _saturate(b, to, value)
    if is_narrow_float(to) and to is not dtypes.BF16 and value.type is F64:
        value = _round_to_odd(b, value)
    if source.kind is Kind.BOOL and to.is_float:
        return fit(b, to, b.select(value, b.constant(register_type(to), 1), 0))
    if value.type is I64 and to is dtypes.F64 and value.lanes > 1 and not isa.has(b.target, "convert_int64"):
        return _by_halves(value.bitcast(U64))
    return fit(b, to, value.to(register_type(to)))


def _by_halves(word: Reg) -> Reg:
    """The bits of an I64 as the nearest F64. Each half becomes the mantissa of a float, and only their sum rounds."""
    low = (word & 0xFFFFFFFF | 1075 << 52).bitcast(F64)
    high = (word >> 32 ^ (1107 << 52 | 1 << 31)).bitcast(F64)
    return (high - (2.0**84 + 2.0**63 + 2.0**52)) + low


def from_index(b: Builder, dtype: DType, index: Reg) -> Element:
    """An I32 or I64 as an element of any type."""
    return convert(b, dtypes.integer(index.type.bits, signed=True), dtype, index)


def _saturate(b: Builder, to: DType, x: Reg) -> Reg:
    """Truncates. What is out of range becomes the nearest integer in range, and NaN becomes 0."""
    type_, signed = register_type(to), to.kind is Kind.SIGNED
    low, past = -(signed << (to.bits - 1)), 1 << (to.bits - signed)
    x = b.maximum(b.select(b.is_nan(x), 0, x) if signed else x, low)
    if to.bits <= floats.mantissa_bits(x):
        return b.minimum(x, past - 1).to(I32 if to.bits < 32 else type_).to(type_)
    return b.select(x >= past, past - 1, x.to(type_))


def _round_to_odd(b: Builder, x: Reg) -> Reg:
    """An F32 that rounds to any narrower float as the F64 does."""
    nearest = x.to(F32)
    back, bits = nearest.to(F64), nearest.bitcast(I32)
    truncated = bits - (floats.absolute(back) > floats.absolute(x)).to(I32)
    return (truncated | ((back < x) | (back > x)).to(I32)).bitcast(F32)


def bitcast(b: Builder, source: DType, to: DType, value: Element) -> Element:
    """Between types of one width."""
    if source is to:
        return value
    if isinstance(value, Complex):
        low, high = (part.bitcast(types.U32).to(types.U64) for part in value)
        stored = low | high << 32
    else:
        stored = encode(b, source, value)
    if to.is_complex:
        whole = stored.bitcast(types.U64)
        return Complex(whole.to(types.U32).bitcast(F32), (whole >> 32).to(types.U32).bitcast(F32))
    return decode(b, to, stored.bitcast(storage_type(to)))


def reduce_precision(b: Builder, dtype: DType, x: Reg, exponent_bits: int, mantissa_bits: int) -> Reg:
    """Rounds the mantissa. Then what is too large becomes infinite, and what would be subnormal becomes zero."""
    info = ml_dtypes.finfo(dtype.numpy)
    result = x
    if mantissa_bits < info.nmant:
        dropped = floats.mantissa_bits(x) - mantissa_bits
        result = (narrow.add_rounding(floats.bits(x), dropped) & -(1 << dropped)).bitcast(x.type)
    if exponent_bits < info.nexp:
        bias, size = (1 << (exponent_bits - 1)) - 1, floats.absolute(result)
        size = b.select(size >= 2.0 ** (bias + 1), math.inf, b.select(size < 2.0 ** (1 - bias), 0, size))
        result = floats.with_sign(size, x)
    return b.select(b.is_nan(x), x, result)
