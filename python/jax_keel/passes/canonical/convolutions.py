"""Convolutions as `dot_general` over windows of the padded input, so that one generator serves every contraction.

A convolution and its filter gradient give the input the same layout, so they share one padded copy.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from jax_keel.ir import dtypes, ops
from jax_keel.ir.graph import Value
from jax_keel.ir.rewrite import rule

# An input with fewer elements is too small for Winograd's algorithm to pay.
_LEAST_TRANSPOSED = 1 << 16
_CHANNELS_LAST = ops.Encoding((0, 2, 3, 1))


@dataclass(frozen=True)
class _Phases:
    """Along one spatial axis, `count` neighbouring outputs of each period that all read the same inputs.

    In period q, the i-th of them is the sum over t < taps of `x[start + q * stride + t * dilation]` times
    `kernel[first_tap - i + t * tap_step]`.
    """

    count: int
    periods: int
    taps: int
    start: int = 0
    stride: int = 1
    dilation: int = 1
    first_tap: int = 0
    tap_step: int = 1

    @property
    def stop(self) -> int:
        return self.start + (self.periods - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def _split_into_phases(op: ops.Convolution, spatial: int) -> list[_Phases]:
    """A dilated input is mostly inserted zeros. Which taps miss them repeats with a period along the output."""
    size = op.operands[1].shape[op.kernel_spatial_dimensions[spatial]]
    outputs = op.result.shape[op.output_spatial_dimensions[spatial]]
    stride, holes, dilation = op.window_strides[spatial], op.lhs_dilation[spatial], op.rhs_dilation[spatial]
    period, tap_step = min(holes // math.gcd(stride, holes), outputs), holes // math.gcd(dilation, holes)
    periods = -(-outputs // period)
    steps = {"stride": stride // math.gcd(stride, holes), "dilation": dilation * tap_step // holes}
    runs: list[_Phases] = []
    for phase in range(period):
        origin = phase * stride - op.padding[spatial][0]
        tap = next((tap for tap in range(min(tap_step, size)) if (origin + tap * dilation) % holes == 0), None)
        if tap is None:
            run = _Phases(1, periods, 0)
        else:
            taps, start = len(range(tap, size, tap_step)), (origin + tap * dilation) // holes
            run = _Phases(1, periods, taps, start, first_tap=tap, tap_step=tap_step, **steps)
        last = runs[-1] if runs else None
        if last and run == replace(last, count=1, first_tap=last.first_tap - last.count if last.taps else 0):
            runs[-1] = replace(last, count=last.count + 1)
        else:
            runs.append(run)
    return runs


@dataclass(frozen=True)
class _Named:
    """An array whose axes have names."""

    value: Value
    names: list[Hashable]

    def split(self, name: Hashable, outer: Hashable, count: int) -> _Named:
        if count == 1:
            return self
        axis, shape = self.names.index(name), self.value.shape
        value = ops.reshape(self.value, (*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :]))
        return _Named(value, [*self.names[:axis], outer, *self.names[axis:]])

    def windows(self, name: Hashable, inner: Hashable, start: int, outer: range, within: range) -> _Named:
        """Axis `name` counts `outer`, and a new axis counts `within`, from element `start` on."""
        axis = self.names.index(name)
        stop = start + outer[-1] + within[-1] + 1
        if len(within) == 1:
            return _Named(ops.slice_axis(self.value, axis, start, stop, outer.step), self.names)
        if len(outer) == 1:
            names = [inner if other == name else other for other in self.names]
            return _Named(ops.slice_axis(self.value, axis, start, stop, within.step), names)
        part = ops.slice_axis(self.value, axis, start, stop)
        return _Named(ops.windows(part, [axis], [len(within)], [outer.step], [within.step]), [*self.names, inner])

    def axes(self, names: Sequence[Hashable]) -> list[int]:
        return [self.names.index(name) for name in names if name in self.names]


def _steps(count: int, step: int) -> range:
    return range(0, count * step, step)


def _name_axes(value: Value, spatial: Sequence[int], role: str, others: dict[int, Hashable]) -> _Named:
    names = others | {axis: (role, position) for position, axis in enumerate(spatial)}
    return _Named(value, [names[axis] for axis in range(value.rank)])


def _pad_input(op: ops.Convolution, phases: list[list[_Phases]]) -> tuple[Value, list[int]]:
    """The input with all the padding that any phase reads, and the low padding of each spatial axis."""
    x = op.operands[0]
    low, high = [0] * x.rank, [0] * x.rank
    for axis, runs in zip(op.input_spatial_dimensions, phases, strict=True):
        low[axis] = max([0, *(-run.start for run in runs if run.taps)])
        high[axis] = max([0, *(run.stop - x.shape[axis] for run in runs if run.taps)])
    return ops.pad(x, ops.constant(0, x.dtype), low, high), [low[axis] for axis in op.input_spatial_dimensions]


def _contract(op: ops.Convolution, x: _Named, kernel: _Named, runs: Sequence[_Phases]) -> Value:
    """One run of phases of each spatial axis, in the output's layout with a phase axis after each spatial one."""
    order: list[Hashable] = []
    shape: list[int] = []
    for axis, extent in enumerate(op.result.shape):
        if axis in op.output_spatial_dimensions:
            spatial = op.output_spatial_dimensions.index(axis)
            order += [("period", spatial), ("phase", spatial)]
            shape += [runs[spatial].periods, runs[spatial].count]
        else:
            order += ["batch"] if axis == op.output_batch_dimension else ["group", "output"]
            shape.append(extent)
    if not all(run.taps for run in runs):
        return ops.splat(0, op.result.dtype, shape)

    # Sums run in the order of the input's memory.
    summed = [("tap", name[1]) if isinstance(name, tuple) else name for name in x.names]
    summed = [name for name in summed if name not in ("batch", "group")]
    for spatial, run in enumerate(runs):
        period, phase, tap = ("period", spatial), ("phase", spatial), ("tap", spatial)
        x = x.windows(period, tap, run.start, _steps(run.periods, run.stride), _steps(run.taps, run.dilation))
        lowest = run.first_tap - run.count + 1
        kernel = kernel.windows(phase, tap, lowest, range(run.count), _steps(run.taps, run.tap_step))
        kernel = _Named(ops.reverse(kernel.value, kernel.axes([phase])), kernel.names)
    contracting, batching = (x.axes(summed), kernel.axes(summed)), (x.axes(["group"]), kernel.axes(["group"]))
    names = ["group"] * len(batching[0]) + [name for name in x.names + kernel.names if name not in (*summed, "group")]
    dot = ops.dot_general(x.value, kernel.value, contracting, batching, op.result.dtype, op.allows_winograd)
    product = _Named(dot, names)
    return ops.reshape(ops.transpose(product.value, product.axes(order)), shape)


