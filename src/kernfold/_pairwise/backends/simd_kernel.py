"""The CPU's kernels that read 16-bit points in place. They are compiled for each mix of dtypes that they meet."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kernfold._core.codegen import llvm
from kernfold._core.codegen.simd import SimdWriter
from kernfold._core.dispatch.backend import Config
from kernfold._core.runtime import cpu
from kernfold._core.runtime.arrays import AnyArray, Arrays
from kernfold._core.runtime.native import Program
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends.base import GeneratedKernel, Job
from kernfold._pairwise.problems.numerics import Lowered


class SimdKernel(GeneratedKernel):
    def __init__(self, job: Job, config: Config, forms: Lowered | None = None) -> None:
        super().__init__(job, config, forms=forms)
        # A subclass may add sizes, and inputs that come after the problem's operands.
        self.signature = self.layout.signature
        self._program = functools.cache(self._compiled)
        if cpu.host().converts_float16:
            self.takes_halves = job.problem.uncast

    def _source(self, dtypes: Sequence[str]) -> str:
        buffers = zip(self.layout.inputs.values(), dtypes, strict=True)
        writer = functools.partial(SimdWriter, halves={each.name: own for each, own in buffers if own != each.dtype})
        return llvm.source(self.config["lanes"], self.signature, self.stages, self.large, writer)

    def _compiled(self, dtypes: tuple[str, ...]) -> Program:
        return cpu.CpuProgram(self._source(dtypes), tuple(self.stages), self.large)

    @property
    def source(self) -> str:
        return self._source([node.dtype for node in self.layout.inputs])

    @property
    def program(self) -> Program:
        return self._program(tuple(node.dtype for node in self.layout.inputs))

    def run(self, arrays: Arrays, operands: Sequence[AnyArray], sizes: Sizes) -> Sequence[AnyArray]:
        launch = self._launch(tuple([operand.shape for operand in operands]), sizes)
        inputs = [operands[position] for position in self._positions]
        dtypes = tuple(
            arrays.dtype(array) if node.attr.position in self.job.problem.uncast else node.dtype
            for node, array in zip(self.layout.inputs, inputs, strict=True)
        )
        program = self._program(dtypes)
        inputs += operands[len(self.job.problem.operands) :]
        return arrays.call_native(program, launch, inputs, operands[0], self.job.target, len(self.layout.results))
