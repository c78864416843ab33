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
    masking,
    on_each_backend,
    on_each_mesh,
    placed,
    scratch_bytes,
    with_gradients,
)
from scipy import special
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")
on_xla_first = pytest.mark.parametrize("name", ["xla", pytest.param("reference", marks=pytest.mark.slow)])

HIDDEN, W, TEACHER_HIDDEN, TEACHER_W = BOTH = normal((2, 4, 5), (5, 30), (2, 4, 3), (3, 30))
LABELS = np.array([[0, 29, -100, 7], [23, 22, 10, 9]], "int32")
NUMBERS = {"label_smoothing": 0.1, "z_loss": 0.01, "softcap": 3.0}


def blocks(name):
    """On xla, blocks that do not divide the vocabulary."""
    return {"backend": name, "config": {"columns": 8, "stripes": 2} if name == "xla" else None}


def capped(logits, softcap):
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def dense_entropy(hidden, w, labels=LABELS, label_smoothing=0, z_loss=0, softcap=None, bias=0):
    logits = capped(hidden @ w + bias, softcap)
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


TIED = HIDDEN, W.T.copy(), TEACHER_HIDDEN, TEACHER_W.T.copy(), normal((30,), seed=3)


def tied_losses(labels, hidden, w, teacher_hidden, teacher_w, bias, reduction="mean", **keywords):
    keywords |= {"transpose_w": True, "reduction": reduction}
    entropy = kf.linear_cross_entropy(hidden, w, labels, bias=bias, **NUMBERS, **keywords)
    divergence = kf.linear_kl_divergence(hidden, w, teacher_hidden, teacher_w, labels, temperature=2, **keywords)
    return jnp.stack([entropy, divergence])


@functools.cache
def tied_by_definition(count):
    def dense(hidden, w, teacher_hidden, teacher_w, bias):
        entropy = dense_entropy(hidden, w.T, bias=bias, **NUMBERS)
        divergence = dense_divergence(hidden, w.T, teacher_hidden, teacher_w.T, temperature=2)
        return jnp.stack([entropy.sum(), divergence.sum()]) / count

    return exact(quick_jit(with_gradients(dense)), *TIED)


@pytest.mark.parametrize(("name", "reduction", "count"), [("xla", "mean", 7), ("reference", "sum", 1)])
def test_tied_weights_with_a_bias_and_a_reduction(name, reduction, count):
    call = quick_jit(lambda labels: with_gradients(functools.partial(losses, labels))(*TIED))
    losses = functools.partial(tied_losses, reduction=reduction, **blocks(name))
    assert_close(call(LABELS), tied_by_definition(count))
    # As in PyTorch, the mean of no tokens is NaN and has no gradient.
    loss, *gradients = call(np.full_like(LABELS, -100))
    assert_close(loss, np.full(2, np.nan if reduction == "mean" else 0))
    assert not any(np.asarray(each).any() for each in gradients)


@pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])
@pytest.mark.slow
@pytest.mark.jax_only
def test_tied_weights_with_a_split_vocabulary(way):
    mesh = make_mesh(AxisType.Explicit if way == "explicit" else AxisType.Auto)
    specs, call = [P("a"), P("b"), P("a"), P("b"), P("b")], functools.partial(tied_losses, LABELS)
    if way == "shard_map":
        specs[0] = specs[2] = P()
        call = jax.shard_map(functools.partial(call, axis_name="b"), in_specs=tuple(specs), out_specs=P())
    arrays = [placed(mesh, array, spec) for array, spec in zip(TIED, specs, strict=True)]
    with jax.set_mesh(mesh):
        program = quick_jit(with_gradients(call)).lower(*arrays).compile()
        assert_close(program(*arrays), tied_by_definition(7))
    assert collectives(program) == {"all-reduce"}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.jax_only
def test_tied_embeddings_are_not_copied(dtype):
    hidden, w = jax.ShapeDtypeStruct((64, 256), "float32"), jax.ShapeDtypeStruct((50257, 256), dtype)

    def loss(hidden, w):
        return kf.linear_cross_entropy(hidden, w, np.arange(64), transpose_w=True, reduction="mean")

    program = jax.jit(jax.value_and_grad(loss, (0, 1))).lower(hidden, w).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.size * w.dtype.itemsize / 4


