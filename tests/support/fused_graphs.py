"""Graphs as they are after `schedule`, with kernels that have names and no code."""

import itertools
import random

import numpy as np

from jax_keel.ir import ops
from jax_keel.ir.dtypes import BOOL, F32, I32
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.plan.emit import emit
from jax_keel.plan.memory import lay_out
from jax_keel.plan.order import order
from support.plan_checker import check

_names = itertools.count()


def array(elements):
    return F32, (elements,)


def fusion(operands, types, name=None, **kernel):
    code = Code(name or f"kernel{next(_names)}", "", frozenset())
    return ops.Fusion(operands, types, [Graph()], family="nest", scheduled=Kernel(code, **kernel))


def compute(*operands, size=None, name=None, **kernel):
    """One result, by default of the first operand's type."""
    return fusion(operands, [operands[0].type if size is None else array(size)], name, **kernel).result


def elementwise(*operands, **kernel):
    return compute(*operands, reuses=tuple((0, n) for n in range(len(operands))), **kernel)


def update(*operands, **kernel):
    return compute(*operands, updates=((0, 0),), **kernel)


def call(name, operands, types, **attributes):
    return ops.CustomCall(operands, types, call_target_name=name, **attributes)


def view(x, elements, first=0):
    return ops.Alias([x], [array(elements)], offset=4 * first).result


def loop(carries, body, invariants=(), **attributes):
    types = [value.type for value in (*carries, *invariants)]
    condition = ops.build(types, lambda *values: fusion(values[:1], [(BOOL, ())]).result)
    return ops.While([*carries, *invariants], None, [condition, ops.build(types, body)], **attributes).results


def case(operands, *branches):
    index = fusion((), [(I32, ())]).result
    return ops.Case([index, *operands], None, [ops.build([x.type for x in operands], f) for f in branches]).results


def build(sizes, function):
    return ops.build([array(size) for size in sizes], function)


def plan(graph, donors=None, spare_donors=(), budget=None, threads=2):
    """The checked program."""
    original = graph.copy()
    emitted = emit(lay_out(order(graph, donors or {}), donors or {}, spare_donors, budget, threads))
    check(original, emitted)
    return emitted.program


class RandomGraphs:
    """Few sizes and many readers, so that every way of sharing memory meets every other."""

    def __init__(self, seed, sizes=(0, 16, 16, 16, 32, 32, 64), seconds=(0.0,)):
        self.random, self.sizes, self.seconds = random.Random(seed), sizes, seconds

    def program(self, length=12):
        """A graph, its donors and its spare donors."""
        rng = self.random
        types = [self.type() for _ in range(rng.randint(1, 4))]
        graph = self.region(types, [self.type() for _ in range(rng.randint(1, 4))], rng.randint(0, length), 0)
        free, donors = list(range(len(types))), {}
        for position, result in enumerate(graph.results):
            matching = [argument for argument in free if types[argument] == result.type]
            if matching and rng.random() < 0.5:
                donors[position] = rng.choice(matching)
                free.remove(donors[position])
        return graph, donors, [argument for argument in free if rng.random() < 0.3]

    def type(self):
        return array(self.random.choice(self.sizes))

    def region(self, types, result_types, length, depth):
        graph = Graph([Value(*type) for type in types])
        values = list(graph.parameters)
        for _ in range(length):
            graph.ops.append(self.op(values, depth))
            values += graph.ops[-1].results
        for type in result_types:
            matching = [value for value in values if value.type == type]
            if not matching or self.random.random() < 0.3:
                graph.ops.append(self.kernel(self.pick(values), [type]))
                matching = graph.ops[-1].results
                values += matching
            graph.results.append(self.random.choice(matching))
        return graph

    def pick(self, values, least=0):
        recent = values[-self.random.choice((2, 4, 100)) :]
        return self.random.choices(recent, k=self.random.randint(least, 3))

    def pairs(self, operands, types):
        return [(r, o) for r, type in enumerate(types) for o, x in enumerate(operands) if x.type == type]

    def updates(self, operands, types):
        chosen = {}
        for result, operand in self.pairs(operands, types):
            if self.random.random() < 0.25 and operand not in chosen.values():
                chosen.setdefault(result, operand)
        return tuple(chosen.items())

    def kernel(self, operands, types):
        reuses = tuple(pair for pair in self.pairs(operands, types) if self.random.random() < 0.7)
        seconds = self.random.choice(self.seconds)
        return fusion(operands, types, updates=self.updates(operands, types), reuses=reuses, seconds=seconds)

    def op(self, values, depth):
        rng = self.random
        kind = rng.choices(("kernel", "call", "view", "constant", "while", "case"), (10, 2, 3, 1, 1.5, 1.5))[0]
        operands, types = self.pick(values, 1), [self.type() for _ in range(rng.choice((1, 1, 2, 3)))]
        taken = [operand.type for operand in operands]
        if kind == "view" and operands[0].dtype is F32:
            size = rng.choice([size for size in (0, *self.sizes) if size <= operands[0].size])
            return view(operands[0], size, rng.choice((0, operands[0].size - size))).producer
        if kind == "constant":
            return ops.constant(np.zeros(types[0][1], np.float32)).producer
        if kind == "call":
            updates, is_effect = self.updates(operands, types), rng.random() < 0.5
            return call(f"handler{next(_names)}", operands, types, updates=updates, has_effect=is_effect)
        if kind == "while" and depth < 2:
            regions = [self.region(taken, [(BOOL, ())], rng.randint(0, 2), 2)]
            regions.append(self.region(taken, taken[: rng.randint(1, len(taken))], rng.randint(0, 5), depth + 1))
            trips = rng.choice((None, None, 0, 1, 5))
            if trips is not None:
                regions[0] = self.region(taken, [(BOOL, ())], 0, 2)
            return ops.While(operands, None, regions, trip_count=trips, atomic=rng.random() < 0.3)
        if kind == "case" and depth < 2:
            regions = [self.region(taken, types, rng.randint(0, 4), depth + 1) for _ in range(rng.randint(1, 3))]
            index = rng.choice([value for value in values if value.size] or [None])
            if index is not None:
                return ops.Case([index, *operands], None, regions)
        return self.kernel(operands, types)
