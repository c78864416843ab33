"""An expert layer on a CPU: the plain one, with kernels for the matrices that are quantized."""

from __future__ import annotations

import dataclasses
from typing import Any

from jax import Array

from kernfold._core.dispatch.backend import Config
from kernfold._matmul.backends.llvm import Llvm, SimdRoutine
from kernfold._matmul.problems.experts import Layer, Operands


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlvmExperts(SimdRoutine):
    fallback: Any = dataclasses.field(kw_only=False)
    products: Llvm

    def why_unsupported(self, problem: Layer, experts: Array, operands: Operands) -> str | None:
        pairs = list(zip(problem.products(operands.x.dtype.name), (operands.w_in, operands.w_out), strict=True))
        quantized = [(product, w) for product, w in pairs if product.storage] or pairs
        return next(filter(None, (self.products.why_unsupported(each, operands.x, w) for each, w in quantized)), None)

    def run(self, problem: Layer, config: Config, experts: Array, operands: Operands) -> Array:
        plain = self.fallback.configure(problem, experts, operands)
        return self.fallback.run(problem, plain, experts, operands, self.products.at(self.site))
