"""The launches of the Hopper kernel for quantized weights. They read only shapes and the names of dtypes."""

from __future__ import annotations

import functools
import importlib.resources
from collections.abc import Mapping

from kernfold._core.dispatch.backend import Config
from kernfold._core.lengths import lesser
from kernfold._core.runtime.launch import Kernel, Launcher, Output, Shaped, Tensor, dtype_name
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.activations import LEAST_MAGNITUDE
from kernfold._matmul.backends.cuda.tiling import SHARED_BYTES, TYPES, block_of, element_of
from kernfold._matmul.problems.formats import Format, Minifloat, Packed, Storage
from kernfold._matmul.problems.products import Product

_ROUNDING_THREADS = 128
# A block that rounds x holds a group in its registers.
LONGEST_GROUP = 2**15


def matmul(
    launch: Launcher[Tensor], processors: int, problem: Product, config: Config, x: Tensor, w: Packed, *groups: Tensor
) -> Tensor:
    """Multiply each group's rows of x by its matrix. `groups` are the sizes and the offset, unless w is one matrix."""
    storage, block = problem.storage, block_of(problem, config, w)
    assert storage is not None
    m, n, splits = x.shape[0], problem.width(w), config["splits"]
    matrices = w.codes.shape[0] if groups else 0
    # Each group may end in a tile of its own, and so may the rows before them.
    tiles = lesser(ceil_div(m, config["rows"]) + matrices + bool(groups), m) * ceil_div(n, config["columns"])
    programs = tiles * splits if splits > 1 else lesser(tiles, processors)
    source = _matmul_source(problem, {**config, **block._asdict(), "matrices": matrices}, dtype_name(x), w)
    warps = block.warps + block.copying_warps + block.summing_warps
    kernel = Kernel(source, "quantized_matmul", programs, warps, 1, cuda_shared_bytes=SHARED_BYTES)
    rows = _rounded(launch, storage, x) if problem.activations else (x, None)
    # An absent array is never read, so the codes stand in for it.
    arrays = *rows, w.codes, w.scales, w.zeros, w.tensor_scale, *(groups or (None, None))
    count = groups[0].shape[0] if groups else 0
    out, descriptors = Output((m, n), problem.dtype), Output((programs, 256), "uint8") if block.by_tma else w.codes
    return launch(kernel, *(w.codes if each is None else each for each in arrays), count, m, out, descriptors)[0]


def _matmul_source(problem: Product, sizes: Mapping[str, int], dtype: str, w: Packed) -> str:
    storage, is_bf16 = problem.storage, dtype == "bfloat16"
    assert storage is not None
    constants: dict[str, object] = {key.upper(): value for key, value in sizes.items()}
    constants |= {"K": storage.rows, "N": problem.width(w), "GROUP_SIZE": storage.group_size}
    constants |= {"BITS": storage.format.bits, "ELEMENT": element_of(storage.format)}
    constants |= {"SCALE": storage.format.scale.upper(), "SHARED_BYTES": SHARED_BYTES}
    constants |= {"X_IS_BF16": is_bf16, "IS_ROUNDED": bool(problem.activations)}
    constants |= {"OUT_IS_BF16": problem.dtype == "bfloat16", "OUT_SIZE": 4 if problem.dtype == "float32" else 2}
    constants |= {
        "Scale": TYPES[dtype_name(w.scales)][0],
        "Partial": "int" if problem.activations == "int8" else "float",
    }
    constants |= {"Zero": TYPES[dtype_name(w.scales if w.zeros is None else w.zeros)][0]}
    types = {"int8": "s32.u8.s8", "fp8": "f32.e4m3.e4m3", None: "f32.bf16.bf16" if is_bf16 else "f32.f16.f16"}
    generated = _entries(storage.format) + _multiply(sizes["rows"], types[problem.activations])
    return _source(constants, generated, "decoding", "tiles", "copies", "consumer", "matmul")


def _rounded(launch: Launcher[Tensor], storage: Storage, x: Shaped) -> list[Tensor]:
    """The codes of x, and for each group and row its scale and the sum of its codes."""
    m, size, is_integer = x.shape[0], storage.group_size, storage.format.element is None
    lanes = _ROUNDING_THREADS if size > 2048 else min(1 << (size // 32 or 1).bit_length() - 1, 32)
    constants: dict[str, object] = {"K": storage.rows, "GROUP_SIZE": size, "LANES": lanes, "THREADS": _ROUNDING_THREADS}
    constants |= {
        "LEAST_MAGNITUDE": f"{LEAST_MAGNITUDE.hex()}f",
        "IS_INTEGER": is_integer,
        "X_IS_BF16": dtype_name(x) == "bfloat16",
    }
    programs = ceil_div(m * storage.groups, _ROUNDING_THREADS // lanes)
    source = _source(constants, "", "rounding")
    kernel = Kernel(source, "round_rows", programs, _ROUNDING_THREADS // 32, 1, cuda_shared_bytes=0)
    return launch(kernel, x, m, Output(x.shape, "uint8"), Output((1 + is_integer, storage.groups, m), "float32"))


def _entries(kind: Format) -> str:
    """A function that gives what each 4-bit code stands for, and reads no memory."""
    values = () if kind.bits != 4 else kind.element.values if isinstance(kind.element, Minifloat) else kind.element
    cases = "".join(f"value = code == {code} ? {value!r}f : value; " for code, value in enumerate(values or ()))
    return f"INLINED float entry(int code) {{ float value = 0; {cases}return value; }}\n"


def _multiply(rows: int, types: str) -> str:
    """wgmma names each register of its sums, so its text depends on their number."""
    count, is_16_bits = rows // 2, types.endswith("16")
    sums, a = (", ".join(f"%{at}" for at in part) for part in (range(count), range(count, count + 4)))
    constraint, flags = ("r", "") if types.startswith("s32") else ("f", ", 1, 1, 0" if is_16_bits else ", 1, 1")
    instruction = f"wgmma.mma_async.sync.aligned.m64n{rows}k{16 if is_16_bits else 32}.{types}"
    text = f"setp.ne.b32 p, %{count + 5}, 0; {instruction} {{{sums}}}, {{{a}}}, %{count + 4}, p{flags};"
    outputs = ", ".join(f'"+{constraint}"(sums[{at}])' for at in range(count))
    inputs = '"r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds)'
    return (
        "INLINED void multiply(Partial* sums, const unsigned* a, unsigned long long b, int adds) {\n"
        f'  asm volatile("{{ .reg .pred p; {text} }}" : {outputs} : {inputs});\n}}\n'
    )


@functools.cache
def _file(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(f"{name}.cuh").read_text("utf-8")


def _source(constants: Mapping[str, object], generated: str, *files: str) -> str:
    lines = (
        f"#define {name} {int(value) if isinstance(value, bool) else value}\n" for name, value in constants.items()
    )
    return "".join([*lines, _file("instructions"), generated, *map(_file, files)])
