"""Loads of packed elements, from buffers that end at a guard page, for vectors of every width."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
import pytest

from jax_keel.codegen.schedule import schedule
from jax_keel.ir import dtypes, ops
from jax_keel.machine.target import host_target
from jax_keel.passes.layout.sub_bytes import pack_ports
from support.compare import assert_agrees
from support.evaluator.views import packed
from support.generator.prelude import data
from support.interpreter import WIDE, fused
from support.kernels import run_kernel

TARGETS = {
    64: WIDE,
    32: dataclasses.replace(host_target(), vector_bytes=32, vector_registers=16, cheap_masks=False),
    16: dataclasses.replace(host_target(), vector_bytes=16, cheap_masks=False),
}
# Each is written for both NumPy and JAX, and reads the array's last element.
READS = {
    "floats": lambda np, x: x.astype("float32"),
    "bytes": lambda np, x: x[:, 1:].astype("int8"),
    "words": lambda np, x: x[1:, 3:].astype("int32"),
    "reversed": lambda np, x: x[:, ::-1].astype("float32"),
    "transposed": lambda np, x: x.T.astype("float32"),
    "padded": lambda np, x: np.pad(x.astype("float32"), ((1, 0), (3, 5))),
    "rows": lambda np, x: x[np.arange(40) * 7 % 35].astype("float32"),
}


@pytest.mark.parametrize("width", TARGETS)
@pytest.mark.parametrize(
    ("dtype", "columns"), [("int4", 67), ("uint4", 64), ("int2", 31), ("uint2", 70), ("float4_e2m1fn", 13)]
)
def test_a_load_stays_within_the_packed_bytes(width, dtype, columns):
    x, target = data("codes", (35, columns), dtype, 0), TARGETS[width]
    for name, read in READS.items():
        graph = fused(functools.partial(read, jnp), x, target=target)
        pack_ports(graph)
        values = {graph.parameters[0]: packed(x, dtypes.ALL[dtype].bits)}
        for op in schedule(graph, target).ops:
            inputs = [values[operand] for operand in op.operands]
            if isinstance(op, ops.Fusion):
                inputs = run_kernel(op.kernel, inputs, [result.type for result in op.results], target)
            values.update(zip(op.results, [op.value] if isinstance(op, ops.Constant) else inputs, strict=True))
        assert_agrees(values[graph.results[0]], read(np, x), label=name)
