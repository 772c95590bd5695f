"""The interpreter gives the bits of machine code, and refuses what it does not know."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_keel import _native
from jax_keel.bridge import tracing
from jax_keel.codegen.builder import Builder, KernelBuilder
from jax_keel.codegen.types import BOOL, F16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64, integer
from jax_keel.driver import builds, libraries, optimiser, session
from jax_keel.driver.interpretation import INTERPRETED, Interpretation
from jax_keel.machine.target import SSE2, host_target
from support.compare import assert_agrees
from support.kernels import LOWEST_LEVEL, SIGNATURE, Guarded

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


NUMBERS = {F32: "f4", F64: "f8", I8: "i1", U8: "u1", I16: "i2", U16: "u2", I32: "i4", U32: "u4", I64: "i8", U64: "u8"}


def every_instruction(b, x, y, z, third):
    """`third` points to the elements of `z`."""
    type_, lanes, less = x.type, x.lanes, x < y
    yield from (x + y, x - y, x * y, -x, b.minimum(x, y), b.maximum(x, y), b.select(less, y, z))
    yield from (
        less,
        x <= y,
        x > y,
        x >= y,
        x.eq(y),
        x.ne(y),
        less ^ (y < z),
        b.select(less, y < z, x < z),
        b.any(less),
    )
    yield b.select(b.any(x.eq(z)), x, y)
    if type_.is_float:
        yield from (x / y, b.is_nan(x, y), b.multiply_add(x, y, z), b.intrinsic("copysign", y, z))
        yield from (b.intrinsic(name, x) for name in ("fabs", "sqrt", "floor", "ceil", "trunc", "rint"))
        small = b.select(b.intrinsic("fabs", x) < 100, x, 3)
        yield from (x.to(F32), x.to(F64), small.to(I8), small.to(I32), small.to(I64))
    else:
        count, divisor = z & (type_.bits - 1), (y & 63) + 1
        yield from (
            x & y,
            x | y,
            x ^ y,
            x << count,
            x >> count,
            x // divisor,
            x % divisor,
            b.intrinsic("fshl", x, y, z),
        )
        yield from (x.to(other) for other in (*NUMBERS, BOOL))
    yield from (less.to(type_), x.bitcast(integer(type_.bits, signed=True)), b.splat(b.extract(y, lanes - 1), 11))
    if lanes > 1:
        picks = np.random.default_rng(lanes).integers(2 * lanes, size=19).tolist()
        yield from (b.shuffle(x + z, picks[:count], y) for count in (2, 4, 19))
        yield from (b.shuffle(x, range(1, lanes)), b.shuffle(less, picks, y < z), b.insert(x, b.extract(y, 0), 1))
        yield b.load(type_, third, lanes, less)


@pytest.mark.parametrize(("type_", "lanes"), [*itertools.product(NUMBERS, [1, 3, 4, 8, 14])], ids=str)
def test_each_instruction_gives_the_bits_of_llvms_code(type_, lanes):
    b, rng, dtype = KernelBuilder(host_target()), np.random.default_rng(lanes), np.dtype(NUMBERS[type_])
    pointers = [b.offset(b.buffer(n), type_, b.begin * lanes) for n in range(3)]
    x, y, z = (b.load(type_, pointer, lanes) for pointer in pointers)
    # All stay live until the end, so that the registers run out.
    values = [each.to(I8) if each.type is BOOL else each for each in every_instruction(b, x, y, z, pointers[2])]
    for n, value in enumerate(values):
        b.store(value, b.buffer(3 + n))
    for n, mask in enumerate([x < y, x.eq(x) | x.ne(x)] if lanes > 1 else []):
        b.store(z, b.buffer(3 + len(values) + n), mask)
    code, trials = b.function(), 40
    least = -1 << type_.bits - 1
    edges = [x for x in EDGES if not 0 < abs(x) < 1e-30] if type_.is_float else [0, 1, -1, 7, least, ~least]
    pool = np.concatenate([np.array(edges).astype(dtype), rng.integers(-99, 99, 8).astype(dtype)])
    inputs = [Guarded(dtype, (trials * lanes,)) for _ in range(3)]
    for each in inputs:
        each.array[:] = rng.choice(pool, trials * lanes)
    types = [*[(NUMBERS[x.type], (x.lanes,)) for x in values], *[(dtype, (lanes,))] * 2]
    outputs = [Guarded(*each) for each in types]
    table = np.array([each.address for each in inputs + outputs], np.uint64)

    def results(launch):
        found = []
        for trial in range(trials):
            for each in outputs:
                each.array[:] = 5
            launch(table.ctypes.data, 0, trial, trial + 1, 0, 0)
            found.append([each.array.copy() for each in outputs])
        return [np.stack(column) for column in zip(*found, strict=True)]

    built = builds.Builds(host_target()).finish([code])
    assert_agrees(results(_native.Interpreted.read(code.definition).launch), results(SIGNATURE(built.addresses[0])))


def test_a_carry_keeps_its_old_value_for_as_long_as_that_is_needed():
    b = KernelBuilder(host_target())
    x = b.load(F32, b.buffer(0), 16)
    with b.loop(0, 5, carried=[x] * 6) as loop:
        plain, read_later, passed_on, _, factor, in_inner = loop.carried
        updated = read_later + 1
        with b.loop(0, 3, carried=[x]) as inner:
            inner.next = [in_inner + inner.carried[0]]
        plain += b.select(loop.index > 1, b.splat(loop.index.to(F32), 16), read_later * updated)
        loop.next = [plain, updated, passed_on + 2, passed_on, b.multiply_add(factor, x, plain), inner.next[0]]
    for n, result in enumerate(loop.results):
        b.store(result, b.offset(b.buffer(1), F32, 16 * n))
    code, given, found = b.function(), np.arange(16, dtype=np.float32), np.zeros((2, 6, 16), np.float32)
    built = builds.Builds(host_target()).finish([code])
    launches = _native.Interpreted.read(code.definition).launch, SIGNATURE(built.addresses[0])
    for launch, results in zip(launches, found, strict=True):
        table = np.array([given.ctypes.data, results.ctypes.data], np.uint64)
        launch(table.ctypes.data, 0, 0, 1, 0, 0)
    assert_agrees(*found)


def through(function, target=None):
    b = KernelBuilder(target or host_target())
    b.store(function(b, b.load(F32, b.buffer(0))), b.buffer(1))
    return b.function()


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("operator", ["+", "-", ">>"])
def test_arithmetic_that_would_leave_a_masks_bits_unlike_is_refused(operator, lanes):
    def combined(operator):
        b = KernelBuilder(host_target())
        x = b.load(F32, b.buffer(0), lanes)
        b.store(b.select(b.binary(operator, x > 0, x > 1), x, 2), b.buffer(1))
        return _native.Interpreted.read(b.function().definition)

    assert combined("^") is not None and combined(operator) is None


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
