"""distilgpt2 in JAX, on kf.attention. It continues a prompt, with a KV cache.

Needs huggingface-hub, safetensors and tokenizers, and downloads 350 MB on first use.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import kernfold as kf

MODEL = "distilbert/distilgpt2"
LAYERS, HEADS, HEAD_SIZE = 6, 12, 64


def load():
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name.removeprefix("transformer."): jnp.asarray(tensor) for name, tensor in tensors.items()}
    return weights, Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))


def empty_cache(batch, length):
    """Return a KV cache of zeros, with keys and values for each layer."""
    return np.zeros((LAYERS, 2, batch, length, HEADS, HEAD_SIZE), "float32")


def transformer(weights, tokens, positions, attend):
    """Return each token's final hidden state. `attend(layer, q, k, v)` computes attention and keeps the KV cache."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(name, x):
        return jax.nn.standardize(x, epsilon=1e-5) * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][positions]
    for layer in range(LAYERS):
        block = f"h.{layer}"
        qkv = linear(f"{block}.attn.c_attn", norm(f"{block}.ln_1", x)).reshape(*tokens.shape, 3, HEADS, HEAD_SIZE)
        x += linear(f"{block}.attn.c_proj", attend(layer, *jnp.unstack(qkv, axis=-3)).reshape(x.shape))
        x += linear(f"{block}.mlp.c_proj", jax.nn.gelu(linear(f"{block}.mlp.c_fc", norm(f"{block}.ln_2", x))))
    return norm("ln_f", x)


@jax.jit
def forward(weights, tokens, cache, start):
    """Return the logits of (B, T) tokens that follow `start` cached ones, and the updated KV cache."""

    def attend(layer, q, k, v):
        nonlocal cache
        cache = jax.lax.dynamic_update_slice(cache, jnp.stack([k, v])[None], (layer, 0, 0, start, 0, 0))
        # The unused end of the cache lies in the future, so the causal mask hides it and its tiles are skipped.
        return kf.attention(q, *cache[layer], causal=True, q_offset=start)

    x = transformer(weights, tokens, start + jnp.arange(tokens.shape[1]), attend)
    return x @ weights["wte.weight"].T, cache


def continued(weights, prompt, count):
    """Return the prompt and `count` greedily decoded tokens."""
    tokens, cache, start = list(prompt), empty_cache(1, len(prompt) + count), 0
    for _ in range(count):
        logits, cache = forward(weights, np.array([tokens[start:]]), cache, start)
        start = len(tokens)
        tokens.append(int(np.asarray(logits)[0, -1].argmax()))
    return tokens


if __name__ == "__main__":
    weights, tokenizer = load()
    prompt = " ".join(sys.argv[1:]) or "The best way to learn a language is"
    print(tokenizer.decode(continued(weights, tokenizer.encode(prompt).ids, 20)))
