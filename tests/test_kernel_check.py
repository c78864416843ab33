"""The check that the kernels of JAX operations make on first use, on hardware where they have never run."""

import dataclasses
import warnings

import jax
import numpy as np
import pytest
from support import assert_close, need, normal

import kernfold as kf
from kernfold._backends.kernels import KernelRoutine
from kernfold._dispatch import attention, kernel_check, probes
from kernfold._frameworks import jax_products
from kernfold._registry import catalogue

X, W = normal((6, 4), (2, 4, 3))
XLA = jax_products.ROUTINES["grouped_matmul"]["xla"]


@pytest.fixture(autouse=True)
def _unchecked(monkeypatch):
    monkeypatch.setattr(kernel_check, "_verdicts", {})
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
    plain = {name: jax_products.ROUTINES["grouped_matmul"][name] for name in ("xla", "reference")}
    monkeypatch.setitem(jax_products.ROUTINES, "grouped_matmul", {"triton": StandIn(fault=fault), **plain})
    small = probes.Probe(lambda call, x, w: call(x, w, np.array([2, 4])), (X.shape, W.shape))
    monkeypatch.setitem(probes.PROBES, "grouped_matmul", small)
    if not fault:
        assert kf.explain(product, X).kernels[0].backend == "triton" and not kernel_check._verdicts
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_close(jax.jit(lambda x: product(x))(X), np.concatenate([X[:2] @ W[0], X[2:] @ W[1]]))
    assert [fault in str(each.message) for each in caught] == [True] * bool(fault)
    assert kf.explain(product, X).kernels[0].backend == ("xla" if fault else "triton")
    if fault:
        with pytest.raises(kf.UnsupportedError, match=fault):
            product(X, backend="triton")


def test_attention_that_fails_is_refused(monkeypatch):
    xla = type(attention.backend("xla"))
    monkeypatch.setattr(xla, "has_run_here", lambda self, job: False)
    monkeypatch.setattr(xla, "forward", None)
    with pytest.raises(kf.UnsupportedError, match="failed its check"):
        kf.attention(*normal(*[(5, 1, 3)] * 3), backend="xla")


@pytest.mark.gpu
@pytest.mark.parametrize("operation", probes.PROBES)
def test_every_kernel_takes_its_probe_and_passes(operation):
    need("triton")
    if "triton" not in catalogue.backends()[operation]:
        pytest.skip("it has no Triton kernel")
    kernel_check.objection(operation, "triton", "cuda", kf._options.resolve(()))
    assert kernel_check._verdicts == {(operation, "triton", "cuda"): None}
