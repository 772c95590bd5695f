"""Times what the runtime adds to a kernel that does nothing.

python benchmarks/runtime_overhead.py
"""

import timeit

from jax_keel.driver.builds import build
from jax_keel.ir.dtypes import F32
from jax_keel.ir.kernel import Code, Kernel
from jax_keel.machine.target import host_target
from jax_keel.plan.executable import load
from jax_keel.plan.program import Launch, Operand, Program, Space, While

TRIPS = 20_000
X = Operand(Space.ARENA, 0, 0, F32, (4,))


def task(**fields):
    return Launch(0, (X, X, X), (X,), **fields)


def main():
    built = build([Kernel(Code("idle", "define void @idle() {\n  ret void\n}", frozenset()))], host_target())
    bodies = {
        "a task with four operands": ([task()] * 10, 10),
        "the same with worker scratch": ([task(scratch_bytes=1024)] * 10, 10),
        "a fork and join of two streams": ([task(), task(stream=1)], 1),
    }
    for name, (body, count) in bodies.items():
        program = Program([], [], [While([], None, body, TRIPS)], kernels=["idle"], arena_bytes=16)
        loaded = load(program, built.addresses, keep_alive=built)
        seconds = min(timeit.repeat(lambda: loaded.run([]), number=1, repeat=20))
        print(f"{name:32} {seconds / TRIPS / count * 1e9:6.1f} ns")


if __name__ == "__main__":
    main()
