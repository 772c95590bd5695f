"""The family of kernels whose arrays are small enough to live in registers, whole loops included.

Without a batch, vectors run along each small array. With one, each lane is one member of the batch, and blocks of
lanes are the kernel's chunks.
"""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace
from functools import partial

from jax_keel.analysis.independence import SMALL, Batch, follow, top_values
from jax_keel.analysis.registers import Survey
from jax_keel.codegen import index
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.families.registers import memory
from jax_keel.codegen.families.registers.bank import Bank
from jax_keel.codegen.families.registers.evaluator import Evaluator
from jax_keel.codegen.families.registers.indexing import in_registers
from jax_keel.codegen.families.registers.memory import Stored
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.types import I64, U64
from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs
from jax_keel.machine.target import Target

# A loop this short mostly waits for its own last step, so more vectors side by side take little longer than one.
_SHORT_LOOP = 200
# A block that executes more instructions than this looks at the cancel flag first.
_UNPOLLED_BLOCK = 1000
# How many operands' places a result is offered.
_OFFERS = 32


def _batch_of(fusion: ops.RegisterFusion) -> Batch:
    region, dimensions = fusion.regions[0], []
    for listed in fusion.batch_axes:
        axes = {value: axis for value, axis in zip(top_values(region), listed, strict=True) if axis is not None}
        for op in region.ops:
            axes |= (follow(op, axes) or {}) if isinstance(op, ops.Control) else {}
        dimensions.append(axes)
    return Batch(dimensions, fusion.limit)


def _lanes(region: Graph, batch: Batch, extents: list[int], instructions: float, target: Target) -> int:
    lanes = target.lanes(8 if any(x.dtype in (dtypes.F64, dtypes.C128) for x in batch.axes) else 4)
    vectors = 1
    if any(isinstance(op, ops.While) for op in region.ops):
        while vectors < 4 and vectors * instructions <= _SHORT_LOOP and math.prod(extents) >= 16 * vectors**2 * lanes:
            vectors *= 2
    return min(vectors * lanes, 1 << extents[0].bit_length() - 1)


def schedule(fusion: ops.RegisterFusion, target: Target) -> Kernel:
    region, batch = fusion.regions[0], _batch_of(fusion)
    survey, executed, instructions = Survey(batch), 0.0, 0.0
    updated: dict[Value, int] = {}
    for op in region.ops:
        weight = survey.weigh(op)
        assert weight is not None, f"{op} does not fit registers"
        executed, instructions = executed + weight.executed, instructions + weight.instructions
        for result in filter(batch.is_large, op.results):
            updated[result] = region.parameters.index(op.operands[survey.homes[result]])
    updates = [(slot, updated[result]) for slot, result in enumerate(region.results) if result in updated]
    seconds = costs.seconds(executed * costs.INSTRUCTION_CYCLES)

    b = KernelBuilder(target)
    finish = partial(b.kernel, flops=fusion.flops, updates=updates, is_cancellable=executed == math.inf)
    if not batch.dimensions:
        is_hot = fusion.in_loop or any(isinstance(op, ops.While) for op in region.walk())
        _block(Bank(b, is_hot=is_hot), region, batch, [], updated)
        return finish(seconds=seconds, reuses=_reuses(fusion))
    extent, *outer = (next(value.shape[axis] for value, axis in axes.items()) for axes in batch.dimensions)
    lanes = _lanes(region, batch, [extent, *outer], instructions, target)
    lanes = math.gcd(lanes, extent) if survey.reads_back else lanes
    grid = [-(-extent // lanes), *outer]
    with b.loop(b.begin, b.end) as loop:
        chunk = loop.index.bitcast(U64)
        place = [(chunk // math.prod(grid[:k]) % n if outer else chunk).bitcast(I64) for k, n in enumerate(grid)]
        # The last block steps back to be full, and writes some results a second time, with the same bits.
        place[0] = b.minimum(place[0] * lanes, extent - lanes) if extent % lanes else place[0] * lanes
        with b.when(~b.cancelled()) if executed > _UNPOLLED_BLOCK else contextlib.nullcontext():
            _block(Bank(b, lanes), region, batch, place, updated)
    return finish(chunks=math.prod(grid), seconds=math.prod(grid) * seconds)


def _block(bank: Bank, region: Graph, batch: Batch, place: list[Reg], updated: dict[Value, int]) -> None:
    """`place` is the first lane's in each dimension of the batch, and `updated` has the operand of a large result."""

    def locate(position: int, value: Value) -> Stored:
        strides, is_fixed = index.strides(value.shape), position not in updated.values()
        stored = Stored(bank.b.buffer(position), value.dtype, batch.shape(value), strides, is_fixed=is_fixed)
        for at, axes in zip(place, batch.dimensions, strict=True):
            if value in axes:
                stored = stored.advanced(at * strides[axes[value]])
        return replace(stored, lane_stride=strides[batch.axes[value]]) if value in batch.axes else stored

    arguments = []
    for position, value in enumerate(region.parameters):
        stored = locate(position, value)
        is_large = batch.is_large(value)
        arguments.append(stored if is_large else replace(stored, loaded=memory.load(bank, stored, stored.shape)))
    results = Evaluator(bank, batch).run(region, arguments)
    for position, (value, held) in enumerate(zip(region.results, results, strict=True), len(arguments)):
        if value not in updated:
            memory.store(bank, locate(position, value), in_registers(held))


def _reuses(fusion: ops.RegisterFusion) -> list[tuple[int, int]]:
    """Small results are stored after the last read, so each may take the place of any operand of its size."""
    slots: dict[int, list[int]] = {}
    for slot, operand in enumerate(fusion.operands):
        if operand.size <= SMALL:
            slots.setdefault(operand.nbytes, []).append(slot)
    pairs = []
    for k, x in enumerate(fusion.results):
        fitting = slots.get(x.nbytes, []) if x.size <= SMALL else []
        # Of very many, only those near its own position are offered, or the pairs would be quadratic.
        first = max(min(k * len(fitting) // len(fusion.results) - _OFFERS // 2, len(fitting) - _OFFERS), 0)
        pairs += [(k, slot) for slot in fitting[first : first + _OFFERS]]
    return pairs