def test_a_bias_of_minus_infinity_masks_its_class():
    def call(loss, hidden, w, bias):
        return loss(hidden, w, ALLOWED_LABELS, bias=bias + np.where(np.isin(range(30), MASKED), least, 0).astype("f4"))

    least = -np.inf
    found = quick_jit(with_gradients(functools.partial(call, kf.linear_cross_entropy)))(HIDDEN, W, TIED[4])
    least = -1e4
    assert_close(found, exact(quick_jit(with_gradients(functools.partial(call, dense_entropy))), HIDDEN, W, TIED[4]))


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
    loss, d_hidden, d_w = entropy(name)(HIDDEN, W, np.where(LABELS < 0, label, LABELS))
    right, right_d_hidden, _ = map(np.asarray, entropy(name)(HIDDEN, W, LABELS))
    assert_close(loss, np.where(LABELS < 0, np.nan, right))
    assert_close([d_hidden, d_w], [np.where(LABELS[..., None] < 0, np.nan, right_d_hidden), W * np.nan])


@on_xla_first
def test_a_nan_token_reaches_only_what_depends_on_it(name):
    labels = LABELS.clip(0)

    def gradients(losses, weights, *arrays):
        out, pull = jax.vjp(functools.partial(both_losses, *losses, labels), *arrays)
        return out, *pull(jnp.broadcast_to(weights, out.shape))

    ours = [functools.partial(loss, **blocks(name)) for loss in (kf.linear_cross_entropy, kf.linear_kl_divergence)]
    call, is_bad = quick_jit(functools.partial(gradients, ours)), LABELS < 0
    out, *right = exact(quick_jit(functools.partial(gradients, (dense_entropy, dense_divergence))), ~is_bad, *BOTH)
    arrays = np.where(is_bad[..., None], np.nan, HIDDEN), *BOTH[1:]
    assert_close(call(np.float32(~is_bad), *arrays), [np.where(is_bad, np.nan, out), *right])
    _, d_hidden, d_w, *_ = call(np.ones(is_bad.shape, "float32"), *arrays)
    assert_close([d_hidden, d_w], [np.where(is_bad[..., None], np.nan, right[0]), W * np.nan])


# No label is among them. On xla they fill the first block, and under shard_map the second device's part.
MASKED = np.r_[0:4, 10:20, 28]
ALLOWED = np.setdiff1d(np.arange(30), MASKED)
ALLOWED_LABELS = np.array([[4, 29, -100, 7], [23, 22, 20, 9]], "int32")


def masked_losses(hidden, w, teacher_hidden, teacher_w, temperature, **keywords):
    return jnp.stack(
        [
            kf.linear_cross_entropy(hidden, w, ALLOWED_LABELS, z_loss=0.01, **keywords),
            kf.linear_kl_divergence(
                hidden, w, teacher_hidden, teacher_w, ALLOWED_LABELS, temperature=temperature, **keywords
            ),
        ]
    )


def allowed_losses(hidden, w, teacher_hidden, teacher_w, temperature):
    """The same, over the other classes alone."""
    labels = np.where(ALLOWED_LABELS < 0, -100, np.searchsorted(ALLOWED, ALLOWED_LABELS))
    student, teacher = (hidden, w[:, ALLOWED]), (teacher_hidden, teacher_w[:, ALLOWED])
    return jnp.stack(
        [dense_entropy(*student, labels, z_loss=0.01), dense_divergence(*student, *teacher, labels, temperature)]
    )


def masked_arrays(value=-np.inf):
    return *masking(HIDDEN, W, MASKED, value), *masking(TEACHER_HIDDEN, TEACHER_W, MASKED, value), np.float32(0.5)


@functools.cache
def allowed_by_definition():
    return exact(quick_jit(with_gradients(allowed_losses)), *masked_arrays())


@on_xla_first
def test_classes_with_no_probability_reach_nothing(name):
    call = quick_jit(with_gradients(functools.partial(masked_losses, **blocks(name))))
    for value in -np.inf, np.finfo("float32").min:
        assert_close(call(*masked_arrays(value)), allowed_by_definition())


@on_xla_first
@pytest.mark.jax_only
def test_a_device_whose_classes_all_have_no_probability(name):
    local, specs = functools.partial(masked_losses, axis_name="b", **blocks(name)), (*[P(), P(None, "b")] * 2, P())
    call = jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=P())
    assert_close(quick_jit(with_gradients(call))(*masked_arrays()), allowed_by_definition())


