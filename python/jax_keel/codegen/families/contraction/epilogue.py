"""The maps that turn a dot's sums into its fusion's results."""

from __future__ import annotations

import math

from jax_keel.codegen import elements, strips
from jax_keel.codegen import index as indexing
from jax_keel.codegen.builder import KernelBuilder
from jax_keel.codegen.expression import Apply, Given, Load, outer_loads
from jax_keel.codegen.families.contraction.problem import Problem
from jax_keel.codegen.llvm.instructions import Reg
from jax_keel.codegen.lowering import Lowering, convert
from jax_keel.codegen.point import Point
from jax_keel.ir import ops
from jax_keel.ir.graph import Graph
from jax_keel.ir.kernel import Kernel
from jax_keel.machine import costs


class Epilogue:
    def __init__(self, b: KernelBuilder, problem: Problem, region: Graph, dot: ops.Contraction) -> None:
        self.b, self.problem, self.region, self.dot = b, problem, region, dot
        self.type = elements.register_type(problem.dtype)
        self.lanes = b.target.lanes(self.type.size)
        self._sum = Given()
        lowering = Lowering(region)
        lowering.given[dot.result] = convert(self._sum, problem.dtype, dot.result.dtype)
        self.nodes = [
            lowering.element(result, indexing.reshape(problem.place, dot.result.shape, result.shape))
            for result in region.results
        ]
        self.loads = outer_loads(self.nodes)

    @property
    def is_empty(self) -> bool:
        return self.nodes == [self._sum]

    def addend(self) -> int | None:
        """The buffer that is added to the sums element by element, if that is all."""
        node = self.nodes[0]
        is_sum = len(self.nodes) == 1 and type(node) is Apply and isinstance(node.op, ops.Add)
        for other in node.children() if is_sum and self._sum in node.children() else ():
            if type(other) is Load and other.address == self.problem.address:
                return other.buffer
        return None

    def finish(self, point: Point, span: strips.Span, sums: Reg) -> None:
        """Stores the results along a span, whose sums are consecutive in memory."""
        b, region = self.b, self.region

        def finish_vector(point: Point, position: Reg) -> None:
            point.known[self._sum] = [b.load(self.type, b.offset(sums, self.type, position), point.lanes)]
            values = [point.value(node) for node in self.nodes]
            for number, (result, value) in enumerate(zip(region.results, values, strict=True)):
                point.store(result.dtype, value, b.buffer(len(region.parameters) + number), self.problem.address)

        span.vectors(point, self.lanes, finish_vector)

    def kernel(self, chunks: int, cycles: float) -> Kernel:
        """The finished kernel, whose sums take `cycles`."""
        finishing = strips.cycles(self.nodes) * self.dot.result.size / self.lanes
        flops = 2 * math.prod(self.dot.iteration_space()[0])
        reuses = strips.reuses(self.region, self.problem.address, self.nodes, [self.problem.left, self.problem.right])
        return self.b.kernel(chunks=chunks, seconds=costs.seconds(cycles + finishing), flops=flops, reuses=reuses)
