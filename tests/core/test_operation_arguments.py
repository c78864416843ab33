"""What the JAX operations make of unusual containers, and of integers that JAX cannot hold."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import kernfold as kf

_RNG = np.random.default_rng(0)
_X = _RNG.standard_normal((1, 4, 2, 8)).astype("float32")
_W = _RNG.standard_normal((8, 5)).astype("float32")
_PAGES = _RNG.standard_normal((2, 2, 2, 8)).astype("float32")
_CALLS = {
    "attention": lambda x: kf.attention(x, _X, _X),
    "paged": lambda x: kf.paged_attention(x[:, 0], _PAGES, _PAGES, np.int32([[0, 1]]), np.int32([3])),
    "recurrence": lambda x: kf.linear_attention(_X, _X, x),
    "grouped": lambda x: kf.grouped_matmul(x[0, :, 0], _W[None], [4]),
    "loss": lambda x: kf.linear_cross_entropy(x[0, :, 0], _W, [0, 1, 2, 3]),
}


@pytest.mark.parametrize("name", _CALLS)
def test_masked_arrays_and_symbolic_shapes_are_refused(name):
    with pytest.raises(kf.KernfoldError, match="masked entries"):
        _CALLS[name](np.ma.masked_greater(_X, 0))
    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("1, 4, 2, d"), "float32")
    with pytest.raises(kf.KernfoldError, match="symbolic shape"):
        jax.export.export(jax.jit(_CALLS[name]))(symbolic)


@pytest.mark.parametrize("name", _CALLS)
def test_byte_order_and_strides_change_nothing(name):
    odd = _X[:, ::-1].astype(">f4")[:, ::-1]
    jax.tree.map(np.testing.assert_array_equal, _CALLS[name](odd), _CALLS[name](_X))


@pytest.mark.parametrize(
    "ids",
    [
        np.int64([[0, 0, 2**32, 2**32]]),
        np.array([[0, 0, 2**32, 2**32]], ">u8"),
        [(2**53, 2**53, 2**53 + 1, 2**53 + 1)],
        (np.int64([[2**62, 2**62, 2**62 + 1, 2**62 + 1]]), np.uint64([[2**62, 2**62, 2**62 + 1, 2**62 + 1]])),
    ],
)
def test_segment_ids_keep_all_their_bits(ids):
    values = np.broadcast_to(np.float32([0, 2, 10, 20])[:, None, None], _X.shape)
    found = kf.attention(0 * _X, _X, values, segment_ids=ids)
    np.testing.assert_allclose(found[0, :, 0, 0], [1, 1, 15, 15], rtol=1e-6)


def test_a_negative_id_is_not_a_large_unsigned_one():
    pair = np.int64([[-1, -1, 5, 5]]), np.uint64([[2**64 - 1, 2**64 - 1, 5, 5]])
    found = kf.attention(_X, _X, jnp.ones_like(_X), segment_ids=pair)
    np.testing.assert_allclose(found[0, :, 0, 0], [0, 0, 1, 1], rtol=1e-6)


def test_integers_that_jax_cannot_hold_are_refused():
    with pytest.raises(kf.ValidationError, match="lowest 32 bits"):
        kf.attention(_X, _X, _X, sinks=np.int64([2**32, 0]))
    with pytest.raises(kf.ValidationError, match="4294967298"):
        kf.attention(_X, _X, _X, kv_lengths=[2**32 + 2])
    with pytest.raises(kf.ValidationError, match="finite"):
        kf.attention(_X, _X, _X, scale=10**400)
