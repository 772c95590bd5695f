"""Trades a second forward pass of a scan for most of the stacks that its gradient reads.

    for t in 0..N: state, stack[t] = f(state)           for s in 0..N/K: saved[s] = state; K times: state, _ = f(state)
    for t in N..0: back = g(back, stack[t])      ->     for s in N/K..0: state = saved[s]
                                                            for t in 0..K: state, stack[t] = f(state)
                                                            for t in K..0: back = g(back, stack[t])

It works on kernels, and changes in them only the height of a stack and the number of its row. So every rounding and
the order of every sum stay as they were. The kernels that it changes or adds are left to be scheduled.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from jax_keel.analysis.stacks import Sweeps, find_sweeps
from jax_keel.ir import ops
from jax_keel.ir.dtypes import I32
from jax_keel.ir.editing import remove_dead, substitute
from jax_keel.ir.graph import PARAMETER, Graph, Op, Type, Value, collect, types_of


def has_scans_to_checkpoint(graph: Graph) -> bool:
    return any(_segment_length(sweeps) for body in graph.bodies() for sweeps in find_sweeps(body))


def checkpoint_scans(graph: Graph) -> int:
    """Edits the graph, and gives the bytes of the stacks that are now computed twice."""
    recomputed = 0
    for body in reversed(graph.bodies()):
        for sweeps in find_sweeps(body):
            if length := _segment_length(sweeps):
                recomputed += _bytes(sweeps, sweeps.stacks)
                _Rewriter(sweeps, length).replace_in(body)
    return recomputed


def _bytes(sweeps: Sweeps, slots: Collection[int]) -> int:
    return sum([sweeps.forward.results[slot].nbytes for slot in slots])


def _segment_length(sweeps: Sweeps) -> int | None:
    """The one that takes the least memory, since all take the same time. None if it would spare less than a quarter."""
    trips, forward = sweeps.trips, sweeps.forward
    if trips < 4:
        return None
    state, row = _bytes(sweeps, sweeps.states), _bytes(sweeps, [*sweeps.stacks, *sweeps.row_outputs]) // trips
    length = min(max(round(math.sqrt(trips * state / max(row, 1))), 2), trips // 2)
    # The forward loop's invariants, and the outputs that cannot be shortened, are needed again.
    held = [x for x in set(forward.invariants.values()).difference(sweeps.backward.operands) if _is_scratch(x)]
    again = sum([x.nbytes for x in held]) + _bytes(sweeps, sweeps.outputs - sweeps.row_outputs)
    needed = (trips // length + 2) * state + length * row + again
    return length if 4 * needed <= 3 * _bytes(sweeps, sweeps.stacks) else None


def _is_scratch(x: Value) -> bool:
    return x.producer is not PARAMETER and not isinstance(x.producer, ops.Constant)


class _Rewriter:
    """Whole segments run in an outer loop. The trips that are left over come last, and so go back first."""

    def __init__(self, sweeps: Sweeps, length: int) -> None:
        self.sweeps, self.length = sweeps, length
        self.forward, self.backward = sweeps.forward, sweeps.backward
        self.segments, self.rest = divmod(sweeps.trips, length)
        self.source = self.forward.source

    def replace_in(self, graph: Graph) -> None:
        forward, backward = self.forward, self.backward
        there: list[Op] = []
        back: list[Op] = []
        finals, saved, last = self.first_pass(there)
        replaced = {forward.results[slot]: x for slot, x in finals.items()}
        replaced.update(zip(backward.results, self.second_pass(back, saved, last), strict=True))
        graph.ops = [new for op in graph.ops for new in (there if op is forward else back if op is backward else [op])]
        substitute(graph, replaced)
        remove_dead(graph)

    def first_pass(self, listed: list[Op]) -> tuple[dict[int, Value], list[Value], list[Value]]:
        """The loop's results but for the stacks, the states before each whole segment, and those after the last."""
        forward, states, count = self.forward, self.sweeps.states, len(self.forward.results)
        kept = [slot for slot in range(count) if slot not in self.sweeps.stacks]
        # A blank makes all its results at once, and most are no longer wanted.
        firsts = [self.blanks(listed, [x.type])[0] if _is_blank(x) else x for x in (forward.operands[n] for n in kept)]
        types = [(x.dtype, (self.segments, *x.shape)) for x in (forward.results[slot] for slot in states)]
        operands = [*firsts, *self.blanks(listed, types), *forward.operands[count:]]

        body = Graph([Value(I32, ()), *[Value(*x.type) for x in operands]])
        segment, *given = body.parameters
        carries, saved = dict(zip(kept, given, strict=False)), given[len(kept) : len(kept) + len(states)]
        saved = [self.kernel(body.ops, _store, x, carries[n], segment) for x, n in zip(saved, states, strict=True)]
        carries = self.advance(body.ops, carries, given[len(kept) + len(states) :], self.length)
        body.results = [*carries.values(), *saved]
        results = self.loop(listed, forward, body, operands, range(self.segments))

        carries = dict(zip(kept, results, strict=False))
        last = [carries[slot] for slot in states]
        if self.rest:
            carries = self.advance(listed, carries, forward.operands[count:], self.rest)
        return carries, results[len(kept) :], last

    def advance(
        self, listed: list[Op], carries: dict[int, Value], invariants: list[Value], trips: int
    ) -> dict[int, Value]:
        """Runs forward for the sake of the other carries. A stack is still written where its kernel does more."""
        stacks = self.sweeps.stacks
        body = _with_short_stacks(self.forward.body, stacks, self.length)
        unwanted = {body.results[slot] for slot in stacks}
        for slot in stacks:
            if unwanted.issuperset(body.results[slot].producer.results):
                body.results[slot] = body.parameters[1 + slot]
        remove_dead(body)
        results = self.run_forward(listed, body, carries, invariants, trips)
        return {slot: results[slot] for slot in carries}

    def second_pass(self, listed: list[Op], saved: list[Value], last: list[Value]) -> list[Value]:
        backward, count = self.backward, len(self.backward.results)
        carries, invariants = backward.operands[:count], self.forward.operands[len(self.forward.results) :]
        others = {n: x for n, x in enumerate(backward.operands) if n >= count and n not in self.sweeps.stacks.values()}
        if self.rest:
            carries = self.go_back(listed, last, invariants, carries, others, self.rest)
        groups = carries, saved, invariants, list(others.values())
        carries, saved, invariants, inner = ([Value(*x.type) for x in group] for group in groups)
        body = Graph([segment := Value(I32, ()), *carries, *saved, *invariants, *inner])
        states = [self.kernel(body.ops, _load, x, segment) for x in saved]
        body.results = self.go_back(body.ops, states, invariants, carries, dict(zip(others, inner)), self.length)
        return self.loop(listed, backward, body, [x for group in groups for x in group], range(self.segments)[::-1])

    def go_back(
        self,
        listed: list[Op],
        states: list[Value],
        invariants: list[Value],
        carries: list[Value],
        others: dict[int, Value],
        trips: int,
    ) -> list[Value]:
        """Runs one segment forward from its states and then backward, and gives the backward loop's carries."""
        sweeps = self.sweeps
        body = _with_short_stacks(self.forward.body, [*sweeps.stacks, *sweeps.row_outputs], self.length)
        filled = self.run_forward(listed, body, dict(zip(sweeps.states, states, strict=True)), invariants, trips)
        given = dict(enumerate(carries)) | others | {slot: filled[own] for own, slot in sweeps.stacks.items()}
        body = _with_short_stacks(self.backward.body, list(sweeps.stacks.values()), self.length)
        return self.loop(listed, self.backward, body, [given[slot] for slot in sorted(given)], range(trips)[::-1])

    def run_forward(
        self, listed: list[Op], body: Graph, carries: dict[int, Value], invariants: list[Value], trips: int
    ) -> list[Value]:
        """The carries that are not given start blank."""
        missing = [slot for slot in range(len(body.results)) if slot not in carries]
        carries = carries | dict(zip(missing, self.blanks(listed, [body.results[slot].type for slot in missing])))
        operands = [*[carries[slot] for slot in sorted(carries)], *invariants]
        return self.loop(listed, self.forward, body, operands, range(trips))

    def loop(self, listed: list[Op], like: Op, body: Graph, operands: list[Value], rows: range) -> list[Value]:
        """The body's first parameter goes through `rows`, and is among neither the operands nor the results."""
        step, stop, start = rows.step, rows.stop, ops.index(rows.start)
        body.results.insert(0, self.kernel(body.ops, lambda x: ops.Add.of(x, ops.index(step)), body.parameters[0]))
        test = Graph([Value(*x.type) for x in body.parameters])
        test.results = [self.kernel(test.ops, lambda x: ops.compare("NE", x, ops.index(stop)), test.parameters[0])]
        listed += [start.producer, ops.While([start, *operands], None, [test, body], like.source, trip_count=len(rows))]
        return listed[-1].results[1:]

    def kernel(self, listed: list[Op], function: Callable[..., Value], *operands: Value) -> Value:
        region = ops.build(types_of(operands), function)
        for op in region.ops:
            op.source = self.source
        types, lead = types_of(region.results), len(region.ops) - 1
        listed.append(ops.Fusion(list(operands), types, [region], self.source, family="nest", roots=(lead,)))
        return listed[-1].result

    def blanks(self, listed: list[Op], types: Sequence[Type]) -> list[Value]:
        region = collect([], [ops.splat(0, *type_) for type_ in types])
        listed.append(ops.Fusion([], types, [region], self.source, family="blank"))
        return listed[-1].results


