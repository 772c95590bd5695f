"""Steps that hold other steps: loops, branches and JAX's transformations. Every loop ends, whatever its data."""

import numpy as np

from support.generator import arithmetic, indexing, products, views
from support.generator.writer import INTEGERS, step


def _others(w):
    return [w.choice(*w.visible) for _ in range(w.choice(0, 1, 1, 2))]


def _trips(w, dtype):
    """A narrow counter often gets about as many trips as it has values."""
    if "8" in dtype and not w.depth and w.chance(0.4):
        return np.iinfo(dtype).max + w.choice(0, 1, 5, 5, 5)
    return w.choice(0, 1, 2, 3, 4, 5, 5, 6, 8, 9, 12)


def _read_row(w, counter, trips, shape, dtype):
    """A row of a table that has one for each trip."""
    table = w.input((max(trips, 1), *shape), dtype)
    at = w.choice(counter, counter, counter, indexing.indices(w, (), trips))
    wraps = trips < 100 and w.chance(0.5)
    text = f"lax.dynamic_index_in_dim({table}, {at}, keepdims=False, allow_negative_indices={wraps})"
    return w.let(text, shape=shape, dtype=dtype)


@step(3, nests=True)
def counted_loop(w, x):
    """It has a counter of its own, reads rows of tables, and carries states, running sums and tables that it fills."""
    dtype = w.dtype(INTEGERS + ["uint8", "int8"] * 2)
    trips = _trips(w, dtype)
    first, stride = w.choice(*[(0, 1)] * 5, (trips - 1, -1), (trips - 1, -1), (1, 1), (120, 3), (0, 2))
    number = lambda n: f"{dtype}({np.array(n).astype(dtype)})"
    x = w.fit(x, (w.extent(33),), x.dtype) if trips > 100 else x
    states, most = [x] if trips > 100 else [*_others(w), x], w.most_elements
    w.most_elements = min(most, 300) if trips > 100 else most
    with w.defining([((), dtype), *[y.type for y in states]]) as body:
        counter, start = body.parameters[0], len(w.visible) - len(states)
        w.depth += trips > 100
        # The backward pass of a recurrent network adds up products of rows.
        sums_products, depth = w.chance(0.35), w.extent(8)
        if sums_products:
            rows = [_read_row(w, counter, trips, (depth, w.choice(8, 16, 17)), "float32") for _ in range(2)]
            w.visible += [*rows, products.matrix_product(w, *rows)]
        for _ in range(0 if sums_products else w.choice(0, 1, 2)):
            shape = w.choice((), (w.extent(17),), (depth, w.extent(17)))
            w.visible.append(_read_row(w, counter, trips, shape, w.choice(x.dtype, "float32")))
        w.steps(w.choice(0, 0, 0, 1) if sums_products else w.choice(1, 1, 2, 3))
        own = w.visible[start:]
        body.results = [w.let(f"lax.add({counter}, {number(stride)})", counter)]
        body.results += [w.result(y.type, own[: -1 if sums_products else None]) for y in states]
        blanks = []
        for y in [w.real(own[-1]), w.real(w.choice(*own))][: w.choice(sums_products, 1, 1, 1, 2)]:
            is_sum = w.chance(0.9 if sums_products else 0.4) or not trips
            carry = w.variable(y.shape if is_sum else (trips + w.choice(0, 0, 0, 1), *y.shape), y.dtype)
            write = f"lax.dynamic_update_index_in_dim({carry}, {y}, {counter}, 0, allow_negative_indices=False)"
            body.parameters.append(carry)
            body.results.append(w.let(f"lax.add({carry}, {y})" if is_sum else write, carry))
            blanks.append(f"lax.full({carry.shape}, {w.choice(f'{y.dtype}(0)', w.number(y.dtype))})")
        w.depth -= trips > 100
    w.most_elements = most
    carries = f"[{', '.join(map(str, [number(first), *states, *blanks]))}]"
    text = f"lax.scan(lambda c, _: ({body.name}(*c), None), {carries}, length={trips})[0]"
    last = first + trips * stride
    if "grad" not in w.transforms and np.iinfo(dtype).min <= min(first, last) and w.chance(0.4):
        if max(first, last) <= np.iinfo(dtype).max:
            test = f"c[0] {w.choice('!=', '<' if stride > 0 else '>')} {number(last)}"
            test = w.choice(test, f"c[0] {'<=' if stride > 0 else '>='} {number(last - stride)}") if trips else test
            text = f"lax.while_loop(lambda c: {test}, lambda c: {body.name}(*c), {carries})"
    return w.let_all(text, [y.type for y in body.results])


