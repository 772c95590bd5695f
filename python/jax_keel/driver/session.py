"""The compiler: a StableHLO module in, an executable out, by one list of stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING

from jax_keel import _native
from jax_keel.bridge import transformations
from jax_keel.bridge.request import Request, request
from jax_keel.codegen.schedule import reschedule, schedule
from jax_keel.debug.graph_files import GraphFiles
from jax_keel.driver import artifacts, collector, handlers, optimiser, serialized
from jax_keel.driver.artifacts import Stamp
from jax_keel.driver.builds import Builds, prompt_switches
from jax_keel.driver.loading import Origin, bind, load
from jax_keel.ir.graph import Graph, Value
from jax_keel.ir.kernel import Kernel
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.printing import through_hlo
from jax_keel.ir.stablehlo.reader import Module, module_attributes, read, source_table
from jax_keel.ir.verifier import (
    CANONICAL,
    ENCODED,
    FUSED,
    GLOBAL,
    INLINED,
    LOCAL,
    NATIVE,
    ORDERED,
    READ,
    ROUNDED,
    SCHEDULED,
    SELECTED,
    Level,
)
from jax_keel.machine.target import Target, host_target
from jax_keel.passes.attention import fuse_attention
from jax_keel.passes.canonical import unify
from jax_keel.passes.canonical.functions import inline_all_but_blocks, splice
from jax_keel.passes.canonical.inline import inline
from jax_keel.passes.canonical.partition import partition
from jax_keel.passes.distributed.buckets import bucket_all_reduces
from jax_keel.passes.distributed.collectives import lower_collectives
from jax_keel.passes.distributed.processes import note_processes, order_crossings
from jax_keel.passes.distributed.sparse_updates import update_sparsely
from jax_keel.passes.fusion import fuse
from jax_keel.passes.fusion.multiply_adds import join_multiply_adds
from jax_keel.passes.fusion.tiny import fuse_tiny
from jax_keel.passes.layout.columns import carry_columns_first
from jax_keel.passes.layout.encodings import encode
from jax_keel.passes.layout.ports import store_ports
from jax_keel.passes.layout.sub_bytes import is_packed, pack_computed_results, pack_ports
from jax_keel.passes.loops.checkpoints import checkpoint_scans, has_scans_to_checkpoint
from jax_keel.passes.loops.hoisting import hoist_kernels
from jax_keel.passes.loops.one_pass import share_passes
from jax_keel.passes.loops.outputs import blank_scan_outputs
from jax_keel.passes.loops.parallel import parallelise
from jax_keel.passes.loops.products import defer_loop_dots
from jax_keel.passes.loops.slabs import slabs
from jax_keel.passes.loops.sunk import mark_sunk_loops
from jax_keel.passes.select import is_small, select
from jax_keel.passes.simplify import simplify
from jax_keel.passes.simplify.narrowing import narrow
from jax_keel.plan.double_buffer import double_buffer
from jax_keel.plan.executable import Executable
from jax_keel.plan.layout import Layout
from jax_keel.plan.memory import fits, lay_out
from jax_keel.plan.order import order
from jax_keel.plan.program import Port

if TYPE_CHECKING:
    from jax_keel.passes.distributed.spmd import Partitioned


@dataclass
class Session:
    """One compilation. A small program gets generic kernels, which take their extents at run time."""

    module: Module
    request: Request
    target: Target
    is_generic: bool = False
    # Its ports are a device's arrays, in which elements of two or four bits share bytes. NumPy's do not.
    packs_ports: bool = False
    # The functions whose calls have stayed, with how many. They go through the stages beside the program.
    blocks: dict[Graph, int] = field(default_factory=dict)
    # Of the stacks that a memory budget makes scans compute twice.
    checkpointed_bytes: int = 0
    builds: Builds = field(init=False)

    def __post_init__(self) -> None:
        self.builds = Builds(self.target, optimiser.anticipate)

    def is_small(self, graph: Graph) -> bool:
        """A program with blocks is not, and nor is any of its blocks."""
        return not self.blocks and is_small(graph)


@dataclass(frozen=True)
class Bytecode:
    """A module before it is read, with what its caller has settled: the devices, and each port's layout."""

    code: bytes
    partitions: int = 1
    layouts: Sequence[Sequence[int]] = ()
    # Of each device, if they are in several.
    processes: Sequence[int] = ()
    split: Partitioned | None = None


