"""The tables of operation by backend. The registry says what exists, and `CHECKED` how each has been tested."""

import re

from kernfold._core.dispatch.operations import OPERATIONS
from kernfold._registry import catalogue

FORMULAS = "formula matmul"
ATTENTION = "attention latent_attention"
SPARSE = "selected_attention indexed_attention native_sparse_attention"
RECURRENCES = "linear_attention delta_rule rwkv4 rwkv6 rwkv7 selective_scan ssd"
COLLECTIVES = "all_gather_matmul reduce_scatter_matmul"
PRODUCTS = "grouped_matmul quantized_matmul linear_cross_entropy"
ON_CPUS = "run: Linux with AVX2 and AVX-512. Emulated: Linux on Arm, Windows. Compiled: macOS on Arm"

# A backend, its operations, and the most that has been done with their kernels on each kind of device.
CHECKED = [
    ("cuda", FORMULAS, "run: H100. Compiled: sm_75 to sm_120"),
    ("cuda", "moe grouped_matmul quantized_matmul", "run: H200"),
    ("llvm", FORMULAS, f"{ON_CPUS}, SSE2"),
    ("llvm", f"attention paged_attention moe {PRODUCTS}", ON_CPUS),
    ("llvm", "latent_attention", "run: Linux with AVX2 and AVX-512. Compiled: Windows, macOS on Arm"),
    ("llvm", "ring_attention", "run: 8 CPU devices"),
    ("hip", FORMULAS, "compiled: gfx90a, gfx942, gfx1100. Emulated on a CPU"),
    ("opencl", FORMULAS, "run: H100, and x86-64 with PoCL 3.1"),
    ("sycl", FORMULAS, "run: x86-64"),
    ("pallas", ATTENTION, "run: H200. Interpreted: TPU"),
    ("pallas", "ring_attention", "run: one H100. Interpreted: a ring of 2"),
    ("pallas", "grouped_matmul", "run: H100. Interpreted and compiled: sm_100. Interpreted: TPU"),
    ("pallas", "moe", "run: H200. Interpreted: sm_100"),
    ("pallas", "linear_cross_entropy", "run: H100"),
    ("pallas", "paged_attention", "run: H200. Interpreted: TPU"),
    ("pallas", COLLECTIVES, "interpreted: TPU"),
    ("triton", ATTENTION, "run: H200. Compiled: sm_80 to sm_120, gfx942"),
    ("triton", "ring_attention", "run: one H100. Interpreted: a ring of 2"),
    ("triton", f"paged_attention {SPARSE} {RECURRENCES} causal_conv1d moe", "run: H200. Compiled: sm_80 to sm_120"),
    ("triton", "grouped_matmul quantized_matmul", "run: H100. Compiled: sm_80 to sm_120"),
    ("xla", f"{FORMULAS} {ATTENTION} append_pages {SPARSE} {RECURRENCES} {PRODUCTS}", "run: CPU, H100"),
    ("xla", "causal_conv1d", "run: CPU, H200"),
    ("xla", COLLECTIVES, "run: 8 CPU devices, one H100"),
    ("xla", "ring_attention", "run: 8 CPU devices"),
    ("xla", "paged_attention mean_pool linear_kl_divergence", "run: CPU, H100"),
    ("xla", "moe quantize dequantize", "run: CPU"),
    ("reference", " ".join(["formula", *OPERATIONS]), "run: CPU"),
]


def rows():
    """For each operation of the registry, a cell for each of its backends."""
    stated = {(operation, backend): text for backend, names, text in CHECKED for operation in names.split()}
    operations = ["formula", *(name for name in catalogue.backends() if name in OPERATIONS)]
    if missing := set(OPERATIONS) - set(operations):
        raise SystemExit(f"The catalogue has no backends for: {sorted(missing)}.")
    pairs = [(operation, backend) for operation in operations for backend in catalogue.backends()[operation]]
    if differing := set(pairs) ^ set(stated):
        raise SystemExit(f"The registry and CHECKED in {__file__} differ in: {sorted(differing)}.")
    return {operation: {b: stated[each, b] for each, b in pairs if each == operation} for operation in operations}


def table(cells):
    """Operations with equal cells share a row."""
    backends = list(max(cells.values(), key=len))
    shared = {}
    for operation, own in cells.items():
        name = "formulas" if operation == "formula" else f"`{operation}`"
        shared.setdefault(tuple(own.get(backend, "") for backend in backends), []).append(name)
    lines = [("Operation", *(f"`{backend}`" for backend in backends))]
    lines += [(", ".join(names), *texts) for texts, names in shared.items()]
    head, *body = (f"| {' | '.join(line)} |".replace("  ", " ") for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body])


def page(old):
    """The page, with new tables between its two marks."""
    cells = rows()
    pairwise = {name: cells.pop(name) for name in FORMULAS.split()}
    marked = r"(?s)(<!-- Written by `python docs/generate`.*?-->\n).*?(<!-- End -->)"
    return re.sub(marked, lambda found: f"{found[1]}\n{table(pairwise)}\n\n{table(cells)}\n\n{found[2]}", old)
