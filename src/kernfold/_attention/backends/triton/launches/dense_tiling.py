"""The tiles, warps and pipeline stages of FlashAttention-2's forward, dq and dk kernels."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._attention.problems.dense import Attention, Shape
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.ir.graph import I, J
from kernfold._core.runtime.triton import shared_bytes
from kernfold._core.sizes import ceil_div

# For each kernel, what the names of its keys in a configuration start with.
PREFIXES = {"forward": "", "dq": "dq_", "dk": "dk_"}


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    @classmethod
    def of(cls, kernel: str, config: Config) -> Tiling:
        return cls(*(config[PREFIXES[kernel] + field] for field in cls._fields))

    @property
    def tile(self) -> tuple[int, int]:
        return self.rows, self.columns


_SIDES = (16, 32, 64, 128, 256)
_CHOICES = {"rows": _SIDES, "columns": _SIDES, "warps": (1, 2, 4, 8, 16), "stages": (1, 2, 3, 4, 5)}
CHOICES = {
    **{prefix + key: values for prefix in PREFIXES.values() for key, values in _CHOICES.items()},
    # Heads run together until what they read again and again fills this much of the L2 cache.
    "l2_megabytes": tuple(2**power for power in range(9)),
    # It has no effect, since the accurate float32 matmul is also the quickest.
    "ieee": (0, 1),
    # 1 takes the split-KV kernels for the forward pass, which have tiles of their own.
    "split": (0, 1),
}

# For each family of GPUs, the bytes of a number and the greatest head dimension: the tilings of forward, dq and dk.
_DEFAULTS = {
    "hopper": {
        (2, 64): ((128, 64, 4, 3), (128, 64, 8, 3), (64, 64, 4, 3)),
        (2, 128): ((128, 128, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
        (2, 256): ((128, 64, 8, 2), (128, 32, 8, 2), (64, 64, 8, 2)),
        (2, 512): ((128, 256, 8, 4), (128, 128, 8, 4), (128, 128, 8, 4)),
        (4, 64): ((128, 64, 8, 3), (128, 64, 8, 2), (64, 128, 8, 2)),
        (4, 512): ((128, 64, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    },
    "blackwell": {
        (2, 128): ((128, 64, 8, 3), (128, 64, 8, 2), (64, 128, 8, 2)),
        (2, 256): ((128, 32, 8, 2), (64, 32, 4, 2), (32, 32, 8, 2)),
        (4, 64): ((64, 32, 4, 2), (64, 32, 4, 2), (16, 64, 4, 2)),
        # With 64 tokens of its own a program would use tcgen05, for which Triton 3.6 fails to compile these kernels.
        (4, 512): ((32, 64, 4, 2), (32, 64, 4, 2), (64, 32, 4, 2)),
    },
    "ampere": {
        (2, 64): ((128, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
        (2, 128): ((128, 64, 8, 3), (128, 32, 8, 3), (32, 128, 8, 3)),
        (2, 256): ((128, 32, 8, 2), (64, 32, 8, 2), (32, 32, 8, 2)),
        (2, 512): ((128, 128, 8, 3), (128, 64, 8, 3), (64, 128, 8, 3)),
    },
    # These fit in 99 KB of shared memory, and so on any NVIDIA GPU.
    "small": {
        (2, 64): ((128, 64, 4, 3), (64, 64, 4, 3), (32, 64, 4, 3)),
        (2, 128): ((128, 32, 8, 3), (64, 32, 4, 3), (32, 64, 4, 2)),
        (2, 256): ((64, 32, 4, 2), (32, 32, 4, 2), (32, 32, 8, 2)),
        (2, 512): ((64, 128, 8, 3), (64, 128, 8, 3), (128, 64, 8, 3)),
        (4, 64): ((64, 32, 4, 2), (64, 32, 4, 2), (16, 64, 4, 2)),
        (4, 512): ((64, 64, 4, 2), (64, 64, 4, 2), (64, 64, 4, 2)),
    },
}
_FAMILIES = {"sm_80": "ampere", "sm_87": "ampere", "sm_90": "hopper"}
# By the bytes of a number, the widest head whose tiles stay whole on a multiprocessor.
_WIDEST_WHOLE = {2: 256, 4: 64}
# From this many queries and keys on, a tile is visited often.
_OFTEN = 512
# A program that visits fewer queries than this is too brief to share.
_MANY_VISITED = 2048


def number_bytes(shape: Shape) -> int:
    return 4 if shape.dtype == "float32" else 2


def is_wide(shape: Shape) -> bool:
    """Whether a head takes the kernels that work in chunks of its width."""
    return max(shape.width, shape.value_width) > _WIDEST_WHOLE[number_bytes(shape)]


def is_in_parts(shape: Shape, config: Config) -> bool:
    """The split-KV kernels multiply float32 with FMAs, and the kernels that follow them must find the same logits."""
    return shape.dtype == "float32" and not config["split"]


def rereads_often(shape: Shape) -> bool:
    """Whether tiles are visited so often that a pass which splits float32 beforehand pays."""
    return shape.rows >= _OFTEN and shape.columns >= _OFTEN


def finds_dq_with_dk(shape: Shape, config: Config) -> bool:
    """Whether one program has all the keys, and few enough queries that dq needs no kernel to share them out."""
    is_short = shape.columns <= config["dk_columns"] and shape.rows <= 256
    return number_bytes(shape) == 2 and max(shape.width, shape.value_width) <= 128 and is_short


def head_parts(shape: Shape, config: Config, multiprocessors: int) -> int:
    """Among how many programs the dk kernel divides a KV head's query heads, so that few KV heads fill the GPU."""
    if shape.group == 1 or shape.rows * shape.group < _MANY_VISITED:
        return 1
    programs = shape.items * shape.key_heads * ceil_div(shape.columns, config["dk_columns"])
    divisors = (count for count in range(1, shape.group) if shape.group % count == 0)
    # Under a causal mask, the busiest program has twice the average work.
    return next((count for count in divisors if 10 * count * programs >= 18 * multiprocessors), shape.group)


