"""Writes generic code once for all the shapes that it serves.

A nest whose indices are plain sums has code that depends on its numbers only by which are equal and which are -1, 0
or 1. So its outline, with every other number replaced by a slot, names the code, and the slots give its extents.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from jax_keel.analysis.hashing import frozen, operation, structure
from jax_keel.codegen import index as indexing
from jax_keel.codegen.expression import Apply, Constant, Fold, Given, Load, Node, Pick, Position
from jax_keel.codegen.families.nest.body import Body, Store
from jax_keel.codegen.families.nest.emit import emit
from jax_keel.codegen.families.nest.loops import Loops
from jax_keel.codegen.index import Axis, Index
from jax_keel.ir.dtypes import DType
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine.target import Target

_MOST_TEMPLATES = 1024
# For each outline: the code, and the slot of each of its extents.
_templates: dict[Hashable, tuple[Code, list[int]]] = {}


class _Irregular(Exception):
    """The code also depends on the bounds of the nest's indices, or on numbers derived from them."""


def _in_memory(dtype: DType) -> DType:
    # The addresses of a complex number's halves are derived numbers.
    if dtype.is_complex:
        raise _Irregular
    return dtype


class _Outline:
    def __init__(self, body: Body, loops: Loops) -> None:
        if body.blocks or any(stage.saved for stage in body.stages):
            raise _Irregular
        self.slots: dict[int, int] = {}
        self._bindings = loops.bindings
        self._axes: dict[indexing.Atom, int] = {x: at for at, x in enumerate((*loops.kept, *loops.reduced))}
        self._numbers: dict[Node, int] = {}
        self._rows: list[tuple[object, ...]] = []
        extents = [tuple([self._number(axis.extent) for axis in side]) for side in (loops.kept, loops.reduced)]
        stages = [
            (
                *map(self._nodes, (stage.row_values, stage.values, *stage.folds)),
                tuple(map(self._store, stage.row_stores)),
                tuple(map(self._store, stage.stores)),
            )
            for stage in body.stages
        ]
        self.key = (
            *extents,
            loops.vector and self._axes[loops.vector],
            loops.lanes,
            loops.masks_last_only,
            tuple(stages),
            *self._rows,
        )

    def _number(self, value: int) -> int:
        return value if -1 <= value <= 1 else 2 + self.slots.setdefault(value, len(self.slots))

    def _index(self, index: Index) -> Hashable:
        if any(type(atom) is not Axis or atom not in self._bindings for atom in index.terms):
            raise _Irregular
        index = indexing.substitute(index, self._bindings)
        return self._number(index.constant), *[(self._axes[x], self._number(c)) for x, c in index.terms.items()]

    def _store(self, store: Store) -> Hashable:
        return _in_memory(store.dtype), store.buffer, self._node(store.node), self._index(store.address)

    def _nodes(self, nodes: Sequence[Node]) -> Hashable:
        return tuple([self._node(node) for node in nodes])

    def _node(self, node: Node) -> int:
        if node not in self._numbers:
            row = self._nodes(node.children()), *map(self._index, node.indices()), self._traits(node)
            self._numbers[node] = len(self._rows)
            self._rows.append((type(node).__name__, row))
        return self._numbers[node]

    def _traits(self, node: Node) -> object:
        if type(node) is Apply:
            op = node.op
            return operation(op), *[value.dtype for value in (*op.operands, *op.results)]
        if type(node) is Load:
            return _in_memory(node.dtype), node.buffer
        if type(node) is Constant:
            return node.dtype, type(node.value), frozen(node.value)
        if type(node) is Position:
            return node.dtype
        if type(node) is Pick:
            return node.position
        # A fold with axes of its own is written out or looped, by their extents.
        if type(node) is Fold and not node.axes:
            manner = node.combiner, node.held, node.step_region is None
            return tuple(node.dtypes), len(node.inputs), manner, node.region and structure(node.region)
        if type(node) is Given:
            return None
        raise _Irregular


def emit_generic(body: Body, loops: Loops, target: Target) -> Kernel:
    try:
        outline = _Outline(body, loops)
    except _Irregular:
        return emit(body, loops, target, generic=True)
    key = target, outline.key
    if (template := _templates.get(key)) is None:
        kernel = emit(body, loops, target, generic=True)
        if len(_templates) >= _MOST_TEMPLATES:
            _templates.clear()
        _templates[key] = kernel.code, [outline.slots[extent] for extent in kernel.extents]
        return kernel
    (code, slots), numbers = template, list(outline.slots)
    chunks = 1
    if loops.kept:
        chunks = -(-loops.kept[0].extent // (loops.lanes if loops.kept[0] is loops.vector else 1))
    return Kernel(
        code,
        tuple([numbers[slot] for slot in slots]),
        chunks,
        updates=tuple(body.updates),
        reuses=tuple(loops.reuses),
        seconds=loops.seconds,
        flops=loops.flops,
    )
