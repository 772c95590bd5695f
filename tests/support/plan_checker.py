"""Checks a program against its graph, knowing nothing of how it was planned.

Both are run on symbols. Memory remembers which bytes of which term it holds, so a value that is overwritten too soon
reaches some result or effect as the wrong term. Tasks that no event orders must not touch the same bytes.
"""

import bisect
import itertools
from collections import defaultdict

from jax_keel.machine.target import ALIGNMENT
from jax_keel.plan.program import Call, Case, Copy, Launch, Parallel, Space, While

# Two trips show what one iteration does to the next. Deeper loops make one, or the work would be exponential.
TRIPS, DEEPEST = 2, 4


def size_of(array):
    size = array.dtype.size
    for extent in array.shape:
        size *= extent
    return size


def span(operand):
    return (operand.space, operand.index), operand.offset, operand.offset + size_of(operand)


def overlap(x, y):
    return x[0] == y[0] and max(x[1], y[1]) < min(x[2], y[2])


class Run:
    """Contents are (term, first byte, bytes), or None if there are no bytes."""

    def __init__(self, terms, variant):
        self.terms, self.variant, self.effects, self.tests = terms, variant, [], set()

    def term(self, size, *description):
        return (self.terms.setdefault(description, len(self.terms)), 0, size) if size else None

    def call(self, name, inputs, outputs, is_effect):
        if is_effect:
            self.effects.append((name, inputs))
        turn = len(self.effects) if is_effect else 0
        call = self.term(1, name, inputs, turn)
        return [self.term(size_of(output), call, position) for position, output in enumerate(outputs)]

    def block_number(self):
        return self.term(4, "block")

    def assembled(self, parts, outputs):
        return [self.term(size_of(whole), "blocks of", part) for part, whole in zip(parts, outputs, strict=True)]

    def trips(self, count, depth):
        return min(TRIPS if depth < DEEPEST else 1, TRIPS if count is None else count)

    def branch(self, index, count):
        return (index[0] + self.variant) % count


class GraphRun(Run):
    def run(self, graph, arguments, depth=0):
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            inputs = tuple(values[operand] for operand in op.operands)
            values.update(zip(op.results, self.apply(op, inputs, depth), strict=True))
        return [values[result] for result in graph.results]

    def apply(self, op, inputs, depth):
        if op.name == "constant":
            return [self.term(op.result.nbytes, "constant", id(op.value))]
        if op.name == "optimization_barrier":
            return inputs
        if op.name == "view":
            offset = op.offset
            return [(inputs[0][0], inputs[0][1] + offset, op.result.nbytes) if op.result.nbytes else None]
        if op.name == "case":
            return self.run(op.regions[self.branch(inputs[0], len(op.regions))], inputs[1:], depth)
        if op.name == "parallel":
            return self.assembled(self.run(op.body, [self.block_number(), *inputs], depth), op.results)
        if op.name == "while":
            count, inputs = op.trip_count, list(inputs)
            for trips_left in range(self.trips(count, depth), -1, -1):
                if count is None:
                    self.tests.add(self.run(op.regions[0], inputs, depth + 1)[0])
                if trips_left:
                    inputs[: len(op.results)] = self.run(op.regions[1], inputs, depth + 1)
            return inputs[: len(op.results)]
        name = op.kernel.code.name if op.name == "fusion" else op.handler
        return self.call(name, inputs, op.results, op.has_effect)


