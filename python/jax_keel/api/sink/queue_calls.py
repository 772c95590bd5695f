"""A sunk loop's calls of its data queue. Each process has one queue, which all its devices share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jax_keel.api.sink.arrays import Leaf
from jax_keel.errors import KeelError


@dataclass(frozen=True)
class QueueCalls:
    key: jax.Array
    mesh: Mesh | None

    def await_batch(self, finished: jax.Array) -> jax.Array:
        """Whether every process has another batch."""
        return self._once_in_each_process("keel_await_batch", bool, finished)

    def emit(self, outputs: Sequence[jax.Array]) -> jax.Array:
        """Gives 1. Passing that round keeps all devices from writing their state before any could fail."""
        return self._once_in_each_process("keel_emit", np.int32, *outputs)

    def dequeue(self, leaves: Sequence[Leaf]) -> Sequence[jax.Array]:
        """Each device reads the batch for itself, so none of it crosses between processes."""
        if any(leaf.sharding and leaf.sharding.mesh != self.mesh for leaf in leaves):
            raise KeelError("A batch that spans processes must be on the state's mesh. Move the state to that mesh.")

        def take(key: jax.Array) -> list[jax.Array]:
            arrays = _call("keel_dequeue", [leaf.struct() for leaf in leaves], key)
            return [x[self._place_in_process()] if leaf.sharding else x for x, leaf in zip(arrays, leaves, strict=True)]

        specs = [leaf.sharding.spec if leaf.sharding else PartitionSpec() for leaf in leaves]
        return take(self.key) if self.mesh is None else self._on_each_device(take, specs, self.key)

    def _once_in_each_process(self, name: str, dtype: Any, *operands: jax.Array) -> jax.Array:
        """The least of the results, which are at most 1."""
        result = jax.ShapeDtypeStruct((), dtype)
        if (mesh := self.mesh) is None:
            return _call(name, result, self.key, *operands)

        def agree(*operands: jax.Array) -> jax.Array:
            is_first = self._place_in_process() == 0
            own = jax.lax.cond(is_first, lambda: _call(name, result, *operands), lambda: jnp.ones((), dtype))
            return jax.lax.pmin(own.astype(np.int32), mesh.axis_names).astype(dtype)

        return self._on_each_device(agree, PartitionSpec(), self.key, *operands)

    def _on_each_device(self, function: Any, specs: Any, *operands: jax.Array) -> Any:
        mapped = jax.shard_map(function, mesh=self.mesh, in_specs=PartitionSpec(), out_specs=specs, check_vma=False)
        return mapped(*operands)

    def _place_in_process(self) -> jax.Array:
        assert self.mesh is not None
        processes = [device.process_index for device in self.mesh.devices.flat]
        places = [processes[:position].count(process) for position, process in enumerate(processes)]
        return jnp.asarray(places, np.int32)[jax.lax.axis_index(self.mesh.axis_names)]


def _call(name: str, results: Any, *operands: jax.Array) -> Any:
    return jax.ffi.ffi_call(name, results, has_side_effect=True)(*operands)
