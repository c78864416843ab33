"""Named variables, options, explain, the command line, and what bad input is told."""

import json
import re
import subprocess
import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal, python

import kernfold as kf
from kernfold._core.runtime import cache

X, Y, B = normal((5, 3), (7, 3), (7, 1))
NAMED = '(kf.exp(-kf.sqdist(kf.Vi("x", 3), kf.Vj("y", 3)) / kf.Param("s")) * kf.Vj("b", 1)).sum(over="j")'


def named():
    x, y, b, s = kf.Vi("x", 3), kf.Vj("y", 3), kf.Vj("b", 1), kf.Param("s")
    return (kf.exp(-kf.sqdist(x, y) / s) * b).sum(over="j")


def chosen(**options):
    with kf.options(**options):
        return kf.explain(gaussian, X, Y, B).kernels[0]


def test_a_compiled_reduction(anywhere):
    run = kf.compile(named(), dtype="float32", sum_scheme="kahan")
    x, y, b, one = anywhere.arrays(X, Y.astype("float16"), B[:, 0], np.ones((), "float32"))
    for s in (1, np.float64(1), one, [1]):
        assert_close(run(x=x, y=y, b=b, s=s), exact(dense_gaussian, X, Y.astype("float16"), B))
    assert isinstance(named(), kf.ReductionExpr)
    assert run.names == ("x", "y", "s", "b")


def test_compile_sets_the_dtype():
    for dtype in ("float64", np.float64, np.dtype("float64"), jnp.float64, float, "double"):
        assert kf.compile(named(), dtype=dtype)(x=X, y=Y, b=B, s=1).dtype == "float64"


