"""AArch64 with NEON."""

import functools

from jax_keel.codegen import types
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.isa.table import MULTIPLY_ADDS, Isa, byte_rows
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir.dtypes import I8, U8


def _dot(name: str, b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    factors = [factor.bitcast(types.I8) for factor in b.unify(right, left)]
    return b.pure_call(f"llvm.aarch64.neon.{name}.v4i32.v16i8", [total, *factors], total.type, total.lanes)


_DOTS = [
    row._replace(features=("dotprod",), vector_bytes=16)
    for row in byte_rows({(I8, I8): functools.partial(_dot, "sdot"), (U8, U8): functools.partial(_dot, "udot")})
]

ISA = Isa((*MULTIPLY_ADDS, *_DOTS), {"convert_float16": "fp-armv8", "convert_int64": "neon", "ieee_minimum": "neon"})
