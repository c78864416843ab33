"""The sweep's families of dense and paged attention. The plain programs are JAX's, under `jit`."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from kernfold._bench import attention_cases
from kernfold._bench.attention_cases import FP8, Dense
from kernfold._bench.contest import Contest, Entrant, in_jax
from kernfold._bench.dice import Dice
from kernfold._bench.serving_cases import Arrays, Paged
from kernfold._bench.sweep_programs import DTYPES, SECONDS, Drawn

# The most logits that the plain program holds. It also bounds the numbers in an operand.
MOST_LOGITS = {"cuda": 2**28, "cpu": 2**23}

# The odds of each choice. Heads are query heads and KV heads.
_HEADS = {(8, 8): 2, (12, 12): 3, (16, 16): 3, (32, 32): 1, (8, 1): 1, (9, 3): 1, (28, 4): 2, (32, 8): 4, (64, 8): 1}
_HEAD_DIMS = {32: 1, 40: 1, 64: 7, 72: 1, 80: 1, 96: 1, 128: 9, 192: 1, 256: 2, 512: 1}
_MODELS = {"decoder": 6, "encoder": 3, "cross-attention": 1}
_MASKINGS: dict[Any, int] = {"": 5, "padding": 2, "documents": 1, "array": 1}
_WINDOWS = {0: 12, 128: 1, 512: 1, 1024: 1, 4096: 1}
_SOFTCAPS = {None: 7, 50.0: 1}
_PHASES = {"decode": 5, "speculative": 1, "prefill": 2, "mixed": 2}
_PAGE_SIZES = {1: 1, 16: 5, 32: 1, 64: 2, 128: 1, 256: 1}
_LATENT_HEADS = {16: 2, 32: 1, 64: 1, 128: 2}


def _dense(dice: Dice, device: str) -> Dense:
    model, dtype, (heads, kv_heads), head_dim = (
        dice.pick(_MODELS),
        dice.pick(DTYPES[device]),
        dice.pick(_HEADS),
        dice.pick(_HEAD_DIMS),
    )
    causal, backward = model == "decoder", dice.chance(0.5)
    most = MOST_LOGITS[device] / (1 + backward)
    tokens = dice.length(48, (most / heads) ** 0.5)
    other_keys = dice.length(48, min(1500, most / heads / tokens)) if model == "cross-attention" else 0
    each_item = heads * max(tokens * (other_keys or tokens), 4 * head_dim * max(tokens, other_keys))
    items = dice.length(most / 64 / each_item, most / each_item)
    window = dice.pick(_WINDOWS) * causal
    case = Dense(
        *(items, tokens, heads, kv_heads, head_dim, dtype, causal),
        window=window * (window < tokens),
        softcap=dice.pick(_SOFTCAPS),
        alibi=causal and dice.chance(0.1),
        dropout=0.1 * (backward and dice.chance(0.2)),
        masking=dice.pick({"": 2, "array": 1} if other_keys else _MASKINGS),
        other_keys=other_keys,
        backward=backward,
    )
    return case._replace(dtype=FP8) if dtype == "bfloat16" and not backward and dice.chance(0.15) else case


def _paged(dice: Dice, device: str) -> Paged:
    phase, dtype, most = dice.pick(_PHASES), dice.pick({**DTYPES[device], FP8: 2}), MOST_LOGITS[device]
    if dice.chance(0.2):
        case = Paged((), heads=(dice.pick(_LATENT_HEADS), 1), head_dim=576, v_dim=512)
    else:
        case = Paged((), heads=dice.pick(_HEADS), head_dim=dice.pick(_HEAD_DIMS))
        case = case._replace(window=dice.pick(_WINDOWS), softcap=dice.pick(_SOFTCAPS))
    heads, width = case.heads[0], case.heads[1] * case.head_dim
    if phase in ("prefill", "mixed"):
        new = max(2, dice.length(32, min((most / heads) ** 0.5, most / 4 / heads / case.head_dim)))
    else:
        new = 1 if phase == "decode" else dice.pick({2: 1, 3: 1, 4: 2, 8: 1})
    # A prefill is whole, or a chunk that follows a context.
    each_key = max(width, heads * new)
    is_whole = phase == "prefill" and dice.chance(0.5)
    longest = new if is_whole else max(new, dice.length(max(new, 256), min(2**17, most / each_key)))
    page_size = dice.pick(_PAGE_SIZES)
    count = dice.length(1, min(256, most / max(longest * each_key, 4 * heads * new * case.head_dim)))
    decodes = dice.length(4, min(256, most / longest / width)) if phase == "mixed" else 0
    lengths = np.maximum(
        new, dice.rng.integers(longest // dice.pick({1: 1, 2: 2, 16: 2}), longest + 1, decodes + count)
    )
    window = case.window * (case.window < longest)
    return case._replace(
        lengths=lengths.tolist(), new=new, dtype=dtype, page_size=page_size, decodes=decodes, window=window
    )


def _plain_paged(case: Paged, arrays: Arrays) -> Entrant:
    return in_jax(case.plain, *arrays)


def contest(case: Dense | Paged) -> Contest:
    plain: Any = attention_cases.plain_xla if isinstance(case, Dense) else _plain_paged
    return case.contest({"plain XLA": plain})._replace(seconds=SECONDS, peer_figures=("ms",))


def _described(case: Dense | Paged, *parts: object) -> Drawn:
    options = case.window and f"window {case.window}", case.softcap and "softcap", case.dtype
    return ", ".join(str(part) for part in (*parts, *options) if part), functools.partial(contest, case)


def dense(rng: np.random.Generator, device: str) -> Drawn:
    case = _dense(Dice(rng), device)
    sizes = f"B {case.items}, T {case.tokens}", case.other_keys and f"S {case.keys}"
    heads = f"{case.heads} heads on {case.kv_heads}, D {case.head_dim}"
    options = case.causal and "causal", case.masking, case.alibi and "ALiBi", case.dropout and "dropout"
    return _described(case, case.backward and "gradient", *sizes, heads, *options)


def paged(rng: np.random.Generator, device: str) -> Drawn:
    case = _paged(Dice(rng), device)
    tokens = case.decodes and f"{case.decodes} × 1 token", f"{len(case.lengths) - case.decodes} × {case.new} new"
    keys = f"{min(case.lengths)} to {max(case.lengths)} keys, pages of {case.page_size}"
    heads = f"{case.heads[0]} heads on {case.heads[1]}, D {case.head_dim}"
    return _described(case, *tokens, keys, heads, case.v_dim and "latent")
