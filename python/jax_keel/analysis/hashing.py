"""Structural hashing: keys that are equal for ops, values and graphs that compute the same."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.graph import Control, Graph, Op, Value

# Constants up to this size are compared by their bytes, and larger ones by identity.
_COMPARED_BYTES = 1 << 12


def frozen(value: Any) -> Hashable:
    """An attribute, or a dict of them, in a form that can be hashed and compared."""
    if isinstance(value, dict):
        return tuple([(name, frozen(item)) for name, item in sorted(value.items())])
    if isinstance(value, np.ndarray | np.generic):
        return (value.dtype, value.shape, value.tobytes()) if value.nbytes <= _COMPARED_BYTES else id(value)
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    return value if isinstance(value, Hashable) else id(value)


def operation(op: Op) -> Any:
    """What an op does, whatever its operands and its shapes."""
    kind = type(op)
    if not kind.fields:
        attributes: Hashable = None
    elif type(op) is ops.Constant:
        value = op.value
        attributes = (value.dtype, value.shape, value.tobytes()) if value.nbytes <= _COMPARED_BYTES else id(value)
    else:
        attributes = frozen(vars(op)) if isinstance(op, ops.HandlerCall) else kind.get_fields(op)
    return (kind, attributes, *map(structure, op.regions)) if op.regions else (kind, attributes)


def structure(graph: Graph) -> Hashable:
    """Equal for graphs that do the same ops in the same order, whatever their sources."""
    numbers = {parameter: number for number, parameter in enumerate(graph.parameters)}
    rows = []
    for op in graph.ops:
        rows.append((operation(op), *[numbers[x] for x in op.operands], *[(x.dtype, x.shape) for x in op.results]))
        for result in op.results:
            numbers[result] = len(numbers)
    return tuple([value.type for value in graph.parameters]), tuple(rows), tuple([numbers[x] for x in graph.results])


def number_values(
    graph: Graph, table: dict[Hashable, int], names: Iterable[Hashable] | None = None
) -> dict[Value, int]:
    """Values that are computed alike get one number, in all graphs that share the table, if they have no effects.

    Parameters are alike if they have the same name, which by default is their position.
    """
    named = zip(graph.parameters, names or range(len(graph.parameters)), strict=True)
    numbers = {x: table.setdefault(name, len(table)) for x, name in named}
    for op in graph.ops:
        key = operation(op), *[numbers[x] for x in op.operands]
        numbers |= {x: table.setdefault((key, x.index, x.type), len(table)) for x in op.results}
    return numbers


def find_twin(op: Op, seen: dict[Hashable, Op]) -> Op:
    """An earlier op that computes the same, or else `op`, which is then remembered. Kernels stay apart."""
    results = op.results
    stays_apart = isinstance(op, (Control, ops.Fusion)) if op.regions else type(op) is ops.Barrier
    if stays_apart or not results or op.has_effect:
        return op
    first = results[0]
    key = operation(op), first.dtype, first.shape, *op.operands
    return seen.setdefault(key if len(results) == 1 else (key, *[x.type for x in results]), op)
