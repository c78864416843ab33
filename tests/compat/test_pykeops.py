"""The drop-in for PyKeOps."""

import ast
import copy
import importlib.machinery
import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from kernfold.compat.pykeops.numpy import Genred, KernelSolve, LazyTensor, Pm, Vi, Vj, generic_argkmin
from kernfold.compat.pykeops.numpy.cluster import cluster_ranges, from_matrix
from support import assert_close, need, normal, sqdist, unavailable

import kernfold as kf
from kernfold.compat.pykeops import _strings, install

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


@pytest.fixture
def pykeops():
    before = set(sys.modules)
    install()
    yield sys.modules["pykeops"]
    for name in sys.modules.keys() - before:
        if name.partition(".")[0] in ("pykeops", "keopscore"):
            del sys.modules[name]


def source_of(package, path):
    """PyKeOps is read and not imported, which would look for a compiler."""
    if not (found := importlib.machinery.PathFinder.find_spec(package)):
        unavailable("pykeops", "pykeops is not installed")
    path = Path(found.origin).parent / path.replace(".", "/")
    return ast.parse((path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_text()).body


def public_names(statements, imported=False):
    names = set()
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign):
            names |= {target.id for target in node.targets if isinstance(target, ast.Name)}
        elif isinstance(node, ast.If) and "__main__" not in ast.unparse(node.test):
            names |= public_names(node.body, imported)
        elif isinstance(node, ast.ImportFrom) and imported:
            names |= {alias.asname or alias.name for alias in node.names}
    return {name for name in names if name[0] != "_" or (name.endswith("__") and name != "__all__")}


# PyKeOps's machinery for assembling strings and compiling them.
MACHINERY = """
fixvariables get_tools init join promote separate_kwargs tools numpytools torchtools __min__ __max__ compile_jit_binary
keops_get_build_folder keops_io pykeops_base pykeops_cpp_name pykeops_cuda pykeops_nvrtc_name pykeops_openmp
pykeopsconfig python_includes torch_version_required GenredAutograd GenredAutograd_base GenredAutograd_fun
Genred_parameters KernelSolveAutograd check_AD_supported set_device Diff_WithSavedForward Grad_WithSavedForward
"""
PACKAGES = ["", "numpy", "torch", "numpy.cluster", "torch.cluster"]
MODULES = "cluster.grid_cluster cluster.matrix cluster.utils generic.generic_ops generic.generic_red operations utils"


def test_every_public_name_of_pykeops_is_here(pykeops):
    modules = [f"{side}.{name}" for side in ("numpy", "torch") for name in (*MODULES.split(), "lazytensor.LazyTensor")]
    missing = set()
    for name in (*PACKAGES, "config", "common.gpu_utils", *modules):
        module = importlib.import_module(f"pykeops.{name}".rstrip("."))
        names = public_names(source_of("pykeops", name), imported=name in PACKAGES)
        missing |= {each for each in names if not hasattr(module, each)}
    classes = [node for node in source_of("pykeops", "common.lazy_tensor") if isinstance(node, ast.ClassDef)]
    members = public_names(classes[0].body) | public_names(classes[1].body)
    assert {"unary", "__call__", "argKmin", "conj"} <= members
    missing |= members - set(dir(Vi(X)))
    for group in ("maths", "complex", "autodiff"):
        missing |= public_names(source_of("keopscore", f"formulas.{group}"), True) - _strings._FUNCTIONS.keys()
    assert missing == set(MACHINERY.split())


def test_methods_take_the_keywords_of_pykeops_in_any_order():
    x, y = Vi(abs(X)), Vj(Y)
    arguments = {
        "clamp": (y, y + 1),
        "ifelse": (y, 2),
        "mod": (2, 1),
        "extract": (0, 1),
        "bspline": (y[0], 0),
        "weightedsqdist": (y, [1.0, 2.0]),
        "softdtw_sqdist": (y, 0.5),
        "grad": (x, y),
        "diff": (x, y),
        "keops_tensordot": (y, (1, 2), (2, 1), (1,), (0,)),
        "keops_kron": (y, [1, 2], [2, 1]),
    }
    (tensor, _) = [node for node in source_of("pykeops", "common.lazy_tensor") if isinstance(node, ast.ClassDef)]
    names = {node.name: node.args.args[1:] for node in tensor.body if isinstance(node, ast.FunctionDef)}
    for name, args in arguments.items():
        keywords = {each.arg: value for each, value in reversed(list(zip(names[name], args, strict=True)))}
        assert_close(getattr(x, name)(**keywords).sum(dim=1), getattr(x, name)(*args).sum(dim=1), "float64")


