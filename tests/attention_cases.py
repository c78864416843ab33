"""The calls that every backend of attention must get right. Each costs a compilation, so each mixes features."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from attention_support import INTERPRETED, KERNELS, PLAIN
from support import normal


@dataclasses.dataclass(frozen=True)
class Case:
    # Takes `arrays` by name, and gives the arguments of attention. The arrays are traced, and floats get gradients.
    arguments: Callable = dict
    arrays: dict = dataclasses.field(default_factory=dict)
    items: int = 2
    tokens: tuple[int, int] = (300, 300)
    heads: tuple[int, int] = (2, 2)
    widths: tuple[int, int] = (64, 64)
    dtype: str = "bfloat16"
    # Changes q, k and v in place.
    prepare: Callable = lambda q, k, v: None
    deterministic: bool = False
    setups: tuple[str, ...] = (*PLAIN, *KERNELS)


def given(**fixed):
    return lambda **arrays: fixed | arrays


def integers(*values):
    return np.array(values, "int32")


def documents(*rows):
    """Sorted ids, from each row's lengths."""
    return np.stack([np.repeat(np.arange(len(row), dtype="int32"), row) for row in rows])


def coin(*shape, chance=0.5):
    return np.random.default_rng(0).random(shape) < chance


KEY = np.array([7, 11], "uint32")
ALSO_XLA_ON_GPU = (*PLAIN, *KERNELS, "xla-gpu")
# For cases that are there for their tiles, of which the reference has none.
TILED = ("xla", *KERNELS)


def alibi_and_prefix(slopes, prefix, q_offset):
    return dict(
        score=lambda s, b, h, i, j: s - 0.01 * slopes[h] ** 2 * abs(i - j),
        mask=lambda b, h, i, j: (j <= i) | (j < prefix[b]),
        q_offset=q_offset,
    )


