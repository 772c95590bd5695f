"""A region's dependencies and memory needs as lists of integers, for the scheduler in `order.py`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from jax_keel.analysis import aliasing
from jax_keel.ir import ops
from jax_keel.ir.graph import PARAMETER, Graph, Op, Value


class Dependencies:
    """Nodes are barriers and the ops that become tasks. Values are numbered too, and a view as what it views."""

    def __init__(
        self, graph: Graph, overwritten: Mapping[int, int], lineage: aliasing.Lineage, *, atomic: bool
    ) -> None:
        """`overwritten` maps a result to the parameter whose memory it is to end up in."""
        self.ops: list[Op] = []
        self._numbers: dict[Value, int] = {value: number for number, value in enumerate(graph.parameters)}
        # The constants and views that can follow each node, and under -1 those that need none.
        self._followers: dict[int, list[Op]] = {}
        self._producers = [-1] * len(graph.parameters)
        # For each value: its bytes; those of them that are freed after its last reader; and its readers.
        self.full_sizes = [value.nbytes for value in graph.parameters]
        self.sizes = [0] * len(graph.parameters)
        self.readers: list[list[int]] = [[] for _ in graph.parameters]
        # For each node.
        self.reads: list[list[int]] = []
        self.predecessors: list[list[int]] = []
        self.successors: list[list[int]] = []
        self._link(graph)

        # For each node: the bytes of its results; those that can go in its operands' memory; those that nobody reads.
        self.allocated: list[int] = []
        self.reusable: list[int] = []
        self.unused: list[int] = []
        self._weigh(graph, lineage)

        # A node claims the values whose memory it wants to write. Their other readers had better run before it.
        self.claims: list[Sequence[int]] = [()] * len(self.ops)
        self.claimants: dict[int, list[int]] = {}
        self.other_readers: list[Sequence[int]] = [()] * len(self.sizes)
        # For each node, the values that it reads while another node claims them.
        self.war_edges: list[list[int]] = [[] for _ in self.ops]
        self._claim(graph, overwritten, lineage, atomic)

    def with_views(self, nodes: Sequence[int]) -> list[Op]:
        """All the region's ops, given an order of the nodes."""
        listed = list(self._followers.get(-1, ()))
        for node in nodes:
            listed.append(self.ops[node])
            listed += self._followers.get(node, ())
        return listed

    def _link(self, graph: Graph) -> None:
        numbers, producers = self._numbers, self._producers
        last_effect = -1
        # The barrier that a value has last come through. Its bytes are older, but it cannot be read before.
        gates: dict[Value, int] = {}

        def ready_after(value: Value) -> int:
            return gates.get(value, producers[numbers[value]])

        for op in graph.ops:
            if isinstance(op, ops.Alias):
                numbers[op.result], gates[op.result] = numbers[op.operands[0]], ready_after(op.operands[0])
                self._followers.setdefault(gates[op.result], []).append(op)
                continue
            node = -1 if isinstance(op, ops.Constant) else len(self.ops)
            if isinstance(op, ops.Barrier):
                numbers.update(zip(op.results, [numbers[operand] for operand in op.operands], strict=True))
                gates.update(dict.fromkeys(op.results, node))
            for result in () if isinstance(op, ops.Barrier) else op.results:
                numbers[result] = len(producers)
                producers.append(node)
                self.full_sizes.append(result.nbytes)
                self.sizes.append(self.full_sizes[-1] if node >= 0 else 0)
                self.readers.append([])
            if node < 0:
                self._followers.setdefault(-1, []).append(op)
                continue
            reads = [] if isinstance(op, ops.Barrier) else list({numbers[operand]: None for operand in op.operands})
            before = {ready_after(operand): None for operand in op.operands}
            if op.has_effect:
                before[last_effect] = None
                last_effect = node
            before.pop(-1, None)
            for value in reads:
                self.readers[value].append(node)
            for predecessor in before:
                self.successors[predecessor].append(node)
            self.ops.append(op)
            self.reads.append(reads)
            self.predecessors.append(list(before))
            self.successors.append([])

    def _weigh(self, graph: Graph, lineage: aliasing.Lineage) -> None:
        numbers, sizes = self._numbers, self.sizes
        # A result's memory is there from the start, whenever it is written.
        for result in graph.results:
            sizes[numbers[result]] = 0
        for op in self.ops:
            made = [] if isinstance(op, ops.Barrier) else [numbers[result] for result in op.results]
            sharing = {result for result, _ in aliasing.reuses(op)}.union(lineage.continued(op))
            self.allocated.append(sum([sizes[value] for value in made]))
            self.reusable.append(sum([sizes[made[result]] for result in sharing]))
            self.unused.append(sum([sizes[value] for value in made if not self.readers[value]]))

    def _claim(self, graph: Graph, overwritten: Mapping[int, int], lineage: aliasing.Lineage, atomic: bool) -> None:
        claims: dict[int, set[int]] = {}
        writable = set(overwritten.values())
        for node, op in enumerate(self.ops):
            for operand in lineage.continued(op).values():
                value = self._numbers[op.operands[operand]]
                if self._producers[value] >= 0 or value in writable:
                    claims.setdefault(node, set()).add(value)
        for result, parameter in overwritten.items():
            origin = lineage.origin(graph.results[result])
            if origin.producer is not PARAMETER and (node := self._producers[self._numbers[origin]]) >= 0:
                claims.setdefault(node, set()).add(parameter)
        for node, values in claims.items():
            self.claims[node] = sorted(values)
            for value in self.claims[node]:
                self.claimants.setdefault(value, []).append(node)
        fallible = [node for node, op in enumerate(self.ops) if aliasing.can_fail(op)] if atomic else []
        for value, claimants in self.claimants.items():
            nodes = set(self.readers[value]).union(fallible if value in writable else ()).difference(claimants)
            self.other_readers[value] = list(nodes)
            for node in nodes:
                self.war_edges[node].append(value)
