"""Runs StableHLO's public test vectors on a JAX platform.

Each vector's inputs become arguments, so that constant folding cannot stand in for a kernel.
A case counts only where stock XLA:CPU passes it under the same comparison.

    python tests/compatibility/conformance.py [--platform keel] [--only REGEX] [--every N] ARCHIVE

ARCHIVE is a tar file of the .mlir files in stablehlo/testdata of openxla/stablehlo.
"""

import argparse
import faulthandler
import os
import re
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

os.environ.setdefault("JAX_KEEL_FALLBACK", "error")
sys.path.insert(0, str(Path(__file__).parent.parent))

import jax
import jax.extend.backend
import numpy as np
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from support.compare import assert_agrees, tolerance_of


def read_vectors(archive: Path) -> Iterator[tuple[str, str]]:
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.name.endswith(".mlir"):
                yield Path(member.name).stem, tar.extractfile(member).read().decode()


def find_function(module: ir.Module, name: str) -> ir.OpView | None:
    return next((f for f in module.body if f.attributes["sym_name"].value == name), None)


def find_call(block: ir.Block, callee: str) -> ir.OpView | None:
    calls = (op for op in block if op.operation.name == "func.call")
    return next((op for op in calls if op.attributes["callee"].value == callee), None)


def set_results(main: ir.OpView, values: list[ir.Value]) -> None:
    block = main.regions[0].blocks[0]
    block.operations[len(block.operations) - 1].erase()
    ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(block))
    signature = ir.FunctionType.get([a.type for a in block.arguments], [v.type for v in values])
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
    if "res_attrs" in main.attributes:
        del main.attributes["res_attrs"]


def take_checks(block: ir.Block) -> list[tuple[ir.Value, ir.Value]]:
    """Removes the check calls and returns their (actual, expected) operands."""
    pairs = []
    for op in [op for op in block if op.operation.name == "stablehlo.custom_call"]:
        actual, expected = op.operands
        producer = actual.owner
        if producer.name == "func.call" and producer.attributes["callee"].value == "expected":
            actual, expected = expected, actual
        pairs.append((actual, expected))
        op.erase()
    return pairs


def data_module(text: str) -> tuple[ir.Module, int]:
    """A module that returns the vector's inputs, then its expected values; and the input count."""
    module = ir.Module.parse(text)
    main = find_function(module, "main")
    block = main.regions[0].blocks[0]
    call = find_call(block, "inputs")
    inputs = list(call.results) if call else []
    set_results(main, inputs + [expected for _, expected in take_checks(block)])
    return module, len(inputs)


def program_module(text: str) -> ir.Module:
    """The vector's computation as a function of its inputs."""
    module = ir.Module.parse(text)
    main = find_function(module, "main")
    block = main.regions[0].blocks[0]
    actuals = [actual for actual, _ in take_checks(block)]
    set_results(main, actuals)
    if call := find_call(block, "inputs"):
        for result in call.results:
            result.replace_all_uses_with(block.add_argument(result.type, ir.Location.unknown()))
    set_results(main, list(block.operations[len(block.operations) - 1].operands))
    for name in ("inputs", "expected"):
        if call := find_call(block, name):
            call.erase()
            find_function(module, name).erase()
    return module


def execute(platform: str, module: ir.Module, inputs: list[np.ndarray]) -> list[np.ndarray]:
    backend = jax.extend.backend.get_backend(platform)
    device = backend.local_devices()[0]
    executable = backend.compile_and_load(
        module,
        executable_devices=xla_client.DeviceList((device,)),
        compile_options=jax.extend.backend.get_compile_options(1, 1, device_assignment=np.array([[device.id]])),
    )
    results = executable.execute_sharded([jax.device_put(x, device) for x in inputs])
    return [np.array(shards[0]) for shards in results.disassemble_into_single_device_arrays()]


def failure(platform: str, text: str, inputs: list, expected: list) -> str | None:
    try:
        for actual, wanted in zip(execute(platform, program_module(text), inputs), expected, strict=True):
            assert_agrees(actual, wanted, tolerance=tolerance_of(wanted.dtype))
    except Exception as error:
        return f"{type(error).__name__}: {error}".splitlines()[0][:160]
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archive", type=Path)
    parser.add_argument("--platform", default="keel")
    parser.add_argument("--only", default="", help="regular expression on the vector's name")
    parser.add_argument("--every", type=int, default=1, help="run each N-th vector")
    options = parser.parse_args()
    faulthandler.enable()
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_platforms", ",".join(dict.fromkeys(["cpu", options.platform])))
    jax.devices(options.platform)

    vectors = [v for v in read_vectors(options.archive) if re.search(options.only, v[0])]
    passed = failed = skipped = 0
    with mlir.make_ir_context(), ir.Location.unknown():
        for name, text in vectors[:: options.every]:
            try:
                module, count = data_module(text)
                data = execute("cpu", module, [])
            except jax.errors.JaxRuntimeError:
                skipped += 1
                continue
            case = (text, data[:count], data[count:])
            if not (why := failure(options.platform, *case)):
                passed += 1
            elif failure("cpu", *case):
                skipped += 1
            else:
                failed += 1
                print(f"FAIL {name}: {why}", flush=True)
    print(f"{passed} passed, {failed} failed, {skipped} skipped")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main())