@step(0.6, nests=True, least_rank=1)
def fill_columns(w, x):
    """Each trip reads a column of an array, may multiply by the array, and writes a column, as GMRES does."""
    x, axis, count = w.real(x), w.choice(x.rank, x.rank, w.axis(x)), w.choice(2, 3, 5)
    whole = (*x.shape[:axis], count, *x.shape[axis:]), x.dtype
    others = [k for k in range(x.rank + 1) if k != axis]
    blank = f"lax.dynamic_update_index_in_dim(lax.full({whole[0]}, {x.dtype}(0)), {x}, 0, {axis})"
    first = w.choice(blank, blank, blank, w.input(*whole))
    with w.defining([((), "int32"), whole, x.type]) as body:
        trip, array, previous = body.parameters
        if w.chance(0.8):
            w.visible.remove(array)
        w.visible.append(column := w.let(f"lax.dynamic_index_in_dim({array}, {trip}, {axis}, False)", x))
        if w.chance(0.6):
            weights = f"lax.dot_general({array}, {previous}, (({others}, {list(range(x.rank))}), ((), ())))"
            product = f"lax.dot_general({array}, {weights}, (([{axis}], [0]), ((), ())))"
            text = w.choice(product, f"lax.cond({trip} % 2 == 0, lambda: {product}, lambda: {column})")
            w.visible.append(w.let(f"{column} - {text}", x))
        w.steps(w.choice(0, 1, 2))
        new = w.result(x.type, w.visible[-1:])
        written = w.let(f"lax.dynamic_update_index_in_dim({array}, {new}, {trip} + 1, {axis})", array)
        body.results = [written, w.choice(column, new)]
    trips = f"jnp.arange({w.choice(2, 4, 5)}, dtype=int32)"
    text = f"lax.scan(lambda c, i: ({body.name}(i, *c), None), [{first}, {x}], {trips})[0]"
    if w.chance(0.2):
        return w.let_all(text, [whole, x.type])
    read = w.choice(f"lax.index_in_dim(a, 1, {axis}, False)", f"lax.reduce_max(a, [{axis}])")
    return w.let_all(f"(lambda a, y: [y, {read}])(*{text})", [x.type, x.type])


@step(1.2, nests=True)
def repeated_block(w, x):
    """One jitted function, called several times in a row."""
    states = [*_others(w)[:1], x]
    types = [y.type for y in states]
    block = w.define(types, types)
    calls = "c"
    for _ in range(w.choice(2, 3)):
        calls = f"f(*{calls})"
    return w.let_all(f"(lambda f, c: {calls})(jax.jit({block}), [{', '.join(map(str, states))}])", types)


@step(1.5, nests=True, least_rank=1)
def scan(w, x):
    if x.shape[0] > 17:
        x = views.sliced(w, x, [range(w.extent(17)), *map(range, x.shape[1:])])
    row, carry = (x.shape[1:], x.dtype), w.choice(w.like(x.shape[1:], x.dtype), w.choice(*w.visible))
    body = w.define([carry.type, row], [carry.type, row])
    text = f"lax.scan({body}, {carry}, {x}, reverse={w.chance(0.3)}, unroll={w.choice(1, 1, 1, 2)})"
    return w.let_all(text, [carry.type, x.type])


@step(1.2, nests=True, not_under=["grad"])
def open_loop(w, x):
    """Data decides the number of trips."""
    states, limit = [*_others(w), x], w.cast(indexing.indices(w, (), 5), "int32")
    types = [y.type for y in states]
    body = w.define([((), "int32"), *types], types)
    text = (
        f"lax.fori_loop(int32({w.choice(0, 0, 2)}), lax.min({limit}, int32(6)), lambda i, c: {body}(i, *c), {states})"
    )
    return w.let_all(text, types)


@step(1.2, nests=True, least_rank=1, not_under=["grad"])
def masked_loop(w, x):
    """Elements or rows change while a mask says so. The mask may look at the others, and each has a few lives."""
    x = w.real(x)
    lives = x.shape[: w.choice(1, x.rank, x.rank)], "int32"
    with w.defining([lives, x.type]) as test:
        used, state = test.parameters
        w.visible.append(w.choice(views.reverse, views.reverse, arithmetic.unary)(w, state))
        w.steps(w.choice(0, 0, 1))
        sides = [w.fit(y, lives[0], x.dtype) for y in (w.visible[-1], state)]
        wanted = "lax.{}({}, {})".format(w.choice(*arithmetic.RELATIONS), *sides)
        test.results = [w.let(f"{wanted} & lax.lt({used}, int32({w.choice(2, 4)}))", used, dtype="bool")]
    advance = w.define([x.type], [x.type])
    with w.defining([lives, x.type]) as body:
        used, state = body.parameters
        active = w.let(f"{test.name}({used}, {state})[0]", used, dtype="bool")
        spread = f"lax.broadcast_in_dim({active}, {x.shape}, {list(range(used.rank))})"
        body.results = [w.let(f"lax.select({active}, {used} + 1, {used})", used)]
        body.results.append(w.let(f"lax.select({spread}, {advance}({state})[0], {state})", state))
    start = f"[lax.full({lives[0]}, int32(0)), {x}]"
    text = f"lax.while_loop(lambda c: {test.name}(*c)[0].any(), lambda c: {body.name}(*c), {start})"
    return w.let_all(text, [lives, x.type]) if x.size <= 400 else None


