"""A loop that fills an array column by column, as GMRES and Lanczos fill their basis, carries it transposed.

A column is a slice of extent 1 along one axis, with less than a cache line behind it. So each of its elements takes a
line of its own. With that axis first, it is one run of memory.

The loop must do nothing with the array but write columns, read columns and multiply by it, also in the control flow
inside. It must touch so many columns that this repays transposing the array before and after it. Rows that never mix
do not count towards a column's length, because a block of them runs the whole loop while its lines stay in cache.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jax_keel.analysis.independence import cross_op, flood
from jax_keel.analysis.work import TRIPS
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import Carry, LoopEditor, list_new_ops, set_results, substitute
from jax_keel.ir.graph import Control, Graph, Op, Uses, Value
from jax_keel.ir.rewrite import rewrite
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.passes.simplify import views

# The lines of a column with fewer runs stay in the first cache.
LEAST_RUNS = 128
# An array that is an argument or a result exists twice while it is transposed.
MOST_BYTES = 64 << 20
# Each of the two transposes reads and writes the whole array.
PASSES = 4

_CHOICE = "carrying an array transposed"


@dataclass
class _Array:
    """A carry in all its states, the ops that work on them, and the graph of each."""

    axis: int
    states: list[Value] = field(default_factory=list)
    users: dict[Op, Graph] = field(default_factory=dict)


def carry_columns_first(graph: Graph) -> Graph:
    is_changed = False
    for body in graph.bodies():
        finals: dict[Value, Value] = {}
        for loop in body.ops:
            if isinstance(loop, ops.While) and not loop.atomic:
                finals |= _transpose_carries(loop)
        if finals:
            _replace(body, finals)
            is_changed = True
    return rewrite(graph, views.RULES) if is_changed else graph


def _transpose_carries(loop: ops.While) -> dict[Value, Value]:
    """Gives what replaces the loop's results."""
    editor, uses_in, arrays = LoopEditor(loop), functools.cache(Uses), {}
    for carry in editor.carries:
        if (axis := _column_axis(carry.following)) is not None:
            array = _follow(loop, carry, axis, uses_in)
            if isinstance(array, Declined):
                array.note(loop)
            else:
                arrays[carry] = array
    finals: dict[Value, Value] = {}
    columns: defaultdict[Graph, dict[Value, Value]] = defaultdict(dict)
    for carry, array in arrays.items():
        _transpose_states(array, columns)
        order = _first(array.axis, range(carry.first.rank))
        final, carry.final, carry.first = carry.final, Value(*carry.current.type), _transposed(carry.first, order)
        finals[final] = ops.transpose(carry.final, [order.index(axis) for axis in range(final.rank)])
    editor.apply()
    for graph, replaced in columns.items():
        _replace(graph, replaced)
    return finals


def _replace(graph: Graph, replaced: dict[Value, Value]) -> None:
    """Also in ops that are not listed yet: an update may be a column, and a loop may start from another's result."""
    list_new_ops(graph)
    substitute(graph, replaced)
    list_new_ops(graph)


def _column_axis(x: Value) -> int | None:
    """If the value is an array in which a long column has just been replaced."""
    if not isinstance(x.producer, ops.DynamicUpdateSlice):
        return None
    column = x.producer.operands[1]
    axes = [axis for axis in range(x.rank) if column.shape[axis] != x.shape[axis]]
    if len(axes) != 1 or column.shape[axis := axes[0]] != 1:
        return None
    is_scattered = 2 * math.prod(x.shape[axis + 1 :]) * x.dtype.size <= LINE_BYTES
    return axis if is_scattered and math.prod(x.shape[:axis]) >= LEAST_RUNS else None


