"""Time the steps of causal ring attention on one GPU, and estimate the time on 8 and 64 devices.

A step lasts as long as its busiest rank's kernel. The estimate ignores merges and transfers.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import kernfold as kf

RANKS, HEADS, WIDTH = 8, 16, 128


def milliseconds(function, *arrays, calls=3):
    result = jax.block_until_ready(function(*arrays))
    start = time.perf_counter()
    for _ in range(calls):
        result = function(*arrays)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls * 1e3


def with_gradients(function):
    def both(q, k, v, *rest):
        out, pull = jax.vjp(lambda *qkv: function(*qkv, *rest), q, k, v)
        return out, pull(out)

    return both


def turn(order, q, k, v, rank, source):
    """Attend from one rank's queries to the KV block of the source rank."""
    tokens = q.shape[1]
    if order == "contiguous":
        return kf.attention(q, k, v, causal=True, q_offset=(rank - source) * tokens)

    def position(owner, index):
        chunk, within = jnp.divmod(index, tokens // 2)
        return jnp.where(chunk == 0, owner, 2 * RANKS - 1 - owner) * (tokens // 2) + within

    return kf.attention(q, k, v, mask=lambda b, h, i, j: position(source, j) <= position(rank, i))


def measure(order, transform, qkv):
    """Time each rank's step with each source's KV block."""
    step, ranks = jax.jit(transform(functools.partial(turn, order))), list(jnp.arange(RANKS))
    return np.array([[milliseconds(step, *qkv, rank, source) for source in ranks] for rank in ranks])


def report(table):
    own, earlier, later = np.diag(table), table[np.tril_indices(RANKS, -1)], table[np.triu_indices(RANKS, 1)]
    for name, times in {"its own keys": own, "an earlier rank's": earlier, "a later rank's": later}.items():
        print(f"  {name}: {np.median(times):.2f} ms, from {times.min():.2f} to {times.max():.2f}")
    # In every step after the first, some ranks have an earlier rank's keys and the others a later one's.
    onward = max(np.median(earlier), np.median(later))
    for devices in 8, 64:
        print(f"  model of {devices} devices: {np.median(own) + (devices - 1) * onward:.1f} ms")


def main(tokens):
    qkv = list(jax.random.normal(jax.random.key(0), (3, 1, tokens, HEADS, WIDTH), "bfloat16"))
    for order in "contiguous", "zigzag":
        for name, transform in {"forward": lambda function: function, "with gradients": with_gradients}.items():
            print(f"{order}, {name}")
            report(measure(order, transform, qkv))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192, help="on each device")
    main(parser.parse_args().tokens)
