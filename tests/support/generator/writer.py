"""Writes a program step by step. The steps are in the modules beside this one."""

import contextlib
import math
from dataclasses import dataclass

from support.generator import thresholds
from support.generator.program import Assignment, Function, Program, Variable

FLOATS = ["float32"] * 8 + ["bfloat16", "float16", "float64", "float64"]
INTEGERS = ["int32"] * 5 + ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"]
# Round the widths of vectors and tiles.
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65, 100, 129, 257, 1025]
KINDS = [["whole"], ["whole", "zeros"], ["real"], ["whole", "real"], ["whole", "special", "zeros"], ["real", "special"]]


@dataclass(frozen=True)
class Step:
    """`write(writer, variable)` gives a new variable, or None. JAX cannot put it under those in `not_under`."""

    write: object
    weight: float
    least_rank: int
    nests: bool
    not_under: frozenset


STEPS = []


def step(weight=1.0, *, least_rank=0, nests=False, not_under=()):
    def enter(function):
        STEPS.append(Step(function, weight, least_rank, nests, frozenset(not_under)))
        return function

    return enter


class Writer:
    def __init__(self, random):
        self.random, self.choice = random, lambda *options: random.choice(options)
        self.most_elements = self.choice(12, 64, 64, 400, 400, 2000, 2000, 8000, 30_000)
        self.kinds, self.x64 = self.choice(*KINDS), self.chance(0.25)
        # Each program favours a few steps, so that those meet each other often (Groce et al., "Swarm testing").
        self.weights = [each.weight * self.choice(0.2, 0.2, 0.2, 1, 1, 6) for each in STEPS]
        self.function, self.inputs, self.visible, self.count = Function("program", []), {}, [], 0
        self.depth, self.transforms, self.taken = 0, frozenset(), set()
        # Results of types that no step may be given.
        self.narrow_results = []

    def program(self):
        self.visible.append(self.input(self.shape(), self.dtype()))
        self.steps(self.random.randint(2, 7))
        others = self.random.sample(self.visible, self.random.randint(0, min(len(self.visible), 3)))
        self.function.results = [self.visible[-1], *others, *self.narrow_results]
        donated = {x for x in self.inputs if self.chance(0.4)} if self.chance(0.5) else set()
        has_budget = self.chance(0.9 if "back_through_time" in self.taken else 0.2)
        budget = round(self.random.uniform(0.2, 0.9), 2) if has_budget else None
        chosen = thresholds.choose(self.random, self.taken)
        program = Program(self.function, self.inputs, donated, self.x64, budget, chosen)
        program.drop_dead_code()
        return program

    def steps(self, count):
        for _ in range(count):
            x = self.visible[-1] if self.chance(0.7) else self.choice(*self.visible)
            weights = [
                weight * (x.rank >= each.least_rank and not each.not_under & self.transforms)
                * (0.3**self.depth * (self.depth < 2) if each.nests else 1)
                for each, weight in zip(STEPS, self.weights)
            ]  # fmt: skip
            write = self.random.choices(STEPS, weights)[0].write
            result = write(self, x)
            self.taken.add(write.__name__)
            if result and 0 < result.size <= 4 * self.most_elements and result.rank <= 6:
                self.visible.append(result)

    def chance(self, probability):
        return self.random.random() < probability

    def shuffled(self, items):
        return self.random.sample(list(items), len(items))

    def dtype(self, names=FLOATS * 2 + INTEGERS):
        return self.choice(*[name for name in names if self.x64 or "64" not in name])

    def extent(self, room):
        return self.choice(*[n for n in EXTENTS if n <= max(room, 1)])

    def shape(self):
        shape = []
        for _ in range(self.choice(0, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5)):
            shape.append(self.extent(self.most_elements // math.prod(shape)))
        return self.shuffled(shape)

    def axis(self, x):
        return self.random.randrange(x.rank)

    def axes(self, x):
        return tuple(self.random.sample(range(x.rank), self.random.randint(1, x.rank)))

    def variable(self, shape, dtype):
        self.count += 1
        return Variable(f"v{self.count}", tuple(shape), dtype)

    def let(self, text, like=None, *, shape=None, dtype=None):
        """The result has the type of `like`, unless told otherwise."""
        result = self.variable(like.shape if shape is None else shape, dtype or like.dtype)
        self.function.body.append(Assignment([result], text))
        return result

    def let_all(self, text, types):
        """All but the last result become visible."""
        results = [self.variable(*each) for each in types]
        self.function.body.append(Assignment(results, text, unpacks=True))
        self.visible += [x for x in results[:-1] if 0 < x.size <= 4 * self.most_elements]
        return results[-1]

    def input(self, shape, dtype, kind=None, extent=None):
        """An argument, or now and then a constant."""
        arguments = kind or self.choice(*self.kinds), tuple(shape), dtype, self.random.randrange(1000)
        text = f"data{arguments if extent is None else (*arguments, extent)}"
        if self.visible and self.chance(0.15):
            return self.let(f"jnp.asarray({text})", shape=shape, dtype=dtype)
        self.inputs[result := self.variable(shape, dtype)] = text
        return result

    def like(self, shape, dtype):
        """A value of this type, best one that the program uses already."""
        found = [x for x in self.visible if x.type == (tuple(shape), dtype)]
        if found and self.chance(0.6):
            return self.choice(*found)
        if "complex" not in dtype and self.chance(0.2):
            return self.fit(self.choice(*self.visible), shape, dtype)
        if dtype != "bool" and "complex" not in dtype and self.chance(0.12):
            return self.let(f"lax.full({tuple(shape)}, {self.number(dtype)})", shape=shape, dtype=dtype)
        return self.input(shape, dtype)

    def number(self, dtype):
        """The text of a scalar. Most are ones that some identity holds for, or nearly."""
        if dtype == "bool" or "complex" in dtype:
            return f"np.{dtype}({self.choice(0, 1)})"
        numbers = [0, 1, 1, 2, 3, 4, 7] + [-1, -2] * (dtype[0] != "u")
        if "float" in dtype:
            numbers += [-0.0, 0.5, 0.25, 1.5] + [0.1, 0.9] * ("real" in self.kinds)
            numbers += ["inf", "-inf", "nan"] * ("special" in self.kinds and self.chance(0.5))
        else:
            numbers += [31, 100, f"np.iinfo({dtype}).max", f"np.iinfo({dtype}).min"]
        return f"{dtype}({self.choice(*numbers)})"

    def cast(self, x, dtype):
        if "complex" in x.dtype and "complex" not in dtype:
            x = self.let(f"lax.{self.choice('real', 'imag', 'abs')}({x})", x, dtype="float32")
        return x if x.dtype == dtype else self.let(f"lax.convert_element_type({x}, '{dtype}')", x, dtype=dtype)

    def real(self, x):
        """Of a float or an integer type."""
        return x if x.is_float or x.is_integer else self.cast(x, self.dtype())

    def floating(self, x):
        return x if x.is_float else self.cast(x, "float32")

    def fit(self, x, shape, dtype):
        if x.shape == tuple(shape):
            return self.cast(x, dtype)
        x = self.cast(x, dtype) if "complex" in x.dtype else x
        return self.let(f"fit({x}, {tuple(shape)}, '{dtype}')", shape=shape, dtype=dtype)

    @contextlib.contextmanager
    def defining(self, types, *transforms):
        """Steps go into a new function, with parameters of these types. The caller sets its results."""
        outer = self.function, list(self.visible), self.transforms
        parameters = [self.variable(*each) for each in types]
        self.count += 1
        self.function, self.transforms = Function(f"f{self.count}", parameters), self.transforms.union(transforms)
        self.depth += 1
        self.visible += parameters
        yield self.function
        outer[0].body.append(self.function)
        self.function, self.visible, self.transforms = outer
        self.depth -= 1

    def define(self, types, results, *transforms):
        """The name of a new function of a few steps, whose results have the types `results`."""
        with self.defining(types, *transforms) as function:
            first = len(self.visible) - len(types)
            self.steps(self.random.randint(1, 3))
            function.results = [self.result(each, self.visible[first:]) for each in results]
        return function.name

    def result(self, wanted, candidates):
        """Mostly what was computed last, so that the steps before it count."""
        same = [x for x in candidates if x.type == wanted]
        if same and self.chance(0.12):
            return self.choice(*same)
        computed = [x for x in same if x not in self.function.parameters]
        found = self.fit(self.choice(candidates[-1], *computed[-2:]), *wanted)
        if same and (found.is_float or found.is_integer) and self.chance(0.3):
            return self.let(f"lax.{self.choice('add', 'sub')}({found}, {same[0]})", found)
        return found
