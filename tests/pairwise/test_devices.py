"""OpenCL and SYCL on the CPU, pyopencl's arrays, the device option, and the check on first use.

`TESTS_BACKENDS=opencl,sycl` gives these two backends the whole conformance suite.
"""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from support import Setup, assert_close, dense_gaussian, exact, gaussian, need, normal, python, sqdist

import kernfold as kf
from kernfold._core.dispatch import first_use
from kernfold._core.dispatch.backend import Site
from kernfold._core.runtime import cuda, opencl
from kernfold._pairwise.backends import opencl as opencl_backend
from kernfold._pairwise.dispatch import choice, probe
from kernfold._pairwise.dispatch.ops import FORMULA

X, Y, B = DATA = normal((70, 3), (300, 3), (300, 2))
DENSE = sqdist(X.astype("float64"), Y)
BOTH = ["opencl", pytest.param("sycl", marks=pytest.mark.slow)]


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


@pytest.fixture
def name(request):
    need(request.param)
    return request.param


@pytest.fixture
def fresh_choices():
    def forget():
        choice._choose.cache_clear()
        choice._build.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def pretend(monkeypatch, fresh_choices):
    """Change what the OpenCL driver says of its device."""
    need("opencl")
    real = opencl.hardware(0)
    return lambda **facts: monkeypatch.setattr(opencl, "hardware", lambda ordinal: real._replace(**facts))


@pytest.fixture(scope="module")
def put():
    """Copy arrays to a context of the user's, whose queue keeps no order."""
    need("opencl")
    import pyopencl as cl
    import pyopencl.array

    context = cl.Context(opencl._devices()[:1])
    queue = cl.CommandQueue(context, properties=cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE)
    yield lambda array, queue=queue: pyopencl.array.to_device(queue, array)
    queue.finish()


@pytest.mark.parametrize("name", BOTH, indirect=True)
def test_every_kind_of_fold_agrees_with_the_reference(name):
    assert FORMULA.probe.discrepancy(FORMULA, name, Site()) is None


def with_index(values, indices):
    return values * (1 + indices % 3)


# (fused, dense), of a formula f and weights b. In the dense one, `kept` says which pairs are in the ranges.
REDUCTIONS = {
    "logsumexp": (
        lambda f, b, **ranges: f.logsumexp(weight=b * b, **ranges),
        lambda f, b, kept: jnp.log((jnp.exp(f) * b * b * kept).sum(1)),
    ),
    "sum": (lambda f, b, **ranges: (f * b).sum("j", **ranges), lambda f, b, kept: (f * b * kept).sum(1)),
    "softmax": (
        lambda f, b, **ranges: f.sumsoftmaxweight(b, **ranges),
        lambda f, b, kept: (jax.nn.softmax(f, 1, where=kept) * b).sum(1),
    ),
    "min": (
        lambda f, b, **ranges: with_index(*f.min_argmin(**ranges)),
        lambda f, b, kept: least(jnp.where(kept, f, jnp.inf), 1),
    ),
    "max": (
        lambda f, b, **ranges: with_index(*f.max_argmax(**ranges)),
        lambda f, b, kept: -least(jnp.where(kept, -f, jnp.inf), 1),
    ),
    "kmin": (
        lambda f, b, **ranges: with_index(*f.kmin_argkmin(3, **ranges)),
        lambda f, b, kept: least(jnp.where(kept, f, jnp.inf), 3),
    ),
}


def least(f, k):
    indices = f[..., 0].argsort()[:, :k]
    return with_index(jnp.take_along_axis(f[..., 0], indices, 1), indices)


@pytest.mark.parametrize(
    "reduction", [pytest.param(each, marks=[pytest.mark.slow] * (each != "logsumexp")) for each in REDUCTIONS]
)
@pytest.mark.parametrize("name", BOTH, indirect=True)
def test_gradients_with_ranges_under_jit(name, reduction):
    labels = np.arange(70) // 30, np.arange(300) // 100
    ranges, kept = kf.ranges_from_labels(*labels), (labels[0][:, None] == labels[1])[..., None]
    fused, dense = REDUCTIONS[reduction]

    def with_gradients(function):
        def both(*arrays):
            value, pull = jax.vjp(function, *arrays)
            return value, pull(jnp.ones_like(value))

        return jax.jit(both)

    with Setup("jax", name).entered():
        found = with_gradients(lambda x, y, b: fused(-distances(x, y), kf.Vj(b), ranges=ranges))(*DATA)
    assert_close(found, exact(with_gradients(lambda x, y, b: dense(-sqdist(x, y), b, kept)), *DATA))


