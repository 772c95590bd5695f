"""Arguments and results whose axes lie in memory in another order."""

import ctypes
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding, PartitionSpec

import jax_keel
from support.meshes import mesh_of

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


def stored(array):
    return np.array((ctypes.c_float * array.size).from_address(array.unsafe_buffer_pointer()))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_an_array_lies_as_its_layout_says_and_reads_the_same(keel, order):
    x = jax.device_put(X, Format(Layout(order), jnp.asarray(X).sharding))
    assert x.format.layout.major_to_minor == order
    np.testing.assert_array_equal(stored(x), X.transpose(order).ravel())
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(x[1] + 1, X[1] + 1)


def test_a_sharded_executable_keeps_its_layouts_when_it_donates_and_is_serialised():
    mesh = mesh_of(a=2)
    wanted = Format(Layout((1, 2, 0)), NamedSharding(mesh, PartitionSpec(None, None, "a")))
    x = jax.device_put(X, wanted)
    compiled = jax.jit(lambda x: x[::-1] + 1, out_shardings=wanted, donate_argnums=0).lower(x).compile()
    where = {"backend": mesh.devices[0].client, "execution_devices": list(mesh.devices)}
    y = serialize_executable.deserialize_and_load(*serialize_executable.serialize(compiled), **where)(x)
    assert x.is_deleted() and y.format.layout.major_to_minor == (1, 2, 0)
    np.testing.assert_array_equal(y, X[::-1] + 1)


def test_an_automatic_layout_leaves_a_transposed_array_as_it_lies(keel):
    y = jax.jit(lambda x: jnp.transpose(x, (1, 2, 0)), out_shardings=Format(Layout.AUTO))(X)
    np.testing.assert_array_equal(stored(y), X.ravel())
    np.testing.assert_array_equal(y, X.transpose(1, 2, 0))


def test_tiles_are_refused(keel):
    with pytest.raises(jax_keel.KeelError, match="without tiles"):
        jax.device_put(X, Format(Layout((0, 1, 2), ((2, 2),)), jnp.asarray(X).sharding))
