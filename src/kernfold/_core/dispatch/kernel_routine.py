"""Routines that launch kernels of their own, and so need to know their device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self

from kernfold._core.dispatch.backend import Routine, Site
from kernfold._core.jax.fallback import only_if
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.options import Options
from kernfold._core.runtime import cpu, triton


@dataclasses.dataclass(frozen=True)
class KernelRoutine(Routine):
    # Plain JAX, which gives the derivatives that the kernels lack, and runs where they cannot.
    fallback: Routine
    site: Site = dataclasses.field(default_factory=Site)
    # The platforms that its kernels are for. Elsewhere only an interpreter runs them.
    platforms: ClassVar[tuple[str, ...]] = ("cuda",)
    # A kernel's results do not say how they vary.
    tracks_varying_axes = False

    def at(self, site: Site) -> Self:
        return dataclasses.replace(self, site=site)

    def why_not_by_default(self, options: Options, problem: Any, *arrays: Any) -> str | None:
        if self.site.interpret and "cpu" not in self.platforms:
            return "an interpreter runs it only when it is named"
        # Kernels have keys of the same names, whose good values are others.
        if options.config and all(value in self.fallback.choices.get(key, ()) for key, value in options.config):
            return "config is one for the xla backend"
        return None

    def has_run_here(self, problem: Any, *arrays: Any) -> bool:
        return self.site.interpret or self.site.architecture == "sm_90"

    def why_not_here(self) -> str | None:
        site = self.site
        if site.platform not in self.platforms and not site.interpret:
            needed = " or ".join(
                {"cpu": "the CPU", "cuda": "an NVIDIA GPU", "tpu": "a TPU"}[each] for each in self.platforms
            )
            needed += ", or the CPU with interpret=True" * ("cpu" not in self.platforms)
            return f"it needs {needed}, and the platform is {site.platform}"
        if site.is_split:
            return "its kernels take one device's arrays, so a shard_map round it must map every axis of the mesh"
        return None

    def or_else(self, problem: Any, kernels: Callable[..., Any], *arrays: Any, raw: tuple[Any, ...] = ()) -> Any:
        """`kernels(*arrays, *raw)`, or the fallback where they cannot go. With a derivative, use `with_kernels`."""
        count = len(arrays)

        def plain(*given: Any) -> Any:
            return self.fallback.by_default(problem, *given[:count])

        return only_if(self.site.expected, kernels, plain, *arrays, *raw)


class TritonRoutine(KernelRoutine):
    def why_unavailable(self) -> str | None:
        return triton.why_unavailable()

    def why_not_here(self) -> str | None:
        if self.site.gpu and self.site.gpu[0] < 80:
            return f"its kernels are for Ampere and later, and this GPU is sm_{self.site.gpu[0]}"
        return super().why_not_here()

    @property
    def launch(self) -> JaxLauncher:
        return JaxLauncher(None if self.site.interpret else self.site.architecture)


class LlvmRoutine(KernelRoutine):
    """Its kernels are launched by `launch_on_cpu`."""

    platforms = ("cpu",)

    def why_unavailable(self) -> str | None:
        return cpu.why_unavailable()

    def has_run_here(self, problem: Any, *arrays: Any) -> bool:
        return cpu.is_tested()