@pytest.mark.parametrize("name", BOTH, indirect=True)
def test_the_device_option_chooses_the_backend(name):
    device = next(each for each in kf.devices() if each.backend == name)
    assert min(device.compute_units, device.max_work_group_size, device.global_memory, device.local_memory) > 0
    assert kf.explain(gaussian, *DATA).kernels[0].backend == "llvm"
    with kf.options(device=device):
        assert kf.explain(gaussian, *DATA).kernels[0].backend == name
        assert_close(gaussian(*DATA), exact(dense_gaussian, *DATA))
        a, b = normal((300, 20), (20, 30))
        assert_close(kf.matmul(a, b), a.astype("float64") @ b)
        with pytest.raises(kf.UnsupportedError, match=f"device option .* {name}"):
            distances(X, Y).sum(over="j", backend="llvm")
    with pytest.raises(kf.ValidationError, match="lists only"), kf.options(device=len(kf.devices())):
        gaussian(*DATA)


@pytest.mark.slow
def test_the_kernels_of_a_gpu_are_right_and_are_checked_first(pretend, monkeypatch):
    """A GPU's dialect and tiling, run by the driver that is here."""
    pretend(is_cpu=False, name="a GPU")
    monkeypatch.setattr(first_use, "_verdicts", {})
    with kf.options(backend="opencl", config={"rows": 2, "columns": 2}):
        assert "__builtin" not in kf.explain(gaussian, *DATA).kernels[0].source
        assert not opencl_backend.Opencl().has_run_here(probe.job(0))
        assert_close(kf.exp(distances(X, Y) * -1.0) @ B, exact(dense_gaussian, *DATA))
    assert first_use._verdicts == {("formula", "opencl", "cpu", 0): None}


@pytest.mark.slow
def test_the_kernels_are_right_when_pocl_optimizes_them():
    """The other tests turn its optimizer off, if XLA's is."""
    need("opencl")
    program = """
        from kernfold._core.dispatch.backend import Site
        from kernfold._pairwise.dispatch.ops import FORMULA
        print(FORMULA.probe.discrepancy(FORMULA, "opencl", Site()))
    """
    assert python(program, POCL_EXTRA_BUILD_FLAGS="", POCL_WORK_GROUP_METHOD="loopvec") == "None"


def test_the_check_compiles_for_other_nvidia_gpus():
    need("nvrtc")
    backend, job = FORMULA.backends["cuda"], probe.job(0)
    assert cuda.compile_source(backend.build(job, backend.configure(job)).source, "sm_80").startswith(b"\x7fELF")


def test_what_a_device_lacks_is_refused(pretend, put):
    pretend(has_float64=False, argument_bytes=256)
    with kf.options(backend="opencl"):
        with pytest.raises(kf.UnsupportedError, match="has no float64"):
            gaussian(X.astype("float64"), Y, B)
        with pytest.raises(kf.UnsupportedError, match="has no float64"), kf.options(acc_dtype="float64"):
            gaussian(*DATA)
        with pytest.raises(kf.UnsupportedError, match="30 arrays need 320 bytes"):
            kf.cat([kf.Vj(Y + number) for number in range(30)]).sum(over="j")


def test_a_missing_driver_or_package_says_what_to_install(tmp_path):
    need("opencl")
    program = """
        import sys, kernfold as kf
        sys.modules["dpctl"] = None
        for backend in "opencl", "sycl":
            try:
                kf.Vj([1.0]).sum(over="j", backend=backend)
            except kf.BackendUnavailableError as error:
                print(error)
    """
    driver, package = python(program, OCL_ICD_VENDORS=str(tmp_path), OCL_ICD_FILENAMES="").splitlines()
    assert "apt install pocl-opencl-icd" in driver and 'pip install ".[sycl]"' in package


def test_a_forked_child_is_told_and_does_not_hang():
    need("opencl")
    program = """
        import os, kernfold as kf
        device = next(each for each in kf.devices() if each.backend == "opencl")
        count = kf.options(device=device)(lambda: kf.Vj([1.0]).sum(over="j"))
        kf.explain(count)
        if os.fork() == 0:
            try:
                count()
            except kf.BackendUnavailableError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """
    assert "forked" in python(program)


def test_threads_share_a_kernel():
    need("opencl")
    call = kf.options(backend="opencl")(lambda scale: gaussian(X, Y, B * scale))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = np.stack(list(pool.map(call, range(40))))
    assert_close(results, np.arange(40)[:, None, None] * exact(dense_gaussian, *DATA))


