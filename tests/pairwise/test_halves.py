"""Wide points of 16 bits reach a search uncast, and give what their float32 copies give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import need, normal

import kernfold as kf


def nearest(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y)).kmin(3, over="j")


def by_definition(x, y):
    """The three least squared distances, and the gradients of their sum."""
    gaps = x.astype("float64")[:, None] - y
    distances = (gaps**2).sum(-1)
    least = np.sort(distances)[:, :3]
    slopes = 2 * gaps * (distances <= least[:, 2:])[..., None]
    return least, slopes.sum(1), -slopes.sum(0)


@pytest.fixture(scope="module")
def points():
    return [np.round(each * 16) / 16 for each in normal((7, 16), (30, 16))]


def check(found, right, dtype):
    for each, expected in zip(found, right, strict=True):
        assert str(each.dtype).endswith(dtype)
        np.testing.assert_allclose(each.tolist(), expected, rtol=float(jnp.finfo(dtype).eps) / 2)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "xla", "reference"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_jax(points, dtype, backend):
    x, y = (jnp.asarray(each, dtype) for each in points)
    right = by_definition(*points)
    with kf.options(backend=backend):
        values, pull = jax.vjp(nearest, x, y)
        check([values, *pull(jnp.ones_like(values))], right, dtype)
        check([jax.jvp(nearest, (x, y), (x, y))[1]], [2 * right[0]], dtype)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_torch(points, compiled):
    need("torch")
    import torch

    x, y = (torch.tensor(each, dtype=torch.bfloat16, requires_grad=True) for each in points)
    values = (torch.compile(nearest, fullgraph=True, backend="aot_eager") if compiled else nearest)(x, y)
    check([values, *torch.autograd.grad(values.sum(), (x, y))], by_definition(*points), "bfloat16")


def test_numpy(points):
    check([nearest(*(each.astype("float16") for each in points))], by_definition(*points)[:1], "float16")
