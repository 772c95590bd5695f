"""Steps on arguments and results whose elements share bytes."""

from support.generator import indexing, views
from support.generator.writer import step

SUB_BYTES = ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"]


def _codes(w, shape, dtype):
    return w.input(shape, dtype, "codes")


@step(0.7, least_rank=1)
def sub_byte_argument(w, x):
    """Only the widened elements become visible, since few ops take the narrow ones."""
    codes = _codes(w, x.shape, dtype := w.choice(*SUB_BYTES))
    for _ in range(w.choice(0, 1, 1, 2, 3)):
        way = w.choice("view", "slice", "reverse", "barrier", "update", "branch") if codes.rank else "barrier"
        if way == "view":
            codes = w.choice(views.transpose, views.reshape)(w, codes)
        elif way == "slice":
            codes = views.sliced(w, codes, views.ranges(w, codes))
        elif way == "reverse":
            codes = w.let(f"lax.rev({codes}, {w.axes(codes)})", codes)
        elif way == "barrier":
            codes = w.let(f"lax.optimization_barrier({codes})", codes)
        elif way == "update":
            axis = w.axis(codes)
            rows = _codes(w, views.replaced(codes.shape, axis, w.random.randint(1, codes.shape[axis])), dtype)
            start = indexing.indices(w, (), codes.shape[axis])
            codes = w.let(f"lax.dynamic_update_slice_in_dim({codes}, {rows}, {start}.astype('int32'), {axis})", codes)
        elif way == "branch":
            other = _codes(w, codes.shape, dtype)
            codes = w.let(f"lax.cond({w.like((), 'bool')}, lambda: {codes}, lambda: {other}[::-1])", codes)
    if w.function.name == "program" and w.chance(0.5):
        w.narrow_results.append(codes)
    if w.function.name == "program" and x.is_integer and "int" in dtype and w.chance(0.7):
        w.narrow_results.append(w.cast(x, dtype))
    return w.cast(codes, w.choice("float32", "float32", "int8", "int32", "bfloat16"))
