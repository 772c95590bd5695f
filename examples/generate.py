#!/usr/bin/env python3
"""Answers a prompt with a Llama-style language model in plain JAX, and times decoding on Keel and on stock XLA:CPU.

    python examples/generate.py "Why does a boat have a keel?" [--weights int8] [--model NAME_OR_FOLDER]

It needs the `examples` extra. The default model takes 270 MB, and is downloaded from Hugging Face on first use.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from jax import lax
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import jax_keel

CHAT = (
    "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
# Stock decodes only so many tokens, which is enough to time it.
STOCK_TOKENS = 16

# A matrix is [out, in] in float32, or a pair of that in int8 and a scale for each output.
Matrix = jax.Array | tuple[jax.Array, jax.Array]


def load(model: str, kind: str) -> tuple[dict, dict, Tokenizer]:
    def path(name: str) -> str:
        return str(Path(model, name).resolve(strict=True)) if Path(model).is_dir() else hf_hub_download(model, name)

    config = json.loads(Path(path("config.json")).read_text())
    has_more = any(config.get(name) for name in ("rope_scaling", "rope_interleaved", "attention_bias", "mlp_bias"))
    if config.get("model_type") != "llama" or "rope_theta" not in config or has_more:
        raise ValueError("it is no Llama with a plain rotary embedding and without biases")
    weights = {}
    for name, x in load_file(path("model.safetensors")).items():
        x = x.astype(np.float32)
        if kind == "int8" and x.ndim == 2:
            scale = np.maximum(abs(x).max(1) / 127, np.finfo(np.float32).tiny)
            x = np.rint(x / scale[:, None]).astype(np.int8), scale
        weights[name.removeprefix("model.").removesuffix(".weight")] = x
    return config, weights, Tokenizer.from_file(path("tokenizer.json"))


def project(x: jax.Array, matrix: Matrix) -> jax.Array:
    return x @ matrix[0].T.astype(x.dtype) * matrix[1] if isinstance(matrix, tuple) else x @ matrix.T


def embed(tokens: jax.Array, table: Matrix) -> jax.Array:
    return table[0][tokens] * table[1][tokens, None] if isinstance(table, tuple) else table[tokens]


def head_size(config: dict) -> int:
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def step(config: dict, weights: dict, cache: list, tokens: jax.Array, start: jax.Array) -> tuple[jax.Array, list]:
    """The likeliest token after these, and the cache with their keys and values written from `start` on."""
    positions, half = start + jnp.arange(len(tokens)), head_size(config) // 2
    angles = positions[:, None, None] * float(config["rope_theta"]) ** (-jnp.arange(half) / half)
    cos, sin, mask = jnp.cos(angles), jnp.sin(angles), jnp.arange(len(cache[0][0])) <= positions[:, None]

    def normalise(x: jax.Array, name: str) -> jax.Array:
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[name]

    def rotate(x: jax.Array) -> jax.Array:
        first, second = jnp.split(x, 2, -1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x, updated = embed(tokens, weights["embed_tokens"]), []
    for layer, (keys, values) in enumerate(cache):
        at = f"layers.{layer}"
        h = normalise(x, f"{at}.input_layernorm")
        q, k, v = (project(h, weights[f"{at}.self_attn.{p}_proj"]).reshape(len(x), -1, 2 * half) for p in "qkv")
        keys = lax.dynamic_update_slice_in_dim(keys, rotate(k), start, 0)
        values = lax.dynamic_update_slice_in_dim(values, v, start, 0)
        updated.append((keys, values))
        h = jax.nn.dot_product_attention(rotate(q), keys, values, mask=mask)
        x += project(h.reshape(len(x), -1), weights[f"{at}.self_attn.o_proj"])
        h = normalise(x, f"{at}.post_attention_layernorm")
        gate, up = (project(h, weights[f"{at}.mlp.{p}_proj"]) for p in ("gate", "up"))
        x += project(jax.nn.silu(gate) * up, weights[f"{at}.mlp.down_proj"])
    logits = project(normalise(x[-1], "norm"), weights.get("lm_head", weights["embed_tokens"]))
    return logits.argmax(keepdims=True), updated


def generate(config: dict, weights: dict, prompt: list[int], count: int, device: jax.Device) -> Iterator[int]:
    shape = len(prompt) + count, config.get("num_key_value_heads", config["num_attention_heads"]), head_size(config)
    cache = [tuple(jnp.zeros(shape, device=device) for _ in "kv") for _ in range(config["num_hidden_layers"])]
    weights, tokens = jax.device_put((weights, np.array(prompt, np.int32)), device)
    run, start = jax.jit(partial(step, config), donate_argnums=1), 0
    for _ in range(count):
        (tokens, cache), start = run(weights, cache, tokens, start), start + len(tokens)
        yield tokens.item()


def rate(tokens: Iterator[int], show: Callable[[int], bool]) -> str:
    """Hands on tokens until `show` refuses one. The first two wait for the compiler, and are not timed."""
    times = []
    for token in tokens:
        times.append(time.perf_counter())
        if not show(token):
            break
    return f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens a second" if len(times) > 2 else "too short to time"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why does a boat have a keel?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--weights", choices=["float32", "int8"], default="float32")
    parser.add_argument("--tokens", type=int, default=128, help="the most that the answer may have")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    try:
        config, weights, tokenizer = load(options.model, options.weights)
    except (OSError, ValueError) as error:
        sys.exit(f"Cannot load {options.model}: {error}")
    is_chat = tokenizer.token_to_id("<|im_start|>") is not None
    prompt = tokenizer.encode(CHAT.format(options.prompt) if is_chat else options.prompt).ids
    if not 0 < len(prompt) <= config["max_position_embeddings"] - options.tokens:
        limit = config["max_position_embeddings"]
        parser.error(f"the prompt has {len(prompt)} tokens, but needs one, and with --tokens may have {limit} in all")
    stream = DecodeStream(skip_special_tokens=True)

    def show(token: int) -> bool:
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        return token not in np.atleast_1d(config["eos_token_id"])

    jax_keel.enable()
    on = partial(generate, config, weights, prompt, options.tokens)
    print(f"\n\nKeel, {options.weights}: {rate(on(jax.devices('keel')[0]), show)}", flush=True)
    print(f"Stock, {options.weights}: {rate(islice(on(jax.devices('cpu')[0]), STOCK_TOKENS), lambda _: True)}")


if __name__ == "__main__":
    main()
