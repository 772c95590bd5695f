"""3x3 convolutions by Winograd's patches agree with the definition: in value, in rounding error, and on infinities."""

import functools

import jax
import numpy as np
import pytest
from jax import lax

import jax_keel
from jax_keel.codegen.families import contraction
from jax_keel.codegen.families.contraction import winograd
from jax_keel.driver import builds
from jax_keel.machine import target as targets
from support import graphs
from support.interpreter import WIDE, fused, interpret
from support.stock import on_keel


@pytest.fixture
def uses(monkeypatch):
    """Winograd's algorithm is used wherever it applies. Lists whether each use was a filter gradient."""
    monkeypatch.setattr(graphs, "unify", functools.partial(graphs.unify, winograd=True))
    found, kernel = [], winograd.Patches.kernel
    monkeypatch.setattr(contraction, "_LEAST_WINOGRAD_CYCLES", 0)
    monkeypatch.setattr(contraction, "_WINOGRAD_SHARE", np.inf)
    monkeypatch.setattr(
        winograd.Patches, "kernel", lambda self: found.append(self.filtering.is_gradient) or kernel(self)
    )
    return found


def convolve(x, kernel, precision=None):
    groups, layouts = x.shape[-1] // kernel.shape[2], ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layouts, groups, precision=precision)


def with_gradients(x, kernel, cotangent):
    y, pull_back = jax.vjp(convolve, x, kernel)
    dx, dk = pull_back(cotangent)
    return y + cotangent, dx, kernel - dk


def by_definition(x, kernel, cotangent):
    def windows(array):
        padded = np.pad(array.astype(np.float64), ((0, 0), (1, 1), (1, 1), (0, 0)))
        return np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))

    groups = x.shape[-1] // kernel.shape[2]
    parts = [
        (
            np.einsum("nhwcij,ijco->nhwo", windows(x), kernel) + cotangent,
            np.einsum("nhwoij,ijco->nhwc", windows(cotangent), kernel[::-1, ::-1]),
            kernel - np.einsum("nhwcij,nhwo->ijco", windows(x), cotangent),
        )
        for x, kernel, cotangent in zip(*(np.split(array, groups, -1) for array in (x, kernel, cotangent)), strict=True)
    ]
    return [np.concatenate(arrays, -1) for arrays in zip(*parts, strict=True)]


def arrays(draw, images, height, width, channels, outputs, groups=1):
    grid = images, height, width
    return draw((*grid, channels * groups)), draw((3, 3, channels, outputs * groups)), draw((*grid, outputs * groups))


def integers(shape, dtype=np.float32):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize("target", [None, WIDE], ids=["host", "wide"])
@pytest.mark.parametrize("sizes", [(4, 12, 12, 32, 64), (3, 7, 9, 48, 16), (1, 2, 37, 16, 48), (2, 6, 5, 16, 32, 2)])
def test_small_integers_give_exact_results(sizes, target, uses):
    arguments = arrays(integers, *sizes)
    for ours, theirs in zip(interpret(with_gradients, *arguments, target=target), by_definition(*arguments)):
        np.testing.assert_array_equal(ours, theirs)
    assert sorted(uses) == [False, False, True]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rounding_errors_are_a_few_units(dtype, uses):
    rng = np.random.default_rng(0)
    arguments = arrays(lambda shape: rng.standard_normal(shape).astype(dtype), 2, 10, 10, 64, 32)
    with jax.enable_x64():
        actual = interpret(with_gradients, *arguments)
    for ours, theirs in zip(actual, by_definition(*arguments), strict=True):
        assert np.linalg.norm(ours - theirs) < 4 * np.finfo(dtype).eps * np.linalg.norm(theirs)
    assert len(uses) == 3


@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("special", [np.inf, np.nan])
def test_infinities_and_nans_are_those_of_the_definition(which, special, uses):
    arguments = [array + 4 for array in arrays(integers, 2, 7, 6, 16, 16)]
    arguments[which][1, 1, 5, 3] = special
    with np.errstate(invalid="ignore"):
        expected = by_definition(*arguments)
    for ours, theirs in zip(interpret(with_gradients, *arguments), expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    assert len(uses) == 3


def test_channels_first_are_put_last(uses):
    def function(x, kernel, cotangent):
        y, pull_back = jax.vjp(lambda x, kernel: lax.conv(x, kernel, (1, 1), "SAME"), x, kernel)
        dx, dk = pull_back(cotangent)
        return y + cotangent, dx, kernel - dk

    arguments, layouts = arrays(integers, 8, 17, 16, 32, 48), [(0, 3, 1, 2), (3, 2, 0, 1), (0, 3, 1, 2)]
    y, dx, dk = interpret(function, *map(np.transpose, arguments, layouts))
    expected = by_definition(*arguments)
    for ours, theirs, layout in zip((y, dk, dx), (expected[0], expected[2], expected[1]), layouts, strict=True):
        np.testing.assert_array_equal(ours, theirs.transpose(layout))
    assert len(uses) == 3


def test_highest_precision_keeps_the_plain_sum(uses):
    x, kernel, _ = arrays(integers, 2, 8, 8, 32, 32)
    interpret(lambda x, kernel: convolve(x, kernel, "highest"), x, kernel)
    assert not uses


def test_only_the_option_gives_up_exact_zeros_and_signs(uses):
    rng = np.random.default_rng(0)
    x, kernel, cotangent = arrays(lambda shape: rng.random(shape, np.float32), 2, 12, 12, 32, 32)
    x, cotangent = (array * (rng.random((2, 12, 12, 1)) < 0.05) for array in (x, cotangent))
    kernel[1:, 1:] = x[:, 1::2] = cotangent[:, 1::2] = 0

    def run():
        return on_keel(lambda x, k, y: (convolve(x, k), *jax.vjp(convolve, x, k)[1](y)), x, kernel, cotangent)

    y, dx, dk = by_definition(x, kernel, cotangent)
    for ours, theirs in zip(run(), (y - cotangent, dx, kernel - dk), strict=True):
        np.testing.assert_array_equal(np.sign(ours), np.sign(theirs))
    assert not uses
    with jax_keel.options(winograd=True):
        run()
    assert len(uses) == 3


@pytest.mark.parametrize("target", [targets.AVX512, targets.SSE2, targets.NEON], ids=lambda target: target.name)
def test_code_is_generated_for_other_targets(target, uses):
    graph = fused(with_gradients, *arrays(integers, 2, 7, 8, 32, 64), target=target)
    fusions = [op for op in graph.ops if getattr(op, "family", None) == "contraction"]
    assert builds.object_code([contraction.schedule(op, target).code for op in fusions], target).startswith(b"\x7fELF")
    assert len(uses) == 3
