"""Runs JAX's own tests with Keel as the cpu platform, and names those that pass only on stock XLA:CPU.

    python tests/compatibility/jax_suite.py CHECKOUT/tests [api lax_numpy ...] [--every 5] [--results FOLDER]

The checkout must be at the tag of the installed jax. It fails if such a test is not listed in jax_differences.txt, or
crashes, hangs or meets an INTERNAL error. Each file gets a process, since files set their own device counts. Only what
does not pass on Keel is run on stock. The tests of any other library can be run in the same way.
"""

import argparse
import faulthandler
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
# These open sockets, or ask a cloud's metadata server which cluster they are in.
LEFT_OUT = {"distributed", "distributed_initialize", "logging", "multiprocess_gpu", "profiler"}
HANG_SECONDS = 900
# The name under which a log says that its file was run to the end, or could not be imported.
WHOLE = "*"


def read_log(path):
    """Test -> (outcome, message). A test that started and never ended has crashed or hung."""
    return {name: tuple(rest) for name, *rest in map(json.loads, path.open())} if path.exists() else {}


def note(path, *entry):
    with open(path, "a") as log:
        print(json.dumps(entry), file=log)


class Recorder:
    """In the process of one file: runs the tests that the log does not hold yet, and adds them to it."""

    def __init__(self, log, only, every):
        self.log, self.only, self.every, self.outcome = log, set(only), every, None

    def pytest_collectreport(self, report):
        if report.failed:
            note(self.log, WHOLE, "failed", report.longreprtext[-2000:])

    def pytest_collection_modifyitems(self, items):
        done, items[:] = read_log(self.log), items[:: self.every]
        names = [item.nodeid.partition("::")[2] for item in items]
        items[:] = [x for x, name in zip(items, names) if name not in done and (not self.only or name in self.only)]

    def pytest_runtest_logstart(self, nodeid):
        note(self.log, nodeid.partition("::")[2], "crashed", "")
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True, file=sys.__stderr__)
        self.outcome = "passed", ""

    def pytest_runtest_logreport(self, report):
        # A subtest that skips leaves the rest of its test standing.
        is_subtest = hasattr(report, "context")
        if report.failed or (report.skipped and not is_subtest and self.outcome[0] == "passed"):
            self.outcome = report.outcome, report.longreprtext[-2000:]

    def pytest_runtest_logfinish(self, nodeid):
        faulthandler.cancel_dump_traceback_later()
        note(self.log, nodeid.partition("::")[2], *self.outcome)


def pytest_configure(config):
    config.pluginmanager.register(Recorder(Path(os.environ["SUITE_LOG"]), *json.load(sys.__stdin__)))


def run(file, log, on_keel, only=(), every=1):
    """Starts again after each crash."""
    variables = {"JAX_NUM_GENERATED_CASES": "1", **os.environ, "JAX_PLATFORMS": "cpu", "SUITE_LOG": str(log)}
    variables |= {"JAX_KEEL_AS_CPU": str(int(on_keel)), "PYTHONPATH": str(HERE)}
    command = [
        sys.executable,
        "-m",
        "pytest",
        *"-q -s --assert=plain -p jax_suite -p no:cacheprovider --tb=short".split(),
        file.name,
    ]
    while WHOLE not in (before := read_log(log)) and not (only and before.keys() >= set(only)):
        with open(log.with_suffix(".out"), "a") as output:
            given = {"input": json.dumps([only, every]), "text": True, "stdout": output, "stderr": output}
            status = subprocess.run(command, cwd=file.parent, env=variables, **given).returncode
        # pytest's statuses for all passed, some failed, and nothing to run.
        if status in (0, 1, 5) and all(x[0] != "crashed" for name, x in read_log(log).items() if name not in before):
            if not only and every == 1 and WHOLE not in read_log(log):
                note(log, WHOLE, "passed", "")
            break
        after = read_log(log)
        if WHOLE not in after and all(x[0] != "crashed" for name, x in after.items() if name not in before):
            note(log, WHOLE, "crashed", f"The process ended with status {status}, outside of any test.")
    return read_log(log)


def compare(file, results, every, retry):
    """How many tests pass on Keel, and those that pass only on stock."""
    ours, theirs = (results / f"{file.stem}.{side}.jsonl" for side in ("keel", "stock"))
    if retry and (lost := compare(file, results, every, False)[1]):
        kept = {name: x for name, x in read_log(ours).items() if name not in lost and name != WHOLE}
        ours.write_text("".join(json.dumps([name, *x]) + "\n" for name, x in kept.items()))
    found = run(file, ours, on_keel=True, every=every)
    suspects = [name for name, (outcome, _) in found.items() if outcome != "passed"]
    stock = run(file, theirs, on_keel=False, only=() if WHOLE in suspects else suspects) if suspects else {}
    # A test that stock never came to has no excuse.
    lost = {name: found[name] for name in suspects if stock.get(name, ("passed",))[0] == "passed"}
    return len(found.keys() - {WHOLE, *suspects}), lost


def known_differences():
    """Each paragraph of the file is a reason, on lines that start with #, and then the tests that it covers."""
    known = set()
    for paragraph in (HERE / "jax_differences.txt").read_text().strip().split("\n\n"):
        assert paragraph.startswith("# "), f"No reason is given for {paragraph}"
        known.update(line for line in paragraph.splitlines() if not line.startswith("#"))
    return known


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tests", type=Path)
    parser.add_argument("files", nargs="*", help="names without _test.py, or paths within the folder; by default, all")
    parser.add_argument("--results", type=Path, help="keeps the outcomes, and goes on from those that it holds")
    parser.add_argument("--every", type=int, default=1, help="runs only every so many tests of each file")
    parser.add_argument("--retry", action="store_true", help="runs again what has passed only on stock")
    options = parser.parse_intermixed_args()
    tests = options.tests.resolve()
    files = [tests / (name if name.endswith(".py") else f"{name}_test.py") for name in options.files]
    files = files or [x for x in sorted(tests.glob("*_test.py")) if x.name.removesuffix("_test.py") not in LEFT_OUT]
    if not files or not all(file.is_file() for file in files):
        parser.error(f"{tests} does not hold those tests. Name the tests folder of a checkout of JAX.")
    results = (options.results or Path(tempfile.mkdtemp(prefix="jax-suite-"))).resolve()
    results.mkdir(parents=True, exist_ok=True)

    known, passed, listed, unexpected = known_differences(), 0, 0, 0
    for file in files:
        count, lost = compare(file, results, options.every, options.retry)
        print(f"{file.name}: {count} pass, {len(lost)} only on stock", flush=True)
        passed += count
        for name, (outcome, message) in lost.items():
            if f"{file.name}::{name}" in known and outcome != "crashed" and "INTERNAL" not in message:
                listed += 1
            else:
                unexpected += 1
                print(f"    {file.name}::{name} {outcome}", flush=True)
    print(f"{passed} pass. {listed} known and {unexpected} other tests pass only on stock. The logs are in {results}.")
    return int(unexpected > 0 or not passed)


if __name__ == "__main__":
    sys.exit(main())
