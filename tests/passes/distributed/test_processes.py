"""Jobs of several processes on loopback. Starting one is costly, so each runs many of job_programs.py's checks."""

import importlib.util
from pathlib import Path

from support import jobs

PROGRAMS = Path(__file__).with_name("job_programs.py")
EVERY_JOB = "topology collectives same_bits training halos embedding sink".split()
ORBAX = importlib.util.find_spec("orbax") is not None


def run_job(folder, names, ending=(), **settings):
    """Each process's exit status and errors. All must pass the checks in `names`."""
    with jobs.started(PROGRAMS, folder, *names, *ending, **settings) as processes:
        streams = [process.communicate(timeout=280) for process in processes]
    for output, errors in streams:
        passed = [line.split()[1] for line in output.splitlines() if line.startswith("passed")]
        assert passed[: len(names)] == names, errors
    return [(process.returncode, errors) for process, (_, errors) in zip(processes, streams)]


def test_two_processes_agree_with_numpy_and_one_that_raises_ends_the_other(tmp_path):
    names = [*EVERY_JOB, "callbacks", "overlap", "failing_alike", "example"]
    (status, errors), _ = run_job(tmp_path, names, ["raising"], JAX_KEEL_THREADS="1")
    assert status == 1 and "Process 1 has left the job" in errors and "It raised ZeroDivisionError" in errors


def test_two_processes_of_two_devices_agree_with_numpy_and_ctrl_c_ends_both(tmp_path):
    variables = {"JAX_KEEL_DEVICES": "2", "JAX_NUM_CPU_DEVICES": "1", "JAX_KEEL_THREADS": "1"}
    first, second = run_job(tmp_path, [*EVERY_JOB, "groups", "callbacks"], ["interrupted"], **variables)
    assert first[0] != 0 and "KeyboardInterrupt" in first[1]
    assert second[0] == 1 and "It raised KeyboardInterrupt" in second[1]


def test_three_processes_agree_with_numpy_and_one_that_dies_ends_the_others(tmp_path):
    names = [*EVERY_JOB, "some_processes", "out_of_step", *["save"] * ORBAX]
    *survivors, _ = run_job(tmp_path, names, ["dying"], devices=(1, 1, 1))
    assert all(status != 0 and "The exchange with process" in errors for status, errors in survivors)

    # Two processes on the stock CPU go on from their checkpoint, and reach Keel through its jit.
    assert [status for status, _ in run_job(tmp_path, [*["restore"] * ORBAX, "through_jit"], as_cpu=False)] == [0, 0]
