"""The backends of each operation, fastest first."""

from __future__ import annotations

from kernfold._attention.backends.base import AttentionBackend
from kernfold._attention.backends.llvm import paged as llvm_paged
from kernfold._attention.backends.llvm.dense import Llvm
from kernfold._attention.backends.pallas.hopper import Pallas
from kernfold._attention.backends.pallas.hopper import paged as pallas_paged
from kernfold._attention.backends.reference import paged as reference_paged
from kernfold._attention.backends.reference import sparse as reference_sparse
from kernfold._attention.backends.reference.dense import Reference
from kernfold._attention.backends.triton import paged as triton_paged
from kernfold._attention.backends.triton import sparse as triton_sparse
from kernfold._attention.backends.triton.dense import Triton, why_faster
from kernfold._attention.backends.xla import paged as xla_paged
from kernfold._attention.backends.xla import sparse as xla_sparse
from kernfold._attention.backends.xla.dense import Xla
from kernfold._attention.dispatch.kernels import WithRepair
from kernfold._attention.dispatch.probes import PROBES
from kernfold._attention.dispatch.ring import InBlocks
from kernfold._core.dispatch.backend import Routine
from kernfold._core.dispatch.op import Op

_DENSE: dict[str, AttentionBackend] = {
    "pallas": WithRepair(Pallas(), why_slower=why_faster),
    "triton": WithRepair(Triton()),
    "llvm": Llvm(),
    "xla": Xla(),
    "reference": Reference(),
}
DENSE = Op("attention", _DENSE, PROBES["attention"])
RING = Op[AttentionBackend]("attention", {name: InBlocks(each) for name, each in _DENSE.items()}, DENSE.probe)
# It takes over the gradients that kernels leave out.
FALLBACK = "xla"

_SPLIT_KV = triton_paged.Attend(fallback=xla_paged.Attend())
_BACKENDS: dict[str, dict[str, Routine]] = {
    "paged_attention": {
        "pallas": pallas_paged.Attend(fallback=xla_paged.Attend(), split_kv=_SPLIT_KV),
        "triton": _SPLIT_KV,
        "llvm": llvm_paged.Attend(fallback=xla_paged.Attend()),
        "xla": xla_paged.Attend(),
        "reference": reference_paged.Attend(),
    },
    "append_pages": {"xla": xla_paged.Append(), "reference": reference_paged.Append()},
    "selected_attention": {
        "triton": triton_sparse.Attend(fallback=xla_sparse.Attend()),
        "xla": xla_sparse.Attend(),
        "reference": reference_sparse.Attend(),
    },
    "choose_keys": {"xla": xla_sparse.ChooseKeys(), "reference": reference_sparse.ChooseKeys()},
    "choose_blocks": {"xla": xla_sparse.ChooseBlocks(), "reference": reference_sparse.ChooseBlocks()},
    "mean_pool": {"xla": xla_sparse.MeanPool(), "reference": reference_sparse.MeanPool()},
}
OPS = {name: Op(name, backends, PROBES.get(name)) for name, backends in _BACKENDS.items()}
