"""Every compilation in the tests is verified after each stage, and its memory plan is checked.

Stock XLA:CPU stays the default device, since it is what results are compared with. `keel` selects Keel.
"""

import os
import shutil
import tempfile
from pathlib import Path

import jax
import pytest

import jax_keel
from jax_keel.driver import optimiser
from support.verifying import verify_compilations

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    # Processes that tests start inherit it.
    folder = os.environ["JAX_KEEL_CACHE_DIR"] = tempfile.mkdtemp(prefix="keel-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    verify_compilations()


@pytest.fixture(autouse=True)
def earlier_builds_have_ended(request):
    """They go on in the background, and would see what a test patches, such as the cache's folder."""
    if "monkeypatch" in request.fixturenames:
        optimiser.wait()


@pytest.fixture
def keel():
    """The Keel device, as the default and with no fallback."""
    device = jax.devices("keel")[0]
    with jax.default_device(device), jax_keel.options(fallback="error"):
        yield device


@pytest.fixture(scope="session")
def test_data():
    """The folder of public data sets that are not part of the repository."""
    folder = Path(os.environ.get("KEEL_TEST_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("KEEL_TEST_DATA names no folder")
    return folder