def relative_buckets(table):
    def score(s, b, h, i, j):
        distance = abs(i - j)
        return s + table[jnp.minimum(distance, 8 + distance // 24) + 24 * (j > i), h]

    return dict(score=score, scale=0.2)


def gates(of_rows, of_columns, bias):
    return dict(score=lambda s, b, h, i, j: s * jnp.tanh(of_rows[b, i]) + jnp.sin(of_columns[j, h]), bias=bias)


def neighbourhood(radii):
    """Heads that share a key head see different tiles."""
    return dict(mask=lambda b, h, i, j: (abs(i // 20 - j // 20) <= radii[h]) & (abs(i % 20 - j % 20) <= 2 * radii[h]))


def stray_indices(table, jumps, allowed):
    def score(s, b, h, i, j):
        return s + table.at[i * jumps[b] - j].get(mode="fill", fill_value=0.5) + table.at[j - 150].get(mode="clip")

    return dict(score=score, mask=lambda b, h, i, j: allowed[jumps[b] * j - i] | allowed[i + jumps[b]])


def integer_arithmetic(divisors):
    return dict(
        mask=lambda b, h, i, j: ((i ^ j) % 5 != 1) & ((i * j * 1_000_003) >> 29 != -2),
        score=lambda s, b, h, i, j: jnp.where((j - 2 * i) // divisors[h] % 3 == 0, s, jnp.maximum(s, 0) - 1),
    )


def dense_mask():
    mask = coin(1, 2, 300, 400)
    mask[..., :128, 128:256], mask[..., 128:256, :128], mask[..., -1, :], mask[..., 7] = False, True, False, False
    return mask


SUNKEN_ROWS = {3: -1e9, 70: np.finfo("float32").min, 130: -np.inf, 199: -1e30}


def sunken_bias():
    bias = normal((2, 1, 200, 300))
    bias[0, :, :, :140], bias[1, :, :100, 100:], bias[1, :, 100:, :130] = -1e9, np.finfo("float32").min, -np.inf
    for row, value in SUNKEN_ROWS.items():
        bias[:, :, row] = value
    return bias


def level_sunken_rows(q, k, v):
    """Beside such a bias float32 loses the product, and float64 may not. Without one they agree."""
    q[:, list(SUNKEN_ROWS)] = 0


def sink_all_logits(q, k, v):
    q[..., 0], k[..., 0] = 64, -64


def everything(slopes, gate, **arrays):
    offsets = jnp.asarray(arrays["kv_lengths"] - arrays["q_lengths"])
    return dict(
        causal=True,
        window=(200, None),
        softcap=5.0,
        score=lambda s, b, h, i, j: s * (1 + 0.1 * gate[j]) + 0.01 * slopes[h] * (j - i + offsets[b]),
        mask=lambda b, h, i, j: (j != 5 + h) | (b == 0),
        dropout=0.25,
        q_offset=offsets,
        **arrays,
    )


EVERYTHING = Case(
    everything,
    dict(
        slopes=normal((4,)),
        gate=normal((270,), seed=1),
        sinks=normal((4,), seed=2),
        segment_ids=(documents([20, 130], [100, 50]), documents([140, 130], [200, 70])),
        q_lengths=integers(150, 131),
        kv_lengths=integers(270, 240),
        key=KEY,
    ),
    tokens=(150, 270),
    heads=(4, 2),
    setups=ALSO_XLA_ON_GPU,
)
WITH_BIAS = EVERYTHING.arrays | dict(bias=normal((2, 1, 150, 270), seed=3))

CASES = {
    "no arguments": Case(items=1, tokens=(256, 384), widths=(128, 128), setups=TILED),
    "causal": Case(given(causal=True), heads=(4, 2), dtype="float16", setups=ALSO_XLA_ON_GPU),
    "unmasked patches of an image": Case(items=1, tokens=(257, 197), widths=(64, 64)),
    "causal with more queries than keys": Case(given(causal=True), tokens=(330, 140), widths=(1, 3)),
    "window": Case(given(window=(290, 40)), items=1, tokens=(270, 520), heads=(3, 1), widths=(80, 80), setups=TILED),
    "softcap and sinks": Case(
        given(causal=True, window=(100, 7), softcap=2, scale=0.25),
        dict(sinks=2 * normal((6,))),
        items=1,
        tokens=(260, 200),
        heads=(6, 2),
        widths=(128, 128),
    ),
    "traced numbers": Case(
        lambda left, **numbers: dict(window=(left, None), **numbers),
        dict(scale=np.float32(-0.2), softcap=np.float32(3), left=np.int32(90), q_offset=np.int32(-20)),
        items=1,
    ),
    "one query": Case(
        given(causal=True), dict(kv_lengths=integers(500, 129)), tokens=(1, 500), heads=(8, 1), setups=TILED
    ),
    "lengths, some out of range": Case(
        given(causal=True),
        dict(q_lengths=integers(140, 0, 2**31 - 1, 77, 9), kv_lengths=integers(257, 100, 999, -(2**31), 3)),
        items=5,
        tokens=(150, 290),
        heads=(1, 1),
        widths=(20, 20),
    ),
    "padded self-attention": Case(given(causal=True), dict(kv_lengths=integers(300, 70)), widths=(64, 128)),
    "documents": Case(
        given(causal=True),
        dict(segment_ids=documents([1, 390, 3, 56], [128, 128, 0, 194])),
        tokens=(450, 450),
        heads=(2, 1),
        setups=ALSO_XLA_ON_GPU,
    ),
    "12 of 16 packed tokens in use": Case(
        arrays=dict(segment_ids=documents([5, 7, 4]), q_lengths=integers(12), kv_lengths=integers(12)),
        items=1,
        tokens=(16, 16),
    ),
    "documents with keys but no queries": Case(
        arrays=dict(segment_ids=(documents([70, 0, 130, 0]), documents([30, 230, 50, 20]))),
        items=1,
        tokens=(200, 330),
        widths=(256, 256),
    ),
    "alibi and a prefix, with offsets": Case(
        alibi_and_prefix,
        dict(slopes=normal((2,)), prefix=integers(140, 0), q_offset=integers(100, -30)),
        tokens=(200, 300),
        widths=(192, 128),
    ),
    "learned relative bias": Case(
        relative_buckets, dict(table=normal((48, 2))), tokens=(200, 300), setups=ALSO_XLA_ON_GPU
    ),
    "learned rows and columns": Case(
        gates, dict(of_rows=normal((2, 300)), of_columns=normal((300, 2)), bias=normal((2, 1, 1, 300)))
    ),
    "neighbourhood": Case(
        neighbourhood, dict(radii=integers(1, 15, 0, 4)), items=1, heads=(4, 2), widths=(32, 32), setups=TILED
    ),
    "block table": Case(
        lambda table: dict(mask=lambda b, h, i, j: table[h, i // 128, j // 64]),
        dict(table=coin(2, 3, 7, chance=0.6)),
        items=1,
        tokens=(300, 400),
    ),
    "dense mask with an empty last row": Case(arrays=dict(mask=dense_mask()), tokens=(300, 400)),
    "indices out of range": Case(
        stray_indices,
        dict(table=normal((100,)), jumps=integers(2, 2**30 + 1), allowed=coin(50)),
        tokens=(140, 300),
    ),
    "integer arithmetic": Case(integer_arithmetic, dict(divisors=integers(-7, 0)), items=1),
    "a score that is NaN where masked": Case(
        given(causal=True, score=lambda s, b, h, i, j: s / jnp.sqrt(2 * i - 2 * j + 1.0)), items=1
    ),
    "logits far below zero": Case(given(scale=8.0), items=1, tokens=(130, 200), prepare=sink_all_logits),
    "huge negative biases": Case(arrays=dict(bias=sunken_bias()), tokens=(200, 300), prepare=level_sunken_rows),
    "dropout": Case(given(dropout=0.5, q_offset=17), dict(key=KEY), tokens=(200, 260), heads=(2, 1), dtype="float16"),
    **{f"{n} tokens": Case(items=1, tokens=(n, n), heads=(8, 8), widths=(16, 16)) for n in (1, 127, 129, 192)},
    **{
        f"bias for {n} of 2 items": Case(
            arrays=dict(bias=normal((n, 4, 64, 64)).astype("bfloat16")), tokens=(64, 64), heads=(4, 4)
        )
        for n in (2, 1)
    },
    "everything": EVERYTHING,
    "everything, deterministic": dataclasses.replace(EVERYTHING, deterministic=True, setups=TILED),
    "everything in float32": dataclasses.replace(
        EVERYTHING, arrays=WITH_BIAS, dtype="float32", setups=(*PLAIN, "triton-gpu")
    ),
    "most things, small": Case(
        lambda **arrays: everything(jnp.array([1.0, -2.0]), sinks=np.array([1, -1], "float32"), **arrays),
        dict(
            gate=normal((270,)),
            segment_ids=(documents([10, 140]), documents([3, 267])),
            q_lengths=integers(145),
            kv_lengths=integers(265),
            key=KEY,
        ),
        items=1,
        tokens=(150, 270),
        heads=(2, 1),
        setups=INTERPRETED,
    ),
    "lookups of pairs, small": Case(
        lambda table, bias: relative_buckets(table) | dict(bias=bias, causal=True, q_offset=120),
        dict(table=normal((48, 1)), bias=normal((140, 260))),
        items=1,
        tokens=(140, 260),
        heads=(1, 1),
        widths=(20, 80),
        dtype="float16",
        setups=INTERPRETED,
    ),
    "tables of every layout, tiny": Case(
        lambda ids, **tables: gates(**tables) | dict(segment_ids=(ids[:, :9], ids), sinks=np.float32([1, -1])),
        dict(of_rows=normal((1, 9)), of_columns=normal((260, 2)), bias=normal((9, 260)), ids=documents([3, 130, 127])),
        items=1,
        tokens=(9, 260),
        heads=(2, 1),
        widths=(20, 80),
        setups=("tpu-interpreted",),
    ),
    "wide heads, small": Case(
        given(causal=True), items=1, tokens=(70, 140), heads=(1, 1), widths=(136, 200), setups=INTERPRETED[:1]
    ),
    "wide heads in float32": Case(
        given(causal=True), items=1, widths=(256, 192), dtype="float32", setups=("xla", "triton-gpu")
    ),
    "heads of 512": Case(
        given(causal=True), items=1, tokens=(700, 700), heads=(4, 1), widths=(512, 512), setups=("triton-gpu",)
    ),
    "everything with heads of over 256": dataclasses.replace(
        EVERYTHING, arrays=WITH_BIAS, widths=(328, 264), dtype="float16", setups=("triton-gpu",)
    ),
    "few queries with heads of 512": Case(
        given(causal=True), tokens=(3, 900), heads=(4, 2), widths=(512, 512), setups=("triton-gpu",)
    ),
    "short sequences with dropout": Case(
        given(causal=True, dropout=0.25, softcap=20.0),
        dict(key=KEY, kv_lengths=integers(61, 17)),
        tokens=(50, 61),
        heads=(4, 2),
        widths=(128, 80),
        setups=("triton-gpu",),
    ),
    "long sequences in float32": Case(
        given(causal=True), items=1, tokens=(530, 600), heads=(4, 1), dtype="float32", setups=("triton-gpu",)
    ),
    "a score that the graph cannot express": Case(
        lambda x: dict(
            score=lambda s, b, h, i, j: s + 0.1 * x[b, i] @ x[b, j], mask=lambda b, h, i, j: (i + 0.5) % (j + 1) > 1
        ),
        dict(x=normal((2, 70, 80))),
        tokens=(70, 70),
        setups=(*PLAIN, "xla-gpu"),
    ),
}
