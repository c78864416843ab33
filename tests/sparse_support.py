"""The definitions of sparse attention, on whole matrices."""

import jax.numpy as jnp
import numpy as np


def dense(q, k, v, keep, scale=None, xp=jnp):
    """out, lse and the weights. `keep` broadcasts to (B, T, G, S)."""
    group = q.shape[2] // k.shape[2]
    keep = np.repeat(np.broadcast_to(keep, (*q.shape[:2], k.shape[2], k.shape[1])), group, 2)
    logits = xp.einsum("bihd,bjhd->bihj", q, xp.repeat(k, group, 2)) * (q.shape[3] ** -0.5 if scale is None else scale)
    weights = xp.exp(logits) * keep
    total = weights.sum(-1) + ~keep.any(-1)
    weights = weights / total[..., None]
    out = xp.einsum("bihj,bjhd->bihd", weights, xp.repeat(v, group, 2))
    return out, xp.where(keep.any(-1), xp.log(total), -np.inf), weights


def visible(queries, keys):
    return np.tri(queries, keys, keys - queries, dtype=bool)[:, None]


def listed(blocks, size, keys):
    return (blocks[..., None] == np.arange(keys) // size).any(-2)


def best(scores, count):
    order = np.argsort(-scores, -1, kind="stable")[..., :count]
    return np.where(np.take_along_axis(scores, order, -1) == -np.inf, -1, order)


NATIVE = {"block_size": 4, "block_count": 5, "window_size": 3, "compress_size": 4, "compress_stride": 2}


def native_sparse(q, k, v, gates, own=None, blocks=None, xp=jnp):
    """With the sizes above. The blocks are chosen if none are given, which takes NumPy."""
    queries, keys = q.shape[1], k.shape[1]
    position, starts = np.arange(keys - queries, keys)[:, None, None], np.arange(0, keys - 3, 2)
    covers = (starts[:, None] <= np.arange(keys)) & (np.arange(keys) < starts[:, None] + 4)
    own = own or (*(xp.einsum("cj,bjgd->bcgd", covers / 4, each) for each in (k, v)), k, v)
    coarse, _, weights = dense(q, *own[:2], starts + 3 <= position, xp=xp)
    if blocks is None:
        block = np.arange(-(-keys // 4))
        of_tokens = weights.reshape(*q.shape[:2], k.shape[2], q.shape[2] // k.shape[2], -1).sum(3) @ covers
        importance = of_tokens @ (np.arange(keys)[:, None] // 4 == block)
        importance = np.where((block == 0) | (block >= position // 4 - 1), np.inf, importance)
        blocks = best(np.where(block <= position // 4, importance, -np.inf), 5)
    fine = dense(q, k, v, listed(blocks, 4, keys) & visible(queries, keys), xp=xp)[0]
    local = dense(q, *own[2:], visible(queries, keys) & (np.arange(keys) > position - 3), xp=xp)[0]
    return sum(gate[..., None] * branch for gate, branch in zip(gates, (coarse, fine, local), strict=True)), blocks
