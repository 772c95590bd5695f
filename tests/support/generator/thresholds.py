"""Tuning constants that a program may shrink, so that small arrays take the paths of large ones.

No choice here may change what is a right result.
"""

import contextlib
import dataclasses
import importlib
import math
import pkgutil
import sys

import jax_keel
from jax_keel.codegen.families import contraction
from jax_keel.codegen.families.nest import templates
from jax_keel.driver import session
from jax_keel.machine.target import host_target

# Each group is changed together. Names are under `jax_keel`, with the values to choose from.
GROUPS = [
    {"passes.select.SMALL_OPS": [0]},
    {"passes.fusion.roots.MAX_OPS": [3, 8, 20], "passes.fusion.roots.MAX_DEPTH": [3, 8, 96]},
    {"passes.fusion.roots.MAX_READS": [2, 4], "passes.fusion.groups.MAX_ARRAYS": [3, 6]},
    {"passes.fusion.groups.MAX_SEARCH": [1, 4], "passes.fusion.roots.MAX_PARTS": [2, 8]},
    {"machine.costs.KERNEL_CYCLES": [0, 100_000]},
    {"passes.fusion.tiny.MIN_RUN_OPS": [1, 3], "passes.fusion.tiny.MAX_RUN_ELEMENTS": [9, 36]},
    {"passes.fusion.tiny.MAX_LOOP_INSTRUCTIONS": [0, 60], "passes.fusion.tiny.MAX_MEDIUM_INSTRUCTIONS": [0]},
    {"passes.fusion.tiny.LEAST_STACKED": [2]},
    {
        "passes.canonical.functions.LEAST_CALLS": [2],
        "passes.canonical.functions.LEAST_OPS_IN_ALL": [0],
        "passes.canonical.functions.LEAST_OPS": [0],
        "passes.canonical.functions.FREE_ELEMENTS": [1, 1 << 30, 1 << 30],
    },
    {"codegen.shared.small_scatters.MOST_STEPS": [0, 16]},
    {"codegen.shared.small_dots.LEAST_STRIPS": [1], "codegen.shared.small_dots.MOST_DEPTH": [0, 256, 256]},
    {"passes.simplify.folding.LARGEST": [4, 16]},
    {"analysis.ranges._DEPTH": [1, 3]},
    {"passes.simplify.loops._UNROLLED_TRIPS": [1, 6]},
    {"passes.loops.hoisting._KEPT_CHEAP_BYTES": [0], "passes.loops.hoisting._KEPT_COSTLY_BYTES": [0, 1 << 24]},
    {
        "passes.attention.FEW_ROWS": [1, 1, 8],
        "codegen.families.attention.blocks.THIN_ROWS": [0, 7, 7],
        "passes.attention.LEAST_KEYS": [2],
        "passes.attention.LEAST_SCORES": [1],
        "passes.attention.regions.LEAST_PART_ROWS": [2, 128],
        "passes.attention.regions.MAX_INLINED_DEPTH": [2, 12, 12],
        "passes.attention.chains.MAX_OPS": [9, 160, 160],
        "codegen.families.attention.blocks.MOST_ROWS": [6, 48],
        "codegen.families.attention.blocks.LONG_SHARE": [0, 2],
        "codegen.families.attention.products.KEY_STEPS": [32, 256],
        "codegen.families.attention.skipping.LEAST_PANELS": [2],
        "codegen.families.attention.sweeps.RUN_PANELS": [1, 16],
    },
    {
        "passes.loops.slabs.SLAB_BYTES": [64, 256],
        "passes.loops.slabs.LEAST_ROWS": [1, 4],
        "passes.loops.slabs.MAX_SPAN": [4, 256, 256],
    },
    {
        "passes.loops.products.LEAST_PRODUCTS": [1],
        "passes.layout.encodings.LEAST_PRODUCTS": [1],
        "passes.loops.products.MEMORY_SHARE": [0.5, 1000],
        "passes.layout.encodings.LEAST_PANELLED_BYTES": [1],
        "codegen.families.contraction.tiling.WEIGHT_BYTES": [1],
        "codegen.families.contraction.weights.FIRST_STRIP_ROWS": [4, 192, 192],
        "codegen.families.contraction.blocks.GROUP_ROWS": [1],
        "codegen.families.contraction.blocks.WEIGHT_GROUP_ROWS": [1, 60],
        "codegen.families.contraction.blocks.RUN_CYCLES": [0],
        "analysis.tiles._LEAST_PRODUCTS": [1],
        "analysis.tiles._LEAST_PRODUCTS_EACH": [1],
    },
    {
        "analysis.tiles.STREAMED_ELEMENTS": [16],
        "analysis.tiles.STREAMED_RUN_ACROSS": [2],
        "analysis.tiles.STREAMED_RUN_ALONG": [3],
        "analysis.tiles.STREAMED_LINES": [5],
        "passes.select.dots.STREAM_PART_BYTES": [64, 1000],
        "passes.select.dots.STREAM_PART_SHARE": [2, 256],
        "codegen.families.contraction.streams.RUN_ROUNDS": [1, 3],
        "codegen.families.contraction.streams.LEAST_RUN_BYTES": [16],
        "passes.select.dots.STREAM_PART_STEPS": [(2, 12), (4, 2048)],
        "codegen.families.contraction.streams.RUN_BYTES": [128, 4096],
    },
    {"passes.layout.encodings.LEAST_ROWS": [4], "passes.layout.encodings.LEAST_TRIPS": [2]},
    {
        "passes.loops.parallel.LEAST_CYCLES": [0],
        "passes.loops.parallel.LEAST_TRIP_CYCLES": [0, 0, 3000],
        "passes.loops.batches.MOST_SLOWDOWN": [1000],
        "passes.loops.batches.LANES": [1, 2],
        "passes.loops.batches.MOST_BLOCKS": [2, 3, 64],
        "passes.loops.batches.MOST_BLOCK_BYTES": [256, 2 << 20, 2 << 20],
        "passes.loops.batches.LEAST_LANES": [4, 1000, 1000],
    },
    {"plan.double_buffer.LEAST_BYTES": [1]},
    {"passes.distributed.sparse_updates.LEAST_RATIO": [0]},
    {"passes.select.folds.PARALLEL_FOLD": [64, 256]},
    {
        "passes.select.running.BLOCK_ELEMENTS": [1],
        "passes.select.running.STEP_MULTIPLE": [16],
        "passes.select.running.ENOUGH_PIECES": [1000],
    },
    {"passes.select.dots.LEAST_STEPS": [2, 8]},
    {
        "passes.select.histograms._LEAST_UPDATES": [1],
        "machine.splitting.SCATTER_BLOCKS": [2, 3],
        "passes.select.histograms._SHARE": [8],
        "passes.select.histograms._BLOCK_UPDATES": [4, 1 << 15],
    },
    {"passes.fusion.growth.MAX_TERMS": [4, 16], "passes.fusion.growth.MAX_COPIES": [2, 8]},
    {"passes.canonical.trees.LONGEST_CHAIN": [4, 8], "passes.canonical.trees.BLOCK": [2, 3, 4]},
    {"analysis.numerics.MANY_TERMS": [8, 40], "analysis.numerics.DISTANCE_TERMS": [4]},
    {"passes.select.assembly.FEW_PIECES": [1, 2], "passes.select.assembly.MAX_PIECES": [2, 3]},
    {"passes.select.assembly.LEAST_GROWTHS": [2], "passes.select.assembly.LEAST_SHORT_ROWS": [1]},
    {"passes.select.complex_dots.LEAST_ELEMENTS": [1], "passes.select.complex_dots.LEAST_USES": [2]},
    {
        "passes.loops.one_pass.LEAST_BYTES": [0],
        "passes.loops.one_pass.LEAST_TABLE_BYTES": [0],
        "passes.loops.one_pass.TYPICAL_VECTOR_BYTES": [8],
        "passes.loops.one_pass.BLOCK_BYTES": [32, 64],
        "passes.loops.one_pass.LEAST_ROWS": [2, 5],
    },
    {"passes.layout.columns.LEAST_RUNS": [1, 1, 2]},
    {"passes.layout.tables.LEAST_INDICES": [1], "passes.layout.tables.LEAST_USES": [0]},
    {f"passes.select.linear_algebra.MOST_{name}_BYTES": [0] for name in ("FACTOR", "SOLVE", "THIN_QR")},
    {
        f"passes.select.linear_algebra.{name}_LANE_ELEMENTS": [0, 4]
        for name in ("CHOLESKY", "LU", "QR", "EIGENVALUE", "SINGULAR_VALUE")
    },
    {"passes.select.linear_algebra.LEAST_TRANSPOSED_ORDER": [2], "passes.select.linear_algebra.SHORT_ROW": [4, 8]},
    {"passes.select.residuals.KEPT_BYTES": [1]},
    {"passes.canonical.convolutions._LEAST_TRANSPOSED": [1]},
    {"passes.canonical.pooling._UNROLLED": [1, 3], "passes.fusion.roots.UNPADDED_RUN": [1, 3]},
    {"passes.canonical.fourier.FEWEST_NEIGHBOURS": [1, 2], "passes.canonical.fourier.LONGEST_STRIDED": [4, 64]},
    {
        "codegen.families.nest.loops.HOT_CYCLES": [0],
        "codegen.families.nest.loops.LONG_CHAIN_CYCLES": [0, 200_000],
        "codegen.families.nest.loops.UNROLLED_SIZE": [24, 320, 320],
    },
    {"codegen.families.nest.loops.GENERIC_POINTS": [16], "codegen.families.nest.loops.GENERIC_LONG_ROW": [2, 20, 512]},
    {"codegen.families.nest.loops.COMPENSATED_STEPS": [1]},
    {
        f"codegen.families.nest.fetching.{name}": [1]
        for name in ("ROWS_AHEAD", "LEAST_CYCLES", "LEAST_STRIDE_BYTES", "LEAST_BYTES")
    },
    {"codegen.point.LONG_GUARD": [2, 20]},
    {"codegen.families.nest.transposing.LEAST_ELEMENTS": [16], "codegen.families.nest.transposing.LEAST_SIDE": [2, 8]},
    {"machine.splitting.THREAD_CYCLES": [30]},
    {"codegen.families.cumulative._STRIP_BYTES": [256], "codegen.families.scatter._STRIP_BYTES": [64]},
    {
        "codegen.families.scatter._CACHED_BYTES": [0, 0, 1 << 24],
        "codegen.families.scatter._QUEUED_RANGES": [2],
        "codegen.families.scatter._ROW_RANGE_BYTES": [1],
        "codegen.families.scatter._CYCLES_PER_SCAN": [1, 6],
    },
    {"codegen.families.scatter._RANGE_BYTES": [4], "codegen.families.scatter._ELEMENT_CYCLES": [100_000]},
    {"passes.fusion.roots.SCATTERED_CYCLES": [0, 16], "passes.fusion.roots.SCATTERED_WORK": [0]},
    {"machine.splitting.MOST_FINER_COST": [10]},
    {"driver.builds._HOT_SECONDS": [0], "driver.builds._MOST_CHEAP_SECONDS": [0, 10e-6]},
    {"driver.builds._MOST_INTERPRETED_CHARACTERS": [0, 10_000]},
    {"machine.splitting.PARALLEL_CYCLES": [3], "machine.splitting.GRAIN_CYCLES": [3]},
    {"plan.streams.LEAST_GAIN_SECONDS": [0], "plan.streams.LEAST_SPEEDUP": [0], "machine.costs.EVENT_CYCLES": [0]},
    {"plan.order._SMALL_PEAK_BYTES": [0]},
    {"plan.residency._SMALL_BYTES": [0]},
]
# The code that other CPUs get, in a form that this one runs.
TARGETS = {"wide": dict(vector_bytes=64, vector_registers=32, cheap_masks=True), "narrow": dict(vector_bytes=16)}
# A program that takes one of these steps is likely to shrink the groups with these words in a name.
FAVOURED = {
    "attention": ["slabs"],
    "descend_on_rows": ["sparse_updates"],
    "complex_product": ["complex_dots"],
    "convolve": ["convolutions", "residuals"],
    "counted_loop": ["loops.products", "double_buffer"],
    "dynamic_update": ["MAX_OPS"],
    "fill_columns": ["layout.columns"],
    "grow": ["assembly"],
    "batch": ["loops.parallel"],
    "each_row": ["loops.parallel", "PARALLEL_CYCLES"],
    "guarded_loop": ["loops.parallel", "PARALLEL_CYCLES"],
    "masked_loop": ["loops.parallel"],
    "histogram": ["histograms", "_QUEUED_RANGES", "_RANGE_BYTES"],
    "layer": ["THREAD_CYCLES", "FINER"],
    "regress": ["one_pass"],
    "shared_lookup": ["tables"],
    "narrow_weights": ["STREAMED", "loops.products"],
    "repeated_block": ["canonical.functions"],
    "softmax_attention": ["passes.attention", "SMALL_OPS"],
    "recur": ["PANELLED"],
    "times_vector": ["encodings"],
}


