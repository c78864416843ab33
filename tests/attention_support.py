"""What the tests of attention share: the setups, the dense definition, and the tolerance."""

import contextlib
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import in_float64, need, quick_jit

import kernfold as kf


class AttentionSetup(NamedTuple):
    backend: str
    platform: str
    on_tpu: bool = False

    @property
    def is_interpreted(self):
        return self.platform == "cpu" and self.backend in ("pallas", "triton")

    @property
    def marks(self):
        holds = {"gpu": self.platform == "cuda", "interpreted": self.is_interpreted, "slow": self.on_tpu}
        return [getattr(pytest.mark, name) for name in holds if holds[name]]

    @contextlib.contextmanager
    def entered(self):
        if self.backend in ("pallas", "triton") and not self.on_tpu:
            need(self.backend)
        # Tiles as small as the kernels', and not square, so that short sequences meet every kind.
        config = {"rows": 64, "columns": 48} if self.backend == "xla" else None
        config, interpret = ({"queries": 128, "keys": 128}, "tpu") if self.on_tpu else (config, self.is_interpreted)
        options = kf.options(backend=self.backend, interpret=interpret, config=config)
        with options, jax.default_device(jax.devices(self.platform)[0]):
            yield self

    def jit(self, function):
        return quick_jit(function) if self.platform == "cpu" else jax.jit(function)


SETUPS = {
    "reference": AttentionSetup("reference", "cpu"),
    "xla": AttentionSetup("xla", "cpu"),
    "llvm": AttentionSetup("llvm", "cpu"),
    "pallas-interpreted": AttentionSetup("pallas", "cpu"),
    "triton-interpreted": AttentionSetup("triton", "cpu"),
    "tpu-interpreted": AttentionSetup("pallas", "cpu", on_tpu=True),
    "pallas-gpu": AttentionSetup("pallas", "cuda"),
    "triton-gpu": AttentionSetup("triton", "cuda"),
    "xla-gpu": AttentionSetup("xla", "cuda"),
}
PLAIN = ("reference", "xla")
KERNELS = ("pallas-gpu", "triton-gpu")
INTERPRETED = ("pallas-interpreted", "triton-interpreted")


def on(*names):
    """Run a test that takes the `setup` fixture on each of these setups."""
    return pytest.mark.parametrize(
        "setup", [pytest.param(name, marks=SETUPS[name].marks) for name in names], indirect=True
    )


def on_grid(function, b, h, i, j, *logits):
    """A function of scalars for each pair, as (B, H, T, S). i is (B, T), and the other indices are vectors."""
    for axes in ((None, None, None, 0), (None, None, 0, None), (None, 0, None, None), (0, None, 0, None)):
        function = jax.vmap(function, (0,) * len(logits) + axes)
    return function(*logits, b, h, i, j)


def _kept_pairs(indices, offset, causal, window, mask, segment_ids, q_lengths, kv_lengths):
    size = len(indices[0]), len(indices[1]), indices[2].shape[1], len(indices[3])
    i, j = np.indices(size[2:], "int32", sparse=True)

    def each_item(value):
        return jnp.reshape(jnp.asarray(value), (-1, 1, 1, 1))

    queries, keys = (
        full if given is None else jnp.clip(each_item(given), 0, full)
        for given, full in zip((q_lengths, kv_lengths), size[2:], strict=True)
    )
    if offset is None:
        is_padded_self_attention = size[2] == size[3] and (q_lengths is None) != (kv_lengths is None)
        offset = 0 if is_padded_self_attention else keys - queries
    position, (left, right) = i + each_item(offset), window or (None, None)
    keep = jnp.broadcast_to((i < queries) & (j < keys), size)
    if causal:
        keep &= j <= position
    if left is not None:
        keep &= position - left <= j
    if right is not None:
        keep &= j <= position + right
    if mask is not None:
        keep &= on_grid(mask, *indices) if callable(mask) else mask
    if segment_ids is not None:
        of_q, of_k = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        keep &= of_q[:, None, :, None] == of_k[:, None, None, :]
    return keep


