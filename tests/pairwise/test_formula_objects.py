"""Formulas survive what programs do to them, and a call that could mean something else is refused."""

import copy
import io
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal, sqdist

import kernfold as kf

X, Y, B = normal((5, 3), (5, 3), (5, 2))
COPIES = [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@pytest.fixture
def torch():
    need("torch")
    import torch

    return torch


def kernel(x, y):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(y)))


@pytest.mark.parametrize("copied", COPIES, ids=["deepcopy", "pickle"])
def test_copies(anywhere, copied):
    x, y, b = anywhere.arrays(X, Y, B)
    run = kf.compile(kf.exp(-kf.sqdist(kf.Vi("x", 3), kf.Vj(y))) @ kf.Vj("b", 2))
    found = [copied(kernel(x, y)) @ b, copied(kf.LinearOperator(kernel(x, y))) @ b, copied(run)(x=x, b=b)]
    assert_close(found, [exact(dense_gaussian, X, Y, B)] * 3)


@pytest.mark.parametrize("copied", COPIES, ids=["deepcopy", "pickle"])
def test_copies_of_the_other_objects(copied):
    labels, dense = np.array([0, 0, 1, 1, 1]), exact(dense_gaussian, X, Y, B)
    expression = kf.exp(-kf.sqdist(kf.Vi("x", 3), kf.Vj("y", 3))) @ kf.Vj("b", 2)
    run, ranges = kf.compile(copied(expression)), kf.ranges_from_labels(labels, labels)
    assert_close(copied(run.linear_operator("b", x=X, y=Y)) @ B, dense)
    assert_close(copied(run.with_ranges(ranges))(x=X, y=Y, b=B), run.with_ranges(ranges)(x=X, y=Y, b=B))
    assert_close((copied(kernel(X, Y) * 1j) @ B).imag, dense)
    long = x = kf.Vi(X)
    for _ in range(3000):
        long = kf.minimum(long, x)
    long, x = copied((long, x))
    assert repr(long).startswith("minimum(minimum(")
    assert_close(copied(kf.compile((long * kf.Param("s")).evaluate()))(s=1.0), X)


def test_a_module_that_changes_its_parameters(torch, on_torch):
    module = torch.nn.ParameterDict({"x": on_torch.array(X), "y": on_torch.array(Y), "w": on_torch.array(B[:, 0])})
    f = kernel(module.x, module.y) * kf.Vj(module.w)
    file = io.BytesIO()
    torch.save(f, file)
    file.seek(0)
    expected = exact(dense_gaussian, X, Y, B[:, :1])
    for each in (copy.deepcopy(f), torch.load(file, weights_only=False)):
        assert_close(each.sum(over="j"), expected)
    earlier = f.sum(over="j").sum()

    module.half()
    assert f.sum(over="j").dtype == torch.float16
    assert_close(f.sum(over="j"), expected, "float16", slack=4)
    with pytest.raises(kf.ValidationError, match="since the forward pass"):
        earlier.backward()
    module.w.data = module.w.data[:4]
    with pytest.raises(kf.ValidationError, match="5 and 4 rows"):
        f.sum(over="j")
    module.x.data = module.x.data[:, :2]
    with pytest.raises(kf.ValidationError, match="had width 3"):
        f.sum(over="j")


def test_arrays_that_are_changed_or_gone(torch):
    x, tensor, array = X.copy(), torch.tensor(X), jnp.asarray(X)
    formulas = [kf.Vj(each) for each in (x, tensor, array)]
    x.shape = (3, 5)
    tensor.untyped_storage().resize_(0)
    array.delete()
    for f, message in zip(formulas, ["had width 3", "has been freed", "deleted"], strict=True):
        with pytest.raises(kf.ValidationError, match=message):
            f.sum(over="j")


@pytest.mark.parametrize("spelling", ["number", "0-d array", "name"])
def test_a_parameter_stays_itself_in_a_transpose(spelling):
    given = {"number": 0.5, "0-d array": np.array(0.5), "name": "s"}[spelling]
    s = kf.Param(given)
    f = kf.exp(-kf.sqdist(kf.Vi(X), kf.Vj(Y)) * s)
    total = (f.T + f).grad(s if spelling == "number" else kf.Param(given)).sum(over="j")
    slopes = -sqdist(X.astype(float), Y) * np.exp(-sqdist(X.astype(float), Y) / 2)
    assert_close(kf.compile(total)(s=0.5) if spelling == "name" else total, slopes.sum(0) + slopes.sum(1))


def test_a_variable_stays_itself_however_it_is_reached():
    points, slopes = X.tolist(), -2 * (X[:, None] - Y) * np.exp(-sqdist(X.astype(float), Y))
    assert_close(kernel(points, Y).grad(kf.Vi(points)).sum(over="j"), slopes.sum(1))
    for variable in (kf.Vi(X), kf.Vi(X).T):
        assert_close(kernel(X, Y).T.grad(variable).sum(over="j"), slopes.sum(0))
    line = X[:, 0]
    x = kf.Vi(line)
    f = (x * x * kf.Vj(line)).grad(x)
    assert_close(kf.LinearOperator(f).diagonal(), 2 * X[:, 0] ** 2)


def test_a_derivative_in_a_double_is_refused():
    f = kernel(X, Y) * 0.5
    for variable in (kf.Vi(X.copy()), kf.Vi(X.astype("float64")), kf.Param(0.5), copy.deepcopy(kf.Vj(Y))):
        with pytest.raises(kf.ValidationError, match="does not hold"):
            f.grad(variable).sum(over="j")
    assert not f.grad(kf.Vi(Y)).sum(over="j").any()


