"""The registry, and backends from outside."""

import inspect
import json
import os
import textwrap

import jax
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, normal, python

import kernfold as kf
from kernfold._cli.main import main
from kernfold._core import plugins
from kernfold._pairwise.backends.llvm import LlvmKernel
from kernfold._pairwise.backends.reference import Reference
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.dispatch.ops import BACKENDS

registry = kf.kernel_registry
Q = normal((1, 8, 1, 4))


@pytest.fixture(autouse=True)
def _nothing_added(monkeypatch):
    monkeypatch.setattr(plugins, "BACKENDS", {})
    monkeypatch.setattr(plugins, "KERNELS", {})


def test_every_name_gives_an_operation_tied_to_its_backend():
    assert registry.validate_signatures()
    for name in registry.operations():
        kernel = registry.get_kernel(name, "reference")
        assert inspect.unwrap(kernel) is inspect.unwrap(getattr(kf, kernel.__name__))
        parameters = inspect.signature(kernel).parameters
        assert {"backend", "config"} <= parameters.keys() or list(parameters)[-1].endswith("arguments")


@pytest.mark.parametrize("order", [1, -1])
def test_backend_and_platform_go_in_either_order(order):
    kernel = registry.get_kernel("flash_attention", *[kf.Backend.REFERENCE, kf.Platform.CPU][::order])
    assert kf.explain(kernel, Q, Q, Q).kernels[0].backend is kf.Backend.REFERENCE
    assert registry.get_kernel("flash_attention", platform="cpu") is kf.attention


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: registry.get_kernel("flash"), kf.ValidationError, "flash_attention"),
        (lambda: registry.get_kernel("attention", "quick"), kf.ValidationError, "xla"),
        (lambda: registry.get_kernel("attention", "xla", "triton"), kf.ValidationError, "one backend"),
        (lambda: registry.get_kernel("attention", "hip"), kf.UnsupportedError, "no kernel for hip"),
        (lambda: registry.get_kernel("attention", "triton", "tpu"), kf.UnsupportedError, "triton on tpu"),
        (lambda: kf.register_backend("xla", kf.get_backend("llvm")), kf.ValidationError, "built-in"),
        (lambda: kf.register_backend("mine", object()), kf.ValidationError, "no backend"),
        (lambda: kf.get_backend("mine"), kf.ValidationError, "xla"),
    ],
)
def test_bad_names(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_registered_kernel_runs_only_where_it_is_named():
    @registry.register("flash_attention", "doubled", kf.Platform(jax.default_backend()))
    def doubled(q, k, v, **arguments):
        return 2 * kf.attention(q, k, v, **arguments)

    plain = kf.attention(Q, Q, Q, causal=True)
    assert registry.validate_signatures("attention")
    assert_close(registry.get_kernel("attention", "doubled")(Q, Q, Q, causal=True), 2 * plain)
    with kf.options(backend="doubled"):
        assert_close(kf.attention(Q, Q, Q, causal=True), 2 * plain)
        with pytest.raises(kf.KernfoldError, match="no doubled backend for formulas"):
            gaussian(Q[0], Q[0], Q[0])


def test_signatures_that_differ_are_listed():
    registry.register("attention", "mine", "cpu")(lambda q, v, k, *, causal=True: q)
    with pytest.raises(kf.ValidationError, match=r"takes \(q, v, k\).*has causal=True.*lacks window"):
        registry.validate_signatures()


def test_a_new_operation():
    first = registry.register("halve", "xla", "cpu")(lambda x, by=2: x / by)
    assert "halve" in registry.operations()
    assert registry.get_kernel("halve") is registry.get_kernel("halve", "cpu", "xla") is first
    with pytest.raises(kf.UnsupportedError):
        registry.get_kernel("halve", platform="tpu")
    registry.register("halve", "triton", "gpu")(lambda x, by=3: x / by)
    with pytest.raises(kf.ValidationError, match="by=3"):
        registry.validate_signatures("halve")


def test_a_backend_passes_the_rest_to_its_base():
    arrays = normal((5, 3), (6, 3), (6, 1))
    for base in ("reference", "llvm"):
        kf.register_backend("mine", kf.get_backend(base))
        with kf.options(backend="mine"):
            assert kf.explain(gaussian, *arrays).kernels[0].backend == base
            assert_close(gaussian(*arrays), exact(dense_gaussian, *arrays))


def test_a_backend_for_formulas_runs_only_where_it_is_named(monkeypatch, request):
    class Marked(Reference):
        def __init__(self, mark):
            self.mark = mark

        def configure(self, job):
            return {"mark": self.mark}

    arrays = normal((5, 3), (6, 3), (6, 1))
    monkeypatch.setitem(BACKENDS, "mine", None)
    request.addfinalizer(choice._choose.cache_clear)
    for mark in 1, 2:  # The second replaces the first.
        kf.register_backend("mine", Marked(mark))
        with kf.options(backend="mine"):
            (kernel,) = kf.explain(gaussian, *arrays).kernels
            assert (kernel.backend, kernel.config) == ("mine", {"mark": mark})
            assert_close(gaussian(*arrays), exact(dense_gaussian, *arrays))
    assert kf.explain(gaussian, *arrays).kernels[0].backend == "llvm"
    assert_close(registry.get_kernel("matmul", "mine", "cpu")(arrays[0], arrays[1].T), arrays[0] @ arrays[1].T)


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"kernfold {kf.__version__}\n"


def test_a_package_adds_a_backend_by_an_entry_point(tmp_path):
    (tmp_path / "uniform.py").write_text(
        textwrap.dedent("""
        base = "llvm"

        def attention(q, k, v, **arguments):
            return v.mean(-3, keepdims=True) + 0 * q
        """)
    )
    record = tmp_path / "uniform-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: uniform\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[kernfold.backends]\nuniform = uniform\n")
    program = """
        import sys, numpy as np, kernfold as kf
        assert "uniform" not in sys.modules
        v = np.arange(4.0).reshape(4, 1, 1)
        assert kf.kernel_registry.validate_signatures()
        print(kf.attention(v, v, v).ravel(), (kf.Vi(v[0]) + kf.Vj(v[:, 0])).sum(over="j"))
    """
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert python(program, PYTHONPATH=path, KERNFOLD_BACKEND="uniform") == "[1.5 1.5 1.5 1.5] [[6.]]"


def test_the_check_runs_each_backend_and_reports_a_wrong_one(capsys, monkeypatch):
    assert main(["diagnostics", "--check", "--json"]) == 0
    checks = json.loads(capsys.readouterr().out)["checks"]
    assert {"llvm", "xla", "reference"} <= {check["backend"] for check in checks}
    monkeypatch.setattr(LlvmKernel, "run", lambda *_: [np.ones((300, 1), "float32")])
    assert main(["diagnostics", "--check"]) == 1
    assert "on llvm: wrong" in capsys.readouterr().out
