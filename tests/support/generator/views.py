"""Steps that rearrange elements in a way that is known when compiling."""

from support.generator.writer import EXTENTS, step


def replaced(shape, axis, extent):
    return (*shape[:axis], extent, *shape[axis + 1 :])


@step(2, least_rank=2)
def transpose(w, x):
    order = w.shuffled(range(x.rank))
    return w.let(f"lax.transpose({x}, {order})", x, shape=[x.shape[axis] for axis in order])


@step(2)
def reshape(w, x):
    shape, rest = [], x.size
    if w.chance(0.25):
        shape = [n for n in x.shape if n > 1]
        shape.insert(w.random.randint(0, len(shape)), 1)
    else:
        for _ in range(w.random.randint(0, 3)):
            shape.append(w.choice(*[n for n in (*EXTENTS, *x.shape) if rest % n == 0]))
            rest //= shape[-1]
        shape = w.shuffled([*shape, rest])
    return w.let(f"lax.reshape({x}, {shape})", x, shape=shape)


def ranges(w, x):
    starts = [w.choice(0, 0, min(1, n - 1), w.random.randrange(n)) for n in x.shape]
    stops = [w.choice(n, n, max(n - 1, a + 1), w.random.randint(a + 1, n)) for a, n in zip(starts, x.shape)]
    return [range(a, b, w.choice(1, 1, 1, 1, 2, 3)) for a, b in zip(starts, stops)]


def sliced(w, x, parts):
    bounds = [[getattr(part, name) for part in parts] for name in ("start", "stop", "step")]
    return w.let("lax.slice({}, {}, {}, {})".format(x, *bounds), x, shape=list(map(len, parts)))


@step(2.5, least_rank=1)
def take_slice(w, x):
    return sliced(w, x, ranges(w, x))


@step(1.5)
def broadcast(w, x):
    axis, room = w.random.randint(0, x.rank), w.most_elements // x.size
    shape = [w.extent(min(room, 5)) if n == 1 else n for n in x.shape]
    shape.insert(axis, w.extent(room))
    kept = [other for other in range(len(shape)) if other != axis]
    return w.let(f"lax.broadcast_in_dim({x}, {shape}, {kept})", x, shape=shape)


@step(1.2, least_rank=1)
def pad(w, x):
    edges = (0, 0, 0, 1, 2, 5) if w.chance(0.85) else (0,)
    widths = [(w.choice(*edges, -(n // 2)), w.choice(*edges), w.choice(*edges[:5])) for n in x.shape]
    shape = [low + n + (n - 1) * gap + high for n, (low, high, gap) in zip(x.shape, widths)]
    fill = w.number(x.dtype) if w.chance(0.7) else w.like((), x.dtype)
    return w.let(f"lax.pad({x}, {fill}, {widths})", x, shape=shape)


@step(1.5, least_rank=1)
def concatenate(w, x):
    axis, parts = w.axis(x), [x]
    for _ in range(w.choice(1, 1, 2, 3, 3, 10, 20) if x.size < 500 else 1):
        shape = replaced(x.shape, axis, w.choice(x.shape[axis], x.shape[axis], 1, 3, 0))
        parts.append(w.like(shape, x.dtype) if len(parts) < 5 else w.choice(*parts))
    shape = replaced(x.shape, axis, sum(part.shape[axis] for part in parts))
    return w.let(f"lax.concatenate({w.shuffled(parts)}, {axis})", x, shape=shape)


@step(0.7, least_rank=1)
def cut_and_join(w, x):
    """Cuts may give empty parts, and the parts may change places."""
    axis = w.axis(x)
    cuts = [0, *sorted(w.random.randint(0, x.shape[axis]) for _ in range(w.choice(1, 2))), x.shape[axis]]
    parts = [sliced(w, x, replaced(tuple(map(range, x.shape)), axis, range(*span))) for span in zip(cuts, cuts[1:])]
    return w.let(f"lax.concatenate({w.shuffled(parts)}, {axis})", x)


@step(1.5, least_rank=1)
def reverse(w, x):
    return w.let(w.choice(f"lax.rev({x}, {w.axes(x)})", f"jnp.roll({x}, {w.choice(-3, -1, 1, 2)}, {w.axis(x)})"), x)


@step()
def chain_of_views(w, x):
    views = w.choice(
        [reshape, transpose], [reshape, transpose, reverse], [take_slice, pad, reverse, transpose, broadcast]
    )
    for _ in range(w.choice(2, 3, 4, 8, 24)):
        found = w.choice(*views)(w, x) if x.rank else reshape(w, x)
        x = found if found.size <= 4 * w.most_elements and found.rank <= 6 else x
    return x


@step(0.5, least_rank=1)
def grow(w, x):
    """Appends again and again. The states on the way may have other readers."""
    axis, states = w.axis(x), [x]
    for _ in range(w.choice(2, 3, 7)):
        source = w.choice(x, *states)
        spans = [range(n) for n in source.shape]
        piece = w.let(f"lax.rev({source}, [{axis}])", source)
        piece = sliced(w, piece, replaced(spans, axis, range(min(w.choice(1, 2), source.shape[axis]))))
        shape = replaced(x.shape, axis, x.shape[axis] + piece.shape[axis])
        states.append(x := w.let(f"lax.concatenate([{x}, {piece}], {axis})", x, shape=shape))
    w.visible.append(w.choice(*states))
    return x
