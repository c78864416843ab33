"""quantize, dequantize, and products with quantized weights."""

import functools
import importlib
from pathlib import Path

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from products_support import (
    FORMATS,
    assert_highest_precision,
    check,
    collectives,
    dense_grouped,
    make_mesh,
    on_each_backend,
    on_each_mesh,
    placed,
    scratch_bytes,
    with_gradients,
)
from scipy import stats
from support import assert_close, exact, need, normal, quick_jit, unavailable

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")

ELEMENTS = {"4": (ml_dtypes.float4_e2m1fn, 6.0), "8": (ml_dtypes.float8_e4m3fn, 448.0)}
# K is a multiple of no group and of no packing. Columns differ widely in size.
# With this seed no weight lies so near a tie that float32 and float64 would round it apart.
W = normal((2, 77, 6), seed=2) * np.float32([1, 0.02, 30, 1, 1, 1])
W[:, :32, 3], W[:, :, 4] = 0, W[:, :, 4] + 50
X = normal((4, 77), seed=1)


def normal_floats():
    """As QLoRA's authors build them: evenly spaced quantiles on each side of 0, up to 1 - (1/32 + 1/30) / 2."""
    top = 1 - (1 / 32 + 1 / 30) / 2
    above, below = (stats.norm.ppf(np.linspace(0.5, top, count + 1))[1:] for count in (8, 7))
    return np.concatenate([-below[::-1], [0], above]) / above[-1]


def nearest(values, element):
    dtype, largest = ELEMENTS[element]
    return values.clip(-largest, largest).astype(dtype).astype("float64")


def rounded_group(group, name, tensor_scale):
    if name.startswith("int"):
        low, step = group.min(), np.ptp(group) / (2 ** int(name[3]) - 1) or 1
        return low + np.round((group - low) / step) * step
    greatest = np.abs(group).max()
    if not greatest:
        return group
    if name == "nf4":
        table = normal_floats()
        return table[np.abs(group[:, None] / greatest - table).argmin(1)] * greatest
    largest = ELEMENTS[name[-1]][1]
    scale = {
        "fp": greatest / largest,
        "mx": 2 ** (np.floor(np.log2(greatest)) - np.floor(np.log2(largest))),
        "nv": nearest(np.array(greatest / largest / tensor_scale), "8") * tensor_scale,
    }[name[:2]]
    return nearest(group / scale, name[-1]) * scale


def rounded(w, name, size):
    """The formats from their definitions, one group at a time."""
    w, out = w.astype("float64"), np.zeros(w.shape)
    for *batch, column in np.ndindex(*w.shape[:-2], w.shape[-1]):
        tensor_scale = np.abs(w[*batch]).max() / 448 / ELEMENTS.get(name[-1], (0, 1))[1]
        for start in range(0, w.shape[-2], size):
            at = (*batch, slice(start, start + size), column)
            out[at] = rounded_group(w[at], name, tensor_scale)
    return out


def size_of(name):
    return {"mx": 32, "nv": 16}.get(name[:2], 20)


@functools.cache
def round_trip(name, backend="xla"):
    def both(w):
        qw = kf.quantize(w, name, None if name[:2] in ("mx", "nv") else 20, backend=backend)
        return qw, kf.dequantize(qw, backend=backend)

    return quick_jit(both)


def expert(qw, at=0):
    return jax.tree.map(lambda array: np.asarray(array)[at], qw)


@pytest.mark.parametrize(
    ("name", "backend_name"),
    [
        *((name, "xla") for name in FORMATS),
        ("int3", "reference"),
        *(pytest.param(name, "reference", marks=pytest.mark.slow) for name in ("nvfp4", "nf4", "mxfp8")),
    ],
)
def test_formats_follow_their_definitions(name, backend_name):
    qw, found = round_trip(name, backend_name)(W)
    right = rounded(W, name, size_of(name))
    for column in range(W.shape[-1]):
        assert_close(np.asarray(found)[..., column], right[..., column])
    assert (qw.shape, qw.dtype, qw.format, qw.group_size) == (W.shape, "float32", name, size_of(name))
    groups, extra = -(-77 // size_of(name)), {"in": 8, "mx": 1, "nv": 1}.get(name[:2], 4)
    assert qw.nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(qw))
    assert qw.nbytes <= 2 * 6 * (80 * int(name[-1]) / 8 + groups * extra + 4 * name.startswith("nv"))


