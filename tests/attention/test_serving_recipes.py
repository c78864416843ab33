"""The functions that docs/serving.md shows, against the definition of attention."""

import ast
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from docs_support import blocks

TABLE, HEADS, WIDTH = np.array([[5, 2], [7, -1]]), 2, 32
ON_EACH_DEVICE = pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])


@pytest.fixture
def page(platform):
    program = ast.parse("".join(block.content for block in blocks("docs/serving.md") if block.info == "python"))
    program.body = [each for each in program.body if isinstance(each, ast.Import | ast.FunctionDef)]
    exec(compile(program, "serving.md", "exec"), names := {})
    with jax.default_device(jax.devices(platform)[0]), jax.default_matmul_precision("highest"):
        yield SimpleNamespace(**names)


def causal(q, k, v):
    """In float64, for the last tokens of one sequence."""
    logits = np.einsum("ihd,jhd->hij", q, k) / WIDTH**0.5
    weights = np.exp(logits) * np.tri(len(q), len(k), len(k) - len(q))
    return np.einsum("hij,jhd->ihd", weights / weights.sum(2, keepdims=True), v)


@ON_EACH_DEVICE
def test_scanned_layers_keep_their_own_pages_and_copy_none(page):
    rng = np.random.default_rng(0)
    weights, x = rng.normal(0, 0.1, (3, 3, WIDTH, WIDTH)), rng.normal(size=(2, 24, HEADS, WIDTH))
    pool, found = tuple(jnp.zeros((3 * 2048, 16, HEADS, WIDTH)) for _ in "kv"), [[], []]
    run, size = jax.jit(page.run_layers, donate_argnums=0), pool[0].nbytes
    for before, after in ((np.array([0, 0]), np.array([15, 3])), (np.array([15, 3]), np.array([24, 12]))):
        tokens = np.concatenate([x[b, before[b] : after[b]] for b in (0, 1)])
        batch = {"page_table": TABLE, "kv_lengths": after, "q_starts": np.cumsum([0, *after - before])}
        pool, out = run(pool, weights, tokens, **batch)
        for part, new in zip(found, np.split(np.asarray(out), batch["q_starts"][1:2]), strict=True):
            part.extend(new)
    for part, right in zip(found, (x[0], x[1, :12]), strict=True):
        for w in weights:
            right = right + causal(*np.einsum("thd,sde->sthe", right, w))
        np.testing.assert_allclose(part, right, atol=1e-5)
    memory = run.lower(pool, weights, tokens, **batch).compile().memory_analysis()
    # The scratch is far less than even one layer's keys.
    assert memory.alias_size_in_bytes == 2 * size and memory.temp_size_in_bytes < size / 3 / 4


@ON_EACH_DEVICE
def test_a_tree_of_drafts_is_its_branches_and_the_kept_one_stays(page):
    rng, context = np.random.default_rng(0), np.array([14, 9])
    ancestors = np.array([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], bool)
    pages = rng.normal(size=(2, 8, 16, HEADS, WIDTH))
    known = [pages[:, TABLE[b]].reshape(2, -1, HEADS, WIDTH)[:, : context[b]] for b in (0, 1)]
    cache = tuple(map(jnp.asarray, pages))
    # The second tree sees what was kept of the first.
    for accepted in (ancestors[[3, 1]], ancestors[[0, 2]]):
        drafts = rng.normal(size=(3, 2, 4, HEADS, WIDTH))
        q, k, v = drafts.reshape(3, 8, HEADS, WIDTH)
        out, cache = jax.jit(page.verify)(cache, q, k, v, TABLE, context, ancestors)
        for at, (b, node) in enumerate(np.ndindex(2, 4)):
            branch = np.concatenate([known[b], drafts[1:, b][:, ancestors[node]]], 1)
            np.testing.assert_allclose(np.asarray(out)[at], causal(q[at, None], *branch)[0], atol=1e-5)
        cache, context = jax.jit(page.keep)(cache, k, v, TABLE, context, accepted)
        known = [np.concatenate([known[b], drafts[1:, b][:, accepted[b]]], 1) for b in (0, 1)]
