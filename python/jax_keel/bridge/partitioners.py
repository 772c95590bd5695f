"""Asks the partitioner of a function with `custom_partitioning` for one device's code, as XLA would."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax._src import custom_partitioning
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir


class Port(NamedTuple):
    dtype: np.dtype
    shape: tuple[int, ...]
    # An HloSharding.
    sharding: Any


def ask(module: ir.Module, key: bytes, operands: Sequence[Port], results: Sequence[Port]) -> tuple[str, list, list]:
    """Adds that code to the module. Gives its name, and the shardings that it wants for its operands and results."""
    inputs, outputs = ([xla_client.Shape.array_shape(x.dtype, x.shape) for x in side] for side in (operands, results))
    shape = xla_client.Shape.tuple_shape(outputs)
    sharding = xla_client.HloSharding.tuple_sharding(shape, [x.sharding for x in results])
    code, taken, given = custom_partitioning._custom_partitioning_partition(
        inputs, [x.sharding for x in operands], shape, sharding, key
    )
    name = mlir.merge_mlir_modules(module, "partitioned", ir.Module.parse(code, module.context))
    return name, taken, given.tuple_elements()
