"""Code for hardware that may not be here: it must at least compile, and to the intended instructions."""

import re

import jax
import jax.numpy as jnp
import pytest
from support import gaussian, need, normal

import kernfold as kf
from kernfold._core.codegen import c
from kernfold._core.runtime import cpu, cuda
from kernfold._core.runtime.arrays import Target
from kernfold._core.runtime.native import Hardware
from kernfold._core.sizes import Sizes
from kernfold._pairwise.backends import cuda as cuda_backend
from kernfold._pairwise.backends import pruned
from kernfold._pairwise.backends.base import Job
from kernfold._pairwise.backends.cuda import DIALECT, Cuda
from kernfold._pairwise.backends.llvm import Llvm
from kernfold._pairwise.backends.wide_kernel import Variant
from kernfold._pairwise.frameworks.jax import Fold
from kernfold._pairwise.problems.numerics import Numerics
from kernfold._pairwise.template import bvh

UNARY = "exp expm1 log log1p sqrt rsqrt sin cos tan asin acos atan sinh cosh tanh erf erfc abs sign floor ceiling"
UNARY += " asinh acosh atanh lgamma"


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def every_function(x, y, b):
    f, i = distances(x, y), kf.index("i") - kf.index("j")
    others = [kf.atan2(f, i), f**f, f % 3, kf.minimum(f, 2), kf.maximum(i, 1), kf.mod(i, 3), abs(i), kf.Vj(y).argmax()]
    return kf.cat(*(getattr(kf, name)(f) for name in UNARY.split()), *others).sum(over="j", where=~(i == 0))


def in_ranges(x, y, b):
    f, ranges = distances(x, y), kf.ranges_from_labels([0, 0, 1, 1, 2], [0, 1, 1, 1, 2, 2])
    return (kf.exp(-f) * kf.Vj(b)).sum("j", ranges=ranges) + f.kmin(2, ranges=ranges)


CASES = {
    "gaussian": gaussian,
    "softmax": lambda x, y, b: (-distances(x, y) / 0.1).sumsoftmaxweight(kf.Vj(b)),
    "selections": lambda x, y, b: (
        distances(x, y).kmin(2) + distances(x, y).kmin(70)[..., :2] + distances(x, y).max("j")
    ),
    "evaluate": lambda x, y, b: (distances(x, y) * kf.Vj(b)).evaluate(),
    "functions": every_function,
    "ranges": in_ranges,
}


WIDE = {"width": 100, "dtype": "float64", "framework": "JAX"}


def jobs(name, width=3, dtype="float32", framework="PyTorch", numerics=Numerics()):  # noqa: B008
    """The case's kernels, with those of its gradient."""
    with jax.enable_x64(True):
        arrays = [jnp.asarray(array, dtype) for array in normal((2, 5, width), (6, width), (6, 2))]
        traced = jax.make_jaxpr(jax.grad(lambda *a: CASES[name](*a).sum(), (0, 1, 2)))(*arrays)
    staged = (equation.params.get("staged") for equation in traced.eqns)
    problems = [each.problem for each in staged if isinstance(each, Fold)]
    assert problems
    return [Job(problem.resolved, 1, numerics, Target(framework, "cuda")) for problem in problems]


@pytest.mark.parametrize(
    ("name", "architecture", "variant"),
    [
        *((name, "sm_90", {}) for name in CASES),
        *(
            pytest.param(name, "sm_80", WIDE, marks=[pytest.mark.slow] * (name != "gaussian"))
            for name in CASES
            if name != "ranges"
        ),
        ("gaussian", "sm_100", {"numerics": Numerics(acc_dtype="float64", sum_scheme="kahan")}),
    ],
)
def test_cuda_kernels_compile(name, architecture, variant):
    need("nvrtc")
    for job in jobs(name, **variant):
        assert cuda.compile_source(Cuda().build(job, Cuda().configure(job)).source, architecture).startswith(b"\x7fELF")


@pytest.mark.parametrize(("architecture", "compiled_for"), [("sm_80", "sm_80"), ("sm_90", "sm_90a")])
def test_tensor_core_kernels_compile(architecture, compiled_for, monkeypatch):
    need("nvrtc")
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: Hardware("absent", architecture, 1, 1024, 2**30, 48 << 10, 1))
    monkeypatch.setattr(cuda, "most_shared_bytes", lambda ordinal: 99 << 10)
    job = jobs("gaussian", width=20)[1]._replace(min_width=12)
    source = Cuda().build(job, Cuda().configure(job)).source
    assert "> weighted0(" in source
    assert cuda.compile_source(source, compiled_for).startswith(b"\x7fELF")


