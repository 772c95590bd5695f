"""The types that registers have in the loop IR."""

import functools
import struct
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class Type:
    """LLVM's integers have no sign; ours do, and it selects the instruction."""

    llvm: str
    # How an intrinsic's name spells it.
    suffix: str
    bits: int
    is_float: bool = False
    is_signed: bool = False

    def __repr__(self) -> str:
        return self.suffix if self.is_signed or self.is_float else f"u{self.bits}"

    @functools.cached_property
    def size(self) -> int:
        return (self.bits + 7) // 8

    def wrap(self, value: float) -> float:
        """The nearest number of this type; for integers, the one with the same low bits."""
        if self is F64:
            return float(value)
        if self.is_float:
            with np.errstate(over="ignore"):
                return float(np.float32(value) if self is F32 else np.float16(value))
        low = int(value) & ((1 << self.bits) - 1)
        return low - (1 << self.bits) if self.is_signed and low >> (self.bits - 1) else low

    def literal(self, value: float) -> str:
        if self.is_float:
            return "0x" + struct.pack(">d", value).hex()
        return str(value) if self.bits > 1 else "true" if value else "false"


BOOL = Type("i1", "i1", 1)
I8, I16, I32, I64 = (Type(f"i{n}", f"i{n}", n, is_signed=True) for n in (8, 16, 32, 64))
U8, U16, U32, U64 = (Type(f"i{n}", f"i{n}", n) for n in (8, 16, 32, 64))
# The two 16-bit floats are for conversions and dot products only. Arithmetic on them is done in F32.
F16 = Type("half", "f16", 16, is_float=True)
BF16 = Type("bfloat", "bf16", 16, is_float=True)
F32 = Type("float", "f32", 32, is_float=True)
F64 = Type("double", "f64", 64, is_float=True)
POINTER = Type("ptr", "p0", 64)

_INTEGERS = {(type_.bits, type_.is_signed): type_ for type_ in (I8, I16, I32, I64, U8, U16, U32, U64)}


def integer(bits: int, *, signed: bool) -> Type:
    """Any width is allowed, as in LLVM: a mask of 16 lanes bit-casts to a 16-bit integer, and one of 4 to 4 bits."""
    if (bits, signed) not in _INTEGERS:
        _INTEGERS[bits, signed] = Type(f"i{bits}", f"i{bits}", bits, is_signed=signed)
    return _INTEGERS[bits, signed]