@rule(ops.Convolution)
def allow_winograd(op: ops.Convolution) -> None:
    """Only at the user's wish, since it keeps neither exact zeros nor signs."""
    op.allows_winograd = not op.is_precise


@rule(ops.Convolution)
def put_channels_last(op: ops.Convolution) -> None:
    """Winograd's algorithm wants vectors of channels, and an input that is copied for its padding can have them."""
    x, kernel = op.operands
    if op.input_spatial_dimensions != (2, 3) or not any(map(any, op.padding)) or not op.allows_winograd:
        return
    sides = ((kernel, op.kernel_spatial_dimensions), (op.result, op.output_spatial_dimensions))
    is_three_by_three = any(all(value.shape[axis] == 3 for axis in axes) for value, axes in sides)
    steps = (*op.window_strides, *op.lhs_dilation, *op.rhs_dilation, op.feature_group_count, op.batch_group_count)
    counts = x.shape[1], op.result.shape[op.output_feature_dimension]
    is_wide = all(count >= 32 and count % 16 == 0 for count in counts) and x.size >= _LEAST_TRANSPOSED
    if is_three_by_three and is_wide and set(steps) == {1} and x.dtype in (dtypes.F32, dtypes.F64):
        op.operands[0] = ops.pack(x, _CHANNELS_LAST)
        op.input_spatial_dimensions = _CHANNELS_LAST.places(op.input_spatial_dimensions)
        others = op.input_batch_dimension, op.input_feature_dimension
        op.input_batch_dimension, op.input_feature_dimension = _CHANNELS_LAST.places(others)


@rule(ops.Convolution)
def convolution_to_dots(op: ops.Convolution) -> Value:
    """convolution(x, kernel) = dot_general(windows(pad(x)), kernel), once for each run of phases."""
    phases = [_split_into_phases(op, spatial) for spatial in range(op.result.rank - 2)]
    padded, lows = _pad_input(op, phases)
    roles: dict[int, Hashable] = {op.input_batch_dimension: "batch", op.input_feature_dimension: "input"}
    x = _name_axes(padded, op.input_spatial_dimensions, "period", roles)
    x = x.split("input", "group", op.feature_group_count).split("batch", "group", op.batch_group_count)
    flipped = ops.reverse(op.operands[1], list(itertools.compress(op.kernel_spatial_dimensions, op.window_reversal)))
    roles = {op.kernel_input_feature_dimension: "input", op.kernel_output_feature_dimension: "output"}
    kernel = _name_axes(flipped, op.kernel_spatial_dimensions, "phase", roles)
    kernel = kernel.split("output", "group", op.feature_group_count * op.batch_group_count)

    def interleave(chosen: list[_Phases]) -> Value:
        spatial = len(chosen)
        if spatial == len(phases):
            return _contract(op, x, kernel, chosen)
        parts = [interleave([*chosen, replace(run, start=run.start + lows[spatial])]) for run in phases[spatial]]
        axis = op.output_spatial_dimensions[spatial]
        return ops.concatenate(parts, axis + sum(other <= axis for other in op.output_spatial_dimensions))

    shape = list(op.result.shape)
    for axis, runs in zip(op.output_spatial_dimensions, phases, strict=True):
        shape[axis] = runs[0].periods * sum(run.count for run in runs)
    return ops.slice(ops.reshape(interleave([]), shape), [0] * len(shape), op.result.shape)


WINOGRAD_RULES = allow_winograd
RULES = put_channels_last + convolution_to_dots
