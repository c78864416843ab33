"""The drop-in for PyKeOps."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kernfold.compat.pykeops.numpy import Genred, KernelSolve, LazyTensor, Pm, Vi, Vj, generic_argkmin
from kernfold.compat.pykeops.numpy.cluster import cluster_ranges, from_matrix
from support import assert_close, normal, sqdist, unavailable

import kernfold as kf
from kernfold.compat.pykeops import install

X, Y, B = normal((5, 2), (7, 2), (7, 2), dtype="float64")
DISTANCES = sqdist(X, Y)[..., 0]
ALIASES = ["x = Vi(2)", "y = Vj(2)"]


@pytest.fixture(autouse=True)
def without_compiling():
    with kf.options(backend="reference"):
        yield


@pytest.mark.slow
def test_geomloss_gpytorch_and_the_tests_that_pykeops_ships():
    for name in ("torch", "pykeops", "geomloss", "gpytorch"):
        if not importlib.util.find_spec(name):
            unavailable(name, f"{name} is not installed")
    program = Path(__file__).with_name("pykeops_users.py")
    done = subprocess.run([sys.executable, program], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_install_refuses_to_replace_pykeops_itself(monkeypatch):
    monkeypatch.setitem(sys.modules, "pykeops", np)
    with pytest.raises(kf.UnsupportedError, match="already imported"):
        install()


def test_shapes_conditions_and_missing_axes():
    x, y = LazyTensor(np.stack([X, X])[:, :, None]), LazyTensor(Y[None])
    near = x.sqdist(y) < 2
    assert (near.shape, near._shape, near.T.shape, (x | y).dim(), x[:, :, :, 1:].ndim) == (
        (2, 5, 7),
        (2, 5, 7, 1),
        (2, 7, 5),
        4,
        1,
    )
    assert near.sum(dim=2).dtype == "float64"
    assert_close(near.sum(dim=1)[1, :, 0], (DISTANCES < 2).sum(0))
    assert_close((LazyTensor(X[:1, None]).sqdist(y) @ B), DISTANCES[:1] @ B)
    assert_close(Vi(X).sqdist(LazyTensor(Y[None, :1])) @ B[:1, 0], DISTANCES[:, 0] * B[0, 0])
    assert_close(Genred("x", ALIASES, axis=1)(X, Y), 7 * X)


def test_symbolic_variables_ranges_and_out():
    keep, rows, columns = np.eye(2, dtype=bool), np.array([0, 0, 1, 1, 1]), np.array([0] * 4 + [1] * 3)
    distances = Vi(0, 2).sqdist(Vj(Y)) * Pm(1, 1)
    distances.ranges = from_matrix(cluster_ranges(rows), cluster_ranges(columns), keep)
    out = np.empty((7, 1))
    assert distances.t().sum(axis=1)(X, np.array([3.0]), out=out) is out
    assert_close(out[:, 0], 3 * (DISTANCES * keep[rows][:, columns]).sum(0))
    nearest = generic_argkmin("SqDist(x, y)", "a = Vi(3)", *ALIASES)(X, Y)
    np.testing.assert_array_equal([nearest, Vi(X).sqdist(Vj(Y)).argKmin(K=3, dim=1)], [DISTANCES.argsort()[:, :3]] * 2)


def test_solves():
    right, kernel = np.linalg.solve(np.exp(-sqdist(Y, Y)[..., 0]) + np.eye(7), B), (-Vi(Y).sqdist(Vj(Y))).exp()
    options, unknown = {"alpha": 1.0, "eps": 1e-15}, Vj(0, 2)
    found = [
        kernel.solve(B, **options),
        kernel.solve(Vi(0, 2), **options)(B),
        (kernel * unknown).solve(Vi(B), var=unknown, **options),
        KernelSolve("Exp(-SqDist(x,y)) * b", [*ALIASES, "b = Vj(2)"], "b", axis=1)(Y, Y, B, **options),
    ]
    assert_close(found, [right] * 4, "float64")


@pytest.mark.parametrize(
    ("formula", "dense"),
    [
        ("\n  (x | y) * IntInv(2)\n - y**2 + (x < -1)", lambda x, y: (x * y).sum(-1)[..., None] / 2 - y**2 + (x < -1)),
        ("ElemT(WeightedSqDist(y, x, Vj(1, 2)), 2, 1)", lambda x, y: (y * (x - y) ** 2).sum(-1)[..., None] * [0, 1]),
        ("ComplexMult(x, Conj(y))", lambda x, y: (x.view(complex) * y.view(complex).conj()).view(float)),
    ],
)
def test_strings(formula, dense):
    assert_close(Genred(formula, ALIASES, axis=1)(X, Y), dense(X[:, None], Y).sum(1), "float64")


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("Exp(x + y", "position 3: .* never closed"),
        ("  x + * y", "position 6"),
        ("x + z", "position 4: 'z' is not among the aliases"),
        ("x * print(1)", "position 4: there is no function 'print'"),
        ("x + x.dim", "position 4: only aliases"),
        ("x + 'y'", "position 4: only aliases"),
        ("y * Exp(x, y)", "position 4"),
        ("Concat(x, y) + x", "position 0: .* widths 4 and 2"),
        ("x * IntInv(0)", "position 4"),
        ("x # y", "position 2"),
        ("", "position 0"),
        ("-" * 5000 + "x", "too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_malformed_string_is_refused_with_its_position(formula, words):
    with pytest.raises(kf.ValidationError, match=words):
        Genred(formula, ALIASES)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda: Genred("x", ["x = Vk(2)"]), "alias"),
        (lambda: Genred("x", [f"x = Vi({'9' * 5000})"]), "alias"),
        (lambda: Genred("x + y", ALIASES)(X), "Got 1 arrays"),
        (lambda: Genred("x + y", ALIASES, "Mean"), "reduction_op"),
        (lambda: Genred("x + y", ALIASES, "SumSoftMaxWeight"), "needs a weight"),
        (lambda: LazyTensor(X), "axis=0"),
        (lambda: Vi(X) + Vi(Y), "different ni"),
        (lambda: (Vi(X) + Vj(Y)).sum(axis=3), "axis is 3"),
        (lambda: (Vi(X) + Vj(Y)).sum(axis=1, scheme="kahan"), "Unknown keyword"),
    ],
)
def test_other_errors(use, words):
    with pytest.raises(kf.KernfoldError, match=words):
        use()
