"""Semantic search and clustering of the docstrings of Python's standard library, embedded by all-MiniLM-L6-v2.

Needs huggingface-hub, safetensors and tokenizers, and downloads 90 MB on first use. Arguments are taken as a query.
"""

import ast
import sys
import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import kernfold as kf

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS, TOKENS, BATCH = 6, 12, 24, 64
QUERIES = ["delete a folder with everything in it", "is this a leap year?", "how spread out are my numbers"]


def load():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(TOKENS)
    tokenizer.enable_padding(length=TOKENS)
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return {name: jnp.asarray(tensor) for name, tensor in tensors.items()}, tokenizer


def docstrings():
    """Map each public function in the standard library's top-level modules to the first line of its docstring."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        for node in ast.parse(path.read_bytes()).body:
            if isinstance(node, ast.FunctionDef) and node.name[0] != "_" and (text := ast.get_docstring(node)):
                found[f"{path.stem}.{node.name}"] = text.splitlines()[0]
    return found


@jax.jit
def bert(weights, tokens, lengths):
    """Return the mean of each sentence's last hidden states."""

    def linear(name, x):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(name, x):
        x = jax.nn.standardize(x, epsilon=1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    word, position, kind = (weights[f"embeddings.{at}_embeddings.weight"] for at in ("word", "position", "token_type"))
    x = norm("embeddings", word[tokens] + position[:TOKENS] + kind[0])
    for layer in range(LAYERS):
        block = f"encoder.layer.{layer}"
        qkv = (linear(f"{block}.attention.self.{part}", x) for part in ("query", "key", "value"))
        mixed = kf.attention(*(each.reshape(*tokens.shape, HEADS, -1) for each in qkv), kv_lengths=lengths)
        x = norm(f"{block}.attention.output", x + linear(f"{block}.attention.output.dense", mixed.reshape(x.shape)))
        hidden = jax.nn.gelu(linear(f"{block}.intermediate.dense", x), approximate=False)
        x = norm(f"{block}.output", x + linear(f"{block}.output.dense", hidden))
    return x.mean(1, where=jnp.arange(TOKENS)[:, None] < lengths[:, None, None])


def embed(weights, tokenizer, sentences):
    """Return a unit vector of 384 components for each sentence."""
    encoded = tokenizer.encode_batch([*sentences, *[""] * (-len(sentences) % BATCH)])
    tokens = np.array([each.ids for each in encoded]).reshape(-1, BATCH, TOKENS)
    lengths = np.array([sum(each.attention_mask) for each in encoded]).reshape(-1, BATCH)
    means = np.concatenate([bert(weights, *batch) for batch in zip(tokens, lengths, strict=True)])[: len(sentences)]
    return means / np.linalg.norm(means, axis=1, keepdims=True)


def search(queries, corpus, k):
    """Return the k greatest cosines of each query, and their places in the corpus."""
    return kf.Vi(queries).dot(kf.Vj(corpus)).kmax_argkmax(k, over="j")


def k_means(points, count, most_steps=100):
    """Lloyd's algorithm, from evenly spaced points. Return the centres, and each point's nearest one."""
    centres = points[:: len(points) // count][:count]
    for _ in range(most_steps):
        clusters = kf.sqdist(kf.Vi(points), kf.Vj(centres)).argmin(over="j")[:, 0]
        # A centre without any point stays where it is.
        moved, filled = centres.copy(), np.unique(clusters)
        moved[filled] = kf.cluster_centroids(points, clusters)[filled]
        if np.array_equal(moved, centres):
            break
        centres = moved
    return centres, clusters


if __name__ == "__main__":
    model, texts = load(), docstrings()
    names, corpus = list(texts), embed(*model, list(texts.values()))
    queries = [" ".join(sys.argv[1:])] if sys.argv[1:] else QUERIES
    for query, cosines, places in zip(queries, *search(embed(*model, queries), corpus, 3), strict=True):
        print(query)
        for cosine, at in zip(cosines, places, strict=True):
            print(f"  {cosine:.2f}  {names[at]}: {texts[names[at]]}")

    centres, clusters = k_means(corpus, 24)
    print(f"\n{len(corpus)} functions in {len(centres)} clusters, with the three nearest to each centre")
    for size, places in zip(np.bincount(clusters, minlength=len(centres)), search(centres, corpus, 3)[1], strict=True):
        print(f"  {size:3}  {', '.join(names[at] for at in places)}")
