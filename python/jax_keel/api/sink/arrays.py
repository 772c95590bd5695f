"""A sunk loop's pytrees as plain memory: batches on their way in, outputs on their way out, and the state."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jax_keel import _native
from jax_keel.errors import KeelError


class Leaf(NamedTuple):
    """The type of an array in memory. A typed random key is held as its data."""

    dtype: np.dtype
    shape: tuple[int, ...]
    weak_type: bool = False
    key_implementation: Any = None

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.dtype.itemsize

    def struct(self, sharding: Any = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype, weak_type=self.weak_type, sharding=sharding)

    def wrap(self, data: Any) -> Any:
        return data if self.key_implementation is None else jax.random.wrap_key_data(data, impl=self.key_implementation)


class Signature(NamedTuple):
    tree: Any
    leaves: tuple[Leaf, ...]

    def wrap(self, arrays: Sequence[Any]) -> Any:
        return self.tree.unflatten([leaf.wrap(array) for leaf, array in zip(self.leaves, arrays, strict=True)])


def unwrap(array: jax.Array) -> tuple[jax.Array, Leaf]:
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = jax.random.key_data(array)
        return data, Leaf(data.dtype, data.shape, key_implementation=jax.random.key_impl(array))
    return array, Leaf(array.dtype, array.shape, array.weak_type)


class Batch(NamedTuple):
    arrays: list[np.ndarray]
    signature: Signature


class State:
    """For each device, the control scalars and its shard of each leaf. Launches update them in place."""

    def __init__(self, tree: Any, counters: int) -> None:
        arrays, self.signature = to_host(tree, "state")
        self.mesh, self.shardings = _shardings(tree)
        self._devices = list(self.mesh.devices.flat) if self.mesh else [None]
        self.control = [[aligned_copy(np.zeros((), np.int32)) for _ in range(counters)] for _ in self._devices]
        pairs = zip(arrays, self.shardings, strict=True)
        places = [s.devices_indices_map(x.shape) if s else {None: ...} for x, s in pairs]
        self.shards = [[aligned_copy(x[at[d]]) for x, at in zip(arrays, places, strict=True)] for d in self._devices]

    def _copies(self) -> list[jax.Array]:
        copies = [[aligned_copy(shard) for shard in shards] for shards in self.shards]
        if self.mesh is None:
            return jax.device_put(copies[0])
        placed = [jax.device_put(*pair) for pair in zip(copies, self._devices, strict=True)]
        leaves = zip(self.signature.leaves, self.shardings, zip(*placed, strict=True), strict=True)
        return [jax.make_array_from_single_device_arrays(x.shape, s, list(shards)) for x, s, shards in leaves]

    def read(self) -> Any:
        """A copy: on the mesh if there is one, and otherwise on the default device."""
        return self.signature.wrap(self._copies())


def _shardings(tree: Any) -> tuple[Mesh | None, list[Any]]:
    """The mesh of several devices that some leaves are on, if any. The other leaves are then replicated."""
    mesh, specs = None, []
    for path, leaf in jax.tree.leaves_with_path(tree):
        sharding = unwrap(leaf)[0].sharding if isinstance(leaf, jax.Array) else None
        if sharding is None or sharding.num_devices == 1:
            specs.append(PartitionSpec())
            continue
        if not isinstance(sharding, NamedSharding) or sharding.mesh != (mesh or sharding.mesh):
            raise KeelError(
                f"state{jax.tree_util.keystr(path)} has the sharding {sharding}, but all of a sharded state must "
                "have NamedShardings on one mesh. Move it there with jax.device_put."
            )
        mesh = sharding.mesh
        specs.append(sharding.spec)
    return mesh, [mesh and NamedSharding(mesh, spec) for spec in specs]


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy: np.ndarray = np.ndarray(array.shape, array.dtype, _native.empty(array.nbytes))
    copy[...] = array
    return copy


def to_host(tree: Any, name: str) -> Batch:
    """Row-major NumPy arrays of the types that JAX would give the leaves. They may share the leaves' memory."""
    leaves, structure = jax.tree.flatten(tree)
    arrays, types = [], []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, jax.Array):
            data, kind = unwrap(leaf)
            array = np.asarray(data, order="C")
        else:
            array = _from_torch(leaf) if _is_tensor(leaf) else np.asarray(leaf)
            if array.dtype.kind not in "biufc" and not jax.dtypes.issubdtype(array.dtype, np.number):
                path = jax.tree_util.keystr(jax.tree.leaves_with_path(tree)[position][0])
                raise TypeError(f"{name}{path} is a {type(leaf).__name__} of {array.dtype}, but must hold numbers.")
            is_weak = type(leaf) in (int, float, complex)
            dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
            # Converting the number itself makes one that is out of range an error.
            array = np.asarray(leaf if is_weak else array, dtype, order="C")
            kind = Leaf(dtype, array.shape, is_weak)
        arrays.append(array)
        types.append(kind)
    return Batch(arrays, Signature(structure, tuple(types)))


def _is_tensor(leaf: Any) -> bool:
    return "torch" in sys.modules and isinstance(leaf, sys.modules["torch"].Tensor)


def _from_torch(tensor: Any) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(jax.dtypes.bfloat16)
    return tensor.numpy(force=True)


def unpack(records: np.ndarray, signature: Signature) -> Any:
    """From one row of bytes for each step to one stacked array for each leaf."""
    arrays, start = [], 0
    for leaf in signature.leaves:
        column = aligned_copy(records[:, start : start + leaf.nbytes])
        arrays.append(np.ndarray((len(records), *leaf.shape), leaf.dtype, column))
        start += leaf.nbytes
    return signature.wrap(jax.device_put(arrays))
