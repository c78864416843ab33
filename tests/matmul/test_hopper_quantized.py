"""Quantized matmuls on the `cuda` backend: on a Hopper GPU, and compiled for one that is absent."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from products_support import grouped_by_definition, rounded_rows
from support import assert_close, need, normal

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime import cuda
from kernfold._matmul.backends.act_order import with_sorted_codes
from kernfold._matmul.backends.cuda import launches
from kernfold._matmul.problems.formats import E4M3, FORMATS, Packed
from kernfold._matmul.problems.products import Product


@pytest.fixture
def hopper():
    if cuda.gpu(0).architecture != "sm_90":
        pytest.skip("The kernel is for Hopper.")


def on_hopper(test):
    return pytest.mark.gpu(pytest.mark.usefixtures("hopper")(test))


def random_weights(name, size, *shape, dtype="float32", index=None):
    """Any bytes are codes, so little need be compiled. It returns the weights in float64 too."""
    rng, kind = np.random.default_rng(0), FORMATS[name]
    qw = jax.eval_shape(lambda w: kf.quantize(w, name, size), jax.ShapeDtypeStruct(shape, "float32"))
    storage, types = qw._storage, qw._arrays
    codes = rng.integers(256, size=types.codes.shape, dtype="uint8") & (0xF7 if kind.element == E4M3 else 0xFF)
    w = codes if kind.bits == 8 else np.stack([codes & 15, codes >> 4], -2).reshape(shape)
    w = w.astype("float64") if kind.element is None else np.array(getattr(kind.element, "values", kind.element))[w]
    group = np.broadcast_to(np.arange(shape[-2]) // storage.group_size if index is None else index, shape[:-1])
    group, zeros, whole = group[..., None].astype("int32"), None, None
    if kind.element is None:
        zeros = rng.uniform(-2, 2**kind.bits + 2, types.zeros.shape).astype(dtype)
        w -= np.take_along_axis(zeros, group, -2)
    if kind.scale == "float":
        scales = factors = rng.uniform(-0.02, 0.02, types.scales.shape).astype(dtype)
    elif kind.scale == "e8m0":
        scales = rng.integers(118, 123, types.scales.shape, "uint8")
        factors = 2.0 ** (scales - 127.0)
    else:
        scales, whole = rng.integers(127, size=types.scales.shape, dtype="uint8"), rng.random(types.tensor_scale.shape)
        factors, whole = np.array(E4M3.values)[scales] * whole / 999, np.float32(whole / 999)
    packed = with_sorted_codes(Packed(codes, scales, zeros, whole, None if index is None else group), kind)
    return kf.Quantized(storage, packed), w * np.take_along_axis(factors, group, -2)


def keywords_for(tile, **more):
    """Small calls would all get small tiles by default."""
    config = tile and dict(zip(("rows", "columns", "depth", "warps", "splits", "teams"), (*tile, 1), strict=False))
    return {"backend": "cuda", "config": config, **more}


def product(x, qw, tile=None, **more):
    return jax.jit(functools.partial(kf.quantized_matmul, **keywords_for(tile, **more)))(x, qw)


@on_hopper
@pytest.mark.parametrize(
    ("name", "size", "m", "k", "n", "dtype", "scales", "tile"),
    [
        ("int4", 128, 1, 1160, 528, "bfloat16", "float32", None),
        ("int4", 64, 13, 1024, 16, "float16", "float16", (16, 256, 128, 8, 3)),
        ("int4", None, 50, 8, 272, "bfloat16", "float32", (32, 256, 128, 8, 2)),
        ("int4", 128, 1100, 520, 1040, "float16", "float32", (32, 128, 128, 8, 1)),
        ("int4", 48, 300, 1160, 528, "bfloat16", "float16", (128, 256, 128, 8, 4)),
        ("int4", 128, 130, 1024, 512, "float16", "float16", (64, 64, 128, 4, 2)),
        ("int4", 16, 5, 512, 64, "float16", "float32", None),
        ("int4", 64, 2100, 256, 4112, "bfloat16", "float32", None),
        ("int4", 32, 7, 1160, 9040, "bfloat16", "float32", (8, 64, 128, 8, 1, 4)),
        ("int4", 128, 27, 1160, 272, "bfloat16", "float32", (32, 128, 128, 16, 3, 2)),
        ("int4", 64, 70, 1160, 272, "bfloat16", "float32", (64, 128, 64, 8, 2, 2)),
        ("int4", 128, 12, 1160, 528, "bfloat16", "float32", (16, 96, 64, 8, 2, 4)),
        ("int8", 64, 5, 1160, 528, "float16", "float16", (8, 192, 128, 8, 1, 2)),
        ("mxfp4", None, 16, 1160, 528, "bfloat16", None, (16, 96, 128, 8, 5, 4)),
        ("int8", 256, 7, 1160, 528, "bfloat16", "float32", (8, 128, 256, 8, 8)),
        ("int8", None, 20, 520, 80, "float16", "float32", (32, 64, 128, 4, 1)),
        ("int8", 64, 200, 520, 272, "bfloat16", "float32", (192, 128, 64, 8, 1)),
        ("nf4", 64, 2, 1160, 528, "bfloat16", "float32", None),
        ("nf4", 64, 150, 520, 272, "float16", "float32", (256, 64, 64, 4, 2)),
        ("fp8", 128, 30, 1160, 528, "bfloat16", "float32", (32, 256, 128, 8, 1)),
        ("fp8", None, 140, 520, 272, "bfloat16", "float32", (64, 256, 128, 8, 1)),
        ("mxfp4", None, 8, 1160, 528, "bfloat16", None, (8, 256, 128, 8, 4)),
        ("mxfp8", None, 70, 520, 272, "bfloat16", None, (32, 256, 128, 8, 2)),
        ("nvfp4", None, 129, 520, 272, "bfloat16", None, (128, 128, 128, 8, 2)),
        ("nvfp8", None, 3, 520, 272, "float16", None, None),
    ],
)
def test_products(name, size, m, k, n, dtype, scales, tile):
    (qw, w), x = random_weights(name, size, k, n, dtype=scales), normal((m, k), dtype=jnp.dtype(dtype))
    assert_close(product(x, qw, tile), x.astype("float64") @ w, dtype)


@on_hopper
@pytest.mark.parametrize(
    ("name", "size", "m", "k", "dtype", "tile"),
    [
        ("int8", 128, 200, 1168, "bfloat16", (128, 256, 128, 8, 1)),
        ("int8", 384, 3, 1168, "float16", None),
        ("int8", None, 40, 2320, "bfloat16", (64, 256, 128, 8, 3)),
        ("fp8", 128, 200, 1168, "bfloat16", (128, 128, 128, 8, 1)),
        ("fp8", 32, 9, 528, "float16", (16, 256, 128, 8, 2)),
        ("fp8", None, 130, 4112, "bfloat16", (128, 256, 128, 8, 1)),
    ],
)
def test_8_bit_activations(name, size, m, k, dtype, tile):
    (qw, w), x = random_weights(name, size, k, 272), normal((m, k), dtype=jnp.dtype(dtype))
    x[0, :128], x[1, 5], x[2] = 0, np.inf, x[2] * 100
    found, right = np.array(product(x, qw, tile, activations=name, out_dtype="float32")), rounded_rows(x, qw) @ w
    # Tensor cores keep 14 bits of a sum of fp8 products.
    for rows in [0, 1, *range(3, m)], [2]:
        assert_close(found[rows], right[rows], "float16" if name == "fp8" else "float32")


@on_hopper
@pytest.mark.parametrize(
    ("name", "size", "m", "activations", "tile"),
    [
        ("nvfp4", None, 300, None, (64, 64, 64, 4, 1)),
        ("int4", 64, 40, None, (8, 64, 128, 4, 2)),
        ("fp8", 64, 900, "fp8", (64, 128, 128, 8, 1)),
    ],
)
def test_experts_with_traced_sizes(name, size, m, activations, tile):
    (qw, w), keywords = random_weights(name, size, 40, 528, 272), keywords_for(tile, activations=activations)
    call = jax.jit(lambda x, qw, sizes, offset: kf.grouped_matmul(x, qw, sizes, group_offset=offset, **keywords))
    uneven = np.random.default_rng(0).multinomial(m - 3, np.arange(80) % 4 / 120)
    one, wrong = (np.arange(80) == 7) * m, [-7, 2**31 - 1, *[4] * 78]
    for sizes, offset in (uneven, 35), (one, 0), (wrong, 0), ([0] * 80, 3), (uneven, 41):
        x = normal((m, 528), dtype=jnp.bfloat16)
        rows = rounded_rows(x, qw) if activations else x
        right = grouped_by_definition(rows, w, np.zeros((m, 272)), list(map(int, sizes)), offset)[0]
        x[~right.any(1)] = np.nan
        assert_close(call(x, qw, np.int32(sizes), np.int32(offset)), right, "bfloat16")


@on_hopper
@pytest.mark.parametrize(
    ("name", "size", "m", "dtype", "tile"),
    [
        ("int4", 128, 3, "bfloat16", None),
        ("int4", 32, 300, "bfloat16", (256, 128, 64, 8, 1)),
        ("int8", 128, 30, "float16", (32, 256, 128, 8, 2)),
        ("mxfp4", 32, 70, "bfloat16", (64, 256, 128, 8, 3)),
    ],
)
def test_act_order_with_even_groups_and_uneven_ones(name, size, m, dtype, tile):
    rng, x = np.random.default_rng(0), normal((m, 1160), dtype=jnp.dtype(dtype))
    call = jax.jit(functools.partial(kf.quantized_matmul, **keywords_for(tile)))
    for index in rng.permutation(1160) // size, rng.integers(1160 // size, size=1160):
        qw, w = random_weights(name, size, 1160, 272, index=index)
        assert_close(call(x, qw), x.astype("float64") @ w, dtype)
    qw._arrays.group_index[5] = -1
    assert np.isnan(call(x, qw)).all()


@on_hopper
def test_act_order_experts_and_their_gradient():
    rng, sizes = np.random.default_rng(0), [5, 20, 0, 31, 9, 2]
    index = np.stack([rng.permutation(256) // 64 for _ in range(4)])
    index[2, :9] = 1
    (qw, w), (x, d_out) = random_weights("int4", 64, 4, 256, 80, index=index), normal((70, 256), (70, 80))
    x, d_out = x.astype(jnp.bfloat16), d_out.astype(jnp.bfloat16)
    out, pull = jax.vjp(lambda x: kf.grouped_matmul(x, qw, sizes, group_offset=1, backend="cuda"), x)
    assert_close([out, *pull(d_out)], grouped_by_definition(x, w, d_out, sizes, 1)[:2], "bfloat16")


@on_hopper
@pytest.mark.parametrize(("rows", "is_sorted"), [(16, False), (128, False), (256, False), (32, True)])
def test_gathered_rows(rows, is_sorted):
    rng, sizes = np.random.default_rng(0), np.int32([300, 0, 41])
    qw, w = random_weights("int4", 64, 3, 520, 272, index=rng.permutation(520) // 64 if is_sorted else None)
    x, index = normal((50, 520), dtype=jnp.bfloat16), rng.integers(50, size=350, dtype="int32")
    config = {"rows": rows, "columns": 128, "depth": 128, "warps": 8, "splits": 1, "stages": 3, "teams": 2}
    call = functools.partial(launches.matmul, JaxLauncher("sm_90"), 4, Product("bfloat16", qw._storage), config)
    found = jax.jit(call)(x, qw._arrays, sizes, np.int32(0), index=index)
    assert_close(found, grouped_by_definition(x[index], w, np.zeros((350, 272)), sizes.tolist(), 0)[0], "bfloat16")


@on_hopper
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_every_small_float_and_nan(name):
    codes = np.arange(256, dtype="uint8")[None].repeat(8, 0) % (16 if name == "mxfp4" else 255)
    scales = np.full((1, 256), 120, "uint8")
    scales[0, 1], scales[0, -3] = 255, 0

    @jax.jit
    def both(codes, scales):
        qw = kf.Quantized.from_codes(codes, scales, format=name)
        return kf.quantized_matmul(jnp.eye(8, dtype="bfloat16"), qw, backend="cuda"), kf.dequantize(qw, "bfloat16")

    np.testing.assert_array_equal(*(np.asarray(each, "float32") for each in both(codes, scales)))


@on_hopper
def test_the_gradient():
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(16, size=(256, 48), dtype="uint8"), rng.integers(16, size=(4, 48), dtype="uint8")
    scales, index = normal((4, 48), dtype="float16"), np.arange(256) // 64
    qw = kf.Quantized.from_codes(codes, scales, zeros, format="int4")
    w, (x, d_out) = (codes.astype("float64") - zeros[index]) * scales[index], normal((3, 256), (3, 48), dtype="float16")
    out, pull = jax.vjp(lambda x: product(x, qw), x)
    assert_close([out, *pull(d_out)], [np.float64(x) @ w, np.float64(d_out) @ w.T], "float16")


@on_hopper
@pytest.mark.parametrize("activations", [None, "int8"])
def test_the_gradient_of_experts_and_of_many_rows(activations):
    (qw, w), sizes = random_weights("int8", 64, 2, 128, 64), [700, 390]
    x, d_out = normal((1100, 128), (1100, 64), dtype=jnp.bfloat16)
    keywords = keywords_for(None, activations=activations)

    def both(x, qw):
        first = jax.tree.map(lambda array: array[0], qw)
        return kf.grouped_matmul(x, qw, sizes, **keywords), kf.quantized_matmul(x, first, **keywords)

    (d_x,) = jax.jit(lambda x, qw: jax.vjp(lambda x: both(x, qw), x)[1]((d_out, d_out)))(x, qw)
    right = grouped_by_definition(x, w, d_out, sizes, 0)[1] + d_out.astype("float64") @ w[0].T
    assert_close(d_x, right, "bfloat16")


@on_hopper
def test_tensors_with_changing_numbers_of_rows():
    need("torch")
    from torch_support import array_of, tensor_of

    qw, w = random_weights("fp8", 128, 512, 272)
    weights = qw.to("cuda:0")
    for m, activations in (3, None), (5, None), (200, "fp8"), (333, "fp8"):
        x = normal((m, 512), dtype=jnp.bfloat16)
        found = kf.quantized_matmul(tensor_of(x, "cuda:0"), weights, activations=activations, backend="cuda")
        assert_close(array_of(found), (rounded_rows(x, qw) if activations else x.astype("float64")) @ w, "bfloat16")


@pytest.mark.jax_only
def test_hopper_takes_it_unasked_and_new_numbers_of_rows_compile_nothing(monkeypatch):
    need("nvrtc")
    sources, compile_source = set(), cuda.compile_source
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    monkeypatch.setattr(cuda, "why_unavailable", lambda: None)
    monkeypatch.setattr(cuda, "compile_source", lambda *given: sources.add(given[0]) or compile_source(*given))
    for name, activations in ("int4", None), ("mxfp4", None), ("int8", "int8"):
        qw = jax.eval_shape(lambda w, name=name: kf.quantize(w, name), jax.ShapeDtypeStruct((256, 64), "bfloat16"))
        for rows in 3, 7:
            call = functools.partial(kf.quantized_matmul, activations=activations)
            (report,) = kf.explain(call, jax.ShapeDtypeStruct((rows, 256), "bfloat16"), qw).kernels
            assert report.backend == "cuda"
    assert len(sources) == 4  # One rounds x.
    with pytest.raises(kf.UnsupportedError, match="Pass a smaller tile"):
        jax.eval_shape(lambda x, qw: product(x, qw, (256, 256, 128, 8, 1)), jnp.ones((3, 256), "bfloat16"), qw)
