"""Seeded programs for sweep.py: one to three steps of jax.numpy on an array of some type and awkward shape."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import numpy as np
from jax import lax

TYPES = ["float32"] * 5 + ["float64"] * 5 + ["complex64", "complex128", "int32", "int64", "bfloat16", "uint8"]
EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17, 27, 31, 32, 50, 64, 100, 127, 128, 200, 257, 500, 1000, 1024]
# Below the first, a call's own cost hides the program's. No value of a chain may be larger than the last.
LEAST_ELEMENTS, MOST_ELEMENTS, MOST_MADE = 10_000, 1_000_000, 4_000_000
NAMES = {"jax": jax, "jnp": jnp, "jsp": jsp, "lax": lax}


@dataclass(frozen=True)
class Draw:
    text: str
    function: Callable[..., Any]
    arguments: list[np.ndarray]


@dataclass
class Chain:
    """A step gives an expression in `x`, which has this shape and type, or None if it takes no such array."""

    random: random.Random
    shape: Sequence[int]
    dtype: np.dtype
    arguments: list[np.ndarray] = field(default_factory=list)

    def pick(self, *options: Any) -> Any:
        return self.random.choice(options)

    def axis(self) -> int:
        return self.random.randrange(len(self.shape))

    @property
    def kind(self) -> str:
        return "f" if jnp.issubdtype(self.dtype, jnp.floating) else self.dtype.kind.replace("u", "i")

    def argument(self, array: np.ndarray) -> str:
        self.arguments.append(array)
        return f"a{len(self.arguments) - 1}"

    def array(self, shape: Sequence[int]) -> str:
        rng = np.random.default_rng(len(self.arguments))
        if self.kind in "ib":
            return self.argument(rng.integers(1, 100, shape).astype(self.dtype))
        real = rng.standard_normal(shape, np.float32)
        return self.argument((real + 1j * np.roll(real, 1) if self.kind == "c" else real).astype(self.dtype))

    def indices(self, shape: Sequence[int], extent: int) -> str:
        drawn = np.random.default_rng(len(self.arguments)).integers(extent, size=shape, dtype=np.int32)
        return self.argument(np.sort(drawn) if self.pick(0, 0, 1) else drawn)


def unary(c: Chain) -> str | None:
    if c.kind == "i":
        return c.pick("x // 7", "x % 10", "x * x", "x >> 2", "lax.population_count(x)", "x.astype('float32')", "x**3")
    names = "exp log sin cos tanh sqrt abs log1p expm1 tan arctan sinh sign square reciprocal".split()
    if c.kind == "c":
        return c.pick(*[f"jnp.{name}(x)" for name in (*names, "angle", "conj")], "x**3")
    special = [f"jsp.special.{name}(x)" for name in "erf erfc gammaln digamma expit i0e".split()]
    others = ["jax.nn.gelu(x)", "jax.nn.softplus(x)", "jnp.round(x)", "jnp.sin(1e5 * x)", "abs(x) ** 1.7"]
    return c.pick(*[f"jnp.{name}(x)" for name in (*names, "arcsinh", "cbrt")], *special, *others, "x.astype('int32')")


def binary(c: Chain) -> str | None:
    names = "add multiply subtract".split() + ["divide"] * (c.kind != "i")
    names += "maximum remainder floor_divide".split() * (c.kind != "c")
    names += "arctan2 hypot logaddexp".split() * (c.kind == "f")
    return f"jnp.{c.pick(*names)}(x, {c.array([c.pick(n, n, 1) for n in c.shape])})"


def reduction(c: Chain) -> str | None:
    names = "jnp.sum jnp.sum jnp.mean jnp.var jnp.prod jnp.cumsum jnp.linalg.norm".split()
    names += "jnp.max jnp.argmin jnp.any lax.cummax".split() * (c.kind != "c")
    names += "jax.nn.softmax jax.nn.logsumexp jnp.nanmean jax.nn.standardize".split() * (c.kind == "f")
    return f"{c.pick(*names)}(x, axis={c.axis()})"


def view(c: Chain) -> str | None:
    axis, rank = c.axis(), len(c.shape)
    before = ":, " * axis
    return c.pick(
        f"x.transpose({c.random.sample(range(rank), rank)})",
        f"jnp.flip(x, {axis})",
        f"jnp.roll(x, {c.pick(1, -2, 5)}, {axis})",
        f"x[{before}::{c.pick(2, 3)}]",
        f"jnp.diff(x, axis={axis})",
        f"jnp.pad(x, {[(1, 2) if k == axis else (0, 0) for k in range(rank)]}, {c.pick('constant', 'edge', 'wrap')!r})",
        f"jnp.repeat(x, {c.pick(2, 3)}, {axis})",
        f"jnp.{c.pick('stack', 'concatenate')}([x, x * 2, x + 1], {axis})",
        f"x.at[{before}1:-1].add(x[{before}2:])",
        f"x.reshape({c.shape[::-1]})",
        "jnp.tril(x)",
    )


def indexed(c: Chain) -> str | None:
    axis = c.axis()
    extent, before = c.shape[axis], ":, " * axis
    match c.pick("take", "take", "along", "add", "add", "set"):
        case "take":
            return f"x[{before}{c.indices([c.pick(extent // 2 + 1, extent, 3 * extent)], extent)}]"
        case "along":
            return f"jnp.take_along_axis(x, {c.indices(c.shape, extent)}, {axis})"
        case method:
            bins = c.pick(extent // 10 + 1, extent, 2 * extent)
            shape = [bins if k == axis else n for k, n in enumerate(c.shape)]
            return f"jnp.zeros({shape}, x.dtype).at[{before}{c.indices([extent], bins)}].{method}(x)"


def product(c: Chain) -> str | None:
    axis, columns = c.axis(), c.pick(1, 1, 2, 3, 4, 7, 16, 33, 100)
    depth = c.shape[axis]
    if depth * columns > MOST_ELEMENTS:
        return None
    if len(c.shape) > 2 and c.pick(0, 1) and math.prod(c.shape) // c.shape[-2] * columns <= MOST_ELEMENTS:
        return f"x @ {c.array([*c.shape[:-2], c.shape[-1], columns])}"
    side = c.pick(0, 1)
    other = c.array([columns, depth] if side else [depth, columns])
    return c.pick(f"jnp.tensordot(x, {other}, ({axis}, {side}))", f"jnp.tensordot({other}, x, ({side}, {axis}))")


def windowed(c: Chain) -> str | None:
    if c.kind != "f":
        return None
    size, rank = c.pick(2, 3, 5, 9), len(c.shape)
    window = [size if k == c.axis() or (k == rank - 1 and c.pick(0, 1)) else 1 for k in range(rank)]
    if c.pick(0, 1):
        fold = c.pick("0.0, lax.add", "-jnp.inf, lax.max")
        return f"lax.reduce_window(x, {fold}, {window}, {c.pick(window, [1] * rank)}, 'SAME')"
    return f"jnp.apply_along_axis(jnp.convolve, {c.axis()}, x, {c.array([size])}, 'same')"


def ordering(c: Chain) -> str | None:
    if c.kind == "c" or math.prod(c.shape) > MOST_ELEMENTS // 10:
        return None
    if c.pick(0, 0, 0, 1):
        return f"jnp.searchsorted(jnp.sort({c.array([c.pick(10, 1000)])}), x)"
    top = f"lax.top_k(x, {min(c.pick(1, 3, 10), c.shape[-1])})[0]"
    return c.pick(*[f"jnp.{name}(x, {c.axis()})" for name in ("sort", "argsort", "median")], top)


def fourier(c: Chain) -> str | None:
    if c.dtype.name not in ("float32", "float64", "complex64", "complex128"):
        return None
    name = c.pick("fft", "ifft", "rfft" if c.kind == "f" else "irfft")
    return f"jnp.fft.{name}2(x)" if len(c.shape) > 1 and c.pick(0, 1) else f"jnp.fft.{name}(x, axis={c.axis()})"


def linear_algebra(c: Chain) -> str | None:
    """On square matrices made of the elements."""
    if c.dtype.name not in ("float32", "float64", "complex64", "complex128"):
        return None
    n = c.pick(2, 3, 4, 6, 10, 16, 27, 50, 100, 200)
    if not (count := min(math.prod(c.shape), MOST_ELEMENTS // 10) // n**2):
        return None
    a = f"(x.ravel()[:{count * n * n}].reshape({count}, {n}, {n}) / {n} + 9 * jnp.eye({n}, dtype=x.dtype))"
    if c.pick(0, 0, 1):
        return f"{c.pick('jnp.linalg.solve', 'jsp.linalg.solve_triangular')}({a}, {c.array([count, n, c.pick(1, 5)])})"
    calls = "cholesky({}) inv({}) det({}) qr({})[0] eigvalsh({}) eigh({})[1] svdvals({})".split()
    return "jnp.linalg." + c.pick(*calls).format(a)


def recurrence(c: Chain) -> str | None:
    if c.kind != "f":
        return None
    scan = "lax.scan(lambda h, y: (jnp.tanh(h / 2 + y),) * 2, x[0], x)[1]"
    tree = f"lax.associative_scan(jnp.maximum, x, axis={c.axis()})"
    loop = f"lax.fori_loop(0, 10, lambda _, y: (y + jnp.roll(y, 1, {c.axis()})) / 2, x)"
    return c.pick(scan, tree, loop, "x + jax.random.normal(jax.random.key(0), x.shape, x.dtype)")


STEPS = [unary, binary, reduction, view, indexed] * 3 + [product] * 3 + [windowed, ordering, fourier]
STEPS += [linear_algebra, recurrence]


def _shape(rng: random.Random) -> list[int]:
    size = math.exp(rng.uniform(math.log(LEAST_ELEMENTS), math.log(MOST_ELEMENTS)))
    shape: list[int] = []
    for _ in range(rng.choice([0, 1, 1, 1, 2, 2, 3])):
        shape.append(rng.choice([n for n in EXTENTS if n * math.prod(shape) <= size]))
    shape.append(int(size // math.prod(shape)))
    return rng.sample(shape, len(shape))


def _function(lines: Sequence[str], count: int) -> Callable[..., Any]:
    """`x` is the first of so many arguments."""
    names = dict(NAMES)
    exec(f"def f({', '.join(f'a{k}' for k in range(count))}): x = a0; {'; '.join(lines)}; return x", names)
    return names["f"]


def draw(seed: int) -> Draw:
    """Steps that JAX refuses, or whose result is empty or very large, are drawn again."""
    rng = random.Random(seed)
    chain = Chain(rng, _shape(rng), jnp.dtype(rng.choice(TYPES)))
    chain.array(chain.shape)
    lines, wanted = [], rng.choice([1, 1, 2, 3])
    while len(lines) < wanted and math.prod(chain.shape) >= LEAST_ELEMENTS // 10:
        count = len(chain.arguments)
        if text := rng.choice(STEPS)(chain):
            try:
                result = jax.eval_shape(_function([*lines, f"x = {text}"], len(chain.arguments)), *chain.arguments)
            except (TypeError, ValueError):
                result = None
            if result is not None and 0 < result.size <= MOST_MADE:
                lines.append(f"x = {text}")
                chain.shape, chain.dtype = list(result.shape), result.dtype
                continue
        del chain.arguments[count:]
    types = ", ".join(f"{x.dtype.name}{list(x.shape)}" for x in chain.arguments)
    return Draw(f"{types}: {'; '.join(lines)}", _function(lines, len(chain.arguments)), chain.arguments)
