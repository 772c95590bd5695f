"""A job of several processes under `jax.distributed`. The stock client that Keel keeps aside knows its devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import distributed

from jax_keel import config
from jax_keel.bridge import backends, hooks
from jax_keel.errors import KeelError


def has_several_processes() -> bool:
    return (distributed.global_state.num_processes or 1) > 1


def join() -> None:
    """For when Keel's client starts."""
    if not has_several_processes():
        return
    if not backends.stands_in():
        raise KeelError(
            "jax.distributed has started several processes, and Keel joins such a job only as the cpu platform. "
            "Set JAX_KEEL_AS_CPU=1 and leave keel out of JAX_PLATFORMS, or call jax_keel.jit inside shard_map."
        )
    hooks.wrap("jaxlib.xla_client:make_cpu_client", _make_stock_client)


def _make_stock_client(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Each of Keel's devices needs a stock twin. A courier has nothing to do but wait, so it runs the exchange too."""
    devices = config.settings().devices or keywords.get("num_devices")
    return stock(*arguments, **keywords | {"asynchronous": False, "num_devices": devices})


def client_options() -> dict[str, Any]:
    """Has Keel's client mirror the stock one's devices."""
    if not has_several_processes():
        return {}
    devices = stock_devices().values()
    return {
        "process": backends.stock_client().process_index(),
        "device_ids": [device.id for device in devices],
        "device_processes": [device.process_index for device in devices],
        "device_slices": [device.slice_index for device in devices if hasattr(device, "slice_index")],
    }


@functools.cache
def stock_devices() -> dict[int, Any]:
    return {device.id: device for device in backends.stock_client().devices()}


def processes_of(ids: Sequence[int]) -> tuple[int, ...]:
    """The process of each device, or nothing if all are in one."""
    if len(ids) < 2 or not (backends.stands_in() and has_several_processes()):
        return ()
    processes = tuple(stock_devices()[number].process_index for number in ids)
    return processes if len(set(processes)) > 1 else ()
