"""Programs with their right results, as plain data that a process for another CPU can check without stock XLA:CPU.

PYTHONPATH=tests python -m support.other_cpus write FILE        on this machine
PYTHONPATH=tests python -m support.other_cpus check FILE TARGET    in the emulator
"""

import argparse
import os
import pickle
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_keel.bridge import tracing
from jax_keel.driver import session
from support.compare import assert_agrees, tolerance_of
from support.generator import thresholds

DATA = Path(os.environ.get("KEEL_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
VECTORS = DATA / "stablehlo-testdata.tar.xz"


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


def _specials(x):
    return jnp.float32([np.nan, -np.inf, -0.0, 0.0, 1e-40, 3e9, np.inf])[x + 3]


def _unlike_on_each_cpu(x, y):
    """What the instructions of x86 and of Arm answer differently, as bits."""
    a, b = _specials(x), _specials(y)
    floats = jnp.maximum(a, b), jnp.minimum(a, b), a * 0.5, a.astype(jnp.float16).astype(jnp.float32)
    bits = [jnp.where(jnp.isnan(value), -1, value.view(jnp.int32)) for value in floats]
    integers = a.astype(jnp.int32), a.astype(jnp.uint8), lax.div(x << 31, y), lax.rem(x, y), x << 20 * y, x >> 20 * y
    return jnp.stack([value.astype(jnp.int32) for value in (*bits, *integers)])


def _attend(q, k, v):
    return jax.nn.dot_product_attention(q / 4, k / 4, v + 4, is_causal=True)


# At sizes that fill every kind of tile. Their data are small whole numbers, so most results are exact.
PROGRAMS = {
    "float32 product": (lambda x, y: jax.nn.relu(x @ y), 0, ((70, 90), "float32"), ((90, 83), "float32")),
    "float64 product": (lambda x, y: x @ y.T, 0, ((45, 70), "float64"), ((51, 70), "float64")),
    "bfloat16 product": (jnp.matmul, 0, ((40, 8), "bfloat16"), ((8, 70), "bfloat16")),
    "int8 product": (_widening, 0, ((50, 128), "int8"), ((128, 70), "int8")),
    "uint8 product": (_widening, 0, ((50, 126), "uint8"), ((126, 70), "uint8")),
    "product of both signs": (_widening, 0, ((50, 128), "uint8"), ((128, 70), "int8")),
    "one row of narrow weights": (lambda x, w: x @ w.astype(x.dtype), 0, ((1, 300), "float32"), ((300, 520), "int8")),
    "one row": (jnp.matmul, 0, ((1, 300), "float32"), ((300, 520), "float32")),
    "convolution": (
        lambda x, k: lax.conv(x, k, (1, 1), "SAME"),
        0,
        ((2, 8, 9, 9), "float32"),
        ((20, 8, 3, 3), "float32"),
    ),
    "softmax": (lambda x: jax.nn.softmax(jnp.tanh(x.T)), 1e-5, ((130, 37), "float32")),
    "attention": (_attend, 1e-5, *[((1, 200, 2, 24), "float32")] * 3),
    "special values": (_unlike_on_each_cpu, 0, ((499,), "int32"), ((499,), "int32")),
    "random bits": (lambda x: jax.random.bits(jax.random.key(x[0]), (999,), "uint32"), 0, ((1,), "int32")),
    "segment sum": (lambda x, i: jax.ops.segment_sum(x, i, 3), 0, ((900, 70), "float32"), ((900,), "int32")),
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


def vector_cases(count):
    """An even sample of StableHLO's test vectors. As in conformance.py, one counts only if stock passes it."""
    from compatibility import conformance

    vectors = list(conformance.read_vectors(VECTORS))
    with jax.enable_x64(True), conformance.mlir.make_ir_context(), conformance.ir.Location.unknown():
        for name, text in vectors[:: max(len(vectors) // count, 1)]:
            module, inputs = conformance.data_module(text)
            try:
                data = conformance.execute("cpu", module, [])
                why = conformance.failure("cpu", text, data[:inputs], data[inputs:])
            except jax.errors.JaxRuntimeError as error:
                why = str(error).splitlines()[0]
            if why:
                print(f"Skipped {name}, which stock fails: {why}")
                continue
            code, bounds = tracing.serialize(conformance.program_module(text)), data[inputs:]
            yield Case(name, code, data[:inputs], data[inputs:], [{"tolerance": tolerance_of(x.dtype)} for x in bounds])


def write(options):
    cases = [*map(listed_case, PROGRAMS), *map(random_case, range(options.seeds))]
    if VECTORS.exists():
        cases += vector_cases(options.vectors)
    else:
        print(f"Skipped the test vectors: KEEL_TEST_DATA holds no {VECTORS.name}.")
    options.file.write_bytes(pickle.dumps(list(map(tuple, cases))))


def check(options):
    """Every target runs the listed programs, and its share of the others."""
    target, device = session.host_target().name, jax.devices("keel")[0]
    assert target == options.target, f"Keel takes this CPU for {target}"
    assert jax.jit(lambda x: x + 1)(jax.device_put(np.float32(1), device)).item() == 2
    # As it lowers such a call, which registers LAPACK's handlers.
    tracing.lower(jnp.linalg.qr, np.eye(2, dtype=np.float32))
    cases, failed = [Case(*fields) for fields in pickle.loads(options.file.read_bytes())], 0
    cases[len(PROGRAMS) :] = cases[len(PROGRAMS) + options.share[0] :: options.share[1]]
    for case in cases:
        try:
            case.check()
        except Exception as error:
            failed += 1
            print(f"FAIL {case.name} on {target}: {error}", flush=True)
    print(f"{target}: {len(cases) - failed} passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["write", "check"])
    parser.add_argument("file", type=Path)
    parser.add_argument("target", nargs="?")
    parser.add_argument("--seeds", type=int, default=60)
    parser.add_argument("--vectors", type=int, default=100)
    parser.add_argument("--share", type=int, nargs=2, default=(0, 1), metavar=("FIRST", "STEP"))
    options = parser.parse_args()
    sys.exit((write if options.action == "write" else check)(options))
