"""What the tests of the matrix products and losses share."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from support import assert_close, exact, normal, quick_jit

FORMATS = [*(f"int{bits}" for bits in range(2, 9)), "nf4", "fp8", "mxfp4", "mxfp8", "nvfp4", "nvfp8"]
on_each_backend = pytest.mark.parametrize("name", ["xla", "reference"])
on_each_mesh = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def with_gradients(function):
    """The result, and the gradient in every argument for one fixed cotangent."""

    def both(*arrays):
        out = jax.eval_shape(function, *arrays)
        cotangent = normal(out.shape, seed=7).astype(jnp.bfloat16).astype("float32")

        def total(*arrays):
            out = function(*arrays)
            return (out * cotangent).sum(), out

        gradients, out = jax.grad(total, range(len(arrays)), has_aux=True)(*arrays)
        return [out, *gradients]

    return both


def check(function, dense, *arrays, dtype="float32"):
    """The value and the gradients, against JAX's autodiff of `dense` in float64."""
    found = quick_jit(with_gradients(function))(*arrays)
    assert_close(found, exact(quick_jit(with_gradients(dense)), *arrays), dtype)
    return found


def make_mesh(kind=AxisType.Explicit):
    return jax.make_mesh((2, 3), ("a", "b"), (kind,) * 2, devices=jax.devices("cpu")[:6])


def placed(mesh, array, spec):
    return jax.device_put(array, NamedSharding(mesh, spec))


def collectives(compiled):
    return set(re.findall(r" (all-gather|all-reduce|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()))


def assert_highest_precision(function, *arrays):
    """A CPU ignores precisions, so the program is read."""
    with jax.default_matmul_precision("BF16_BF16_F32"):
        products = re.findall(r"stablehlo.dot_general.*", jax.jit(function).lower(*arrays).as_text())
    assert products and all("precision = [HIGHEST, HIGHEST]" in line for line in products)


def scratch_bytes(function, *shapes):
    arguments = [each if not isinstance(each, tuple) else jax.ShapeDtypeStruct(each, "float32") for each in shapes]
    return quick_jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def dense_grouped(x, w, sizes, offset=0):
    """Each row times its own matrix."""
    group = np.searchsorted(np.cumsum(sizes), np.arange(len(x)), side="right") - offset
    is_held = (group >= 0) & (group < len(w))
    return jnp.where(is_held[:, None], jnp.einsum("mk,mkn->mn", x, w[group.clip(0, len(w) - 1)]), 0)


def grouped_by_definition(x, w, d_out, sizes, offset):
    """The result and both gradients. Sizes below 0 count as 0, and rows that do not exist are left out."""
    x, w, d_out = (array.astype("float64") for array in (x, w, d_out))
    out, d_x, d_w, start = np.zeros(d_out.shape), np.zeros(x.shape), np.zeros(w.shape), 0
    if not 0 <= offset <= len(sizes) - len(w):
        return out * np.nan, d_x * np.nan, d_w * np.nan
    for group, size in enumerate(sizes, -offset):
        rows = slice(start, start := start + max(size, 0))
        if 0 <= group < len(w):
            out[rows], d_x[rows], d_w[group] = x[rows] @ w[group], d_out[rows] @ w[group].T, x[rows].T @ d_out[rows]
    return out, d_x, d_w


def dense_moe(x, w_in, w_out, weights, bias_in=0.0, bias_out=0.0, *, experts, activation=None):
    """Every expert on every token, times the sum of the weights that the token gives it."""
    shares = (weights[..., None] * (experts[..., None] == np.arange(len(w_in)))).sum(1)
    gate, up = jnp.split(jnp.einsum("td,edf->tef", x, w_in) + bias_in, 2, -1)
    hidden = activation(gate, up) if activation else gate / (1 + jnp.exp(-gate)) * up
    return jnp.einsum("te,ted->td", shares, jnp.einsum("tef,efd->ted", hidden, w_out) + bias_out)


def masking(hidden, w, classes, value=-np.inf):
    """With one more feature, a bias that gives these classes this logit."""
    bias = np.zeros((1, w.shape[1]), w.dtype)
    bias[0, classes] = value
    return np.concatenate([hidden, np.ones((*hidden.shape[:-1], 1), hidden.dtype)], -1), np.concatenate([w, bias])


def rounded_rows(x, qw):
    """x as `activations` rounds it for these weights, one group at a time and in float64."""
    x, largest = np.array(x, "float64"), {"int8": 127, "fp8": 448}[qw.format]
    for start in range(0, x.shape[-1], qw.group_size):
        group = x[..., start : start + qw.group_size]
        greatest = np.abs(group).max(-1, keepdims=True)
        greatest = np.where(np.isfinite(greatest), greatest, np.nan)
        scaled = group * largest / np.where(greatest == 0, 1, greatest)
        codes = np.round(scaled) if qw.format == "int8" else scaled.astype(jnp.float8_e4m3fn).astype("float64")
        group[...] = codes * greatest / largest
    return x
