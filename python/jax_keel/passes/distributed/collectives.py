"""StableHLO's collectives as ones that move and sum whole blocks. Views arrange the blocks."""

from __future__ import annotations

import functools
from typing import Any

from jax_keel.ir import dtypes, ops, regions
from jax_keel.ir.axes import Axes, Shape
from jax_keel.ir.editing import list_new_ops, remove_dead, take_over
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import Replacement, Rules, rewrite, rule, rules_in

Groups = tuple[Axes, ...]


def lower_collectives(graph: Graph, devices: int) -> Graph:
    """Groups name devices by their position in the launch."""
    if devices == 1:
        return graph
    for body in graph.bodies():
        _transpose_before_reducing(body)

    @rule(ops.Collective)
    def complete_groups(op: ops.Collective) -> Replacement:
        groups = tuple([tuple([device for device in group if device >= 0]) for group in op.replica_groups])
        op.replica_groups = groups or (tuple(range(devices)),)
        return None if any(x.size for x in op.results) else [ops.splat_like(0, x) for x in op.results]

    sends = rule(ops.CollectivePermute, ops.CollectiveBroadcast)(functools.partial(lower_sends, devices))
    sums = rule(ops.AllReduce)(functools.partial(lower_all_reduce, devices))
    return rewrite(graph, complete_groups, _RULES, sends, sums)


def _transpose_before_reducing(body: Graph) -> None:
    """transpose(all_reduce(dot)) = all_reduce(transpose(dot)), where each is read once.

    That is how a layer's weight gradient arrives under automatic sharding. The dot then writes it transposed for free.
    """
    if not (reductions := [op for op in body.ops if isinstance(op, ops.AllReduce) and len(op.results) == 1]):
        return
    uses = body.uses()
    moved: dict[Op, Op] = {}
    for op in reductions:
        if isinstance(op.operand.producer, ops.Dot) and uses.is_read_once(op.operand) and uses.is_read_once(op.result):
            if isinstance(reader := uses[op.result][0], ops.Transpose):
                moved[reader] = take_over(reader, op.like([ops.transpose(op.operand, reader.permutation)], ()))
    if moved:
        body.ops = [moved.get(op, op) for op in body.ops]
        list_new_ops(body)
        remove_dead(body)


def _call(kind: type[ops.Communication], x: Value, shape: Shape, groups: Groups, **more: Any) -> Value:
    return kind([x], [(x.dtype, shape)], groups=groups, **more).result if x.size else ops.splat(0, x.dtype, shape)


