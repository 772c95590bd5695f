"""Generates the code of a graph whose arrays are in registers, control flow included."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from jax_keel.analysis.hashing import operation
from jax_keel.analysis.independence import Batch
from jax_keel.codegen import elements
from jax_keel.codegen.families.registers import folds, indexing, linear_algebra
from jax_keel.codegen.families.registers.bank import FEW, Array, Bank, Group, chunks
from jax_keel.codegen.families.registers.indexing import Held, in_registers
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import BOOL, I32, I64, U32
from jax_keel.ir import ops
from jax_keel.ir.dtypes import DType
from jax_keel.ir.graph import Graph, Op, Value

# A map of this many cycles is worth packing even two scalars for.
_COSTLY_CYCLES = 8
# This many alike scalars are treated as one array, both by maps and as carries.
_MANY = 8
# An innermost loop of this many trips ends within a fraction of a second, so it need not poll the cancel flag.
_UNPOLLED_TRIPS = 100_000

_FOLDS: dict[type[Op], Callable[..., list[Array]]] = {
    ops.Reduce: folds.reduce,
    ops.Dot: folds.dot_general,
    ops.Cumulative: folds.cumulative,
}
_INDEXED: dict[type[Op], Callable[..., Held]] = {
    ops.DynamicSlice: indexing.dynamic_slice,
    ops.DynamicUpdateSlice: indexing.dynamic_update_slice,
    ops.Gather: indexing.gather,
    ops.Scatter: indexing.scatter,
}


def _pad(op: ops.Pad, array: Array, fill: int, shape: Sequence[int]) -> Array:
    places = [
        low + np.arange(extent) * (gap + 1) for extent, (low, _, gap) in zip(array.shape, op.paddings, strict=True)
    ]
    kept = [(at >= 0) & (at < extent) for at, extent in zip(places, shape, strict=True)]
    result = np.full(shape, fill)
    result[np.ix_(*[at[keep] for at, keep in zip(places, kept, strict=True)])] = array[np.ix_(*kept)]
    return result


class _Carries:
    """How the small ones among some values pass round a loop or out of a branch, as a flat list of registers."""

    def __init__(self, bank: Bank, batch: Batch, values: Sequence[Value]) -> None:
        self.bank, self.batch, self.values = bank, batch, values
        pools: dict[Hashable, list[int]] = {}
        for slot, value in enumerate(values):
            if not batch.is_large(value):
                pools.setdefault(value.dtype if value.size == 1 and value.dtype.is_float else slot, []).append(slot)
        self.bundles: list[tuple[list[int], list[Group]]] = []
        for slots in pools.values():
            dtype = values[slots[0]].dtype
            if len(slots) >= _MANY:
                self.bundles.append((slots, bank.layout([len(slots)], dtype)))
            else:
                self.bundles += [([slot], bank.layout(batch.shape(values[slot]), dtype)) for slot in slots]

    def flatten(self, held: Sequence[Held]) -> list[Reg]:
        registers = []
        for slots, groups in self.bundles:
            array = np.concatenate([in_registers(held[slot]).ravel() for slot in slots])
            lanes = self.bank.batch_lanes if self.values[slots[0]] in self.batch.axes else None
            registers += [self.bank.b.splat(x, lanes or x.lanes) for x in self.bank.flatten(array, groups)]
        return [x.builder.select(x, x.builder.constant(I32, -1), 0) if self._is_widened(x) else x for x in registers]

    def _is_widened(self, register: Reg) -> bool:
        """Without mask registers, LLVM would pack a mask into narrow lanes at the end of a block, and unpack it."""
        return register.type is BOOL and register.lanes > 1 and not self.bank.b.target.cheap_masks

    def restore(self, registers: Sequence[Reg], large: Sequence[Held]) -> list[Held]:
        held, at = list(large[: len(self.values)]), 0
        for slots, groups in self.bundles:
            dtype = self.values[slots[0]].dtype
            count = len(groups) * (1 + dtype.is_complex)
            own = [x < 0 if dtype.bits == 1 and x.type is I32 else x for x in registers[at : at + count]]
            arrays = self.bank.restore(own, groups, dtype).reshape(len(slots), -1)
            at += count
            for slot, array in zip(slots, arrays, strict=True):
                held[slot] = array.reshape(self.batch.shape(self.values[slot]))
        return held


def _widest(op: Op) -> DType:
    return max([x.dtype for x in (*op.operands, *op.results)], key=lambda dtype: elements.register_type(dtype).bits)


class Evaluator:
    def __init__(self, bank: Bank, batch: Batch) -> None:
        self.bank, self.batch, self.b = bank, batch, bank.b

    def run(self, graph: Graph, arguments: Sequence[Held]) -> list[Held]:
        known: dict[Value, Held] = dict(zip(graph.parameters, arguments, strict=True))
        for step in self._steps(graph):
            op = step[0]
            if isinstance(op, ops.Map) and op.result.size:
                self._maps(step, known)
            else:
                known.update(zip(op.results, self._other(op, [known[x] for x in op.operands]), strict=True))
        return [known[result] for result in graph.results]

    def _steps(self, graph: Graph) -> list[list[Op]]:
        """The ops in order. Alike maps that are equally far from the parameters form one step, to share vectors."""
        if self.bank.batch_lanes > 1:
            return [[op] for op in graph.ops]
        depths: dict[Value, int] = {}
        # For a large array, the depth of its last reader, which its update must not overtake.
        read_at: dict[Value, int] = {}
        steps: dict[Hashable, tuple[tuple[int, bool], list[Op]]] = {}
        for op in graph.ops:
            is_map = isinstance(op, ops.Map)
            depth = max([depths.get(x, 0) for x in op.operands], default=0) + is_map
            if large := list(filter(self.batch.is_large, op.operands)):
                if any(map(self.batch.is_large, op.results)):
                    depth = max(depth, *[read_at.get(x, 0) for x in large])
                read_at.update({x: max(depth, read_at.get(x, 0)) for x in large})
            depths.update(dict.fromkeys(op.results, depth))
            key: Hashable = op
            if is_map and 0 < op.result.size <= FEW:
                key = depth, operation(op), op.operands[-1].dtype, op.result.dtype
            steps.setdefault(key, ((depth, not is_map), []))[1].append(op)
        return [members for _, members in sorted(steps.values(), key=lambda step: step[0])]

    def _maps(self, step: list[Op], known: dict[Value, Held]) -> None:
        op, bank = step[0], self.bank
        is_costly = op.cycles >= _COSTLY_CYCLES or isinstance(op, (ops.Divide, ops.Sqrt))
        count = sum([member.result.size for member in step])
        if len(step) > 1 and count < (FEW if is_costly else _MANY):
            for member in step:
                self._maps([member], known)
            return
        operands = [[in_registers(known[x]) for x in member.operands] for member in step]
        arrays = operands[0] if len(step) == 1 else [np.concatenate(x, axis=None) for x in zip(*operands, strict=True)]

        def function(*arguments: elements.Element) -> list[elements.Element]:
            return elements.apply(self.b, op, arguments, only_here=True)

        if isinstance(op, ops.Threefry2x32) and count == 2:
            # Scalars rotate in one instruction, and a chain of keys waits for nothing else.
            columns = [array.ravel().tolist() for array in arrays]
            results = [np.array(x) for x in bank.apply(function, columns, chunks([0, 1], 1))]
        else:
            results = bank.map(function, arrays, _widest(op), is_costly=is_costly)
        at = 0
        for member, (first, *_) in zip(step, operands, strict=True):
            for value, array in zip(member.results, results, strict=True):
                known[value] = array.ravel()[at : at + first.size].reshape(first.shape)
            at += first.size

    def _other(self, op: Op, operands: list[Held]) -> Sequence[Held]:
        bank, shapes = self.bank, [self.batch.shape(result) for result in op.results]
        match op:
            case ops.While():
                return self._while(op, operands)
            case ops.Case():
                return self._case(op, operands)
            case ops.Barrier():
                return operands
            case _ if not op.result.size:
                return [np.empty(shape, int) for shape in shapes]
            case ops.Reshape():
                return [indexing.reshape(operands[0], shapes[0])]
            case ops.Slice() if self.batch.is_large(op.operand):
                return [indexing.read(bank, operands[0], op.result.dtype, op.start_indices, shapes[0])]
            case ops.Constant():
                return [bank.constant(op.result.dtype, op.value)]
            case ops.Iota():
                places = np.indices(shapes[0])[op.iota_dimension]
                return [bank.constant(op.result.dtype, places.astype(op.result.dtype.numpy))]
        if type(op) in _INDEXED:
            return [_INDEXED[type(op)](bank, op, operands, shapes[0])]
        arrays: list[Array] = [in_registers(x) for x in operands]
        match op:
            case ops.StridedView():
                return [ops.rearranged(op, arrays[0], shapes[0])]
            case ops.Concatenate():
                return [np.concatenate(arrays, op.dimension)]
            case ops.Pad():
                return [_pad(op, arrays[0], arrays[1].item(), shapes[0])]
            case ops.Elimination():
                return linear_algebra.call(bank, op, arrays, shapes)
        return _FOLDS[type(op)](bank, op, arrays, shapes[0])

    def _while(self, op: ops.While, operands: list[Held]) -> list[Held]:
        b, carries = self.b, _Carries(self.bank, self.batch, op.results)
        invariants, trips, body = operands[len(op.results) :], op.trip_count, op.regions[1]
        if trips and trips <= _UNPOLLED_TRIPS and not any(isinstance(inner, ops.While) for inner in body.walk()):
            with b.loop(0, trips, carried=carries.flatten(operands)) as loop:
                loop.next = carries.flatten(self.run(body, carries.restore(loop.carried, operands) + invariants))
            return carries.restore(loop.results, operands)

        def run(region: Graph, registers: list[Reg]) -> list[Held]:
            return self.run(region, carries.restore(registers[1:], operands) + invariants)

        def goes_on(registers: list[Reg]) -> Reg:
            if trips is not None:
                return (registers[0] < trips) & ~b.cancelled()
            return b.any(self.bank.number(in_registers(run(op.regions[0], registers)[0]))) & ~b.cancelled()

        def step(registers: list[Reg]) -> list[Reg]:
            return [registers[0] + 1, *carries.flatten(run(body, registers))]

        return carries.restore(b.repeat([b.constant(I64, 0), *carries.flatten(operands)], goes_on, step)[1:], operands)

    def _case(self, op: Op, operands: list[Held]) -> list[Held]:
        carries, index = _Carries(self.bank, self.batch, op.results), self.bank.number(in_registers(operands[0]))
        outcomes: list[list[Held]] = []

        def branch(region: Graph) -> list[Reg]:
            outcomes.append(self.run(region, operands[1:]))
            return carries.flatten(outcomes[-1])

        def among(first: int, last: int) -> Callable[[], Sequence[Reg]]:
            if first == last:
                return functools.partial(branch, op.regions[first])
            # Unsigned, an index that is out of range on either side leads to the last branch.
            middle = (first + last) // 2
            is_early = index.bitcast(U32) <= middle
            return lambda: self.b.choose(is_early, among(first, middle), among(middle + 1, last))

        registers = among(0, len(op.regions) - 1)()
        return carries.restore(registers, outcomes[0])
