"""The family of kernels whose arrays are small enough to live in registers, whole loops included.

Without a batch, vectors run along each small array. With one, each lane is one member of the batch, and blocks of
lanes are the kernel's chunks.
"""

from __future__ import annotations

from dataclasses import replace

from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.instructions import Reg
from jax_keel.codegen.kernel import Kernel
from jax_keel.codegen.registers import memory
from jax_keel.codegen.registers.bank import Bank
from jax_keel.codegen.registers.batch import SMALL, Batch
from jax_keel.codegen.registers.evaluator import Evaluator
from jax_keel.codegen.registers.indexing import in_registers
from jax_keel.codegen.registers.memory import Stored
from jax_keel.codegen.registers.survey import Survey
from jax_keel.graph.ir import Graph, Op, Value
from jax_keel.graph.vocabulary import CONTROL
from jax_keel.target import CYCLE_SECONDS, Target

_CYCLES_PER_INSTRUCTION = 0.7
# A loop this short mostly waits for its own last step, so two vectors side by side take little longer than one.
_SHORT_LOOP = 200


def top_values(region: Graph) -> list[Value]:
    """The values that a fusion's `batch_axes` speaks of, in its order."""
    return [*region.parameters, *(result for op in region.ops for result in op.results)]


def _batch_of(fusion: Op) -> Batch:
    region, batch = fusion.regions[0], Batch(fusion.limit)
    pairs = zip(top_values(region), fusion.attributes.get("batch_axes", ()), strict=False)
    batch.axes = {value: axis for value, axis in pairs if axis is not None}
    for op in region.ops:
        for value in (*op.operands, *op.results) if op.name in CONTROL else ():
            if value in batch.axes:
                batch.axes |= batch.extend(op, value, batch.axes[value]) or {}
    return batch


def schedule(fusion: Op, target: Target) -> Kernel:
    region, batch = fusion.regions[0], _batch_of(fusion)
    survey, executed, instructions = Survey(batch), 0.0, 0.0
    updated: dict[Value, int] = {}
    for op in region.ops:
        weight = survey.weigh(op)
        assert weight is not None, f"{op} does not fit registers"
        executed, instructions = executed + weight.executed, instructions + weight.instructions
        for result in filter(survey.is_large, op.results):
            updated[result] = region.parameters.index(op.operands[survey.homes[result]])
    updates = [(slot, updated[result]) for slot, result in enumerate(region.results) if result in updated]

    b = KernelBuilder(target)
    # Long chains of arithmetic gain nothing from LLVM's passes on loops.
    b.is_plain = True
    extent = next((value.shape[axis] for value, axis in batch.axes.items()), 1)
    widest = max(
        [4, *(value.dtype.size // (1 + value.dtype.is_complex) for value in batch.axes if value.dtype.is_float)]
    )
    lanes = min(target.lanes(widest), 1 << extent.bit_length() - 1)
    if instructions <= _SHORT_LOOP and extent >= 16 * lanes and any(op.name == "while" for op in region.ops):
        lanes *= 2
    bank = Bank(b, lanes)

    def block(first: Reg | None) -> None:
        def locate(position: int, value: Value) -> Stored:
            strides, is_fixed = memory.row_major_strides(value.shape), position not in updated.values()
            stored = Stored(b.buffer(position), value.dtype, batch.shape(value), strides, is_fixed=is_fixed)
            if first is None or value not in batch.axes:
                return stored
            stride = strides[batch.axes[value]]
            return replace(stored, pointer=stored.at(first * stride), lane_stride=stride)

        arguments = [locate(position, value) for position, value in enumerate(region.parameters)]
        for position, value in enumerate(region.parameters):
            if not survey.is_large(value):
                stored = arguments[position]
                arguments[position] = replace(stored, loaded=memory.load(bank, stored, stored.shape))
        results = Evaluator(bank, batch).run(region, arguments)
        for position, (value, held) in enumerate(zip(region.results, results, strict=True), len(arguments)):
            if value not in updated:
                memory.store(bank, locate(position, value), in_registers(held))

    blocks = -(-extent // lanes)
    if batch.axes:
        with b.loop(b.begin, b.end) as loop:
            # The last block steps back to be full, and writes some results a second time, with the same bits.
            block(b.minimum(loop.index * lanes, extent - lanes) if extent % lanes else loop.index * lanes)
    else:
        block(None)
    seconds = blocks * executed * _CYCLES_PER_INSTRUCTION * CYCLE_SECONDS
    return b.kernel(chunks=blocks, seconds=seconds, updates=updates, reuses=[] if batch.axes else _reuses(fusion))


def _reuses(fusion: Op) -> list[tuple[int, int]]:
    """Small results are stored after the last read, so each may take the place of any operand of its size."""
    slots: dict[int, list[int]] = {}
    for slot, operand in enumerate(fusion.operands):
        if operand.size <= SMALL:
            slots.setdefault(operand.nbytes, []).append(slot)
    return [(k, slot) for k, x in enumerate(fusion.results) if x.size <= SMALL for slot in slots.get(x.nbytes, ())]