class ProgramRun(Run):
    def start(self, emitted, arguments):
        self.emitted, self.memory, self.swapped = emitted, {}, {}
        program = self.program = emitted.program
        self.capacities = {(Space.ARENA, 0): program.arena_bytes}
        for space, ports in ((Space.ARGUMENT, program.arguments), (Space.RESULT, program.results)):
            self.capacities.update({(space, index): size_of(port) for index, port in enumerate(ports)})
        donated = {port.donor: index for index, port in enumerate(program.results) if port.donor is not None}
        for index, contents in enumerate(arguments):
            home = (Space.RESULT, donated[index]) if index in donated else (Space.ARGUMENT, index)
            self.store((home, 0, size_of(program.arguments[index])), contents)
        for index, array in enumerate(program.constants):
            self.capacities[Space.CONSTANT, index] = array.nbytes
            self.store(((Space.CONSTANT, index), 0, array.nbytes), self.term(array.nbytes, "constant", id(array)))

    def store(self, where, contents):
        home, begin, end = where
        if begin == end:
            return
        assert 0 <= begin and end <= self.capacities[home], f"{where} is out of bounds"
        pieces = self.memory.setdefault(home, [])
        low = bisect.bisect_right(pieces, begin, key=lambda piece: piece[1])
        high = bisect.bisect_left(pieces, end, key=lambda piece: piece[0])
        pieces[low:high] = [(begin, end, contents)]

    def load(self, where):
        """A piece that was partly overwritten is gone whole."""
        home, begin, end = where
        if begin == end:
            return None
        pieces = self.memory.get(home, [])
        position = bisect.bisect_right(pieces, begin, key=lambda piece: piece[0]) - 1
        assert position >= 0 and end <= pieces[position][1], f"{where} is read, but holds no whole value"
        first, _, (term, offset, _) = pieces[position]
        return term, offset + begin - first, end - begin

    def write(self, operand, contents):
        if size_of(operand):
            assert operand.space in (Space.RESULT, Space.ARENA, Space.WORKER), f"{operand} must not be written"
            assert operand.offset % ALIGNMENT == 0
        self.store(span(operand), contents)

    def run(self, tasks, depth=0):
        for task in tasks:
            if isinstance(task, Copy):
                assert size_of(task.source) == size_of(task.destination)
                assert not overlap(span(task.source), span(task.destination))
                self.write(task.destination, self.load(span(task.source)))
            elif isinstance(task, Case):
                self.run(task.branches[self.branch(self.load(span(task.index)), len(task.branches))], depth)
            elif isinstance(task, Parallel):
                self.run_block(task, depth)
            elif isinstance(task, While):
                for trips_left in range(self.trips(task.trip_count, depth), -1, -1):
                    if task.trip_count is None:
                        self.run(task.condition, depth + 1)
                        self.tests.add(self.load(span(task.predicate)))
                    if trips_left:
                        self.run(task.body, depth + 1)
            else:
                self.launch(task)

    def run_block(self, task, depth):
        """One block, in a fresh arena, while others write their arenas and their parts of the results."""
        home, (workers, size) = (Space.WORKER, task.index.index), task.arenas.shape
        assert size % ALIGNMENT == 0 and (workers == task.count or not task.is_lockstep)
        self.memory[home], self.capacities[home] = [], size
        for operand in (task.arenas, *task.outputs):
            self.write(operand, self.term(size_of(operand), "another block's"))
        assert not any(overlap(*map(span, pair)) for pair in itertools.combinations((task.arenas, *task.outputs), 2))
        self.write(task.index, self.block_number())
        self.run(task.body, depth)
        parts = [self.load(span(part)) for part in task.parts]
        for operand, contents in zip(task.outputs, self.assembled(parts, task.outputs), strict=True):
            self.write(operand, contents)

    def launch(self, task):
        op = self.emitted.sites[task.site]
        if isinstance(task, Launch):
            name, updates, reuses = self.program.kernels[task.kernel], op.kernel.updates, op.kernel.reuses
        else:
            name, updates, reuses = self.program.handlers[task.handler], op.updates, op.reuses
        check_sharing(task, set(updates), set(reuses))
        inputs = tuple(self.load(span(operand)) for operand in task.inputs)
        if op.label == "keel_swap_out":
            self.swapped[int(task.attributes["offset"])] = inputs[0]
            outputs = [None]
        elif op.label == "keel_swap_in":
            outputs = [self.swapped[int(task.attributes["offset"])]]
        else:
            outputs = self.call(name, inputs, task.outputs, op.has_effect)
        for operand, contents in zip(task.outputs, outputs, strict=True):
            self.write(operand, contents)


