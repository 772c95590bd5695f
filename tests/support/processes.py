"""Runs source in a new process, for what JAX decides once in each."""

import os
import subprocess
import sys
import textwrap

PRELUDE = """
import os, signal, sys, threading, time, warnings
import jax, jax.numpy as jnp, numpy as np
from jax import lax

endless = jax.jit(lambda x: lax.while_loop(lambda x: x.ravel()[0] >= 0, lambda x: abs(jnp.cos(x)), x))

# A shell starts a background job with it ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

def press_ctrl_c(after):
    threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
"""


def run(source, *, quiet=True, **variables):
    """The words that it prints. No variable selects a platform, unless it is given here."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "JAX_KEEL_AS_CPU")
    }
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and not (quiet and done.stderr), done.stderr
    return done.stdout.split()


def run_script(script, tmp_path, before="", **variables):
    """On Keel, from a file, which `multiprocessing` needs."""
    path = tmp_path / "script.py"
    path.write_text(before + PRELUDE + textwrap.dedent(script))
    environment = os.environ | {"JAX_PLATFORMS": "keel", "JAX_KEEL_FALLBACK": "error"} | variables
    process = subprocess.run([sys.executable, path], env=environment, capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stderr
    return process
