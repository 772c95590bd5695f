"""Arguments and results of two or four bits an element, which a device stores packed, the first element lowest.

Every value of a program has a byte for each element, and all earlier stages decide as if these ports did too. Here such
a port becomes its bytes. A kernel that read the argument reads the bytes through an `unpack`, so it takes its elements
out in registers. The bytes pass through views, barriers and calls, into branches, and into loops that do not carry
them. An update of whole rows, each of whole bytes, changes the bytes in place.

Any other reader, such as a handler, a loop's carry or a kernel in registers, gets an unpacked copy. It is made once,
outside control flow. One more kernel packs each result that no map gives, and that is not packed already.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping

from jax_keel.ir import dtypes, ops
from jax_keel.ir.dtypes import U8
from jax_keel.ir.editing import list_new_ops, substitute
from jax_keel.ir.graph import Graph, Op, Source, Type, Value, collect, types_of
from jax_keel.machine.target import ALIGNMENT
from jax_keel.passes.fusion.roots import updated_operands


def is_packed(port: Value) -> bool:
    """A lone element lies in the low bits of a byte either way."""
    return port.dtype.per_byte > 1 and port.size > 1


def pack_computed_results(graph: Graph) -> Graph:
    """Before fusion: a map that gives such a result is followed by ops that pack it, and that join its kernel."""
    computed = [x for x in graph.results if is_packed(x) and isinstance(x.behind(ops.Reshape).producer, ops.Map)]
    if computed:
        packed = {x: _pack_by_fold(x) for x in computed}
        graph.results = [packed.get(x, x) for x in graph.results]
        list_new_ops(graph)
    return graph


def pack_ports(graph: Graph) -> dict[Graph, int]:
    """Gives the blocks that the program then calls, with how often. One that takes bytes is a new function."""
    packing = _Packing()
    body = _Body(packing, graph, {slot: _bytes_of(x) for slot, x in enumerate(graph.parameters) if is_packed(x)})
    body.finish([body.packed(x) if is_packed(x) else body.unpacked(x) for x in graph.results])
    return Counter([op.callee for op in graph.ops if isinstance(op, ops.Call)])


def _bytes_of(x: Value) -> Type:
    return U8, (-(-x.size // x.dtype.per_byte),)


def _unpack(stored: Value, like: Value) -> Value:
    return ops.Unpack([stored], [like.type]).result


def _pack(x: Value) -> Value:
    """Along the last axis, which must fill its bytes."""
    each, bits = x.dtype.per_byte, x.dtype.bits
    codes = ops.convert(ops.bitcast_convert(x, dtypes.integer(bits, signed=False)), U8)
    first, *others = [ops.slice_axis(codes, x.rank - 1, k, x.shape[-1], each) for k in range(each)]
    shifted = [ops.ShiftLeft.of(field, ops.splat_like(k * bits, field)) for k, field in enumerate(others, 1)]
    return functools.reduce(ops.Or.of, shifted, first)


def _filling_bytes(x: Value) -> Value:
    """Its bits as unsigned integers, with a last axis that fills its bytes."""
    codes = ops.bitcast_convert(x, dtypes.integer(x.dtype.bits, signed=False))
    if x.shape[-1] % x.dtype.per_byte == 0:
        return codes
    return ops.pad(ops.reshape(codes, (x.size,)), ops.constant(0, codes.dtype), [0], [-x.size % x.dtype.per_byte])


def _pack_whole(x: Value) -> Value:
    return ops.reshape(_pack(_filling_bytes(x)), _bytes_of(x)[1])


def _pack_by_fold(x: Value) -> Value:
    """The same by one read of `x`, so that fusion has no reason to store it."""
    codes, each = ops.convert(_filling_bytes(x), U8), x.dtype.per_byte
    fields = ops.reshape(codes, (*codes.shape[:-1], codes.shape[-1] // each, each))
    shifts = ops.Multiply.of(ops.iota(U8, fields.shape, codes.rank), ops.splat_like(x.dtype.bits, fields))
    return ops.reshape(ops.reduce(ops.ShiftLeft.of(fields, shifts), (codes.rank,), "or"), _bytes_of(x)[1])


def _kernel(x: Value, function: Callable[[Value], Value], source: Source | None) -> ops.Fusion:
    region = ops.build([x.type], function)
    return ops.Fusion([x], types_of(region.results), [region], source, family="nest", roots=(len(region.ops) - 1,))


def _loads(fusion: ops.Fusion, slot: int) -> bool:
    """Whether the kernel only loads from this operand, and by way of `codegen/lowering.py`."""
    region = fusion.regions[0]
    is_updated = any(region.parameters[slot] in updated_operands(op) for op in region.ops)
    return fusion.family not in ("registers", "blank") and not is_updated


def _row_update(fusion: ops.Fusion, slot: int) -> bool:
    """Whether all that the kernel does is to overwrite whole rows of this operand, each of whole bytes."""
    region, lead = fusion.regions[0], fusion.lead
    if fusion.family != "nest" or len(fusion.roots) != 1 or not isinstance(lead, ops.DynamicUpdateSlice):
        return False
    array, update = lead.operands[:2]
    is_aligned = update.shape[-1:] == array.shape[-1:] and array.shape[-1] % array.dtype.per_byte == 0
    return array is region.parameters[slot] and is_aligned and region.results == [lead.result]


def _passes_on(op: Op, slot: int) -> bool:
    """Whether the result of this position is the operand, or a part of it that starts at a whole byte."""
    if isinstance(op, ops.Alias):
        return op.result.dtype is op.operand.dtype and op.offset % op.operand.dtype.per_byte == 0
    return isinstance(op, ops.Barrier) and slot < len(op.results)


def _position(op: Op, region: Graph, slot: int) -> int:
    """Of an operand among a region's parameters. Both lists end with the same values."""
    return slot - len(op.operands) + len(region.parameters)