def test_nested_derivatives_end():
    x = kf.Vi(X)
    f = kf.exp(-kf.sqdist(x, kf.Vj(Y)))
    for _ in range(30):
        f = f.grad(x)
    with pytest.raises(kf.ValidationError, match="derivatives written out"):
        f.sum(over="j")


def test_a_matrix_in_a_param_is_not_taken_for_a_batch():
    x, y, a = kf.Vi(X), kf.Vj(Y), normal((3, 3))
    calls = [
        lambda w: kf.weightedsqdist(x, y, w),
        lambda w: kf.weightedsqnorm(x - y, 2 * w),
        lambda w: kf.matvecmult(w, x - y),
        lambda w: kf.vecmatmult(x - y, w),
    ]
    for call in calls:
        with pytest.raises(kf.ValidationError, match="matrix or a batch of 3"):
            call(kf.Param(a)).sum(over="j")
        with pytest.raises(kf.ValidationError, match="matrix or a batch of 3"):
            kf.compile(call(kf.Param("w", 3)).sum(over="j"))(w=a)
    d = X[:, None].astype(float) - Y
    assert_close(calls[0](kf.Param(a.reshape(-1))).sum(over="j")[:, 0], np.einsum("ija,ab,ijb->i", d, a, d))
    assert_close(calls[0](kf.Param(a)[:]).sum(over="j")[..., 0], np.einsum("ija,ba->bi", d * d, a))
    assert calls[0](kf.Param(a[:2])).sum(over="j").shape == (2, 5, 1)


def test_a_tensor_on_the_left_of_a_product_is_refused(torch):
    x, y, b = map(torch.tensor, (X, Y, B[:, 0]))
    for function in (
        lambda b: b @ kernel(x, y),
        lambda b: torch.matmul(b, kernel(x, y)),
        lambda b: b.matmul(kernel(x, y)),
    ):
        for call in (function, torch.compile(function, backend="eager")):
            with pytest.raises((kf.ValidationError, TypeError)):
                call(b)
    for left in (b, B[:, 0], jnp.asarray(B[:, 0])):
        with pytest.raises(kf.ValidationError, match=r"f\.T @ b"):
            left @ kernel(x, y)
    compiled = torch.compile(lambda b: kernel(x, y) @ b, backend="eager", fullgraph=True)
    assert_close(compiled(b), exact(dense_gaussian, X, Y, B[:, 0]))


def test_booleans_are_conditions(anywhere):
    kept = np.array([True, False, True, True, False])
    x, y, mask = anywhere.arrays(X, Y, kept)
    expected = exact(dense_gaussian, X, Y, kept[:, None])
    assert_close(kernel(x, y).sum(over="j", where=kf.Vj(mask)), expected)
    run = kf.compile(kernel(x, y).sum(over="j", where=~kf.Vj("mask")))
    assert_close(run(mask=~mask), expected)
    with pytest.raises(kf.ValidationError, match="needs a condition or booleans"):
        run(mask=x[:, 0])


MISTAKES = {
    r"Write kf\.exp": np.exp,
    r"Write kf\.asin": np.arcsin,
    'take no axis=. Write over="j"': lambda f: f.sum(axis=1),
    "take no dim=": lambda f: f.logsumexp(dim=1),
    "take no axis=": lambda f: (f * 1j).sum(axis=1),
    "no argument to reduce the components": lambda f: f.sum(-1),
    "masked entries": lambda f: f * np.ma.masked_all(()),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_habits_from_arrays_are_told_what_to_write(message):
    with pytest.raises(kf.ValidationError, match=message):
        MISTAKES[message](kernel(X, Y))


def test_numpy_scalars_on_the_left():
    x, two = kf.Vi(X[:, 0]), np.float32(2)
    found = kf.cat(two - x, two / x, two**x, two > x, np.array(2.0) * x, (np.complex64(1j) * x).imag).evaluate()
    n = X[:, 0].astype(float)
    assert_close(found, np.stack([2 - n, 2 / n, 2**n, n < 2, 2 * n, n], -1))


def test_float64_data_is_not_narrowed_to_its_harm():
    def total(x, b, s):
        return jax.jit(lambda s: kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x)) * s) @ b)(s)

    x, b = normal((5, 3), (5, 2), dtype="float64")
    assert_close(total(x, b + 1e6, 1.0), exact(dense_gaussian, x, x, b + 1e6))
    for points, weights in ((x + 1e6, b), (x + 1e3, b), ((x * 1e6).tolist(), b), (x, b * 1e300), (x, b * 1e-300)):
        with pytest.raises(kf.ValidationError, match="jax_enable_x64"):
            total(points, weights, 1.0)
    with jax.enable_x64(True):
        assert_close(total(x + 1e6, b, 1.0), exact(dense_gaussian, x + 1e6, x + 1e6, b), "float64")


def test_odd_containers(torch):
    assert_close(gaussian(X.astype(">f4"), Y[::-1], B[::-1]), exact(dense_gaussian, X, Y, B))
    for odd in (torch.tensor(X).to_sparse(), np.ma.masked_less(X, 0) * 1j, [np.ma.masked_less(X[0], 0)]):
        with pytest.raises(kf.KernfoldError, match=r"sparse|masked"):
            kf.Vi(odd)
    (rows,) = jax.export.symbolic_shape("n")
    with pytest.raises(kf.UnsupportedError, match="symbolic"):
        jax.eval_shape(lambda x: gaussian(x, Y, B), jax.ShapeDtypeStruct((rows, 3), "float32"))
