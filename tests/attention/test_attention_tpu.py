"""The TPU kernels of attention, lowered at real sizes. The conformance suite runs them in the TPU interpreter."""

import functools
import warnings

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, normal

import kernfold as kf
from kernfold._attention.dispatch import primitive
from kernfold._core.dispatch import first_use, probe

ON_A_TPU = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice("TPU v5e", 1, "tpu"))


def every_function(s, b, h, i, j):
    waves = jnp.sin(s) + jnp.cos(s) + jnp.tan(s) + jax.scipy.special.erf(s) + jnp.tanh(s).astype("bfloat16")
    steps = jnp.floor(s) + jnp.ceil(s) + jnp.sign(s) + jnp.minimum(s, 1) + abs(i - 2 * j) // 3 + (i << 1 ^ j | h) % 5
    return waves + steps + jnp.log(s) + jnp.log1p(s) + jnp.sqrt(s) + jnp.exp(s) ** s + jax.lax.stop_gradient(s)


def documents_and_gates(table):
    return dict(
        score=lambda s, b, h, i, j: s * table[j] + table[h] * (j - i) + table[i],
        segment_ids=tuple(table[:length].astype("int32") for length in (4001, 4096)),
        sinks=table[:16],
        causal=True,
        q_offset=95,
        softcap=30,
        dropout=0.1,
        key=jax.random.key(0),
    )


LOWERED = {
    "documents and gates": (128, "bfloat16", documents_and_gates),
    "bias": (80, "float32", lambda table: dict(bias=table[:4001, None] * table, mask=table > 0, window=(999, 0))),
    "every function": (256, "bfloat16", lambda table: dict(score=every_function)),
}


def lowered(arguments, width=128, dtype="bfloat16", backend="pallas"):
    def loss(table, *qkv):
        return kf.attention(*qkv, **arguments(table), backend=backend).sum(dtype="float32")

    blank = functools.partial(jax.ShapeDtypeStruct, dtype=dtype)
    operands = blank((4096,)), blank((4, 4001, 16, width)), *[blank((4, 4096, 4, width))] * 2
    with jax.sharding.use_abstract_mesh(ON_A_TPU):
        traced = jax.jit(jax.grad(loss, (0, 1, 2, 3))).trace(*operands)
        return traced.lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("name", LOWERED)
def test_the_kernels_lower_at_real_sizes(name):
    width, dtype, arguments = LOWERED[name]
    text = lowered(arguments, width, dtype, backend=None)
    assert all(f'"kernfold_attention_{kernel}"' in text for kernel in ("forward", "dq", "dk"))


@pytest.mark.parametrize(
    ("score", "cause"),
    [(lambda table, s, i, j: s + table[abs(i - j)], "both i and j"), (lambda table, s, i, j: jnp.sinh(s), "no sinh")],
)
def test_what_mosaic_cannot_lower_goes_to_xla(score, cause):
    def arguments(table):
        return dict(score=lambda s, b, h, i, j: score(jax.lax.stop_gradient(table), s, i, j))

    with pytest.raises(kf.UnsupportedError, match=cause):
        lowered(arguments)
    if cause == "both i and j":
        assert "tpu_custom_call" not in lowered(arguments, backend=None)


def test_a_config_for_xla_goes_to_xla():
    assert "tpu_custom_call" not in lowered(lambda table: dict(config={"rows": 4096, "columns": 4096}), backend=None)


@pytest.mark.parametrize(("names", "count"), [({"items", "ring"}, 3), ({"ring"}, 0)])
def test_a_ring_has_kernels_if_every_axis_is_manual(names, count):
    auto, tokens = (jax.sharding.AxisType.Auto,) * 2, jax.P(None, "ring")
    mesh = jax.make_mesh((2, 4), ("items", "ring"), auto, devices=jax.devices("cpu"))
    ring = functools.partial(kf.ring_attention, axis_name="ring", causal=True, order="zigzag")
    call = jax.shard_map(ring, mesh=mesh, in_specs=tokens, out_specs=tokens, axis_names=names)
    x = jax.ShapeDtypeStruct((2, 8192, 4, 128), "bfloat16", sharding=jax.sharding.NamedSharding(mesh, tokens))
    traced = jax.jit(jax.grad(lambda x: call(x, x, x).sum(dtype="float32"))).trace(x)
    text = traced.lower(lowering_platforms=("tpu",)).as_text()
    assert sum(f'"kernfold_attention_{kernel}"' in text for kernel in ("forward", "dq", "dk")) == count


def test_a_step_that_does_not_compile_is_passed_over_with_one_warning(monkeypatch):
    """The CPU stands in for a TPU, and cannot compile its kernels."""
    jax_target, device = primitive.jax_target, jax.devices("cpu")[0]
    monkeypatch.setattr(primitive, "jax_target", lambda *given: jax_target(*given)._replace(platform="tpu"))
    monkeypatch.setattr(probe, "jax_device", lambda platform: device)
    monkeypatch.setattr(first_use, "_verdicts", {("attention", "pallas", "tpu", 0): None})
    q, k, v = normal(*[(5, 1, 3)] * 3)
    with warnings.catch_warnings(record=True, action="always") as caught, jax.default_device(device):
        outs = [jax.jit(lambda q: kf.attention(q, k, v))(q) for _ in range(2)]
    assert ["passes over pallas" in str(each.message) for each in caught] == [True]
    assert_close(outs[0][:, 0], jax.nn.softmax(q[:, 0] @ k[:, 0].T / 3**0.5) @ v[:, 0])
