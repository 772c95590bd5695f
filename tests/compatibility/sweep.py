"""Runs all of JAX's test harnesses against stock XLA:CPU. Only those that `cases.py` lists by name may disagree.

    python tests/compatibility/sweep.py [--only REGEX]

Cases run in a child process, so a crash or a hang is one failure. With `--keep DIRECTORY`, a later run skips the cases
that have passed, and reuses what stock gave.
"""

import argparse
import collections
import faulthandler
import functools
import json
import pickle
import random
import re
import subprocess
import sys
import tempfile
import traceback
import zlib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

SECONDS_PER_CASE = 300
# JAX keeps every executable for eager ops, and each holds mapped memory.
CASES_PER_CLEARING = 200
ALL_DONE = 42


def outcomes(journal):
    """The last word on each case. One that only started has crashed."""
    return dict(map(json.loads, journal.read_text().splitlines())) if journal.exists() else {}


def remembered(path, compute):
    if not path.exists():
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def run_cases(options, journal):
    import jax

    from compatibility import cases

    names = sorted(cases.harnesses())
    random.Random(0).shuffle(names)
    known = outcomes(journal)
    with journal.open("a", buffering=1) as log:
        for number, name in enumerate(name for name in names if name not in known and re.search(options.only, name)):
            print(json.dumps([name, "crashed"]), file=log)
            faulthandler.dump_traceback_later(SECONDS_PER_CASE, exit=True)
            path = journal.parent / f"{zlib.crc32(name.encode())}-{name[:40]}.pickle"
            try:
                cases.check_harness(name, functools.partial(remembered, path))
                outcome = "passed"
            except cases.StockFails:
                outcome = "skipped"
            except Exception as error:
                is_known = name in cases.KNOWN_DISAGREEMENTS and isinstance(error, AssertionError)
                outcome = "known" if is_known else "failed"
                print(f"KNOWN {name}" if is_known else f"FAIL {name}\n{traceback.format_exc(limit=-4)}", flush=True)
            print(json.dumps([name, outcome]), file=log)
            if number % CASES_PER_CLEARING == CASES_PER_CLEARING - 1:
                jax.clear_caches()
    return ALL_DONE


def supervise(options, directory):
    directory.mkdir(parents=True, exist_ok=True)
    journal = directory / "journal"
    settled = [item for item in outcomes(journal).items() if item[1] in ("passed", "skipped")]
    journal.write_text("".join(f"{json.dumps(item)}\n" for item in settled))
    while True:
        before = journal.stat().st_size
        if subprocess.call([sys.executable, "-X", "faulthandler", *sys.argv, "--journal", str(journal)]) == ALL_DONE:
            break
        if journal.stat().st_size == before:
            return 1
        print(f"CRASH {list(outcomes(journal))[-1]}", flush=True)
    counts = collections.Counter(outcomes(journal).values())
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "known", "failed", "crashed", "skipped")))
    return int(counts["crashed"] > 0 or counts["failed"] > 0 or not counts["passed"])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="regular expression on a harness's name")
    parser.add_argument("--keep", type=Path, help="one directory for each version of JAX")
    parser.add_argument("--journal", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.journal:
        return run_cases(options, options.journal)
    with tempfile.TemporaryDirectory() as directory:
        return supervise(options, options.keep or Path(directory))


if __name__ == "__main__":
    sys.exit(main())
