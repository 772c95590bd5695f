"""A JAX backend for CPUs."""
