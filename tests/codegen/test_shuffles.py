import jax.numpy as jnp
from jax import lax

from support.generator.prelude import data
from support.processes import run
from support.stock import assert_same_bits


def test_llvm_finishes_interleaving_bytes_that_fill_a_part_of_a_register():
    """It runs in a process of its own, which has a time limit."""
    source = """
        from jax_keel.codegen.builder import Builder
        from jax_keel.codegen.llvm import native
        from jax_keel.codegen.types import POINTER, U8
        from jax_keel.machine.target import AVX512

        for n in range(17, 33):
            b = Builder(AVX512, (POINTER,) * 3)
            x, y = (b.load(U8, pointer, n) for pointer in b.parameters[:2])
            both = b.shuffle(x * x, range(2 * n), y * y)
            b.store(b.shuffle(both, [lane % 2 * n + lane // 2 for lane in range(2 * n)]), b.parameters[2])
            print(native.object_code([b.function()], AVX512)[1:4].decode())
    """
    assert run(source) == ["ELF"] * 16


def test_interleaved_bytes_keep_their_values():
    def function(x, at):
        return jnp.power(lax.dynamic_slice(x, (0, 0, at, 0), (3, 9, 1, 4)), 3).astype("int4")

    assert_same_bits(function, data("whole", (3, 9, 2, 4), "int16", 0), 1)


def test_llvm_survives_interleaving_copies_of_one_vector():
    source = """
        from jax_keel.codegen import access
        from jax_keel.codegen.builder import KernelBuilder
        from jax_keel.codegen.llvm import native
        from jax_keel.codegen.point import lane_index
        from jax_keel.codegen.types import F32
        from jax_keel.ir import dtypes
        from jax_keel.machine.target import AVX512

        b = KernelBuilder(AVX512)
        x = b.shuffle(b.load(F32, b.buffer(0), 3), [0, 1, 2, 0])
        lanes = lane_index(4)
        addresses = [lanes * 3 + n for n in range(3)]
        access.store_interleaved(b, dtypes.F32, [x] * 3, b.buffer(1), addresses, None)
        print(native.object_code([b.kernel(chunks=1, seconds=0).code], AVX512)[1:4].decode())
    """
    assert run(source) == ["ELF"]
