"""DLPack for Keel's arrays. jaxlib refuses it to a platform that it does not know, so a stock array stands in."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np
from jax._src.array import ArrayImpl
from jax._src.dlpack import DLDeviceType

from jax_keel.bridge import backends


@functools.cache
def install() -> None:
    export, locate = ArrayImpl.__dlpack__, ArrayImpl.__dlpack_device__

    @functools.wraps(export)
    def export_any(array: Any, **keywords: Any) -> Any:
        return export(_stock_view(array) if _is_on_keel(array) else array, **keywords)

    @functools.wraps(locate)
    def locate_any(array: Any) -> Any:
        return (DLDeviceType.kDLCPU, 0) if _is_on_keel(array) else locate(array)

    ArrayImpl.__dlpack__, ArrayImpl.__dlpack_device__ = export_any, locate_any  # type: ignore[assignment,method-assign]


def _is_on_keel(array: Any) -> bool:
    return [device.platform for device in array.sharding.device_set] == [backends.PLATFORM]


def _stock_view(array: Any) -> Any:
    """The same memory, which the NumPy view between the two keeps alive and safe from donation."""
    with jax.enable_x64(True), jax.transfer_guard("allow"):
        return jax.device_put(np.asarray(array), backends.client("cpu").local_devices()[0])
