"""Projects how much faster programs would run on more cores than this machine has.

Each program is planned for that many threads, and run on one, which times every piece that a thread could claim. The
record is then replayed on the cores, with this machine's cost of a fork and join, and its memory bandwidth. The same
model predicts 2 cores from 1, and a real run on 2 shows its error. It knows nothing of shared caches, of clocks that
drop under load, or of an operand that each thread packs for itself. Speed-ups are over a real run on one core, of the
plan for two, so the work that finer pieces add counts against them.

    python benchmarks/scaling.py [--cores 16] [--check] [--only REGEX] [--suite libraries.py]
"""

import argparse
import dataclasses
import heapq
import math
import multiprocessing
import os
import re
import runpy
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent
TURNS, TURN_SECONDS = 5, 0.05
# What --check asks for: the mean error on 2 cores, and the part of the cores that is put to use, bandwidth aside.
MOST_ERROR, DENSE_SHARE, BATCH_SHARE = 0.15, 11 / 16, 0.7
DENSE = r"train/(mlp|cnn|resnet|mobilenet|transformer)|large/"
BATCHES = {
    "numpyro/radon_4_chains": 4,
    "diffrax/sde_ensemble": 128,
    "optimistix/levenberg_marquardt": 200,
    "mjx/humanoid_rollouts": 4,
}
# A kernel whose arrays are larger than this reads them from memory.
CACHE_BYTES = 16 << 20
# As in xla_ffi/runtime/trace.h.
FORK, PIECE, JOIN, BYTES, ARRIVE, RESUME = range(6)


def large_ops() -> dict:
    import jax
    import jax.numpy as jnp

    def segment_sum(rng):
        data = rng.standard_normal((1 << 19, 32), np.float32), rng.integers(1 << 16, size=1 << 19, dtype=np.int32)
        return lambda x, ids: jax.ops.segment_sum(x, ids, 1 << 16), data

    return {
        "large/segment_sum": segment_sum,
        "large/cumsum": lambda rng: (jnp.cumsum, (rng.standard_normal(1 << 24, np.float32),)),
        "large/sort": lambda rng: (jnp.sort, (rng.standard_normal(1 << 22, np.float32),)),
    }


def probes() -> dict:
    """A thousand short kernels, and one that only moves bytes."""
    import jax.numpy as jnp
    from jax import lax

    step = lambda _, x: jnp.sin(x) + x[::8].sum() * 1e-9
    return {
        "fork": lambda rng: (lambda x: lax.fori_loop(0, 1000, step, x), (np.ones(1 << 15, np.float32),)),
        "memory": lambda rng: (lambda x: x + 1, (np.ones(1 << 24, np.float32),)),
    }


@dataclasses.dataclass
class Job:
    """Pieces, each a list of steps, that up to `width` threads share. A step is a job, seconds, or a stream's event."""

    width: int
    nbytes: int
    pieces: list[list]


@dataclasses.dataclass
class Machine:
    fork_seconds: float
    bytes_per_second: float


def parse(marks: list[tuple[int, int, int]]) -> list:
    steps, open_jobs, last, nbytes = [], [], 0, 0
    for kind, value, nanoseconds in marks:
        current = open_jobs[-1].pieces[-1] if open_jobs else steps
        current.append((nanoseconds - last) * 1e-9)
        last = nanoseconds
        if kind == FORK:
            open_jobs.append(Job(value, nbytes, [[]]))
            current.append(open_jobs[-1])
        elif kind == PIECE:
            open_jobs[-1].pieces.append([])
        elif kind == JOIN:
            open_jobs.pop().pieces.pop()
        elif kind in (ARRIVE, RESUME):
            current.append((kind, value))
        nbytes = value if kind == BYTES else 0
    return steps


def work(steps: list) -> float:
    return sum(sum(map(work, x.pieces)) if isinstance(x, Job) else x for x in steps if not isinstance(x, tuple))