@pytest.mark.slow
@pytest.mark.jax_only
def test_higher_derivatives_with_classes_of_no_probability():
    def derivatives(call, *arrays):
        changes = [jnp.ones_like(array).cumsum().reshape(array.shape) % 3 - 1 for array in arrays]
        gradient = jax.grad(lambda *arrays: (call(*arrays) ** 2).sum(), range(5))
        reverse = jax.grad(lambda *arrays: sum(map(jnp.vdot, gradient(*arrays), changes)), range(5))(*arrays)
        of_forward = jax.grad(lambda *arrays: jax.jvp(call, arrays, tuple(changes))[1].sum(), range(5))(*arrays)
        return (
            jax.jvp(call, arrays, tuple(changes))[1],
            jax.jvp(gradient, arrays, tuple(changes))[1],
            reverse,
            of_forward,
        )

    found = quick_jit(functools.partial(derivatives, functools.partial(masked_losses, **blocks("xla"))))(
        *masked_arrays()
    )
    assert_close(found, exact(quick_jit(functools.partial(derivatives, allowed_losses)), *masked_arrays()), slack=2)


@on_xla_first
def test_a_target_on_a_class_with_no_probability(name):
    @quick_jit
    def losses(hidden, w):
        student, teacher = masking(HIDDEN, W, []), masking(TEACHER_HIDDEN, TEACHER_W, [])
        return (
            kf.linear_cross_entropy(hidden, w, LABELS, **blocks(name)),
            kf.linear_cross_entropy(hidden, w, LABELS, label_smoothing=0.1, **blocks(name)),
            kf.linear_kl_divergence(hidden, w, *teacher, **blocks(name)),
            kf.linear_kl_divergence(*student, hidden, w, **blocks(name)),
        )

    for value in -np.inf, np.finfo("float32").min:
        hidden, w = masking(HIDDEN, W, MASKED, value)
        log_q, log_p = (special.log_softmax(np.float64(a) @ b, -1) for a, b in ((hidden, w), BOTH[2:]))
        of_label = np.where(LABELS < 0, 0, -np.take_along_axis(log_q, LABELS.clip(0)[..., None], -1)[..., 0])
        smoothed = np.where(LABELS < 0, 0, 0.9 * of_label - 0.1 * log_q.mean(-1))
        of_teacher = special.rel_entr(np.exp(log_q), special.softmax(np.float64(HIDDEN) @ W, -1)).sum(-1)
        right = of_label, smoothed, (np.exp(log_p) * (log_p - log_q)).sum(-1), of_teacher
        assert_close(losses(hidden, w), right)
    assert np.isnan(losses(*masking(HIDDEN, W, slice(None)))[0][LABELS >= 0]).all()


@on_xla_first
def test_softcap_of_any_size_and_of_infinite_logits(name):
    def call(loss, hidden, w, softcap, **keywords):
        return loss(hidden, w, LABELS, softcap=softcap, **keywords)

    ours = quick_jit(with_gradients(functools.partial(call, kf.linear_cross_entropy, **blocks(name))))
    dense = quick_jit(with_gradients(functools.partial(call, dense_entropy)))
    hidden, w = masking(HIDDEN, W, [])
    for scale, softcap in (1, 3e38), (1, 1e-30), (1e-30, 1e-30), (3e37, 2e38):
        found, right = ours(*(arrays := (hidden, w * scale, np.float32(softcap)))), exact(dense, *arrays)
        assert_close(found[:3], right[:3])
        np.testing.assert_allclose(found[3], right[3], rtol=1e-4, atol=1e-20)
    right = exact(dense, *masking(HIDDEN, W, MASKED, -1e4), 3)
    assert_close(ours(*masking(HIDDEN, W, MASKED), np.float32(3)), right)


def test_a_temperature_of_any_size():
    def call(loss, *arrays):
        return loss(*arrays[:4], LABELS, temperature=arrays[4])

    ours, dense = (quick_jit(functools.partial(call, loss)) for loss in (kf.linear_kl_divergence, dense_divergence))
    for scale, temperature in (1, 1e-20), (2e37, 1e38):
        arrays = HIDDEN, W * scale, TEACHER_HIDDEN, TEACHER_W * scale, np.float32(temperature)
        assert_close(ours(*arrays), exact(dense, *arrays))


def test_traced_numbers_out_of_range_give_nan():
    @quick_jit
    def losses(smoothing, z_loss, softcap, temperature):
        def both(hidden):
            first = kf.linear_cross_entropy(
                hidden, W, LABELS, label_smoothing=smoothing, z_loss=z_loss, softcap=softcap
            )
            return first + kf.linear_kl_divergence(hidden, *BOTH[1:], LABELS, temperature=temperature)

        return with_gradients(both)(HIDDEN)

    for at, value in (0, -0.1), (0, 1.5), (1, -1), (2, 0), (2, -3), (3, 0), (3, -2):
        numbers = np.float32([0, 0, 3, 2])
        numbers[at] = value
        loss, d_hidden = losses(*numbers)
        is_counted = np.where(LABELS < 0, 0, np.nan)
        assert_close([loss, d_hidden], [is_counted, is_counted[..., None] * HIDDEN])


