"""Steps that multiply matrices, convolve and solve."""

import math

from support.generator import arithmetic, views
from support.generator.sub_bytes import SUB_BYTES
from support.generator.writer import step


@step(5)
def dot(w, x):
    x = x if "complex" in x.dtype else w.real(x)
    roles = [w.choice("free", "free", "summed", "summed", "batch") for _ in x.shape]
    summed, batch, free = ([a for a in w.shuffled(range(x.rank)) if roles[a] == r] for r in ("summed", "batch", "free"))
    extents = dict(enumerate(x.shape))
    for axis in range(x.rank, x.rank + w.choice(0, 1, 1, 1, 1, 2)):
        largest = max(math.prod(n for a, n in extents.items() if a not in side) for side in (summed, free))
        extents[axis] = w.extent(2 * w.most_elements // largest)
    theirs = w.shuffled([axis for axis in extents if axis not in free])
    y = w.like([extents[axis] for axis in theirs], x.dtype)
    sides = [(x, summed, batch, sorted(free))]
    sides.append((y, *[list(map(theirs.index, axes)) for axes in (summed, batch)], [a for a in theirs if a >= x.rank]))
    (x, y), contracting, batching, frees = zip(*w.shuffled(sides))
    wider = {"int8": "int32", "uint8": "int32", "int16": "int32", "bfloat16": "float32", "float16": "float32"}
    dtype = w.choice(x.dtype, wider.get(x.dtype, x.dtype))
    text = f"lax.dot_general({x}, {y}, {(contracting, batching)}, preferred_element_type='{dtype}')"
    return w.let(text, shape=[extents[axis] for axis in (*batch, *frees[0], *frees[1])], dtype=dtype)


@step(0.7, not_under=["grad"])
def complex_product(w, x):
    x = w.input(x.shape, "complex64")
    return dot(w, w.let(f"lax.conj({x})", x) if w.chance(0.4) else x)


@step(0.3, not_under=["grad", "vmap"])
def sparse_product(w, x):
    x = w.fit(x, (w.extent(40), *w.choice((), (), (w.extent(48),))), "float32")
    rows, values = w.extent(33), w.like((w.extent(200),), x.dtype)
    return w.let(f"sparse_rows({values}, {rows}, {x.shape[0]}) @ {x}", x, shape=(rows, *x.shape[1:]))


def matrix_product(w, x, y=None):
    """For a matrix `x`. Either operand may be stored transposed."""
    left, right = w.choice(0, 1), w.choice(0, 1)
    if y is None or y.dtype != x.dtype or y.shape[right] != x.shape[left]:
        columns = w.extent(min(w.most_elements // max(x.shape) + 8, 65))
        y = w.like((columns, x.shape[left]) if right else (x.shape[left], columns), x.dtype)
    text = f"lax.dot_general({x}, {y}, (([{left}], [{right}]), ([], [])))"
    return w.let(text, x, shape=(x.shape[1 - left], y.shape[1 - right]))


@step(2)
def layer(w, x):
    """A product, and what models do with one."""
    x = w.real(x)
    if x.rank != 2:
        x = w.fit(x, (rows := w.extent(min(x.size, 129)), w.extent(max(x.size // rows, 8))), x.dtype)
    product = matrix_product(w, x, w.choice(*[y for y in w.visible if y.rank == 2], None))
    return w.choice(lambda w, y: y, arithmetic.unary, arithmetic.binary, views.take_slice, views.transpose)(w, product)


@step()
def narrow_weights(w, x):
    """Rows times a matrix that is stored in a narrow type, and scaled by group."""
    groups, length, columns, axis = w.choice(1, 2, 3), w.choice(4, 8, 11, 32), w.choice(7, 16, 33, 70), w.choice(0, 1)
    x = w.fit(x, (w.choice(1, 1, 2, 3, 9, 13, 40), groups * length), "float32")
    shape, small = ((columns, n) if axis else (n, columns) for n in (groups * length, groups))
    dtype = w.choice("int8", "uint8", "bfloat16", "float16", "int4", *SUB_BYTES)
    matrix = f"{w.input(shape, dtype, 'codes' if dtype in SUB_BYTES else None)}.astype('float32')"
    if w.chance(0.6):
        matrix = f"{matrix} * jnp.repeat({w.input(small, 'float32')}, {length}, {axis})"
    return w.let(f"lax.dot_general({x}, {matrix}, (([1], [{axis}]), ([], [])))", x, shape=(x.shape[0], columns))


@step(0.7)
def recur(w, x):
    """A loop of products with one matrix, whose columns fill whole panels."""
    size, axis = w.choice(32, 48), w.choice(0, 1)
    x, matrix = w.fit(x, (w.choice(9, 13), size), "float32"), w.input((size, size), "float32")
    product = f"lax.dot_general(h, {matrix}, (([1], [{axis}]), ([], [])))"
    return w.let(f"lax.fori_loop(0, 7, lambda _, h: jnp.clip({product}, -2, 2), {x})", x)


@step()
def times_vector(w, x):
    """A table of many observations of a few features, times a vector from either side."""
    table, axis = w.input((w.choice(16, 33, 65), w.choice(2, 3, 4)), w.floating(x).dtype), w.choice(0, 1)
    vector = w.fit(x, table.shape[axis : axis + 1], table.dtype)
    return w.let(f"{table} @ {vector}" if axis else f"{vector} @ {table}", table, shape=[table.shape[1 - axis]])


@step(0.6)
def attention(w, x):
    """A product that is larger than its operands, and than what is made of it."""
    batch, length, depth = w.choice(1, 2, 3, 4), w.choice(8, 12, 16, 24), w.choice(1, 2, 4)
    q = w.fit(x, (batch, length, depth), "float32")
    shape = (batch, length, length)
    scores = w.let(f"lax.dot_general({q}, {w.like(*q.type)}, (([2], [2]), ([0], [0])))", q, shape=shape)
    for _ in range(w.choice(0, 1, 2)):
        scores = w.choice(arithmetic.unary, arithmetic.binary, arithmetic.select)(w, scores)
    if w.chance(0.2):
        w.visible.append(scores)
    if w.chance(0.3):
        return w.let(f"lax.reduce_max({scores}, [{w.choice(1, 2)}])", q, shape=shape[:2])
    return w.let(f"lax.dot_general({scores}, {w.like(*q.type)}, (([{w.choice(1, 2)}], [1]), ([0], [0])))", q)


@step(0.8)
def softmax_attention(w, x):
    """With a mask, and now and then a gradient. Other steps may change the scores or read the weights."""
    batch, rows, keys, depth = (
        w.choice(1, 2, 3),
        w.choice(1, 3, 7, 12, 20),
        w.choice(5, 16, 33, 48),
        w.choice(1, 3, 8, 17),
    )
    q, shape = w.fit(x, (batch, rows, depth), w.floating(x).dtype), (batch, rows, keys)
    k, v = (w.like((batch, keys, n), q.dtype) for n in (depth, w.choice(1, 4, 24)))
    mask = f"{w.choice('', '~')}jnp.tri({rows}, {keys}, {w.choice(-2, 0, 9)}, bool)"
    fill = f"jnp.asarray({w.choice('-1e4', '-3e4', '-jnp.inf', '-2.0')}, '{q.dtype}')"
    masked = w.choice("{}", f"jnp.where({mask}, {{}}, {fill})", f"{{}} + jnp.where({mask}, 0, {fill})").format
    if w.chance(0.4):
        loss = f"lambda q, k, v: ((jax.nn.softmax({masked('q @ k.mT / 16')}) @ v) ** {w.choice(1, 2)}).sum()"
        return w.let_all(f"jax.grad({loss}, (0, 1, 2))({q}, {k}, {v})", [y.type for y in (q, k, v)])
    scores = w.let(f"{q} @ {k}.mT / 16", q, shape=shape)
    if w.chance(0.4):
        scores = w.fit(w.choice(arithmetic.unary, arithmetic.binary, arithmetic.select)(w, scores), shape, q.dtype)
    weights = w.let(f"jax.nn.softmax({masked(scores)})", scores)
    if w.chance(0.2):
        w.visible.append(w.choice(scores, weights))
    return w.let(f"{weights} @ {v}", q, shape=(batch, rows, v.shape[2]))


@step(1.5)
def convolve(w, x):
    x = w.floating(x)
    if w.chance(0.12):
        x = w.fit(x, (1, 32, w.choice(4, 6), w.choice(4, 7)), "float32")
        kernel = w.like((32, 32, 3, 3), x.dtype)
        return w.let(f"lax.conv({x}, {kernel}, (1, 1), 'SAME')", x)
    if x.rank not in (3, 4):
        x = w.fit(x, [w.extent(n) for n in w.choice((3, 17, 9), (2, 9, 8, 6))], x.dtype)
    space = "HW"[: x.rank - 2]
    layout = w.choice(f"N{space}C", f"NC{space}")
    extents = dict(zip(layout, x.shape))
    groups = w.choice(1, 1, *[n for n in (2, extents["C"]) if extents["C"] % n == 0])
    features = groups * w.extent(min(w.most_elements * extents["C"] // x.size, 33) // groups)
    window, strides, holes, dilations = (
        [w.choice(*options) for _ in space] for options in ((1, 2, 3, 3), (1, 1, 2, 3), (1, 1, 1, 2, 3), (1, 1, 1, 2))
    )
    kernel = w.like((*window, extents["C"] // groups, features), x.dtype)
    padding = []
    for letter, size, stride, hole, dilation in zip(space, window, strides, holes, dilations):
        spare = (extents[letter] - 1) * hole - (size - 1) * dilation
        padding.append((low := w.choice(0, 1, size - 1, -1), max(w.choice(0, 1, size - 1), -spare - low)))
        extents[letter] = (spare + sum(padding[-1])) // stride + 1
    extents["C"] = features
    options = f"{holes}, {dilations}, {(layout, space + 'IO', layout)}, {groups}"
    text = f"lax.conv_general_dilated({x}, {kernel}, {strides}, {padding}, {options})"
    return w.let(text, x, shape=[extents[letter] for letter in layout])


@step(0.5)
def regress(w, x):
    """A table times a vector, some steps on that, and the result times the table again."""
    table, axis = w.input((w.choice(16, 33, 65), w.choice(4, 7, 31)), "float32"), w.choice(0, 1, 1)
    vector = w.fit(x, table.shape[axis : axis + 1], table.dtype)
    y = w.let(f"{table} @ {vector}" if axis else f"{vector} @ {table}", table, shape=[table.shape[1 - axis]])
    shape = y.shape
    for _ in range(w.choice(0, 1, 2)):
        y = w.choice(arithmetic.unary, arithmetic.binary, views.reverse)(w, y)
        w.visible.append(y := w.fit(y, shape, "float32"))
    w.visible.append(w.let(f"lax.reduce_{w.choice('sum', 'max')}({y}, [0])", y, shape=()))
    return w.let(f"{y} @ {table}" if axis else f"{table} @ {y}", vector)


def square_matrices(w, x):
    batch, order = w.choice((), (), (2,), (9,)), w.choice(2, 3, 4, 7, 12)
    x = w.fit(x, (*batch, order, order), "float32")
    return w.let(f"dominant({x})", x)


@step(0.6)
def solve(w, x):
    a = square_matrices(w, x)
    b = w.like((*a.shape[:-1], w.choice(1, 3)), a.dtype)
    flags = ", ".join(f"{name}={w.chance(0.5)}" for name in ("lower", "transpose_a"))
    narrow = ", ".join(f"{x}.real.astype(jnp.bfloat16)" for x in (a, b))
    return w.choice(
        lambda: w.let(f"lax.linalg.cholesky({a})", a),
        lambda: w.let(f"jnp.linalg.solve({a}, {b})", b),
        lambda: w.let(f"jax.scipy.linalg.cho_solve(jax.scipy.linalg.cho_factor({a}), {b})", b),
        lambda: w.let(f"lax.linalg.triangular_solve({a}, {b}, left_side=True, {flags})", b),
        lambda: w.let(f"lax.linalg.triangular_solve({narrow}, left_side=True, {flags})", b, dtype="bfloat16"),
    )()


@step(0.4, not_under=["grad"])
def decompose(w, x):
    """The matrix has a mirror image below it, so that no column is close to its own reflection."""
    a = square_matrices(w, x)
    tall = f"jnp.concatenate([{a}, {a}[..., ::-1, :]], -2)"
    return w.choice(
        lambda: w.let(f"jnp.linalg.qr({tall}, 'r')", a),
        lambda: w.let(f"jnp.linalg.qr({tall})[0][..., ::2, :]", a),
        lambda: w.let(f"reflected({tall})[..., ::2, :]", a),
        lambda: w.let(f"jnp.linalg.eigvalsh({a})", a, shape=a.shape[:-1]),
        lambda: w.let(f"jnp.linalg.svdvals({w.choice(a, tall)})", a, shape=a.shape[:-1]),
    )()