@dataclass(frozen=True)
class ModuleStage:
    """A stage that works on MLIR. What these leave is what the caches know a program by."""

    name: str
    needs: Level
    gives: Level
    run: Callable[[Bytecode], Bytecode]


@dataclass(frozen=True)
class Stage:
    """It takes a graph of the level that it `needs`, and leaves one of the level that it `gives`."""

    name: str
    needs: Level
    gives: Level
    run: Callable[[Graph, Session], Graph]


# Is told each stage that has run, and the graph that it left.
Observer = Callable[[Stage, Graph, Session], None]


def _spmd(module: Bytecode) -> Bytecode:
    if module.partitions == 1:
        return module
    from jax_keel.passes.distributed.spmd import partition_module

    split = partition_module(module.code, module.partitions)
    return replace(module, code=split.code, split=split)


def _note_processes(module: Bytecode) -> Bytecode:
    return replace(module, code=note_processes(module.code, module.processes)) if module.processes else module


def _transform(module: Bytecode) -> Bytecode:
    if not transformations.registered:
        return module
    return replace(module, code=through_hlo(module.code, transformations.transform))


def _store_ports(module: Bytecode) -> Bytecode:
    return replace(module, code=store_ports(module.code, module.layouts)) if any(module.layouts) else module


def _inline(graph: Graph, session: Session) -> Graph:
    if session.request.has_probes or session.module.devices > 1:
        return inline(graph, merge=not session.request.has_probes)
    session.blocks = inline_all_but_blocks(graph)
    return graph


def _pack_results(graph: Graph, session: Session) -> Graph:
    return pack_computed_results(graph) if session.packs_ports and graph not in session.blocks else graph


def _pack_ports(graph: Graph, session: Session) -> Graph:
    if session.packs_ports and graph not in session.blocks and any(map(is_packed, graph.parameters + graph.results)):
        session.blocks = pack_ports(graph)
    return graph


def _schedule(graph: Graph, session: Session) -> Graph:
    calls = session.blocks.get(graph, 1)

    def start(kernel: Kernel, least_runs: float, likely_runs: float, to_come: int) -> None:
        session.builds.start(kernel, least_runs * calls, likely_runs * calls, to_come)

    return schedule(graph, session.target, threads=_native.thread_count(), generic=session.is_generic, started=start)


def _splice(graph: Graph, session: Session) -> Graph:
    session.blocks = {}
    return splice(graph)


def _splice_for_budget(graph: Graph, session: Session) -> Graph:
    """A budget must see every array."""
    return graph if session.request.options.memory_budget is None else _splice(graph, session)


def _checkpoint(graph: Graph, session: Session) -> Graph:
    """All scans or none, so that a budget which a refusal names leads to the same graph or is met without."""
    budget, module = session.request.options.memory_budget, session.module
    if budget is None or not has_scans_to_checkpoint(graph):
        return graph
    if fits(order(double_buffer(graph.copy()), module.donors), module.donors, module.spare_donors, budget):
        return graph
    session.checkpointed_bytes = checkpoint_scans(graph)
    return reschedule(graph, session.target, _native.thread_count())


def _fuse_tiny(graph: Graph, session: Session) -> Graph:
    if not session.is_small(graph):
        return fuse_tiny(graph)
    session.is_generic = True
    return graph


def _instrument(graph: Graph, session: Session) -> Graph:
    if not session.request.has_probes:
        return graph
    from jax_keel.debug.probes import instrument

    return instrument(graph, session.request, partial(_compile_graph, session), session.module.devices)


