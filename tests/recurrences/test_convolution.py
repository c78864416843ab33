"""`causal_conv1d` against its definition: values, states and every gradient, on each backend."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import recurrence_support
from recurrence_support import assert_same, in_float64, with_gradients
from support import assert_close, need, normal, quick_jit

import kernfold as kf

SEGMENTS = np.array([[0] * 8 + [1] + [0] * 7 + [3] * 3 + [4] * 2, [5] * 21])
# One token, none, several chunks, no slot, fewer tokens than the state, and unused tokens at both ends.
POOLED = {"q_starts": np.array([1, 2, 2, 13, 17, 19]), "state_indices": np.array([3, 0, 0, -1, 5])}
DECODED = {"state_indices": np.array([4, -1, 0])}


@pytest.fixture(params=["xla", "reference", "interpreted", pytest.param("triton", marks=pytest.mark.gpu)])
def way(request):
    backend = "triton" if request.param == "interpreted" else request.param
    if backend == "triton":
        need("triton")
    device = jax.devices("cpu")[0] if request.param == "interpreted" else None
    with kf.options(backend=backend, interpret=request.param == "interpreted"), jax.default_device(device):
        yield {"config": {"tokens": 8, "columns": 32}} if backend == "triton" else {}


def inputs(batch=2, length=21, channels=36, taps=4, states=None):
    return recurrence_support.inputs("causal_conv1d", batch, length, states=states, size=taps, width=channels)


ours = functools.partial(recurrence_support.ours, "causal_conv1d")


def definition(segment_ids=None, q_starts=None, state_indices=None):
    if state_indices is None:
        return functools.partial(recurrence_support.definition, segment_ids=segment_ids)
    starts = range(len(state_indices) + 1) if q_starts is None else q_starts
    return functools.partial(recurrence_support.pooled_definition, q_starts=starts, state_indices=state_indices)


def assert_right(way, arguments, packing, dtype="float32"):
    """A call that is not differentiated takes another way to the state."""
    right = in_float64(with_gradients(definition(**packing)), arguments)

    def both(arguments, packing):
        function = ours(**packing, **way)
        return function(arguments), with_gradients(function)(arguments)

    results, found = quick_jit(both)(arguments, packing)
    assert_same(found, right, dtype)
    assert_close(results, (right["out"], right["state"]), dtype)
    assert [each.dtype for each in results] == [arguments[name].dtype for name in ("x", "initial_state")]


@pytest.mark.parametrize(
    ("sizes", "packing"),
    [
        pytest.param({}, {"segment_ids": SEGMENTS}, id="segments"),
        pytest.param({"batch": 1, "states": 6}, POOLED, id="pool"),
        pytest.param({"batch": 1, "length": 3, "states": 5}, DECODED, id="decode", marks=pytest.mark.slow),
        pytest.param({"length": 2, "taps": 5}, {}, id="short", marks=pytest.mark.slow),
    ],
)
def test_values_states_and_gradients(way, sizes, packing):
    assert_right(way, inputs(**sizes), packing)


@pytest.mark.slow
def test_one_tap(way):
    arguments = inputs(1, 3, taps=1)
    found = quick_jit(with_gradients(ours(**way)))(arguments)
    right = in_float64(with_gradients(definition()), arguments)
    assert found.pop("state").shape == found.pop("initial_state").shape == (1, 0, 36)
    assert_same(found, {name: right[name] for name in found})


@pytest.mark.slow
def test_a_long_filter():
    assert_right({}, inputs(channels=3, taps=19), {"segment_ids": SEGMENTS})


def test_nan_stays_in_its_segment_and_what_a_loss_leaves_out_adds_nothing(way):
    arguments, is_kept = inputs(1, channels=3), (SEGMENTS[:1] != 1)[..., None]

    def loss(arguments):
        return jnp.where(is_kept, ours(segment_ids=SEGMENTS[:1], **way)(arguments)[0], 0).sum()

    function = quick_jit(jax.value_and_grad(loss))
    spoiled = function(arguments | {"x": np.where(is_kept, arguments["x"], np.nan)})
    jax.tree.map(np.testing.assert_array_equal, spoiled, function(arguments))


def test_traced_mistakes_spoil_only_their_sequences(way):
    arguments, starts = inputs(1, 6, 3, states=4), np.array([0, 2, 4, 6])
    packing = {"q_starts": starts, "state_indices": np.array([1, 3, 1])}
    out, pool = map(np.asarray, quick_jit(lambda x, packing: ours(**packing, **way)(x))(arguments, packing))
    right, right_pool = in_float64(definition(None, starts[1:3], [3]), arguments)
    assert np.isnan(out[0, [0, 1, 4, 5]]).all()
    assert np.isnan(pool[1]).all()
    assert_close((out[0, 2:4], pool[[0, 2, 3]]), (right[0, 2:4], right_pool[[0, 2, 3], :]))


def test_defaults_vmap_and_explain():
    x, w = normal((2, 5, 3), (2, 3, 3))
    out, state = quick_jit(jax.vmap(lambda x, w: kf.causal_conv1d(x, w, return_state=True)))(x.astype("float16"), w)
    right = [[np.convolve(x[b, :, c], w[b, ::-1, c])[:5] for c in range(3)] for b in range(2)]
    assert_close(out, np.array(right).mT, "float16")
    assert state.dtype == out.dtype == "float16"
    np.testing.assert_array_equal(state, x[:, 3:].astype("float16"))
    assert [each.name for each in kf.explain(kf.causal_conv1d, x, w[0]).kernels] == ["causal_conv1d"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_pool_of_tensors_is_written_in_place(device):
    need("torch")
    import torch

    arguments = inputs(1, states=6)
    tensors = {name: torch.tensor(array, device=device) for name, array in (arguments | POOLED).items()}
    out, pool = ours()(tensors)
    assert pool is tensors["initial_state"]
    assert_close((out.cpu().numpy(), pool.cpu().numpy()), in_float64(definition(**POOLED), arguments))


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "channels", "taps"), [(1100, 8192, 4), (333, 1001, 2)])
def test_the_default_kernels_in_bfloat16(length, channels, taps):
    need("triton")
    arguments = {name: array.astype(jnp.bfloat16) for name, array in inputs(2, length, channels, taps).items()}
    assert kf.explain(ours(), arguments).kernels[0].backend == kf.Backend.TRITON
    assert_right({}, arguments, {}, "bfloat16")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"initial_state": np.zeros((1, 4, 36), "f4")}, "has shape (1, 4, 36). Expected (B, W-1, C) = (1, 3, 36)"),
        ({"initial_state": np.zeros((9, 36, 3), "f4"), "q_starts": [0, 6], "state_indices": [0]}, "(slots, 3, 36)"),
        ({"w": np.zeros((36, 4), "f4")}, "w has shape (36, 4). Expected (W, C) = (W, 36)"),
        ({"w": np.zeros((0, 36), "f4")}, "W is 0"),
        ({"bias": np.zeros(4, "f4")}, "bias has shape (4,)"),
        ({"activation": "relu"}, 'Expected None or "silu"'),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(kf.ValidationError, match=re.escape(message)):
        kf.causal_conv1d(**inputs(1, 6) | changes)