class _Packing:
    """What is known for the whole program."""

    def __init__(self) -> None:
        self._unpacked: dict[Graph, set[Value]] = {}
        self._blocks: dict[tuple[Graph, tuple[tuple[int, Type], ...]], Graph] = {}

    def enters(self, op: ops.Control, slot: int) -> bool:
        """Whether every region could do with the bytes of this operand."""
        if isinstance(op, ops.While) and slot < len(op.results):
            return False
        return not any(x.parameters[_position(op, x, slot)] in self._wanted_unpacked(x) for x in op.regions)

    def _wanted_unpacked(self, graph: Graph) -> set[Value]:
        if graph not in self._unpacked:
            wanted = self._unpacked[graph] = set(graph.results)
            for op in reversed(graph.ops):
                narrow = [(slot, x) for slot, x in enumerate(op.operands) if x.dtype.per_byte > 1]
                wanted.update([x for slot, x in narrow if not self._takes_bytes(op, slot, wanted)])
        return self._unpacked[graph]

    def _takes_bytes(self, op: Op, slot: int, wanted: set[Value]) -> bool:
        if isinstance(op, ops.Fusion):
            return _loads(op, slot)
        if isinstance(op, ops.Control):
            return self.enters(op, slot)
        return _passes_on(op, slot) and op.results[slot] not in wanted

    def block(self, function: Graph, stored: Mapping[int, Type]) -> Graph:
        key = function, tuple(stored.items())
        if key not in self._blocks:
            self._blocks[key] = function.copy()
            self.rewrite(self._blocks[key], stored)
        return self._blocks[key]

    def rewrite(self, region: Graph, stored: Mapping[int, Type]) -> None:
        body = _Body(self, region, stored)
        body.finish(list(map(body.unpacked, region.results)))


