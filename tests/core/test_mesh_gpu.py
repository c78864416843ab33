"""The fast kernels on a GPU, inside shard_map and under a mesh of one device."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import dense
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from products_support import dense_grouped, with_gradients
from support import assert_close, exact, need, normal

import kernfold as kf

pytestmark = pytest.mark.gpu
SIZES = np.array([70, 0, 121], "int32")
QKV = normal(*[(1, 384, 2, 64)] * 3, dtype=jnp.bfloat16)
X, W = normal((200, 64), (3, 64, 72), dtype=jnp.bfloat16)


def mesh_of_one(kind=AxisType.Explicit):
    return jax.make_mesh((1,), ("d",), (kind,), devices=jax.devices("cuda")[:1])


def check(function, definition, arrays, mesh, spec, slack=1):
    right = exact(jax.jit(with_gradients(definition)), *arrays)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(arrays, spec)
        program = jax.jit(with_gradients(function)).lower(*arrays).compile()
        assert_close(program(*arrays), right, "bfloat16", slack)
    return program.as_text()


def placed(way, function, spec):
    if way == "shard_map":
        return jax.shard_map(function, in_specs=spec, out_specs=spec), mesh_of_one()
    return function, mesh_of_one(AxisType.Auto if way == "auto" else AxisType.Explicit)


CALLS = {"pallas": "mosaic_gpu", "triton": "kernfold_cuda"}
in_each_way = pytest.mark.parametrize(
    ("way", "name"), [("shard_map", "pallas"), ("explicit", "pallas"), ("shard_map", "triton"), ("auto", "triton")]
)


@in_each_way
def test_attention(way, name):
    need(name)
    function, mesh = placed(way, functools.partial(kf.attention, causal=True, backend=name), P(None, None, "d"))
    assert CALLS[name] in check(function, functools.partial(dense, causal=True), QKV, mesh, P(None, None, "d"), 2)


@pytest.mark.parametrize(("order", "name"), [("zigzag", "pallas"), ("contiguous", "triton")])
def test_ring_attention(order, name):
    need(name)
    ring = functools.partial(kf.ring_attention, axis_name="d", order=order, causal=True, backend=name)
    function, mesh = placed("shard_map", ring, P(None, "d"))
    assert CALLS[name] in check(function, functools.partial(dense, causal=True), QKV, mesh, P(None, "d"), 2)


@in_each_way
def test_grouped_matmul(way, name):
    need(name)
    function, mesh = placed(way, functools.partial(kf.grouped_matmul, group_sizes=SIZES, backend=name), P("d"))
    assert CALLS[name] in check(function, functools.partial(dense_grouped, sizes=SIZES), [X, W], mesh, P("d"))


@pytest.mark.parametrize("way", ["shard_map", "explicit"])
def test_quantized_matmul_takes_its_kernel_unasked(way):
    need("triton")
    qw = jax.device_get(kf.quantize(W[0], "int4", 32))
    w = np.asarray(kf.dequantize(qw), "float64")
    function, mesh = placed(way, lambda x: kf.quantized_matmul(x, qw), P("d"))
    assert CALLS["triton"] in check(function, lambda x: x @ w, [X], mesh, P("d"))


def test_cross_entropy_with_an_axis_for_the_vocabulary():
    need("pallas")
    (hidden, w), labels = normal((70, 64), (64, 1024), dtype=jnp.bfloat16), np.arange(70) * 14
    local = functools.partial(
        kf.linear_cross_entropy, labels=labels, axis_name="d", config={"columns": 512, "kept": 512}
    )

    def definition(hidden, w):
        return -jax.nn.log_softmax(hidden @ w)[np.arange(70), labels]

    specs = [P(), P(None, "d")]
    function = jax.shard_map(local, in_specs=tuple(specs), out_specs=P())
    # The forward kernel runs only once.
    assert check(function, definition, [hidden, w], mesh_of_one(), specs).count('target="mosaic_gpu') == 2


@pytest.mark.parametrize("operation", [kf.all_gather_matmul, kf.reduce_scatter_matmul])
def test_collective_products(operation):
    function, mesh = placed("shard_map", functools.partial(operation, axis_name="d"), P("d"))
    check(function, jnp.matmul, [X, W[0]], mesh, P("d"))
