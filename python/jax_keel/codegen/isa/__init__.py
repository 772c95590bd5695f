"""What each instruction set offers. No schedule or element names an architecture, a feature or their intrinsics."""

from jax_keel.codegen.isa import arm, x86
from jax_keel.codegen.isa.table import Instruction, MicroKernel
from jax_keel.ir.dtypes import BOOL, I32, U32, DType, Kind
from jax_keel.machine.target import Target

ISAS = {"x86_64": x86.ISA, "aarch64": arm.ISA}


def has(target: Target, instruction: Instruction) -> bool:
    return ISAS[target.architecture].instructions.get(instruction) in target.features


def best(target: Target, operands: tuple[DType, DType], accumulator: DType, depth: int) -> MicroKernel:
    """The fewest cycles for each product. A row takes types that its own hold, or any that convert to its accumulator.

    Sums of uint32 have the bits of those of int32.
    """
    accumulator = I32 if accumulator is U32 else accumulator
    rows = [
        row
        for row in ISAS[target.architecture].micro_kernels
        if set(row.features) <= set(target.features) and row.vector_bytes in (None, target.vector_bytes)
        if row.accumulator is accumulator and (row.depth_group == 1 or all(map(_holds, row.operands, operands)))
        if depth % row.depth_group == 0
    ]
    return min(rows, key=lambda row: row.cycles / row.depth_group)


def _holds(wide: DType, narrow: DType) -> bool:
    if not wide.is_integer or not (narrow.is_integer or narrow is BOOL):
        return wide is narrow
    return (
        narrow.bits <= wide.bits
        if narrow.kind is wide.kind
        else narrow.kind is not Kind.SIGNED and narrow.bits < wide.bits
    )