def test_float16_slopes_neither_overflow_nor_underflow():
    def gradients(loss, hidden, w, scale):
        return jax.grad(lambda *arrays: (loss(*arrays, LABELS) * scale).sum(), (0, 1))(hidden, w)

    ours, dense = (quick_jit(functools.partial(gradients, loss)) for loss in (kf.linear_cross_entropy, dense_entropy))
    for hidden, w, scale, at in (HIDDEN / 100, W / 100, 2.0**17, slice(2)), (HIDDEN * 1e4, W / 1e4, 1e-8, 1):
        arrays = hidden.astype("float16"), w.astype("float16"), np.float32(scale)
        assert_close(ours(*arrays)[at], exact(dense, *arrays)[at], "float16")


def test_ignore_index_is_compared_exactly():
    labels = np.where(LABELS < 0, 2**32 - 1, 2**31 + np.arange(8).reshape(2, 4)).astype("uint32")
    right = exact(quick_jit(dense_divergence), *BOTH)

    def call(labels, ignore_index=2**32 - 1):
        return kf.linear_kl_divergence(*BOTH, labels, ignore_index=ignore_index)

    assert_close(call(labels), right)
    assert_close(call(labels.astype("int64") + 2**40, 2**40 + 2**32 - 1), right)
    assert_close(quick_jit(lambda *both: (call(both[0]), call(*both)))(labels, np.uint32(2**32 - 1)), (right, right))
    assert np.asarray(quick_jit(call)(labels, np.int32(-1))).all()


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
@pytest.mark.jax_only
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


@on_xla_first
@pytest.mark.jax_only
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
@pytest.mark.jax_only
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
@pytest.mark.jax_only
def test_forward_mode_and_second_derivatives():
    def derivatives(entropy, divergence, *arrays):
        call = functools.partial(both_losses, entropy, divergence, LABELS)
        gradient = jax.grad(lambda *arrays: (call(*arrays) ** 2).sum(), range(4))
        return jax.jvp(call, arrays, arrays)[1], jax.jvp(gradient, arrays, arrays)[1]

    losses = (functools.partial(loss, **blocks("xla")) for loss in (kf.linear_cross_entropy, kf.linear_kl_divergence))
    # With larger logits these cancel, and the plain formula in float32 errs by up to twice the tolerance.
    arrays = [each * 0.75 for each in BOTH]
    right = exact(quick_jit(functools.partial(derivatives, dense_entropy, dense_divergence)), *arrays)
    assert_close(quick_jit(functools.partial(derivatives, *losses))(*arrays), right)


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
        ({"transpose_w": True}, r"w \(V, D\).*or transpose_w=False"),
        ({"bias": W[0, 1:]}, r"bias has shape \(29,\). Expected \(30,\)"),
        ({"reduction": "batchmean"}, "Expected one of 'none', 'mean', 'sum'"),
        ({"w": W[:, :0]}, "at least 1"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"z_loss": -1}, "0 or more"),
        ({"softcap": 0}, "above 0"),
        ({"softcap": 1e300}, "float32 cannot hold"),
        pytest.param({"axis_name": "model"}, "no enclosing shard_map", marks=pytest.mark.jax_only),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(kf.ValidationError, match=message):
        kf.linear_cross_entropy(**{"hidden": HIDDEN, "w": W, "labels": LABELS} | changes)


@pytest.mark.jax_only
def test_an_axis_name_that_does_not_split_the_vocabulary_is_refused():
    def call(loss, arrays, specs):
        mapped = jax.shard_map(
            functools.partial(loss, axis_name="b"), mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=P()
        )
        jax.eval_shape(mapped, *arrays)

    with pytest.raises(kf.ValidationError, match="but w is the same"):
        call(kf.linear_cross_entropy, (HIDDEN, W, LABELS), P())
    with pytest.raises(kf.ValidationError, match="but teacher_w is the same"):
        call(kf.linear_kl_divergence, BOTH, (P(), P(None, "b"), P(), P()))


def test_bad_teachers():
    for hidden, w in (TEACHER_HIDDEN[0], TEACHER_W), (TEACHER_HIDDEN, TEACHER_W[:, 1:]):
        with pytest.raises(kf.ValidationError, match="same tokens and vocabulary"):
            kf.linear_kl_divergence(HIDDEN, W, hidden, w)
    with pytest.raises(kf.ValidationError, match="temperature"):
        kf.linear_kl_divergence(*BOTH, temperature=0)