@pytest.mark.parametrize("element", ELEMENTS)
def test_every_value_and_tie_rounds_as_in_ml_dtypes(element):
    dtype, largest = ELEMENTS[element]
    values = np.arange(2 ** int(element), dtype="uint8").view(dtype).astype("float32")
    values = np.unique(values[np.isfinite(values)])
    ties = (values[1:] + values[:-1]) / 2
    near = [np.nextafter(ties, toward) for toward in np.float32([-np.inf, np.inf])]
    cases = np.concatenate([values, ties, *near, np.float32([1.1 * largest, -1.1 * largest])])
    for part in np.array_split(cases, 2):
        w = np.resize(part, W.shape)
        # This makes every scale 1, and takes places that are tried again with the cases moved along.
        for moved in w, np.roll(w, 1, 1):
            moved = np.where(np.arange(77)[:, None] % 32 == 0, np.float32(largest), moved)
            np.testing.assert_array_equal(round_trip(f"mxfp{element}")(moved)[1], nearest(moved, element))


@pytest.mark.parametrize("name", FORMATS)
def test_extreme_weights(name):
    assert not np.asarray(round_trip(name)(0 * W)[1]).any()
    for scale in 2.0**-80, 2.0**120:
        assert_close(np.asarray(round_trip(name)(W * scale)[1]) / scale, np.asarray(round_trip(name)(W)[1]))
    # The range of a group passes float32's.
    wide = np.copysign(np.float32(2e38), W)
    assert_close(round_trip(name)(wide)[1], rounded(wide, name, size_of(name)))
    widest = np.float32(W / np.abs(W).max(-2, keepdims=True).astype("float64") * np.finfo("float32").max)
    assert_close(round_trip(name)(widest)[1], rounded(widest, name, size_of(name)))
    # The scales would be subnormal. Rounding is no coarser than the format's, or than the least normal number.
    for scale in 2.0**-112, 2.0**-119, 2.0**-123:
        tiny = W[..., [0] * 6] * scale
        error = np.abs(rounded(tiny, name, size_of(name)) - tiny).max()
        assert np.abs(np.float64(round_trip(name)(tiny)[1]) - tiny).max() <= 2 * error + 2.0**-124


@pytest.mark.parametrize("name", FORMATS)
def test_a_traced_nan_or_infinity_makes_its_group_nan(name):
    w, is_nan = W.copy(), np.zeros(W.shape, bool)
    w[0, 3, 1], w[1, 0, 5] = np.nan, -np.inf
    is_nan[0, : size_of(name), 1] = is_nan[1, : size_of(name), 5] = True
    np.testing.assert_array_equal(np.isnan(round_trip(name)(w)[1]), is_nan)


@pytest.mark.parametrize(
    ("name", "backend_name"),
    [("int3", "xla"), ("nvfp4", "xla"), ("nf4", "xla"), ("mxfp8", "xla"), ("int4", "reference")],
)
def test_the_product_and_its_gradient(name, backend_name):
    qw, w = expert(round_trip(name)(W)[0]), rounded(W[0], name, size_of(name))
    config = {"columns": 4, "stripes": 2} if backend_name == "xla" else None
    check(lambda x: kf.quantized_matmul(x, qw, backend=backend_name, config=config), lambda x: x @ w, X)


def with_numbers(qw, numbers):
    """With other scales and zero points."""
    given = iter(numbers)
    return jax.tree.map(lambda leaf: next(given) if leaf.dtype == "float32" else leaf, qw)


def numbers_of(qw):
    return [leaf for leaf in jax.tree.leaves(qw) if leaf.dtype == "float32"]