@pytest.mark.slow
def test_tall_blocks_with_bulk_copies_compile(monkeypatch):
    need("nvrtc")
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: Hardware("absent", "sm_90", 1, 1024, 2**30, 48 << 10, 1))
    monkeypatch.setattr(cuda, "most_shared_bytes", lambda ordinal: 227 << 10)
    job = jobs("gaussian", width=200)[0]._replace(min_width=12)
    source = Cuda().build(job, Cuda().configure(job))._inner(Variant(True, True, True)).source
    assert "__launch_bounds__(256)" in source
    assert "kernfold_sum_halves" in source
    assert cuda.compile_source(source, "sm_90a").startswith(b"\x7fELF")


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "rows"), [("sm_90", 20), ("sm_90", 300), ("sm_80", 300)])
def test_searches_compile_and_fit(architecture, rows, monkeypatch):
    need("nvrtc")
    monkeypatch.setattr(cuda, "gpu", lambda ordinal: Hardware("absent", architecture, 1, 1024, 2**30, 48 << 10, 1))
    monkeypatch.setattr(cuda, "most_shared_bytes", lambda ordinal: 99 << 10)
    monkeypatch.setattr(cuda, "load", lambda code, names, architecture, shared_bytes: (code, shared_bytes))
    monkeypatch.setattr(cuda_backend, "_load", cuda_backend._load.__wrapped__)
    shapes, cosine = ((rows, 8192), (1000, 8192), (1,)), lambda x, y: 2 * kf.Vi(x).normalize().dot(kf.Vj(y).normalize())
    formula = distances if rows > 20 else cosine
    traced = jax.make_jaxpr(lambda x, y: formula(x, y).kmax(3))(
        *(jax.ShapeDtypeStruct(s, "float32") for s in shapes[:2])
    )
    (problem,) = (each.params["staged"].problem for each in traced.eqns if "staged" in each.params)
    job = Job(problem, 0, Numerics(), Target("PyTorch", "cuda"), is_search=True)
    kernel = Cuda().build(job, Cuda().configure(job))
    (((code, shared_bytes), _),) = kernel._planned(shapes, ("float32", "float32"), Sizes((), rows, 1000))
    assert code.startswith(b"\x7fELF")
    assert shared_bytes <= 99 << 10


@pytest.mark.parametrize("name", ["gaussian", "softmax"])
def test_pruned_cuda_kernels_compile(name):
    need("nvrtc")
    job = jobs(name)[0]
    kernel, how = pruned.build(Cuda(), job, Cuda().configure(job), prune=True, pairs=0)
    assert how == "always"
    assert cuda.compile_source(kernel.source, "sm_90").startswith(b"\x7fELF")


def test_the_cuda_kernels_that_build_a_bvh_compile():
    need("nvrtc")
    points = bvh.keys((2, 1), ((0, 0), (0, 1), (1, 0)), "float32", is_framed=False)
    for kernels in (points, bvh.boxes(((3, "float64"), (20, "int32")), is_new=True), bvh.homes(is_ranged=True)):
        assert cuda.compile_source(c.source(DIALECT, *kernels, large=False), "sm_90").startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("processor", "instruction"),
    [
        (cpu.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon"), r"fmla\s+v\d+\.4s"),
        (cpu.Processor("arm64-apple-darwin", "apple-m1", "+neon"), r"fmla\.4s"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), r"mulps\s+%xmm"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "haswell", "+avx"), r"vfmadd\d+ps\s+%ymm"),
        (cpu.Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f"), r"vfmadd\d+ps\s+%zmm"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_cpu_kernels_are_vector_code_on_every_processor(processor, instruction):
    for name in ("softmax", "selections", "functions"):
        job = jobs(name)[0]
        source = Llvm().build(job, {**Llvm().configure(job), "lanes": processor.vector_bytes // 4}).source
        assembly = cpu.compile_ir(source, processor, assembly=True)
        assert re.search(instruction, assembly)
        assert not re.search(r"\b_?(expf|logf|tanhf)\b", assembly)
