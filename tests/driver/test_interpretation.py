"""The interpreter gives the bits of machine code, and refuses what it does not know."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel import _native
from jax_keel.bridge import tracing
from jax_keel.codegen.builder import Builder, KernelBuilder
from jax_keel.codegen.types import F16, F32
from jax_keel.driver import builds, libraries, optimiser, session
from jax_keel.driver.interpretation import INTERPRETED, Interpretation
from jax_keel.machine.target import SSE2, host_target
from support.compare import assert_agrees
from support.kernels import LOWEST_LEVEL

pytestmark = pytest.mark.skipif(LOWEST_LEVEL != INTERPRETED, reason="this CPU target has no interpreter")

EDGES = [0.0, -0.0, 1e-40, -1e-40, 1, -1, 0.5, -2.5, 3, 1e30, -1e30, np.inf, -np.inf, np.nan, 1e-20, 77.25, 2**31]
X, Y = (x.astype(np.float32) for x in np.meshgrid(EDGES, EDGES))
RANDOM = np.random.default_rng(0).standard_normal((40, 48), np.float32)
WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (2, 37), np.int32) >> np.arange(37, dtype=np.int32) % 32


def floats(x, y):
    exact = (
        x + y,
        x * y,
        x / y,
        -x,
        abs(x),
        jnp.floor(x),
        jnp.round(x),
        jnp.sqrt(x),
        x <= y,
        x != y,
        x.astype(np.uint32),
    )
    return *exact, jnp.exp(x), jnp.sin(x), x**y, x % y, x.astype(np.int8), (x > y).astype(np.float32)


def extremes(x, y):
    chosen = jnp.where(x < y, x, y), jnp.where(x < y, y, x), jnp.where(x <= y, x, y), jnp.where(x >= -1, x, -1)
    return *chosen, jnp.maximum(x, y), jnp.minimum(x, y), jnp.maximum(x, 0), jnp.minimum(x, 2), x.max(1)


def integers(x, y):
    def each(x, y):
        return x * y - x, lax.div(x, y), lax.rem(x, y), x << y, x >> y, abs(x), lax.clz(x), x > y, jnp.minimum(x, y)

    return [each(x.astype(dtype), y.astype(dtype)) for dtype in (np.int32, np.uint32, np.int8, np.uint16)]


def swapping(x):
    """Each carry takes another's value."""
    return lax.fori_loop(0, 7, lambda i, c: (c[1], c[2], lax.cond(i % 2, jnp.cos, jnp.abs, c[0])), (x[0], x[1], x[2]))


def indexing(x, at):
    large = jnp.tile(x, (50, 1))
    return x[at % 40], x.at[at % 50].add(1), x[:, ::3].T, jnp.pad(x, 1), large.cumsum(1), x[np.array([3, 1, 4] * 30)]


@pytest.fixture
def interpreting(tmp_path, monkeypatch):
    """All kernels are interpreted, and the list gets what `optimiser` would."""
    optimiser.wait()
    waiting = []
    monkeypatch.setenv("JAX_KEEL_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(libraries, "_live", type(libraries._live)())
    monkeypatch.setattr(builds, "_cores", lambda: 2)
    monkeypatch.setattr(builds, "_COOL_SECONDS", 1)
    monkeypatch.setattr(builds, "_HOT_SECONDS", 1)
    monkeypatch.setattr(optimiser, "improve", lambda *job: waiting.append(job))
    return waiting


def assert_swap_keeps_bits(waiting, function, *arguments):
    """Gives the homes on which the program has started."""
    program = session.compile_module(tracing.lower(function, *arguments)[0]).program
    first, ((built, key),) = program.run(arguments), waiting
    homes = built.libraries
    optimiser._replace([(dataclasses.replace(built, negligible=()), key)])
    assert_agrees(first, program.run(arguments))
    return homes


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (floats, (X, Y)),
        (extremes, (X, Y)),
        (lambda x, y: extremes(x[2:3, :4], y[:1, 3:7] - 1), (X, Y)),
        (integers, (WORDS[0], WORDS[1])),
        (swapping, (RANDOM[:3, :3].copy(),)),
        (indexing, (RANDOM, WORDS[0])),
        (lambda x: jnp.tanh(x @ x.T), (RANDOM,)),
        (lambda key: jax.random.normal(key, (50,)), (np.uint32([1, 2]),)),
    ],
)
def test_interpreted_code_gives_the_bits_of_optimised_code(interpreting, function, arguments):
    assert {home.level for home in assert_swap_keeps_bits(interpreting, function, *arguments)} == {INTERPRETED}


def test_an_interpreted_kernel_calls_the_machine_code_of_a_hot_procedure(interpreting, monkeypatch):
    monkeypatch.setattr(builds.Builds, "_heat", lambda self, code: 0 if code.callees else 1)
    homes = assert_swap_keeps_bits(interpreting, lambda x: jnp.tanh(x @ x.T), RANDOM)
    callees = [callee for home in homes if home.level == INTERPRETED for callee in home.callees.values()]
    assert {callee.level for callee in callees} == {libraries.OPTIMISED}


def test_a_program_interprets_only_so_much_text(interpreting, monkeypatch):
    monkeypatch.setattr(builds, "_MOST_INTERPRETED_CHARACTERS", 100)
    assert {home.level for home in assert_swap_keeps_bits(interpreting, jnp.exp, X)} == {libraries.CHEAP}


def through(function, target=None):
    b = KernelBuilder(target or host_target())
    b.store(function(b, b.load(F32, b.buffer(0))), b.buffer(1))
    return b.function()


def test_what_the_interpreter_lacks_is_refused():
    inner = Builder(host_target(), [F32])
    halving = inner.function(inner.parameters[0].to(F16).to(F32))
    assert Interpretation(through(lambda b, x: x + 1), host_target())
    for code, target in [
        (through(lambda b, x: x + 1, SSE2), SSE2),
        (through(lambda b, x: x % 3), host_target()),
        (through(lambda b, x: b.evaluate(halving, [x], F32)), host_target()),
        (through(lambda b, x: x + b.load(F32, b.stack(1 << 16))), host_target()),
    ]:
        with pytest.raises(LookupError):
            Interpretation(code, target)
    assert _native.Interpreted.read("") is None and _native.Interpreted.read("nonsense\n") is None
