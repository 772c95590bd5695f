"""The rows of an instruction set's table, and those that LLVM can give on any CPU."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir.dtypes import F32, F64, I8, I32, U8, DType

# What LLVM can say for any CPU, but makes slow code of where there is no one instruction for it.
Instruction = Literal["convert_float16", "convert_int64", "ieee_minimum", "mask_words", "rotate"]

Emitter = Callable[[Builder, Reg, Reg, Reg], Reg]
# The top bit of each byte of a lane.
SIGN_BITS = 0x80808080


class MicroKernel(NamedTuple):
    """`emit(b, left, right, total)` adds `depth_group` products to each lane of the total.

    All three have the accumulator's type. A lane of a factor holds a group's elements, the first in its lowest bits.
    """

    operands: tuple[DType, DType]
    accumulator: DType
    emit: Emitter
    depth_group: int = 1
    features: tuple[str, ...] = ()
    # The one length of vector that it takes, if it does not take all.
    vector_bytes: int | None = None
    # The tiles to choose from. Each row takes a general register, and each vector of each row a vector register.
    most_rows: int = 8
    widths: tuple[int, ...] = (1, 2, 3, 4, 8)
    # Two start in a cycle. The next on the same sum waits four, and a loop that tight cannot make up for any delay.
    cycles: float = 0.5
    latency: float = 4.8
    # The instruction wants left bytes of the other sign, so their SIGN_BITS are flipped. That adds to each what
    # SIGN_BITS itself stands for, so a tile sums one more row, of those, and takes it from the others.
    flips_left: bool = False


class Isa(NamedTuple):
    micro_kernels: tuple[MicroKernel, ...]
    # With the feature that each needs.
    instructions: Mapping[Instruction, str]


MULTIPLY_ADDS = tuple(MicroKernel((dtype, dtype), dtype, Builder.multiply_add) for dtype in (F32, F64, I32))


def byte_rows(emitters: Mapping[tuple[DType, DType], Emitter]) -> list[MicroKernel]:
    """For bytes of any signs, from instructions for two pairs of signs, which add four products to each lane."""
    rows = [MicroKernel(operands, I32, emit, depth_group=4) for operands, emit in emitters.items()]
    flipped = [(U8 if left is I8 else I8, right) for left, right in emitters]
    return rows + [row._replace(operands=x, cycles=0.6, flips_left=True) for row, x in zip(rows, flipped, strict=True)]