def test_the_checks_of_the_installation(pykeops, capsys):
    pykeops.test_numpy_bindings()
    assert capsys.readouterr().out == "pyKeOps with numpy bindings is working!\n"
    need("torch")
    pykeops.test_torch_bindings()
    assert "torch bindings is working" in capsys.readouterr().out


def test_the_dense_helpers(pykeops):
    utils, q = pykeops.numpy.utils, normal((5, 2), seed=3, dtype="float64")
    x, kernel = Vi(X), np.exp(-sqdist(Y, Y)[..., 0]) + np.eye(7)
    slope = ((-x.sqdist(Vj(Y))).exp() * Vj(B)).grad(x, Vi(q)).sum(dim=1)
    assert_close(utils.chain_rules(q, X, Y, utils.grad_np_kernel(X, Y, 1, "gaussian"), B), slope, "float64")
    found = pykeops.common.operations.ConjugateGradientSolver("numpy", lambda a: kernel @ a, B, 1e-15)
    assert_close(found, np.linalg.solve(kernel, B), "float64")


BY_NAME = {
    "unary": (lambda x, y: (x / 9).unary("Acos") + y, lambda x, y: np.arccos(x / 9) + y),
    "one argument": (lambda x, y: (x - y).unary("Pow", opt_arg=3), lambda x, y: (x - y) ** 3),
    "two arguments": (lambda x, y: (x - y).unary("Extract", 1, 1, 1), lambda x, y: (x - y)[..., 1:]),
    "binary": (lambda x, y: x.binary(y, "Atan2", rversion=True), lambda x, y: np.arctan2(y, x)),
    "operators": (lambda x, y: x.binary(y, "<", is_operator=True).subop(2, rversion=True), lambda x, y: 2 - (x < y)),
    "text": (
        lambda x, y: x.binary(y, "TensorDot", opt_arg="[2], [2], [0], [0]") + 0 * x,
        lambda x, y: (x * y) @ np.ones((2, 2)),
    ),
    "in the middle": (lambda x, y: (x * x).binary(y, "Grad", opt_arg=x, opt_pos="middle"), lambda x, y: 2 * x * y),
    "ternary": (lambda x, y: x.ternary(y, 3, "IfElse"), lambda x, y: np.where(x >= 0, y, 3)),
    "complex": (lambda x, y: (x + 1j * y).unary("ComplexExp").imag, lambda x, y: np.exp(x) * np.sin(y)),
    "complex pairs": (lambda x, y: (x * x + 1j * x).grad(x, y + 2j), lambda x, y: 2 * x * y + 2),
    "a trace": (lambda x, y: (x * y * Vj(0, 2)).trace_operator(Vj(0, 2)), lambda x, y: (x * y) @ np.ones((2, 1))),
}


@pytest.mark.parametrize("name", BY_NAME)
def test_operations_by_name(name):
    ours, dense = BY_NAME[name]
    assert_close(ours(Vi(X), Vj(Y)).sum(dim=1), dense(X[:, None], Y).sum(1), "float64")


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_reductions_that_wait_are_tensors_and_can_be_copied(clone):
    waiting, kernel = Vi(0, 2).sqdist(Vj(Y)).sum(dim=1), (-Vi(Y).sqdist(Vj(Y))).exp()
    assert isinstance(waiting, LazyTensor)
    assert (waiting.reduction_op, waiting.axis) == ("Sum", 1)
    sums = [
        clone(waiting)(X),
        clone(Vi(X).sqdist(Vj(Y))).sum(dim=1),
        clone(Vi(X).sqdist(Vj(Y)).sum(dim=1, call=False))(),
        clone(Genred("SqDist(x, y)", ALIASES, axis=1))(X, Y),
    ]
    assert_close(sums, [DISTANCES.sum(1, keepdims=True)] * 4, "float64")
    found = clone(kernel.solve(Vi(0, 2), alpha=1.0))(B, eps=1e-15)
    assert_close(found, np.linalg.solve(np.exp(-sqdist(Y, Y)[..., 0]) + np.eye(7), B), "float64")


