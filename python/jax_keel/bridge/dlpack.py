"""What jaxlib's DLPack lacks for a plugin. It exports from no platform that it does not know, such as keel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax._src.dlpack import DLDeviceType
from jax.errors import JaxRuntimeError

from jax_keel.bridge import backends, hooks


def install() -> None:
    if backends.stands_in():
        hooks.wrap("jaxlib._jax:dlpack_managed_tensor_to_buffer", _import)
    else:
        hooks.wrap("jax._src.array:ArrayImpl.__dlpack__", _export)
        hooks.wrap("jax._src.array:ArrayImpl.__dlpack_device__", _locate)


def _import(stock: Callable[..., Any], capsule: Any, device: Any, stream: Any, copy: bool | None, *more: Any) -> Any:
    """jaxlib can have a plugin view a tensor but not copy one, so a copy goes by way of the stock client."""
    if copy is False or not backends.is_keel(device.client):
        return stock(capsule, device, stream, copy, *more)
    if copy is None:
        with contextlib.suppress(JaxRuntimeError):
            return stock(capsule, device, stream, False, *more)
    viewed = stock(capsule, backends.stock_client().local_devices()[0], stream, None, *more)
    return _moved(np.array(viewed, copy=copy), device)


def _export(stock: Callable[..., Any], array: Any, **keywords: Any) -> Any:
    if _is_on_keel(array):
        array = _moved(array, backends.client("cpu").local_devices()[0])
    return stock(array, **keywords)


def _locate(stock: Callable[[Any], Any], array: Any) -> Any:
    return (DLDeviceType.kDLCPU, 0) if _is_on_keel(array) else stock(array)


def _is_on_keel(array: Any) -> bool:
    return [device.platform for device in array.sharding.device_set] == [backends.PLATFORM]


def _moved(array: Any, device: Any) -> Any:
    """The same memory where that can be, which the NumPy view between the two keeps alive and safe from donation."""
    with jax.enable_x64(True), jax.transfer_guard("allow"), jax.ensure_compile_time_eval():
        return jax.device_put(np.asarray(array), device)
