"""x86-64, from SSE2 to AVX-512."""

import functools

from jax_keel.codegen import types
from jax_keel.codegen.builder import Builder
from jax_keel.codegen.isa.table import MULTIPLY_ADDS, Isa, MicroKernel, byte_rows
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.ir.dtypes import BF16, F32, I8, I16, I32, U8


def _dpbf16ps(b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    factors = [factor.bitcast(types.BF16) for factor in b.unify(left, right)]
    return b.pure_call("llvm.x86.avx512bf16.dpbf16ps.512", [total, *factors], total.type, total.lanes)


def _pmaddwd(name: str, b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    factors = [factor.bitcast(types.I16) for factor in b.unify(left, right)]
    return total + b.pure_call(f"llvm.x86.{name}", factors, total.type, total.lanes)


def _vnni(name: str, b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    return b.pure_call(
        f"llvm.x86.avx512.{name}.{32 * total.lanes}", b.unify(total, left, right), total.type, total.lanes
    )


def _signed_by_unsigned(b: Builder, left: Reg, right: Reg, total: Reg) -> Reg:
    return _vnni("vpdpbusd", b, right, left, total)


# pmaddubsw takes bytes, but saturates. So without VNNI they are widened, and pairs of products take an addition more.
_PAIRS = [
    MicroKernel((I16, I16), I32, functools.partial(_pmaddwd, name), 2, features, size, widths=widths, cycles=0.6)
    for name, features, size, widths in (
        ("sse2.pmadd.wd", (), 16, (1, 2)),
        ("avx2.pmadd.wd", ("avx2",), 32, (1, 2)),
        ("avx512.pmaddw.d.512", ("avx512bw",), 64, (1, 2, 3, 4)),
    )
]
_VNNI = [
    row._replace(features=(feature,), vector_bytes=size)
    for feature, size in (("avxvnni", 32), ("avx512vnni", 64))
    for row in (
        MicroKernel((I16, I16), I32, functools.partial(_vnni, "vpdpwssd"), 2),
        *byte_rows({(U8, I8): functools.partial(_vnni, "vpdpbusd"), (I8, U8): _signed_by_unsigned}),
    )
]
_BF16_DOT = MicroKernel((BF16, BF16), F32, _dpbf16ps, depth_group=2, features=("avx512bf16",), vector_bytes=64)

ISA = Isa(
    (*MULTIPLY_ADDS, *_PAIRS, *_VNNI, _BF16_DOT),
    {"convert_float16": "f16c", "convert_int64": "avx512dq", "mask_words": "avx2", "rotate": "avx512f"},
)
