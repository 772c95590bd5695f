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
