"""What `explain` says of attention, which backend is chosen, and that the Hopper kernels lower at real sizes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import need, python

import kernfold as kf

SMALL_TILES = dict(backend="xla", config={"rows": 4, "columns": 4})
X = np.zeros((1, 16, 2, 8), "float32")
DOCUMENTS = np.repeat([0, 1], 8)


def in_documents(documents):
    return kf.attention(X, X, X, mask=lambda b, h, i, j: (j <= i) & (documents[i] == documents[j]), **SMALL_TILES)


def test_tiles_are_counted_and_drawn():
    (kernel,) = kf.explain(kf.attention, X, X, X, causal=True, **SMALL_TILES).kernels
    assert (kernel.tiles.empty, kernel.tiles.partial, kernel.tiles.full) == (6 / 16, 4 / 16, 6 / 16)
    assert kernel.tiles.draw().split() == ["+...", "#+..", "##+.", "###+"]
    assert kernel.tiles.draw(most=2).split() == ["+.", "#+"]
    assert "38% empty, 25% partial, 38% full" in str(kernel)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_tiles_follow_the_data_that_is_given(wrap):
    (kernel,) = kf.explain(wrap(lambda ids: in_documents(ids + 1)), jnp.asarray(DOCUMENTS)).kernels
    assert kernel.tiles.exact and kernel.tiles.draw().split() == ["+...", "#+..", "..+.", "..#+"]


def test_tiles_of_data_that_is_not_given_are_partial():
    (kernel,) = kf.explain(in_documents, jax.ShapeDtypeStruct((16,), "int32")).kernels
    assert not kernel.tiles.exact and kernel.tiles.draw().split() == ["+...", "++..", "+++.", "++++"]


def test_a_gradient_has_two_kernels():
    report = kf.explain(jax.grad(lambda q: kf.attention(q, X, X).sum()), jnp.asarray(X))
    assert [kernel.name for kernel in report.kernels] == ["attention forward", "attention backward"]


def test_numpy_arguments_before_jax_is_imported():
    program = """
        import numpy as np, kernfold as kf
        x = np.zeros((9, 1, 4), "float32")
        print(*(kernel.backend for kernel in kf.explain(kf.attention, x, x, x).kernels))
    """
    assert python(program, JAX_PLATFORMS="cpu") == "llvm"


@pytest.mark.gpu
def test_the_choice_on_a_gpu():
    def chosen(dtype, tokens=65, **arguments):
        x = jax.device_put(np.zeros((1, tokens, 2, 8), dtype), jax.devices("cuda")[0])
        return kf.explain(kf.attention, x, x, x, **arguments).kernels[0]

    need("pallas")
    need("triton")
    fastest = "pallas" if jax.devices("cuda")[0].compute_capability == "9.0" else "triton"
    assert chosen("bfloat16").backend == chosen("float16", bias=np.ones((65, 65))).backend == fastest
    assert chosen("float32").backend == chosen("bfloat16", tokens=64).backend == "triton"
    opaque = chosen("bfloat16", score=lambda s, b, h, i, j: jax.lax.lgamma(s))
    assert opaque.backend == "xla" and "lgamma" in opaque.passed_over["triton"]


def every_function(s, b, h, i, j):
    functions = "floor ceil log1p expm1 tan arcsin arccos arctan sinh cosh sin cos log sqrt exp sign round"
    total = sum(getattr(jnp, name)(s) for name in functions.split()) + jax.lax.erfc(s) + jax.lax.erf(s)
    return (
        total + jnp.arctan2(s, i) + s ** (i / 7) + s.astype("bfloat16") + s.astype("float16") + (s > j) + s.astype(int)
    )


LOWERED = {
    "one pass": (
        128,
        128,
        lambda table: dict(causal=True, q_offset=95, softcap=30, score=lambda s, b, h, i, j: s + table[i - j]),
    ),
    "wide": (256, 192, lambda table: dict(mask=lambda b, h, i, j: table[i // 8] < table[j // 8], sinks=table[:16])),
    "narrow": (20, 64, lambda table: dict(window=(99, 0), dropout=0.1, key=jax.random.key(0))),
    "every function": (64, 64, lambda table: dict(score=every_function)),
}


@pytest.mark.parametrize("name", LOWERED)
def test_the_hopper_kernels_lower_at_real_sizes(name):
    need("pallas")
    width, value_width, arguments = LOWERED[name]

    def loss(table, *qkv):
        return kf.attention(*qkv, **arguments(table), backend="pallas").sum(dtype="float32")

    blank = functools.partial(jax.ShapeDtypeStruct, dtype="bfloat16")
    operands = blank((4096,)), blank((4, 4001, 16, width)), blank((4, 4096, 4, width)), blank((4, 4096, 4, value_width))
    function = loss if name == "every function" else jax.grad(loss, (0, 1, 2, 3))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    exported = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=unchecked)(*operands)
    assert "mosaic_gpu" in exported.mlir_module() and "cudnn" not in exported.mlir_module()
