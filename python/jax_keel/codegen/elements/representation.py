"""How an element of each type lies in memory and in registers.

A register always holds a value of its element's type exactly: a narrow float is an F32 that has been rounded, and a
narrow integer is extended to a byte. So a result never depends on whether it passed through memory.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_keel.codegen import types
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.elements import narrow
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import BOOL, F32, F64, U8, Type
from jax_keel.ir import dtypes
from jax_keel.ir.dtypes import DType, Kind


class Complex(NamedTuple):
    real: Reg
    imag: Reg


Element = Reg | Complex


class _Decoded(Reg):
    """A register that remembers the bits it came from, so that storing it again is free and exact."""

    __slots__ = ("dtype", "stored")

    def __init__(self, value: Reg, dtype: DType, stored: Reg) -> None:
        super().__init__(value.builder, value.name, value.type, value.lanes, value.block, value.constant)
        self.dtype = dtype
        self.stored = stored


class _Extensible(Reg):
    """An integer that knows a faster way to its value in 32 bits."""

    __slots__ = ("words",)

    def __init__(self, value: Reg, words: Callable[[Type], Reg]) -> None:
        super().__init__(value.builder, value.name, value.type, value.lanes, value.block, value.constant)
        self.words = words


def is_narrow_float(dtype: DType) -> bool:
    return dtype.bits < 32 and dtype.kind is Kind.FLOAT


def register_type(dtype: DType) -> Type:
    """For a complex type, that of each part."""
    if dtype.kind is Kind.BOOL:
        return BOOL
    if dtype.is_integer:
        return types.integer(8 * dtype.size, signed=dtype.kind is Kind.SIGNED)
    return F64 if dtype is dtypes.F64 or dtype is dtypes.C128 else F32


def storage_type(dtype: DType) -> Type:
    """What to load and store. For a complex type, that of each part."""
    if dtype.kind is Kind.BOOL or is_narrow_float(dtype):
        return types.integer(8 * dtype.size, signed=False)
    return register_type(dtype)


def decode(b: Builder, dtype: DType, stored: Reg) -> Reg:
    """From the storage type to the register type."""
    if dtype.bits >= 32:
        return stored
    if dtype.kind is Kind.BOOL:
        return stored.ne(0)
    if dtype.is_float:
        return _Decoded(narrow.widen(b, dtype, stored), dtype, stored)
    return fit(b, dtype, stored)


def encode(b: Builder, dtype: DType, value: Reg) -> Reg:
    """From the register type to the storage type, rounding if need be."""
    if dtype.bits >= 32:
        return value
    if dtype.kind is Kind.BOOL:
        return value.to(U8)
    if dtype.is_float:
        return value.stored if type(value) is _Decoded and value.dtype is dtype else narrow.shorten(b, dtype, value)
    return value & ((1 << dtype.bits) - 1)


def fit(b: Builder, dtype: DType, value: Reg) -> Reg:
    """Rounds or wraps a value of the register type to one that `dtype` has."""
    if dtype.bits >= 32 or dtype.kind is Kind.BOOL:
        return value
    if dtype is dtypes.BF16 and type(value) is not _Decoded:
        rounded = narrow.round_to_bfloat(b, value)
        return _Decoded(rounded.bitcast(F32), dtype, (rounded >> 16).to(types.U16))
    if dtype.is_float:
        return decode(b, dtype, encode(b, dtype, value))
    spare = value.type.bits - dtype.bits
    return _Decoded(value << spare >> spare, dtype, value) if spare else value


def with_words(value: Reg, words: Callable[[Type], Reg]) -> Reg:
    """The same integer, for which `in_words` gives `words(I32)` or `words(F32)`."""
    return _Extensible(value, words)


def in_words(value: Reg, to: DType) -> Reg:
    """An integer narrower than a byte, extended from its bits straight to 32. Shifts would take twice as long.

    It is on its way to the type `to`, and may arrive as a float already.
    """
    if type(value) is _Extensible:
        return value.words(F32 if register_type(to) is F32 else types.I32)
    if type(value) is not _Decoded or not value.dtype.is_integer or value.lanes == 1:
        return value
    b, mask, sign = value.builder, (1 << value.dtype.bits) - 1, value.type.is_signed << (value.dtype.bits - 1)

    def extend(stored: Reg) -> Reg:
        # LLVM would extend several vectors' worth by way of 16 bits, with three times the shuffles.
        if stored.lanes <= b.target.lanes(4) or stored.lanes % 2:
            return (stored.to(types.I32) & mask ^ sign) - sign
        half = stored.lanes // 2
        low, high = (extend(b.shuffle(stored, range(first, first + half))) for first in (0, half))
        return b.shuffle(low, range(stored.lanes), high)

    return extend(value.stored)


def exact(dtype: DType, value: Element) -> Element:
    """Notes that a value needs no rounding to be one of its type."""
    if dtype is dtypes.BF16 and type(value) is Reg and value.type is F32:
        return _Decoded(value, dtype, (value.bitcast(types.U32) >> 16).to(types.U16))
    return value


def constant(b: Builder, dtype: DType, value: Any) -> Element:
    """`value` is a Python or NumPy scalar that `dtype` has."""
    type_ = register_type(dtype)
    if dtype.is_complex:
        return Complex(b.constant(type_, complex(value).real), b.constant(type_, complex(value).imag))
    return b.constant(type_, float(value) if dtype.is_float else int(value))


def parts(value: Element) -> list[Reg]:
    return [value] if isinstance(value, Reg) else list(value)


def assemble(dtype: DType, registers: Sequence[Reg]) -> Element:
    """The inverse of `parts`."""
    return Complex(*registers) if dtype.is_complex else registers[0]
