"""Writes this release's serialised executable to tests/fixtures, for later releases to load.

Run it once for each release, with the oldest supported jax, since that cannot read a newer StableHLO.
"""

import importlib.metadata
import sys
from pathlib import Path

import jax
from jaxlib import xla_client

from jax_keel.bridge import tracing
from jax_keel.driver import pjrt

TESTS = Path(__file__).parent.parent / "tests"


def main() -> None:
    sys.path.insert(0, str(TESTS))
    from test_compiled import X, model

    jax.config.update("jax_hlo_source_file_canonicalization_regex", ".*/")
    loaded = pjrt.compile(tracing.lower(model, X)[0], xla_client.CompileOptions().SerializeAsString())
    path = TESTS / "fixtures" / f"{importlib.metadata.version('jax-keel')}.keelexec"
    path.write_bytes(loaded.serialize())
    print(path)


if __name__ == "__main__":
    main()