def _follow(loop: ops.While, carry: Carry, axis: int, uses_in: Callable[[Graph], Uses]) -> _Array | Declined:
    array = _Array(axis)
    pending = [(carry.tested, loop.condition), (carry.current, loop.body)]
    for x, graph in pending:
        array.states.append(x)
        if graph.results.count(x) != (x is carry.following):
            return Declined(_CHOICE, "it is handed on as another value too")
        for op in dict.fromkeys(uses_in(graph)[x]):
            if isinstance(op, Control) and (inner := _parameters_for(op, x)):
                pending += inner
            elif not _suits_columns(op, x, axis):
                return Declined(_CHOICE, f"{op.label} reads more of it than a column")
            else:
                array.users[op] = graph
                pending += [(op.result, graph)] * isinstance(op, ops.DynamicUpdateSlice)
    if carry.following not in array.states:
        return Declined(_CHOICE, "each trip makes it anew")
    return _weigh(loop, carry.current, array) or array


def _weigh(loop: ops.While, x: Value, array: _Array) -> Declined | None:
    if x.nbytes > MOST_BYTES:
        return Declined(_CHOICE, "a second copy of it would take too much memory")
    row_bytes = math.prod(x.shape[array.axis :]) * x.dtype.size
    if loop.trips_or(TRIPS) * len(array.users) * min(row_bytes, LINE_BYTES) < PASSES * row_bytes:
        return Declined(_CHOICE, "the loop touches too few of its columns")
    if math.prod([x.shape[axis] for axis in range(array.axis) if not flood(loop, {x: axis}, cross_op)]) < LEAST_RUNS:
        return Declined(_CHOICE, "too few of its rows mix")
    return None


def _parameters_for(op: Control, x: Value) -> list[tuple[Value, Graph]]:
    """Nothing if it is a carry of that op."""
    if isinstance(op, ops.While) and x in op.operands[: len(op.results)]:
        return []
    return [(inner, region) for region in op.regions for inner, outer in op.inputs(region).items() if outer is x]


def _suits_columns(op: Op, x: Value, axis: int) -> bool:
    if isinstance(op, ops.DynamicSlice):
        return op.result.shape[axis] == 1
    if isinstance(op, ops.DynamicUpdateSlice):
        return op.operands[1].shape[axis] == 1
    if not isinstance(op, ops.Dot):
        return False
    # The result's axes must keep their order.
    return all(axis not in side.free(x)[1:] for side, operand in zip(op.sides, op.operands) if operand is x)


def _transpose_states(array: _Array, columns: defaultdict[Graph, dict[Value, Value]]) -> None:
    """In place. Enters each graph that it changes in `columns`, with what replaces the columns that it reads."""
    first = functools.partial(_first, array.axis)
    order = first(range(array.states[0].rank))
    for op, graph in array.users.items():
        replaced = columns[graph]
        if isinstance(op, ops.Dot):
            op.lhs, op.rhs = (
                ops.Side(*[tuple(map(order.index, axes)) for axes in side]) if x in array.states else side
                for side, x in zip(op.sides, op.operands, strict=True)
            )
        elif isinstance(op, ops.DynamicUpdateSlice):
            op.operands[1:] = ops.reshape(op.operands[1], first(op.operands[1].shape)), *first(op.operands[2:])
        else:
            column, op.operands[1:] = op.result, first(op.operands[1:])
            set_results(op, [Value(column.dtype, tuple(first(column.shape)))])
            replaced[column] = ops.reshape(op.result, column.shape)
    for x in array.states:
        x.shape = tuple(first(x.shape))


def _transposed(x: Value, order: Sequence[int]) -> Value:
    """A fresh array with its first columns set is made in the new order, so that it never exists in the old."""
    updates = []
    while isinstance(update := x.producer, ops.DynamicUpdateSlice):
        updates.append(update)
        x = update.operand
    x = ops.transpose(x, order)
    for update in reversed(updates):
        _, part, *starts = update.operands
        x = ops.dynamic_update_slice(x, ops.transpose(part, order), [starts[axis] for axis in order])
    return x


def _first(axis: int, items: Sequence) -> list:
    return [items[axis], *items[:axis], *items[axis + 1 :]]
