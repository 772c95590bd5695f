import dataclasses
import gc
import weakref

import numpy as np
import pytest

from jax_keel.codegen.builder import Builder, KernelBuilder
from jax_keel.codegen.llvm import elf, native
from jax_keel.codegen.types import F16, F32
from jax_keel.driver import builds, libraries, optimiser
from jax_keel.errors import KeelError
from jax_keel.ir.kernel import Code
from jax_keel.machine.target import NEON, SSE2, host_target
from support.kernels import LOWEST_LEVEL, run_kernel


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
    first = builds.build([elementwise(lambda b, x: x + 1), elementwise(lambda b, x: x + 2)], host_target())
    second = builds.build([elementwise(lambda b, x: x + 2)] * 2, host_target())
    assert second.addresses == [first.addresses[1]] * 2


def test_a_callee_is_linked_from_an_earlier_batch():
    x = np.arange(5, dtype=np.float32)
    for addend in (1, 2):
        kernel = elementwise(lambda b, x, addend=addend: b.evaluate(scaling(3), [x], F32) + addend)
        np.testing.assert_array_equal(run_kernel(kernel, [x], [(np.float32, (5,))])[0], x * 3 + addend)
    assert sum(scaling(3).name in library.addresses for library in builds.build([kernel], host_target()).libraries) == 1


@pytest.mark.skipif(host_target().architecture != "x86_64", reason="runs x86-64 code")
def test_calls_that_llvm_adds_are_resolved():
    x = np.linspace(1, 9, 5, dtype=np.float32) / 3
    kernel = elementwise(lambda b, x: b.intrinsic("floor", x) + (x % 0.75).to(F16).to(F32), target=SSE2)
    (result,) = run_kernel(kernel, [x], [(np.float32, (5,))], SSE2)
    np.testing.assert_array_equal(result, np.floor(x) + np.fmod(x, 0.75).astype(np.float16))


def test_object_code_can_be_made_for_another_architecture():
    kernel = elementwise(lambda b, x: b.evaluate(scaling(3, NEON), [x], F32), target=NEON)
    assert builds.object_code([kernel.code], NEON)[18] == 183
    assert "fmul\ts0" in builds.assembly([kernel.code], NEON)


def test_llvms_linker_takes_the_objects_that_cannot_run_where_they_lie(generated, monkeypatch):
    assert elf.Object(native.object_code([scaling(3, NEON)], NEON, 0)).place({}) is None
    monkeypatch.setattr(elf, "_TO_DATA", -1)
    x, kernel = np.arange(5, dtype=np.float32), elementwise(lambda b, x: b.evaluate(scaling(23), [x], F32) + 29)
    np.testing.assert_array_equal(run_kernel(kernel, [x], [(np.float32, (5,))])[0], x * 23 + 29)
    assert isinstance(builds.build([kernel], host_target()).homes[0]._linked, native.Linked)


def forget():
    optimiser.wait()
    libraries.forget()
    gc.collect()


@pytest.fixture
def generated(tmp_path, monkeypatch):
    """With an empty disk cache: the number of functions and the level of each batch that LLVM builds."""
    optimiser.wait()
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path))
    batches, generate = [], native.object_code

    def recording(codes, target, level):
        batches.append((len(codes), level))
        return generate(codes, target, level)

    monkeypatch.setattr(native, "object_code", recording)
    return batches


def test_code_is_freed_with_its_last_user_and_comes_back_from_disk(generated):
    x = np.arange(5, dtype=np.float32)
    kernels = [elementwise(lambda b, x, n=n: b.evaluate(scaling(11), [x], F32) + n) for n in (1, 2)]
    built = [builds.build([kernel], host_target()) for kernel in kernels]
    references = [weakref.ref(library) for library in built[1].libraries]
    forget()
    assert len(references) == 2 and all(reference() for reference in references)
    del built
    forget()
    assert not any(reference() for reference in references)
    np.testing.assert_array_equal(run_kernel(kernels[1], [x], [(np.float32, (5,))])[0], x * 11 + 2)
    assert generated == [(2, 2), (1, 2)]


def test_a_stored_kernel_whose_callee_was_evicted_is_built_again(generated, tmp_path):
    x = np.arange(5, dtype=np.float32)
    kernels = [elementwise(lambda b, x, n=n: b.evaluate(scaling(13), [x], F32) + n) for n in (1, 2)]
    for kernel in kernels:
        builds.build([kernel], host_target())
    forget()
    next(tmp_path.glob(f"*{scaling(13).name}*")).unlink()
    np.testing.assert_array_equal(run_kernel(kernels[1], [x], [(np.float32, (5,))])[0], x * 13 + 2)
    assert generated[2:] == [(2, 2)]


def test_only_code_that_does_little_work_is_built_cheaply(generated):
    light, heavy = (elementwise(lambda b, x, n=n: x * n).code for n in (17, 19))

    def levels(light_seconds, heavy_seconds):
        built = builds.Builds(host_target()).finish(
            [light, heavy], {light.name: light_seconds, heavy.name: heavy_seconds}
        )
        return [home.level for home in built.homes]

    assert levels(1e-6, 1.0) == [libraries.CHEAP, libraries.OPTIMISED]
    assert levels(1e-3, 1e-3) == [libraries.OPTIMISED] * 2
    assert levels(1e-6, 1.0) == [libraries.OPTIMISED] * 2
    assert len(generated) == 3


