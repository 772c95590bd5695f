"""The ways to run a benchmark, as the variables that select them."""

PLATFORMS = {
    "as-cpu": {"JAX_PLATFORMS": "cpu", "JAX_KEEL_AS_CPU": "1"},
    "keel": {"JAX_PLATFORMS": "keel", "JAX_KEEL_AS_CPU": "0"},
    "cpu": {"JAX_PLATFORMS": "cpu", "JAX_KEEL_AS_CPU": "0"},
}
