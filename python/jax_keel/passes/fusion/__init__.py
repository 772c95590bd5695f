"""Turns a graph of ops into a graph of kernels.

`roots` decides which values are computed once and which are recomputed inside their consumers, `groups` puts roots
that can share a loop nest together, and this file writes each group as a fusion. A root that only its own group
reads never reaches memory.
"""

from __future__ import annotations

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.editing import release, remove_dead, set_results, take_over
from jax_keel.ir.graph import Graph, Op, Value, clone
from jax_keel.passes.fusion.groups import Group, form_groups
from jax_keel.passes.fusion.roots import Roots, is_literal, updated_operands, whole_operands

# In generic code other constants are operands, because they often follow from a shape, as a mean's divisor does.
_COMMON_CONSTANTS = (0, 1, -1, 2, 0.5)


def fuse(graph: Graph, *, generic: bool = False) -> Graph:
    """With `generic`, fusions of one program at different shapes have the same structure."""
    for body in graph.bodies():
        _fuse_body(body, generic)
    return graph


def _is_common(constant: Op) -> bool:
    value = complex(ops.splat_value(constant.result))
    return value in _COMMON_CONSTANTS or not np.isfinite(value)


def _unshare(graph: Graph) -> None:
    """Gives each use that needs a fill or a reshape in memory a copy of that op, which leaves the others free of it."""
    ordered: list[Op] = []

    def own(value: Value) -> Value:
        op = value.producer
        is_splat = isinstance(op, ops.BroadcastInDim) and is_literal(op.operand.producer)
        if not is_splat and not isinstance(op, (ops.Iota, ops.Reshape)):
            return value
        ordered.append(clone(op, op.operands))
        return ordered[-1].result

    for op in graph.ops:
        for slot, operand in enumerate(whole_operands(op)):
            op.operands[slot] = own(operand)
        ordered.append(op)
    graph.results = [own(result) for result in graph.results]
    if len(ordered) > len(graph.ops):
        graph.ops = ordered
        remove_dead(graph)


def _fuse_body(graph: Graph, generic: bool) -> None:
    _unshare(graph)
    roots = Roots(graph, generic)
    groups = form_groups(roots)
    wanted = set(graph.results)
    for group in groups:
        wanted.update(group.reads)
    lowered: list[Op] = []
    for group in groups:
        op = _write_fusion(group, roots, wanted, generic) if group.family else group.members[0]
        if (offset := roots.kernels[group.lead].offset) is not None:
            op = take_over(op, ops.Alias(op.operands, (), offset=offset))
        lowered.append(op)
    used = {value.producer for op in lowered for value in op.operands} | {value.producer for value in graph.results}
    listed, graph.ops = graph.ops, [op for op in graph.ops if op in used and is_literal(op)] + lowered
    release(set(listed).difference(graph.ops))


def _write_fusion(group: Group, roots: Roots, wanted: set[Value], generic: bool) -> Op:
    position = roots.position.__getitem__
    members = sorted(group.members, key=position)
    region = Graph()
    operands: list[Value] = []
    inner: dict[Value, Value] = {}
    places: dict[Op, int] = {}

    def parameter(value: Value) -> Value:
        operands.append(value)
        region.parameters.append(Value(value.dtype, value.shape))
        return region.parameters[-1]

    def copy(op: Op, arguments: list[Value]) -> None:
        # Regions on scalars are never edited from here on, so copies share them.
        twin = op.like(arguments)
        places[op] = len(region.ops)
        region.ops.append(twin)
        inner.update(zip(op.results, twin.results, strict=True))

    for op in sorted({op for member in members for op in roots.kernels[member].cone}, key=position):
        # An array that is updated in place has a parameter to itself. If the kernel also reads that array, it takes
        # it twice, and the memory plan then updates a copy.
        updated = [parameter(array) for array in updated_operands(op)]
        for operand in op.operands[len(updated) :]:
            if operand not in inner:
                if is_literal(operand.producer) and (not generic or _is_common(operand.producer)):
                    copy(operand.producer, [])
                else:
                    inner[operand] = parameter(operand)
        copy(op, updated + [inner[operand] for operand in op.operands[len(updated) :]])

    outputs = [result for member in members for result in member.results]
    if group.family in ("nest", "contraction"):
        outputs = [result for result in outputs if result in wanted]
    region.results = [inner[output] for output in outputs]
    order = [group.lead, *(member for member in members if member is not group.lead)]
    assert group.family
    positions = tuple([places[member] for member in order])
    fusion = ops.Fusion(operands, (), [region], group.lead.source, family=group.family, roots=positions)
    set_results(fusion, outputs)
    return fusion