def _split(x: Value, axis: int, count: int) -> Value:
    """`count` blocks of that axis, along a new leading one."""
    x = ops.reshape(x, (*x.shape[:axis], count, x.shape[axis] // count, *x.shape[axis + 1 :]))
    return ops.transpose(x, [axis, *range(axis), *range(axis + 1, x.rank)])


def _join(blocks: Value, axis: int, shape: Shape) -> Value:
    """The inverse of `_split`."""
    return ops.reshape(ops.transpose(blocks, [*range(1, axis + 1), 0, *range(axis + 1, blocks.rank)]), shape)


def _gather(x: Value, groups: Groups) -> Value:
    """The groups must be of one size."""
    return _call(ops.GatherBlocks, x, (len(groups[0]), *x.shape), groups)


def _exchange(blocks: Value, groups: Groups) -> Value:
    return _call(ops.ExchangeBlocks, blocks, blocks.shape, groups)


def _fold(blocks: Value, region: Graph) -> Value:
    parts = [ops.reshape(ops.slice_axis(blocks, 0, i, i + 1), blocks.shape[1:]) for i in range(blocks.shape[0])]
    return functools.reduce(lambda left, right: regions.lift(region, (left, right))[0], parts)


def _fold_uneven(x: Value, op: ops.AllReduce, devices: int) -> Value:
    """Groups of several sizes cannot be gathered into one shape. So each device picks its group from all blocks."""
    blocks, device = _gather(x, (tuple(range(devices)),)), _device_index()
    own = {member: group for group in op.replica_groups for member in group}
    total = None
    for rank in range(max(map(len, op.replica_groups))):
        members = [own[each][rank] if rank < len(own[each]) else -1 for each in range(devices)]
        member = ops.reshape(ops.dynamic_slice(ops.constant(members, dtypes.I32), [device], (1,)), ())
        block = ops.reshape(ops.dynamic_slice(blocks, [member, *[ops.index(0)] * x.rank], (1, *x.shape)), x.shape)
        exists = ops.broadcast_in_dim(ops.compare("GE", member, ops.index(0)), x.shape, ())
        total = block if total is None else ops.select(exists, regions.lift(op.regions[0], (total, block))[0], total)
    assert total is not None
    return total


def _device_index() -> Value:
    return ops.DeviceIndex([], [(dtypes.U32, ())]).result


def _summable(x: Value, region: Graph) -> Value | None:
    """In a type that the handlers can add, if the region adds."""
    if regions.combiner(region) != "add":
        return None
    return x if x.dtype.bits >= 32 else ops.convert(x, dtypes.F32 if x.dtype.is_float else dtypes.I32)


def _promoted(op: Op) -> list[Value]:
    return [ops.convert(x, result.dtype) for x, result in zip(op.operands, op.results, strict=True)]


@rule(ops.PartitionId, ops.ReplicaId)
def ask_for_device_index(op: ops.PartitionId | ops.ReplicaId) -> Replacement:
    return _device_index()


def lower_all_reduce(devices: int, op: ops.AllReduce) -> Replacement:
    def reduce(x: Value) -> Value:
        if (terms := _summable(x, op.regions[0])) is None:
            if len({*map(len, op.replica_groups)}) > 1:
                return _fold_uneven(x, op, devices)
            return _fold(_gather(x, op.replica_groups), op.regions[0])
        return ops.convert(_call(ops.SumBlocks, terms, x.shape, op.replica_groups), x.dtype)

    return _promoted(op) if all(len(group) == 1 for group in op.replica_groups) else [*map(reduce, _promoted(op))]


@rule(ops.ReduceScatter)
def lower_reduce_scatter(op: ops.ReduceScatter) -> Replacement:
    blocks = _split(_promoted(op)[0], op.scatter_dimension, len(op.replica_groups[0]))
    if (terms := _summable(blocks, op.regions[0])) is None:
        return _fold(_exchange(blocks, op.replica_groups), op.regions[0])
    return ops.convert(_call(ops.ScatterSums, terms, op.result.shape, op.replica_groups), op.result.dtype)


@rule(ops.AllGather)
def lower_all_gather(op: ops.AllGather) -> Replacement:
    return [_join(_gather(x, op.replica_groups), op.all_gather_dim, y.shape) for x, y in zip(op.operands, op.results)]


@rule(ops.AllToAll)
def lower_all_to_all(op: ops.AllToAll) -> Replacement:
    return [
        _join(_exchange(_split(x, op.split_dimension, op.split_count), op.replica_groups), op.concat_dimension, y.shape)
        for x, y in zip(op.operands, op.results)
    ]


def lower_sends(devices: int, op: ops.CollectivePermute | ops.CollectiveBroadcast) -> Replacement:
    """Only devices that are connected by sends wait for each other. One that nobody sends to gets zeros."""
    if isinstance(op, ops.CollectiveBroadcast):
        senders = {device: group[0] for group in op.replica_groups for device in group}
    else:
        senders = {target: source for source, target in op.source_target_pairs}
    components = {device: [device] for device in range(devices)}
    for target, source in senders.items():
        if components[target] is not components[source]:
            merged = components[target] + components[source]
            components.update(dict.fromkeys(merged, merged))
    groups = tuple([tuple(group) for device, group in components.items() if device == group[0]])
    sources = [group.index(senders[device]) if device in senders else -1 for group in groups for device in group]
    return [_call(ops.SendBlock, x, x.shape, groups, senders=tuple(sources)) for x in op.operands]


_RULES: Rules = rules_in(globals())