STAGES: list[ModuleStage | Stage] = [
    # From all devices' program to one device's.
    ModuleStage("spmd", GLOBAL, LOCAL, _spmd),
    ModuleStage("hlo_transformations", LOCAL, LOCAL, _transform),
    ModuleStage("ports", LOCAL, LOCAL, _store_ports),
    ModuleStage("processes", LOCAL, LOCAL, _note_processes),
    Stage("read", LOCAL, READ, lambda graph, s: graph),
    Stage("inline", READ, INLINED, _inline),
    Stage("instrument", INLINED, INLINED, _instrument),
    # One form for each idea.
    Stage("collectives", INLINED, INLINED, lambda graph, s: lower_collectives(graph, s.module.devices)),
    Stage("unify", INLINED, CANONICAL, lambda graph, s: unify(graph, winograd=s.request.options.winograd)),
    Stage("simplify", CANONICAL, CANONICAL, lambda graph, s: simplify(graph)),
    Stage("buckets", CANONICAL, CANONICAL, lambda graph, s: bucket_all_reduces(graph)),
    Stage("crossings", CANONICAL, CANONICAL, lambda graph, s: order_crossings(graph, s.module.attributes)),
    Stage("partition", CANONICAL, NATIVE, lambda graph, s: partition(graph, s.request.options, handlers.is_known)),
    # Forms that run faster.
    Stage("sunk_loops", NATIVE, NATIVE, lambda graph, s: mark_sunk_loops(graph)),
    Stage("narrow", NATIVE, NATIVE, lambda graph, s: narrow(graph)),
    Stage("columns", NATIVE, NATIVE, lambda graph, s: carry_columns_first(graph)),
    Stage("loop_dots", NATIVE, NATIVE, lambda graph, s: defer_loop_dots(graph, s.target)),
    Stage("attention", NATIVE, NATIVE, lambda graph, s: graph if s.is_small(graph) else fuse_attention(graph)),
    Stage("slabs", NATIVE, NATIVE, lambda graph, s: slabs(graph)),
    Stage("parallel", NATIVE, NATIVE, lambda graph, s: parallelise(graph)),
    Stage("multiply_adds", NATIVE, ROUNDED, lambda graph, s: join_multiply_adds(graph, s.target)),
    Stage("sparse_updates", ROUNDED, ROUNDED, lambda graph, s: update_sparsely(graph)),
    Stage("scan_outputs", ROUNDED, ROUNDED, lambda graph, s: blank_scan_outputs(graph)),
    Stage("fuse_tiny", ROUNDED, ROUNDED, _fuse_tiny),
    Stage("encode", ROUNDED, ENCODED, lambda graph, s: encode(graph, s.target)),
    Stage("one_pass", ENCODED, ENCODED, lambda graph, s: share_passes(graph)),
    Stage("sub_byte_results", ENCODED, ENCODED, _pack_results),
    # Kernels.
    Stage("select", ENCODED, SELECTED, lambda graph, s: select(graph, s.target)),
    Stage("fuse", SELECTED, FUSED, lambda graph, s: fuse(graph, generic=s.is_generic)),
    Stage("sub_bytes", FUSED, FUSED, _pack_ports),
    Stage("schedule", FUSED, SCHEDULED, _schedule),
    # Preparing the memory plan.
    Stage("hoist", SCHEDULED, SCHEDULED, lambda graph, s: hoist_kernels(graph)),
    Stage("budget_splice", SCHEDULED, SCHEDULED, _splice_for_budget),
    Stage("checkpoint", SCHEDULED, SCHEDULED, _checkpoint),
    Stage("double_buffer", SCHEDULED, SCHEDULED, lambda graph, s: double_buffer(graph)),
    Stage("order", SCHEDULED, ORDERED, lambda graph, s: order(graph, {} if graph in s.blocks else s.module.donors)),
    Stage("splice", ORDERED, ORDERED, _splice),
]

# These see every compilation. The tests put the verifier here.
observers: list[Observer] = []


def localise(module: Bytecode) -> Bytecode:
    """Runs the stages that come before `read`."""
    for stage in STAGES:
        if isinstance(stage, ModuleStage):
            module = stage.run(module)
    return module


