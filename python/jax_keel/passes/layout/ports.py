"""Arguments and results that are not row-major. It works on MLIR, before `read`.

Inside a program every array is row-major. A port with another layout keeps its shape, but its bytes are those of the
transposed array, so `main` gains a reshape and a transpose there, which fusion then absorbs.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_keel.errors import KeelError
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.modules import bytecode, main_of, port_attributes, redirection


def port_layouts(main: Any) -> tuple[list[list[int]], list[list[int]]]:
    """For each argument and each result, its axes from minor to major. None are listed for row-major."""
    arguments, results = (
        ["default" if mode is None else mode.value for mode in port_attributes(main, side, "mhlo.layout_mode")]
        for side in ("arg", "res")
    )
    *_, terminator = main.regions[0].blocks[0].operations
    chosen = [_choose(x) if mode == "auto" else _parse(mode) for mode, x in zip(results, terminator.operands)]
    return [_parse(mode) for mode in arguments], chosen


def _choose(result: Any) -> list[int]:
    """A transposed array stays in the order that it had, so that nothing is moved."""
    if not isinstance(result, ir.OpResult) or result.owner.name != "stablehlo.transpose":
        return []
    permutation = list(result.owner.attributes["permutation"])
    return _unless_row_major([permutation.index(axis) for axis in reversed(range(len(permutation)))])


def _unless_row_major(axes: list[int]) -> list[int]:
    return [] if axes == sorted(axes, reverse=True) else axes


def _parse(mode: str) -> list[int]:
    """Of XLA's "{0,1}"."""
    if mode in ("auto", "default"):
        return []
    # An element's size in bits and a memory space say nothing about the order.
    if not (match := re.fullmatch(r"\{([\d,]*)(?::(?:[ES]\(\d+\))*)?\}", mode)):
        raise KeelError(f"Keel stores arrays without tiles, but the program asks for the layout {mode}.")
    axes = [int(axis) for axis in re.findall(r"\d+", match[1])]
    if sorted(axes) != list(range(len(axes))):
        raise KeelError(f"A layout must name each axis of its array once, but the program asks for {mode}.")
    return _unless_row_major(axes)


def store_ports(code: bytes, layouts: Sequence[Sequence[int]]) -> bytes:
    """`layouts` are from `port_layouts`, for each argument and then each result."""
    with mlir.opened(code) as module, module.context, ir.Location.unknown():
        block = main_of(module).regions[0].blocks[0]
        *_, terminator = block.operations
        with ir.InsertionPoint.at_block_begin(block):
            for argument, layout in zip(block.arguments, layouts):
                if layout:
                    redirection(argument)(_load(argument, layout[::-1]))
        with ir.InsertionPoint(terminator):
            for position, layout in enumerate(layouts[len(block.arguments) :]):
                if layout:
                    result = terminator.operands[position]
                    terminator.operands[position] = stablehlo.reshape(
                        result.type, stablehlo.transpose(result, layout[::-1])
                    )
        return bytecode(module)


def _load(port: Any, order: Sequence[int]) -> Any:
    stored = ir.RankedTensorType.get([port.type.shape[axis] for axis in order], port.type.element_type)
    return stablehlo.transpose(stablehlo.reshape(stored, port), [order.index(axis) for axis in range(len(order))])
