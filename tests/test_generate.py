"""examples/generate.py, on a tiny random model in a folder."""

import json
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

import jax_keel

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "generate.py"))
CONFIG = dict(model_type="llama", hidden_size=32, num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=1)
CONFIG |= dict(rope_theta=100, rms_norm_eps=1e-5, max_position_embeddings=64, eos_token_id=99)
SHAPES = {"embed_tokens": (40, 32), "norm": (32,), "input_layernorm": (32,), "post_attention_layernorm": (32,)}
SHAPES |= {f"self_attn.{p}_proj": (16 if p in "kv" else 32, 32) for p in "qkvo"}
SHAPES |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
RNG = np.random.default_rng(0)
WEIGHTS = {name: RNG.standard_normal(shape, np.float32) / len(shape) ** 2 for name, shape in SHAPES.items()}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    names = {name: f"model.{'' if name in ('embed_tokens', 'norm') else 'layers.0.'}{name}.weight" for name in WEIGHTS}
    save_file({names[name]: x for name, x in WEIGHTS.items()}, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(40)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    # The device is there already, and must not become the default of later tests.
    monkeypatch.setattr(jax_keel, "enable", lambda: jax.devices("keel"))

    def run(*arguments, **changes):
        (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
        monkeypatch.setattr(sys, "argv", ["generate.py", "--model", str(tmp_path), *arguments])
        with jax_keel.options(fallback="error"):
            EXAMPLE["main"]()
        return capsys.readouterr().out

    return run


def next_token(w, tokens):
    """In NumPy, with no cache, and with rotations as complex products."""
    count = len(tokens)
    norm = lambda x, name: x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * w[name]
    x = w["embed_tokens"][tokens].astype(np.float64)
    q, k, v = ((norm(x, "input_layernorm") @ w[f"self_attn.{p}_proj"].T).reshape(count, -1, 8) for p in "qkv")
    turns = np.exp(1j * np.arange(count)[:, None, None] * 100 ** (-np.arange(4) / 4))
    q, k = ((y[..., :4] + 1j * y[..., 4:]) * turns for y in (q, k))
    weights = np.exp(np.einsum("hd,khd->hk", q[-1], k.repeat(2, 1).conj()).real / 8**0.5)
    mixed = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), v.repeat(2, 1))
    x = x[-1] + w["self_attn.o_proj"] @ mixed.ravel()
    gate, up = (w[f"mlp.{p}_proj"] @ norm(x, "post_attention_layernorm") for p in ("gate", "up"))
    return int((w["embed_tokens"] @ norm(x + w["mlp.down_proj"] @ (gate / (1 + np.exp(-gate)) * up), "norm")).argmax())


@pytest.mark.parametrize("kind", ["float32", "int8"])
def test_it_streams_the_likeliest_tokens_and_times_both_backends(run, kind):
    weights, tokens = dict(WEIGHTS), [3, 14, 15]
    for name, x in WEIGHTS.items():
        if kind == "int8" and x.ndim == 2:
            scale = abs(x).max(1, keepdims=True) / 127
            weights[name] = np.rint(x / scale) * scale
    for _ in range(6):
        tokens.append(next_token(weights, tokens))
    answer, _, ours, stock = run("w3 w14 w15", "--tokens", "6", "--weights", kind).splitlines()
    assert answer.split() == [f"w{token}" for token in tokens[3:]] and len(set(tokens[3:])) > 2
    assert ours.startswith(f"Keel, {kind}: ") and stock.startswith(f"Stock, {kind}: ")
    assert ours.endswith("tokens a second") and stock.endswith("tokens a second")


def test_it_refuses_another_architecture_and_what_does_not_fit(run, capsys):
    with pytest.raises(SystemExit, match="is no Llama"):
        run(model_type="gpt2")
    with pytest.raises(SystemExit):
        run("w1", "--tokens", "64")
    assert "64 in all" in capsys.readouterr().err