def test_the_raw_results_of_a_softmax():
    greatest = (-DISTANCES).max(1, keepdims=True)
    right = np.hstack([greatest, np.exp(-DISTANCES - greatest) @ B])
    routine = Genred("-SqDist(x, y)", [*ALIASES, "b = Vj(2)"], "Max_SumShiftExpWeight", 1, formula2="b")
    lazy = (-Vi(X).sqdist(Vj(Y))).reduction("Max_SumShiftExpWeight", Vj(B), axis=1)
    assert_close([routine(X, Y, B), lazy], [right] * 2, "float64")


def test_a_batch_of_weights_that_has_the_shape_of_a_matrix():
    x, y, weights = np.stack([X, 2 * X]), np.stack([Y, Y]), B[:2]
    right = ((x[:, :, None] - y[:, None]) ** 2 * weights[:, None, None]).sum((2, 3))[..., None]
    routine = Genred("WeightedSqDist(w, x, y)", [*ALIASES, "w = Pm(2)"], axis=1)
    lazy = LazyTensor(x[:, :, None]).weightedsqdist(LazyTensor(y[:, None]), LazyTensor(weights[:, None, None]))
    assert_close([routine(x, y, weights), lazy.sum(dim=2)], [right] * 2, "float64")
    assert_close(routine(X, Y, weights[:1]), right[0], "float64")
    with pytest.raises(kf.ValidationError, match="more batch axes than the points"):
        routine(X, Y, weights)
    with pytest.raises(kf.ValidationError, match="matrix or a batch"):
        Vi(X).weightedsqdist(Vj(Y), Pm(weights)).sum(dim=2)


def test_integers_stay_exact():
    t, ones = 2**60 + 10 * np.arange(4)[:, None], np.ones((4, 1), "float32")
    aliases = ["s = Vi(1)", "t = Vj(1)"]
    for nearest in (abs(Vi(t) - Vj(t)).argmin(dim=1), Genred("Abs(s - t)", aliases, "ArgMin", 1)(t, t)):
        assert nearest[:, 0].tolist() == [0, 1, 2, 3]
    assert ((Vi(t) == Vj(t)) @ ones).tolist() == ones.tolist()
    assert Vi(t).binary(2**60, "-", is_operator=True).sum(dim=1)[:, 0].tolist() == [0, 10, 20, 30]
    assert (Vi(t) - Pm([2**60 + 1])).sum(dim=1)[:, 0].tolist() == [-1, 9, 19, 29]
    assert Genred(f"Mod(s - {2**60 + 1}, 7, 0)", aliases[:1], axis=1)(t)[:, 0].tolist() == [6, 2, 5, 1]
    assert Genred(f"s - IntCst({2**60 + 1})", aliases[:1], axis=1)(t)[:, 0].tolist() == [-1, 9, 19, 29]


def test_a_matrix_that_is_not_definite():
    x, b = np.array([[0.0], [1], [2], [4]]), np.array([[1.0], [-1], [2], [0]])
    routine = KernelSolve("Pow(Abs(x - y), 3) * b", ["x = Vi(1)", "y = Vj(1)", "b = Vj(1)"], "b", axis=1)
    for found in (routine(x, x, b), (abs(Vi(x) - Vj(x)) ** 3).solve(Vi(b))):
        np.testing.assert_allclose(found, np.linalg.solve(abs(x - x.T) ** 3, b), 1e-6)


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
        (lambda: (Vi(X) + Vj(Y))(), "Reduce it first"),
        (lambda: Vi(0, 2).sum(dim=1) + 1, "already reduced"),
        (lambda: Vi(X).unary("Cosh"), "no function 'Cosh'"),
        (lambda: Vi(X).binary(1, "Add", dimcheck="same"), r"widths \[2, 1\]"),
        (lambda: Vi(X).clamp(low=0, high=1), "other1 other2"),
        (lambda: X.T @ (Vi(X) | Vj(Y)), "K.T @ v"),
        (lambda: (Vi(X) | Vj(Y)).sum(dim=1, out=np.zeros((5, 1), int)), "cannot hold"),
        (lambda: LazyTensor(np.ma.masked_less(X, 0)[:, None]), "masked"),
        (lambda: cluster_ranges(np.array([-1, 0])), "labels from 0"),
    ],
)
def test_other_errors(use, words):
    with pytest.raises(kf.KernfoldError, match=words):
        use()
