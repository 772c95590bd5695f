"""The compiler: a StableHLO module in, an executable out, by one list of stages."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from jax_keel.bridge.request import Request, request
from jax_keel.codegen.schedule import schedule
from jax_keel.driver import artifacts, collector, handlers, serialized
from jax_keel.driver.kernels import Builds
from jax_keel.driver.loading import Origin, bind, load
from jax_keel.ir.graph import Graph
from jax_keel.ir.stablehlo import mlir
from jax_keel.ir.stablehlo.reader import Module, module_attributes, read, source_table
from jax_keel.machine.target import Target, host_target
from jax_keel.passes.canonical import unify
from jax_keel.passes.canonical.partition import partition
from jax_keel.passes.fusion import fuse
from jax_keel.passes.fusion.multiply_adds import join_multiply_adds
from jax_keel.passes.fusion.tiny import fuse_tiny
from jax_keel.passes.layout.tall_matrices import transpose_tall_matrices
from jax_keel.passes.loops.outputs import blank_scan_outputs
from jax_keel.passes.loops.products import defer_loop_dots
from jax_keel.passes.loops.slabs import slabs
from jax_keel.passes.loops.sunk import mark_sunk_loops
from jax_keel.passes.select import is_small, select
from jax_keel.passes.simplify import simplify
from jax_keel.passes.simplify.narrowing import narrow_dots
from jax_keel.plan.double_buffer import double_buffer
from jax_keel.plan.executable import Executable
from jax_keel.plan.layout import Layout
from jax_keel.plan.memory import lay_out
from jax_keel.plan.order import order


@dataclass
class Session:
    """One compilation. A small program gets generic kernels, which take their extents at run time."""

    module: Module
    request: Request
    target: Target
    is_small: bool = False
    builds: Builds = field(init=False)

    def __post_init__(self) -> None:
        self.builds = Builds(self.target)


Stage = Callable[[Graph, Session], Graph]
# Is told the name of each stage that has run, and the graph that it left.
Observer = Callable[[str, Graph, Session], None]


def _select(graph: Graph, session: Session) -> Graph:
    session.is_small = session.builds.is_generic = is_small(graph)
    return select(graph, session.target)


def _instrument(graph: Graph, session: Session) -> Graph:
    if not (session.request.options.check_nans or session.request.modes):
        return graph
    from jax_keel.debug.probes import instrument

    return instrument(graph, session.request, partial(_compile_graph, session), session.module.devices)


def _collectives(graph: Graph, session: Session) -> Graph:
    if session.module.devices == 1:
        return graph
    from jax_keel.passes.distributed.collectives import lower_collectives

    return lower_collectives(graph, session.module.devices)


def _buckets(graph: Graph, session: Session) -> Graph:
    if session.module.devices == 1:
        return graph
    from jax_keel.passes.distributed.buckets import bucket_all_reduces

    return bucket_all_reduces(graph)


STAGES: dict[str, Stage] = {
    # One form for each idea.
    "instrument": _instrument,
    "collectives": _collectives,
    "unify": lambda graph, s: unify(graph, winograd=s.request.options.winograd),
    "simplify": lambda graph, s: simplify(graph),
    "buckets": _buckets,
    "partition": lambda graph, s: partition(graph, s.request.options, handlers.is_known),
    # Forms that run faster.
    "narrow_dots": lambda graph, s: narrow_dots(graph),
    "loop_dots": lambda graph, s: defer_loop_dots(graph, s.target),
    "scan_outputs": lambda graph, s: blank_scan_outputs(graph),
    "multiply_adds": lambda graph, s: join_multiply_adds(graph, s.target),
    "fuse_tiny": lambda graph, s: graph if is_small(graph) else fuse_tiny(graph),
    "tall_matrices": lambda graph, s: transpose_tall_matrices(graph),
    "slabs": lambda graph, s: slabs(graph),
    # Kernels.
    "select": _select,
    "fuse": lambda graph, s: fuse(graph, generic=s.is_small),
    "schedule": lambda graph, s: schedule(graph, s.target, generic=s.is_small, started=s.builds.start),
    # Preparing the memory plan.
    "sunk_loops": lambda graph, s: mark_sunk_loops(graph),
    "double_buffer": lambda graph, s: double_buffer(graph),
    "order": lambda graph, s: order(graph, s.module.donors),
}

# These see every compilation. The tests put the verifier here.
observers: list[Observer] = []


def plan(session: Session, *more_observers: Observer) -> Layout:
    """Runs the stages, and gives every value its place in memory."""
    module, watching = session.module, [*observers, *more_observers]
    graph, files = module.graph, None
    if folder := session.request.options.save_graphs:
        from jax_keel.debug.graph_files import GraphFiles

        files = GraphFiles(folder, module.name)
        watching.append(files.save_stage)
    for name, stage in {"read": lambda graph, _: graph, **STAGES}.items():
        graph = stage(graph, session)
        for observer in watching:
            observer(name, graph, session)
    layout = lay_out(graph, module.donors, module.spare_donors, budget=session.request.options.memory_budget)
    if files:
        files.save_plan(layout)
    return layout


def _compile_graph(parent: Session, graph: Graph, request: Request) -> Callable[[list], list]:
    """A graph that a probe has derived from the parent's, as a function of NumPy arrays."""
    session = Session(Module(f"{parent.module.name}_replay", graph, parent.module.sources), request, parent.target)
    return bind(artifacts.assemble(plan(session), session.builds), request, parent.module.sources).run


@collector.paused()
def compile_module(code: bytes, serialized_product: Sequence[bytes] = ()) -> Executable:
    """Runs the stages only if neither a serialised executable nor the disk cache has what they would make."""
    target, sources = host_target(), source_table(code)
    with mlir.opened(code) as parsed:
        attributes = module_attributes(parsed)
        asked = request(attributes)
        key = None if asked.needs_session or observers else artifacts.key(parsed, asked, target)
        origin = Origin(code, attributes.get("sym_name", "main"), asked, sources, key)
        if key and (product := artifacts.find(key, serialized_product, target)):
            return load(product, origin)
        session = Session(read(parsed, sources, attributes), asked, target)
    product = artifacts.assemble(plan(session), session.builds)
    if key:
        artifacts.store(key, product)
    return load(product, origin)


def deserialize(data: bytes) -> Executable:
    return compile_module(*serialized.unpack(data))
