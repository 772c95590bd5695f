"""Every row of every table builds for its own architecture, and is chosen only where it applies."""

import dataclasses
import re
from pathlib import Path

import pytest

from jax_keel import codegen
from jax_keel.codegen import isa
from jax_keel.codegen.families.contraction import micro, tiling
from jax_keel.driver import builds
from jax_keel.ir.dtypes import BF16, F16, F32, F64
from jax_keel.machine.target import AVX512, AVX512_BF16, NEON, NEON_DOT, SSE2, TARGETS

ROWS = {
    f"{name}-{row.operands[0]}-{row.operands[1]}-{'-'.join(row.features)}": (name, row)
    for name, table in isa.ISAS.items()
    for row in table.micro_kernels
}
INTRINSICS = {"x86_64": "llvm.x86.", "aarch64": "llvm.aarch64."}


@pytest.mark.parametrize(("architecture", "row"), ROWS.values(), ids=ROWS)
def test_each_row_is_chosen_by_some_target_and_builds_there(architecture, row):
    own = [x for x in TARGETS.values() if x.architecture == architecture]
    choosers = [x for x in own if isa.best(x, row.operands, row.accumulator, 64) is row]
    assert choosers
    for target in choosers:
        code = micro.multiply(target, row, tiling.choose_tile(row, 96, 256, target)[0])
        assert not [x for name, x in INTRINSICS.items() if name != architecture and x in code.definition]
        text = builds.assembly([code], target)
        assert re.search(r"\t(\{vex\}\t)?(v?p?mul|vfmadd|vp?dp|v?pmadd|f?mla|[su]dot)", text) and not re.search(
            r"\t(call|bl\t)", text
        )


@pytest.mark.parametrize("row", isa.ISAS["aarch64"].micro_kernels, ids=lambda row: "-".join(map(str, row.operands)))
def test_a_tile_fills_the_32_registers_of_neon_and_spills_none(row):
    code = micro.multiply(NEON_DOT, row, tiling.choose_tile(row, 96, 256, NEON_DOT)[0])
    loops = re.findall(r"^(\.LBB\w+):.*\n((?:\t.*\n)+?)\t\S+\t.*\1\n", builds.assembly([code], NEON_DOT), re.MULTILINE)
    (steps,) = [body for _, body in loops if re.search(r"\t(f?mla|[su]dot)", body)]
    assert len(set(re.findall(r"\t(?:f?mla|[su]dot)\tv(\d+)", steps))) == 24 and "[sp" not in steps


@pytest.mark.parametrize(
    ("target", "operand", "accumulator", "depth", "group"),
    [
        (AVX512_BF16, BF16, F32, 64, 2),
        (AVX512_BF16, BF16, F32, 63, 1),
        (AVX512_BF16, BF16, F64, 64, 1),
        (AVX512_BF16, F16, F32, 64, 1),
        (AVX512, BF16, F32, 64, 1),
        (dataclasses.replace(AVX512_BF16, vector_bytes=32), BF16, F32, 64, 1),
        (dataclasses.replace(NEON, features=AVX512_BF16.features, vector_bytes=64), BF16, F32, 64, 1),
    ],
)
def test_a_row_needs_its_types_depth_features_vectors_and_architecture(target, operand, accumulator, depth, group):
    row = isa.best(target, (operand, operand), accumulator, depth)
    assert (row.depth_group, row.accumulator) == (group, accumulator)


def test_an_instruction_needs_its_feature():
    names = "convert_float16", "ieee_minimum", "mask_words", "rotate"
    found = [[name for name in names if isa.has(target, name)] for target in (SSE2, AVX512, NEON)]
    assert found == [[], ["convert_float16", "mask_words", "rotate"], ["convert_float16", "ieee_minimum"]]


def test_only_the_tables_know_an_architecture():
    paths = [x for x in Path(codegen.__file__).parent.rglob("*.py") if x.parent.name != "isa" and x.name != "native.py"]
    pattern = re.compile(r"llvm\.(x86|aarch64)|target\.(architecture|features)")
    assert not [path for path in paths if pattern.search(path.read_text())]
