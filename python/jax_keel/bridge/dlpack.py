"""DLPack on the keel platform. jaxlib refuses it to one that it does not know, so an array of the CPU stands in."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.dlpack import DLDeviceType

from jax_keel.bridge import backends, hooks


def install() -> None:
    hooks.wrap("jax._src.array:ArrayImpl.__dlpack__", _export)
    hooks.wrap("jax._src.array:ArrayImpl.__dlpack_device__", _locate)


def _export(stock: Callable[..., Any], array: Any, **keywords: Any) -> Any:
    return stock(_cpu_view(array) if _is_on_keel(array) else array, **keywords)


def _locate(stock: Callable[[Any], Any], array: Any) -> Any:
    return (DLDeviceType.kDLCPU, 0) if _is_on_keel(array) else stock(array)


def _is_on_keel(array: Any) -> bool:
    return [device.platform for device in array.sharding.device_set] == [backends.PLATFORM]


def _cpu_view(array: Any) -> Any:
    """The same memory, which the NumPy view between the two keeps alive and safe from donation."""
    with jax.enable_x64(True), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(array), backends.client("cpu").local_devices()[0])