def plan(session: Session, *more_observers: Observer) -> Layout:
    """Runs the stages from `read` on, and gives every value its place in memory."""
    module, watching = session.module, [*observers, *more_observers]
    graph, files = module.graph, None
    arguments, results = list(graph.parameters), list(graph.results)
    if folder := session.request.options.save_graphs:
        files = GraphFiles(folder, module.name)
        watching.append(lambda stage, graph, _: files.save_stage(stage.name, graph))
    for stage in STAGES:
        if isinstance(stage, Stage):
            graph = stage.run(graph, session)
            for block in session.blocks if stage.needs >= INLINED else ():
                vars(block).update(vars(stage.run(block, session)))
            for observer in watching:
                observer(stage, graph, session)
    layout = lay_out(graph, module.donors, module.spare_donors, budget=session.request.options.memory_budget)
    layout.recomputed_bytes += session.checkpointed_bytes
    if session.packs_ports:
        layout.arguments = list(map(_as_declared, layout.arguments, arguments))
        layout.results = list(map(_as_declared, layout.results, results))
    if files:
        files.save_plan(layout)
    return layout


def _as_declared(port: Port, declared: Value) -> Port:
    return replace(port, dtype=declared.dtype, shape=declared.shape, is_packed=True) if is_packed(declared) else port


def _compile_graph(parent: Session, graph: Graph, request: Request) -> Callable[[list], list]:
    """A graph that a probe has derived from the parent's, as a function of NumPy arrays."""
    session = Session(Module(f"{parent.module.name}_replay", graph, parent.module.sources), request, parent.target)
    return bind(artifacts.assemble(plan(session), session.builds), request, parent.module.sources).run


def stamp_of(code: bytes, packs_ports: bool) -> Stamp | None:
    return None if observers else artifacts.stamp(code, host_target(), packs_ports)


def recall(
    stamp: Stamp, code: Callable[[], bytes], serialized_product: Sequence[bytes] = ()
) -> Callable[[], Executable] | None:
    """What loads the program, if a module of these very bytes has been compiled. Nothing is parsed."""
    if known := artifacts.recall(stamp):
        if product := artifacts.find(known.key, serialized_product, host_target(), stamp):
            return partial(load, product, Origin(code, known.name, known.request, source_table(code), known.key))
    return None


@collector.paused()
@prompt_switches()
def compile_module(
    code: bytes, serialized_product: Sequence[bytes] = (), stamp: Stamp | None = None, *, packs_ports: bool = False
) -> Executable:
    """Runs the stages only if neither a serialised executable nor the disk cache has what they would make.

    `stamp` is that of an earlier form of the module, which `recall` did not know.
    """
    target, sources = host_target(), source_table(code)
    if not stamp and len(code) >= artifacts.STAMPED_BYTES and (stamp := stamp_of(code, packs_ports)):
        if loader := recall(stamp, lambda: code, serialized_product):
            return loader()
    with mlir.opened(code) as parsed:
        attributes = module_attributes(parsed)
        name, asked = attributes.get("sym_name", "main"), request(attributes)
        key = None if asked.needs_session or observers else artifacts.key(parsed, asked, target, packs_ports)
        origin = Origin(lambda: code, name, asked, sources, key)
        if key and stamp:
            artifacts.note(stamp, key, attributes)
        if key and (product := artifacts.find(key, serialized_product, target, stamp)):
            return load(product, origin)
        session = Session(read(parsed, sources, attributes), asked, target, packs_ports=packs_ports)
    layout = plan(session)
    product = artifacts.assemble(layout, session.builds)
    if key:
        artifacts.store(key, product, stamp, layout.constants)
    return load(product, origin)


def deserialize(data: bytes, processes: Sequence[int] = (), *, packs_ports: bool = False) -> Executable:
    """It may have been compiled for devices in other processes, and is then compiled again."""
    code, product = serialized.unpack(data)
    return compile_module(_note_processes(Bytecode(code, processes=processes)).code, product, packs_ports=packs_ports)