@pytest.mark.parametrize("cores", [1, 2])
def test_a_first_launch_waits_for_optimised_code_only_where_its_time_goes(generated, monkeypatch, cores):
    monkeypatch.setattr(builds, "_cores", lambda: cores)
    # The seconds of a call, and how many calls a launch surely makes.
    loads = {"negligible": (1e-8, 1), "light": (20e-6, 1), "warm": (20e-6, 10), "hot": (20e-6, 100)}
    batches, codes = builds.Builds(host_target()), {}
    for n, (name, (seconds, runs)) in enumerate(loads.items()):
        kernel = dataclasses.replace(elementwise(lambda b, x, n=n: x * (30 + n + 10 * cores)), seconds=seconds)
        batches.start(kernel, runs)
        codes[name] = kernel.code
    built = batches.finish([*codes.values()], {codes[name].name: a * b for name, (a, b) in loads.items()})
    assert [home.level for home in built.homes] == ([LOWEST_LEVEL] * 3 + [2] if cores > 1 else [0, 2, 2, 2])
    waiting = ["warm", "light", "negligible"][: 2 + (LOWEST_LEVEL < 0)]
    assert built.provisional == ([codes[name] for name in waiting] if cores > 1 else [])


@pytest.mark.skipif(LOWEST_LEVEL >= libraries.CHEAP, reason="this CPU target has no interpreter")
@pytest.mark.parametrize("has_time", [False, True])
def test_a_kernel_that_is_likely_to_be_hot_is_built_early_but_not_waited_for(generated, monkeypatch, has_time):
    monkeypatch.setattr(builds, "_cores", lambda: 2)
    batches, codes = builds.Builds(host_target(), *[optimiser.anticipate] * has_time), []
    for n, (likely_runs, to_come) in enumerate([(100, 99), (100, 0), (2, 99)]):
        kernel = elementwise(lambda b, x, n=n: x * (70 + n + 3 * has_time), seconds=2e-5)
        batches.start(kernel, 1, likely_runs, to_come)
        codes.append(kernel.code)
    optimiser.wait()
    built = batches.finish(codes, {code.name: 1.0 for code in codes})
    first = libraries.OPTIMISED if has_time else LOWEST_LEVEL
    assert [home.level for home in built.homes] == [first, LOWEST_LEVEL, LOWEST_LEVEL]
    assert built.is_urgent and len(generated) == has_time


def test_a_hot_kernel_is_not_waited_for_if_its_code_can_be_replaced_as_it_runs(generated, monkeypatch):
    one_grain, in_a_loop, before_others = (1, 1, 1, 0), (1000, 2, 2, 0), (1000, 1, 1, 9)
    monkeypatch.setattr(builds, "_cores", lambda: 2)
    batches, codes = builds.Builds(host_target()), []
    for n, (chunks, *more) in enumerate([(1000, 1, 1, 0), one_grain, in_a_loop, before_others]):
        kernel = elementwise(lambda b, x, n=n: x * (80 + n), size=chunks, seconds=0.01)
        batches.start(kernel, *more)
        codes.append(kernel.code)
    built = batches.finish(codes, {code.name: 1.0 for code in codes})
    assert [home.level for home in built.homes] == [LOWEST_LEVEL] + [libraries.OPTIMISED] * 3


def test_a_loop_of_unknown_length_is_waited_for_unless_another_loop_repeats_it(generated, monkeypatch):
    monkeypatch.setattr(builds, "_cores", lambda: 2)
    batches = builds.Builds(host_target())
    kernels = [elementwise(lambda b, x, n=n: x * (90 + n), seconds=np.inf) for n in range(2)]
    for kernel, likely_runs in zip(kernels, (8, 100), strict=True):
        batches.start(kernel, 1, likely_runs)
    built = batches.finish([x.code for x in kernels], {x.code.name: np.inf for x in kernels})
    assert [home.level for home in built.homes] == [libraries.OPTIMISED, LOWEST_LEVEL] and built.is_urgent


def test_batches_on_several_threads_link_with_each_other(generated, monkeypatch):
    monkeypatch.setattr(builds, "_cores", lambda: 4)
    monkeypatch.setitem(builds._BATCH_CHARACTERS, libraries.OPTIMISED, 2000)
    kernels = [elementwise(lambda b, x, n=n: b.evaluate(scaling(100 + n // 7), [x], F32) + n) for n in range(40)]
    batches = builds.Builds(host_target())
    for kernel in kernels:
        batches.start(dataclasses.replace(kernel, seconds=1))
    built = batches.finish([kernel.code for kernel in kernels])
    x = np.arange(5, dtype=np.float32)
    for n, kernel in enumerate(kernels):
        np.testing.assert_array_equal(run_kernel(kernel, [x], [(np.float32, (5,))])[0], x * (100 + n // 7) + n)
    assert len(built.libraries) == len(generated) > 4


@pytest.mark.parametrize("body", ["nonsense", "%a = add i8 %a, 1\nret void"])
def test_invalid_code_is_an_error(body):
    code = Code("keel_invalid", f"define void @keel_invalid() {{\n{body}\n}}", frozenset())
    with pytest.raises(KeelError, match="invalid code"):
        builds.Builds(host_target()).finish([code])