@step(1, nests=True, least_rank=1, not_under=["grad"])
def guarded_loop(w, x):
    """Equinox's form: a carried flag guards each row. With a flaw in that, no row may stop early."""
    x = w.real(x)
    if x.size > 400:
        return None
    rows, row = (x.shape[:1], "int32"), (x.shape[1:], x.dtype)
    left, advance = w.input(*rows, "indices", 4), w.define([row], [row], "vmap")
    flaw = w.choice(*[None] * 4, "unguarded", "flag", "pooled", "first")
    with w.defining([(x.shape[:1], "bool"), rows, x.type, ((), "int32")]) as body:
        flag, count, state, trips = body.parameters
        fewer = w.let(f"{count} - 1 - {count}.max() % 2" if flaw == "pooled" else f"{count} - 1", count)
        spread = f"lax.broadcast_in_dim({flag}, {x.shape}, [0])"
        new = w.let(f"jax.vmap({advance})({state})[0]", state)
        body.results = [
            w.let(f"{flag} & ({fewer} > {-2 if flaw == 'flag' else 0})", flag),
            w.let(f"lax.select({flag}, {fewer}, {count})", count),
            new if flaw == "unguarded" else w.let(f"lax.select({spread}, {new}, {state})", state),
            w.let(f"{trips} + 1", trips),
        ]
    start = f"[{left} > {-1 if flaw == 'first' else 0}, {left}, {x}, int32(0)]"
    text = f"lax.while_loop(lambda c: (c[1] > 0).any() & (c[3] < 3), lambda c: {body.name}(*c), {start})[1:3]"
    return w.let_all(text, [rows, x.type])


@step(1, nests=True, least_rank=1)
def each_row(w, x):
    if x.shape[0] > 17:
        x = views.sliced(w, x, [range(w.extent(17)), *map(range, x.shape[1:])])
    row = x.shape[1:], x.dtype
    text = f"lax.scan(lambda _, row: (None, {w.define([row], [row])}(row)[0]), None, {x}, reverse={w.chance(0.3)})[1]"
    return w.let(text, x)


@step(1.5, nests=True)
def branch(w, x):
    operands, index = [*_others(w), x], indexing.indices(w, (), 2)
    types = [y.type for y in operands]
    names = [w.define(types, types) for _ in range(w.choice(2, 2, 3))]
    index = w.choice(index, index, f"lax.full((), int32({w.choice(0, 1)})) + 0")
    return w.let_all(f"lax.switch({index}, [{', '.join(names)}], *{operands})", types)


@step(2, nests=True, least_rank=1)
def batch(w, x):
    axis = w.choice(0, w.axis(x))
    row, count = ((*x.shape[:axis], *x.shape[axis + 1 :]), x.dtype), x.shape[axis]
    most, w.most_elements = w.most_elements, max(w.most_elements // count, 4)
    # Loops inside it count, since each member may take its own number of trips.
    w.depth -= (is_outermost := not w.transforms and not w.depth)
    body = w.define([((), "int32"), row], [row], "vmap")
    w.most_elements, w.depth = most, w.depth + is_outermost
    counts = w.input((count,), "int32", "indices", 4)
    return w.let(f"jax.vmap({body}, (0, {axis}), {axis})({counts}, {x})[0]", x) if count <= 129 else None


@step(3, nests=True, not_under=["grad"])
def differentiate(w, x):
    x = w.floating(x)
    w.depth -= (is_outermost := not w.transforms and not w.depth)
    with w.defining([x.type], "grad") as function:
        w.steps(w.choice(1, 2, 3, 4))
        function.results = [y := w.floating(w.visible[-1])]
    w.depth += is_outermost
    name = w.choice(function.name, function.name, f"jax.checkpoint({function.name})")
    if w.chance(0.2):
        return w.let(f"jax.jvp({name}, [{x}], [{w.like(*x.type)}])[1][0]", y)
    text = f"(lambda y, back: [*y, *back([{w.like(*y.type)}])])(*jax.vjp({name}, {x}))"
    return w.let_all(text, [y.type, x.type])


@step(0.6, nests=True, not_under=["grad"])
def back_through_time(w, x):
    """The gradient of a scan that is long enough for a memory budget to checkpoint."""
    if w.depth or w.transforms:
        return None
    x = w.fit(x, w.choice((450,), (21, 24)), "float32")
    with w.defining([x.type, x.type], "grad") as body:
        state, row = body.parameters
        w.visible.append(mixed := w.let(f"lax.sin({state}) * {row}", x))
        w.steps(w.choice(0, 1, 2))
        body.results = [w.let(f"lax.cos({w.result(x.type, w.visible[-1:])}) * {mixed}", x)]
    rows = w.input((w.choice(12, 13, 17), *x.shape), x.dtype)
    run = f"lambda x: lax.scan(lambda c, r: ({body.name}(c, r)[0], None), x, {rows}, reverse={w.chance(0.3)})[0]"
    return w.let(f"jax.vjp({run}, {x})[1]({x})[0]", x)


@step(0.4, nests=True)
def rematerialise(w, x):
    return w.let(f"jax.checkpoint({w.define([x.type], [x.type])})({x})[0]", x)
