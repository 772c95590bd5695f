"""Runs source in a new process, for what JAX decides once in each."""

import os
import subprocess
import sys
import textwrap


def run(source, *, quiet=True, **variables):
    """The words that it prints. No variable selects a platform, unless it is given here."""
    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "JAX_KEEL_AS_CPU")
    }
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, env=environment | variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0 and not (quiet and done.stderr), done.stderr
    return done.stdout.split()