def default(problem: Attention, shape: Shape, architecture: str) -> Config:
    family = _FAMILIES.get(architecture, "blackwell" if shared_bytes(architecture) > 200_000 else "small")
    width = max(shape.width, shape.value_width)
    tilings = next(
        tilings
        for (size, widest), tilings in (*_DEFAULTS[family].items(), *_DEFAULTS["small"].items())
        if size == number_bytes(shape) and widest >= width
    )
    reads_for_each_pair = any(node.op == "lookup" and node.axes == I | J for node in problem.nodes)
    # Wide heads fill the cache after few tiles, too few to even out the programs.
    config = {"l2_megabytes": 128 if is_wide(shape) else 2 if family == "small" else 16, "ieee": 1}
    for (kernel, prefix), numbers in zip(PREFIXES.items(), tilings, strict=True):
        chosen = dict(zip(Tiling._fields, numbers, strict=True))
        own, visited = ("columns", "rows") if kernel == "dk" else ("rows", "columns")
        # A tile of such a table takes room in every stage, and an address for each entry.
        if reads_for_each_pair and chosen[visited] > 32:
            chosen[visited] //= 2
        for side in (own, visited):
            chosen[side] = padded(min(getattr(shape, side), chosen[side]))
        if is_wide(shape):
            # Two such programs share a multiprocessor, and hide each other's waits.
            chosen |= {"warps": 4, "stages": 2} if max(chosen[own], chosen[visited]) <= 64 else {}
        else:
            chosen |= {"stages": 1} if getattr(shape, visited) <= chosen[visited] else {}
            chosen |= {"warps": 4} if chosen[own] < 128 and width <= 128 else {}
        config |= {prefix + key: value for key, value in chosen.items()}
    if finds_dq_with_dk(shape, config):
        # A second stage loads the queries together with the keys. Four warps have few registers left for dq.
        config["dk_stages"] = max(config["dk_stages"], 2)
        config["dk_rows"] = min(config["dk_rows"], 32 if width > 64 and config["dk_warps"] == 4 else 64)
    return config
