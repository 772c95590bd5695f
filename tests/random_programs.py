"""Random JAX programs, as source text, whose results are exact.

Every value is a whole number with a known bound that its type can hold, so any order of summation and any fusion
must give equal results, and comparisons need no tolerance.
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

NAMESPACE = {"jax": jax, "jnp": jnp, "lax": lax, "np": np}
LIMITS = {"float32": 2**24, "int32": 2**24, "bfloat16": 256, "float16": 2048, "int8": 127, "int16": 2**14}
TYPES = ["float32"] * 10 + ["int32"] * 3 + list(LIMITS)
EXTENTS = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 64, 65, 100, 129, 257, 1025]
SMALL = 3


@dataclass(frozen=True)
class Variable:
    name: str
    shape: tuple
    dtype: str
    bound: int

    def __str__(self):
        return self.name

    @property
    def size(self):
        return math.prod(self.shape)


@dataclass
class Program:
    source: str
    parameters: list
    donated: tuple
    seed: int

    def __repr__(self):
        types = ", ".join(f"{x}: {x.dtype}{list(x.shape)}" for x in self.parameters)
        return f"# {types}; donated {self.donated}\n{self.source}"

    def function(self):
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def arguments(self):
        rng = np.random.default_rng(self.seed)
        return [rng.integers(-x.bound, x.bound + 1, x.shape).astype(jnp.dtype(x.dtype)) for x in self.parameters]


class Writer:
    """Each step takes a variable, and gives a new one, or None if it does not apply. `random` is a random.Random."""

    def __init__(self, random):
        self.random = random
        self.most_elements = random.choice([64, 64, 2000, 2000, 20_000, 20_000, 300_000])
        self.lines, self.parameters, self.visible, self.depth, self.count = [], [], [], 1, 0

    def program(self):
        self.visible.append(self.parameter(self.shape(), self.random.choice(TYPES)))
        self.steps(self.random.randint(2, 12))
        results = [
            self.visible[-1],
            *self.random.sample(self.visible, self.random.randint(0, min(len(self.visible), 3))),
        ]
        self.line(f"return [{', '.join(map(str, results))}]")
        source = "\n".join([f"def program({', '.join(map(str, self.parameters))}):", *self.lines])
        donated = tuple(n for n in range(len(self.parameters)) if self.random.random() < 0.3)
        return Program(source, self.parameters, donated, self.random.randrange(2**32))

    def steps(self, count):
        views = [self.transpose, self.reshape, self.slice, self.broadcast, self.pad, self.concatenate, self.reverse]
        moves = [self.gather, self.scatter, self.dynamic_slice, self.update, self.sort, self.cumulative]
        sums = [self.reduce, self.reduce, self.normalise, self.dot, self.dot, self.convolve, self.pool]
        choices = views + moves + sums + [self.binary] * 5 + [self.unary] * 3 + [self.convert]
        choices += [self.loop, self.scan, self.branch, self.batch] if self.depth < 3 else []
        for _ in range(count):
            x = self.visible[-1] if self.random.random() < 0.65 else self.random.choice(self.visible)
            if (result := self.random.choice(choices)(x)) and result.size <= 4 * self.most_elements:
                self.visible.append(result)

    def line(self, text):
        self.lines.append("    " * self.depth + text)

    def variable(self, shape, dtype, bound):
        self.count += 1
        return Variable(f"v{self.count}", tuple(shape), dtype, bound)

    def parameter(self, shape, dtype, bound=SMALL):
        self.parameters.append(self.variable(shape, dtype, bound))
        return self.parameters[-1]

    def let(self, text, bound, *used):
        types = {x.name: jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype)) for x in used}
        found = jax.eval_shape(lambda values: eval(text, NAMESPACE | values), types)
        result = self.variable(found.shape, found.dtype.name, bound)
        self.line(f"{result} = {text}  # {result.dtype}{list(result.shape)}")
        return result

    def extent(self, room):
        return self.random.choice([n for n in EXTENTS if n <= max(room, 1)])

    def shape(self):
        shape = []
        for _ in range(self.random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 5])):
            shape.append(self.extent(self.most_elements // math.prod(shape)))
        return self.random.sample(shape, len(shape))

    def axis(self, x):
        return self.random.randrange(len(x.shape))

    def axes(self, x):
        return tuple(self.random.sample(range(len(x.shape)), self.random.randint(1, len(x.shape))))

    def like(self, shape, dtype):
        found = [x for x in self.visible if x.shape == tuple(shape) and x.dtype == dtype]
        return self.random.choice(found) if found and self.random.random() < 0.75 else self.parameter(shape, dtype)

    def partner(self, x):
        return self.like([n if self.random.random() < 0.8 else 1 for n in x.shape], x.dtype)

    def indices(self, shape, extent):
        """Some are negative, and some out of range."""
        return self.parameter(shape, "int32", extent + 1)

    def within(self, x, bound):
        return x if x.bound <= bound else self.let(f"jnp.clip({x}, -{bound}, {bound})", bound, x)

    def summable(self, x, terms):
        """`x`, in a type and range in which sums of so many terms are exact."""
        if terms * SMALL > LIMITS[x.dtype]:
            x = self.let(f"{x}.astype('float32')", x.bound, x)
        return self.within(x, LIMITS[x.dtype] // max(terms, 1))

    def fit(self, x, like):
        x = self.within(x, like.bound)
        return self.let(f"jnp.resize({x}, {like.shape}).astype('{like.dtype}')", like.bound, x)

    def convert(self, x):
        dtype = self.random.choice(TYPES)
        x = self.within(x, LIMITS[dtype])
        return self.let(f"{x}.astype('{dtype}')", x.bound, x)

    def unary(self, x):
        x = self.within(x, LIMITS[x.dtype] // 3)
        cheap = ["-{}", "abs({})", "jnp.sign({})", "jnp.maximum({}, 0)", "{} * 2 + 1", "{} // 2", "{} % 3"]
        # No whole number takes one of these near a tie.
        costly = [
            "jnp.round(jnp.tanh({}) * 3)",
            "jnp.round(jnp.exp(-abs({})) * 3)",
            "jnp.round(jax.nn.sigmoid({}) * 2)",
        ]
        text = self.random.choice(cheap + costly if x.dtype == "float32" else cheap)
        return self.let(text.format(x), min(2 * x.bound + 2, LIMITS[x.dtype]), x)

    def binary(self, x):
        y, limit = self.partner(x), LIMITS[x.dtype]
        x, y = self.random.sample([x, y], 2)
        if self.random.random() < 0.3:
            x, y = (self.within(z, math.isqrt(limit)) for z in (x, y))
            return self.let(f"{x} * {y}", x.bound * y.bound, x, y)
        x, y = (self.within(z, limit // 2) for z in (x, y))
        texts = ["{0} + {1}", "{0} - {1}", "jnp.minimum({0}, {1})", "jnp.where({0} > {1}, {0}, -{1})"]
        return self.let(self.random.choice(texts).format(x, y), x.bound + y.bound, x, y)

    def transpose(self, x):
        return self.let(f"{x}.transpose({self.random.sample(range(len(x.shape)), len(x.shape))})", x.bound, x)

    def reshape(self, x):
        shape, rest = [], x.size
        for _ in range(self.random.randint(0, 3)):
            shape.append(self.random.choice([n for n in (*EXTENTS, *x.shape) if rest % n == 0]))
            rest //= shape[-1]
        return self.let(f"{x}.reshape({self.random.sample([*shape, rest], len(shape) + 1)})", x.bound, x)

    def ranges(self, x):
        starts = [self.random.choice([0, 0, min(1, n - 1), self.random.randrange(n)]) for n in x.shape]
        stops = [self.random.choice([n, self.random.randint(a + 1, n)]) for a, n in zip(starts, x.shape, strict=True)]
        return [slice(a, b, self.random.choice([1, 1, 1, 2, 3])) for a, b in zip(starts, stops, strict=True)]

    def slice(self, x):
        return x.shape and self.let(f"{x}[{_spell(self.ranges(x))}]", x.bound, x)

    def broadcast(self, x):
        axis, extent = self.random.randint(0, len(x.shape)), self.extent(self.most_elements // x.size)
        shape = (*x.shape[:axis], extent, *x.shape[axis:])
        return self.let(f"jnp.broadcast_to(jnp.expand_dims({x}, {axis}), {shape})", x.bound, x)

    def pad(self, x):
        edges = [0, 0, 1, 2, 5]
        widths = [
            (self.random.choice([*edges, -(n // 2)]), self.random.choice(edges), self.random.choice([0, 0, 0, 1, 2]))
            for n in x.shape
        ]
        return self.let(f"lax.pad({x}, jnp.array(1, '{x.dtype}'), {widths})", x.bound, x)

    def concatenate(self, x):
        if not x.shape:
            y = self.like((), x.dtype)
            return self.let(f"jnp.stack([{x}, {y}, {x}])", max(x.bound, y.bound), x, y)
        axis, parts = self.axis(x), [x]
        for _ in range(self.random.randint(1, 3)):
            extent = self.random.choice([x.shape[axis], 1, 3, 8])
            parts.append(self.like((*x.shape[:axis], extent, *x.shape[axis + 1 :]), x.dtype))
        names = ", ".join(map(str, self.random.sample(parts, len(parts))))
        return self.let(f"jnp.concatenate([{names}], {axis})", max(part.bound for part in parts), *parts)

    def reverse(self, x):
        if not x.shape:
            return None
        texts = [f"jnp.flip({x}, {self.axes(x)})", f"jnp.roll({x}, {self.random.randint(-3, 3)}, {self.axis(x)})"]
        return self.let(self.random.choice(texts), x.bound, x)

    def indexing(self, x):
        """Text that indexes one or two axes by arrays, and those arrays."""
        room = self.most_elements // x.size
        shape = self.random.choice([(), (self.extent(8 * room),), (self.extent(room), 2)])
        arrays = {axis: self.indices(shape, x.shape[axis]) for axis in self.axes(x)[: self.random.choice([1, 1, 2])]}
        return ", ".join(str(arrays.get(axis, ":")) for axis in range(len(x.shape))), list(arrays.values())

    def gather(self, x):
        if not x.shape:
            return None
        if self.random.random() < 0.3:
            axis = self.axis(x)
            at = self.indices((*x.shape[:axis], self.random.choice([1, 3]), *x.shape[axis + 1 :]), x.shape[axis])
            return self.let(f"jnp.take_along_axis({x}, {at}, {axis}, mode='clip')", x.bound, x, at)
        text, arrays = self.indexing(x)
        mode = self.random.choice(["mode='clip'", "mode='fill', fill_value=1"])
        return self.let(f"{x}.at[{text}].get({mode})", x.bound, x, *arrays)

    def scatter(self, x):
        if not x.shape:
            return None
        text, arrays = self.indexing(x) if self.random.random() < 0.7 else (_spell(self.ranges(x)), [])
        terms = 1 + (arrays[0].size if arrays else 1)
        x = self.summable(x, terms)
        updates = self.let(f"{x}.at[{text}].get(mode='clip')", x.bound, x, *arrays)
        if self.random.random() < 0.7:
            updates = self.within(self.like(updates.shape, x.dtype), LIMITS[x.dtype] // terms)
        method = self.random.choice(["add", "add", "max", "set" if terms == 2 else "min"])
        bound = x.bound + (terms - 1) * updates.bound
        return self.let(f"{x}.at[{text}].{method}({updates})", bound, x, updates, *arrays)

    def counters(self):
        return [x for x in self.visible if x.shape == () and x.dtype == "int32"]

    def window(self, x):
        sizes = [self.random.choice([n, 1, self.random.randint(1, n)]) for n in x.shape]
        counters = self.counters()
        starts = [self.random.choice(counters) if counters else self.indices((), n) for n in x.shape]
        return sizes, starts, f"[{', '.join(map(str, starts))}]"

    def dynamic_slice(self, x):
        sizes, starts, text = self.window(x)
        return self.let(f"lax.dynamic_slice({x}, {text}, {sizes})", x.bound, x, *starts)

    def update(self, x):
        sizes, starts, text = self.window(x)
        if self.random.random() < 0.5:
            y = self.like(sizes, x.dtype)
        else:
            _, others, where = self.window(x)
            y = self.let(f"-lax.dynamic_slice({x}, {where}, {sizes})", x.bound, x, *others)
        return self.let(f"lax.dynamic_update_slice({x}, {y}, {text})", max(x.bound, y.bound), x, y, *starts)

    def sort(self, x):
        if not x.shape:
            return None
        name = self.random.choice(["sort", "argsort"])
        return self.let(f"jnp.{name}({x}, {self.axis(x)})", max(x.size, SMALL) if name == "argsort" else x.bound, x)

    def cumulative(self, x):
        if not x.shape:
            return None
        axis, name = self.axis(x), self.random.choice(["cumsum", "cumsum", "cummax"])
        x = self.summable(x, x.shape[axis])
        return self.let(f"lax.{name}({x}, {axis}, {self.random.random() < 0.3})", x.bound * x.shape[axis], x)

    def reduce(self, x):
        if not x.shape:
            return None
        axes, name = self.axes(x), self.random.choice(["sum", "sum", "sum", "max", "min", "argmax", "argmin", "any"])
        if name.startswith("arg"):
            return self.let(f"{x}.{name}({axes[0]})", max(x.size, SMALL), x)
        if name == "any":
            return self.let(f"({x} > 2).any({axes}).astype('{x.dtype}')", SMALL, x)
        terms = math.prod(x.shape[axis] for axis in axes)
        x = self.summable(x, terms)
        return self.let(f"{x}.{name}({axes}, keepdims={self.random.random() < 0.3})", x.bound * terms, x)

    def normalise(self, x):
        if not x.shape:
            return None
        axes = self.axes(x)
        terms = math.prod(x.shape[axis] for axis in axes) + 1
        x = self.summable(x, terms)
        name = self.random.choice(["sum", "max"])
        return self.let(f"{x} - {x}.{name}({axes}, keepdims=True).astype('{x.dtype}')", x.bound * terms, x)

    def factors(self, x, shape, terms):
        x = self.summable(x, terms * SMALL)
        return x, self.within(self.like(shape, x.dtype), SMALL), x.bound * terms * SMALL

    def dot(self, x):
        roles = [self.random.choice(["free", "free", "summed", "summed", "batch"]) for _ in x.shape]
        extents = dict(zip("abcdefghijklmnopqrstuvw", x.shape, strict=False))
        left = "".join(extents)
        right = [letter for letter, role in zip(left, roles, strict=True) if role != "free"]
        out = [letter for letter, role in zip(left, roles, strict=True) if role != "summed"]
        terms = math.prod(extents[letter] for letter in right if letter not in out)
        for letter in "yz"[: self.random.choice([0, 1, 1, 1, 2])]:
            largest = max(math.prod(extents[other] for other in side) for side in (right, out))
            extents[letter] = self.extent(self.most_elements // largest)
            right.append(letter)
            out.append(letter)
        right, out = ("".join(self.random.sample(side, len(side))) for side in (right, out))
        x, y, bound = self.factors(x, [extents[letter] for letter in right], terms)
        return self.let(f"jnp.einsum('{left},{right}->{out}', {x}, {y})", bound, x, y)

    def convolve(self, x):
        if len(x.shape) not in (3, 4) or x.dtype != "float32":
            return None
        space = "HW"[: len(x.shape) - 2]
        layout = self.random.choice([f"N{space}C", f"NC{space}"])
        channels = x.shape[layout.index("C")]
        groups = self.random.choice([1, 1, *[n for n in (2, channels) if channels % n == 0]])
        window, strides = ([self.random.randint(1, most) for _ in space] for most in (3, 2))
        features = groups * self.extent(min(self.most_elements // x.size * channels, 65) // groups)
        x, y, bound = self.factors(x, (*window, channels // groups, features), math.prod(window) * channels)
        dilation = (
            self.random.choice(["lhs", "rhs", "rhs"]) + f"_dilation={[self.random.choice([1, 1, 2]) for _ in space]}"
        )
        padding = [(n, self.random.choice([n - 1, n])) for n in window]
        options = f"{dilation}, dimension_numbers={(layout, space + 'IO', layout)}, feature_group_count={groups}"
        return self.let(f"lax.conv_general_dilated({x}, {y}, {strides}, {padding}, {options})", bound, x, y)

    def pool(self, x):
        if not 0 < len(x.shape) < 5 or x.dtype != "float32":
            return None
        window = [min(self.random.choice([1, 1, 2, 3]), n) for n in x.shape]
        strides = [self.random.choice([1, n]) for n in window]
        x, start = self.summable(x, math.prod(window)), self.random.choice(["0.0, lax.add", "-np.inf, lax.max"])
        pool = (
            f"lambda x: lax.reduce_window(x, {start}, {window}, {strides}, '{self.random.choice(['SAME', 'VALID'])}')"
        )
        text = self.random.choice([f"({pool})({x})", f"jax.grad(lambda x: ({pool})(x).sum())({x})"])
        return self.let(text, x.bound * math.prod(window), x)

    def body(self, parameters, results):
        """Writes a function of new variables like `parameters`, which gives values like `results`."""
        inner = [self.variable(x.shape, x.dtype, x.bound) for x in parameters]
        name, outer = f"f{self.count}", list(self.visible)
        self.line(f"def {name}({', '.join(map(str, inner))}):")
        self.depth += 1
        self.visible += inner
        self.steps(self.random.randint(1, 5))
        own = self.visible[len(outer) :]
        values = []
        for like in results:
            same = [x for x in own if (x.shape, x.dtype) == (like.shape, like.dtype)]
            values.append(self.fit(self.random.choice([own[-1], *same[-2:], *same[-1:]]), like))
        self.line(f"return [{', '.join(map(str, values))}]")
        self.depth, self.visible = self.depth - 1, outer
        return name

    def bind(self, text, likes):
        results = [self.variable(x.shape, x.dtype, x.bound) for x in likes]
        self.line(f"[{', '.join(map(str, results))}] = {text}")
        self.visible += results[:-1]
        return results[-1]

    def loop(self, x):
        counts = [1, 2, 5, self.indices((), 3), *[n for n in self.counters() if n.bound <= 5] * 3]
        y, trips = self.random.choice(self.visible), self.random.choice(counts)
        name = self.body([Variable("", (), "int32", 5), y, x], [y, x])
        return self.bind(f"lax.fori_loop(jnp.int32(0), {trips}, lambda i, c: {name}(i, *c), [{y}, {x}])", [y, x])

    def scan(self, x):
        if not x.shape or x.shape[0] > 129:
            return None
        row = Variable("", x.shape[1:], x.dtype, x.bound)
        carry = self.like(row.shape, x.dtype)
        name = self.body([carry, row], [carry, row])
        return self.bind(f"lax.scan({name}, {carry}, {x}, reverse={self.random.random() < 0.3})", [carry, x])

    def batch(self, x):
        if not x.shape or x.shape[0] > 33:
            return None
        row = Variable("", x.shape[1:], x.dtype, x.bound)
        name = self.body([Variable("", (), "int32", SMALL + 1), row], [row])
        return self.bind(f"jax.vmap({name})({self.indices(x.shape[:1], SMALL)}, {x})", [x])

    def branch(self, x):
        index = self.random.choice([self.indices((), 1), *self.counters()])
        names = [self.body([x], [x]) for _ in range(self.random.randint(2, 3))]
        return self.bind(f"lax.switch({index}, [{', '.join(names)}], {x})", [x])


def _spell(ranges):
    return ", ".join(f"{part.start}:{part.stop}:{part.step}" for part in ranges)


def random_program(random):
    return Writer(random).program()
