"""What a call of a trivial function costs through `jax_keel.jit` on the stock device, beside both devices' own.

python benchmarks/ffi_call.py [--most 10]
"""

import argparse
import sys
import time

import jax
import numpy as np

import jax_keel

CALLS, TURNS = 5000, 9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--most", type=float, default=np.inf, help="most microseconds above the keel device")
    most = parser.parse_args().most
    jax_keel.enable()
    ways = {"stock": (jax.jit, "cpu"), "keel device": (jax.jit, "keel"), "jax_keel.jit": (jax_keel.jit, "cpu")}
    functions = {name: jit(lambda x: x + 1) for name, (jit, _) in ways.items()}
    best = dict.fromkeys(ways, np.inf)
    for _ in range(TURNS):
        for name, (_, platform) in ways.items():
            function, x = functions[name], jax.device_put(np.zeros(4, np.float32), jax.devices(platform)[0])
            began = time.perf_counter()
            for _ in range(CALLS):
                x = function(x).block_until_ready()
            best[name] = min(best[name], (time.perf_counter() - began) / CALLS * 1e6)
    print(", ".join(f"{name} {microseconds:.1f} us" for name, microseconds in best.items()))
    return 0 if best["jax_keel.jit"] - best["keel device"] <= most else 1


if __name__ == "__main__":
    sys.exit(main())