@pytest.mark.parametrize(
    ("name", "backend_name"),
    [("int3", "xla"), ("nvfp4", "xla"), pytest.param("int4", "reference", marks=pytest.mark.slow)],
)
def test_scales_have_the_gradient_that_dequantize_gives_them(name, backend_name):
    qw = round_trip(name)(W)[0]

    def ours(x, *numbers):
        learned = with_numbers(qw, numbers)
        first = kf.quantized_matmul(x, jax.tree.map(lambda array: array[0], learned), backend=backend_name)
        return first + kf.grouped_matmul(x, learned, [1, 2], backend=backend_name)

    def dense(x, *numbers):
        w = kf.dequantize(with_numbers(qw, numbers))
        return x @ w[0] + dense_grouped(x, w, [1, 2])

    found, right = (quick_jit(with_gradients(each))(X, *numbers_of(qw)) for each in (ours, dense))
    assert all(np.asarray(each).any() for each in found)
    assert_close(found, right)


@on_each_backend
def test_nan_in_the_scales_of_an_empty_group_reaches_no_gradient(name):
    qw = round_trip("int4")(W)[0]

    def ours(x, *numbers):
        return kf.grouped_matmul(x, with_numbers(qw, numbers), [3, 0], backend=name)

    def dense(x, *numbers):
        return dense_grouped(x, kf.dequantize(with_numbers(qw, numbers)), [3, 0])

    spoiled = [each.at[1].set(np.nan) for each in numbers_of(qw)]
    assert_close(quick_jit(with_gradients(ours))(X, *spoiled), quick_jit(with_gradients(dense))(X, *numbers_of(qw)))


@pytest.mark.slow
@pytest.mark.jax_only
def test_forward_mode_and_second_derivatives_in_the_scales():
    codes = np.random.default_rng(0).integers(16, size=(2, 8, 3))

    def ours(x, scales):
        qw = kf.Quantized.from_codes(codes, scales, 8, format="int4")
        return x @ jax.tree.map(lambda array: array[0], qw) + kf.grouped_matmul(x, qw, [1, 2])

    def dense(x, scales):
        w = (codes - 8) * scales.repeat(4, 1)
        return x @ w[0] + dense_grouped(x, w, [1, 2])

    def derivatives(product, x, scales):
        def in_x(scales):
            return jax.grad(lambda x: (product(x, scales) ** 2).sum())(x)

        def along_x(scales):
            return jax.jvp(lambda x: product(x, scales), (x,), (x,))[1]

        mixed = [jax.grad(lambda scales, each=each: (each(scales) ** 2).sum())(scales) for each in (in_x, along_x)]
        return jax.jacfwd(product, 1)(x, scales), jax.jacfwd(in_x)(scales), jax.jacfwd(along_x)(scales), *mixed

    arrays = normal((4, 8), (2, 2, 3))
    found = quick_jit(functools.partial(derivatives, ours))(*arrays)
    assert_close(found, exact(quick_jit(functools.partial(derivatives, dense)), *arrays))


@on_each_backend
@pytest.mark.jax_only
def test_a_gradient_through_quantize_is_refused_unless_it_is_stopped(name):
    def through(w):
        return kf.dequantize(kf.quantize(w, "int4", backend=name))

    with pytest.raises(kf.UnsupportedError, match="straight through"):
        jax.eval_shape(jax.grad(lambda w: through(w).sum()), W)
    gradient = quick_jit(jax.grad(lambda w: (w + jax.lax.stop_gradient(through(w) - w)).sum()))(W)
    np.testing.assert_array_equal(gradient, np.ones_like(W))


@pytest.mark.parametrize("name", ["int4", "mxfp4", pytest.param("nvfp8", marks=pytest.mark.slow)])
def test_float16_rows_take_weights_that_float16_cannot_hold(name):
    @quick_jit
    def products(x, qw, d_out):
        out, pull = jax.vjp(lambda x: kf.quantized_matmul(x, jax.tree.map(lambda array: array[0], qw)), x)
        return out, *pull(d_out), kf.grouped_matmul(x, qw, [1, 2])

    for of_x, of_w in (2.0**-12, 2.0**14), (2.0**12, 2.0**-30):
        (qw, w), x = round_trip(name)(W * of_w), np.float16(X * of_x)
        w, d_out = np.float64(w), x[:, :6]
        right = (
            np.float64(x) @ w[0],
            np.float64(d_out) @ w[0].T,
            exact(lambda *both: dense_grouped(*both, [1, 2]), x, w),
        )
        assert_close(products(x, qw, d_out), right, "float16")


