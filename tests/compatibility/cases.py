"""JAX's own test harnesses, compared with stock XLA:CPU. A check raises if Keel disagrees."""

import functools
import warnings
import zlib

import jax
import jax.numpy as jnp
import numpy as np

from support.compare import assert_agrees, tolerance_of
from support.stock import on_keel, on_stock

# These depend on the order of equal keys, which JAX leaves open. Keel keeps their order, and stock does not.
KNOWN_DISAGREEMENTS = {
    "sort_multiple_arrays_num_arrays_2_shape_int32_100_axis_0_isstable_False_num_keys_1",
    "sort_multiple_arrays_num_arrays_3_shape_int32_100_axis_0_isstable_False_num_keys_1",
    "sort_multiple_arrays_num_arrays_3_shape_int32_100_axis_0_isstable_False_num_keys_2",
    "approx_top_k_large_True_max_True_op_bfloat16_16_256_",
}
if jax.__version__ == "0.10.2":
    KNOWN_DISAGREEMENTS |= {
        "approx_top_k_large_True_max_False_op_bfloat16_16_256_",
        "approx_top_k_large_True_max_False_op_float16_16_256_",
    }


class StockFails(Exception):
    """The case says nothing about Keel."""


@functools.cache
def harnesses():
    # Some take their inputs from NumPy's global generator as they are defined.
    np.random.seed(0)
    with jax.enable_x64():
        from jax._src.internal_test_util import test_harnesses

    return {harness.fullname: harness for harness in test_harnesses.all_harnesses if harness.filter("cpu")}


def _plain(results):
    """Typed keys become their bits."""
    return [
        jax.random.key_data(x) if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x
        for x in jax.tree.leaves(results)
    ]


def check_harness(name, reference=lambda compute: compute()):
    """`reference` may remember what stock gives."""
    harness = harnesses()[name]

    def function(*arguments):
        return _plain(harness.dyn_fun(*arguments))

    with jax.enable_x64(), warnings.catch_warnings(action="ignore"), jax.default_device(jax.devices("cpu")[0]):
        try:
            arguments = harness.dyn_args_maker(np.random.RandomState(zlib.crc32(name.encode())))
            expected = reference(lambda: on_stock(function, *arguments))
        except Exception as error:
            raise StockFails(name) from error
        for found, wanted in zip(on_keel(function, *arguments), expected, strict=True):
            assert_agrees(found, wanted, tolerance=tolerance_of(wanted.dtype))
