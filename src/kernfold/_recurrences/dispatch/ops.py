"""The backends of each operation, fastest first."""

from __future__ import annotations

from kernfold._core.dispatch.backend import Routine
from kernfold._core.dispatch.op import Op
from kernfold._recurrences.backends.reference import Reference
from kernfold._recurrences.backends.triton import Triton
from kernfold._recurrences.backends.xla import Xla
from kernfold._recurrences.dispatch.probes import PROBES

_BACKENDS: dict[str, Routine] = {"triton": Triton(fallback=Xla()), "xla": Xla(), "reference": Reference()}
OPS = {name: Op(name, _BACKENDS, probe) for name, probe in PROBES.items()}
