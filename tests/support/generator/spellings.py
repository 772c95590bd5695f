"""Steps in StableHLO that JAX does not write, but that another producer may."""

from support.generator import products, views
from support.generator.writer import step

spelling = lambda weight=0.12, **conditions: step(weight, not_under=["grad", "vmap"], **conditions)


def _let(w, text, shape, dtype, *operands):
    arguments = ", ".join(map(str, operands))
    return w.let(f"stablehlo({text!r}, {tuple(shape)}, '{dtype}', {arguments})", shape=shape, dtype=dtype)


def _op(name, operands, rest=""):
    """`operands` gives the type of each by its name."""
    return f'%r = "stablehlo.{name}"({", ".join(operands)}) {rest} : ({", ".join(operands.values())}) -> $R'


def _vectors(**vectors):
    """Constants, as text and as operands."""
    types = {f"%{name}": f"tensor<{len(numbers)}xi64>" for name, numbers in vectors.items()}
    lines = [
        f"{name} = stablehlo.constant dense<{list(n)}> : {types[name]}" for name, n in zip(types, vectors.values())
    ]
    return " ".join(lines) + " ", types


def _region(parameters, text, result):
    return f"({{ ^bb({parameters}): {text} stablehlo.return %y : {result} }})"


_X, _XY = {"%x0": "$T0"}, {"%x0": "$T0", "%x1": "$T1"}


@spelling()
def if_else(w, x):
    x = w.real(x)
    regions = "({ %y = stablehlo.add %x1, %x1 : $R stablehlo.return %y : $R }, { stablehlo.return %x2 : $R })"
    return _let(w, _op("if", _X, regions), *x.type, w.like((), "bool"), x, w.like(*x.type))


@spelling(least_rank=1)
def map_region(w, x):
    x = w.real(x)
    region = _region("%a: tensor<$E>, %b: tensor<$E>", "%y = stablehlo.subtract %b, %a : tensor<$E>", "tensor<$E>")
    axes = ", ".join(map(str, range(x.rank)))
    return _let(w, _op("map", _XY, f"{region} {{dimensions = array<i64: {axes}>}}"), *x.type, x, w.like(*x.type))


@spelling()
def old_broadcast(w, x):
    return _let(w, _op("broadcast", _X, "{broadcast_sizes = array<i64: 2>}"), (2, *x.shape), x.dtype, x)


@spelling()
def part_of_real(w, x):
    x = w.cast(x, "float32")
    return _let(w, _op(w.choice("real", "imag"), _X), *x.type, x)


@spelling()
def boolean_arithmetic(w, x):
    x = w.cast(x, "bool")
    return _let(w, _op(w.choice("add", "multiply", "maximum", "minimum"), _XY), *x.type, x, w.like(*x.type))


@spelling(0.2, least_rank=1)
def old_dot(w, x):
    x = w.fit(x, (x.shape[0], depth := w.extent(17)), "float32")
    y = w.like((depth, w.extent(17)), x.dtype)
    return _let(w, _op("dot", _XY), (x.shape[0], y.shape[1]), x.dtype, x, y)


@spelling(least_rank=1)
def mixed_dot(w, x):
    x = w.fit(x, (x.size,), w.choice("int8", "bfloat16"))
    y = w.like(x.shape, "int32" if x.is_integer else "float32")
    text = "%r = stablehlo.dot_general %x0, %x1, contracting_dims = [0] x [0] : ($T0, $T1) -> $R"
    return _let(w, text, (), y.dtype, x, y)


@spelling(least_rank=1)
def dimension_size(w, x):
    return _let(w, _op("get_dimension_size", _X, f"{{dimension = {w.axis(x)} : i64}}"), (), "int32", x)


@spelling(0.3, least_rank=1)
def dynamic_shape(w, x):
    x, parts = w.real(x), views.ranges(w, x)
    name = w.choice("dynamic_reshape", "real_dynamic_slice")
    if name == "dynamic_reshape":
        shape = x.shape[::-1]
        constants, operands = _vectors(shape=shape)
    else:
        shape = list(map(len, parts))
        constants, operands = _vectors(**{key: [getattr(r, key) for r in parts] for key in ("start", "stop", "step")})
    return _let(w, constants + _op(name, _X | operands), shape, x.dtype, x)


@spelling(least_rank=1)
def widening_sum(w, x):
    x, axis = w.cast(x, w.choice("int8", "bfloat16")), w.axis(x)
    region = _region("%a: tensor<$E>, %b: tensor<$E>", "%y = stablehlo.add %a, %b : tensor<$E>", "tensor<$E>")
    text = _op("reduce", _XY, f"{region} {{dimensions = array<i64: {axis}>}}")
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    return _let(w, text, shape, "int32" if x.is_integer else "float32", x, f"{x.dtype}(0)")


@spelling(0.25, least_rank=1)
def sort_by_formula(w, x):
    """The order is strict and weak, but in the second form no pass can tell by what key."""
    x, axis = w.cast(w.cast(x, "int8"), "int32"), w.axis(x)
    compare = "%y = stablehlo.compare {}, {}, {} : (tensor<i32>, tensor<i32>) -> tensor<i1>"
    by_key = "%c = stablehlo.abs %a : tensor<i32> %d = stablehlo.abs %b : tensor<i32> "
    by_difference = "%c = stablehlo.subtract %a, %b : tensor<i32> %d = stablehlo.constant dense<0> : tensor<i32> "
    text = w.choice(by_key, by_difference) + compare.format(w.choice("LT", "GT"), "%c", "%d")
    region = _region("%a: tensor<i32>, %b: tensor<i32>", text, "tensor<i1>")
    text = _op("sort", _X, f"{region} {{dimension = {axis} : i64, is_stable = true}}")
    return _let(w, text, *x.type, x) if x.shape[axis] <= 129 else None


@spelling(0.25)
def linear_algebra(w, x):
    a, lower = products.square_matrices(w, x), f"lower = {w.choice('true', 'false')}"
    if w.chance(0.5):
        return _let(w, _op("cholesky", _X, f"{{{lower}}}"), *a.type, a)
    transpose = f"#stablehlo<transpose {w.choice('NO_TRANSPOSE', 'TRANSPOSE')}>"
    flags = f"{lower}, left_side = {w.choice('true', 'false')}, unit_diagonal = false, transpose_a = {transpose}"
    return _let(w, _op("triangular_solve", _XY, f"{{{flags}}}"), *a.type, a, w.like(*a.type))


@step(0.1, not_under=["grad", "vmap"])
def stateful_random(w, x):
    """Each run draws other numbers, so only their range is kept."""
    return w.let(f"lax.rng_uniform(float32(1), float32(2), {x.shape}) >= 1", x, dtype="bool")