def test_pyopencl_arrays_chain_without_copies(put, monkeypatch):
    import pyopencl as cl

    x, y, b = map(put, DATA)
    with monkeypatch.context() as patch:
        patch.setattr(cl.array.Array, "get", None)
        assert kf.explain(gaussian, x, y, b).kernels[0].backend == "opencl"
        moved = kf.sigmoid(kf.Vi(x) * kf.Vi(x) - 1).evaluate()
        result = gaussian(moved, y, b)
    assert (type(result), result.queue, result.dtype) == (type(x), x.queue, x.dtype)
    assert_close(result.get(), exact(dense_gaussian, scipy.special.expit(X * X - 1), Y, B))


def test_pyopencl_arrays_are_multiplied(put):
    x, y = put(X), put(Y)
    assert_close(kf.matmul(x, y.T).get(), X.astype("float64") @ Y.T)
    a, b = normal((300, 20), (20, 30))
    assert_close(kf.matmul(put(a), put(b)).get(), a.astype("float64") @ b)
    assert_close(kf.matmul(x, y[7]).get(), X.astype("float64") @ Y[7])
    assert_close(kf.matmul(x[7], y.T).get(), Y.astype("float64") @ X[7])


def test_kernels_wait_for_the_events_of_pyopencl_arrays(put):
    import pyopencl as cl

    x, y, late = put(X), put(Y), put(np.zeros_like(B))
    gaussian(x, y, late).get()
    gate = cl.UserEvent(x.context)
    late.add_event(cl.enqueue_copy(cl.CommandQueue(x.context), late.data, B, wait_for=[gate], is_blocking=False))
    result = gaussian(x, y, late)
    gate.set_status(cl.command_execution_status.COMPLETE)
    assert_close(result.get(), exact(dense_gaussian, *DATA))


def test_views_and_dtypes_of_pyopencl_arrays(put):
    x, y, b = put(X), put(Y), put(B)
    assert_close(gaussian(x[5:], y[::-2], b[::2, 1]).get(), exact(dense_gaussian, X[5:], Y[::-2], B[::2, 1]))
    halves, counts = [array.astype("float16") for array in (X, Y)], np.arange(600, dtype="int16").reshape(300, 2)
    result = gaussian(*map(put, halves), put(counts))
    assert result.dtype == "float16"
    assert_close(result.get(), exact(dense_gaussian, *halves, counts), "float16")
    assert not gaussian(x, y[:0], b[:0]).get().any()
    assert gaussian(x[:0], y, b).shape == (0, 2)


@pytest.mark.slow
def test_other_results_of_pyopencl_arrays(put):
    x, y = kf.Vi(put(X)), kf.Vj(put(Y))
    np.testing.assert_array_equal((x < y).evaluate().get(), X[:, None] < Y, strict=True)
    assert_close((x - y).kmin(2).get(), np.sort(X[:, None] - Y, 1)[:, :2])
    waves = kf.exp1j(x[0] * y[0]).sum(over="j").get()[:, 0]
    phases = X[:, :1].astype("float64") * Y[:, 0]
    assert_close([waves.real, waves.imag], [np.cos(phases).sum(1), np.sin(phases).sum(1)])
    ranges = kf.ranges_from_labels(put(np.arange(70) // 35), put(np.arange(300) // 150))
    expected = np.concatenate([DENSE[:35, :150].sum(1), DENSE[35:, 150:].sum(1)])
    assert_close(kf.sqdist(x, y).sum(over="j", ranges=ranges).get(), expected)
    assert_close(kf.sqdist(x, y).min(over="j", backend="reference").get(), DENSE.min(1))


def test_bad_pyopencl_input_is_named(put):
    import pyopencl as cl

    x, elsewhere = put(X), cl.Context(opencl._devices()[:1])
    with pytest.raises(kf.ValidationError, match="different devices"):
        distances(x, put(Y, cl.CommandQueue(elsewhere))).sum(over="j")
    with pytest.raises(kf.ValidationError, match="mixes PyOpenCL and NumPy"):
        distances(x, Y).sum(over="j")
    with pytest.raises(kf.ValidationError, match="has no queue"):
        distances(x, x.with_queue(None)).sum(over="j")
    with pytest.raises(kf.UnsupportedError, match="pass NumPy arrays"):
        kf.exp(-distances(x, x)).solve(x, alpha=1.0)
    with pytest.raises(kf.UnsupportedError, match="opencl platform"):
        distances(x, x).sum(over="j", backend="llvm")
