"""The check that the kernels of JAX operations make on first use, on hardware where they have never run."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from support import assert_close, need, normal

import kernfold as kf
from kernfold._attention.dispatch import ops as attention
from kernfold._core.dispatch import first_use
from kernfold._core.dispatch.backend import Site
from kernfold._core.dispatch.kernel_routine import KernelRoutine
from kernfold._core.dispatch.op import Op
from kernfold._core.dispatch.probe import JaxProbe
from kernfold._matmul.dispatch import ops as matmul
from kernfold._recurrences.dispatch import ops as recurrences

OPS = [attention.DENSE, *attention.OPS.values(), *matmul.OPS.values(), *recurrences.OPS.values()]
X, W = normal((6, 4), (2, 4, 3))
XLA = matmul.OPS["grouped_matmul"].backends["xla"]


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(first_use, "_verdicts", {})
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@dataclasses.dataclass(frozen=True)
class StandIn(KernelRoutine):
    """A kernel for the CPU, on which it has never run."""

    fault: str = ""
    platforms = ("cpu",)

    def run(self, problem, config, *arrays):
        if self.fault == "RuntimeError":
            raise RuntimeError("out of shared memory")
        out = XLA.run(problem, XLA.configure(problem, *arrays), *arrays)
        return jax.lax.stop_gradient(out) if self.fault == "2 of 3 arrays differ" else out


def product(x, **keywords):
    return kf.grouped_matmul(x, W, np.array([2, 4]), **keywords)


@pytest.mark.parametrize("fault", ["", "RuntimeError", "2 of 3 arrays differ"])
def test_a_routine_that_fails_is_passed_over_with_one_warning(fault, monkeypatch):
    small = JaxProbe(lambda call, x, w: call(x, w, np.array([2, 4])), (X.shape, W.shape))
    reference = matmul.OPS["grouped_matmul"].backends["reference"]
    backends = {"triton": StandIn(XLA, fault=fault), "xla": XLA, "reference": reference}
    monkeypatch.setitem(matmul.OPS, "grouped_matmul", Op("grouped_matmul", backends, small))
    if not fault:
        assert kf.explain(product, X).kernels[0].backend == "triton" and not first_use._verdicts
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_close(jax.jit(lambda x: product(x))(X), np.concatenate([X[:2] @ W[0], X[2:] @ W[1]]))
    assert [fault in str(each.message) for each in caught] == [True] * bool(fault)
    assert kf.explain(product, X).kernels[0].backend == ("xla" if fault else "triton")
    if fault:
        with pytest.raises(kf.UnsupportedError, match=fault):
            product(X, backend="triton")


def test_attention_that_fails_is_refused(monkeypatch):
    xla = type(attention.DENSE.backends["xla"])
    monkeypatch.setattr(xla, "has_run_here", lambda self, job: False)
    monkeypatch.setattr(xla, "forward", None)
    with pytest.raises(kf.UnsupportedError, match="failed its check"):
        kf.attention(*normal(*[(5, 1, 3)] * 3), backend="xla")


@pytest.mark.gpu
@pytest.mark.parametrize("op", [op for op in OPS if "triton" in op.backends], ids=lambda op: op.name)
def test_every_kernel_takes_its_probe_and_passes(op):
    need("triton")
    assert op.why_not_trusted("triton", Site("cuda", is_named=False)) is None
    assert first_use._verdicts == {(op.name, "triton", "cuda", 0): None}