@on_each_backend
@pytest.mark.jax_only
def test_no_default_precision_rounds_the_factors(name):
    def everything(x, w):
        qw = kf.quantize(jax.lax.stop_gradient(w), "int4")
        loss = kf.linear_cross_entropy(x, w[0], np.arange(4), backend=name)
        return (
            kf.grouped_matmul(x, w, [1, 2], backend=name)
            + kf.quantized_matmul(jnp.stack([x, x]), qw, backend=name)
            + loss[:, None]
        )

    assert_highest_precision(with_gradients(everything), X, W)


def test_bfloat16_and_leading_axes():
    def call(x, w):
        qw = kf.quantize(w, "INT8")
        first = jax.tree.map(lambda array: array[0], qw)
        one = kf.quantized_matmul(x[0, 0], first, out_dtype="float32")
        return kf.dequantize(qw), x @ qw, one

    x = X.reshape(2, 2, 77).astype(jnp.bfloat16)
    w, batched, one = map(np.asarray, quick_jit(call)(x, W.astype(jnp.bfloat16)))
    assert (w.dtype, batched.dtype, one.dtype) == ("bfloat16", "bfloat16", "float32")
    assert_close(w, rounded(W.astype(jnp.bfloat16), "int8", 77), "bfloat16")
    right = x.astype("float64") @ w.astype("float64")
    assert_close(batched, right, "bfloat16")
    assert_close(one, right[0, 0])


