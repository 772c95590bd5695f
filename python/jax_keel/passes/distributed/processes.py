"""Programs whose devices are in several processes. Each process compiles for itself, maybe for another CPU.

Messages between two processes are told apart only by their order. So the collectives that cross become effects, before
any stage that depends on the machine. No later stage or stream then reorders, repeats or drops one.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir

from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import bytecode

_ATTRIBUTE = "keel.processes"


def note_processes(code: bytes, processes: Sequence[int]) -> bytes:
    """Writes each device's process into the module, and so into the key by which the caches know it."""
    with mlir.opened(code) as module:
        module.operation.attributes[_ATTRIBUTE] = ir.DenseI64ArrayAttr.get(list(processes), module.context)
        return bytecode(module)


def order_crossings(graph: Graph, attributes: Mapping[str, Any]) -> Graph:
    if not (processes := attributes.get(_ATTRIBUTE)):
        return graph
    for body in reversed(graph.bodies()):
        for op in body.ops:
            if isinstance(op, ops.Communication):
                op.has_effect = any(len({processes[device] for device in group}) > 1 for group in op.groups)
            elif isinstance(op, ops.Control):
                op.has_effect = op.has_effect or any(region.has_effect for region in op.regions)
    return graph
