"""What users and JAX call: the device's entry point, `jit` and `sink`."""