@on_each_backend
@pytest.mark.parametrize("transpose_w", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_quantized_experts(name, transpose_w):
    qw, w, sizes = round_trip("mxfp4")(W)[0], rounded(W, "mxfp4", 32), [1, 2]
    call = functools.partial(kf.grouped_matmul, w=qw, group_sizes=sizes, transpose_w=transpose_w, backend=name)
    x, w = (X[:, :6], w.mT) if transpose_w else (X, w)
    check(call, lambda x: dense_grouped(x, w, sizes), x)


@pytest.mark.slow
def test_scanning_over_stacked_layers():
    qw, w = round_trip("int4")(W)[0], rounded(W, "int4", 20)
    check(lambda x: jax.lax.map(jax.checkpoint(lambda one: kf.quantized_matmul(x, one)), qw), lambda x: x @ w, X)


def test_the_weights_are_never_decoded_whole():
    qw = jax.eval_shape(lambda w: kf.quantize(w, "int4", 128), jax.ShapeDtypeStruct((4096, 8192), "float32"))
    needed = scratch_bytes(jax.grad(lambda x, qw: (kf.quantized_matmul(x, qw) ** 2).sum()), (16, 4096), qw)
    assert needed < 4096 * 8192 / 2


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_weights(shape):
    def call(x, w):
        qw = kf.quantize(w, "nvfp4")
        return kf.dequantize(qw), kf.quantized_matmul(x, qw)

    assert_close(quick_jit(call)(*normal((2, shape[0]), shape)), (np.zeros(shape), np.zeros((2, shape[1]))))


@pytest.mark.slow
@on_each_mesh
@pytest.mark.jax_only
def test_sharded_columns_are_not_gathered(kind):
    mesh, w = make_mesh(kind), rounded(W[0], "int4", 20)
    x, qw = placed(mesh, X, P("a")), kf.quantize(placed(mesh, W[0], P(None, "b")), "int4", 20)
    assert_close(kf.dequantize(qw), w)

    def call(x, qw):
        return with_gradients(lambda x: kf.quantized_matmul(x, qw, config={"columns": 1}))(x)

    with jax.set_mesh(mesh):
        program = quick_jit(call).lower(x, qw).compile()
        assert_close(program(x, qw), exact(quick_jit(with_gradients(lambda x: x @ w)), X))
    assert collectives(program) == {"all-reduce"}


def with_rows_split(x, qw, axis):
    def local(x, qw):
        return jax.lax.psum(kf.quantized_matmul(x, qw), axis)

    specs = P(None, axis), jax.tree.map(lambda array: P(None if array.shape[0] % 4 else axis), qw)
    return jax.shard_map(local, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=P())(x, qw)


@pytest.mark.parametrize("size", [16, pytest.param(None, marks=pytest.mark.slow)])
def test_shard_map_may_split_rows_between_groups(size):
    x, w = X[:, :64], W[0, :64]
    found = quick_jit(lambda x, w: with_rows_split(x, kf.quantize(w, "int4", size), "a"))(x, w)
    assert_close(found, x @ rounded(w, "int4", size or 64))


@pytest.mark.parametrize(("rows", "ways"), [(1856, 8), (120, 2)])
def test_shards_that_cut_groups_are_refused(rows, ways):
    """With 120 rows the scales do split evenly, and only the partial last group shows that they no longer fit."""
    mesh = jax.sharding.AbstractMesh((ways,), ("k",), (AxisType.Auto,))

    def call(x, w):
        qw = kf.quantize(w, "int4", 16)
        specs = P(None, "k"), jax.tree.map(lambda array: P(None if len(array) % ways else "k"), qw)
        return jax.shard_map(kf.quantized_matmul, mesh=mesh, in_specs=specs, out_specs=P("k"))(x, qw)

    with pytest.raises(kf.ValidationError, match="only into whole groups"):
        jax.eval_shape(call, *normal((2, rows), (rows, 64)))


@pytest.mark.slow
@on_each_mesh
def test_under_jit_shards_may_cut_groups(kind):
    (x, w), mesh = normal((2, 72), (72, 4)), make_mesh(kind)
    call = quick_jit(lambda x, w: kf.quantized_matmul(x, kf.quantize(w, "int4", 16)))
    assert_close(call(placed(mesh, x, P(None, "b")), placed(mesh, w, P("b"))), x @ rounded(w, "int4", 16))


def test_bad_input():
    qw = round_trip("int4")(W)[0]
    for message, call in {
        "Expected one of: int2": lambda: kf.quantize(W, "int9"),
        "format is 4": lambda: kf.quantize(W, 4),
        "in 6 of its 924 entries": lambda: kf.quantize(np.where(np.arange(924).reshape(W.shape) < 6, np.nan, W), "nf4"),
        "group_size is 0": lambda: kf.quantize(W, "int4", 0),
        "group_size has dtype": lambda: kf.quantize(W, "int4", 1.5),
        r"\(..., K, N\)": lambda: kf.quantize(W[0, 0], "int4"),
        "w is quantized": lambda: kf.quantize(qw, "int4"),
        "Expected a Quantized": lambda: kf.quantized_matmul(X, W[0]),
        r"got \(77, 4\) and \(77, 6\)": lambda: kf.quantized_matmul(X.T, expert(qw)),
        r"x \(B, M, K\)": lambda: X @ qw,
        "do not fit together": lambda: kf.dequantize(expert(qw, (0, slice(8)))),
        "codes as float32": lambda: X @ expert(jax.tree.map(lambda array: array.astype("float32"), qw)),
        "Make a Quantized with": lambda: kf.Quantized(W, W),
    }.items():
        with pytest.raises(kf.ValidationError, match=message):
            call()


@pytest.mark.slow
@pytest.mark.jax_only
def test_distilgpt2_keeps_its_perplexity_at_8_bits(monkeypatch):
    need("huggingface_hub")
    need("tokenizers")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    example = importlib.import_module("quantized_distilgpt2")
    try:
        weights, tokens = example.model_and_text(64)
    except OSError as error:
        unavailable("distilgpt2", f"the model could not be downloaded: {error}")
    plain = example.perplexity(weights, tokens)
    assert 10 < plain < 300
    model = example.quantized(weights, "int8")
    assert sum(isinstance(w, kf.Quantized) for w in model.values()) == 24
    assert example.perplexity(model, tokens) == pytest.approx(plain, rel=0.02)
