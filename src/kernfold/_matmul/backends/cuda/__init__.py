"""Quantized matmuls on Hopper, dense and grouped, in CUDA C++. The number of rows comes at run time."""

from __future__ import annotations

import dataclasses

import jax
from jax import Array

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.options import Options
from kernfold._core.runtime import cuda
from kernfold._matmul.backends.cuda import launches, tiling
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product, Routed

# Each block keeps the plan of all groups in shared memory.
_MOST_MATRICES = 1024


@dataclasses.dataclass(frozen=True, kw_only=True)
class Cuda(Launched):
    # It multiplies by the transposed weights, for the gradient of x.
    backward: Launched

    choices = {
        "rows": tiling.ROWS,
        "columns": tiling.COLUMNS,
        "depth": (64, 128, 256),
        "splits": tiling.SPLITS,
        "warps": (4, 8, 16),
        "teams": (1, 2, 4),
        "stages": range(2, 17),
    }

    def why_unavailable(self) -> str | None:
        return cuda.why_unavailable()

    def why_not_by_default(self, options: Options, problem: Product, *arrays: Array | Packed) -> str | None:
        return "config is one for another backend" if options.config else None

    def why_not_here(self) -> str | None:
        if not self.site.gpu or self.site.gpu[0] != 90:
            return "its kernels are for Hopper GPUs, and have no interpreter"
        return super().why_not_here()

    def why_unsupported(self, problem: Product, x: Array, w: Array | Packed, *bounds: Array) -> str | None:
        storage, dtype = problem.storage, x.dtype.name
        if not (storage and isinstance(w, Packed)) or storage.format.bits not in (4, 8) or problem.transpose_w:
            return "it takes quantized weights of 4 or 8 bits, which are not transposed"
        if dtype not in ("bfloat16", "float16") or "float64" in (problem.dtype, storage.dtype):
            return "it takes x in bfloat16 or float16, and nothing in float64"
        if (dtype, storage.dtype) == ("float16", "bfloat16") and not problem.activations:
            return "it does not round weights to bfloat16 for x in float16"
        if w.group_index is not None and (w.places is None or storage.rows > launches.LONGEST_SORTED_ROW):
            return f"with a group_index, the codes must be sorted and K at most {launches.LONGEST_SORTED_ROW}"
        if any(each is not None and each.dtype.name not in tiling.TYPES for each in (w.scales, w.zeros)):
            return f"it takes scales and zero points in {', '.join(tiling.TYPES)}"
        if w.tensor_scale is not None and w.tensor_scale.dtype != "float32":
            return "it takes the matrix's scale in float32"
        step = 32 if problem.activations else 16
        if storage.rows % (step // 2) or w.codes.shape[-1] % 16 or (storage.groups > 1 and storage.group_size % step):
            return f"K must be a multiple of {step // 2}, N one of 16, and group_size one of {step}"
        if problem.activations and storage.group_size > launches.LONGEST_GROUP:
            return f"it rounds groups of at most {launches.LONGEST_GROUP} activations"
        if bounds and w.codes.shape[0] > _MOST_MATRICES:
            return f"it takes at most {_MOST_MATRICES} matrices"
        return None

    @property
    def _processors(self) -> int:
        assert self.site.gpu is not None
        return self.site.gpu[1]

    def configure(self, problem: Product, x: Array, w: Packed, *bounds: Array) -> Config:
        return tiling.default_config(self._processors, problem, x.shape[0], w)

    def matmul(self, problem: Product, config: Config, x: Array | Routed, w: Array | Packed, *groups: Array) -> Array:
        assert isinstance(w, Packed)
        launch, (source, tokens, _) = JaxLauncher(self.site.architecture), Routed.of(x)
        return launches.matmul(launch, self._processors, problem, config, source, w, *groups[1:], index=tokens)

    def input_gradient(
        self, problem: Product, config: Config, x: Array, w: Array | Packed, d_out: Array, *groups: Array
    ) -> Array:
        problem, other = problem._replace(activations=None), self.backward.at(self.site)
        job = problem, x, w, *groups[:1]
        if other.why_unavailable() or other.why_not_by_default(Options(), *job):
            return jax.vjp(lambda x: self.fallback.by_default(problem, x, *job[2:]), x)[1](d_out)[0]
        return other.input_gradient(problem, other.configure(*job), x, w, d_out, *groups)

    def weight_gradient(self, config: Config, a: Array, b: Array, bounds: Array, dtype: str) -> Array:
        raise AssertionError("Quantized weights are constants of the kernels.")
