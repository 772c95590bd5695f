import jax
import jax.numpy as jnp
import pytest


@pytest.mark.skipif(not hasattr(jax.config, "jax_cpu_flush_subnormals"), reason="this jax always flushes")
def test_a_program_that_asks_for_subnormal_numbers_is_told_that_it_gets_none(keel):
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        with pytest.warns(UserWarning, match="flushes subnormal"):
            assert jax.jit(lambda x: x / 4)(jnp.finfo("float32").tiny) == 0
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)
