"""What a tile of split-KV attention holds, and the sizes of the decode tile and the prefill tile."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._attention.backends.turboquant import TurboQuantPages
from kernfold._attention.problems.dense import Shape
from kernfold._attention.problems.paged import Cache, Layout
from kernfold._core.codegen.triton import padded
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime.launch import Shaped, dtype_name
from kernfold._core.runtime.triton import shared_bytes

# Either framework's arrays, or TurboQuant's.
Pages = Shaped | TurboQuantPages


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int
    programs: int  # A multiprocessor runs this many at once.
    waves: int  # The work is cut into at most this many waves of programs.


class Batch(NamedTuple):
    """What the shapes of a call tell about its sequences."""

    are_few: bool  # Each multiprocessor has at most one of their KV heads.
    are_many_and_short: bool = False
    few_tokens: int = 1  # All the new tokens, if there are only a few for each sequence.


# What the keys of the decode and of the prefill tile start with, in a configuration.
_PREFIXES = "decode_", ""
_SIDES = (16, 32, 64, 128, 256)
_CHOICES = _SIDES, _SIDES, (1, 2, 4, 8, 16), range(1, 10), range(1, 17), range(1, 17)
CHOICES = {prefix + key: values for prefix in _PREFIXES for key, values in zip(Tiling._fields, _CHOICES, strict=True)}
_MAX_KEY_BYTES = 2304


def from_config(config: Config) -> list[Tiling]:
    return [Tiling(*(config[prefix + key] for key in Tiling._fields)) for prefix in _PREFIXES]


def as_config(*tilings: Tiling) -> Config:
    return {prefix + key: n for prefix, own in zip(_PREFIXES, tilings, strict=True) for key, n in own._asdict().items()}


def tile_tokens(shape: Shape, tiling: Tiling) -> int:
    return max(tiling.rows // shape.group, 1)


def max_decode_tokens(shape: Shape, decode: Tiling) -> int:
    """A sequence with more new tokens takes the prefill tile."""
    return 2 * tile_tokens(shape, decode)


def stored_as(pages: Pages) -> str:
    if isinstance(pages, TurboQuantPages):
        return "turboquant"
    return "bytes" if dtype_name(pages).startswith(("int8", "float8")) else dtype_name(pages)


def _formats(cache: Cache[Pages]) -> set[str]:
    return {stored_as(pages) for pages in cache.sides}


def operand_dtype(shape: Shape, cache: Cache[Pages]) -> str:
    """The dtype of the matmuls' operands, which can hold both the queries and the pages."""
    formats = _formats(cache)
    if formats == {"bytes"} and shape.dtype != "float32":
        return "float16"  # Bytes become this several times faster than bfloat16.
    # The norms of TurboQuant need the range of bfloat16.
    dtypes = {"bfloat16" if name == "turboquant" else name for name in formats - {"bytes"}}
    return shape.dtype if dtypes <= {shape.dtype} else "float32"


