"""Keel in a real Jupyter kernel."""

import time

import pytest
from jupyter_client.manager import start_new_kernel

PRELUDE = """
import jax, jax.numpy as jnp, numpy as np, jax_keel
jax_keel.enable()
endless = jax.jit(lambda x: jax.lax.while_loop(lambda x: x.ravel()[0] >= 0, lambda x: abs(jnp.cos(x)), x))
"""


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    """Runs a cell and gives its text and the name of its error. A cell that prints "started" is then interrupted."""
    manager, client = start_new_kernel(cwd=tmp_path_factory.mktemp("notebook"))

    def run(code):
        texts = []

        def collect(message):
            content = message["content"]
            texts.append(content.get("text", "") or content.get("data", {}).get("text/plain", ""))
            if "started" in texts[-1]:
                time.sleep(0.3)
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=collect, timeout=120, stop_on_error=False)
        return "".join(texts), reply["content"].get("ename")

    assert run(PRELUDE)[1] is None
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("size", [3, 5000], ids=["one kernel", "a loop of tasks"])
def test_an_interrupt_ends_an_endless_loop_and_the_kernel_goes_on(notebook, size):
    text, error = notebook(f"y = endless(jnp.ones({size})); print('started', flush=True); y.block_until_ready()")
    assert "started" in text and error in ("KeyboardInterrupt", "JaxRuntimeError")
    assert notebook("print(float(jnp.ones(4).sum()))") == ("4.0\n", None)


def test_sink_shows_its_progress(notebook):
    text, error = notebook(
        "loop = jax_keel.sink(lambda s, x, _: (s + x, s), 0.0, np.ones(30, np.float32), sink_size=10, progress=True)\n"
        "list(loop); print('steps', loop.steps)"
    )
    assert error is None
    assert "/30" in text and "steps 30" in text
