"""Combiners that do more than scalar arithmetic. Branches become selects; anything else runs in an explicit loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from jax_keel.ir import ops, regions
from jax_keel.ir.dtypes import BOOL, I32, I64
from jax_keel.ir.graph import Graph, Op, Value
from jax_keel.ir.rewrite import Replacement, rewrite, rule


def _select_among_branches(op: Op) -> Replacement:
    index, *operands = op.operands
    if any(x.shape for x in operands) or not all(map(regions.is_elementwise, op.regions)):
        return None
    chosen = op.regions[-1].copy_into([], operands)
    for number, branch in enumerate(op.regions[:-1]):
        is_taken = ops.compare("EQ", index, ops.constant(number, I32))
        chosen = [ops.select(is_taken, x, y) for x, y in zip(branch.copy_into([], operands), chosen, strict=True)]
    return chosen


@rule(ops.Reduce, ops.ReduceWindow, ops.Scatter, ops.SelectAndScatter, ops.Sort, ops.MapRegion)
def flatten_branches(op: ops.Op) -> None:
    for region in op.regions:
        if any(isinstance(inner, ops.Case) for inner in region.ops):
            rewrite(region, rule(ops.Case)(_select_among_branches))


def _is_general(op: Op) -> bool:
    return not regions.is_elementwise(op.regions[0]) and not op.has_effect


def _fold(
    region: Graph,
    targets: Sequence[Value],
    sources: Sequence[Value],
    locate: Callable[..., Sequence[Value]],
    *more: Value,
) -> list[Value]:
    """For each i in turn, with (j, is_wanted) = locate(i, *more): targets[j] = region(targets[j], sources[i])."""
    count = len(targets)
    operands = [ops.constant(0, I64), *[ops.reshape(x, (x.size,)) for x in (*targets, *sources, *more)]]
    types = [x.type for x in operands]

    def step(i: Value, *arrays: Value) -> list[Value]:
        j, is_wanted = locate(i, *arrays[2 * count :])
        olds = [_element(x, j) for x in arrays[:count]]
        news = region.copy_into([], olds + [_element(x, i) for x in arrays[count : 2 * count]])
        kept = [ops.reshape(ops.select(is_wanted, new, old), (1,)) for new, old in zip(news, olds, strict=True)]
        updated = [ops.dynamic_update_slice(x, y, (j,)) for x, y in zip(arrays, kept, strict=False)]
        return [ops.Add.of(i, ops.constant(1, I64)), *updated]

    condition = ops.build(types, lambda i, *_: ops.compare("LT", i, ops.constant(sources[0].size, I64)))
    finals = ops.While(operands, None, [condition, ops.build(types, step)]).results[1:]
    return [ops.reshape(x, targets[0].shape) for x in finals]


def _element(x: Value, position: Value) -> Value:
    return ops.reshape(ops.dynamic_slice(x, (position,), (1,)), ())


@rule(ops.Reduce)
def reduce_in_a_loop(op: ops.Reduce) -> Replacement:
    if not _is_general(op):
        return None
    count, x = len(op.results), op.operands[0]
    order = sorted(range(x.rank), key=op.dimensions.__contains__)
    targets = [ops.broadcast_in_dim(initial, op.result.shape, ()) for initial in op.operands[count:]]
    sources = [ops.transpose(y, order) for y in op.operands[:count]]
    length = x.size // op.result.size
    return _fold(
        op.regions[0], targets, sources, lambda i: (ops.Divide.of(i, ops.constant(length, I64)), ops.constant(True))
    )


@rule(ops.Scatter)
def scatter_in_a_loop(op: ops.Scatter) -> Replacement:
    """The matching gather, of positions, says where each update goes."""
    if not _is_general(op):
        return None
    count = len(op.results)
    x, indices, updates = op.operands[0], ops.convert(op.operands[count], I64), op.operands[-1]
    window, axis = op.window, op.index_vector_dim
    positions = ops.gather(
        ops.reshape(ops.iota(I64, (x.size,), 0), x.shape),
        indices,
        offset_dims=op.update_window_dims,
        collapsed_slice_dims=op.inserted_window_dims,
        start_index_map=op.scatter_dims_to_operand_dims,
        index_vector_dim=axis,
        slice_sizes=window,
        operand_batching_dims=op.input_batching_dims,
        start_indices_batching_dims=op.scatter_indices_batching_dims,
    )
    batch_axes = [a for a in range(updates.rank) if a not in op.update_window_dims]
    tests = [ops.splat(True, BOOL, updates.shape)]
    for component, target in enumerate(op.scatter_dims_to_operand_dims):
        start = ops.broadcast_in_dim(ops.index_component(indices, axis, component), updates.shape, batch_axes)
        tests.append(ops.compare("GE", start, ops.splat_like(0, start)))
        tests.append(ops.compare("LE", start, ops.splat_like(x.shape[target] - window[target], start)))
    fits = functools.reduce(ops.And.of, tests)
    targets, sources = op.operands[:count], op.operands[count + 1 :]
    return _fold(op.regions[0], targets, sources, lambda i, *more: [_element(y, i) for y in more], positions, fits)


BRANCH_RULES = flatten_branches
LOOP_RULES = reduce_in_a_loop + scatter_in_a_loop
