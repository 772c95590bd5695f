"""Four Keel devices and four stock ones, beside the single devices that the other tests see."""

import functools
import math
import os
from unittest import mock

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from jaxlib import xla_client

import jax_keel
from jax_keel.api import device


@functools.cache
def devices(platform):
    jax.devices()
    if platform == "cpu":
        return xla_client.make_cpu_client(num_devices=4).devices()
    with mock.patch.dict(os.environ, JAX_KEEL_DEVICES="4"):
        return device._make_client().devices()


def mesh_of(platform="keel", *, explicit=False, reverse=False, **sizes):
    chosen = devices(platform)[: math.prod(sizes.values())][:: -1 if reverse else 1]
    types = (AxisType.Explicit if explicit else AxisType.Auto,) * len(sizes)
    return Mesh(np.reshape(chosen, tuple(sizes.values())), tuple(sizes), axis_types=types)


def run(mesh, function, *pairs):
    """Each pair is an array and its PartitionSpec, or None to leave its sharding to the compiler."""
    arguments = [x if spec is None else jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in pairs]
    with jax.set_mesh(mesh), jax_keel.options(fallback="error"):
        return jax.tree.leaves(jax.jit(function)(*arguments))


def assert_as_stock(function, *pairs, **mesh):
    """Compares shardings, and what each device holds."""
    found, expected = (run(mesh_of(platform, **mesh), function, *pairs) for platform in ("keel", "cpu"))
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        for mine, other in zip(ours.addressable_shards, theirs.addressable_shards, strict=True):
            assert mine.device.platform == "keel"
            assert (mine.device.id, mine.index) == (other.device.id, other.index)
            mine, other = (np.asarray(shard.data).astype(np.complex128) for shard in (mine, other))
            np.testing.assert_allclose(mine, other, rtol=2e-5, atol=2e-5)
