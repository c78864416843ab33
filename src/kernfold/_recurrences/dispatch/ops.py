"""The backends of each operation, fastest first."""

from __future__ import annotations

from kernfold._core.dispatch.backend import Routine
from kernfold._core.dispatch.op import Op
from kernfold._recurrences.backends.reference import Reference
from kernfold._recurrences.backends.triton import Triton
from kernfold._recurrences.backends.triton.convolution import TritonConvolution
from kernfold._recurrences.backends.xla import Xla, XlaConvolution
from kernfold._recurrences.dispatch.probes import PROBES

_BACKENDS: dict[str, Routine] = {"triton": Triton(fallback=Xla()), "xla": Xla(), "reference": Reference()}
_CONVOLUTIONS = _BACKENDS | {"triton": TritonConvolution(fallback=XlaConvolution()), "xla": XlaConvolution()}
OPS = {name: Op(name, _CONVOLUTIONS if name == "causal_conv1d" else _BACKENDS, probe) for name, probe in PROBES.items()}
