"""Steps that read and write at indices. What an update writes often comes from the array that it updates."""

import math

from support.generator import arithmetic, views
from support.generator.writer import INTEGERS, step


def indices(w, shape, extent):
    """Data, some of it out of range, or else integers that the program has computed."""
    known = [x for x in w.visible if x.is_integer and x.shape == tuple(shape)]
    if known and w.chance(0.7):
        x = w.choice(*known[-3:])
        number = f"{x.dtype}({min(extent, 127)})"
        texts = ["{0}"] * 5 + ["lax.rem({0}, {1})", "{0} % {1}", "lax.min({0}, {1})", "{1} - {0}", "{0} * 2", "{0} + 1"]
        return x if (text := w.choice(*texts)) == "{0}" else w.let(text.format(x, number), x)
    dtype = w.dtype(INTEGERS) if extent < 100 and w.chance(0.3) else "int32"
    return w.input(shape, dtype, w.choice("indices", "distinct indices"), extent)


def _wide_indices(w, shape, extent):
    """NumPy's way of indexing adds the extent, which a narrow type cannot hold."""
    found = indices(w, shape, extent)
    return found if extent < 100 else w.cast(found, "int32")


def _subscript(w, x):
    """The text that indexes neighbouring axes by arrays, and the shape that it gives."""
    axis, room = w.axis(x), w.most_elements // x.size
    count = w.choice(1, 1, min(2, x.rank - axis))
    room *= math.prod(x.shape[axis : axis + count])
    shape = w.choice((), x.shape[axis : axis + 1], x.shape[axis : axis + 1], (w.extent(4 * room),), (w.extent(room), 2))
    arrays = [_wide_indices(w, shape, extent) for extent in x.shape[axis : axis + count]]
    return ", ".join([":"] * axis + list(map(str, arrays))), (*x.shape[:axis], *shape, *x.shape[axis + count :])


def _update_for(w, x, shape):
    """Other data, or elements of `x` itself, maybe after some arithmetic."""
    if w.chance(0.35):
        return w.like(shape, x.dtype)
    if tuple(shape) == x.shape and w.chance(0.4):
        return x
    if len(shape) == x.rank and all(n <= extent for n, extent in zip(shape, x.shape)) and tuple(shape) != x.shape:
        firsts = [w.choice(0, extent - n, w.random.randint(0, extent - n)) for n, extent in zip(shape, x.shape)]
        part = views.sliced(w, x, [range(first, first + n) for first, n in zip(firsts, shape)])
    else:
        part = w.fit(x, shape, x.dtype)
    for _ in range(w.choice(0, 0, 1, 1, 2)):
        if w.chance(0.4) and (part.is_float or part.is_integer):
            other = w.choice(arithmetic.long_formula, arithmetic.binary)(w, w.like(*part.type))
            part = w.let("lax.add({}, {})".format(*w.shuffled([part, other])), part)
        else:
            part = w.choice(arithmetic.unary, arithmetic.binary, *[views.reverse] * bool(shape))(w, part)
    return w.cast(part, x.dtype)


@step(1.5, least_rank=1)
def gather(w, x):
    if w.chance(0.3):
        axis = w.axis(x)
        at = _wide_indices(w, views.replaced(x.shape, axis, w.choice(1, 3)), x.shape[axis])
        return w.let(f"jnp.take_along_axis({x}, {at}, {axis}, mode='clip')", x, shape=at.shape)
    text, shape = _subscript(w, x)
    return w.let(f"{x}.at[{text}].get(mode={w.choice('clip', 'clip', 'fill')!r})", x, shape=shape)


@step(2.5, least_rank=1)
def scatter(w, x):
    x = w.real(x)
    if w.chance(0.65):
        text, shape = _subscript(w, x)
    else:
        parts = views.ranges(w, x)
        text, shape = ", ".join(f"{r.start}:{r.stop}:{r.step}" for r in parts), tuple(map(len, parts))
    methods = ["set", "set", "add", "add", "subtract"] + ["max", "min"] * ("grad" not in w.transforms)
    method = w.choice(*methods, *["multiply"] * x.is_integer)
    return w.let(f"{x}.at[{text}].{method}({_update_for(w, x, shape)}, mode={w.choice('drop', 'clip')!r})", x)


