"""Random calls of attention: for training, over a paged cache, and over selected blocks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from attention_support import dropout_pattern
from paged_support import Requests

import kernfold as kf
from random_cases import oracle
from random_cases.draws import Backends, filled, scaled

DTYPES = ("bfloat16", "bfloat16", "bfloat16", "float16", "float16", "float32")
HEADS = ((1, 1), (2, 2), (3, 1), (4, 2), (7, 1), (8, 2), (6, 3), (16, 1))
WIDTHS = (*((n, n) for n in (8, 16, 20, 32, 64, 64, 64, 80, 96, 128, 128, 128, 256)), (192, 128), (33, 5), (64, 128))
KEY = np.array([7, 11], "uint32")
# Each takes a table, and then JAX's scalars or PyTorch's grids. With it, the table's shape for (B, H, T, S).
SCORES = {
    "alibi": (lambda t, s, b, h, i, j: s - 0.02 * t[h] ** 2 * abs(i - j), lambda b, h, i, j: (h,)),
    "relative": (lambda t, s, b, h, i, j: s + t[(i - j).clip(-20, 20) + 20, h], lambda b, h, i, j: (41, h)),
    "gated keys": (lambda t, s, b, h, i, j: s * (1 + 0.2 * t[b, j]), lambda b, h, i, j: (b, j)),
    "lookup": (lambda t, s, b, h, i, j: s + t[(i - 2 * j) % 7], lambda b, h, i, j: (7,)),
}
MASKS = {
    "prefix": (lambda t, b, h, i, j: (j <= i) | (j < 20 * t[b]), lambda b, h, i, j: (b,)),
    "blocks": (lambda t, b, h, i, j: t[h, i // 64 % 9, j // 48 % 9] > 3, lambda b, h, i, j: (h, 9, 9)),
    "dilated": (lambda t, b, h, i, j: (i - j) % (t[h] + 1) == 0, lambda b, h, i, j: (h,)),
    "bits": (lambda t, b, h, i, j: (i ^ j) & 7 != t[b], lambda b, h, i, j: (b,)),
}


class Variant:
    """The arguments that training and serving share."""

    def __init__(self, draw):
        sides = (None, 0, 1, 31, 64, 100, 257)
        windows = [(draw.one(None, *sides), draw.one(None, *sides))]
        self.fixed = {"causal": draw.chance("causal", 0.6)}
        self.fixed |= draw.some(0.25, window=windows, scale=(0.05, 0.2, -0.1), softcap=(2.0, 30.0))
        self.score, self.mask = (
            table[draw.one(name, *table)] if draw.chance(None, 0.25) else None
            for name, table in (("score", SCORES), ("mask", MASKS))
        )
        self.has_sinks = draw.chance("sinks", 0.25)

    def arrays(self, draw, size):
        arrays = {"sinks": draw.normal(size[1], scale=2)} if self.has_sinks else {}
        if self.score:
            arrays["of_score"] = draw.normal(*self.score[1](*size))
        if self.mask:
            arrays["of_mask"] = draw.rng.integers(8, size=self.mask[1](*size), dtype="int32")
        return arrays

    def keywords(self, of_score=None, of_mask=None, **others):
        if self.score:
            others["score"] = lambda *scalars: self.score[0](of_score, *scalars)
        if self.mask:
            others["mask"] = lambda *scalars: self.mask[0](of_mask, *scalars)
        return self.fixed | others


def _definition(
    q, k, v, keep, grid, position, *, causal=False, window=(None, None), scale=None, softcap=None, bias=0, score=None,
    mask=None, sinks=None, weights=1,
):  # fmt: skip
    """`grid` holds b, h, i and j as `score` sees them, and `position` is each query's place among the keys."""
    k, v = (each.repeat_interleave(q.shape[2] // k.shape[2], 2) for each in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[3] ** -0.5 if scale is None else scale)
    s = oracle.capped(s, softcap) + bias
    s = score(s, *grid) if score else s
    left, right = (2**30 if side is None else side for side in window)
    keep = keep & (position - left <= grid[3]) & (grid[3] <= position + (0 if causal else right))
    keep = keep if mask is None else keep & (mask(*grid) if callable(mask) else mask)
    shares, lse = oracle.softmax(s, keep, sink=None if sinks is None else sinks[:, None, None])
    out = torch.einsum("bhij,bjhd->bihd", shares * weights, v)
    return {"out": out, "lse": lse.transpose(1, 2), "keep": keep.expand(s.shape)}


def _check_with_junk(draw, run, definition, arrays, dtype, drops_pairs=False):
    """Junk stands wherever no pair reads. One key or query may have diverged too, and spoils only what it meets."""
    keep, junk = oracle.evaluate(definition, arrays, ())["keep"], draw.junk()
    items, columns = len(keep), keep.shape[3]

    def by_key(pairs):
        return pairs.reshape(items, arrays["k"].shape[2], -1, columns).any(2).swapaxes(1, 2)[..., None]

    def by_query(pairs):
        return pairs.any(3).swapaxes(1, 2)[..., None]

    given, diverged = dict(arrays), draw.one("diverged", None, None, "q", "k", "v")
    for name, is_read in (("q", by_query(keep)), ("k", by_key(keep)), ("v", by_key(keep))):
        given[name] = filled(arrays[name], ~is_read, junk)
    if "bias" in arrays:
        shared = tuple(axis for axis, length in enumerate(arrays["bias"].shape) if length == 1)
        given["bias"] = filled(arrays["bias"], ~keep.any(shared, keepdims=True), junk)
    if not diverged:
        return oracle.check(run(given), definition, arrays, dtype)
    item, token = draw.note("at", draw.rng.integers([items, arrays[diverged].shape[1]]).tolist())
    given[diverged][item, token] = np.nan
    b, _, i, j = np.indices(keep.shape, sparse=True)
    meets = (keep & (b == item) & ((i if diverged == "q" else j) == token)).any(3, keepdims=True)
    found, queries, keys = run(given), by_query(meets), by_key(keep & meets)
    assert drops_pairs or np.isnan(found["out"].astype("float32"))[queries[..., 0]].all(), "a NaN was lost"
    spoiled = dict.fromkeys(found, meets.any()) | {"out": queries, "lse": queries[..., 0], "d_q": queries}
    return oracle.check(found, definition, arrays, dtype, spoiled=spoiled | {"d_k": keys, "d_v": keys})


def _grid(size):
    return [oracle.tensor(each) for each in np.indices(size, sparse=True)]


def _operands(draw, size, key_heads, widths, dtype):
    """Keys may grow along the sequence, so that a row's greatest logit keeps changing."""
    items, heads, rows, columns = size
    k, v = (draw.normal(items, columns, key_heads, width, dtype=dtype) for width in widths)
    if draw.chance("growing keys", 0.25):
        k = (k * np.linspace(0, 3, columns, dtype="float32")[:, None, None]).astype(dtype)
    q = draw.normal(items, rows, heads, widths[0], dtype=dtype, scale=draw.one("sharpness", 0.1, 1, 2, 2, 5))
    size = draw.magnitude(dtype)
    factors = draw.one(None, (size, 1 / size, 1), (1, 1, size))
    return {name: scaled(each, factor) for name, each, factor in zip("qkv", (q, k, v), factors, strict=True)}


def _items(draw, entries):
    """Of a batch whose items have this many entries. More would slow the comparison, and reach no other code."""
    return min(draw.one(None, 1, 2, 3), 1 + 2**19 // entries)


def _results(results, has_lse):
    return dict(zip(("out", "lse"), results, strict=True)) if has_lse else {"out": results}


def training(draw):
    dtype, (heads, key_heads) = draw.one("dtype", *DTYPES), draw.one("heads", *HEADS)
    widths, variant, has_lse = draw.one("widths", *WIDTHS), Variant(draw), draw.chance("lse", 0.4)
    rows, columns = draw.length(None, draw.one(None, 32, 600, 600, 600)), draw.length(None, 900)
    rows = draw.one(None, rows, rows, columns)
    items = _items(draw, rows * heads * widths[0])
    size = draw.note("size", (items, heads, rows, columns))
    given = [name for name in ("q_lengths", "kv_lengths", "q_offset", "documents") if draw.chance(name, 0.35)]
    if (variant.score or variant.mask) and (variant.fixed["causal"] or "window" in variant.fixed):
        # Unless the offset is sure to be 0, the i that these functions see would be ambiguous without it.
        given += ["q_offset"] * (rows != columns or {"q_lengths", "kv_lengths"} <= set(given))
    tables = {
        name: draw.note(name, tuple(draw.one(None, 1, n, n) for n in size))
        for name in ("bias", "mask")
        if draw.chance(None, 0.15) and not (name == "mask" and variant.mask)
    }
    # The pattern is read from a call whose values are as wide as the keys are many.
    may_drop = "q_offset" not in given and items * heads * rows * columns**2 < 2**29
    dropout = {"dropout": 0.25, "key": KEY} if may_drop and draw.chance("dropout", 0.25) else {}
    weights = oracle.tensor(dropout_pattern(KEY, 0.25, size) / 0.75) if dropout else 1
    options, backends = (
        draw.some(0.2, deterministic=(True,)),
        Backends(draw, None, "pallas", "pallas", "triton", on_a_cpu="llvm"),
    )

    @oracle.with_gradients
    def fused(q, k, v, of_q=None, of_k=None, **arrays):
        keywords = variant.keywords(**arrays, segment_ids=None if of_q is None else (of_q, of_k))
        with kf.options(**options):
            return _results(kf.attention(q, k, v, **keywords, **dropout, return_lse=has_lse), has_lse)

    def definition(q, k, v, of_q=None, of_k=None, q_lengths=None, kv_lengths=None, q_offset=None, **arrays):
        b, h, i, j = _grid(size)
        queries, keys = rows if q_lengths is None else q_lengths[b], columns if kv_lengths is None else kv_lengths[b]
        keep = (i < queries) & (j < keys) & (True if of_q is None else of_q[b, i] == of_k[b, j])
        is_padded_self_attention = rows == columns and (q_lengths is None) != (kv_lengths is None)
        position = i + (q_offset[b] if q_offset is not None else 0 if is_padded_self_attention else keys - queries)
        grid = b, h, i if q_offset is None else position, j
        results = _definition(q, k, v, keep, grid, position, weights=weights, **variant.keywords(**arrays))
        return {name: each for name, each in results.items() if has_lse or name != "lse"}

    def check(draw):
        arrays = _operands(draw, size, key_heads, widths, dtype) | variant.arrays(draw, size)
        for name, (low, high) in {"q_lengths": (0, rows), "kv_lengths": (0, columns), "q_offset": (-9, 300)}.items():
            if name in given:
                values = [draw.one(None, low, high, *draw.rng.integers(low, high, 4).tolist()) for _ in range(items)]
                arrays[name] = np.int32(draw.note(name, values))
        if "documents" in given:
            count = draw.one("documents", 1, 3, 12)
            arrays["of_q"], arrays["of_k"] = (np.stack([draw.labels(count, n) for _ in range(items)]) for n in size[2:])
            ids = draw.ids(np.hstack([arrays["of_q"], arrays["of_q" if rows == columns else "of_k"]]))
            arrays["of_q"], arrays["of_k"] = ids[:, :rows], ids[:, rows:]
        if "bias" in tables:
            arrays["bias"] = draw.normal(*tables["bias"])
        if "mask" in tables:
            arrays["mask"] = draw.rng.random(tables["mask"]) < draw.one(None, 0.02, 0.5, 0.99)
        run = functools.partial(backends.run, draw, fused)
        return _check_with_junk(draw, run, definition, arrays, dtype, drops_pairs=bool(dropout))

    return check


def paged(draw):
    """New tokens are appended to the cache, and then attend to it."""
    dtype, (heads, key_heads) = draw.one("dtype", *DTYPES), draw.one("heads", *HEADS, (32, 4), (40, 1))
    stored = draw.one("pages", dtype, dtype, dtype, "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8")
    layout, widths = draw.one("layout", "separate", "separate", "interleaved", "latent"), draw.one(None, *WIDTHS)
    widths = {"interleaved": widths[:1] * 2, "latent": draw.one(None, (576, 512), (96, 64))}.get(layout, widths)
    page_size, items = draw.one("page_size", 1, 3, 16, 16, 64, 256), draw.one("items", 1, 2, 5, 9)
    longest = min(draw.one(None, 70, 600, 2500), 2**20 // (items * key_heads * widths[0]))
    pages, is_decoding = draw.note("table", -(-longest // page_size)), draw.chance("decoding", 0.3)
    tokens = items if is_decoding else draw.length("tokens", 200)
    variant, backends = Variant(draw), Backends(draw, None, "triton", "triton", on_a_cpu="llvm")
    shape = dict(page_size=page_size, heads=(heads, key_heads), widths=draw.note("widths", widths), pages=pages)

    @jax.jit
    def fused(q, k, v, k_pages, v_pages, table, lengths, starts, scales, arrays):
        shared = dict(page_table=table, kv_lengths=lengths, q_starts=None if is_decoding else starts, k_scale=scales)
        if layout == "interleaved":
            k_pages = jnp.stack([k_pages, v_pages], 3).reshape(*k_pages.shape[:2], -1, widths[0])
        shared |= {"interleaved": layout == "interleaved"} | ({} if layout == "latent" else {"v_scale": scales})
        cache = k_pages, v_pages if layout == "separate" else None
        cache = kf.append_pages(*cache, k, None if layout == "latent" else v, **shared, backend="xla")
        keywords = variant.keywords(**arrays, v_dim=widths[1] if layout == "latent" else None)
        return _results(kf.paged_attention(q, *cache, **shared, **keywords, return_lse=True), True)

    def check(draw):
        counts = np.diff(np.arange(items + 1) if is_decoding else draw.bounds(items, tokens)).clip(0, pages * page_size)
        lengths = np.maximum(counts, [draw.length(None, pages * page_size) for _ in counts])
        case = Requests(
            draw.note("lengths", lengths.tolist()), draw.note("new", counts.tolist()), tokens=tokens, **shape
        )
        is_small = jnp.dtype(stored).itemsize == 1
        scales = np.float32(draw.rng.uniform(0.5, 2, key_heads) / (30 if stored == "int8" else 1)) if is_small else None
        held = [(each * 30).clip(-127, 127) if stored == "int8" else each for each in (case.k, case.v)]
        held = [each.astype(stored) for each in (held[0], held[0][..., : widths[1]] if layout == "latent" else held[1])]
        k, v = (each.astype("float32") * (scales[:, None] if is_small else 1) for each in held)
        q, extras = (2 * case.q).astype(dtype), variant.arrays(draw, (items, heads, tokens, k.shape[1]))
        # One position of each sequence, old or new, may have diverged.
        has_diverged = stored != "int8" and draw.chance("diverged", 0.4)
        is_nan = np.arange(k.shape[1]) == (draw.rng.integers(lengths)[:, None] if has_diverged else [[-1]] * items)
        held, given = (
            [filled(each, is_nan[..., None, None], np.nan) if has_diverged else each for each in pair]
            for pair in (held, (k, v))
        )
        old = [case.paged(each, case.old_lengths, 127 if stored == "int8" else np.nan) for each in held]
        arguments = q, *map(case.new, given), *old, case.table, case.lengths, case.starts, scales, extras
        meets = np.zeros((tokens, heads), bool)

        def definition(q, k, v, **arrays):
            results = {"out": q.new_zeros(tokens, heads, widths[1]), "lse": q.new_full((tokens, heads), -torch.inf)}
            results["lse"][:] = arrays.get("sinks", -torch.inf)
            for item, (start, count, length) in enumerate(zip(case.starts, counts, lengths, strict=False)):
                b, h, i, j = _grid((1, heads, count, length))
                grid, own = (b + item, h, i + int(length - count), j), slice(start, start + count)
                operands = q[None, own], k[None, item, :length], v[None, item, :length]
                each = _definition(*operands, True, grid, grid[2], **variant.keywords(**arrays))
                results["out"][own], results["lse"][own] = each["out"][0], each["lse"][0]
                meets[own] = (each["keep"][0].numpy(force=True) & is_nan[item, :length]).any(-1).T
            return results

        found, spoiled = backends.run(draw, fused, *arguments), {"out": meets[..., None], "lse": meets}
        share = oracle.check(found, definition, dict(q=q, k=k, v=v) | extras, dtype, spoiled=spoiled)
        assert np.isnan(found["out"].astype("float32"))[meets].all(), "a NaN was lost"
        return share

    return check


def selected(draw):
    dtype, (heads, key_heads) = draw.one("dtype", *DTYPES), draw.one("heads", *HEADS)
    widths, block = draw.one("widths", *WIDTHS), draw.one("block_size", 1, 4, 16, 24, 32, 64, 64, 128)
    rows = draw.length(None, 500)
    size = draw.note("size", (_items(draw, rows * heads * widths[0]), heads, rows, draw.length(None, 900)))
    count, backends = draw.one("blocks", 1, 2, 5, 16), Backends(draw, None, "triton", "triton")
    fixed = {"causal": draw.chance("causal", 0.6)} | draw.some(0.25, scale=(0.05, -0.2))

    @oracle.with_gradients
    def fused(**arrays):
        return _results(kf.selected_attention(**arrays, block_size=block, **fixed, return_lse=True), True)

    def definition(q, k, v, blocks):
        grid = _grid(size)
        keep = (blocks[..., None] == grid[3][0, 0, 0] // block).any(-2).repeat_interleave(heads // key_heads, 2)
        return _definition(q, k, v, keep.transpose(1, 2), grid, grid[2] + size[3] - size[2], **fixed)

    def check(draw):
        # Some blocks may be far more popular than others.
        choices = np.array([*range(-(-size[3] // block)), *[-1] * count], "int32")
        ranks = draw.rng.random((size[0], size[2], key_heads, len(choices)))
        ranks += draw.one("popularity", 0, 1, 100) * draw.rng.random(len(choices))
        arrays = _operands(draw, size, key_heads, widths, dtype) | {"blocks": choices[ranks.argsort()[..., :count]]}
        return _check_with_junk(draw, functools.partial(backends.run, draw, fused), definition, arrays, dtype)

    return check
