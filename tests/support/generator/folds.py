"""Steps that reduce, accumulate or sort."""

import math

from support.generator import indexing
from support.generator.views import replaced
from support.generator.writer import step


def _without(shape, axes):
    return [n for axis, n in enumerate(shape) if axis not in axes]


@step(4, least_rank=1)
def reduce(w, x):
    axes = w.axes(x)
    shape = _without(x.shape, axes)
    if x.dtype == "bool":
        return w.let(f"{x}.{w.choice('any', 'all')}({axes})", x, shape=shape)
    x = w.real(x)
    names = ["sum", "sum", "sum", "max", "min"] + ["prod", "and", "or", "xor"] * x.is_integer
    return w.let(f"lax.reduce_{w.choice(*names)}({x}, {axes})", x, shape=shape)


@step(least_rank=1)
def find_extreme(w, x):
    x, axis = w.real(x), w.axis(x)
    text = f"lax.{w.choice('argmax', 'argmin')}({x}, {axis}, 'int32')"
    return w.let(text, shape=_without(x.shape, [axis]), dtype="int32")


@step(1.5, least_rank=1)
def normalise(w, x):
    x, axes = w.real(x), w.axes(x)
    if x.is_float and w.chance(0.3):
        return w.let(f"jax.nn.{w.choice('softmax', 'log_softmax')}({x}, {axes})", x)
    total = f"lax.expand_dims(lax.reduce_{w.choice('sum', 'max')}({x}, {axes}), {axes})"
    return w.let(f"lax.{w.choice('sub', 'mul', 'max')}({x}, {total})", x)


def _monoids(x):
    """The texts of identities and functions, for integers."""
    functions = [
        "first_nonzero",
        "lambda a, b: first_nonzero(*lax.optimization_barrier((b, a)))",
        "lambda a, b: a + b + a * b",
    ]
    return [
        (f"{x.dtype}(0)", text) for text in (*functions, "lambda a, b: lax.cond(a > b, lambda: a + b, lambda: b + a)")
    ]


@step(least_rank=1, not_under=["grad"])
def reduce_by_function(w, x):
    """An initial value that is no identity may be applied any number of times, so only max and min get one."""
    axes = tuple(sorted(w.axes(x)))
    if w.chance(0.3):
        x = w.real(x)
        initial, function = w.number(x.dtype), w.choice("lax.max", "lax.min")
    elif w.chance(0.4):
        # Within these limits no order of the steps overflows or underflows.
        x = w.cast(x, w.choice("float32", "bfloat16"))
        x = w.let(f"lax.clamp({x.dtype}(0.25), {x}, {x.dtype}(8))", x)
        initial, function = f"{x.dtype}(0)", "lambda a, b: lax.sqrt(a * a + b * b)"
    else:
        x = x if x.is_integer else w.cast(x, "int32")
        on_arrays = f"{x.dtype}(0)", "lambda a, b: lax.reduce_sum(jnp.stack([a, b]), (0,))"
        initial, function = w.choice(*_monoids(x), *[on_arrays] * 2 * (x.size <= 64))
    return w.let(f"lax.reduce({x}, {initial}, {function}, {axes})", x, shape=_without(x.shape, axes))


@step(0.5, least_rank=1, not_under=["grad"])
def reduce_a_pair(w, x):
    """The second function composes the maps t -> a * t + b, and so is not commutative."""
    x, axes = x if x.is_integer else w.cast(x, "int32"), tuple(sorted(w.axes(x)))
    first, function = w.choice(
        (0, "lambda p, q: (p[0] + q[0], p[1] | q[1])"), (1, "lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1])")
    )
    text = f"lax.reduce(({x}, {w.like(*x.type)}), ({x.dtype}({first}), {x.dtype}(0)), {function}, {axes})"
    return w.let_all(text, [(_without(x.shape, axes), x.dtype)] * 2)


@step(1.5, least_rank=1)
def cumulative(w, x):
    x = w.real(x)
    names = ["cumsum", "cumsum"] + ["cummax", "cummin"] * ("grad" not in w.transforms) + ["cumprod"] * x.is_integer
    names += ["cumlogsumexp"] * (x.dtype == "float32" and not w.transforms)
    return w.let(f"lax.{w.choice(*names)}({x}, {w.axis(x)}, {w.chance(0.4)})", x)