def check_sharing(task, updates, reuses):
    """Within one task, memory is shared only as its kernel allows."""
    inputs, outputs = [span(x) for x in task.inputs], [span(x) for x in task.outputs]
    for result, operand in updates:
        assert inputs[operand] == outputs[result] or not size_of(task.outputs[result])
    labelled = [(x, False, n) for n, x in enumerate(inputs)] + [(x, True, n) for n, x in enumerate(outputs)]
    reaching = []
    for entry in sorted(entry for entry in labelled if entry[0][1] < entry[0][2]):
        reaching = [other for other in reaching if overlap(other[0], entry[0])]
        for other in reaching:
            if entry[1] or other[1]:
                assert entry[0] == other[0] and not other[1] and (entry[2], other[2]) in updates | reuses, task
        reaching.append(entry)


def overlapping(spans):
    """For each span, those that share a byte with it, itself included."""
    found, reaching = defaultdict(list), []
    for x in sorted(x for x in spans if x[1] < x[2]):
        reaching = [y for y in reaching if overlap(x, y)]
        for y in reaching:
            found[y].append(x)
        reaching.append(x)
        found[x] += reaching
    return found


def check_races(tasks):
    """Gives the spans that the tasks read and those that they write."""
    accesses = []
    for task in tasks:
        if isinstance(task, Launch | Call):
            accesses.append(({span(x) for x in task.inputs}, {span(x) for x in task.outputs}))
        elif isinstance(task, Copy):
            accesses.append(({span(task.source)}, {span(task.destination)}))
        elif isinstance(task, Parallel):
            reads, writes = check_races(task.body)
            own = (Space.WORKER, task.index.index)
            assert all(home == own or begin == end for home, begin, end in writes), "a block writes outside its arena"
            reads = {x for x in (*reads, *map(span, task.parts)) if x[0] != own}
            accesses.append((reads, {span(x) for x in (task.arenas, *task.outputs)}))
        else:
            is_loop = isinstance(task, While)
            inner = [check_races(region) for region in ((task.condition, task.body) if is_loop else task.branches)]
            tested = task.predicate if is_loop else task.index
            reads = set().union(*(reads for reads, _ in inner), [span(tested)] if tested else [])
            accesses.append((reads, set().union(*(writes for _, writes in inner))))
    if any(task.stream for task in tasks):
        # Sets of tasks are bit masks.
        neighbours = overlapping(set().union(*itertools.chain.from_iterable(accesses)))
        before, newest, readers, writers = [], {}, defaultdict(int), defaultdict(int)
        for position, (task, (reads, writes)) in enumerate(zip(tasks, accesses, strict=True)):
            assert all(earlier < position and tasks[earlier].stream != task.stream for earlier in task.waits)
            before.append(0)
            for earlier in (*task.waits, *newest.get(task.stream, ())):
                before[position] |= before[earlier] | 1 << earlier
            newest[task.stream] = (position,)
            for x in reads | writes:
                for y in neighbours[x]:
                    racing = (writers[y] | (readers[y] if x in writes else 0)) & ~before[position]
                    assert not racing, f"tasks {racing.bit_length() - 1} and {position} race"
            for spans, masks in ((reads, readers), (writes, writers)):
                for x in spans:
                    masks[x] |= 1 << position
    return set().union(*(reads for reads, _ in accesses)), set().union(*(writes for _, writes in accesses))


def check(graph, emitted):
    """Fails unless the program computes the graph's results and has its effects, in order."""
    check_races(emitted.program.tasks)
    branches = max((len(op.regions) for body in graph.bodies() for op in body.ops if op.name == "case"), default=1)
    for variant in range(min(branches, 4)):
        terms = {}
        wanted, got = GraphRun(terms, variant), ProgramRun(terms, variant)
        arguments = [wanted.term(value.nbytes, "argument", n) for n, value in enumerate(graph.parameters)]
        results = wanted.run(graph, arguments)
        got.start(emitted, arguments)
        got.run(emitted.program.tasks)
        ports = emitted.program.results
        assert [got.load(((Space.RESULT, n), 0, size_of(port))) for n, port in enumerate(ports)] == results
        assert got.effects == wanted.effects
        # A loop whose results nobody reads may be gone.
        assert got.tests <= wanted.tests
