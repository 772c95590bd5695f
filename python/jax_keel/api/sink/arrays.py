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
from jax_keel.bridge import job
from jax_keel.errors import KeelError


class Leaf(NamedTuple):
    """The type of an array in memory. A typed random key is held as its data."""

    dtype: np.dtype
    shape: tuple[int, ...]
    weak_type: bool = False
    key_implementation: Any = None
    # Only of a batch's leaf that spans processes. In memory it is this process's shards, stacked in the mesh's order.
    sharding: NamedSharding | None = None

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
    """For each local device, the control scalars and its shard of each leaf. Launches update them in place."""

    def __init__(self, tree: Any, counters: int) -> None:
        leaves, structure = jax.tree.flatten(tree)
        self.mesh, self.shardings = _shardings(tree)
        # By position, the leaves that the step gets as they are. A number among them has its place in memory too.
        self.static = {position: leaves[position] for position in _static_positions(tree)}
        self._devices = list(self.mesh.local_devices) if self.mesh else [None]
        self.control = [[aligned_copy(np.zeros((), np.int32)) for _ in range(counters)] for _ in self._devices]
        self.shards: list[list[np.ndarray]] = [[] for _ in self._devices]
        types = []
        for position, leaf in enumerate(leaves):
            if isinstance(leaf, jax.Array) and leaf.sharding.num_devices > 1:
                data, kind = unwrap(leaf)
                arrays = _own_shards(data)
            else:
                array, kind = _to_array(leaf if is_array_like(leaf) else False, tree, position, "state")
                arrays = [array] * len(self._devices)
            types.append(kind)
            for shards, array in zip(self.shards, arrays, strict=True):
                shards.append(aligned_copy(array))
        self.signature = Signature(structure, tuple(types))
        # The launch's devices and their processes, if it spans several, and this process.
        devices = list(self.mesh.devices.flat) if self.mesh and self.mesh.is_multi_process else []
        processes = job.processes_of([device.id for device in devices])
        if devices and not processes:
            raise KeelError("A sunk loop can span processes only with Keel as the CPU. Set JAX_KEEL_AS_CPU=1.")
        if not self._devices:
            raise KeelError("The state's mesh has no device in this process. Call sink only in those that have one.")
        self.roster = [device.id for device in devices], processes, devices[0].client.process_index() if devices else 0

    def wrap(self, arrays: Sequence[Any]) -> Any:
        pairs = enumerate(zip(self.signature.leaves, arrays, strict=True))
        return self.signature.tree.unflatten([self.static.get(at, leaf.wrap(array)) for at, (leaf, array) in pairs])

    def _copies(self) -> list[jax.Array]:
        copies = [[aligned_copy(shard) for shard in shards] for shards in self.shards]
        if self.mesh is None:
            return jax.device_put(copies[0])
        placed = [jax.device_put(*pair) for pair in zip(copies, self._devices, strict=True)]
        leaves = zip(self.signature.leaves, self.shardings, zip(*placed, strict=True), strict=True)
        return [jax.make_array_from_single_device_arrays(x.shape, s, list(shards)) for x, s, shards in leaves]

    def read(self) -> Any:
        """A copy: on the mesh if there is one, and otherwise on the default device."""
        return self.wrap(self._copies())


def is_array_like(leaf: Any) -> bool:
    return isinstance(leaf, int | float | complex | jax.Array) or hasattr(leaf, "__array__")


def _static_positions(tree: Any) -> list[int]:
    """Of the leaves that are no arrays. In an Equinox module, as for Equinox itself, those include Python's numbers."""
    module = getattr(sys.modules.get("equinox"), "Module", ())
    flags = []
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, module)):
        numbers = (bool, int, float, complex) if isinstance(node, module) else ()
        flags += [type(leaf) in numbers or not is_array_like(leaf) for leaf in jax.tree.leaves(node)]
    return [position for position, is_static in enumerate(flags) if is_static]


def _own_shards(array: Any) -> list[np.ndarray]:
    shards = {shard.device: shard.data for shard in array.addressable_shards}
    return [np.asarray(shards[device]) for device in array.sharding.mesh.local_devices]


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


def to_host(tree: Any) -> Batch:
    """Row-major NumPy arrays of the types that JAX would give the leaves. They may share the leaves' memory."""
    leaves, structure = jax.tree.flatten(tree)
    pairs = [_to_array(leaf, tree, position, "batch") for position, leaf in enumerate(leaves)]
    return Batch([array for array, _ in pairs], Signature(structure, tuple(kind for _, kind in pairs)))


def _to_array(leaf: Any, tree: Any, position: int, name: str) -> tuple[np.ndarray, Leaf]:
    if isinstance(leaf, jax.Array):
        data, kind = unwrap(leaf)
        if data.is_fully_addressable or data.is_fully_replicated or not isinstance(data.sharding, NamedSharding):
            return np.asarray(data, order="C"), kind
        array = np.stack(_own_shards(data))
        return array, kind._replace(shape=array.shape, sharding=data.sharding)
    array = _from_torch(leaf) if _is_tensor(leaf) else np.asarray(leaf)
    if array.dtype.kind not in "biufc" and not jax.dtypes.issubdtype(array.dtype, np.number):
        path = jax.tree_util.keystr(jax.tree.leaves_with_path(tree)[position][0])
        raise TypeError(f"{name}{path} is a {type(leaf).__name__} of {array.dtype}, but must hold numbers.")
    is_weak = type(leaf) in (int, float, complex)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    # Converting the number itself makes one that is out of range an error.
    return np.asarray(leaf if is_weak else array, dtype, order="C"), Leaf(dtype, array.shape, is_weak)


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
