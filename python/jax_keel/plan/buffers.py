"""Gives every value a buffer, sharing memory wherever that is safe and copying only where it is not.

A region is swept once. Views and in-place updates stay in their operand's buffer. Each result of a region has a
destination (a result of the program, a loop's carry, a result of a `case`), and `destinations.py` then moves buffers
into these, so that a value is computed where it is wanted.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax_keel.analysis import aliasing
from jax_keel.errors import KeelError
from jax_keel.ir import ops
from jax_keel.ir.dtypes import U8
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value
from jax_keel.machine import costs, splitting
from jax_keel.plan.destinations import Sharing, sequence_moves
from jax_keel.plan.layout import Buffer, Layout, Place, Step, Vacancy, control_seconds, op_seconds
from jax_keel.plan.planner import place_apart
from jax_keel.plan.program import Port, Space


def assign_buffers(
    graph: Graph, donors: Mapping[int, int], spare_donors: Sequence[int] = (), threads: int = 1
) -> Layout:
    """`donors` maps a result to the argument whose memory it takes over. `spare_donors` may go to any result.

    Parallel regions get arenas for up to `threads` workers.
    """
    lineage = aliasing.Lineage()
    if spare_donors:
        donors = _pair_spare_donors(graph, donors, spare_donors, lineage)
    layout = Layout(
        graph,
        [Port(value.dtype, value.shape) for value in graph.parameters],
        [Port(value.dtype, value.shape, donors.get(position)) for position, value in enumerate(graph.results)],
    )
    destinations = [
        Buffer(value.nbytes, value.producer, space=Space.RESULT, index=position)
        for position, value in enumerate(graph.results)
    ]
    donated = {argument: destinations[result] for result, argument in donors.items()}
    arguments = [
        Place(donated.get(position) or Buffer(value.nbytes, PARAMETER, space=Space.ARGUMENT, index=position), 0, value)
        for position, value in enumerate(graph.parameters)
    ]
    if len(graph.ops) == 1 and not donors and _is_plain_launch(op := graph.ops[0], graph):
        places = dict(zip(graph.parameters, arguments, strict=True))
        outputs = [Place(buffer, 0, value) for buffer, value in zip(destinations, op.results, strict=True)]
        layout.steps = [Step(op, [places[x] for x in op.operands], outputs, 0, 0, seconds=op_seconds(op))]
        return layout
    region = _Region(_Shared(layout, lineage, threads), graph, arguments, destinations)
    layout.steps = region.run()
    layout.buffers = [buffer for buffer in layout.buffers if buffer.owner is None]
    if layout.buffers:
        filled = region.sharing.filled
        layout.vacancies = [Vacancy(x, x.last + 1, filled[x] - 1) for x in destinations if x.last + 1 < filled[x]]
    return layout


def _is_plain_launch(op: Op, graph: Graph) -> bool:
    """As most eager ops are: arguments in, results out, and nothing to decide."""
    return isinstance(op, ops.Fusion) and op.results == graph.results and not aliasing.updates(op)


def _pair_spare_donors(
    graph: Graph, donors: Mapping[int, int], spare: Sequence[int], lineage: aliasing.Lineage
) -> dict[int, int]:
    """A result takes the argument that it is an update of, or else any of its size."""
    paired = dict(donors)
    free = {graph.parameters[position]: position for position in spare}
    for position, result in enumerate(graph.results):
        if position not in paired and (origin := lineage.origin(result)) in free and origin.nbytes == result.nbytes:
            paired[position] = free.pop(origin)
    by_size: dict[int, list[int]] = {}
    for value, position in reversed(free.items()):
        by_size.setdefault(value.nbytes, []).append(position)
    for position, result in enumerate(graph.results):
        if position not in paired and by_size.get(result.nbytes):
            paired[position] = by_size[result.nbytes].pop()
    return paired


class _Shared:
    """What all regions of a program have in common."""

    def __init__(self, layout: Layout, lineage: aliasing.Lineage, threads: int) -> None:
        self.layout = layout
        # The threads that are left for a parallel region, and how many such regions it is in.
        self.threads, self.depth = threads, 0
        self.lineage = lineage
        self.clock = 0
        self.constants: dict[int, Buffer] = {}
        self.empty = Buffer(0, PARAMETER)

    def tick(self) -> int:
        self.clock += 1
        return self.clock - 1

    def constant(self, op: ops.Constant) -> Buffer:
        array = op.value
        if id(array) not in self.constants:
            self.constants[id(array)] = Buffer(array.nbytes, op, space=Space.CONSTANT, index=len(self.constants))
            self.layout.constants.append(array)
        return self.constants[id(array)]


class _Region:
    def __init__(self, shared: _Shared, graph: Graph, arguments: Sequence[Place], destinations: list[Buffer]) -> None:
        """An argument may be overwritten if its buffer is one of the destinations."""
        self.shared = shared
        self.graph = graph
        self.destinations = destinations
        self.sharing = Sharing(destinations)
        self.steps: list[Step] = []
        self.last_uses = aliasing.last_uses(graph)
        self.places: dict[Value, Place] = {}
        # For each buffer that this region may write, the position of the last op that needs its present contents.
        self.needed_until: dict[Buffer, float] = {}
        for parameter, (buffer, offset, _) in zip(graph.parameters, arguments, strict=True):
            self.places[parameter] = Place(buffer, offset, parameter)
            if buffer in self.sharing.filled:
                self.needed_until[buffer] = self.last_uses.get(parameter, -1)

    def run(self, *, atomic: bool = False) -> list[Step]:
        """If `atomic`, no destination is written until every op that can fail has finished."""
        listed, places, fenced = self.graph.ops, self.places, []
        last_fallible = max((n for n, op in enumerate(listed) if aliasing.can_fail(op)), default=-1) if atomic else -1
        if last_fallible >= 0:
            self.needed_until = {buffer: max(until, last_fallible + 0.5) for buffer, until in self.needed_until.items()}
        for position, op in enumerate(listed):
            if isinstance(op, ops.Alias):
                buffer, offset, _ = places[op.operands[0]]
                places[op.results[0]] = Place(buffer, offset + op.offset, op.results[0])
            elif isinstance(op, ops.Constant):
                places[op.results[0]] = Place(self.shared.constant(op), 0, op.results[0])
            elif isinstance(op, ops.Barrier):
                fenced.append(len(self.steps))
            else:
                self.add_step(op, position)
            if position == last_fallible:
                for destination in self.destinations:
                    destination.last = self.shared.clock - 1
        self.deliver()
        for step in (self.steps[position] for position in fenced if position < len(self.steps)):
            step.follows_barrier = True
        return self.steps

    def allocate(self, value: Value, op: Op) -> Place:
        """A new buffer, for the next step to write."""
        size = value.nbytes
        if not size:
            return Place(self.shared.empty, 0, value)
        buffer = Buffer(size, op, self.shared.clock, self.shared.clock)
        self.shared.layout.buffers.append(buffer)
        self.sharing.predecessors[buffer] = []
        return Place(buffer, 0, value)

    def copy(self, source: Place, destination: Place, op: Op) -> Place:
        time = source.buffer.last = self.shared.tick()
        seconds = costs.seconds(costs.TASK_CYCLES, copied=source.value.nbytes)
        self.steps.append(Step(op, [source], [destination], time, time, is_copy=True, seconds=seconds))
        return destination

    def add_step(self, op: Op, position: int) -> None:
        inputs = [self.places[operand] for operand in op.operands]
        readers: dict[Buffer, int] = {}
        for place in inputs:
            readers[place.buffer] = readers.get(place.buffer, 0) + 1

        def is_expendable(place: Place) -> bool:
            """It is all of a buffer that this region may write, and that no later op or other operand reads."""
            buffer = place.buffer
            dies = self.needed_until.get(buffer) == position
            return dies and readers.get(buffer) == 1 and buffer.size == place.value.nbytes

        continued: dict[int, int] = {}
        for result, operand in self.shared.lineage.continued(op).items():
            place = inputs[operand]
            if is_expendable(place):
                del readers[place.buffer]
                continued[result] = operand
            elif not isinstance(op, ops.Case) and place.value.size:
                readers[place.buffer] -= 1
                inputs[operand] = self.copy(place, self.allocate(place.value, op), op)
                continued[result] = operand
        outputs = [
            Place(inputs[continued[index]].buffer, 0, value) if index in continued else self.allocate(value, op)
            for index, value in enumerate(op.results)
        ]
        for result, operand in aliasing.reuses(op):
            if result not in continued and outputs[result].buffer.size and is_expendable(inputs[operand]):
                self.sharing.predecessors[outputs[result].buffer].append(inputs[operand].buffer)

        time = self.shared.tick()
        step = Step(op, inputs, outputs, time, time)
        self.steps.append(step)
        if isinstance(op, (ops.Fusion, ops.HandlerCall)):
            step.seconds = op_seconds(op)
        elif isinstance(op, ops.Control):
            if isinstance(op, ops.Parallel):
                step.regions = self.blocks(op, step)
            else:
                step.regions = self.loop(op, step) if isinstance(op, ops.While) else self.branches(step, continued)
            step.seconds = control_seconds(op, step.regions)
            step.last = self.shared.tick()
        else:
            raise KeelError(f"{op} was not turned into a kernel. This is a bug in Keel.")
        for place in inputs[: len(op.operands)]:
            place.buffer.last = step.last
        for place in outputs:
            place.buffer.last = step.last
            self.places[place.value] = place
            if place.buffer.size:
                self.needed_until[place.buffer] = self.last_uses.get(place.value, position)

    def loop(self, op: ops.While, step: Step) -> list[list[Step]]:
        condition, body = op.regions
        carries = _stand_ins(step.outputs)
        arguments = [Place(carry, 0, place.value) for carry, place in zip(carries, step.outputs, strict=True)]
        arguments += step.inputs[len(carries) :]
        tests: list[Step] = []
        if op.trip_count is None:
            region = _Region(self.shared, condition, step.inputs, [])
            tests = region.run()
            step.inputs.append(region.places[condition.results[0]])
        return [tests, _Region(self.shared, body, arguments, carries).run(atomic=op.atomic)]

    def blocks(self, op: ops.Parallel, step: Step) -> list[list[Step]]:
        """A block's temporaries are placed by themselves. To the rest, the workers' arenas are one more result."""
        shared, layout = self.shared, self.shared.layout
        outer, threads = layout.buffers, shared.threads
        layout.buffers, shared.threads, shared.depth = [], -(-threads // op.count), shared.depth + 1
        index = self.allocate(op.body.parameters[0], op)
        del self.sharing.predecessors[index.buffer]
        index.buffer.last = shared.tick()
        region = _Region(shared, op.body, [index, *step.inputs], [])
        steps = region.run()
        step.block_places = [index, *[region.places[x] for x in op.body.results]]
        inner, layout.buffers, shared.threads, shared.depth = layout.buffers, outer, threads, shared.depth - 1
        size = place_apart([buffer for buffer in inner if buffer.owner is None], shared.depth)
        workers = (
            op.count if op.is_lockstep else splitting.workers(op.count, control_seconds(op, [steps]), size, threads)
        )
        step.outputs.append(self.allocate(Value(U8, (workers, size)), op))
        step.outputs[-1].buffer.first = step.first
        return [steps]

    def branches(self, step: Step, continued: dict[int, int]) -> list[list[Step]]:
        lists = []
        for branch in step.op.regions:
            destinations, arguments = _stand_ins(step.outputs), step.inputs.copy()
            for result, operand in continued.items():
                arguments[operand] = Place(destinations[result], 0, arguments[operand].value)
            lists.append(_Region(self.shared, branch, arguments[1:], destinations).run())
        return lists

    def deliver(self) -> None:
        """Brings the results to their destinations."""
        results = [self.places[result] for result in self.graph.results]
        end = self.shared.tick()
        for place in results:
            place.buffer.last = end
        moves = self.sharing.settle(results, end)
        for source, destination in sequence_moves(moves, lambda place: self.allocate(place.value, place.buffer.op)):
            self.copy(source, destination, source.buffer.op)
        self.sharing.reuse_operands()


def _stand_ins(outputs: Sequence[Place]) -> list[Buffer]:
    """The same memory, with lifetimes of its own inside a region."""
    return [Buffer(place.buffer.size, place.buffer.op, owner=place.buffer) for place in outputs]
