"""Runs what `explain` has compiled, and writes into its report what each kernel did."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jax_keel import _native
from jax_keel.bridge.request import Request
from jax_keel.debug import limits, trips, work
from jax_keel.debug.report import Kernel, Report
from jax_keel.debug.summaries import to_numpy
from jax_keel.driver import artifacts, loading, optimiser, session
from jax_keel.errors import KeelError
from jax_keel.ir.stablehlo.reader import read
from jax_keel.machine.target import host_target
from jax_keel.passes.canonical.inline import inline
from jax_keel.plan.layout import Layout, Step

if TYPE_CHECKING:
    from jax_keel.passes.distributed.spmd.tiling import Tiling

# The first launch pays for fresh pages and sleeping threads, and in any a kernel may lose its core for a while.
_MOST_RUNS, _ENOUGH_SECONDS = 5, 1.0


@dataclass
class Profiler:
    local: session.Bytecode
    request: Request
    devices: int
    layout: Layout
    program: _native.Program
    # By site, each with the number of threads that may run it at once.
    steps: Sequence[tuple[Step, int]]
    leaves: Sequence[Any]

    def __call__(self, report: Report) -> None:
        """On several devices, the figures are the mean of theirs."""
        arguments = self._arguments()
        optimiser.wait()
        may_repeat = not self.layout.graph.has_effect
        timings = self._timings(arguments, _MOST_RUNS if may_repeat else 1)
        counted = self._mean_trips(arguments) if may_repeat else {}
        for kernel in report.kernels:
            step, workers = self.steps[kernel.site]
            start, seconds, calls = timings.get(kernel.site, (None, 0.0, 0))
            kernel.start, kernel.seconds = start, seconds / self.devices / workers
            kernel.calls, kernel.flops = -(-int(calls) // self.devices), work.flops(step, counted)
            self._compare_with_limits(kernel, work.is_double(step))
        report.flops = sum(kernel.flops * (kernel.calls or 0) for kernel in report.kernels)

    def _timings(self, arguments: list[list[np.ndarray]], most_runs: int) -> dict[int, tuple[float, float, int]]:
        """By site: its start, its least time in any run, and its calls."""
        timings: dict[int, tuple[float, float, int]] = {}
        deadline = time.monotonic() + _ENOUGH_SECONDS
        for run in range(1, most_runs + 1):
            for site, _, start, seconds, calls in self.program.run_timed(*arguments)[1]:
                timings[site] = start, min(seconds, timings[site][1]) if site in timings else seconds, calls
            if run > 1 and time.monotonic() > deadline:
                break
        return timings

    def _compare_with_limits(self, kernel: Kernel, is_double: bool) -> None:
        """The devices share one machine."""
        if kernel.seconds and kernel.calls and (kernel.flops or kernel.bytes):
            least = {
                "FLOPs": kernel.flops * (1 + is_double) / limits.flop_rate(),
                "bytes": kernel.bytes / limits.bandwidth(kernel.bytes * self.devices),
            }
            kernel.bound = max(least, key=least.__getitem__)
            kernel.utilisation = min(least[kernel.bound] * kernel.calls * self.devices / kernel.seconds, 1.0)

    def _arguments(self) -> list[list[np.ndarray]]:
        """Each device's."""
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self.leaves):
            raise KeelError("profile runs the function, so explain must be given arrays, and not only their shapes.")
        ports, split = self.layout.arguments, self.local.split
        given = [()] * (len(ports) - len(self.leaves)) + list(self.leaves)
        arrays = [to_numpy(x).astype(port.dtype.numpy) for x, port in zip(given, ports, strict=True)]
        if split is None:
            return [arrays] * self.devices
        return [
            [_shard(x, tiling, device) for x, tiling in zip(arrays, split.arguments, strict=True)]
            for device in range(self.devices)
        ]

    def _mean_trips(self, arguments: list[list[np.ndarray]]) -> work.Trips:
        """By one more run, of a program that only counts."""
        if not (keys := trips.hidden_loops(self.layout.graph)):
            return {}
        module = dataclasses.replace(read(self.local.code), donors={}, spare_donors=())
        names = trips.return_counts(inline(module.graph), keys)
        options = dataclasses.replace(self.request.options, memory_budget=None, save_graphs=None)
        counting = session.Session(module, dataclasses.replace(self.request, options=options), host_target())
        product = artifacts.assemble(session.plan(counting), counting.builds)
        results, _ = loading.bind(product, counting.request, module.sources).run_timed(*arguments)
        counts = dict(zip(names, map(int, results), strict=True))
        return {key: n / max(counts[key, trips.STARTS], 1) for (key, what), n in counts.items() if what == trips.TRIPS}


def _shard(x: np.ndarray, tiling: Tiling, device: int) -> np.ndarray:
    """Of an array that is a sum over devices, the first term is all of it."""
    tile, term = divmod(tiling.held[device], tiling.terms)
    for axis, (count, at) in enumerate(zip(tiling.counts, np.unravel_index(tile, tiling.counts), strict=True)):
        x = np.split(x, count, axis)[at] if count > 1 else x
    return np.zeros_like(x) if term else x
