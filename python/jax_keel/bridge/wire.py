"""Moves bytes between processes with jaxlib's Gloo, by running collective permutations on the stock client.

plugin/transport.cc calls it from a courier's thread. `Transport` in xla_ffi/handlers/courier.h is the contract.
"""

from __future__ import annotations

import contextlib
import json
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import distributed

from jax_keel.bridge import job, stock
from jax_keel.errors import KeelError

# A process that leaves the job puts a note here, in the key-value store. Without one, whoever waits for it would do so
# until the job's timeout, since it keeps its connections while it waits for the others to leave too.
_NOTES = "keel/left"

# For each route of this process, how many shifts have ended.
_shifts: dict[str, int] = {}
# The routes whose couriers are inside jaxlib.
_waiting: set[str] = set()
_is_exiting = threading.Event()
# Enough for the other processes to exit too, which closes their connections.
_EXIT_SECONDS = 5


class Wire:
    def __init__(self, devices: Sequence[int], rank: int, lane: int, outboxes: Sequence[np.ndarray]) -> None:
        self._devices = [job.stock_devices()[number] for number in devices]
        self._own, self._outboxes = self._devices[rank], outboxes
        # XLA keeps one set of connections for each order of the devices, which gives the second lane its own.
        self._step = -1 if lane else 1
        self._name = ",".join(map(str, devices[:: self._step]))
        self._prepared: dict[tuple[int, ...], tuple[Any, list[jax.Array]]] = {}
        self._received: list[jax.Array] = []
        _shifts[self._name] = 0

    def shift(self, sizes: Sequence[int]) -> list[int]:
        self._received = []
        _waiting.add(self._name)
        try:
            executable, arguments = self._prepared.get(tuple(sizes)) or self._prepare(tuple(sizes))
            results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
            self._received = [shards[0].block_until_ready() for shards in results]
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            others = " or ".join(str(device.process_index) for device in self._devices if device != self._own)
            raise KeelError(f"The exchange with process {others} has failed. XLA says: {error}") from None
        finally:
            _waiting.discard(self._name)
            if _is_exiting.is_set():
                threading.Event().wait()
        _shifts[self._name] += 1
        inboxes = iter(self._received)
        return [next(inboxes).unsafe_buffer_pointer() if size else 0 for size in sizes]

    def check(self) -> None:
        notes: list[tuple[str, str]] = []
        # A coordinator that has gone ends every process by itself.
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            notes = client.key_value_dir_get(_NOTES) if (client := distributed.global_state.client) else []
        members = {device.process_index for device in self._devices if device != self._own}
        for process, reason, shifts in (json.loads(note) for _, note in notes):
            if process in members and shifts.get(self._name, 0) <= _shifts[self._name]:
                raise KeelError(f"Process {process} has left the job without reaching this collective. {reason}")

    def _prepare(self, sizes: tuple[int, ...]) -> tuple[Any, list[jax.Array]]:
        """The arguments are the outboxes themselves, so they serve every shift of these sizes."""
        count, types, arguments = len(self._devices), [], []
        lines: list[str] = []
        for distance, (size, outbox) in enumerate(zip(sizes, self._outboxes, strict=True), 1):
            if size:
                pairs = [[replica, (replica + distance * self._step) % count] for replica in range(count)]
                types.append(f"tensor<{size}xui8>")
                lines.append(
                    f'%y{len(lines)} = "stablehlo.collective_permute"(%x{len(lines)}) '
                    f"{{source_target_pairs = dense<{pairs}> : tensor<{count}x2xi64>}} : ({types[-1]}) -> {types[-1]}"
                )
                with jax.transfer_guard("allow"):
                    arguments.append(jax.device_put(outbox[:size], self._own, may_alias=True))
                assert arguments[-1].unsafe_buffer_pointer() == outbox.ctypes.data
        parameters = ", ".join(f"%x{number}: {type}" for number, type in enumerate(types))
        results = ", ".join(f"%y{number}" for number in range(len(types)))
        text = f"""module @keel_shift attributes {{mhlo.num_replicas = {count} : i32}} {{
            func.func @main({parameters}) -> ({", ".join(types)}) {{
                {" ".join(lines)}
                return {results} : {", ".join(types)}
            }}
        }}"""
        self._prepared[sizes] = stock.compile_replicas(text, self._devices[:: self._step]), arguments
        return self._prepared[sizes]


def stop_couriers() -> None:
    """One whose launch was given up still waits in jaxlib, which crashes if it wakes while the interpreter ends."""
    _is_exiting.set()
    deadline = time.monotonic() + _EXIT_SECONDS
    while _waiting and time.monotonic() < deadline:
        time.sleep(0.01)


def leave(await_launches: Callable[[], None], shut_down: Callable[[Any], None], state: Any) -> None:
    """Round `jax.distributed.shutdown`, which JAX also calls at exit."""
    if state.client is not None:
        reason = "It has ended."
        # While the main thread lives, that is an error which a notebook or a debugger has shown and gone on from.
        if (error := getattr(sys, "last_value", None)) is not None and not threading.main_thread().is_alive():
            reason = f"It raised {type(error).__name__}: {error}".removesuffix(": ")
        else:
            await_launches()
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            state.client.key_value_set(f"{_NOTES}/{state.process_id}", json.dumps([state.process_id, reason, _shifts]))
    shut_down(state)