def _is_blank(x: Value) -> bool:
    return isinstance(x.producer, ops.Fusion) and x.producer.family == "blank"


def _store(stack: Value, x: Value, row: Value) -> Value:
    return ops.dynamic_update_slice(stack, ops.reshape(x, (1, *x.shape)), [row, *[ops.index(0)] * x.rank])


def _load(stack: Value, row: Value) -> Value:
    shape = stack.shape[1:]
    return ops.reshape(ops.dynamic_slice(stack, [row, *[ops.index(0)] * len(shape)], (1, *shape)), shape)


def _with_short_stacks(body: Graph, slots: Collection[int], rows: int) -> Graph:
    """A copy in which these parameters have so many rows. A new first parameter says which of them a trip uses."""
    body, row = body.copy(), Value(I32, ())
    stacks = {body.parameters[slot] for slot in slots}
    shortened = list(stacks)
    for fusion in body.ops:
        if isinstance(fusion, ops.Fusion) and not stacks.isdisjoint(fusion.operands):
            region = fusion.regions[0]
            inner = {own for x, own in zip(fusion.operands, region.parameters, strict=True) if x in stacks}
            fusion.operands.append(row)
            region.parameters.append(Value(I32, ()))
            for op in region.ops:
                if op.operands and op.operand in inner:
                    is_update = isinstance(op, ops.DynamicUpdateSlice)
                    op.operands[1 + is_update] = region.parameters[-1]
                    shortened += [op.result, fusion.results[region.results.index(op.result)]] if is_update else []
            shortened += inner
            fusion.scheduled = None
    for x in shortened:
        x.shape = (rows, *x.shape[1:])
        x.size = math.prod(x.shape)
    body.parameters.insert(0, row)
    return body
