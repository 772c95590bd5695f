"""Runs StableHLO on the stock CPU client."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.backend
import numpy as np
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from jax_keel.bridge import backends, ffi_targets


def compile_on_stock(text: str, callbacks: Sequence[Any] = ()) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A function of NumPy arrays, which may be read in place, and whose results may be views of them."""
    for target in set(re.findall(r'call_target_name = "(\w+)"', text)):
        ffi_targets.prepare(target)
    client = backends.stock_client()
    device = client.local_devices()[0]
    options = jax.extend.backend.get_compile_options(1, 1, device_assignment=np.array([[device.id]]))
    with mlir.make_ir_context():
        module = ir.Module.parse(text)
        executable = client.compile_and_load(module, xla_client.DeviceList((device,)), options, list(callbacks))

    def run(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            results = executable.execute_sharded([jax.device_put(x, device) for x in arguments], with_tokens=True)
            arrays = [np.asarray(shards[0]) for shards in results.disassemble_into_single_device_arrays()]
            results.consume_token().block_until_ready()
        return arrays

    return run
