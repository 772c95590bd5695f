"""A loop that fills an array column by column, as GMRES and Lanczos fill their basis, carries it transposed.

A column is a slice of extent 1 along one axis, with less than a cache line behind it. So each of its elements takes a
line of its own. With that axis first, it is one run of memory.

The array must start as a fill or a pad, perhaps with some parts set, and be read afterwards only by products, slices
and reductions. It then never exists in the old order, so it takes no more memory. The loop must do nothing with it but
write columns, read columns and multiply by it, also in the control flow inside. Rows that never mix do not count
towards a column's length, because a block of them runs the whole loop while its lines stay in cache.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from jax_keel.analysis.independence import cross_op, flood
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import Carry, LoopEditor, list_new_ops, set_results, substitute
from jax_keel.ir.graph import Control, Graph, Op, Uses, Value
from jax_keel.ir.rewrite import rewrite
from jax_keel.machine.costs import LINE_BYTES
from jax_keel.passes.simplify import views

# The lines of a column with fewer runs stay in the first cache.
LEAST_RUNS = 128

# These read an array in any order of its axes.
_READERS = (ops.Dot, ops.Slice, ops.DynamicSlice, ops.Reduce)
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
        uses_in = functools.cache(Uses)
        editors = [LoopEditor(op) for op in body.ops if isinstance(op, ops.While)]
        chosen = [(editor, arrays) for editor in editors if (arrays := _choose_arrays(editor, body, uses_in))]
        if chosen:
            _replace(body, {old: new for each in chosen for old, new in _transpose_carries(*each).items()})
            is_changed = True
    return rewrite(graph, views.RULES) if is_changed else graph


def _choose_arrays(editor: LoopEditor, outer: Graph, uses_in: Callable[[Graph], Uses]) -> dict[Carry, _Array]:
    arrays = {}
    for carry in editor.carries:
        if (axis := _column_axis(carry.following)) is not None:
            array = _needs_copy(carry, uses_in(outer)) or _follow(editor.loop, carry, axis, uses_in)
            if isinstance(array, Declined):
                array.note(editor.loop)
            else:
                arrays[carry] = array
    return arrays


def _transpose_carries(editor: LoopEditor, arrays: dict[Carry, _Array]) -> dict[Value, Value]:
    """Gives what replaces the loop's results."""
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


def _needs_copy(carry: Carry, uses: Uses) -> Declined | None:
    first = carry.first.behind(ops.DynamicUpdateSlice)
    is_read_in_place = all(isinstance(op, _READERS) for op in uses[carry.final]) and not uses.is_returned(carry.final)
    if is_read_in_place and isinstance(first.producer, (ops.BroadcastInDim, ops.Pad)):
        return None
    return Declined(_CHOICE, "it would be copied before or after the loop")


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
    mixed = [n for own, n in enumerate(carry.first.shape[:axis]) if not flood(loop, {carry.current: own}, cross_op)]
    return array if math.prod(mixed) >= LEAST_RUNS else Declined(_CHOICE, "too few of its rows mix")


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
    """The parts that are set beforehand are set in the new order."""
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