def _parts(width: int) -> tuple[int, int]:
    """Two powers of 2 that cover a vector, such as 512 and 64. The second may be 0."""
    whole = padded(width)
    rest = padded(max(width - whole // 2, 1))
    return (whole, 0) if rest >= whole // 2 else (whole // 2, rest)


def parts_of_keys(shape: Shape, layout: Layout) -> tuple[int, int]:
    main, rest = _parts(shape.width)
    return (padded(shape.width), 0) if layout == "latent" and shape.value_width > main else (main, rest)


def has_pairs(shape: Shape, layout: Layout, cache: Cache[Pages]) -> bool:
    """Whether values are read two bytes at a time."""
    is_bytes = stored_as(cache.value_pages) == "bytes" and operand_dtype(shape, cache) == "float16"
    return is_bytes and layout != "latent" and shape.value_width > 16 and shape.value_width % 2 == 0


def parts_of_values(shape: Shape, layout: Layout, cache: Cache[Pages]) -> tuple[int, int]:
    if layout == "latent":
        return parts_of_keys(shape, layout)[0], 0
    return (padded(shape.value_width), 0) if has_pairs(shape, layout, cache) else _parts(shape.value_width)


def _key_bytes(shape: Shape, layout: Layout, cache: Cache[Pages]) -> int:
    """The bytes of a key and its value, as operands of the matmuls."""
    components = sum(parts_of_keys(shape, layout)) + (layout != "latent") * sum(parts_of_values(shape, layout, cache))
    return components * (4 if operand_dtype(shape, cache) == "float32" else 2)


def why_too_wide(shape: Shape, layout: Layout, cache: Cache[Pages]) -> str | None:
    if _key_bytes(shape, layout, cache) > _MAX_KEY_BYTES:
        return f"a key and its value take more than {_MAX_KEY_BYTES} bytes in {operand_dtype(shape, cache)}"
    return None


def defaults(
    shape: Shape, layout: Layout, cache: Cache[Pages], architecture: str, is_plain: bool, batch: Batch
) -> tuple[Tiling, Tiling]:
    """The decode and the prefill tile. A plain call has no mask, and no score that loads a value for each key."""
    key_bytes, formats, room = _key_bytes(shape, layout, cache), _formats(cache), shared_bytes(architecture)
    is_roomy, is_wide = room > 2**17, key_bytes > 1024 or padded(shape.value_width) > 256

    def keys(kilobytes: int, most: int) -> int:
        return max(side for side in _SIDES if side == 16 or (side <= most and side * key_bytes <= kilobytes << 10))

    if operand_dtype(shape, cache) == "float32":
        decode = Tiling(16, keys(32, 32), 4, 3, 2, 6)
        return decode, decode._replace(rows=keys(32, 32), waves=1)
    rows, columns = 16 if is_wide else min(padded(shape.group), 64), keys(36, 128)
    # A third program reads while another starts or ends. In one wave it would only add splits to merge.
    is_one_wave = batch.are_few and formats == {shape.dtype}
    programs = min(room // (2 * columns * key_bytes + 4096), 2 if is_wide or rows > 16 or is_one_wave else 3)
    decode = Tiling(rows, columns, 4, 3 if "turboquant" in formats else 5, max(programs, 1), 6)
    is_simple = formats == {shape.dtype} and rows == 16 and not is_wide
    warps = 1 if max(key_bytes // 4, padded(shape.value_width)) <= 128 else 2
    if formats == {"bytes"} and rows == 16 and not is_wide:
        # Decoding takes most of the time, and warps that share no tile never wait for each other.
        decode = Tiling(16, 32, warps, 5, min(room // (32 * key_bytes + 6144), 8 // warps), 6)
    elif is_simple and batch.are_many_and_short:
        # A program waits for its first keys about as long as it then works, so many small ones run at once.
        decode = Tiling(16, 16, warps, 5, min(room // (32 * key_bytes + 2048), 12 // warps), 6)
    elif is_simple and key_bytes <= 320:
        # With so little to read, the barriers between warps would take longer than the loads.
        ahead = 4 if is_roomy else 2
        decode = Tiling(16, 32, 1, 2 * ahead + 1, min(room // (32 * ahead * key_bytes + 4096), 8), 4)
    is_hopper = architecture == "sm_90" and formats == {shape.dtype} and max(shape.width, shape.value_width) <= 128
    if is_hopper and not batch.are_many_and_short and batch.few_tokens > max_decode_tokens(shape, decode):
        # With wgmma this tile keeps up with memory, and is fair at a prefill too. So the call needs no other.
        decode = Tiling(64, 64, 4, 5, 2, 6)
    if is_wide:
        return decode, Tiling(32, keys(36 if is_roomy else 18, 32), 8, 5, 1, 1)
    if is_hopper and is_plain:
        # Of two programs, one's softmax runs beside the other's matmuls.
        return decode, Tiling(128, 64, 8, 3, 2, 1)
    return decode, Tiling(128, keys(32 if is_roomy else 16, 64), 8, 5, 1, 1)