@step(0.5, least_rank=1, not_under=["grad"])
def running_fold(w, x):
    x, axis = x if x.is_integer else w.cast(x, "int32"), w.axis(x)
    ones, reach = (1,) * x.rank, x.shape[axis] - 1
    if x.size * reach > 20_000:
        return None
    reach += w.choice(0, 0, 0, 1, -min(reach, 1))
    padding = replaced(((0, 0),) * x.rank, axis, w.choice((reach, 0), (0, reach)))
    initial, function = w.choice(*_monoids(x))
    window = replaced(ones, axis, reach + 1)
    return w.let(f"lax.reduce_window({x}, {initial}, {function}, {window}, {ones}, {padding})", x)


@step(1.2, least_rank=1)
def pool(w, x):
    x, axes = w.floating(x), w.axes(x)[:2]
    window = [min(w.choice(2, 2, 3, 5), n) if axis in axes else 1 for axis, n in enumerate(x.shape)]
    strides = [w.choice(1, n, min(n, 2)) for n in window]
    padding = [(w.random.randrange(n), w.random.randrange(n)) for n in window]
    if (n := min(x.shape)) <= 3 and w.chance(0.5):
        # Its ends hold padding wherever it stands.
        window[x.shape.index(n)], padding[x.shape.index(n)] = 2 * n + 1, (n, n + w.choice(0, 1))
    shape = [(n + sum(pads) - size) // by + 1 for n, pads, size, by in zip(x.shape, padding, window, strides)]
    start = w.choice("0.0, lax.add", "-inf, lax.max", "-inf, lax.max", "inf, lax.min")
    function = f"lambda x: lax.reduce_window(x, {start}, {window}, {strides}, {padding})"
    if "grad" in w.transforms or w.chance(0.5):
        return w.let(f"({function})({x})", x, shape=shape)
    return w.let(f"jax.vjp({function}, {x})[1]({w.like(shape, x.dtype)})[0]", x)


@step(1.2, least_rank=1)
def sort(w, x):
    x, axis = w.real(x), w.axis(x)
    if x.shape[axis] > 300 or w.depth and x.shape[axis] > 33:
        return None
    if w.chance(0.4):
        return w.let(f"lax.sort({x}, {axis})", x)
    other = w.choice(w.like(*x.type), w.let(f"lax.broadcasted_iota('int32', {x.shape}, {w.axis(x)})", x, dtype="int32"))
    return w.let_all(f"lax.sort([{x}, {other}], {axis}, num_keys={w.choice(1, 2)})", [x.type, other.type])


@step(0.5, least_rank=1)
def top_k(w, x):
    x, count = w.real(x), w.random.randint(1, min(x.shape[-1], 9))
    is_approximate = x.dtype == "float32" and not w.transforms and w.chance(0.3)
    name, shape = w.choice("approx_max_k", "approx_min_k") if is_approximate else "top_k", (*x.shape[:-1], count)
    return w.let_all(f"lax.{name}({x}, {count})", [(shape, x.dtype), (shape, "int32")])


@step(0.4, least_rank=1, not_under=["grad", "vmap"])
def scatter_by_function(w, x):
    x = w.fit(x, (min(x.size, 40),), "int32")
    at = indexing.indices(w, (w.extent(12),), x.size)
    function = w.choice("lambda a: a * 2 + 1", "lambda a: lax.reduce_sum(jnp.stack([a, a]), (0,))")
    return w.let(f"{x}.at[{at}].apply({function})", x)


@step(0.5, least_rank=1)
def fourier(w, x):
    if x.rank > 1 and w.choice(False, False, True):
        x = w.cast(x, "complex64")
        return w.let(f"jnp.fft.{w.choice('fft', 'ifft')}({x}, axis={w.choice(0, x.rank - 2)})", x)
    count = w.choice(1, 1, min(2, x.rank))
    lengths, kind = x.shape[-count:], w.choice("FFT", "IFFT", "RFFT", "IRFFT")
    x = w.cast(x, "float32" if kind == "RFFT" else "complex64")
    last = {"RFFT": lengths[-1] // 2 + 1, "IRFFT": max(2 * lengths[-1] - w.choice(1, 2), 1)}.get(kind, lengths[-1])
    lengths = (*lengths[:-1], last) if kind == "IRFFT" else lengths
    text, dtype = f"lax.fft({x}, lax.FftType.{kind}, {lengths})", "float32" if kind == "IRFFT" else "complex64"
    return w.let(text, shape=(*x.shape[:-1], last), dtype=dtype) if math.prod(lengths) > 1 else None
