"""Times a whole process that fits the eight schools with NumPyro's NUTS (500 + 500 draws), on stock and on Keel.

Cold is with empty caches. Warm, Keel has its own disk cache and stock has JAX's persistent cache, set to keep all.

    python benchmarks/nuts.py [--turns 3] [--cold 1.7] [--warm 0.87]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

from platforms import PLATFORMS


def fit() -> None:
    import jax
    import numpy as np
    import numpyro
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS

    def model(sigma: np.ndarray, y: np.ndarray) -> None:
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        tau = numpyro.sample("tau", dist.HalfCauchy(5))
        with numpyro.plate("schools", len(sigma)):
            theta = numpyro.sample("theta", dist.Normal(mu, tau))
            numpyro.sample("y", dist.Normal(theta, sigma), obs=y)

    mcmc = MCMC(NUTS(model), num_warmup=500, num_samples=500)
    mcmc.run(jax.random.key(0), np.array([15.0, 10, 16, 11, 9, 11, 10, 18]), np.array([28.0, 8, -3, 7, -1, 1, 18, 12]))
    mcmc.print_summary()
    assert 1 < mcmc.get_samples()["mu"].mean() < 8


def timed(**variables: str) -> float:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, __file__, "--fit"], env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - began


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fit", action="store_true", help="be the process that is timed")
    parser.add_argument("--turns", type=int, default=3)
    for name in ("cold", "warm"):
        parser.add_argument(f"--{name}", type=float, default=0, help="least ratio of stock's time to Keel's")
    options = parser.parse_args()
    if options.fit:
        fit()
        return 0

    times: dict[str, list[tuple[float, float]]] = {"cold": [], "warm": []}
    with tempfile.TemporaryDirectory() as folder:
        keeping = {
            **PLATFORMS["cpu"],
            "JAX_COMPILATION_CACHE_DIR": f"{folder}/stock",
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
            "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1",
        }
        timed(**keeping)
        for turn in range(options.turns):
            keel = PLATFORMS["as-cpu"] | {"JAX_KEEL_FALLBACK": "error", "JAX_KEEL_CACHE_DIR": f"{folder}/{turn}"}
            times["cold"].append((timed(**PLATFORMS["cpu"]), timed(**keel)))
            times["warm"].append((timed(**keeping), timed(**keel)))
    reached = True
    for name, pairs in times.items():
        stock, ours = map(min, zip(*pairs, strict=True))
        print(f"{name}: stock {stock:.2f} s, Keel {ours:.2f} s, {stock / ours:.2f}x")
        reached &= stock / ours >= getattr(options, name)
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