def test_keys_are_equal_in_other_processes_and_tell_kernels_apart():
    key = kf.compile(named()).key
    assert re.fullmatch("[0-9a-f]{64}", key)
    assert python(f"import kernfold as kf; print(kf.compile({NAMED}).key)", PYTHONHASHSEED="1") == key
    x = kf.Vj("x")
    assert kf.compile((x * 2).sum("j")).key == kf.compile((kf.Vj("z") * 3).sum("j")).key
    others = [(x * 2).sum("j"), (x * kf.constant(2)).sum("j"), (x * kf.constant(3)).sum("j"), x.min("j"), x.argmin("j")]
    keys = [kf.compile(expr).key for expr in (*others, x.kmin(2), x.kmin(3))]
    keys += [key, kf.compile(named(), dtype="float64").key, kf.compile(named(), sum_scheme="kahan").key]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize("name", ["llvm", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_new_sizes_and_numbers_compile_nothing(name, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    for n, width in ((1, 1), (100, 2.5), (20_000, np.float32(0.5)), (33, 0)):
        x = normal((n, 11))
        (kf.sqdist(kf.Vi(x[:40]), kf.Vj(x)) * width + 1).sum(over="j", backend=name)
    assert len(cache.entries()) == 1


def test_arguments_as_people_type_them():
    need("pandas")
    import pandas

    expected = exact(dense_gaussian, X, Y, B[:, 0])
    table = pandas.DataFrame(np.hstack([Y, B])).astype({0: "Float32"})
    assert_close(gaussian(X.tolist(), table[[0, 1, 2]], table[3]), expected)
    f = kf.sqdist(kf.Vi(X), kf.Vj(Y))
    assert_close(kf.exp(np.float64(-2) * f / np.array(2)) @ B[:, 0], expected)
    for backend in ("LLVM", kf.Backend.LLVM):
        np.testing.assert_array_equal(f.argkmin(np.int64(2), over="J", backend=backend), f.argkmin(2.0))


def test_a_list_is_read_when_it_is_wrapped():
    values = [1.0, 2.0]
    before = kf.Param(values)
    values[0] = 10.0
    assert (kf.Param(values) - before).evaluate().tolist() == [9, 0]


def test_options_nest_and_restore():
    with kf.options(backend="xla"):
        assert [chosen().backend, chosen(backend="reference").backend, chosen(backend=None).backend] == [
            "xla",
            "reference",
            "llvm",
        ]
        assert kf.explain(lambda: kf.Vj(Y).sum(over="j", backend="llvm")).kernels[0].backend is kf.Backend.LLVM
        seen = []
        thread = threading.Thread(target=lambda: seen.append(chosen().backend))
        thread.start()
        thread.join()
    assert [*seen, chosen().backend] == ["llvm", "llvm"]


def test_options_from_the_environment(monkeypatch):
    monkeypatch.setenv("KERNFOLD_BACKEND", "Reference")
    monkeypatch.setenv("KERNFOLD_INDEX_DTYPE", "int32")
    monkeypatch.setenv("KERNFOLD_FAST_MATH", "")
    assert [chosen().backend, chosen(backend="xla").backend] == ["reference", "xla"]
    assert kf.Vj(Y).argmin(over="j").dtype == "int32"
    monkeypatch.setenv("KERNFOLD_SUM_SCHEME", "exact")
    with pytest.raises(kf.ValidationError, match="KERNFOLD_SUM_SCHEME is 'exact'"):
        gaussian(X, Y, B)


def test_explain_reports_without_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    kernel = chosen(config={"rows": 5})
    assert (kernel.backend, kernel.rows, kernel.columns) == (kf.Backend.LLVM, 5, 7)
    assert (kernel.config["rows"], kernel.config_source, chosen().config_source) == (5, "the caller", "a heuristic")
    assert set(kernel.passed_over) == {"cuda", "hip", "opencl", "sycl", "xla", "reference"}
    assert "define void @kernfold_sum" in kernel.source
    assert "backend: llvm" in str(kf.explain(gaussian, X, Y, B))
    assert not cache.entries()


def test_explain_looks_inside_jit_and_finds_that_gradients_share_passes():
    gradient = jax.jit(jax.grad(lambda *arrays: gaussian(*arrays).sum(), (0, 1, 2)))
    for arrays in ((X, Y, B), jax.device_put((X, Y, B))):
        gradient(*arrays)
        assert [(kernel.rows, kernel.columns) for kernel in kf.explain(gradient, *arrays).kernels] == [
            (5, 7),
            (5, 7),
            (7, 5),
        ]


def f():
    return kf.sqdist(kf.Vi(X), kf.Vj(Y))


BAD_INPUT = {
    "widths 3 and 2": lambda: kf.Vi(X) - kf.Vj(Y[:, :2]),
    "have 7 and 5 rows": lambda: f() @ X,
    r"\(2,\) and \(3,\) do not broadcast": lambda: gaussian(np.zeros((2, 5, 3)), np.zeros((3, 7, 3)), B),
    "mixes NumPy and JAX": lambda: gaussian(X, jnp.asarray(Y), B),
    "'b' is missing": lambda: kf.compile(named())(x=X, y=Y, s=1),
    "'z' is unknown": lambda: kf.compile(named())(x=X, y=Y, b=B, s=1, z=1),
    "given by name": lambda: kf.compile(named())(X, Y, B, 1),
    "'y' has width 2, but was declared with 3": lambda: kf.compile(named())(x=X, y=Y[:, :2], b=B, s=1),
    "'b' is a single number": lambda: kf.compile(named())(x=X, y=Y, b=1.0, s=1),
    "two roles": lambda: kf.compile((kf.Vi("x") * kf.Vj("x")).sum(over="j")),
    "compile got a Formula": lambda: kf.compile(kf.Vi("x")),
    "k is 0": lambda: f().kmin(0),
    "the limit is 1000000": lambda: f().kmin(10**12),
    "A slice's bound is 0.5": lambda: kf.Vi(X)[0.5:2],
    "too large for any float": lambda: f() * 10**400,
    "k is 1.5": lambda: f().argkmin(1.5),
    "over is 1": lambda: f().sum(over=1),
    "no Vj variable": lambda: kf.Vi(X).sum(over="j"),
    "no Vi variable": lambda: (kf.Vj(Y) + kf.index("i")).sum(over="j"),
    "has no array": lambda: kf.exp(1).evaluate(),
    "Wrap an array": lambda: f() * Y,
    "A str cannot appear": lambda: f() + "1",
    "needs a condition": lambda: f() & (f() > 1),
    "where= needs a condition": lambda: f().sum(over="j", where=f()),
    "no truth value": lambda: 0 < f() < 1,
    "no component 3": lambda: kf.Vi(X)[3],
    "takes none": lambda: kf.Vi(X)[2:2],
    "Add over=": lambda: f().sum(where=f() > 1),
    "needs a formula of width 1": lambda: (kf.Vi(X) - kf.Vj(Y)) @ B,
    "Expected float16": lambda: kf.Vi(["a"]),
    "not an array of numbers": lambda: kf.Vi([[1], [1, 2]]),
    "masked entries": lambda: kf.Vi(np.ma.masked_less(X, 0)),
    "length of at least 1": lambda: kf.Vi(X[:, :0]),
    "the limit is 2000000000": lambda: kf.Vj(np.broadcast_to(np.float32(0), (2**31, 1))).sum(over="j"),
    "backend is 'cudnn'": lambda: f().sum(over="j", backend="cudnn"),
    "no option 'fastmath'": lambda: kf.options(fastmath=True),
    "dtype is 'int8'": lambda: kf.compile(named(), dtype="int8"),
    "lists only": lambda: chosen(device=99),
    "keys of the llvm backend": lambda: chosen(config={"size": 1}),
    "from 1 to 16": lambda: chosen(config={"rows": 0}),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(kf.ValidationError, match=message):
        BAD_INPUT[message]()


def test_other_errors():
    with pytest.raises(kf.UnsupportedError, match="real arrays only"):
        kf.compile(kf.Vi("x", 3).sum("i"))(x=X * 1j)
    with pytest.raises(kf.BackendUnavailableError, match="no pallas backend"):
        f().sum(over="j", backend="pallas")
    for value in (X, "1", f()):
        with pytest.raises(kf.ConstantConversionError):
            kf.constant(value)
    assert issubclass(kf.ValidationError, ValueError)
    assert all(issubclass(getattr(kf, name), kf.KernfoldError) for name in kf.__all__ if name.endswith("Error"))


def test_a_backend_that_is_absent_never_falls_back():
    program = """
        import kernfold as kf
        try:
            kf.Vj([1.0]).sum(over="j", backend="cuda")
        except kf.BackendUnavailableError as error:
            print(error)
    """
    assert "The cuda backend cannot run here" in python(program, CUDA_VISIBLE_DEVICES="")


def test_shared_terms_are_visited_once():
    doubled = kf.Vj(np.ones(1))
    for _ in range(200):
        doubled = doubled + doubled
    assert doubled.sum(over="j").item() == 2.0**200


def test_importing_and_using_numpy_loads_no_framework():
    program = """
        import os, sys
        before = dict(os.environ)
        import kernfold as kf
        heavy = {"jax", "torch", "cupy", "llvmlite", "cuda.bindings", "ml_dtypes"}
        print(heavy & set(sys.modules), before == os.environ)
        kf.explain(lambda: kf.Vj([1.0]).sum(over="j"))
        kf.Vj([1.0]).sum(over="j")
        print(heavy & set(sys.modules))
    """
    assert python(program).splitlines() == ["set() True", "{'llvmlite'}"]


def test_diagnostics_on_the_command_line():
    report = json.loads(subprocess.check_output([sys.executable, "-m", "kernfold", "diagnostics", "--json"]))
    assert report["backends"]["llvm"] == {"available": True, "reason": None}
    assert report["devices"][0]["platform"] == kf.devices()[0].platform == kf.Platform.CPU
    assert report["backends"]["cuda"]["available"] or report["backends"]["cuda"]["reason"]
