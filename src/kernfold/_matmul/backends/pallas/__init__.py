"""Grouped GEMM on Hopper, Blackwell and TPUs, and the linear cross-entropy on Hopper. The first call imports Pallas."""

from __future__ import annotations

import importlib
from types import ModuleType
from typing import Any

import jax
from jax import Array

from kernfold._core.dispatch.backend import Config
from kernfold._core.dispatch.kernel_routine import KernelRoutine
from kernfold._core.hopper.support import has_tensor_memory, why_no_mosaic_gpu, why_not_hopper
from kernfold._core.options import Options
from kernfold._core.runtime import triton
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Head, Product, Routed, Total

# The most chunks of tokens whose terms of w's gradient are added in 16 bits.
NARROW_SUMS = 4
# In an expert layer, on average for each expert.
_FEW_ROWS = 8


class Grouped(Launched):
    platforms = ("cuda", "tpu")
    # Hopper reads `columns`, `stages` and `band`, and a TPU `rows`, `columns` and `depth`.
    choices = {
        "rows": range(16, 1025, 16),
        "columns": range(64, 2049, 64),
        "depth": range(128, 2049, 128),
        "stages": range(2, 9),
        "band": range(1, 65),
    }

    @property
    def _on_tpu(self) -> bool:
        return self.site.platform == "tpu"

    def why_unavailable(self) -> str | None:
        return None if self._on_tpu else why_no_mosaic_gpu()

    def is_untimed(self) -> bool:
        return has_tensor_memory(self.site)

    def why_not_by_default(self, options: Options, problem: Product, x: Array, w: Any, bounds: Array) -> str | None:
        # Triton's narrow tiles read the matrices as fast, and are not compiled again for each number of tokens.
        if isinstance(x, Routed) and x.shape[0] <= _FEW_ROWS * (bounds.shape[0] - 1):
            return "triton is as fast with so few rows for each expert"
        return super().why_not_by_default(options, problem, x, w, bounds)

    def why_unsupported(self, problem: Product, x: Array, w: Array | Packed, bounds: Array) -> str | None:
        taken, dtype = ("bfloat16", "float32" if self._on_tpu else "float16"), x.dtype.name
        if problem.storage:
            return "it takes no quantized weights"
        if dtype not in taken or problem.dtype not in (*taken, "float32"):
            return f"it takes {' and '.join(taken)}, and gives those or float32, but this is {dtype} to {problem.dtype}"
        if self._on_tpu:
            return "its indices have 32 bits, so jax_enable_x64 must be off" if jax.enable_x64.value else None
        # The columns of up start at F, and TMA's copies at multiples of 16 bytes.
        if isinstance(x, Routed) and x.shape[1] % 8:
            return "D and F must be multiples of 8"
        return why_not_hopper(self.site, or_blackwell=True)

    def configure(self, problem: Product, x: Array, w: Array | Packed, bounds: Array) -> Config:
        groups = bounds.shape[0] - 1
        if self._on_tpu:
            return {"rows": 512 if x.shape[0] >= 512 * groups else 128, "columns": 512, "depth": 512}
        # With few rows, narrower tiles keep more multiprocessors reading the weights.
        tiles = max(x.shape[0] // 128, min(groups, x.shape[0])) * problem.width(w) // 256
        is_narrow = tiles < 50 and not has_tensor_memory(self.site)
        columns, stages = (256, 4) if tiles >= 100 else (64, 8) if is_narrow else (128, 6)
        return {"columns": columns, "stages": stages, "band": 8}

    @property
    def _kernels(self) -> ModuleType:
        return importlib.import_module(f"{__name__}.{'tpu' if self._on_tpu else 'hopper'}")

    def tile_rows(self, config: Config) -> int:
        return self._kernels.TILE_ROWS

    @jax.enable_x64(False)
    def gated_matmul(
        self, problem: Product, config: Config, x: Routed, w: Array, gating: Gating, saving: bool
    ) -> tuple[Array, Array | None]:
        return self._kernels.gated_matmul(self.site, config, problem, x, w, gating, saving)

    @jax.enable_x64(False)
    def matmul(self, problem: Product, config: Config, x: Array | Routed, w: Array | Packed, *groups: Array) -> Array:
        return self._kernels.matmul(self.site, config, problem, x, w, *groups)

    @jax.enable_x64(False)
    def weight_gradient(self, config: Config, a: Array | Routed, b: Array | Routed, bounds: Array, dtype: str) -> Array:
        return self._kernels.weight_gradient(self.site, config, a, b, bounds, dtype)


class CrossEntropy(KernelRoutine):
    # Otherwise a gradient inside shard_map would run the forward pass again.
    tracks_varying_axes = True
    has_lengths = False
    choices = {
        "columns": range(256, 2**20 + 1, 256),
        "kept": range(0, 2**24 + 1, 256),
        "band": range(1, 65),
        "rows": range(64, 2**20 + 1, 64),
    }

    def why_unavailable(self) -> str | None:
        return why_no_mosaic_gpu()

    def why_unsupported(self, problem: None, head: Head, labels: Array, total: Total | None) -> str | None:
        if (dtype := head.hidden.dtype.name) not in ("bfloat16", "float16"):
            return f"it takes bfloat16 and float16, not {dtype}"
        if 0 in head.hidden.shape:
            return "it takes no empty operand"
        if labels.shape[0] * head.classes > 2**36:
            return "the sums of its tiles would take more than 4 GiB"
        return why_not_hopper(self.site)

    def configure(self, problem: None, head: Head, labels: Array, total: Total | None) -> Config:
        (tokens, width), classes = head.hidden.shape, head.classes
        if _goes_by_tokens(head, total):
            # Up to here, a chunk is smaller than the float32 sum for w's gradient that more chunks need.
            is_short = tokens <= NARROW_SUMS * (2 * width + 2048)
            few = ceil_div(tokens, min(max(width, 512), 2048))
            chunks = min(few, NARROW_SUMS) if is_short else ceil_div(tokens, 4096)
            return {"rows": ceil_div(tokens, 128 * chunks) * 128, "band": 16}
        # A block of the logits' gradient, in 16 bits, is no larger than the sum for that of `hidden`.
        # But with few tokens it must still outlast the dozen launches of its step.
        steps = ceil_div(classes, max(min(max(2 * width, 2048), 8192), min(2**25 // tokens, classes // 8)))
        columns = ceil_div(classes, 256 * steps) * 256
        # What is kept is never larger than w.
        kept = min(classes // 2, width * classes // tokens)
        return {"columns": columns, "kept": min(kept, 2**24) // columns * columns, "band": 16}

    def run(self, problem: None, config: Config, head: Head, labels: Array, total: Total | None) -> Any:
        from kernfold._matmul.backends.pallas import losses

        kind = losses.ByTokens if _goes_by_tokens(head, total) else losses.ByClasses
        return kind(self.site, config, self.fallback)(head, labels, total)


def _goes_by_tokens(head: Head, total: Total | None) -> bool:
    """float16 cannot hold a gradient before the loss's scale is known, and cuBLAS copies w to align its classes."""
    is_suited = total is not None and head.hidden.dtype == "bfloat16" and head.classes % 8 == 0
    return is_suited and not triton.why_unavailable()
