"""No AMD GPU is here. So hiprtc compiles the kernels, and a stand-in for the runtime runs their source on the CPU."""

import ctypes
import dataclasses
import functools
import importlib.util
import os
import pickle
import re
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from on_host import HERE, build, build_for_host
from support import assert_close, dense_gaussian, exact, gaussian, need, normal, python, sqdist, unavailable
from test_generated_code import CASES, distances, jobs

import kernfold as kf
from kernfold._core.dispatch import first_use
from kernfold._core.runtime import hip
from kernfold._core.runtime.arrays import Target
from kernfold._core.runtime.native import Driver
from kernfold._pairwise.backends import hip as backend
from kernfold._pairwise.backends import pruned
from kernfold._pairwise.dispatch import choice, probe
from kernfold._pairwise.problems.numerics import Numerics

DATA = normal((70, 3), (300, 3), (300, 2))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The stand-in, and what takes the place of hiprtc."""
    triton = importlib.util.find_spec("triton")
    if not (triton and shutil.which("c++")):
        unavailable("hip", "the stand-in needs a C++ compiler, and the HIP headers that come with triton")
    folder, headers = tmp_path_factory.mktemp("hip"), Path(triton.origin).parent / "backends/amd/include"
    flags = "-D__HIP_PLATFORM_AMD__", f"-I{headers}"
    runtime = ctypes.CDLL(build(folder / "runtime.so", (HERE / "hip_stand_in.cpp").read_text(), *flags))

    return runtime, lambda source, architecture: bytes(build_for_host(folder, source, "hip_on_host.h"))


@pytest.fixture
def runtime(built, monkeypatch):
    def forget():
        for function in (hip.device_count, hip.hardware, backend._load, choice._choose, choice._build):
            function.cache_clear()

    monkeypatch.setattr(hip, "library", lambda name: built[0])
    monkeypatch.setattr(hip, "compile_source", built[1])
    monkeypatch.setattr(hip, "why_unavailable", Driver("HIP", hip._start).why_unavailable)
    monkeypatch.setattr(first_use, "_verdicts", {})
    forget()
    yield lambda name, kind=ctypes.c_int: kind.in_dll(built[0], name).value
    forget()


@pytest.fixture
def on_rocm(runtime, monkeypatch):
    """Tensors that pass for those of the second AMD GPU."""
    need("torch")
    import torch

    from kernfold._pairwise.frameworks.torch import Torch

    monkeypatch.setattr(Torch, "target", lambda self, array: Target("PyTorch", "rocm", 1))
    monkeypatch.setattr(Torch, "stream", lambda self, ordinal: 2**40 + ordinal)
    return [torch.tensor(array) for array in DATA]


def amd_devices():
    return [device for device in kf.devices() if device.backend == "hip"]


def test_devices_are_read_from_the_runtime(runtime):
    first, second = amd_devices()
    assert dataclasses.astuple(first)[1:] == ("Stand-in 64", "gpu", 3, 1024, 2**26, 65536, 1700, "hip")
    assert second.name == "Stand-in 32"
    described = [(each.architecture, each.warp) for each in map(hip.hardware, range(2))]
    assert described == [("gfx90a:sramecc+:xnack-", 64), ("gfx1100", 32)]
    assert kf.explain(gaussian, *DATA).kernels[0].backend == "llvm"


@pytest.mark.parametrize("ordinal", [0, 1], ids=["wavefront of 64", "wavefront of 32"])
def test_numpy_arrays_visit_the_device(runtime, ordinal):
    x, y, b = DATA
    # A far row makes its wavefront, and no other, give up the scaling of Gaussians.
    x = np.concatenate([x, x + 50])
    labels = np.arange(140) // 50, np.arange(300) // 100
    dense = np.where(labels[0][:, None] == labels[1], sqdist(x.astype("float64"), y)[..., 0], np.inf)
    with kf.options(device=amd_devices()[ordinal]):
        assert_close(kf.exp(distances(x, y) * -1.0) @ b, exact(dense_gaussian, x, y, b))
        nearest = distances(x, y).argkmin(3, ranges=kf.ranges_from_labels(*labels))
        if not ordinal:
            assert_close(kf.matmul(y.reshape(45, 20), x.reshape(20, 21)), y.reshape(45, 20) @ x.reshape(20, 21))
    np.testing.assert_array_equal(nearest, dense.argsort()[:, :3])
    assert [runtime(name) for name in ("launched_on", "current_device", "allocations")] == [ordinal, 0, 0]
    assert first_use._verdicts["formula", "hip", "cpu", ordinal] is None


def test_a_full_device_raises_memory_error(runtime):
    with pytest.raises(MemoryError, match="hipMalloc failed: out of memory"):
        (kf.Vi(np.zeros(5000, "float32")) + kf.Vj(np.zeros(5000, "float32"))).evaluate(backend="hip")
    assert runtime("allocations") == 0


def test_tensors_stay_on_their_device_and_stream(runtime, on_rocm):
    import jax

    x, y, b = on_rocm
    assert kf.explain(gaussian, x, y, b).kernels[0].backend == "hip"
    assert not first_use._verdicts
    (kf.exp(distances(x.requires_grad_(), y) * -1.0) @ b).sum().backward()
    assert_close(x.grad, exact(jax.jit(jax.grad(lambda *arrays: dense_gaussian(*arrays).sum())), *DATA))
    assert (runtime("launched_on"), runtime("launched_in", ctypes.c_void_p)) == (1, 2**40 + 1)


@pytest.mark.parametrize(("fault", "cause"), [("wrong", "results differ"), ("refused", "could not compile")])
def test_a_device_that_fails_its_check_is_passed_over(on_rocm, built, monkeypatch, fault, cause):
    def compile_badly(source, architecture):
        if fault == "refused":
            raise kf.KernfoldError("hiprtc could not compile a kernel")
        return built[1](source.replace("__syncthreads();", ""), architecture)

    monkeypatch.setattr(hip, "compile_source", compile_badly)
    assert kf.explain(gaussian, *on_rocm).kernels[0].backend == "hip"
    with warnings.catch_warnings(record=True, action="always") as warned:
        for _ in range(2):
            assert_close(gaussian(*on_rocm), exact(dense_gaussian, *DATA))
    assert [bool(re.search(f"passes over hip.*{cause}", str(each.message))) for each in warned] == [True]
    kernel = kf.explain(gaussian, *on_rocm).kernels[0]
    assert kernel.backend == "xla" and cause in kernel.passed_over["hip"]
    with pytest.raises(kf.UnsupportedError, match=cause), kf.options(backend="hip"):
        gaussian(*on_rocm)


def test_a_machine_without_rocm_says_what_to_install(monkeypatch):
    monkeypatch.setattr(hip, "_candidates", lambda file: [f"absent-{file}"])
    monkeypatch.setattr(hip, "library", hip.library.__wrapped__)
    monkeypatch.setattr(hip, "why_unavailable", hip._start)
    with pytest.raises(kf.BackendUnavailableError, match=r"conda install .* hip-runtime-amd"):
        kf.Vj([1.0]).sum(over="j", backend="hip")


@pytest.mark.slow
def test_hiprtc_compiles_the_kernels(tmp_path, monkeypatch):
    root = Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib")
    if not list(root.glob("libhiprtc.so*")):
        unavailable("hiprtc", "hiprtc is not installed, or ROCM_PATH does not lead to it")

    def source(job, prune=False):
        return pruned.build(backend.Hip(), job, backend.Hip().configure(job), prune, False)[0].source

    def chain(x, y, b):
        return functools.reduce(lambda f, _: kf.sin(f * 0.9), range(1100), distances(x, y)).sum(over="j")

    monkeypatch.setitem(CASES, "chain", chain)
    kahan = Numerics(acc_dtype="float64", sum_scheme="kahan")
    work = [(source(job), "gfx942") for name in CASES for job in jobs(name)[: 1 if name == "chain" else 2]]
    work += [(source(jobs(name, 100, "float64", "JAX")[0]), "gfx90a") for name in ("softmax", "selections")]
    work += [(source(jobs("functions", dtype="float64")[0]), "gfx90a"), (source(jobs("gaussian")[0], True), "gfx90a")]
    work += [(source(jobs("gaussian", numerics=kahan)[0]), "gfx1100")]
    work += [(source(probe.job(0)), each) for each in ("gfx90a:sramecc+:xnack-", "gfx1100")]
    monkeypatch.setitem(CASES, "matmul", lambda x, y, b: kf.Vi(x).dot(kf.Vj(y)).evaluate())
    work += [(source(jobs("matmul", 100)[0]), each) for each in ("gfx90a", "gfx942")]
    (tmp_path / "work").write_bytes(pickle.dumps(work))
    program = f"""
        import pickle
        from kernfold._core.runtime import hip
        print({{hip.compile_source(*each)[1:4] for each in pickle.load(open({str(tmp_path / "work")!r}, "rb"))}})
    """
    # conda's build needs conda's C++ library, and NumPy would load the system's first.
    assert python(program, LD_PRELOAD=" ".join(map(str, root.glob("libstdc++.so.6")))) == "{b'ELF'}"
