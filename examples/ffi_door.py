"""Hands one function to Keel, and keeps the rest of the program on JAX's own CPU device."""

import time

import jax
import jax.numpy as jnp

import jax_keel


def energy(positions: jax.Array) -> jax.Array:
    squared = ((positions[:, None] - positions[None]) ** 2).sum(-1)
    return -jax.lax.rsqrt(squared + 0.01).sum()


def main() -> None:
    start = jax.random.normal(jax.random.key(0), (512, 3))
    print(f"on the {start.device.platform} device")
    for name, jit in (("jax.jit", jax.jit), ("jax_keel.jit", jax_keel.jit)):
        force = jax.grad(jit(energy))

        # XLA runs the loop. With jax_keel.jit, the forward and backward passes in it are calls into Keel.
        @jax.jit
        def relax(positions: jax.Array, force=force) -> jax.Array:
            return jax.lax.fori_loop(0, 20, lambda _, x: x - 1e-5 * force(x), positions)

        relax(start).block_until_ready()
        began = time.perf_counter()
        relaxed = relax(start).block_until_ready()
        seconds = time.perf_counter() - began
        print(f"{name:13} spread {jnp.std(relaxed):.5f} in {1e3 * seconds:.1f} ms")


if __name__ == "__main__":
    main()