def choose(random, steps):
    share, chosen = random.choice([0, 0.2, 0.5, 0.8]), {}
    words = [word for step in steps for word in FAVOURED.get(step, ())]
    for group in GROUPS:
        if random.random() < (0.8 if any(word in name for word in words for name in group) else share):
            chosen |= {name: random.choice(values) for name, values in group.items()}
    if random.random() < 0.15:
        chosen["vectors"] = random.choice(list(TARGETS))
    if "convolve" in steps and random.random() < 0.5:
        chosen["winograd"] = True
    return chosen


def holders(path):
    """The module that defines a constant, and those that have imported it. Nothing, if it has gone."""
    home, _, name = f"jax_keel.{path}".rpartition(".")
    if (value := getattr(importlib.import_module(home), name, None)) is None:
        return []
    modules = [module for key, module in list(sys.modules.items()) if key.startswith("jax_keel.")]
    return [(module, name) for module in modules if vars(module).get(name) is value]


@contextlib.contextmanager
def applied(chosen):
    changes = [(*holder, value) for path, value in chosen.items() for holder in _HOLDERS.get(path, ())]
    if "vectors" in chosen:
        target = dataclasses.replace(host_target(), **TARGETS[chosen["vectors"]])
        changes.append((session, "host_target", lambda: target))
    # The option's rewrites are exact. Its kernel has no bound for each element, and so is never chosen.
    changes.append((contraction, "_LEAST_WINOGRAD_CYCLES", math.inf))
    originals = [(module, name, getattr(module, name)) for module, name, _ in changes]
    try:
        _assign(changes)
        with jax_keel.options(winograd="winograd" in chosen):
            yield
    finally:
        _assign(originals)


def _assign(changes):
    for module, name, value in changes:
        setattr(module, name, value)
    # These remember decisions that the constants have shaped.
    templates._templates.clear()


# A module that is imported while a constant is changed would keep the changed value.
for _module in pkgutil.walk_packages(jax_keel.__path__, "jax_keel."):
    if not _module.name.endswith("__main__"):
        importlib.import_module(_module.name)
_HOLDERS = {path: holders(path) for group in GROUPS for path in group}
