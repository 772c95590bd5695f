"""Steps that work element by element."""

from support.generator.writer import FLOATS, INTEGERS, step

_UNARY = ["lax.neg({0})", "lax.neg(lax.neg({0}))", "jnp.abs({0})", "lax.sign({0})", "lax.integer_pow({0}, 2)"]
_OF_FLOATS = [f"lax.{name}({{0}})" for name in "floor ceil round tanh tanh logistic exp expm1 sin cos erf".split()]
_OF_FLOATS += [f"lax.{name}({{0}})" for name in "sqrt rsqrt log log1p cbrt tan".split()]
_OF_FLOATS += [f"lax.{name}(lax.abs({{0}}))" for name in "sqrt rsqrt log1p".split()]
_OF_FLOATS += ["jnp.round({0})", "jax.nn.relu({0})", "lax.reduce_precision({0}, 5, 7)", "lax.erf_inv(lax.tanh({0}))"]
_OF_FLOATS += ["lax.nextafter({0}, -{0})"]
_OF_INTEGERS = ["lax.bitwise_not({0})", "~~{0}", "lax.population_count({0})", "lax.clz({0})"]
_BINARY = "add add add sub sub mul mul mul max min div".split()
_BITWISE = "bitwise_and bitwise_or bitwise_xor shift_left shift_right_logical shift_right_arithmetic rem".split()
RELATIONS = "lt le gt gt ge eq ne".split()
_SAME_WIDTH = [("float32", "int32", "uint32"), ("float16", "bfloat16", "int16", "uint16"), ("int8", "uint8")]


def partner(w, x):
    """The text of a second operand: a number, `x` itself, or an array that may be broadcast."""
    if w.chance(0.3):
        return w.number(x.dtype)
    return w.like([n if w.chance(0.85) else 1 for n in x.shape], x.dtype)


def mask(w, x):
    """Booleans of the shape of `x`: data, a pattern of positions, or a comparison."""
    way = w.choice("data", "pattern", "comparison", "comparison", "comparison")
    if way == "data" or "complex" in x.dtype:
        return w.like(x.shape, "bool")
    if way == "pattern" and x.rank:
        left, right = (f"lax.broadcasted_iota('int32', {x.shape}, {w.axis(x)})" for _ in range(2))
        text = w.choice(f"{left} >= {right}", f"{left} % 2 == 0", f"{left} < {w.choice(0, 1, 3, 2000)}")
        constant = f"jnp.asarray(np.indices({x.shape}).sum(0) % {w.choice(1, 2, 3)} == 0)"
        return w.let(w.choice(text, constant), x, dtype="bool")
    return w.let(f"lax.{w.choice(*RELATIONS)}({x}, {partner(w, x)})", x, dtype="bool")


@step(4)
def unary(w, x):
    x = w.real(x)
    return w.let(w.choice(*w.choice(_UNARY, _OF_FLOATS if x.is_float else _OF_INTEGERS)).format(x), x)


@step(8)
def binary(w, x):
    x = w.real(x)
    name = w.choice(*w.choice(_BINARY, _BINARY, _BITWISE if x.is_integer else [*_BINARY, "rem", "atan2"]))
    operands = [x, partner(w, x)]
    return w.let("lax.{}({}, {})".format(name, *(operands if w.chance(0.7) else operands[::-1])), x)


@step(0.7)
def power(w, x):
    x = w.real(x)
    exponent = w.choice(0, 1, 2, 3, 4, 5, *[-1, 0.5, -0.5, 1.5] * x.is_float)
    return w.let(f"lax.pow({x}, {x.dtype}({exponent}))" if x.is_float else f"jnp.power({x}, {exponent})", x)


@step(0.7)
def clamp(w, x):
    x = w.real(x)
    return w.let(f"lax.clamp({w.number(x.dtype)}, {x}, {w.choice(w.number(x.dtype), w.like(*x.type))})", x)


