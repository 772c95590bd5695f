"""Writes a finished layout as a program."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from jax_keel.ir import ops
from jax_keel.ir.graph import Op
from jax_keel.ir.kernel import Code
from jax_keel.machine import splitting
from jax_keel.plan.layout import Layout, Place, Step, total_seconds
from jax_keel.plan.program import Call, Case, Copy, Launch, Operand, Parallel, Program, Space, Task, While


@dataclass
class Emitted:
    program: Program
    # One for each of `program.kernels`.
    kernels: list[Code] = field(default_factory=list)
    # What `Task.site` refers to.
    sites: list[Op] = field(default_factory=list)
    # A loop of unknown length counts once, and a `case` as its costliest branch.
    flops: int = 0
    bytes_accessed: int = 0


def emit(layout: Layout) -> Emitted:
    program = Program(layout.arguments, layout.results, [], layout.constants, arena_bytes=layout.arena_bytes)
    emitter = _Emitter(Emitted(program))
    program.tasks = emitter.tasks(layout.steps)
    program.kernels = list(emitter.kernels)
    program.handlers = list(emitter.handlers)
    program.seconds = total_seconds(layout.steps)
    emitter.emitted.flops = _total(layout.steps, _flops)
    emitter.emitted.bytes_accessed = _total(layout.steps, _bytes)
    return emitter.emitted


def _operand(place: Place) -> Operand:
    buffer, offset, value = place
    root = buffer.root()
    return Operand(root.space, root.index, root.offset + offset, value.dtype, value.shape)


def _flops(step: Step) -> int:
    return step.op.kernel.flops if isinstance(step.op, ops.Fusion) and not step.is_copy else 0


def _bytes(step: Step) -> int:
    return sum([place.value.nbytes for place in (*step.inputs, *step.outputs)])


def _total(steps: list[Step], measure: Callable[[Step], int]) -> int:
    total = 0
    for step in steps:
        if step.regions:
            total += max(_total(region, measure) for region in step.regions) * int(step.runs_or(1))
        else:
            total += measure(step)
    return total


class _Emitter:
    def __init__(self, emitted: Emitted) -> None:
        self.emitted = emitted
        self.kernels: dict[str, int] = {}
        self.handlers: dict[ops.Handler, int] = {}

    def tasks(self, steps: list[Step]) -> list[Task]:
        tasks = []
        for step in steps:
            site = len(self.emitted.sites)
            self.emitted.sites.append(step.op)
            task = self.task(step)
            task.stream, task.waits, task.site = step.stream, step.waits, site
            tasks.append(task)
        return tasks

    def task(self, step: Step) -> Task:
        op = step.op
        if step.is_copy:
            return Copy(_operand(step.inputs[0]), _operand(step.outputs[0]))
        if isinstance(op, ops.While):
            predicate = _operand(step.inputs[-1]) if op.trip_count is None else None
            return While(self.tasks(step.regions[0]), predicate, self.tasks(step.regions[1]), op.trip_count)
        if isinstance(op, ops.Case):
            return Case(_operand(step.inputs[0]), [self.tasks(branch) for branch in step.regions])
        inputs, outputs = tuple(map(_operand, step.inputs)), tuple(map(_operand, step.outputs))
        if isinstance(op, ops.Parallel):
            index, *parts = map(_operand, step.block_places)
            rows = tuple([math.prod(x.shape[: axis or 0]) or 1 for x, axis in zip(parts, op.axes, strict=True)])
            grain, body = splitting.grain(op.count, step.seconds), self.tasks(step.regions[0])
            return Parallel(op.count, grain, op.is_lockstep, outputs[-1], outputs[:-1], index, tuple(parts), rows, body)
        if isinstance(op, ops.HandlerCall):
            return Call(self.handlers.setdefault(op.handler, len(self.handlers)), inputs, outputs, op.backend_config)
        assert isinstance(op, ops.Fusion)
        kernel = op.kernel
        number = self.kernels.setdefault(kernel.code.name, len(self.kernels))
        if number == len(self.emitted.kernels):
            self.emitted.kernels.append(kernel.code)
        launch = Launch(number, inputs, outputs, kernel.extents, kernel.chunks, kernel.grain, kernel.scratch_bytes)
        if kernel.packed and (source := inputs[kernel.packed.operand]).space is Space.ARGUMENT:
            launch.packed = kernel.packed._replace(operand=source.index, key=kernel.packed.key + source.offset)
        return launch
