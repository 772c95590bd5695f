"""Runs StableHLO on the stock CPU client."""

from __future__ import annotations

import functools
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
from jax_keel.errors import KeelError

_EMPTY_MODULE = "func.func @main() { return }"


def check_compiler_options(serialized: bytes) -> None:
    """Keel has no use for XLA's options, but one that XLA does not know is a mistake here too."""
    _check_overrides(tuple(xla_client.CompileOptions.ParseFromString(serialized).env_option_overrides))


@functools.lru_cache(maxsize=64)
def _check_overrides(overrides: tuple[tuple[str, Any], ...]) -> None:
    try:
        _compile(_EMPTY_MODULE, (), overrides)
    except jax.errors.JaxRuntimeError as error:
        raise KeelError(f"XLA refuses the compiler options: {error}") from None


def _compile(text: str, callbacks: Sequence[Any], overrides: Sequence[tuple[str, Any]] = ()) -> Any:
    return compile_replicas(text, backends.stock_client().local_devices()[:1], callbacks, overrides)


def compile_replicas(
    text: str, devices: Sequence[Any], callbacks: Sequence[Any] = (), overrides: Sequence[tuple[str, Any]] = ()
) -> Any:
    """XLA's executable, with one replica on each of these stock devices."""
    assignment = np.array([[device.id] for device in devices])
    options = jax.extend.backend.get_compile_options(len(devices), 1, device_assignment=assignment)
    options.env_option_overrides = list(overrides)
    with mlir.make_ir_context():
        return backends.stock_client().compile_and_load(
            ir.Module.parse(text), xla_client.DeviceList(tuple(devices)), options, list(callbacks)
        )


def compile_on_stock(text: str, callbacks: Sequence[Any] = ()) -> Callable[[Sequence[np.ndarray]], list[np.ndarray]]:
    """A function of NumPy arrays, which may be read in place, and whose results may be views of them."""
    for target in set(re.findall(r'call_target_name = "(\w+)"', text)):
        ffi_targets.prepare(target)
    executable = _compile(text, callbacks)
    (device,) = executable.local_devices()

    def run(arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        with jax.enable_x64(True), jax.transfer_guard("allow"):
            results = executable.execute_sharded([jax.device_put(x, device) for x in arguments], with_tokens=True)
            arrays = [np.asarray(shards[0]) for shards in results.disassemble_into_single_device_arrays()]
            results.consume_token().block_until_ready()
        return arrays

    return run