class _Body:
    """Makes one graph take the bytes of some parameters, by their positions."""

    def __init__(self, packing: _Packing, graph: Graph, stored: Mapping[int, Type]) -> None:
        self.packing, self.graph = packing, graph
        self.ops: list[Op] = []
        # The values of the old graph of which the new one has only the bytes.
        self.stored = {graph.parameters[slot]: Value(*type_) for slot, type_ in stored.items()}
        self._unpacked: dict[Value, Value] = {}
        self._packed: dict[Value, Value] = {}
        graph.parameters = [self.stored.get(x, x) for x in graph.parameters]
        for op in graph.ops:
            slots = [slot for slot, x in enumerate(op.operands) if x in self.stored]
            if slots:
                self._give_bytes(op, slots)
                op.operands = [self.unpacked(x, op.source) for x in op.operands]
            self.ops.append(op)

    def finish(self, results: list[Value]) -> None:
        self.graph.ops, self.graph.results = self.ops, results

    def _add(self, op: Op) -> Value:
        self.ops.append(op)
        return op.result

    def unpacked(self, x: Value, source: Source | None = None) -> Value:
        if x in self.stored and x not in self._unpacked:
            unpack = functools.partial(_unpack, like=x)
            self._unpacked[x] = self._add(_kernel(self.stored[x], unpack, source))
        return self._unpacked.get(x, x)

    def packed(self, x: Value) -> Value:
        if x not in self.stored and x not in self._packed:
            self._packed[x] = self._add(_kernel(x, _pack_whole, x.producer.source))
        return self.stored.get(x) or self._packed[x]

    def _give_bytes(self, op: Op, slots: list[int]) -> None:
        """Puts bytes in the place of those of these operands that the op can take so."""
        if isinstance(op, ops.Fusion):
            self._give_to_kernel(op, slots)
        elif isinstance(op, ops.Call):
            op.callee = self.packing.block(op.callee, self._exchange(op, slots))
        elif isinstance(op, ops.Control):
            stored = self._exchange(op, [slot for slot in slots if self.packing.enters(op, slot)])
            for region in op.regions if stored else ():
                self.packing.rewrite(region, {_position(op, region, slot): x for slot, x in stored.items()})
        elif isinstance(op, ops.Alias) and _passes_on(op, 0):
            self._give_to_view(op)
        else:
            for slot, type_ in self._exchange(op, [slot for slot in slots if _passes_on(op, slot)]).items():
                self._store_result(op, slot, type_)

    def _exchange(self, op: Op, slots: list[int]) -> dict[int, Type]:
        for slot in slots:
            op.operands[slot] = self.stored[op.operands[slot]]
        return {slot: op.operands[slot].type for slot in slots}

    def _store_result(self, op: Op, position: int, type_: Type) -> None:
        old, op.results[position] = op.results[position], Value(*type_, op, position)
        self.stored[old] = op.results[position]

    def _view(self, x: Value, type_: Type, like: Op) -> Value:
        return x if x.type == type_ else self._add(ops.Alias([x], [type_], source=like.source, offset=0))

    def _give_to_view(self, view: ops.Alias) -> None:
        """Every array starts at a multiple of `ALIGNMENT`, so bytes that do not are copied."""
        whole, type_ = self.stored[view.operand], _bytes_of(view.result)
        start = view.offset // view.operand.dtype.per_byte
        if start % ALIGNMENT:
            stop = start + type_[1][0]
            copy = _kernel(whole, lambda x: ops.slice(ops.reshape(x, (x.size,)), [start], [stop]), view.source)
            whole, start = self._add(copy), 0
        view.operands, view.offset = [whole], start
        self._store_result(view, 0, type_)

    def _give_to_kernel(self, fusion: ops.Fusion, slots: list[int]) -> None:
        loaded, updated = ([slot for slot in slots if takes(fusion, slot)] for takes in (_loads, _row_update))
        if not loaded and not updated:
            return
        region = fusion.regions[0] = fusion.regions[0].copy()
        roots, unpacked = [region.ops[position] for position in fusion.roots], {}
        for slot, type_ in self._exchange(fusion, loaded).items():
            old, region.parameters[slot] = region.parameters[slot], Value(*type_)
            unpacked[old] = _unpack(region.parameters[slot], old)
        for slot in updated:
            roots = [self._update_bytes(fusion, slot)]
        substitute(region, unpacked)
        list_new_ops(region)
        fusion.roots = tuple(map(region.ops.index, roots))

    def _update_bytes(self, fusion: ops.Fusion, slot: int) -> Op:
        """Gives the kernel's new root."""
        region = fusion.regions[0]
        array, update, *starts = fusion.lead.operands
        type_ = U8, (*array.shape[:-1], array.shape[-1] // array.dtype.per_byte)
        fusion.operands[slot] = self._view(self.stored[fusion.operands[slot]], type_, fusion)
        region.parameters[slot] = Value(*type_)
        region.results = [ops.dynamic_update_slice(region.parameters[slot], _pack(update), starts)]
        region.results[0].producer.source = fusion.source
        region.ops = collect(region.parameters, region.results).ops
        self._store_result(fusion, 0, type_)
        return region.ops[-1]
