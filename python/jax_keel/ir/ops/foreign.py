"""StableHLO's ops that have no kernel. `unify` rewrites them into others, and any that it leaves go to the fallback."""

from __future__ import annotations

from typing import Any, Literal

from jax_keel.ir.axes import Axes
from jax_keel.ir.graph import Op

Padding = tuple[tuple[int, int], ...]


class Foreign(Op):
    # As MLIR prints them, so that the op can be written back.
    mlir_name: str = ""
    mlir_attributes: tuple[tuple[str, str], ...] = ()


class Unknown(Foreign):
    """An op that Keel has no class for, or one with an attribute that its class lacks."""

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.mlir_name.removeprefix("stablehlo.")


class Windowed(Foreign):
    window_strides: Axes
    padding: Padding

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        """Whatever scales a window is 1 by default."""
        ones = [key for key in cls.fields if key.endswith(("strides", "dilation", "dilations", "window_dimensions"))]
        return dict.fromkeys(ones, (1,) * rank) | {"padding": ((0, 0),) * rank} | attributes


class Pooling(Windowed):
    window_dimensions: Axes

    @property
    def windowed_axes(self) -> list[int]:
        steps = zip(self.window_dimensions, self.window_strides, self.padding, strict=True)
        return [axis for axis, step in enumerate(steps) if step != (1, 1, (0, 0))]


class ReduceWindow(Pooling, name="reduce_window"):
    base_dilations: Axes
    window_dilations: Axes


class Convolution(Windowed, name="convolution"):
    lhs_dilation: Axes
    rhs_dilation: Axes
    window_reversal: tuple[bool, ...]
    feature_group_count: int
    batch_group_count: int
    input_batch_dimension: int
    input_feature_dimension: int
    input_spatial_dimensions: Axes
    kernel_input_feature_dimension: int
    kernel_output_feature_dimension: int
    kernel_spatial_dimensions: Axes
    output_batch_dimension: int
    output_feature_dimension: int
    output_spatial_dimensions: Axes
    # The highest precision is asked for.
    is_precise: bool = False
    allows_winograd: bool = False

    @classmethod
    def read(cls, attributes: dict[str, Any], rank: int) -> dict[str, Any]:
        return {"window_reversal": (False,) * (rank - 2)} | super().read(attributes, rank - 2)


class Fft(Foreign, name="fft"):
    fft_type: Literal["FFT", "IFFT", "RFFT", "IRFFT"]
    fft_length: Axes


class Cholesky(Foreign, name="cholesky"):
    lower: bool = False


class Rng(Foreign, name="rng"):
    rng_distribution: Literal["UNIFORM", "NORMAL"]


class RngBitGenerator(Foreign, name="rng_bit_generator"):
    rng_algorithm: Literal["DEFAULT", "THREE_FRY", "PHILOX"]


class TopK(Foreign, name="top_k"):
    spelling = ("k",)


class MapRegion(Foreign, name="map"):
    spelling = ("dimensions",)


class Broadcast(Foreign, name="broadcast"):
    spelling = ("broadcast_sizes",)


class GetDimensionSize(Foreign, name="get_dimension_size"):
    dimension: int


class DynamicIota(Foreign, name="dynamic_iota"):
    iota_dimension: int


class DynamicBroadcastInDim(Foreign, name="dynamic_broadcast_in_dim"):
    broadcast_dimensions: Axes
    spelling = ("known_expanding_dimensions", "known_nonexpanding_dimensions")


# fmt: off
class SelectAndScatter(Pooling, name="select_and_scatter"): ...
class PlainDot(Foreign, name="dot"): ...
class DynamicReshape(Foreign, name="dynamic_reshape"): ...
class DynamicPad(Foreign, name="dynamic_pad"): ...
class RealDynamicSlice(Foreign, name="real_dynamic_slice"): ...
# fmt: on
