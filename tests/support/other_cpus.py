"""Programs with their right results, to be compiled for another CPU's description than the host's."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_keel.bridge import tracing
from jax_keel.driver import session
from support.compare import assert_agrees
from support.generator import thresholds


class Case(NamedTuple):
    name: str
    code: bytes
    arguments: list
    expected: list
    # For each result, the keywords of `assert_agrees`.
    bounds: list
    thresholds: dict = {}

    def check(self):
        with thresholds.applied(self.thresholds):
            found = session.compile_module(self.code).program.run(self.arguments)
        for x, wanted, bound in zip(found, self.expected, self.bounds, strict=True):
            assert_agrees(x, wanted, label=self.name, **bound)


def _settle(x):
    return lax.while_loop(lambda x: x.max() > 1, lambda x: x[::-1] // 2 + x % 2, x)


def _widening(x, y):
    return jnp.matmul(x, y, preferred_element_type=jnp.int32)


# At sizes that fill every kind of tile. Their data are small whole numbers, so most results are exact.
PROGRAMS = {
    "float32 product": (lambda x, y: jax.nn.relu(x @ y), 0, ((70, 90), "float32"), ((90, 83), "float32")),
    "float64 product": (lambda x, y: x @ y.T, 0, ((45, 70), "float64"), ((51, 70), "float64")),
    "bfloat16 product": (jnp.matmul, 0, ((40, 8), "bfloat16"), ((8, 70), "bfloat16")),
    "int8 product": (_widening, 0, ((50, 128), "int8"), ((128, 70), "int8")),
    "uint8 product": (_widening, 0, ((50, 126), "uint8"), ((126, 70), "uint8")),
    "one row": (jnp.matmul, 0, ((1, 300), "float32"), ((300, 520), "float32")),
    "convolution": (
        lambda x, k: lax.conv(x, k, (1, 1), "SAME"),
        0,
        ((2, 8, 9, 9), "float32"),
        ((20, 8, 3, 3), "float32"),
    ),
    "softmax": (lambda x: jax.nn.softmax(jnp.tanh(x.T)), 1e-5, ((130, 37), "float32")),
    "running sum": (lambda x: jnp.cumsum(x), 0, ((300_001,), "float32")),
    "sort": (jnp.argsort, 0, ((3, 2000), "float32")),
    "transform": (lambda x: abs(jnp.fft.rfft(x)) + 1, 1e-9, ((4, 360), "float64")),
    "solve": (lambda a: jnp.linalg.inv(a + 99 * jnp.eye(20)) + 1, 1e-9, ((3, 20, 20), "float64")),
    "blocks of a batch": (jax.vmap(lambda x: _settle(x * x)), 0, ((8, 5000), "int32")),
}


def listed_case(name):
    function, tolerance, *types = PROGRAMS[name]
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-3, 4, shape).astype(jnp.dtype(dtype)) for shape, dtype in types]
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(function)(*arguments))
        return Case(name, tracing.lower(function, *arguments)[0], arguments, [expected], [{"tolerance": tolerance}])


def random_case(seed):
    from jax_keel.ir.stablehlo.reader import read
    from support.evaluator import evaluate
    from support.generator import program_of
    from support.generator.check import settings_of

    program = program_of(seed)
    with settings_of(program):
        function, arguments = program.function()
        jitted = jax.jit(function, donate_argnums=program.donated_positions(), keep_unused=True)
        code = tracing.lower(jitted, *arguments)[0]
        expected = evaluate(read(code).graph, arguments)
    chosen = {name: value for name, value in program.thresholds.items() if name != "vectors"}
    return Case(
        f"seed {seed}", code, arguments, [x.value for x in expected], [{"error": x.errors} for x in expected], chosen
    )
