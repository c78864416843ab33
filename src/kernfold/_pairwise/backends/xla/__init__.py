"""The backend for any device that JAX has. JAX is loaded only when a kernel is built."""

from __future__ import annotations

import importlib.util

from kernfold._core.dispatch.backend import Config
from kernfold._pairwise.backends.base import FormulaBackend, FormulaKernel, Job
from kernfold._pairwise.problems.listing import listing


class Xla(FormulaBackend):
    choices = {"elements": range(1, 2**30 + 1)}

    def why_unavailable(self) -> str | None:
        return None if importlib.util.find_spec("jax") else "JAX is not installed. Install it with pip."

    def configure(self, job: Job) -> Config:
        # The numbers in a tile's widest array: a CPU wants it in its cache, an accelerator wants few steps.
        return {"elements": 1 << (18 if job.target.platform == "cpu" else 25)}

    def build(self, job: Job, config: Config) -> FormulaKernel:
        from kernfold._pairwise.backends.xla.kernel import XlaKernel
        from kernfold._pairwise.backends.xla.rounds import XlaListing

        found = listing(job.problem)
        return XlaListing(job, found, config["elements"]) if found else XlaKernel(job, config["elements"])