@step(3)
def select(w, x):
    predicate = mask(w, x) if w.chance(0.85) else w.like((), "bool")
    for _ in range(w.choice(1, 1, 2)):
        x = w.let("lax.select({}, {}, {})".format(predicate, *w.shuffled([x, w.like(*x.type)])), x)
    return x


@step()
def logic(w, x):
    left, right = mask(w, x), mask(w, x)
    texts = ["{0} & {1}", "{0} | {1}", "{0} ^ {1}", "~{0}", "lax.max({0}, {1})", "{0}.astype('int8') != 0", "{0}"]
    return w.let(w.choice(*texts).format(left, right), left)


@step(2)
def convert(w, x):
    for _ in range(w.choice(1, 1, 2)):
        x = w.cast(x, w.dtype(FLOATS + INTEGERS + ["bool"]))
    return x


@step(0.5)
def bitcast(w, x):
    x = w.real(x)
    if x.dtype in ("int32", "float32") and w.chance(0.4):
        x = w.let(f"lax.bitcast_convert_type({x}, 'uint8')", shape=(*x.shape, 4), dtype="uint8")
        return w.let(f"lax.bitcast_convert_type({x}[..., ::-1], 'int32')", shape=x.shape[:-1], dtype="int32")
    for _ in range(w.choice(1, 2)):
        dtype = w.choice(*next((names for names in _SAME_WIDTH if x.dtype in names), ["int64", "uint64"]))
        x = w.let(f"lax.bitcast_convert_type({x}, '{dtype}')", x, dtype=dtype)
    return x


@step(0.6)
def long_formula(w, x):
    """Longer than the searches that passes make through their operands."""
    x = w.real(x)
    others = [partner(w, x) for _ in range(3)]
    for _ in range(w.choice(6, 12, 30, 30, 130) if x.size <= 500 and not w.depth else 6):
        x = w.let(f"lax.{w.choice('add', 'sub', 'add', 'sub', 'max', 'mul')}({x}, {w.choice(*others)})", x)
    return x


@step(0.7)
def barrier(w, x):
    other = w.choice(*w.visible)
    return w.let_all(f"lax.optimization_barrier([{other}, {x}])", [other.type, x.type])


@step(1.5, least_rank=1)
def positions(w, x):
    """Arithmetic on iotas, as masks and random numbers have it."""
    dtype = w.dtype(INTEGERS + ["float32"])
    iota = lambda axis: f"lax.broadcasted_iota('{dtype}', {x.shape}, {axis})"
    text = iota(w.axis(x))
    if x.rank > 1 and x.shape[-1] < 127 and w.chance(0.5):
        text = f"{iota(x.rank - 2)} * {dtype}({x.shape[-1] + w.choice(0, 0, 1)}) + {iota(x.rank - 1)}"
    found = w.let(text, x, dtype=dtype)
    return w.cast(found, w.choice(x.dtype, "int32", "uint32", dtype))


@step(0.5)
def complex_arithmetic(w, x):
    x = w.cast(x, "float32")
    z = w.let(f"lax.complex({x}, {w.like(*x.type)})", x, dtype="complex64")
    return w.let(w.choice("{0}", "{0} * {1}", "{0} + {1}", "{0} - {1}", "{0}.conj()").format(z, w.like(*z.type)), z)


@step(0.3, not_under=["vmap"])
def random_bits(w, x):
    if w.chance(0.6):
        key = f"jax.random.key({w.like((), 'uint32')})"
        return w.let(f"jax.random.bits({key}, {x.shape}, 'uint32')", x, dtype="uint32")
    algorithm = f"lax.RandomAlgorithm.{w.choice('RNG_DEFAULT', 'RNG_THREE_FRY', 'RNG_PHILOX')}"
    text = f"lax.rng_bit_generator({w.input((4,), 'uint32')}, {x.shape}, 'uint32', {algorithm})"
    return w.let_all(text, [((4,), "uint32"), (x.shape, "uint32")]) if not w.depth else None
