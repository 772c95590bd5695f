import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir.dialects import stablehlo

import jax_keel

W = np.ones((256, 256), np.float32) / 256


def layers(x, w):
    return lax.fori_loop(0, 7, lambda _, y: jnp.tanh(jnp.tanh(y @ w) @ w), x).sum()


def test_a_report_has_stages_kernels_and_memory():
    report = jax_keel.explain(layers, W, W)
    assert {"read", "unify", "simplify", "fuse", "build"} <= {stage.name for stage in report.stages}
    dots = [kernel for kernel in report.kernels if kernel.name == "dot_general"]
    assert [kernel.loops for kernel in dots] == [(7,), (7,)]
    assert dots[0].sources == (f"test_explain.py:{layers.__code__.co_firstlineno + 1}",)
    assert dots[0].flops >= 2 * 256**3
    assert dots[0].bytes == 3 * W.nbytes
    assert report.scratch_bytes >= report.arena_bytes >= report.live_bytes >= W.nbytes
    assert "dot_general" in str(report)


def test_a_loop_that_is_one_kernel_counts_all_its_trips():
    assert jax_keel.explain(layers, W[:4, :4], W[:4, :4]).flops >= 7 * 2 * 2 * 4**3


def test_profile_adds_each_kernels_time():
    report = jax_keel.explain(layers, W, W).profile()
    assert all(kernel.calls == 7 and kernel.seconds > 0 for kernel in report.kernels if kernel.name == "dot_general")


def test_static_unused_and_key_arguments_can_be_profiled():
    function = jax.jit(lambda n, unused, key, scale: scale * jax.random.normal(key, (n,)), static_argnums=0)
    assert jax_keel.explain(function, 5, W, jax.random.key(0), 2.0).profile().kernels[0].calls == 1


def test_shapes_can_be_explained_but_not_profiled():
    report = jax_keel.explain(jnp.sin, jax.ShapeDtypeStruct((3,), np.float32))
    with pytest.raises(jax_keel.KeelError, match="must be given arrays"):
        report.profile()


def test_precision_changes_are_listed():
    (kernel,) = jax_keel.explain(jnp.tanh, W.astype(jnp.bfloat16)).kernels
    assert kernel.precision == ("bfloat16 raised to float32",)
    assert jax_keel.explain(jnp.sum, W).kernels[0].precision == ("float32 raised to float64",)


def test_fallbacks_are_reported_with_their_reason_even_where_they_are_errors():
    primitive = Primitive("normalize")
    primitive.def_abstract_eval(lambda x, _: x)
    mlir.register_lowering(primitive, lambda _, x, v: [stablehlo.batch_norm_inference(x, v, v, v, v, 1e-3, 0)])
    with jax_keel.options(fallback="error"):
        (fallback,) = jax_keel.explain(primitive.bind, W, W[0]).fallbacks
    assert (fallback.op, fallback.reason) == ("batch_norm_inference", "Keel has no kernel for it")


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_draws_its_charts_and_keeps_names_as_text(tmp_path):
    name = "</script><script>document.title='ran'</script>"
    jax_keel.explain(jax.named_scope(name)(layers), W, W).profile().save(tmp_path / "report.html")
    offline = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]
    command = [
        "chromium",
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path / 'profile'}",
        *offline,
        "--dump-dom",
    ]
    page = subprocess.run(
        [*command, (tmp_path / "report.html").as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "<title>jit_layers</title>" in page
    assert "&lt;/script&gt;" in page
    assert page.count("<svg") == 2
    assert page.count("<rect") > 3
    assert not any(text in page for text in ("<script", "src=", "href="))


def test_it_takes_a_function_under_equinoxs_jit_with_its_static_leaves_and_donation():
    eqx = pytest.importorskip("equinox")
    model = eqx.nn.Lambda(jnp.tanh), jnp.ones(100), 3

    @eqx.filter_jit(donate="all")
    def step(model):
        return model[0], model[0](model[1]) * len(range(model[2])), "done"

    report = jax_keel.explain(step, model)
    assert report.name == "jit_step" and report.kernels[0].ops == ("tanh", "multiply")
    assert report.profile() and not model[1].is_deleted()


def test_it_takes_a_function_under_flaxs_jit_and_leaves_the_model_alone():
    # Flax uses private names of JAX, and cannot be imported after a release that moves them.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.BatchStat(jnp.ones(100))

    @nnx.jit
    def step(model, rate):
        model[...] = jnp.tanh(model[...]) * rate

    assert [kernel.ops for kernel in jax_keel.explain(step, model, 0.5).kernels] == [("tanh", "multiply")]
    assert model[...].tolist() == [1] * 100
