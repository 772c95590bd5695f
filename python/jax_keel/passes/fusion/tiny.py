"""Turns runs of tiny ops, whole loops of them included, into kernels that keep their arrays in registers.

Ops get a colour: one for all that are tiny as they stand, and one for each batch of work that is tiny lane by lane.
An op's stage counts the changes of colour on the way to it, so ops of one colour and stage can merge without a cycle.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from jax_keel.analysis.independence import MIN_BATCH, SMALL, Batch, follow, grow, top_values
from jax_keel.analysis.registers import STATIC_VIEWS, Survey, is_written_out
from jax_keel.ir import ops
from jax_keel.ir.decisions import Declined
from jax_keel.ir.editing import release, remove_dead, set_results
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value

# LLVM's time grows faster than a function's size. Loops are worth more of it, since they run many times.
MAX_LOOP_INSTRUCTIONS = 4000
MAX_RUN_INSTRUCTIONS = 1000
# Outside a fused loop, an op on more elements than this is better as a loop nest: it is less code, which decides
# where the op runs once, and a kernel's launch is cheap beside it, which decides in a larger loop.
MAX_RUN_ELEMENTS = 9
MAX_REPEATED_RUN_ELEMENTS = 36
# Fewer ops than this are left to join the kernels that use them.
MIN_RUN_OPS = 8
# A loop with arrays of up to this many elements is fused too, if its code is short enough to rival loop nests'.
MEDIUM = 400
MAX_MEDIUM_INSTRUCTIONS = 1500
# The rows of a batched loop's output from which on it is written to memory step by step.
LEAST_STACKED = 6

_IN_MEMORY = (ops.Parameter, ops.Constant, ops.Control, ops.HandlerCall, ops.LinearAlgebra, ops.Communication)


@dataclass(eq=False)
class _Run:
    batch: Batch
    ops: list[Op] = field(default_factory=list)
    instructions: float = 0.0


def fuse_tiny(graph: Graph) -> Graph:
    pending = [(graph, False)]
    for body, in_loop in pending:
        _Fuser(body, in_loop).run()
        for op in body.ops:
            if isinstance(op, ops.Control):
                pending += [(region, in_loop or not isinstance(op, ops.Case)) for region in op.regions]
    return graph


def _is_seed(op: Op) -> bool:
    return isinstance(op, ops.Control) or is_written_out(op)


def _passes_on_a_large_array(branch: Graph) -> bool:
    """As a task, such a branch costs nothing. Lanes would copy the array."""
    return any(x.producer is PARAMETER and x.size > MEDIUM for x in branch.results)


def _limits(seed: Op, members: int) -> list[int]:
    """A scan's outputs had best stay in memory. In registers, each step would take a select for each of their rows."""
    stacks = [
        x.size // members
        for x in (seed.body.results if isinstance(seed, ops.While) else ())
        if isinstance(x.producer, ops.DynamicUpdateSlice) and x.size >= LEAST_STACKED * x.producer.operands[1].size
    ]
    return [min(stacks) - 1, SMALL] if LEAST_STACKED <= min(stacks, default=0) <= SMALL else [SMALL]


