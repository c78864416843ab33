"""What the tests share: frameworks, tolerances, and formulas computed densely."""

import contextlib
import os
import resource
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import kernfold as kf
from kernfold._core.runtime import cuda

# The conformance suite is slow on opencl and sycl, so it takes them only if TESTS_BACKENDS names them.
ON_REQUEST = tuple(filter(None, os.environ.get("TESTS_BACKENDS", "").split(",")))
BACKENDS = ("reference", "xla", "llvm", "cuda", *ON_REQUEST)
FRAMEWORKS = ("numpy", "jax", "torch", "cupy")

# The arrays are small, so nearly all the time on a CPU goes into compiling. No rounding may be optimized away.
UNOPTIMIZED = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False


def quick_jit(function, **keywords):
    # Unoptimized code for a GPU has calls. If one returns a constant c, ptxas 12.8 to 13.5 take max(c - x, 0) for
    # max(x - c, 0).
    options = {"xla_allow_excess_precision": False} | ({} if cuda.device_count() else UNOPTIMIZED)
    return jax.jit(function, compiler_options=options, **keywords)


def autodiff_cases(*quick):
    """The setups of the fixture `autodiff`. Those of the CPU are slow, except for the `quick` ones."""
    for pair in (*(("jax", backend) for backend in BACKENDS), ("torch", "llvm"), ("torch", "cuda")):
        name = "-".join(pair)
        marks = [pytest.mark.gpu] if "cuda" in pair else [pytest.mark.slow] * (name not in quick)
        yield pytest.param(pair, id=name, marks=marks)


def quick_on(*quick):
    """Choose a test's quick setups. Derivatives are formed before a backend sees them, so a few setups show most."""
    return pytest.mark.parametrize("autodiff", list(autodiff_cases(*quick)), indirect=True)


def on_generated(*quick):
    """As `quick_on`, without the setups of `reference` and `xla`, for a test that compiles many kernels."""
    cases = [case for case in autodiff_cases(*quick) if case.values[0][1] in ("llvm", "cuda")]
    return pytest.mark.parametrize("autodiff", cases, indirect=True)


def need(name):
    """Skip a test for want of `name`, unless the run has promised to provide it."""
    if name in ("cuda", "opencl", "sycl"):
        reason = kf.diagnostics()["backends"][name]["reason"]
    elif name == "nvrtc":
        reason = cuda.why_no_compiler()
    elif name in ("pallas", "triton"):
        from kernfold._attention.dispatch.ops import DENSE

        reason = DENSE.backends[name].why_unavailable()
    else:
        try:
            __import__(name)
            reason = None
        except ImportError:
            reason = f"{name} is not installed"
    if reason:
        unavailable(name, reason)


def unavailable(name, reason):
    if name in os.environ.get("TESTS_REQUIRE", "").split(","):
        pytest.fail(f"TESTS_REQUIRE names {name}, but: {reason}")
    pytest.skip(reason)


def normal(*shapes, seed=0, dtype="float32"):
    rng = np.random.default_rng(seed)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    return arrays if len(arrays) > 1 else arrays[0]


def host(array):
    """Any framework's array, as NumPy's."""
    if isinstance(array, tuple | list):
        return [host(each) for each in array]
    if type(array).__module__.startswith("torch"):
        wide = str(array.dtype) == "torch.bfloat16"
        return (array.float() if wide else array).numpy(force=True)
    return array.get() if type(array).__module__.startswith("cupy") else np.asarray(array)


def assert_close(actual, expected, dtype="float32", slack=1):
    """Equal NaNs and infinities, and otherwise a few rounding errors of the largest entry."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected)
        for each, other in zip(actual, expected, strict=True):
            assert_close(each, other, dtype, slack)
        return
    actual, expected = host(actual).astype("float64"), np.asarray(expected, "float64")
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    rounding = {"float16": 1, "bfloat16": 1, "float32": 16, "float64": 64}[dtype]
    epsilon = float(ml_dtypes.finfo(getattr(ml_dtypes, dtype, dtype)).eps)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=slack * rounding * epsilon * scale)


@contextlib.contextmanager
def in_float64():
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        yield


def exact(function, *arrays):
    """A dense jax.numpy function, in float64."""
    with in_float64():
        return jax.tree.map(np.asarray, function(*(jnp.asarray(array, "float64") for array in arrays)))


def rows(x):
    return x[..., :, None, :]


def columns(y):
    return y[..., None, :, :]


def sqdist(x, y):
    return ((rows(x) - columns(y)) ** 2).sum(-1, keepdims=True)


def gaussian(x, y, b):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(y))) @ b


@jax.jit
def dense_gaussian(x, y, b):
    return jnp.exp(-sqdist(x, y))[..., 0] @ b


def python(program, seconds=300, **environment):
    """Run a program in a new interpreter, and return what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=seconds)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@contextlib.contextmanager
def full_disk():
    """No file can grow past a few bytes. A module imported meanwhile would leave damaged bytecode for later runs."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with mock.patch.object(sys, "dont_write_bytecode", True):
        resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Setup:
    """A framework and a backend, with the arrays on that backend's device."""

    def __init__(self, framework, backend):
        self.framework, self.backend = framework, backend
        self.on_gpu = backend == "cuda" or framework == "cupy"

    @contextlib.contextmanager
    def entered(self):
        device = jax.devices("cuda" if self.on_gpu and self.framework == "jax" else "cpu")[0]
        with kf.options(backend=self.backend), jax.default_device(device):
            yield self

    def allowing(self, dtype):
        return jax.enable_x64(dtype == "float64" and self.framework == "jax")

    def array(self, array):
        if self.framework == "torch":
            import torch

            if array.dtype == ml_dtypes.bfloat16:
                return self.array(array.astype("float32")).bfloat16()
            return torch.tensor(array, device="cuda" if self.on_gpu else "cpu")
        if self.framework == "cupy":
            import cupy

            return cupy.asarray(array)
        return jnp.asarray(array) if self.framework == "jax" else array

    def arrays(self, *arrays):
        return [self.array(array) for array in arrays]

    @property
    def func(self):
        """The framework's function transformations."""
        if self.framework == "jax":
            return jax
        import torch

        return torch.func

    def pullback(self, function, arrays, cotangent):
        out, pull = self.func.vjp(function, *self.arrays(*arrays))
        return out, pull(self.array(cotangent))

    def check_derivatives(self, function, dense, *arrays, slack=1):
        """The value, its gradients and one forward derivative, against JAX's autodiff of `dense` in float64."""
        dtype = arrays[0].dtype.name
        cotangent = normal(jax.eval_shape(dense, *arrays).shape, seed=1, dtype=dtype)
        tangents = [normal(array.shape, seed=2 + at, dtype=dtype) for at, array in enumerate(arrays)]

        def expected(cotangent, *both):
            value, pull = jax.vjp(dense, *both[: len(arrays)])
            return value, pull(cotangent), jax.jvp(dense, both[: len(arrays)], both[len(arrays) :])[1]

        value, gradients, change = exact(quick_jit(expected), cotangent, *arrays, *tangents)
        with self.allowing(dtype):
            assert_close(self.pullback(function, arrays, cotangent), (value, gradients), dtype, slack)
            forward = self.func.jvp(function, tuple(self.arrays(*arrays)), tuple(self.arrays(*tangents)))
            assert_close(forward[1], change, dtype, slack)
