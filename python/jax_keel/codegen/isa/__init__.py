"""What each instruction set offers. No schedule or element names an architecture, a feature or their intrinsics."""

from jax_keel.codegen.isa import arm, x86
from jax_keel.codegen.isa.table import Instruction, MicroKernel
from jax_keel.ir.dtypes import DType
from jax_keel.machine.target import Target

ISAS = {"x86_64": x86.ISA, "aarch64": arm.ISA}


def has(target: Target, instruction: Instruction) -> bool:
    return ISAS[target.architecture].instructions.get(instruction) in target.features


def best(target: Target, operands: tuple[DType, DType], accumulator: DType, depth: int) -> MicroKernel:
    """The fewest cycles for each product. A row takes its own operand types, or any that convert to its accumulator."""
    rows = [
        row
        for row in ISAS[target.architecture].micro_kernels
        if set(row.features) <= set(target.features) and row.vector_bytes in (None, target.vector_bytes)
        if row.accumulator is accumulator and row.operands in (operands, (accumulator, accumulator))
        if depth % row.depth_group == 0
    ]
    return min(rows, key=lambda row: row.cycles / row.depth_group)