class _Fuser:
    def __init__(self, graph: Graph, in_loop: bool) -> None:
        self.graph, self.in_loop = graph, in_loop
        self.users = graph.uses()
        self.colours: dict[Op, Batch] = {}
        self.weights: dict[Op, float] = {}
        # Constants and their views, which each run that wants them copies.
        self.free: set[Op] = set()

    def run(self) -> None:
        plain = Batch()
        for op in self.graph.ops:
            is_free_view = isinstance(op, STATIC_VIEWS) and all(x.producer in self.free for x in op.operands)
            if is_free_view or isinstance(op, ops.SOURCES):
                if op.result.size <= SMALL:
                    self.free.add(op)
            elif isinstance(op, ops.Control) and self._admits(op, plain):
                self.colours[op] = plain
        for op in self.graph.ops:
            if _is_seed(op) and op not in self.colours:
                self._colour_batch(op)
            if isinstance(op, ops.While) and op not in self.colours:
                if self._admits(op, medium := Batch(limit=MEDIUM)):
                    self.colours[op] = medium
                else:
                    reason = "it has an effect" if op.has_effect else "its arrays or its code do not fit in registers"
                    Declined("one kernel for the loop", reason).note(op)
        for op in self.graph.ops:
            is_left = not isinstance(op, ops.Control) and op not in self.colours and op not in self.free
            if is_left and self._is_tiny(op, plain):
                self.colours[op] = plain
        if runs := [run for run in self._runs() if self._is_worthwhile(run)]:
            self._replace(runs)

    def _is_tiny(self, op: Op, plain: Batch) -> bool:
        most = MAX_REPEATED_RUN_ELEMENTS if self.in_loop else MAX_RUN_ELEMENTS
        gathers_a_run = isinstance(op, ops.Concatenate) and all(x.producer in self.colours for x in op.operands)
        if not op.results or (op.results[0].size > most and not gathers_a_run):
            return False
        if isinstance(op, (ops.Gather, ops.Scatter)) and op.operands[1].size > MAX_RUN_ELEMENTS:
            return False
        # Run once, a call of a handler takes far less time than compiling it would.
        return (self.in_loop or not isinstance(op, ops.LinearAlgebra)) and self._admits(op, plain)

    def _admits(self, op: Op, batch: Batch) -> bool:
        # Only a whole loop or branch holds a barrier. It runs in order, and its roundings are already decided.
        if op in self.colours or isinstance(op, ops.Barrier):
            return False
        survey = Survey(batch)
        weight = survey.weigh(op)
        most = MAX_MEDIUM_INSTRUCTIONS if batch.limit > SMALL else MAX_LOOP_INSTRUCTIONS
        if weight is None or weight.instructions > (most if isinstance(op, ops.Control) else MAX_RUN_INSTRUCTIONS):
            return False
        if not isinstance(op, ops.Control) and not all(map(self._is_in_memory, filter(survey.is_large, op.operands))):
            return False
        self.weights[op] = weight.instructions
        return True

    def _is_in_memory(self, array: Value) -> bool:
        """Whether a large array is in memory anyway, and nothing waits to overwrite it."""
        if not isinstance(array.producer, _IN_MEMORY):
            return False
        return all(isinstance(user, (ops.Slice, ops.DynamicSlice, ops.Gather)) for user in self.users[array][:SMALL])

    def _colour_batch(self, seed: Op) -> None:
        """Tries the axes of the seed's largest result: all that are long at once, or else each alone."""
        value = max(seed.results, key=lambda result: result.size, default=None)
        if value is None or seed.has_effect or isinstance(seed, ops.Parallel):
            return
        if isinstance(seed, ops.Case) and any(map(_passes_on_a_large_array, seed.regions)):
            return
        shape = value.shape
        axes = [axis for axis in range(value.rank) if shape[axis] >= MIN_BATCH and follow(seed, {value: axis})]
        # Lanes are best next to each other in memory, once there are enough of them.
        axes.sort(key=lambda axis: (min(shape[axis], 4 * MIN_BATCH), axis), reverse=True)
        choices = [[axis] for axis in axes]
        if len(axes) > 1:
            choices.insert(0, axes)
        elif axes:
            short = [axis for axis in range(value.rank) if 1 < shape[axis] < MIN_BATCH]
            choices += [axes + short] if short else []
        for chosen in choices:
            for limit in _limits(seed, math.prod([shape[axis] for axis in chosen])):
                batch = Batch([{value: axis} for axis in chosen], limit)
                if members := grow(seed, batch, self.users, self._admits):
                    self.colours.update(dict.fromkeys(members, batch))
                    return
        if not isinstance(seed, ops.Case) and value.size > SMALL:
            reason = "one member's work does not fit in registers" if axes else "no axis is long and independent"
            Declined("lanes along a batch", reason).note(seed)

    def _stages(self) -> dict[Op, int]:
        stages: dict[Op, int] = {PARAMETER: 0}
        effect = PARAMETER
        for op in self.graph.ops:
            colour, stage = self.colours.get(op), 0
            for operand in op.operands:
                source = operand.producer
                if source is not PARAMETER and (source not in self.free or source in self.colours):
                    # A large array passes from op to op through memory, which takes the end of a kernel.
                    is_apart = colour and (self.colours.get(source) is not colour or colour.is_large(operand))
                    stage = max(stage, stages[source] + bool(is_apart))
            if op.has_effect:
                stage, effect = max(stage, stages[effect]), op
            stages[op] = stage
        # An op that only later runs need joins the first of them.
        for op in reversed(self.graph.ops):
            if (colour := self.colours.get(op)) is not None and not isinstance(op, ops.Control) and op not in self.free:
                users = [user for result in op.results for user in self.users[result]]
                if users and all(self.colours.get(user) is colour for user in users):
                    stages[op] = min([stages[user] for user in users])
        return stages

    def _runs(self) -> list[_Run]:
        open_runs: dict[Hashable, _Run] = {}
        runs: list[_Run] = []
        homes: dict[Op, _Run] = {}
        for op, stage in self._stages().items():
            if (colour := self.colours.get(op)) is not None:
                run = open_runs.get((colour, stage))
                limit = MAX_LOOP_INSTRUCTIONS if isinstance(op, ops.Control) or colour.axes else MAX_RUN_INSTRUCTIONS
                weight = self.weights[op] or self._loads(op, homes, run)
                if run is None or (run.instructions + weight > limit and weight):
                    run = open_runs[colour, stage] = _Run(colour)
                    runs.append(run)
                run.ops.append(op)
                homes[op] = run
                run.instructions += weight
        return runs

    def _loads(self, view: Op, homes: dict[Op, _Run], run: _Run | None) -> int:
        """A view takes no instructions, but for fetching what its run does not have in registers."""
        outside = [x for x in view.operands if not run or homes.get(x.producer) is not run]
        return sum([min(x.size, view.results[0].size, SMALL) for x in outside if x.producer not in self.free])

    def _is_worthwhile(self, run: _Run) -> bool:
        if any(map(_is_seed, run.ops)):
            return True
        return not run.batch.axes and sum(not isinstance(op, STATIC_VIEWS) for op in run.ops) >= MIN_RUN_OPS

    def _fusion(self, run: _Run) -> tuple[Op, list[Value]]:
        """With the values that its results stand for."""
        region, operands, batch = Graph(), [], run.batch
        inner: dict[Value, Value] = {}
        originals: dict[Value, Value] = {}

        def parameter(value: Value) -> Value:
            operands.append(value)
            region.parameters.append(Value(*value.type))
            originals[region.parameters[-1]] = value
            return region.parameters[-1]

        def is_copied(value: Value) -> bool:
            op = value.producer
            is_shared = not any(value in axes for axes in batch.dimensions)
            return op in self.free and is_shared and not batch.is_large(value) and all(map(is_copied, op.operands))

        def fetch(value: Value, user: Op) -> Value:
            if isinstance(user, ops.Control) and batch.is_large(value):
                # It may be updated, so it shares its parameter with nothing.
                return parameter(value)
            if value not in inner:
                if is_copied(value):
                    copy(value.producer)
                else:
                    inner[value] = parameter(value)
            return inner[value]

        def copy(op: Op) -> None:
            arguments = [fetch(operand, op) for operand in op.operands]
            twin = op.like(arguments)
            region.ops.append(twin)
            inner.update(zip(op.results, twin.results, strict=True))
            originals.update(zip(twin.results, op.results, strict=True))

        for op in run.ops:
            copy(op)
        members, users = set(run.ops), self.users
        made = [x for op in run.ops for x in op.results]
        outputs = [x for x in made if users.is_returned(x) or batch.is_large(x) or not members.issuperset(users[x])]
        region.results = [inner[x] for x in outputs]
        axes = tuple([tuple([own.get(originals[x]) for x in top_values(region)]) for own in batch.dimensions])
        source = next(filter(_is_seed, run.ops), run.ops[-1]).source
        return ops.RegisterFusion(
            operands, (), [region], source, family="registers", limit=batch.limit, batch_axes=axes, in_loop=self.in_loop
        ), outputs

    def _replace(self, runs: list[_Run]) -> None:
        homes: dict[Op, Op] = {}
        # All are written before any takes over its values, since `_fusion` looks at their producers.
        for run, (fusion, outputs) in [(run, self._fusion(run)) for run in runs]:
            homes.update(dict.fromkeys(run.ops, fusion))
            set_results(fusion, outputs)
        self.graph.ops = _in_order(list(dict.fromkeys([homes.get(op, op) for op in self.graph.ops])))
        remove_dead(self.graph)
        release(homes)


def _in_order(listed: list[Op]) -> list[Op]:
    """As they are, except that an op waits for its operands and for earlier effects."""
    waiting: dict[Op, list[Op]] = {}
    missing: dict[Op, int] = {}
    ordered: dict[Op, None] = {PARAMETER: None}
    effect = PARAMETER
    for op in listed:
        sources = dict.fromkeys([x.producer for x in op.operands])
        if op.has_effect:
            sources[effect], effect = None, op
        unmet = [source for source in sources if source not in ordered]
        missing[op] = len(unmet)
        for source in unmet:
            waiting.setdefault(source, []).append(op)
        ready = [] if unmet else [op]
        for done in ready:
            ordered[done] = None
            for follower in waiting.pop(done, ()):
                missing[follower] -= 1
                if not missing[follower]:
                    ready.append(follower)
    return list(ordered)[1:]