def dense_with_pairs(
    q, k, v, *, causal=False, window=None, scale=None, softcap=None, bias=None, score=None, mask=None,
    segment_ids=None, q_lengths=None, kv_lengths=None, q_offset=None, sinks=None, weights=1, rounded=lambda p: p,
):  # fmt: skip
    """(out, lse), and which pairs count. Products are in q's dtype, and the softmax in at least float32."""
    (items, rows, heads, width), columns, wide = q.shape, k.shape[1], jnp.promote_types(q.dtype, "float32")
    b, h, i, j = (np.arange(n, dtype="int32") for n in (items, heads, rows, columns))
    indices = b, h, i + jnp.broadcast_to(jnp.asarray(0 if q_offset is None else q_offset, "int32"), items)[:, None], j
    keep = _kept_pairs(indices, q_offset, causal, window, mask, segment_ids, q_lengths, kv_lengths)

    k, v = (jnp.repeat(each, heads // k.shape[2], 2) for each in (k, v))
    s = jnp.einsum("bihd,bjhd->bhij", q, k).astype(wide) * (width**-0.5 if scale is None else scale)
    if softcap is not None:
        s = softcap * jnp.tanh(s / softcap)
    if bias is not None:
        s += bias
    if score is not None:
        s = on_grid(score, *indices, jnp.where(keep, s, 0)).astype(wide)
    s = jnp.where(keep, s, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    shift = jax.lax.stop_gradient(jnp.maximum(s.max(-1, keepdims=True, initial=jnp.finfo(wide).min), sink))
    total = jnp.exp(s - shift).sum(-1, keepdims=True) + jnp.exp(sink - shift)
    divisor = jnp.where(total == 0, 1, total)
    out = jnp.einsum("bhij,bjhd->bihd", (rounded(jnp.exp(s - shift)) / divisor * weights).astype(q.dtype), v)
    return (out, jnp.where(total == 0, -jnp.inf, shift + jnp.log(divisor))[..., 0].swapaxes(1, 2)), s != -jnp.inf


def dense(q, k, v, return_lse=False, **arguments):
    (out, lse), _ = dense_with_pairs(q, k, v, **arguments)
    return (out, lse) if return_lse else out


def to_fp8(p):
    """Round the weights of plain attention, which float64 leaves exact. They are scaled to fill the format's range."""
    return p if p.dtype == "float64" else (256 * p).astype("float8_e4m3fn").astype(p.dtype) / 256


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def exact_and_plain(function):
    """`function` on the CPU, twice: in float64, and in the dtypes that it is given."""

    @quick_jit
    def twice(*arrays):
        return function(*jax.tree.map(lambda x: x.astype("float64") if is_float(x) else x, arrays)), function(*arrays)

    def call(*arrays):
        with in_float64():
            return jax.tree.map(np.asarray, twice(*arrays))

    return call


def assert_as_accurate(actual, exact, plain):
    """In each array, at most twice the error of the plain implementation, or else one rounding of the result."""

    def complaint(path, actual, exact, plain):
        name, epsilon = jax.tree_util.keystr(path), float(jnp.finfo(actual.dtype).eps)
        assert (actual.shape, actual.dtype) == (plain.shape, plain.dtype), name
        actual, plain, finite = np.asarray(actual).astype("float64"), plain.astype("float64"), np.isfinite(exact)
        assert not np.isnan(exact).any() and np.isfinite(plain[finite]).all(), f"{name} has no right value"
        if (actual[~finite] != exact[~finite]).any():
            return f"{name} is not infinite where it should be"
        error, plain_error = (np.abs(each[finite] - exact[finite]).max(initial=0) for each in (actual, plain))
        if error <= max(2 * plain_error, epsilon * np.abs(exact[finite]).max(initial=0)):
            return None
        return f"{name} is off by {error:.3g}, and the plain implementation by {plain_error:.3g}"

    complaints = jax.tree.leaves(jax.tree.map_with_path(complaint, actual, exact, plain))
    assert not complaints, "\n".join(complaints)


def assert_like_dense(setup, program, *arrays):
    """`program(attention, *arrays)` gives the same with kf.attention as with the dense definition."""
    expected = exact_and_plain(functools.partial(program, dense))(*arrays)
    assert_as_accurate(setup.jit(functools.partial(program, kf.attention))(*arrays), *expected)


def with_gradients(function, *arrays):
    """A function's results, and the gradients of a fixed mixture of them."""
    results, pull = jax.vjp(function, *arrays)

    def cotangent(result):
        # Eighths are the same numbers in every dtype.
        eighths = np.random.default_rng(1).integers(-16, 17, result.shape)
        return jnp.zeros_like(result) + (eighths / 8).astype(result.dtype)

    return results, pull(jax.tree.map(cotangent, results))


def dropout_pattern(key, rate, size, **arguments):
    """Which of (B, H, T, S) pairs survive on the reference backend: with one-hot values, the result shows each."""
    items, heads, rows, columns = size

    def survivors(key):
        q, k = jnp.zeros((items, rows, heads, 1)), jnp.zeros((items, columns, 1, 1))
        return kf.attention(q, k, jnp.eye(columns)[:, None], dropout=rate, key=key, **arguments).swapaxes(1, 2) > 0

    with SETUPS["reference"].entered():
        return np.asarray(quick_jit(survivors)(key))
