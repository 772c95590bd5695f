"""Checks a range of seeds, and reports what the compiler did on them.

    PYTHONPATH=tests python -m support.generator 0 20000 --keep DIRECTORY
    PYTHONPATH=tests python -m support.generator 647

Seeds run in child processes, so a crash or a hang is one failure. Every tenth runs again on one thread, and must give
the same bits. With `--keep`, a later run skips the seeds that have passed. A single seed is printed, and shrunk if it
fails.
"""

import argparse
import collections
import faulthandler
import gc
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

from support.generator import coverage, program_of
from support.generator.check import Fault, Untraceable, check, check_stock
from support.generator.shrink import shrink
from support.verifying import verify_compilations

SECONDS_PER_SEED = 300
# JAX and LLVM keep some memory for every program.
SEEDS_PER_PROCESS = 500
THREADS, REPEATED = 3, 10
# In fewer seeds the rarest rules may not fire.
SEEDS_FOR_COVERAGE = 5000


def run_seeds(options):
    verify_compilations()
    gc.freeze()
    with options.journal.open("a", buffering=1) as log:
        for seed in options.seeds:
            print(json.dumps({"seed": seed, "outcome": "crashed"}), file=log)
            faulthandler.dump_traceback_later(SECONDS_PER_SEED + 10 * options.shrink, exit=True)
            started, program, record = time.process_time(), program_of(seed), {"seed": seed, "outcome": "passed"}
            try:
                with coverage.counting() as record["counts"]:
                    record["digest"] = check(program, every_stage=options.every_stage, counts=record["counts"])
                if options.stock:
                    check_stock(program)
            except Untraceable as error:
                record |= {"outcome": "refused by JAX", "why": str(error)[:200]}
            except Fault as fault:
                record["outcome"] = "failed"
                print(f"FAIL {seed} {fault}", flush=True)
                if options.shrink:
                    print(shrink(program, fault, options.shrink)[0], end="\n\n", flush=True)
            except Exception:
                record["outcome"] = "failed"
                print(f"FAIL {seed} in the checker\n{traceback.format_exc(limit=-5)}", flush=True)
            print(json.dumps(record | {"seconds": time.process_time() - started}), file=log)


def read(journal):
    """The last word on each seed. One that only started has crashed."""
    lines = journal.read_text().splitlines() if journal.exists() else []
    return {record["seed"]: record for record in map(json.loads, lines)}


def supervise(seeds, journal, threads):
    settled = {seed: record for seed, record in read(journal).items() if record["outcome"] == "passed"}
    journal.write_text("".join(f"{json.dumps(record)}\n" for record in settled.values()))
    while waiting := sorted(set(seeds) - read(journal).keys())[:SEEDS_PER_PROCESS]:
        command = [sys.executable, "-X", "faulthandler", "-m", __package__, *sys.argv[1:], "--journal", journal]
        with tempfile.TemporaryDirectory() as cache:
            variables = {"JAX_KEEL_THREADS": str(threads), "JAX_KEEL_CACHE_DIR": cache, "OPENBLAS_NUM_THREADS": "1"}
            if subprocess.call([*command, "--seeds", *map(str, waiting)], env=os.environ | variables):
                if not (started := set(waiting) & read(journal).keys()):
                    sys.exit("The child process ran no seed.")
                print(f"CRASH {max(started)}\n{program_of(max(started))}\n", flush=True)
    return {seed: record for seed, record in read(journal).items() if seed in seeds}


def report(records):
    """Gives what was never reached."""
    counts = collections.Counter(dict.fromkeys(coverage.wanted(), 0))
    for record in records:
        counts.update(record.get("counts", {}))
    for name, count in sorted(counts.items()):
        print(f"{count:10.0f}  {name}")
    return [name for name, count in sorted(counts.items()) if not count and name not in coverage.IDLE_RULES]


def sweep(options, directory):
    directory.mkdir(parents=True, exist_ok=True)
    seeds = range(options.first, options.stop or options.first + 1)
    records = supervise(seeds, directory / f"threads-{THREADS}", THREADS)
    passed = [seed for seed in seeds if "digest" in records[seed] and records[seed]["outcome"] == "passed"]
    repeated = [seed for seed in passed if seed % REPEATED == 0 or len(seeds) == 1]
    for seed, record in supervise(repeated, directory / "threads-1", 1).items():
        if record.get("digest") != records[seed]["digest"]:
            records[seed]["outcome"] = "failed"
            print(f"FAIL {seed} gives other bits on 1 thread than on {THREADS}")
    unreached = report(records.values()) if len(seeds) > 1 else []
    outcomes = collections.Counter(record["outcome"] for record in records.values())
    seconds = sum(record.get("seconds", 0) for record in records.values()) / len(seeds)
    print(*[f"{count} {outcome}" for outcome, count in outcomes.items()], f"{seconds:.3f} s of CPU a seed", sep=", ")
    if unreached:
        print("Never reached:", ", ".join(unreached))
    return bool(
        outcomes["failed"] or outcomes["crashed"] or not passed or unreached and len(seeds) >= SEEDS_FOR_COVERAGE
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="the seed after the last")
    parser.add_argument("--keep", type=Path, help="one directory for each version of Keel and of JAX")
    parser.add_argument("--shrink", type=float, default=20, help="the seconds of CPU to spend on each failure")
    parser.add_argument("--every-stage", action="store_true", help="evaluate the graph after each stage of every seed")
    parser.add_argument("--stock", action="store_true", help="hold stock XLA:CPU to the evaluator too")
    parser.add_argument("--journal", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--seeds", type=int, nargs="*", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.journal:
        return run_seeds(options)
    if options.stop is None:
        print(program_of(options.first), end="\n\n", flush=True)
    with tempfile.TemporaryDirectory() as directory:
        return sweep(options, options.keep or Path(directory))


if __name__ == "__main__":
    sys.exit(main())
