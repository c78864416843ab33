"""The backends of formulas."""

from __future__ import annotations

from kernfold._core.dispatch.op import Op
from kernfold._pairwise.backends.base import FormulaBackend
from kernfold._pairwise.backends.cuda import Cuda
from kernfold._pairwise.backends.hip import Hip
from kernfold._pairwise.backends.llvm import Llvm
from kernfold._pairwise.backends.opencl import Opencl
from kernfold._pairwise.backends.reference import Reference
from kernfold._pairwise.backends.sycl import Sycl
from kernfold._pairwise.backends.xla import Xla
from kernfold._pairwise.dispatch.probe import FormulaProbe

# Fastest first.
BACKENDS: dict[str, FormulaBackend] = {
    "cuda": Cuda(),
    "llvm": Llvm(),
    "hip": Hip(),
    "opencl": Opencl(),
    "sycl": Sycl(),
    "xla": Xla(),
    "reference": Reference(),
}
FORMULA = Op("formula", BACKENDS, FormulaProbe())
# It runs what `explain` has to compute, wherever the arrays are.
HOST = BACKENDS["llvm"]
