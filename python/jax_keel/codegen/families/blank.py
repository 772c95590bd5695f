"""The family of results that are wholly overwritten before they are read. They need memory and no work."""

from jax_keel.codegen.builder import KernelBuilder
from jax_keel.ir import ops
from jax_keel.ir.kernel import Kernel
from jax_keel.machine.target import Target


def schedule(fusion: ops.Fusion, target: Target) -> Kernel:
    return KernelBuilder(target).kernel()
