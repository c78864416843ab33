"""Trains one Gated DeltaNet layer to recall the value that last followed a key. It needs optax.

A sequence lists pairs of a key and a value, and then asks for keys. Keys repeat with new values, so the layer has to
overwrite what it has stored, which is what the delta rule is for.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import kernfold as kf

KEYS, VALUES, PAIRS, QUESTIONS = 8, 8, 12, 8
WIDTH, HEADS, SIZE = 32, 2, 16


def task(rng, count):
    """Tokens (count, 2 * PAIRS + QUESTIONS), in which values come after the keys' numbers, and the answers."""
    keys, values = rng.integers(KEYS, size=(count, PAIRS)), rng.integers(VALUES, size=(count, PAIRS))
    asked = np.take_along_axis(keys, rng.integers(PAIRS, size=(count, QUESTIONS)), 1)
    latest = np.where(keys[:, None] == asked[..., None], np.arange(PAIRS), -1).max(-1)
    pairs = np.stack([keys, KEYS + values], -1).reshape(count, -1)
    return np.concatenate([pairs, asked], 1), np.take_along_axis(values, latest, 1)


def initial(rng):
    shapes = {name: (2 * WIDTH, HEADS * SIZE) for name in "qkv"}
    shapes |= {"embedding": (KEYS + VALUES, WIDTH), "gates": (2 * WIDTH, 2 * HEADS), "out": (HEADS * SIZE, VALUES)}
    return {name: rng.standard_normal(shape, "float32") * shape[0] ** -0.5 for name, shape in shapes.items()}


def logits(weights, tokens):
    x = weights["embedding"][tokens]
    # Each token also sees the one before it, as through the short convolution of Gated DeltaNet.
    x = jnp.concatenate([x, jnp.pad(x, ((0, 0), (1, 0), (0, 0)))[:, :-1]], -1)
    q, k, v = ((x @ weights[name]).reshape(*tokens.shape, HEADS, SIZE) for name in "qkv")
    q, k = (each / jnp.linalg.norm(each, axis=-1, keepdims=True) for each in (q, k))
    write, keep = jnp.split(x @ weights["gates"], 2, -1)
    out = kf.delta_rule(q, k, v, jax.nn.sigmoid(write), log_decay=jax.nn.log_sigmoid(keep + 4), scale=1)
    return out[:, -QUESTIONS:].reshape(len(tokens), QUESTIONS, -1) @ weights["out"]


def train(batch=32, most_steps=1000, window=20):
    """The share of right answers in each step. Every batch is new, and it stops after `window` without a mistake."""
    rng, optimizer = np.random.default_rng(0), optax.adam(0.01)

    def loss(weights, tokens, answers):
        scores = logits(weights, tokens)
        mean = optax.softmax_cross_entropy_with_integer_labels(scores, answers).mean()
        return mean, (scores.argmax(-1) == answers).mean()

    @jax.jit
    def step(weights, state, tokens, answers):
        gradients, accuracy = jax.grad(loss, has_aux=True)(weights, tokens, answers)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(weights, updates), state, accuracy

    weights, history = initial(rng), []
    state = jax.jit(optimizer.init)(weights)
    while len(history) < most_steps and history[-window:] != [1] * window:
        weights, state, accuracy = step(weights, state, *task(rng, batch))
        history.append(float(accuracy))
    return history


if __name__ == "__main__":
    history = train()
    print(f"{history[0]:.0%} right at first, and {np.mean(history[-20:]):.0%} in the last 20 of {len(history)} steps.")
