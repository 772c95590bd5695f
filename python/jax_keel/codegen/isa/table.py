"""The rows of an instruction set's table, and those that LLVM can give on any CPU."""

from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from jax_keel.codegen.builder import Builder
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir.dtypes import F32, F64, I32, U32, DType

# What LLVM can say for any CPU, but makes slow code of where there is no one instruction for it.
Instruction = Literal["convert_float16", "ieee_minimum", "mask_words", "rotate"]


class MicroKernel(NamedTuple):
    """`emit(b, left, right, total)` adds `depth_group` products to each lane of the total.

    All three have the accumulator's type. A lane of a factor holds a group's elements, the first in its lowest bits.
    """

    operands: tuple[DType, DType]
    accumulator: DType
    emit: Callable[[Builder, Reg, Reg, Reg], Reg]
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


class Isa(NamedTuple):
    micro_kernels: tuple[MicroKernel, ...]
    # With the feature that each needs.
    instructions: Mapping[Instruction, str]


MULTIPLY_ADDS = tuple(MicroKernel((dtype, dtype), dtype, Builder.multiply_add) for dtype in (F32, F64, I32, U32))