def replay(steps: list, cores: int, machine: Machine) -> float:
    """Streams take as long as their longest path, or as their work shared by all cores."""
    now = parted = since = 0.0
    events: dict[int, float] = {}
    for step in steps:
        if not isinstance(step, tuple):
            now += replay_job(step, cores, machine) if isinstance(step, Job) else step
            since += work([step]) if events else 0
        elif step[0] == ARRIVE:
            parted, since = (parted, since) if events else (now, 0.0)
            events[step[1]] = max(events.get(step[1], 0), now)
        elif step[1] in events:
            ready = events.pop(step[1])
            now = ready + machine.fork_seconds / 2 * (ready != now)
            now = now if events else max(now, parted + since / cores)
    return now


def replay_job(job: Job, cores: int, machine: Machine) -> float:
    """Each piece goes to the thread that is free first. A fork is taken to cost as much again for each doubling."""
    threads = max(min(cores, job.width, len(job.pieces)), 1)
    times = [replay(piece, cores // threads, machine) for piece in job.pieces]
    free = [0.0] * threads
    for seconds in times:
        heapq.heapreplace(free, free[0] + seconds)
    streaming = job.nbytes / machine.bytes_per_second if job.nbytes > CACHE_BYTES else 0
    # The runtime finds out when a kernel is better off alone.
    return min(sum(times), max(*free, streaming) + machine.fork_seconds * math.log2(threads))


current: dict = {}


def start_worker(threads: int, is_alone: bool) -> None:
    if is_alone:
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ.update(JAX_PLATFORMS="cpu", JAX_KEEL_AS_CPU="1", JAX_KEEL_THREADS=str(threads))
    import jax

    from jax_keel.bridge import tracing

    # That registers LAPACK's handlers.
    tracing.lower(jax.numpy.linalg.qr, np.eye(2, dtype=np.float32))


def load(code: bytes, arguments: list) -> None:
    from jax_keel.driver import artifacts, loading, optimiser, session

    def refuse(*_):
        raise RuntimeError("Only the process that lowered a program has its callbacks.")

    module = session.read(code)
    request = dataclasses.replace(session.request(module.attributes), callbacks=[refuse] * 1000)
    compilation = session.Session(module, request, session.host_target())
    product = artifacts.assemble(session.plan(compilation), compilation.builds)
    # One is for tracing. The other's loops may learn that they are better off on one thread.
    program, traced = (loading.bind(product, request, module.sources) for _ in range(2))
    optimiser.wait()
    # In aligned memory.
    arrays = [aligned(x) for x in arguments]
    current.update(program=program, traced=traced, arguments=arrays)


def aligned(x: np.ndarray) -> np.ndarray:
    from jax_keel import _native

    copy = _native.empty(x.nbytes).view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


def take_turn(is_traced: bool) -> float | np.ndarray:
    """The seconds or the marks of the quickest run, since others on the machine can only slow one down."""
    run = current["traced"].run_traced if is_traced else current["program"].run
    runs, deadline = [], time.perf_counter() + TURN_SECONDS
    while len(runs) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        outcome = run(current["arguments"])
        runs.append((outcome[1][-1][2] * 1e-9, outcome[1]) if is_traced else (time.perf_counter() - start, None))
    seconds, marks = min(runs, key=lambda timed: timed[0])
    return np.array(marks) if is_traced else seconds


def share_program(build, workers: list[ProcessPoolExecutor]) -> None:
    """Lowers it here, and has each worker compile it."""
    import jax

    from jax_keel.bridge import tracing

    jax.config.update("jax_enable_x64", False)
    function, arguments = build(np.random.default_rng(0))
    jitted = jax.jit(function)
    code, lowered = tracing.lower(jitted, *arguments)
    leaves = [np.asarray(x) for x in tracing.flat_arguments(jitted, lowered, *jax.device_put(arguments))]
    for worker in workers:
        worker.submit(load, code, leaves).result()


def measure(build, workers: list[ProcessPoolExecutor]) -> tuple[float, float, list, list]:
    """The seconds on one core and on two, and the steps on one as planned for two and for many."""
    share_program(build, workers)
    two, one, many = workers
    kinds = (one, False), (two, False), (one, True), (many, True)
    turns = [[worker.submit(take_turn, is_traced).result() for worker, is_traced in kinds] for _ in range(TURNS)]
    alone, shared, for_two, for_many = zip(*turns)
    return min(alone), min(shared), parse(typical(for_two)), parse(typical(for_many))


def typical(records: tuple[np.ndarray, ...]) -> list:
    """The median time of each piece. Another process that interrupts one piece would hold up all the cores."""
    marks = records[0].copy()
    marks[:, 2] = np.median([np.diff(record[:, 2], prepend=0) for record in records], axis=0).cumsum()
    return marks.tolist()


def calibrate(workers: list[ProcessPoolExecutor]) -> Machine:
    _, seconds, steps, _ = measure(probes()["fork"], workers)
    jobs = sum(isinstance(step, Job) for step in steps)
    fork = max(seconds - replay(steps, 2, Machine(0, math.inf)), 0) / jobs
    _, seconds, steps, _ = measure(probes()["memory"], workers)
    return Machine(fork, sum(step.nbytes for step in steps if isinstance(step, Job)) / seconds)


def wanted(name: str, cores: int) -> float:
    return (
        BATCH_SHARE * min(cores, BATCHES[name])
        if name in BATCHES
        else DENSE_SHARE * cores * bool(re.match(DENSE, name))
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cores", type=int, default=16)
    parser.add_argument("--check", action="store_true", help="fail unless the model and the projections are good")
    parser.add_argument("--only", default="|".join(["train/", "large/", *BATCHES]), help="a regular expression")
    parser.add_argument("--suite", type=Path, action="append", default=[], help="a further file of WORKLOADS")
    parser.add_argument("--bandwidth", type=float, help="of the projected machine, in GB/s; by default this one's")
    options = parser.parse_args()
    if options.cores < 2 or len(os.sched_getaffinity(0)) < 2:
        parser.error("It takes two cores here, and at least two to project.")
    os.environ.update(JAX_PLATFORMS="cpu", JAX_KEEL_AS_CPU="1", OPENBLAS_NUM_THREADS="1")
    suite = large_ops()
    for path in [HERE / "workloads.py", *HERE.glob("libraries.py"), *options.suite]:
        suite |= runpy.run_path(str(path))["WORKLOADS"]
    context = multiprocessing.get_context("spawn")
    settings = (2, False), (2, True), (options.cores, True)
    workers = [ProcessPoolExecutor(1, context, start_worker, setting) for setting in settings]

    here = calibrate(workers)
    there = Machine(here.fork_seconds, options.bandwidth * 1e9 if options.bandwidth else here.bytes_per_second)
    print(f"A fork and join take {here.fork_seconds * 1e6:.1f} us. Memory: {here.bytes_per_second / 1e9:.0f} GB/s.")
    print(
        f"{'':32}{'1 core':>10}{'2 cores':>10}{'predicted':>11}{f'projected for {options.cores}':>18}  bandwidth aside"
    )
    errors, misses = [], []
    for name in filter(re.compile(options.only).search, suite):
        alone, seconds, for_two, for_many = measure(suite[name], workers)
        predicted = replay(for_two, 2, here)
        bound, free = (
            alone / replay(for_many, options.cores, machine)
            for machine in (there, Machine(there.fork_seconds, math.inf))
        )
        errors.append(abs(predicted / seconds - 1))
        if free < wanted(name, options.cores):
            misses.append(f"{name} is projected under {wanted(name, options.cores):.1f}x.")
        row = f"{alone * 1e3:7.2f} ms{alone / seconds:9.2f}x{alone / predicted:10.2f}x{bound:17.1f}x{free:16.1f}x"
        print(f"{name:32}{row}", flush=True)
    if not errors:
        parser.error(f"No program matches {options.only!r}.")
    print(f"On 2 cores the model is off by {statistics.mean(errors):.0%} on average.")
    if statistics.mean(errors) > MOST_ERROR:
        misses.append(f"That is more than {MOST_ERROR:.0%}.")
    if absent := [name for name in BATCHES if name not in suite and re.search(options.only, name)]:
        misses.append(f"No suite has {', '.join(absent)}.")
    print(*misses, sep="\n")
    return options.check and bool(misses)


if __name__ == "__main__":
    sys.exit(main())
