"""Times programs of independent small branches with streams and without.

python benchmarks/streams.py
"""

import os
import tempfile
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_keel
from jax_keel.plan import streams


def ensemble(rng, members=8, layers=32):
    """Small weight-tied nets of different widths, so that they cannot be batched."""

    def run(nets, x):
        total = 0
        for first, w in nets:
            h = x @ first
            for _ in range(layers):
                h = jnp.tanh(h @ w)
            total += h.sum(1)
        return total

    widths = [32 + 4 * member for member in range(members)]
    nets = [[rng.standard_normal((rows, width), np.float32) / 6 for rows in (16, width)] for width in widths]
    return run, (nets, rng.standard_normal((24, 16), np.float32))


def two_recurrences(rng):
    """A bidirectional recurrent layer."""

    def run(forward, backward, xs):
        def last(w, reverse):
            return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), xs[0], xs, reverse=reverse)[0]

        return last(forward, False) + last(backward, True)

    return run, (*rng.standard_normal((2, 64, 64), np.float32) / 8, rng.standard_normal((500, 8, 64), np.float32))


def compile_anew(function, arguments):
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, JAX_KEEL_CACHE_DIR=folder):
        return jax.jit(function).lower(*arguments).compile()


def best_seconds(function, arguments):
    seconds = []
    for _ in range(100):
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main():
    jax_keel.enable(as_cpu=True)
    for model in (ensemble, two_recurrences):
        function, arguments = model(np.random.default_rng(0))
        arguments = jax.device_put(arguments)
        parallel = compile_anew(function, arguments)
        with mock.patch.object(streams, "choose_streams", return_value=None):
            serial = compile_anew(function, arguments)
        assert np.array_equal(serial(*arguments), parallel(*arguments))
        without, with_streams = np.min([[best_seconds(f, arguments) for f in (serial, parallel)] for _ in range(5)], 0)
        print(
            f"{model.__name__:16} {without * 1e6:7.1f} us on one stream, {with_streams * 1e6:7.1f} us with streams: "
            f"{without / with_streams:.2f}x"
        )


if __name__ == "__main__":
    main()
