"""Runs a function that is one scatter, cumulative op or sort, with all else inlined, as one kernel of that family."""

import dataclasses
import importlib

import jax

from graphs import graph_of
from jax_keel.driver import kernels
from jax_keel.ir.graph import Op
from jax_keel.machine.target import AVX512, NEON, host_target
from kernels import run_kernel
from support.compare import assert_agrees

TARGETS = {
    "host": host_target(),
    "wide": dataclasses.replace(host_target(), vector_bytes=64, cheap_masks=True),
    "narrow": dataclasses.replace(host_target(), vector_bytes=NEON.vector_bytes),
}


def kernel_of(family, function, *arguments, target=TARGETS["host"]):
    graph = graph_of(function, *arguments)
    (root,) = [position for position, op in enumerate(graph.ops) if op.name == family]
    types = [result.type for result in graph.results]
    fusion = Op("fusion", graph.parameters, types, {"family": family, "roots": (root,)}, (graph,))
    return importlib.import_module(f"jax_keel.codegen.{family}").schedule(fusion, target), types


def run_family(family, function, *arguments, target=TARGETS["host"]):
    kernel, types = kernel_of(family, function, *arguments, target=target)
    return run_kernel(kernel, arguments, types, target)


def assert_equals_stock(family, function, *arguments, target=TARGETS["host"]):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    assert_agrees(run_family(family, function, *arguments, target=target), expected)


def assert_builds_for_other_cpus(family, function, *arguments):
    for target, register in ((AVX512, "zmm"), (NEON, "\tq")):
        assert register in kernels.assembly([kernel_of(family, function, *arguments, target=target)[0].code], target)
