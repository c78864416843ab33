"""TPUs: which calls `collective_kernel.py` takes, and its tiles. Pallas is imported by the first of them."""

from __future__ import annotations

import jax
from jax import Array, lax

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._core.runtime.devices import jax_platform
from kernfold._matmul.backends.collective import Collective


class Pallas(Routine):
    choices = {"rows": range(16, 1025, 16), **dict.fromkeys(("columns", "depth"), range(128, 2049, 128))}

    def why_unsupported(self, problem: Collective, x: Array, w: Array) -> str | None:
        mesh, platform = jax.sharding.get_abstract_mesh(), jax_platform()
        if not problem.wants_kernel:
            return "it has not run on a TPU, so it is used only when it is named"
        if platform != "tpu" and not problem.interpret:
            return f"it needs a TPU, or interpret=True, and the platform is {platform}"
        if len(problem.names) > 1 or len(mesh.manual_axes) < len(mesh.axis_names):
            return "it takes one axis_name, in a shard_map over every axis of the mesh"
        if problem.interpret and jax.typeof(x).manual_axis_type.varying:
            return "JAX's TPU interpreter needs a shard_map with check_vma=False"
        if problem.interpret and jax.device_count("cpu") <= mesh.size:
            return (
                "the interpreter can hang unless XLA's pool has a thread to spare. "
                f"Set JAX_NUM_CPU_DEVICES={mesh.size + 1} before JAX starts"
            )
        if jax.dtypes.canonicalize_dtype(int) == "int64":
            return "its indices have 32 bits, so jax_enable_x64 must be off"
        if x.dtype.name not in ("bfloat16", "float32"):
            return f"it takes bfloat16 and float32, not {x.dtype}"
        return None

    def configure(self, problem: Collective, x: Array, w: Array) -> Config:
        rows = x.size // len(w) // (1 if problem.gathers else lax.axis_size(problem.names))
        lengths = {"rows": rows, "columns": w.shape[1], "depth": len(w)}
        return {key: next(n for n in self.choices[key] if n >= min(length, 512)) for key, length in lengths.items()}

    def run(self, problem: Collective, config: Config, x: Array, w: Array) -> Array:
        from kernfold._matmul.backends.pallas import collective_kernel

        tiling = collective_kernel.Tiling(problem.names[0], interpret=problem.interpret, **config)
        kernel = collective_kernel.gathering if problem.gathers else collective_kernel.scattering
        out = kernel(tiling, x.reshape(-1, len(w)), w)
        return out.reshape(-1, *x.shape[1:-1], w.shape[1])
