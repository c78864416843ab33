"""The CPU's kernels for the cross-entropy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from products_support import make_mesh, masking, scratch_bytes, with_gradients
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")


def head(tokens, width, classes, dtype="float32"):
    hidden, w, bias = normal((tokens, width), (width, classes), (classes,))
    labels = np.random.default_rng(0).integers(classes, size=tokens, dtype="int32")
    labels[0], labels[-1] = classes - 1, -100
    return hidden.astype(jnp.dtype(dtype)), (w / width**0.5).astype(jnp.dtype(dtype)), bias, labels


def dense(labels, hidden, w, bias=0, softcap=None, label_smoothing=0, z_loss=0):
    logits = hidden @ w + bias
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    target = (1 - label_smoothing) * jax.nn.one_hot(labels, w.shape[1]) + label_smoothing / w.shape[1]
    loss = -(target * jax.nn.log_softmax(logits)).sum(-1) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return jnp.where(labels == -100, 0, loss)


def fused(labels, hidden, w, bias=None, softcap=None, transpose_w=False, backend="llvm", **keywords):
    keywords |= {"bias": bias, "softcap": softcap, "transpose_w": transpose_w, "backend": backend}
    return kf.linear_cross_entropy(hidden, w.T if transpose_w else w, labels, **keywords)


@pytest.mark.parametrize(
    ("tokens", "width", "classes", "dtype"),
    [(600, 70, 401, "float32"), (9, 601, 1000, "float32"), (3, 5, 6500, "float32"), (130, 67, 450, "float16")],
    ids=["many tokens", "kept logits", "long spans", "float16"],
)
def test_ragged_shapes(tokens, width, classes, dtype):
    hidden, w, _, labels = head(tokens, width, classes, dtype)
    ours, right = (quick_jit(with_gradients(functools.partial(each, labels))) for each in (fused, dense))
    assert_close(ours(hidden, w), exact(right, hidden, w), dtype)


def test_tied_bfloat16_weights_with_every_argument():
    *arrays, labels = head(70, 67, 450, "bfloat16")
    numbers = {"softcap": 3.0, "label_smoothing": 0.1, "z_loss": 0.01}
    ours = quick_jit(with_gradients(functools.partial(fused, labels, transpose_w=True, **numbers)))(*arrays)
    right = exact(quick_jit(with_gradients(functools.partial(dense, labels, **numbers))), *arrays)
    assert_close(ours, right, "bfloat16")
    assert_close(ours[::3], right[::3])


@pytest.mark.parametrize("softcap", [None, pytest.param(3.0, marks=pytest.mark.slow)])
def test_what_is_not_finite_goes_where_it_does_in_the_reference(softcap):
    @functools.partial(quick_jit, static_argnums=0)
    def both(backend, hidden, w, labels, cotangent):
        out, pull = jax.vjp(lambda *pair: fused(labels, *pair, softcap=softcap, backend=backend), hidden, w)
        return out, *pull(cotangent)

    hidden, w, _, labels = head(9, 5, 200)
    is_second, ones = np.arange(9) == 1, np.ones(9, "float32")
    banned, plain = np.setdiff1d(np.r_[:150, 192:199], labels), masking(hidden, w, [])
    spoiled = np.where(is_second[:, None], np.nan, plain[0]), plain[1]
    for case in (
        (*masking(hidden, w, banned), labels, ones),
        (*masking(hidden, w, banned, np.finfo("float32").min), labels, ones),
        (*spoiled, labels, ones),
        (*spoiled, labels, np.float32(~is_second)),
        (*spoiled, np.where(is_second, -100, labels), ones),
        (*plain, np.where(is_second, 200, labels), ones),
    ):
        assert_close(both("llvm", *case), both("reference", *case))
    # Equal logits far from 0. The gradient of hidden is a sum that cancels, in any backend.
    case = *masking(0 * hidden, w, slice(None), 2.0**30), labels, ones
    assert_close(both("llvm", *case)[::2], both("reference", *case)[::2])


def test_it_is_the_default_for_all_but_a_tiny_w_and_never_holds_the_logits():
    for classes, backend in (30, "xla"), (4000, "llvm"):
        hidden, w, _, labels = head(8, 5, classes)
        assert kf.explain(kf.linear_cross_entropy, jnp.asarray(hidden), w, labels).kernels[0].backend == backend
    gradients = jax.grad(lambda *pair: fused(np.arange(1024), *pair).sum(), (0, 1))
    assert scratch_bytes(gradients, (1024, 256), (256, 32768)) < 1024 * 32768 * 4 / 8


@pytest.mark.slow
def test_a_split_vocabulary_and_vmap():
    hidden, w, _, labels = head(8, 5, 30)
    local = functools.partial(fused, labels, axis_name="b")
    split = jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=(P(), P(None, "b")), out_specs=P())
    arrays = np.stack([hidden, 2 * hidden]), w
    ours, right = (with_gradients(jax.vmap(each, (0, None))) for each in (split, functools.partial(dense, labels)))
    assert_close(quick_jit(ours)(*arrays), exact(quick_jit(right), *arrays))


def test_from_pytorch_with_any_number_of_tokens():
    need("torch")
    import torch

    for tokens in 30, 64, 100:
        *arrays, labels = map(torch.tensor, head(tokens, 70, 401))
        wide = [each.requires_grad_().double() for each in arrays]
        found = fused(labels, *arrays, reduction="mean", backend=None)
        right = torch.nn.functional.cross_entropy(wide[0] @ wide[1] + wide[2], labels.long())
        ours, expected = ([loss, *torch.autograd.grad(loss, arrays)] for loss in (found, right))
        assert_close(ours, [each.detach().numpy() for each in expected])
