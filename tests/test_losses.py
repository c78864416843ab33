"""linear_cross_entropy and linear_kl_divergence."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from products_support import (
    check,
    collectives,
    make_mesh,
    on_each_backend,
    on_each_mesh,
    placed,
    scratch_bytes,
    with_gradients,
)
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")

HIDDEN, W, TEACHER_HIDDEN, TEACHER_W = BOTH = normal((2, 4, 5), (5, 30), (2, 4, 3), (3, 30))
LABELS = np.array([[0, 29, -100, 7], [23, 22, 10, 9]], "int32")
NUMBERS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}


def blocks(name):
    """On xla, blocks that do not divide the vocabulary."""
    return {"backend": name, "config": {"columns": 8, "stripes": 2} if name == "xla" else None}


def capped(logits, softcap):
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def dense_entropy(hidden, w, labels=LABELS, label_smoothing=0, z_loss=0, softcap=None):
    logits = capped(hidden @ w, softcap)
    target = (1 - label_smoothing) * jax.nn.one_hot(labels, w.shape[1]) + label_smoothing / w.shape[1]
    loss = -(target * jax.nn.log_softmax(logits)).sum(-1) + z_loss * jax.nn.logsumexp(logits, -1) ** 2
    return jnp.where(labels == -100, 0, loss)


def dense_divergence(hidden, w, teacher_hidden, teacher_w, labels=LABELS, temperature=1, teacher_softcap=None):
    log_q = jax.nn.log_softmax(hidden @ w / temperature)
    log_p = jax.nn.log_softmax(capped(teacher_hidden @ teacher_w, teacher_softcap) / temperature)
    return jnp.where(labels == -100, 0, (jnp.exp(log_p) * (log_p - log_q)).sum(-1))


def both_losses(entropy, divergence, labels, *arrays):
    return jnp.stack([entropy(*arrays[:2], labels, **NUMBERS), divergence(*arrays, labels, temperature=2)])


@functools.cache
def both_by_definition():
    call = functools.partial(both_losses, dense_entropy, dense_divergence, LABELS)
    return exact(quick_jit(with_gradients(call)), *BOTH)


@on_each_backend
def test_cross_entropy_with_every_number_learned(name):
    def call(loss, hidden, w, *numbers, **keywords):
        return loss(hidden, w, LABELS, **dict(zip(NUMBERS, numbers, strict=True)), **keywords)

    ours = functools.partial(call, kf.linear_cross_entropy, **blocks(name))
    check(ours, functools.partial(call, dense_entropy), HIDDEN, W, *np.float32(list(NUMBERS.values())))


@on_each_backend
def test_divergence_with_every_number_learned(name):
    def call(loss, *arrays, **keywords):
        return loss(*arrays[:4], LABELS, temperature=arrays[4], teacher_softcap=arrays[5], **keywords)

    ours = functools.partial(call, kf.linear_kl_divergence, **blocks(name))
    check(ours, functools.partial(call, dense_divergence), *BOTH, *np.float32([2, 3]))


@pytest.mark.slow
def test_smoothing_is_that_of_pytorch():
    need("torch")
    import torch

    labels, logits = LABELS.clip(0), torch.tensor(HIDDEN).double().flatten(0, 1) @ torch.tensor(W).double()
    keywords = {"ignore_index": 0, "label_smoothing": 0.2}
    right = torch.nn.functional.cross_entropy(logits, torch.tensor(labels).long().ravel(), reduction="none", **keywords)
    assert_close(kf.linear_cross_entropy(HIDDEN, W, labels.astype("uint8"), **keywords), right.view(2, 4).numpy())


def test_bfloat16_gives_a_float32_loss():
    arrays = [array.astype(jnp.bfloat16) for array in (HIDDEN, W)]
    call = functools.partial(kf.linear_cross_entropy, labels=LABELS, **blocks("xla"))
    loss, d_hidden, d_w = check(call, dense_entropy, *arrays, dtype="bfloat16")
    assert (loss.dtype, d_hidden.dtype, d_w.dtype) == ("float32", "bfloat16", "bfloat16")
    assert_close(loss, exact(quick_jit(dense_entropy), *arrays))


@functools.cache
def entropy(name):
    def call(hidden, w, labels):
        return with_gradients(lambda *arrays: kf.linear_cross_entropy(*arrays, labels, **blocks(name)))(hidden, w)

    return quick_jit(call)


@on_each_backend
def test_an_ignored_token_may_hold_nan(name):
    hidden = HIDDEN.copy()
    hidden[0, 2] = np.nan
    for found, right in zip(entropy(name)(hidden, W, LABELS), entropy(name)(HIDDEN, W, LABELS), strict=True):
        np.testing.assert_array_equal(found, right)
    assert not any(np.asarray(each).any() for each in entropy(name)(hidden, W, np.full_like(LABELS, -100)))


@on_each_backend
@pytest.mark.parametrize("label", [-1, 30, 2**31 - 1])
def test_a_traced_label_out_of_range_gives_nan_for_its_token_alone(name, label):
    loss, *gradients = entropy(name)(HIDDEN, W, np.where(LABELS < 0, label, LABELS))
    right, *right_gradients = map(np.asarray, entropy(name)(HIDDEN, W, LABELS))
    assert_close([loss, *gradients], [np.where(LABELS < 0, np.nan, right), *right_gradients])


@on_each_backend
@pytest.mark.parametrize("offset", [-(2.0**30), 2.0**30])
def test_equal_logits_far_from_zero(name, offset):
    loss, _, d_w = entropy(name)(
        np.ones_like(HIDDEN), np.pad(np.full((1, 30), offset, "float32"), ((0, 4), (0, 0))), LABELS
    )
    right, _, right_d_w = entropy(name)(np.ones_like(HIDDEN), np.zeros_like(W), LABELS)
    assert_close([loss, d_w, right], [right, right_d_w, np.where(LABELS < 0, 0, np.log(30))])


def test_a_model_does_not_diverge_from_itself():
    assert not np.asarray(quick_jit(kf.linear_kl_divergence)(100 * HIDDEN, W, 100 * HIDDEN, W)).any()


def test_no_tokens_and_one_class():
    def call(hidden, w):
        return kf.linear_cross_entropy(hidden[:0], w, LABELS[:0]), kf.linear_cross_entropy(hidden, w[:, :1], 0 * LABELS)

    assert_close(quick_jit(call)(HIDDEN, W), (np.zeros((0, 4)), np.zeros((2, 4))))


def test_the_logits_are_never_held():
    tokens, width, classes = 2048, 32, 50257

    def total(*arrays):
        labels = jnp.arange(tokens)
        return both_losses(kf.linear_cross_entropy, kf.linear_kl_divergence, labels, *arrays).sum()

    needed = scratch_bytes(jax.grad(total, range(4)), *[(tokens, width), (width, classes)] * 2)
    assert needed < tokens * classes * 4 / 8


@on_each_mesh
def test_a_sharded_vocabulary_is_not_gathered(kind):
    mesh = make_mesh(kind)
    arrays = [placed(mesh, array, spec) for array, spec in zip(BOTH, [P("a"), P(None, "b")] * 2, strict=True)]
    losses = (
        functools.partial(loss, config={"columns": 12}) for loss in (kf.linear_cross_entropy, kf.linear_kl_divergence)
    )
    call = functools.partial(both_losses, *losses, LABELS)
    with jax.set_mesh(mesh):
        program = quick_jit(with_gradients(call)).lower(*arrays).compile()
        found = program(*arrays)
    assert_close(found, both_by_definition())
    assert collectives(program) == {"all-reduce"}
    assert found[2].sharding.is_equivalent_to(arrays[1].sharding, 2)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "name"), [(AxisType.Auto, "reference"), (AxisType.Explicit, "xla")])
def test_sharded_arrays_with_no_mesh_set(kind, name):
    mesh = make_mesh(kind)
    hidden, w, labels = placed(mesh, HIDDEN, P("a")), placed(mesh, W, P(None, ("a", "b"))), placed(mesh, LABELS, P("a"))
    call = functools.partial(kf.linear_cross_entropy, labels=labels, backend=name, **NUMBERS)
    assert_close(call(hidden, w), both_by_definition()[0][0])
    right = exact(quick_jit(jax.grad(lambda *arrays: dense_entropy(*arrays, **NUMBERS).sum(), (0, 1))), HIDDEN, W)
    assert_close(quick_jit(jax.grad(lambda *arrays: call(*arrays).sum(), (0, 1)))(hidden, w), right)


@pytest.mark.parametrize("name", ["xla", pytest.param("reference", marks=pytest.mark.slow)])
def test_a_vocabulary_split_by_shard_map(name):
    losses = (
        functools.partial(loss, axis_name="b", **blocks(name))
        for loss in (kf.linear_cross_entropy, kf.linear_kl_divergence)
    )
    specs = P("a"), *[P("a"), P(None, "b")] * 2
    local = functools.partial(both_losses, *losses)
    call = jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=P(None, "a"))
    assert_close(quick_jit(with_gradients(functools.partial(call, LABELS)))(*BOTH), both_by_definition())


@pytest.mark.slow
def test_shard_map_over_part_of_an_explicit_mesh_with_strict_promotion():
    mesh, local = make_mesh(), functools.partial(kf.linear_cross_entropy, labels=LABELS, axis_name="b")
    call = jax.shard_map(local, in_specs=(P(), P(None, "b")), out_specs=P(), axis_names={"b"})
    with jax.set_mesh(mesh), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        found = quick_jit(with_gradients(call))(placed(mesh, HIDDEN, P("a")), placed(mesh, W, P(None, "b")))
    assert_close(found, exact(quick_jit(with_gradients(dense_entropy)), HIDDEN, W))


@pytest.mark.slow
def test_vmap_scan_and_remat():
    def call(loss, hidden, ws):
        mapped = jax.checkpoint(jax.vmap(loss, (0, None, 0)))
        return jax.lax.map(lambda w: mapped(hidden, w, LABELS), ws)

    ours = functools.partial(call, functools.partial(kf.linear_cross_entropy, **blocks("xla")))
    check(ours, functools.partial(call, dense_entropy), HIDDEN, normal((2, *W.shape)))


@pytest.mark.slow
def test_forward_mode_and_second_derivatives():
    def derivatives(entropy, divergence, *arrays):
        call = functools.partial(both_losses, entropy, divergence, LABELS)
        gradient = jax.grad(lambda *arrays: (call(*arrays) ** 2).sum(), range(4))
        return jax.jvp(call, arrays, arrays)[1], jax.jvp(gradient, arrays, arrays)[1]

    losses = (functools.partial(loss, **blocks("xla")) for loss in (kf.linear_cross_entropy, kf.linear_kl_divergence))
    right = exact(quick_jit(functools.partial(derivatives, dense_entropy, dense_divergence)), *BOTH)
    assert_close(quick_jit(functools.partial(derivatives, *losses))(*BOTH), right)


def test_explain():
    (kernel,) = kf.explain(kf.linear_cross_entropy, HIDDEN, W, LABELS).kernels
    assert (kernel.name, kernel.backend, kernel.rows, kernel.columns) == ("linear_cross_entropy", "xla", 8, 30)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"labels": LABELS + 1}, "holds 30. Expected classes from 0 to 29"),
        ({"ignore_index": -1}, "holds -100"),
        ({"labels": np.full((2, 4), 2**32)}, "holds 4294967296"),
        ({"labels": LABELS.ravel()}, r"labels \(...\)"),
        ({"labels": LABELS / 2}, "integer values"),
        ({"w": W.T}, "pass its transpose"),
        ({"w": W[:, :0]}, "at least 1"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"z_loss": -1}, "0 or more"),
        ({"softcap": 0}, "above 0"),
        ({"axis_name": "model"}, "no enclosing shard_map"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.linear_cross_entropy(**{"hidden": HIDDEN, "w": W, "labels": LABELS} | changes)


def test_bad_teachers():
    for hidden, w in (TEACHER_HIDDEN[0], TEACHER_W), (TEACHER_HIDDEN, TEACHER_W[:, 1:]):
        with pytest.raises(kf.ValidationError, match="same tokens and vocabulary"):
            kf.linear_kl_divergence(HIDDEN, W, hidden, w)
    with pytest.raises(kf.ValidationError, match="temperature"):
        kf.linear_kl_divergence(*BOTH, temperature=0)
