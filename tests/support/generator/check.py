"""Runs a program on Keel, and holds each element of its results to the reference evaluator's."""

import collections
import contextlib
import re
import warnings
import zlib

import jax
import numpy as np
from jax._src import config

import jax_keel
from jax_keel.driver import optimiser
from support.compare import assert_agrees, widened
from support.evaluator import evaluate
from support.evaluator.views import packed, unpacked
from support.generator import thresholds
from support.generator.coverage import observing


class Untraceable(Exception):
    """JAX refuses the program, so it says nothing about Keel."""


class Fault(AssertionError):
    """`stage` is the first after which the graph computes something else, or what else went wrong."""

    def __init__(self, stage, detail):
        super().__init__(f"{stage}: {detail}")
        self.stage = stage


@contextlib.contextmanager
def settings_of(program):
    with jax.enable_x64(program.x64), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        with jax.default_device(jax.devices("keel")[0]), jax_keel.options(fallback="error"):
            # JAX would pass a large constant as an argument.
            with config.embedded_constants_max_bytes(1 << 30), thresholds.applied(program.thresholds):
                yield


def _copy(graph):
    """With functions of its own, since later stages change them."""
    graph = graph.copy()
    for op in graph.walk():
        if op.name == "call":
            op.callee = _copy(op.callee)
    return graph


def _compile(program, stages, **options):
    """Also gives the arguments, and a copy of the graph after each of these stages."""
    graphs, reached = {}, ["lowering"]

    def keep(stage, graph, _):
        reached.append(stage.name)
        if stages is None or stage.name in stages:
            graphs[stage.name] = _copy(graph)

    with jax_keel.options(**options), observing(keep):
        function, arguments = program.function()
        try:
            traced = jax.jit(function, donate_argnums=program.donated_positions(), keep_unused=True).trace(*arguments)
        except Exception as error:
            raise Untraceable(f"{type(error).__name__}: {error}") from error
        try:
            return traced.lower().compile(), arguments, graphs
        except Exception as error:
            lines = str(error).splitlines()
            raise Fault(f"an error after {reached[-1]}", "\n".join([lines[0], *lines[1:][-7:]])) from error


def _run(program, compiled, arguments):
    inputs = [jax.device_put(x.copy(), may_alias=False) for x in arguments]
    try:
        results = [np.array(x) for x in compiled(*inputs)]
    except Exception as error:
        raise Fault("an error at run time", f"{type(error).__name__}: {error}") from error
    kept = [position for position in range(len(inputs)) if position not in program.donated_positions()]
    _require("an argument was overwritten", [inputs[n] for n in kept], [arguments[n] for n in kept])
    return results


def _require(stage, found, expected, errors=None):
    for position, (x, y) in enumerate(zip(found, expected, strict=True)):
        try:
            assert_agrees(x, y, error=errors[position] if errors else 0.0, label=f"result {position}")
        except AssertionError as error:
            raise Fault(stage, error) from None


def require_within(stage, found, expected):
    _require(stage, found, [x.value for x in expected], [x.errors for x in expected])


def _evaluate_as(declared, graph, arguments):
    """With the ports of the graph as it was read, some of which a stage turns into their bytes."""
    ports = zip(arguments, declared.parameters, graph.parameters, strict=True)
    found = evaluate(graph, [x if old.dtype is new.dtype else packed(x, old.dtype.bits) for x, old, new in ports])
    ports = zip(found, declared.results, graph.results, strict=True)
    return [x if old.dtype is new.dtype else unpacked(x, old) for x, old, new in ports]


def check_stages(graphs, arguments):
    """The results after each stage must overlap those of the graph as it was read."""
    expected = evaluate(graphs["read"], arguments)
    for stage, graph in list(graphs.items())[1:]:
        try:
            found = _evaluate_as(graphs["read"], graph, arguments)
        except Exception as error:
            raise Fault(stage, f"its graph cannot be evaluated: {error!r}") from error
        errors = [x.errors + y.errors for x, y in zip(found, expected, strict=True)]
        _require(stage, [x.value for x in found], [x.value for x in expected], errors)


def _within_budget(program, scratch):
    """If the budget is too small, the one that the error names must do."""
    try:
        return _compile(program, (), memory_budget=int(scratch * program.budget))[0]
    except Fault as fault:
        if not (least := re.search(r"Raise the budget to at least (\d+) bytes", str(fault))):
            raise
    return _compile(program, (), memory_budget=int(least[1]))[0]


def digest(results):
    """Of the bits, but for those of a NaN."""
    plain = [x if x.dtype.kind in "biu" else np.where(np.isnan(x), np.nan, widened(x)) for x in results]
    return zlib.crc32(b"".join(x.tobytes() for x in plain))


def check(program, *, every_stage=False, counts=None):
    """Raises `Fault`, or gives the digest of the results. The stages are evaluated only to find who is to blame."""
    counts = collections.Counter() if counts is None else counts
    with settings_of(program):
        compiled, arguments, graphs = _compile(program, None if every_stage else ["read"])
        if every_stage:
            check_stages(graphs, arguments)
        expected, found = evaluate(graphs["read"], arguments), _run(program, compiled, arguments)
        try:
            require_within("codegen/plan", found, expected)
        except Fault:
            check_stages(_compile(program, None)[2], arguments)
            raise
        # The first run was mostly of provisional code.
        optimiser.wait()
        _require("a second run", _run(program, compiled, arguments), found)
        if program.budget and (scratch := compiled.memory_analysis().temp_size_in_bytes):
            thrifty = _within_budget(program, scratch)
            counts["budget met by another plan"] += thrifty.memory_analysis().temp_size_in_bytes < scratch
            _require("memory budget", _run(program, thrifty, arguments), found)
    for x in expected:
        shares = {
            "exact": x.errors == 0,
            "bounded": (x.errors > 0) & (x.errors < np.inf),
            "unsettled": x.errors == np.inf,
        }
        counts.update({f"results {name}": float(mask.mean()) for name, mask in shares.items() if mask.size})
    return digest(found)


def check_stock(program):
    """Holds stock XLA:CPU to the evaluator, for a second opinion on the evaluator and on Keel's reader."""
    with settings_of(program):
        _, arguments, graphs = _compile(program, ["read"])
        with jax.default_device(jax.devices("cpu")[0]):
            found = jax.jit(program.function()[0])(*arguments)
        require_within("stock", found, evaluate(graphs["read"], arguments))
