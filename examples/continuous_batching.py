"""Continuous batching for distilgpt2, over a paged KV cache. Requests join and leave at every step.

A step has a fixed number of tokens, which decode and chunked prefill share, so the model is compiled once.
With `--format int4` it is served from quantized weights, and gives the tokens of the dequantized model.
Needs huggingface-hub, safetensors and tokenizers, and downloads 350 MB on first use.
"""

import argparse
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from distilgpt2 import HEAD_SIZE, HEADS, LAYERS, load, transformer
from quantized_distilgpt2 import FORMATS, quantized

import kernfold as kf

SEQUENCES, TOKENS = 3, 8  # in one step
PAGES, PAGE_SIZE = 16, 4


@functools.partial(jax.jit, donate_argnames="cache")
def forward(weights, cache, tokens, positions, batch):
    """Return each sequence's greedy next token, and the updated KV cache."""
    cache = list(cache)

    def attend(layer, q, k, v):
        cache[layer] = kf.append_pages(*cache[layer], k, v, **batch)
        return kf.paged_attention(q, *cache[layer], **batch)

    last = transformer(weights, tokens, positions, attend)[batch["q_starts"][1:] - 1]
    return (last @ weights["wte.weight"].T).argmax(-1), cache


@dataclasses.dataclass
class Request:
    tokens: list[int]
    final_length: int
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0

    @property
    def pages_needed(self):
        return -(-self.final_length // PAGE_SIZE)


def next_step(running):
    """Schedule a step. Requests with the fewest new tokens go first, so a prefill delays no decode."""
    running.sort(key=lambda request: len(request.tokens) - request.cached)
    tokens, positions = np.zeros((2, TOKENS), "int32")
    table, lengths = np.full((SEQUENCES, PAGES), -1, "int32"), np.zeros(SEQUENCES, "int32")
    starts = np.zeros(SEQUENCES + 1, "int32")
    for b, request in enumerate(running):
        new = request.tokens[request.cached :][: TOKENS - starts[b]]
        starts[b + 1 :] += len(new)
        tokens[starts[b] : starts[b + 1]] = new
        positions[starts[b] : starts[b + 1]] = request.cached + np.arange(len(new))
        lengths[b] = request.cached = request.cached + len(new)
        table[b, : len(request.pages)] = request.pages
    return tokens, positions, {"page_table": table, "kv_lengths": lengths, "q_starts": starts}


def serve(weights, prompts, count):
    """Return each prompt and `count` greedily decoded tokens."""
    requests = [Request(list(prompt), len(prompt) + count) for prompt in prompts]
    if count < 1 or any(not request.tokens or request.pages_needed > PAGES for request in requests):
        raise ValueError(f"A request needs a prompt and a new token, and at most {PAGES * PAGE_SIZE} tokens in all.")
    cache = [tuple(jnp.zeros((PAGES, PAGE_SIZE, HEADS, HEAD_SIZE)) for _ in "kv") for _ in range(LAYERS)]
    waiting, running, free = list(requests), [], list(range(PAGES))
    while waiting or running:
        while waiting and len(running) < SEQUENCES and waiting[0].pages_needed <= len(free):
            running.append(request := waiting.pop(0))
            request.pages = [free.pop() for _ in range(request.pages_needed)]
        likeliest, cache = forward(weights, cache, *next_step(running))
        for request, token in zip(running, likeliest.tolist(), strict=False):
            if request.cached == len(request.tokens):
                request.tokens.append(token)
            if len(request.tokens) == request.final_length:
                free += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]
    return [request.tokens for request in requests]


PROMPTS = (
    "The capital of France is",
    "A kernel folds each row of a matrix that it never stores, tile by tile, and then",
    "Hello",
    "In the morning she walked down to the harbour and",
    "Two plus two",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--format", choices=FORMATS, help="of the linear layers' weights")
    arguments = parser.parse_args()
    weights, tokenizer = load()
    weights = quantized(weights, arguments.format) if arguments.format else weights
    for tokens in serve(weights, [tokenizer.encode(prompt).ids for prompt in arguments.prompts], 12):
        print(repr(tokenizer.decode(tokens)))
