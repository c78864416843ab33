import contextlib
import gc
import importlib.util
import os
import tempfile

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests run on every core, so a thread that spins while it waits takes time from another test.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import compile_conformance
import jax
import pytest
import quick_compiling
from attention_support import SETUPS
from conformance import called_from, pytest_collection_modifyitems, pytest_generate_tests  # noqa: F401
from emulated_cuda import cores  # noqa: F401
from hypothesis import settings
from support import BACKENDS, FRAMEWORKS, ON_REQUEST, Setup, autodiff_cases, need

from kernfold._core.runtime import triton

if os.environ.get("TESTS_UNOPTIMIZED"):
    quick_compiling.install()
jax.config.update("jax_num_cpu_devices", 8)
# Tracing makes many small objects on a deep stack. Collecting them less often and recording no stacks saves time.
gc.set_threshold(50_000)
jax.config.update("jax_traceback_in_locations_limit", 0)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # Workers inherit the folder, so they also test that processes can share it.
    if not hasattr(config, "workerinput") and not os.environ.get("KERNFOLD_CACHE_DIR"):
        folder = tempfile.TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["KERNFOLD_CACHE_DIR"] = folder.name


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        need("cuda")


@pytest.fixture(autouse=True, scope="module")
def _forget_compiled_programs():
    """JAX would keep thousands, which take gigabytes."""
    yield
    jax.clear_caches()


@pytest.fixture
def triton_kernels(monkeypatch):
    """Each Triton kernel that the test compiles, by name."""
    need("triton")
    kernels, compile_kernel = {}, triton.compile_kernel

    def record(kernel, *rest):
        kernels[kernel.name] = compile_kernel(kernel, *rest)
        return kernels[kernel.name]

    monkeypatch.setattr(triton, "compile_kernel", record)
    return kernels


@pytest.fixture
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def _cases(pairs):
    return [
        pytest.param(pair, id="-".join(pair), marks=[pytest.mark.gpu] * ("cuda" in pair or "cupy" in pair))
        for pair in pairs
    ]


@contextlib.contextmanager
def _entered(framework, backend):
    if framework in ("torch", "cupy") and not importlib.util.find_spec(framework):
        need(framework)
    with Setup(framework, backend).entered() as setup, compile_conformance.recording():
        yield setup


@pytest.fixture(params=_cases(("numpy", backend) for backend in BACKENDS))
def backend(request):
    """Every backend, on NumPy arrays."""
    with _entered(*request.param) as setup:
        yield setup


_REACHING = [(f, b) for f in FRAMEWORKS for b in BACKENDS if f != "cupy" or b not in ("llvm", *ON_REQUEST)]


@pytest.fixture(params=_cases(_REACHING))
def anywhere(request):
    """Every backend, with every framework that can reach it."""
    with _entered(*request.param) as setup:
        yield setup


@pytest.fixture(params=list(autodiff_cases("jax-llvm", "jax-xla", "torch-llvm")))
def autodiff(request):
    """Every backend under JAX, and the generated ones under PyTorch."""
    with _entered(*request.param) as setup:
        yield setup


@pytest.fixture(params=_cases([("jax", "llvm"), ("jax", "xla"), ("jax", "cuda")]))
def on_jax(request):
    with _entered(*request.param) as setup:
        yield setup


@pytest.fixture(params=_cases([("torch", "llvm"), ("torch", "cuda")]))
def on_torch(request):
    with _entered(*request.param) as setup:
        yield setup


@pytest.fixture(params=["autocast", "fewer bits"])
def coarse_products(request, on_torch):
    """PyTorch's settings under which float32 products round their operands."""
    import torch

    if request.param == "autocast":
        with torch.autocast("cuda" if on_torch.on_gpu else "cpu"):
            yield
    else:
        torch.set_float32_matmul_precision("medium")
        yield
        torch.set_float32_matmul_precision("highest")


@pytest.fixture
def setup(request):
    """A backend of attention on a device. Tests choose theirs with `attention_support.on`."""
    with SETUPS[request.param].entered() as entered:
        yield entered
