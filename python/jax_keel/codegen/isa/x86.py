"""x86-64, from SSE2 to AVX-512."""

from jax_keel.codegen import types
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.isa.table import MULTIPLY_ADDS, Isa, MicroKernel
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir.dtypes import BF16, F32


def _dpbf16ps(b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    factors = [factor.bitcast(types.BF16) for factor in b.unify(left, right)]
    return b.pure_call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *factors], total.type, total.lanes)


_BF16_DOT = MicroKernel((BF16, BF16), F32, _dpbf16ps, depth_group=2, features=("avx512bf16",), vector_bytes=64)

ISA = Isa((*MULTIPLY_ADDS, _BF16_DOT), {"convert_float16": "f16c", "mask_words": "avx2", "rotate": "avx512f"})
