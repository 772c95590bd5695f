"""Runs the kernels of a JAX function one by one on guarded buffers, without the runtime."""

import dataclasses

import jax
import numpy as np

from jax_keel.codegen.schedule import schedule
from jax_keel.ir.verifier import Level, verify
from jax_keel.machine.target import host_target
from jax_keel.passes.fusion import fuse
from jax_keel.passes.fusion.multiply_adds import join_multiply_adds
from jax_keel.passes.fusion.tiny import fuse_tiny
from jax_keel.passes.loops.outputs import blank_scan_outputs
from jax_keel.passes.select import select
from support.graphs import graph_of
from support.kernels import run_kernel

# The code that AVX-512 gets, in a form that any CPU runs.
WIDE = dataclasses.replace(host_target(), vector_bytes=64, vector_registers=32, cheap_masks=True)


def fused(function, *arguments, generic=False, target=None, tiny=False):
    graph, target = graph_of(function, *arguments), target or host_target()
    graph = fuse(
        select(fuse_tiny(join_multiply_adds(blank_scan_outputs(graph), target)) if tiny else graph, target),
        generic=generic,
    )
    verify(graph, Level.FUSED, "fuse")
    return graph


def interpret(function, *arguments, generic=False, target=None, tiny=False):
    target = target or host_target()
    graph = schedule(fused(function, *arguments, generic=generic, target=target, tiny=tiny), target, generic=generic)
    values = dict(zip(graph.parameters, map(np.asarray, jax.tree.leaves(arguments)), strict=True))
    for op in graph.ops:
        inputs = [values[operand] for operand in op.operands]
        if op.name == "fusion":
            outputs = run_kernel(op.kernel, inputs, [result.type for result in op.results], target)
        elif op.name == "view":
            data = inputs[0].tobytes()[op.offset : op.offset + op.result.nbytes]
            outputs = [np.frombuffer(data, op.result.dtype.numpy).reshape(op.result.shape)]
        else:
            outputs = [op.value]
        values.update(zip(op.results, outputs, strict=True))
    return [values[result] for result in graph.results]
