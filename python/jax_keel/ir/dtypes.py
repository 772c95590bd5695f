"""Element types."""

import enum
from dataclasses import dataclass

import ml_dtypes
import numpy as np


class Kind(enum.Enum):
    BOOL = "bool"
    SIGNED = "signed"
    UNSIGNED = "unsigned"
    FLOAT = "float"
    COMPLEX = "complex"


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """There is one instance of each, so `is` compares them.

    Memory holds what NumPy holds: a type narrower than a byte takes a whole byte, in its low bits. Only the ports
    of a program on a device are packed, by passes/layout/sub_bytes.py.
    """

    name: str
    mlir: str
    kind: Kind
    bits: int
    numpy: np.dtype
    size: int
    is_integer: bool
    is_float: bool
    is_complex: bool

    @property
    def per_byte(self) -> int:
        """How many elements share a byte in a packed array."""
        return 8 // self.bits if self.bits in (2, 4) else 1

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple:
        return by_name, (self.name,)


ALL: dict[str, DType] = {}


def _define(name: str, mlir: str, kind: Kind, bits: int) -> DType:
    numpy = np.dtype(getattr(ml_dtypes, name, name))
    traits = kind in (Kind.SIGNED, Kind.UNSIGNED), kind is Kind.FLOAT, kind is Kind.COMPLEX
    ALL[name] = DType(name, mlir, kind, bits, numpy, numpy.itemsize, *traits)
    return ALL[name]


BOOL = _define("bool", "i1", Kind.BOOL, 1)
I2, I4, I8, I16, I32, I64 = (_define(f"int{n}", f"i{n}", Kind.SIGNED, n) for n in (2, 4, 8, 16, 32, 64))
U2, U4, U8, U16, U32, U64 = (_define(f"uint{n}", f"ui{n}", Kind.UNSIGNED, n) for n in (2, 4, 8, 16, 32, 64))
F16, F32, F64 = (_define(f"float{n}", f"f{n}", Kind.FLOAT, n) for n in (16, 32, 64))
BF16 = _define("bfloat16", "bf16", Kind.FLOAT, 16)
PLAIN_FLOATS = (F16, BF16, F32, F64)
C64 = _define("complex64", "complex<f32>", Kind.COMPLEX, 64)
C128 = _define("complex128", "complex<f64>", Kind.COMPLEX, 128)
for _format in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"):
    _define(f"float8_{_format}", f"f8{_format.upper()}", Kind.FLOAT, 8)
for _bits, _format in ((4, "e2m1fn"), (6, "e2m3fn"), (6, "e3m2fn")):
    _define(f"float{_bits}_{_format}", f"f{_bits}{_format.upper()}", Kind.FLOAT, _bits)

# A token is an empty array of a type of its own: it orders effects and holds nothing.
TOKEN = ALL["token"] = DType("token", "!stablehlo.token", Kind.BOOL, 1, np.dtype(bool), 1, False, False, False)


def by_name(name: str) -> DType:
    return ALL[name]


def from_numpy(dtype: np.dtype) -> DType:
    return ALL[dtype.name]


def integer(bits: int, *, signed: bool) -> DType:
    return ALL[f"int{bits}" if signed else f"uint{bits}"]


def component(dtype: DType) -> DType:
    """The type of a complex number's parts; any other type itself."""
    return F32 if dtype is C64 else F64 if dtype is C128 else dtype
