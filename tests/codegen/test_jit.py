import numpy as np
import pytest
from kernels import run_kernel

from jax_keel.codegen import jit
from jax_keel.codegen.builder import Builder, KernelBuilder
from jax_keel.codegen.machine import F16, F32
from jax_keel.target import NEON, SSE2, host_target


def elementwise(function, size=5, target=None, seconds=1.0):
    b = KernelBuilder(target or host_target())
    with b.loop(b.begin, b.end) as loop:
        value = b.load(F32, b.offset(b.buffer(0), F32, loop.index))
        b.store(function(b, value), b.offset(b.buffer(1), F32, loop.index))
    return b.kernel(chunks=size, seconds=seconds)


def scaling(factor, target=None):
    b = Builder(target or host_target(), [F32])
    return b.function(b.parameters[0] * factor)


def test_equal_kernels_share_their_code():
    first = jit.build([elementwise(lambda b, x: x + 1), elementwise(lambda b, x: x + 2)], host_target())
    second = jit.build([elementwise(lambda b, x: x + 2)] * 2, host_target())
    assert second.addresses == [first.addresses[1]] * 2


def test_a_callee_is_linked_from_an_earlier_batch():
    x = np.arange(5, dtype=np.float32)
    for addend in (1, 2):
        kernel = elementwise(lambda b, x, addend=addend: b.evaluate(scaling(3), [x], F32) + addend)
        np.testing.assert_array_equal(run_kernel(kernel, [x], [(np.float32, (5,))])[0], x * 3 + addend)
    assert sum(scaling(3).name in library.addresses for library in jit.build([kernel], host_target()).libraries) == 1


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="runs x86-64 code")
def test_calls_that_llvm_adds_are_resolved():
    x = np.linspace(1, 9, 5, dtype=np.float32) / 3
    kernel = elementwise(lambda b, x: b.intrinsic("floor", x) + (x % 0.75).to(F16).to(F32), target=SSE2)
    (result,) = run_kernel(kernel, [x], [(np.float32, (5,))], SSE2)
    np.testing.assert_array_equal(result, np.floor(x) + np.fmod(x, 0.75).astype(np.float16))


def test_object_code_can_be_made_for_another_architecture():
    kernel = elementwise(lambda b, x: b.evaluate(scaling(3, NEON), [x], F32), target=NEON)
    assert jit.object_code([kernel.code], NEON)[18] == 183
    assert "fmul\ts0" in jit.assembly([kernel.code], NEON)
