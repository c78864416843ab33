"""The backends of each operation, fastest first."""

from __future__ import annotations

from kernfold._core.dispatch.backend import Routine
from kernfold._core.dispatch.op import Op
from kernfold._matmul.backends import experts, pallas, reference
from kernfold._matmul.backends.cuda import Cuda
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.backends.llvm import Llvm
from kernfold._matmul.backends.llvm import losses as llvm_losses
from kernfold._matmul.backends.llvm.experts import LlvmExperts
from kernfold._matmul.backends.packing import Conversion
from kernfold._matmul.backends.pallas.collective import Pallas
from kernfold._matmul.backends.triton import Triton
from kernfold._matmul.backends.xla.collective import Xla
from kernfold._matmul.backends.xla.experts import Experts
from kernfold._matmul.backends.xla.grouped import Grouped
from kernfold._matmul.backends.xla.losses import CrossEntropy, Divergence
from kernfold._matmul.backends.xla.quantized import QuantizedMatmul
from kernfold._matmul.dispatch.probes import PROBES

_COLLECTIVE: dict[str, Routine] = {"pallas": Pallas(), "xla": Xla(), "reference": reference.CollectiveMatmul()}
_CONVERSIONS: dict[str, Routine] = {"xla": Conversion("float32"), "reference": Conversion("float64")}
_GROUPED: dict[str, Launched] = {
    "pallas": pallas.Grouped(fallback=Grouped()),
    "cuda": Cuda(Grouped(), backward=Triton(fallback=Grouped())),
    "triton": Triton(fallback=Grouped()),
}
_BACKENDS: dict[str, dict[str, Routine]] = {
    "grouped_matmul": {
        **_GROUPED,
        "llvm": Llvm(Grouped()),
        "xla": Grouped(),
        "reference": reference.Grouped(),
    },
    "quantized_matmul": {
        "cuda": Cuda(QuantizedMatmul(), backward=Triton(fallback=QuantizedMatmul())),
        "triton": Triton(fallback=QuantizedMatmul()),
        "llvm": Llvm(QuantizedMatmul()),
        "xla": QuantizedMatmul(),
        "reference": reference.QuantizedMatmul(),
    },
    "moe": {
        "pallas": experts.Experts(Experts(), forward=_GROUPED["pallas"], backward=_GROUPED["pallas"]),
        "cuda": experts.Experts(Experts(), forward=_GROUPED["cuda"], backward=_GROUPED["triton"]),
        "triton": experts.Experts(Experts(), forward=_GROUPED["triton"], backward=_GROUPED["triton"]),
        "llvm": LlvmExperts(Experts(), products=Llvm(Grouped())),
        "xla": Experts(),
        "reference": reference.Experts(),
    },
    "quantize": _CONVERSIONS,
    "dequantize": _CONVERSIONS,
    "linear_cross_entropy": {
        "pallas": pallas.CrossEntropy(fallback=CrossEntropy()),
        "llvm": llvm_losses.CrossEntropy(CrossEntropy()),
        "xla": CrossEntropy(),
        "reference": reference.CrossEntropy(),
    },
    "linear_kl_divergence": {"xla": Divergence(), "reference": reference.Divergence()},
    "all_gather_matmul": _COLLECTIVE,
    "reduce_scatter_matmul": _COLLECTIVE,
}
OPS = {name: Op(name, backends, PROBES.get(name)) for name, backends in _BACKENDS.items()}
