"""The drop-ins for attention, against the functions that they replace."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import coin
from attention_support import dense, with_gradients
from support import assert_close, need, normal, quick_jit

import kernfold as kf
from kernfold.compat.flax import attention_fn
from kernfold.compat.jax_nn import dot_product_attention

Q, K, V, BIAS, X = normal((2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8), (4, 5, 7), (2, 6, 16))
MASK = coin(2, 1, 5, 7) | np.eye(5, 7, dtype=bool)
# On a GPU the originals would multiply in TF32.
pytestmark = pytest.mark.usefixtures("on_the_cpu")


def assert_alike(program, ours, original, *arrays):
    results = quick_jit(lambda *arrays: [program(each, *arrays) for each in (ours, original)])(*arrays)
    assert jax.tree.map(jnp.result_type, results[0]) == jax.tree.map(jnp.result_type, results[1])
    assert_close(*map(jax.tree.leaves, results))


def test_jax_nn_has_the_original_signature():
    def parameters(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert parameters(dot_product_attention) == parameters(jax.nn.dot_product_attention)


@pytest.mark.parametrize(
    "arguments",
    [
        dict(mask=MASK, scale=0.5, is_causal=True, return_residual=True),
        dict(local_window_size=2, query_seq_lengths=np.int32([3, 9]), key_value_seq_lengths=np.int32([2, 6])),
        dict(local_window_size=(0, 3), implementation="xla"),
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_jax_nn_gives_the_original_results(arguments):
    def program(attention, *arrays):
        return with_gradients(functools.partial(attention, **arguments), *arrays)

    assert_alike(program, dot_product_attention, jax.nn.dot_product_attention, Q, K, V, BIAS)


def test_jax_nn_without_a_batch_and_without_keys():
    q, k, v = (each[0].astype("bfloat16") for each in (Q, K, V))
    call = functools.partial(dot_product_attention, mask=np.tri(5, 7, -1, dtype=bool), return_residual=True)
    out, lse = jax.device_get(quick_jit(call)(q, k, v))
    assert (out.shape, lse.shape, lse.dtype) == (q.shape, q.shape[:2], q.dtype)
    assert not out[0].any()
    np.testing.assert_array_equal(out[1], v[0].repeat(2, 0))
    with pytest.raises(kf.ValidationError, match="implementation is 'flash'"):
        dot_product_attention(Q, K, V, implementation="flash")


@pytest.fixture
def flax():
    need("flax")
    import flax.linen
    import flax.nnx

    return flax


def constant(key, shape, dtype):
    """An initializer with nothing to compile."""
    return jnp.asarray(normal((*shape,), seed=len(shape)) * 0.2 + np.sin(np.arange(shape[-1])) * 0.1, dtype)


def decoded(step, cache, x):
    return jax.lax.scan(step, cache, x.swapaxes(0, 1)[:, :, None])[1]


def test_linen_in_training_and_decoding(flax):
    def program(function, x):
        layer = functools.partial(flax.linen.MultiHeadAttention, 4, attention_fn=function, kernel_init=constant)
        variables = layer(decode=True).init(jax.random.key(0), x)
        weights = {"params": variables["params"]}

        def step(cache, token):
            return layer(decode=True).apply(weights | cache, token, mutable=["cache"])[::-1]

        call = functools.partial(layer().apply, weights, mask=flax.linen.make_causal_mask(x[..., 0]))
        return with_gradients(call, x), decoded(step, {"cache": variables["cache"]}, x)

    assert_alike(program, attention_fn, flax.linen.dot_product_attention, X)


def test_nnx_in_training_and_decoding(flax):
    nnx = flax.nnx

    def program(function, x):
        layer = nnx.MultiHeadAttention(
            4, 16, num_kv_heads=2, attention_fn=function, kernel_init=constant, rngs=nnx.Rngs(0)
        )
        layer.init_cache(x.shape)
        structure, state = nnx.split(layer)

        def step(state, token):
            copy = nnx.merge(structure, state)
            out = copy(token, decode=True)
            return nnx.state(copy), out

        call = functools.partial(layer, mask=coin(2, 1, 1, 6, chance=0.9).astype("float32"), decode=False)
        return with_gradients(call, x), decoded(step, state, x)

    assert_alike(program, attention_fn, nnx.dot_product_attention, X)


def test_flax_promotes_dtypes_and_takes_a_bias_and_is_causal(flax):
    def program(function, q, k, v, bias):
        return function(q, k.astype("float16"), v, bias, is_causal=True, dropout_rate=0.5, deterministic=True)

    assert_alike(program, attention_fn, flax.nnx.dot_product_attention, Q, K, V, BIAS)


@pytest.mark.parametrize("broadcast", [True, False])
def test_flax_dropout_is_broadcast_when_asked(broadcast):
    """With one-hot values, the result is the matrix of weights."""
    v = np.broadcast_to(np.eye(7, dtype="float32")[:, None], (2, 7, 2, 7))

    def weights():
        dropped = attention_fn(Q, K, v, BIAS, MASK, broadcast, jax.random.key(0), 0.5, window=(None, 1))
        return dropped, dense(Q, K, v, bias=BIAS, mask=MASK, window=(None, 1))

    dropped, whole = jax.device_get(quick_jit(weights)())
    assert_close(dropped, 2 * whole * (dropped > 0))
    survives, falls = (dropped > 0).any((0, 2)), ((dropped == 0) & (whole > 0)).any((0, 2))
    assert survives.any() and falls.any()
    assert (survives & falls).any() != broadcast


def test_what_flax_cannot_have(flax):
    layer = flax.linen.MultiHeadAttention(4, attention_fn=attention_fn)
    with pytest.raises(kf.UnsupportedError, match="cannot sow"):
        jax.eval_shape(lambda: layer.init(jax.random.key(0), X, sow_weights=True))
    with pytest.raises(kf.UnsupportedError, match="custom einsum"):
        attention_fn(Q, K, V, qk_attn_weights_einsum=jnp.einsum)
    with pytest.raises(kf.UnsupportedError, match="broadcast_dropout=False"):
        attention_fn(Q, K, V, dropout_rate=0.1, sinks=np.zeros(4))
