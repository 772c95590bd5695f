"""Runs a function that is one scatter, cumulative op or sort, with all else inlined, as one kernel of that family."""

import dataclasses
import importlib

import jax

from jax_keel.driver import builds
from jax_keel.ir import ops
from jax_keel.machine.target import AVX512, NEON, host_target
from jax_keel.passes.select import write_accumulators
from support.compare import assert_agrees
from support.graphs import graph_of
from support.kernels import run_kernel

TARGETS = {
    "host": host_target(),
    "wide": dataclasses.replace(host_target(), vector_bytes=64, cheap_masks=True),
    "narrow": dataclasses.replace(host_target(), vector_bytes=NEON.vector_bytes),
}


def kernel_of(family, function, *arguments, target=TARGETS["host"], **options):
    graph = graph_of(function, *arguments)
    (root,) = [position for position, op in enumerate(graph.ops) if op.name == family]
    write_accumulators(graph)
    types = [result.type for result in graph.results]
    fusion = ops.Fusion(graph.parameters, types, [graph], family=family, roots=(root,))
    return importlib.import_module(f"jax_keel.codegen.families.{family}").schedule(fusion, target, **options), types


def run_family(family, function, *arguments, target=TARGETS["host"]):
    kernel, types = kernel_of(family, function, *arguments, target=target)
    return run_kernel(kernel, arguments, types, target)


def assert_equals_stock(family, function, *arguments, target=TARGETS["host"]):
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    assert_agrees(run_family(family, function, *arguments, target=target), expected)


def assert_builds_for_other_cpus(family, function, *arguments):
    for target, register in ((AVX512, "zmm"), (NEON, "\tq")):
        assert register in builds.assembly([kernel_of(family, function, *arguments, target=target)[0].code], target)
