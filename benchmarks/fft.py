"""Times Keel's FFTs beside stock XLA:CPU's, SciPy's and, if it is installed, the ducc0 package's, on every core.

python benchmarks/fft.py
"""

import importlib.util
import os
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft

CASES = [
    ("fft", np.complex64, (3000, 127)),
    ("fft", np.complex64, (512, 1024)),
    ("fft", np.complex128, (100_003,)),
    ("fftn", np.complex128, (128, 128, 64)),
    ("rfftn", np.float64, (256, 256)),
    ("rfftn", np.float64, (729, 729)),
    ("rfft", np.float64, (1 << 22,)),
]
SECONDS = 0.1


def least_milliseconds(run: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def engines(name: str, x: np.ndarray) -> dict[str, Callable[[], object]]:
    threads, function = len(os.sched_getaffinity(0)), jax.jit(getattr(jnp.fft, name))
    ours, stock = (jax.device_put(x, jax.devices(platform)[0]) for platform in ("keel", "cpu"))
    found = {
        "Keel": lambda: function(ours).block_until_ready(),
        "stock": lambda: function(stock).block_until_ready(),
        "SciPy": lambda: getattr(scipy.fft, name)(x, workers=threads),
    }
    if importlib.util.find_spec("ducc0"):
        ducc = importlib.import_module("ducc0").fft
        axes = tuple(range(x.ndim)) if name.endswith("n") else (x.ndim - 1,)
        found["ducc0"] = lambda: (ducc.r2c if name.startswith("r") else ducc.c2c)(x, axes=axes, nthreads=threads)
    return found


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    for name, dtype, shape in CASES:
        x = np.random.default_rng(0).standard_normal(shape).astype(dtype)
        times = [f"{engine} {least_milliseconds(run):7.2f} ms" for engine, run in engines(name, x).items()]
        print(f"{name:6}{f'{x.dtype}{list(shape)}':26}", *times, sep="  ", flush=True)


if __name__ == "__main__":
    main()