@step(0.3, least_rank=1)
def descend_on_rows(w, x):
    """A step along the gradient of a lookup, or a near miss of one."""
    x = w.cast(x, "float32")
    text, shape = _subscript(w, x)
    gradient = f"jnp.zeros_like({x}).at[{text}].add({_update_for(w, x, shape)}, mode='drop')"
    forms = ["{0} - 0.5 * {1}", "{0} + {1} * -2", "{0} - {1}", "-{1} / 4 + {0}", "{0} + 0.5 * {1}", "{1} - {0}"]
    return w.let(w.choice(*forms).format(x, gradient), x)


@step(0.5, least_rank=1)
def histogram(w, x):
    x = w.real(x)
    bins = w.like((w.choice(1, 2, 5, 9), *x.shape[1:]), x.dtype)
    method = w.choice("add", "add", *["max"] * ("grad" not in w.transforms))
    return w.let(f"{bins}.at[{_wide_indices(w, x.shape[:1], bins.shape[0])}].{method}({x})", bins)


@step(0.5, least_rank=1)
def shared_lookup(w, x):
    """What vmap makes of a lookup in a table, and of its gradient."""
    x = w.real(x)
    table = w.fit(x, (w.choice(2, 3, 4, 9), w.extent(17)), x.dtype)
    at = _wide_indices(w, (w.extent(130),), table.shape[1])
    found = w.let(f"{table}.at[:, {at}].get(mode='clip')", x, shape=(table.shape[0], at.size))
    return found if w.chance(0.4) else w.let(f"{table}.at[:, {at}].add({found})", table)


@step(0.5, least_rank=2)
def update_each_row(w, x):
    x = w.real(x)
    at, update = _wide_indices(w, x.shape[:1], x.shape[1]), _update_for(w, x, (x.shape[0], *x.shape[2:]))
    return w.let(f"jax.vmap(lambda row, i, u: row.at[i].{w.choice('set', 'add')}(u))({x}, {at}, {update})", x)


def _window(w, x):
    sizes = [w.choice(n, n, 1, max(n - 1, 1), w.random.randint(1, n)) for n in x.shape]
    dtype = (first := indices(w, (), x.shape[0])).dtype
    dtype = dtype if max(x.shape) < 100 else "int32"
    others = [w.number(dtype) if w.chance(0.4) else w.cast(indices(w, (), n), dtype) for n in x.shape[1:]]
    return sizes, f"[{', '.join(map(str, w.shuffled([w.cast(first, dtype), *others])))}]"


@step(1.5, least_rank=1)
def dynamic_slice(w, x):
    sizes, starts = _window(w, x)
    return w.let(f"lax.dynamic_slice({x}, {starts}, {sizes})", x, shape=sizes)


@step(2.5, least_rank=1)
def dynamic_update(w, x):
    """Further steps on the same window, or on one that is nearly the same, are where passes take short cuts."""
    old, (sizes, starts) = x, _window(w, x)
    for _ in range(w.choice(1, 1, 2, 3)):
        if w.chance(0.3):
            update = w.let(f"lax.dynamic_slice({w.choice(x, old)}, {starts}, {sizes})", x, shape=sizes)
            update = w.cast(arithmetic.binary(w, update), x.dtype) if w.chance(0.6) else update
        else:
            update = _update_for(w, w.choice(x, old), sizes)
        x = w.let(f"lax.dynamic_update_slice({x}, {update}, {starts})", x)
        starts = _window(w, x)[1] if w.chance(0.3) else starts
    if w.chance(0.2):
        predicate = w.choice(w.like((), "bool"), arithmetic.mask(w, old))
        return w.let("lax.select({}, {}, {})".format(predicate, *w.shuffled([x, old])), x)
    return x


@step(0.3)
def look_up_position(w, x):
    extent, at = w.extent(100), indices(w, (), 5)
    return w.let(f"lax.dynamic_slice(lax.iota('int32', {extent}), [{at} % 3], [1])[0]", shape=(), dtype="int32")


@step(0.3)
def set_into_fill(w, x):
    """The start may lie outside, and the update may or may not be most of the array."""
    shape = tuple(n + w.choice(0, 0, 1, 2) for n in x.shape)
    starts = [w.choice(0, 1, 1, 5) for _ in shape]
    fill = f"jnp.full({shape}, {w.choice(0, 1)}, {x}.dtype)"
    return w.let(f"lax.dynamic_update_slice({fill}, {x}, {starts})", x, shape=shape)
