"""What Keel needs from JAX's internals. No other package imports `jax._src`."""
