"""The kernels of the grouped and quantized products: on a GPU, in interpreters, and compiled for absent devices."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from products_support import FORMATS, dense_grouped, grouped_by_definition, masking, with_gradients
from support import assert_close, exact, need, normal

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime import cuda
from kernfold._matmul.backends import schedule, triton
from kernfold._matmul.problems.products import Product

gpu, interpreted, slow = pytest.mark.gpu, pytest.mark.interpreted, pytest.mark.slow


@pytest.fixture
def pretend(monkeypatch):
    return lambda *site: monkeypatch.setattr(routines, "_site", lambda *_: Site(*site))


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of the choice of a backend, which trace its launches and never run them."""
    need("triton")
    monkeypatch.setattr(triton.Triton, "launch", JaxLauncher(None))


@pytest.fixture
def kernel(request):
    name, _, place = request.param.partition("-")
    if name != "xla" and place != "tpu":
        need(name)
    device = jax.devices("cuda" if place == "gpu" else "cpu")[0]
    with jax.default_device(device), kf.options(interpret="tpu" if place == "tpu" else place == "cpu"):
        yield name


def case(name, *values):
    marks = [gpu] if name.endswith("gpu") else [interpreted]
    return pytest.param(name, *values, marks=marks + [slow] * (name == "pallas-tpu"))


def on_gpu(*names):
    return pytest.mark.parametrize("kernel", [case(f"{name}-gpu") for name in names], indirect=True)


def pulled_back(function, arrays, d_out):
    out, pull = jax.vjp(function, *arrays)
    return out, *pull(d_out.astype(out.dtype))


# Six sizes and the offset of w's four groups. 63 rows take a copy of every size.
SPLITS = [
    ([5, 135, 0, 63, 70, 20], 1),
    ([0, 0, 0, 300, 0, 0], 0),
    ([-7, 2**31 - 1, 4, 4, 4, 4], 0),
    ([1, 1, 128, 64, 1, 1], 2),
    ([0] * 6, 0),
    ([50] * 6, -(2**31)),
    ([50] * 6, 3),
]
WIDE_TILES = {"columns": 256, "stages": 3}
TPU_TILES = {"rows": 128, "columns": 128, "depth": 128}


@pytest.mark.parametrize(
    ("kernel", "dtype", "k", "n", "keywords"),
    [
        case("triton-cpu", "bfloat16", 77, 40, {"transpose_w": True, "config": {"columns": 64, "splits": 2}}),
        case("pallas-cpu", "bfloat16", 77, 40, {}),
        case("pallas-tpu", "bfloat16", 140, 8, {"config": TPU_TILES}),
        case("pallas-gpu", "bfloat16", 333, 517, {}),
        case("pallas-gpu", "float16", 3, 1024, {"transpose_w": True, "out_dtype": "float32", "config": WIDE_TILES}),
        case("triton-gpu", "bfloat16", 333, 517, {"transpose_w": True}),
        case("triton-gpu", "float32", 200, 136, {}),
    ],
    indirect=["kernel"],
)
def test_grouped_products_with_traced_sizes(kernel, dtype, k, n, keywords, request):
    @jax.jit
    def both(x, w, sizes, offset, d_out):
        def call(x, w):
            w = w.mT if "transpose_w" in keywords else w
            return kf.grouped_matmul(x, w, sizes, group_offset=offset, backend=kernel, **keywords)

        return pulled_back(call, (x, w), d_out)

    for sizes, offset in SPLITS if request.node.get_closest_marker("gpu") else (SPLITS[0], SPLITS[-1]):
        x, w, d_out = normal((300, k), (4, k, n), (300, n), dtype=jnp.dtype(dtype))
        right = grouped_by_definition(x, w, d_out, sizes, offset)
        # What no group uses may hold NaN.
        is_unused = ~right[0].any(1)
        x[is_unused] = d_out[is_unused] = w[~right[2].any((1, 2))] = np.nan
        for found, expected in zip(both(x, w, np.int32(sizes), np.int32(offset), d_out), right, strict=True):
            assert_close(found, expected, found.dtype.name)


@on_gpu("pallas", "triton")
@pytest.mark.parametrize(
    ("sizes", "k", "n"),
    [(np.random.default_rng(0).integers(0, 200, 60, "int32"), 264, 520), (np.int32([3000, 99]), 1544, 1555)],
    ids=["many groups", "unaligned rows that are read often"],
)
def test_groups_in_many_waves(kernel, sizes, k, n):
    x, w, d_out = normal((sizes.sum() + 9, k), (len(sizes), k, n), (sizes.sum() + 9, n), dtype=jnp.bfloat16)
    call = functools.partial(kf.grouped_matmul, group_sizes=sizes, backend=kernel)
    found = jax.jit(functools.partial(pulled_back, call))((x, w), d_out)
    assert_close(found, grouped_by_definition(x, w, d_out, sizes.tolist(), 0), "bfloat16")


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu"), case("pallas-gpu")], indirect=True)
def test_a_float32_cotangent_need_not_fit_float16(kernel):
    (x, w, d_out), sizes = normal((30, 16), (3, 16, 24), (30, 24)), [9, 0, 12]
    # The first group's cotangent would overflow, and the last one's underflow. The other rows are padding.
    scales = np.float32([1e6, 1, 1e-8])
    by_row = np.repeat([*scales, 1e30], [*sizes, 9])[:, None].astype("float32")
    x, w = (
        np.float16(x * np.where(by_row > 1, 1e-3, 1e4)),
        np.float16(w * np.where(scales > 1, 1e-3, 1e4)[:, None, None]),
    )
    call = functools.partial(kf.grouped_matmul, group_sizes=sizes, out_dtype="float32", backend=kernel)
    _, d_x, d_w = jax.jit(functools.partial(pulled_back, call))((x, w), d_out * by_row)
    _, right_d_x, right_d_w = grouped_by_definition(x, w, d_out * by_row, sizes, 0)
    assert_close([d_x[:9], d_x[9:], *d_w], [right_d_x[:9], right_d_x[9:], *right_d_w], "float16")


@on_gpu("pallas", "triton", "xla")
@pytest.mark.jax_only
def test_offsets_past_two_to_the_31(kernel):
    rows, call = 560_000, jax.jit(functools.partial(kf.grouped_matmul, backend=kernel))
    x, w = normal((rows, 16), (2, 16, 4096), dtype=jnp.bfloat16)
    last = call(x, w, np.int32([1000, rows - 1000]))[-8:]
    assert_close(last, x[-8:].astype("float64") @ w[1].astype("float64"), "bfloat16")


@on_gpu("pallas")
@pytest.mark.jax_only
def test_every_transformation(kernel):
    sizes = np.int32([9, 0, 12])

    def transformed(product, xs, ws):
        def layers(x, ws):
            return jax.lax.scan(jax.checkpoint(lambda x, w: (product(x, w), None)), x, ws)[0]

        gradients = with_gradients(jax.vmap(layers, (0, None)))
        return gradients(xs, ws), jax.jvp(with_gradients(product), (xs[0], ws[0]), (xs[1], ws[1]))[1]

    arrays = normal((2, 22, 16), (2, 3, 16, 16), dtype="float16")
    found = jax.jit(functools.partial(transformed, lambda x, w: kf.grouped_matmul(x, w, sizes, backend=kernel)))(
        *arrays
    )
    right = exact(jax.jit(functools.partial(transformed, functools.partial(dense_grouped, sizes=sizes))), *arrays)
    assert_close(found, right, "float16", slack=2)  # Two products round in turn.


def quantized(w, name, size):
    """With its weights before they are rounded to 16 bits. Other tests check those against the formats' definitions."""
    with jax.default_device(jax.devices("cpu")[0]):
        qw, w = jax.device_get(jax.jit(lambda w: (qw := kf.quantize(w, name, size), kf.dequantize(qw, "float32")))(w))
    return qw, w.astype("float64")


def check_quantized(kernel, qw, w, rows, dtype="bfloat16"):
    x, d_out = normal((rows, len(w)), (rows, w.shape[1]), dtype=jnp.dtype(dtype))
    # A weight within float32's rounding of a tie may go either way. Any other that is off by one bit shows.
    low, w, high = ((w * (1 + nudge)).astype(x.dtype).astype("float64") for nudge in (-(2**-22), 0, 2**-22))
    doubt = np.abs(x.astype("float64")) @ np.abs(high - low) * (dtype != "float32")

    def both(x, qw, d_out):
        return pulled_back(lambda x: kf.quantized_matmul(x, qw, out_dtype="float32", backend=kernel), [x], d_out)

    out, d_x = jax.jit(both)(x, qw, d_out)
    right = x.astype("float64") @ w
    assert_close(out, np.clip(np.nan_to_num(out), right - doubt, right + doubt))
    assert_close(d_x, d_out.astype("float64") @ w.T, dtype)


@pytest.mark.parametrize(
    ("kernel", "name", "size", "rows", "k", "n", "dtype"),
    [
        case("triton-cpu", "int4", 32, 3, 160, 12, "bfloat16"),
        case("triton-cpu", "int3", 20, 3, 77, 5, "float32"),
        case("triton-cpu", "nf4", None, 3, 77, 6, "float16"),
        *(
            case("triton-gpu", name, None if name[:2] in ("mx", "nv") else 128, 5, 600, 272, "bfloat16")
            for name in FORMATS
        ),
        case("triton-gpu", "int4", 128, 1, 1024, 512, "bfloat16"),
        case("triton-gpu", "int4", 64, 16, 1024, 520, "float16"),
        case("triton-gpu", "int4", None, 40, 333, 77, "bfloat16"),
        case("triton-gpu", "int4", 128, 300, 1024, 512, "bfloat16"),
        case("triton-gpu", "int8", 7, 70, 200, 136, "float32"),
    ],
    indirect=["kernel"],
)
def test_quantized_products(kernel, name, size, rows, k, n, dtype):
    check_quantized(kernel, *quantized(normal((k, n), dtype=jnp.dtype(dtype)), name, size), rows, dtype)


@pytest.mark.parametrize("kernel", [case("triton-cpu")], indirect=True)
@pytest.mark.jax_only
def test_vmap_reads_shared_quantized_weights_once(kernel):
    (qw, w), x = quantized(normal((2, 32, 8)), "int8", None), normal((2, 3, 32))
    call, first = functools.partial(kf.quantized_matmul, backend=kernel), jax.tree.map(lambda array: array[0], qw)
    shared = jax.jit(with_gradients(jax.vmap(jax.vmap(lambda x: call(x, first)))))
    assert "while" not in shared.lower(x).as_text()
    assert_close(shared(x), exact(with_gradients(lambda x: x @ w[0]), x))
    assert_close(call(x, qw), x @ w)


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu")], indirect=True)
def test_rows_of_a_group_need_not_be_neighbours(kernel):
    rng = np.random.default_rng(0)
    codes, zeros = rng.integers(16, size=(96, 8), dtype="uint8"), rng.integers(16, size=(3, 8), dtype="uint8")
    scales, index = normal((3, 8), dtype="float16"), rng.permutation(96) // 32
    qw = kf.Quantized.from_codes(codes, scales, zeros, format="int4", group_index=index)
    check_quantized(kernel, qw, (codes.astype("float64") - zeros[index]) * scales[index], 3)


@pytest.mark.parametrize("kernel", [case("xla-cpu"), case("triton-cpu"), case("triton-gpu")], indirect=True)
def test_stacked_act_order_weights_as_layers_and_as_experts(kernel):
    rng, (x, scales, d_out) = np.random.default_rng(0), normal((5, 77), (2, 3, 6), (5, 6))
    codes, index = rng.integers(16, size=(2, 77, 6)), np.stack([rng.permutation(77) // 32, rng.integers(3, size=77)])
    w = (codes - 8) * np.take_along_axis(np.float64(scales), index[..., None], 1)

    @jax.jit
    def found(x, index):
        qw = kf.Quantized.from_codes(codes, scales, 8, format="int4", group_index=index)
        out, d_x = pulled_back(lambda x: kf.grouped_matmul(x, qw, [2, 3], backend=kernel), [x], d_out)
        return out, d_x, jax.lax.map(lambda layer: kf.quantized_matmul(x, layer, backend=kernel), qw)

    assert_close(found(x, index), (*grouped_by_definition(x, w, d_out, [2, 3], 0)[:2], x @ w))


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu")], indirect=True)
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_every_small_float_and_nan(kernel, name, request):
    codes = np.arange(256, dtype="uint8")[None] % (16 if name == "mxfp4" else 255)
    scales = np.full((1, 256), 120, "uint8")
    # The least scale is subnormal, and the interpreter runs on a thread that flushes those.
    scales[0, 1], scales[0, -3] = 255, 0 if request.node.get_closest_marker("gpu") else 1

    @jax.jit
    def both(codes, scales):
        qw = kf.Quantized.from_codes(codes, scales, format=name)
        return kf.quantized_matmul(jnp.ones((1, 1), "bfloat16"), qw, backend=kernel), kf.dequantize(qw, "bfloat16")

    np.testing.assert_array_equal(*(np.asarray(each, "float32") for each in both(codes, scales)))


@pytest.mark.parametrize(
    ("kernel", "name", "transpose_w"),
    [case("triton-cpu", "nvfp4", False), case("triton-gpu", "mxfp4", False), case("triton-gpu", "int4", True)],
    indirect=["kernel"],
)
def test_quantized_experts(kernel, name, transpose_w):
    (qw, w), sizes = quantized(normal((3, 96, 72), dtype=jnp.bfloat16), name, 32), [3, 20, 0, 9]
    w = w.mT if transpose_w else w
    x, d_out = normal((35, w.shape[1]), (35, w.shape[2]), dtype=jnp.bfloat16)
    call = functools.partial(kf.grouped_matmul, w=qw, group_sizes=sizes, group_offset=1, transpose_w=transpose_w)
    found = jax.jit(functools.partial(pulled_back, functools.partial(call, backend=kernel)))([x], d_out)
    assert_close(found, grouped_by_definition(x, w, d_out, sizes, 1)[:2], "bfloat16")


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu")], indirect=True)
def test_weights_that_float16_cannot_hold_and_the_gradient_of_their_scales(kernel):
    codes, zeros = np.random.default_rng(0).integers(16, size=(64, 16)), np.full((2, 16), 7.5, "float32")
    x, scales = normal((3, 64), (2, 16))

    def ours(x, scales, zeros):
        qw = kf.Quantized.from_codes(codes, scales, zeros, format="int4")
        return kf.quantized_matmul(x, qw, backend=kernel)

    def dense(x, scales, zeros):
        return x @ ((codes - zeros.repeat(32, 0)) * scales.repeat(32, 0))

    ours, dense = (jax.jit(with_gradients(each)) for each in (ours, dense))
    for of_x, of_scales in (1e-3, 1e4), (1e4, 1e-9):
        arrays = np.float16(x * of_x), scales * of_scales, zeros
        (out, _, *found), (right, _, *right_found) = ours(*arrays), exact(dense, *arrays)
        assert_close(out, right, "float16")
        assert_close(found, right_found)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize(
    ("sizes", "offset", "groups", "length", "rows"),
    [
        ([5, 0, 135, 64, 86, 3], 1, 4, 300, 64),
        ([5, 6, 7], 1, 3, 130, 64),
        ([5, 6, 7], -(2**31), 3, 130, 64),
        ([1, 1], 0, 2, 2, 8),
        ([-4, 2**31 - 1, 2**31 - 1, 9], 0, 4, 70, 8),
        # These have more tiles in a group, and more groups, than the kernel takes in a step.
        ([3, 3997], 1, 1, 7000, 8),
        pytest.param(np.random.default_rng(0).integers(5, size=560), 290, 260, 999, 8, marks=slow),
    ],
)
def test_the_plan_kernel_makes_the_table_of_the_array_code(device, sizes, offset, groups, length, rows):
    need("triton")
    launch = JaxLauncher(cuda.gpu(0).architecture if device == "cuda" else None)

    def both(*given):
        bounds = schedule.bounds_of(*given, groups, length)
        tables = (schedule.plan(launch, *each, groups, length, rows) for each in (given, schedule.sizes_of(bounds)))
        return *tables, schedule.row_tiles(bounds, length, rows)

    with jax.default_device(jax.devices(device)[0]):
        found, again, right = map(np.array, jax.jit(both)(np.int32(sizes), np.int32(offset)))
    np.testing.assert_array_equal(found, again)
    for table in found, right:  # A tile that is not in use starts anywhere past its end.
        table[schedule.TOP] = np.minimum(table[schedule.TOP], table[schedule.END])
    np.testing.assert_array_equal(found, right)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
def test_the_same_launches_run_on_views_of_pytorch_tensors(device):
    need("triton")
    need("torch")
    import torch
    from torch_support import replayed

    from kernfold._core.jax.launcher import JaxLauncher

    def view(array):
        """Its rows are apart, and start at odd addresses."""
        return torch.nn.functional.pad(torch.tensor(array, device=device), (1, 2))[..., 1:-2]

    (x, w, d_out), sizes = normal((40, 96), (3, 96, 24), (40, 24), dtype="float16"), [19, 0, 17]
    bounds = torch.tensor(np.cumsum([0, *sizes]), dtype=torch.int32, device=device)
    groups = [torch.tensor(each, dtype=torch.int32, device=device) for each in (sizes, 0)]
    launch, problem = JaxLauncher(None), Product("float16")
    config = triton.default_config(Site(), problem, x, w, bounds)
    transposed = problem._replace(transpose_w=True)
    found = (
        replayed(functools.partial(triton.matmul, launch, problem, config), view(x), view(w), *groups),
        replayed(functools.partial(triton.matmul, launch, transposed, config), view(d_out), view(w), *groups),
        replayed(
            functools.partial(triton.weight_gradient, launch, config, dtype="float16"), view(x), view(d_out), bounds
        ),
    )
    assert_close([each.cpu().numpy() for each in found], grouped_by_definition(x, w, d_out, sizes, 0), "float16")

    qw, dense = quantized(w[0], "int4", 32)
    problem, packed = Product("float16", qw._storage), jax.tree.map(view, qw._packed)
    for rows in x[:1], x:
        config = triton.default_config(Site(), problem, rows, packed) | {"depth": 32, "splits": 2}
        found = replayed(functools.partial(triton.matmul, launch, problem, config), view(rows), packed)
        assert_close(found.cpu().numpy(), rows @ dense, "float16")


def abstract(*shapes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def lowered(platform, function, *operands):
    return jax.jit(with_gradients(function)).trace(*operands).lower(lowering_platforms=(platform,)).as_text()


def experts(x, w, **keywords):
    return kf.grouped_matmul(x, w, np.int32([600, 0, 300]), **keywords)


@slow
@pytest.mark.jax_only
def test_ampere_takes_triton_unasked_and_the_cpu_xla(pretend, monkeypatch, tmp_path, triton_kernels):
    need("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    pretend("cuda", (86, 84))
    operands = abstract((1000, 64), (3, 64, 64))
    assert lowered("cuda", experts, *operands).count("kernfold_cuda") == 5  # Two of the three matmuls have a plan.
    assert "custom_call" not in lowered("cpu", experts, *operands)
    qw = jax.eval_shape(lambda w: kf.quantize(w, "int4", 128), *abstract((512, 512)))
    call = functools.partial(kf.quantized_matmul, config={"depth": 32})
    jax.jit(call).trace(*abstract((1, 512)), qw).lower(lowering_platforms=("cuda",))
    assert "mma.sync" in triton_kernels["matmul"].assembly


@slow
@pytest.mark.jax_only
def test_new_numbers_of_rows_compile_no_kernel(pretend, triton_kernels):
    pretend("cuda", (86, 84))
    w, sizes, compiled = *abstract((3, 64, 64)), np.int32([60, 0, 30]), set()
    qw = jax.eval_shape(lambda w: kf.quantize(w, "int4", 128), *abstract((512, 128)))
    for x, long_x in (abstract((rows, 64), (rows, 512)) for rows in (200, 333, 1001)):
        jax.eval_shape(with_gradients(functools.partial(kf.grouped_matmul, group_sizes=sizes)), x, w)
        compiled |= {triton_kernels.pop(name) for name in ("plan", "matmul", "weight_gradient")}
        jax.eval_shape(kf.quantized_matmul, long_x, qw)
        compiled |= {triton_kernels.pop(name) for name in ("deinterleave", "matmul", "add_splits")}
    assert len(compiled) == 6


@slow
def test_the_pallas_kernels_lower_for_hopper(pretend):
    need("pallas")
    pretend("cuda", (90, 132))
    assert lowered("cuda", experts, *abstract((1000, 250), (3, 250, 390))).count("@mosaic_gpu") == 3
    mesh = jax.sharding.AbstractMesh((2,), ("v",), (jax.sharding.AxisType.Auto,))
    loss = functools.partial(kf.linear_cross_entropy, labels=np.arange(9), axis_name="v")
    split = jax.shard_map(loss, mesh=mesh, in_specs=(jax.P(), jax.P(None, "v")), out_specs=jax.P())
    program = jax.jit(split).trace(*abstract((9, 64), (64, 512))).lower(lowering_platforms=("cuda",))
    assert "@mosaic_gpu" in program.as_text()


@slow
def test_a_mapped_mean_loss_takes_one_hopper_kernel(pretend):
    need("pallas")
    # Triton's kernels turn the stored logits into gradients. Without them, a second product computes the logits again.
    need("triton")
    pretend("cuda", (90, 132))
    mesh = jax.sharding.AbstractMesh((2,), ("v",), (jax.sharding.AxisType.Auto,))

    def mean(hidden, w, labels):
        return kf.linear_cross_entropy(hidden, w, labels, softcap=5, reduction="mean")[None]

    mapped = jax.shard_map(mean, mesh=mesh, in_specs=(jax.P("v"), jax.P(), jax.P("v")), out_specs=jax.P("v"))
    for function in (
        lambda *x: mapped(*x, np.arange(8)),
        lambda *x: jax.vmap(mean, (0, None, 0))(x[0].reshape(2, 4, 64), x[1], np.eye(2, 4, dtype=int)),
    ):
        assert lowered("cuda", function, *abstract((8, 64), (64, 512))).count("@mosaic_gpu") == 1


@slow
def test_the_pallas_kernels_lower_for_a_tpu(pretend):
    pretend("tpu")
    chip = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice("TPU v5e", 1, "tpu"))
    with jax.sharding.use_abstract_mesh(chip):
        assert lowered("tpu", experts, *abstract((1000, 600), (3, 600, 700))).count("@tpu_custom_call") == 3


@pytest.mark.jax_only
def test_a_config_for_xla_still_goes_there(pretend):
    pretend("cuda", (90, 132))
    call = functools.partial(experts, config={"rows": 5})
    assert kf.explain(call, *abstract((900, 8), (3, 8, 8))).kernels[0].backend == "xla"


@pytest.mark.jax_only
def test_many_rows_share_one_decoding_on_xla(pretend, uncompiled):
    pretend("cuda", (90, 132))
    qw = jax.eval_shape(lambda w: kf.quantize(w, "int8"), *abstract((8, 8)))
    reports = [kf.explain(kf.quantized_matmul, x, qw).kernels[0] for x in abstract((1024, 8), (1025, 8))]
    assert [report.backend for report in reports] == ["triton", "xla"]


@pytest.mark.jax_only
def test_what_the_kernels_decline(pretend, uncompiled):
    x, w = abstract((900, 8), (3, 8, 8), dtype="float32")
    with pytest.raises(kf.UnsupportedError, match="needs an NVIDIA GPU"), jax.default_device(jax.devices("cpu")[0]):
        jax.eval_shape(functools.partial(experts, backend="triton"), x, w)
    pretend("cuda", (90, 132))
    (report,) = kf.explain(experts, x, w).kernels
    assert report.backend == "triton" and "float32" in report.passed_over["pallas"]
    with jax.enable_x64(True):
        assert kf.explain(functools.partial(experts, out_dtype="float64"), x, w).kernels[0].backend == "xla"


TIED = {"transpose_w": True, "softcap": 3.0}


@pytest.mark.parametrize(
    ("kernel", "dtype", "tokens", "width", "classes", "options"),
    [
        case("pallas-cpu", "bfloat16", 9, 20, 300, {}),
        case("pallas-cpu", "float16", 9, 20, 300, TIED),
        case("pallas-cpu", "bfloat16", 70, 20, 264, {**TIED, "reduction": "mean"}),
        case("pallas-gpu", "bfloat16", 333, 100, 5003, {"reduction": "sum"}),
        case("pallas-gpu", "float16", 1024, 256, 3072, TIED),
        case("pallas-gpu", "bfloat16", 333, 100, 5000, {"reduction": "sum"}),
        case("pallas-gpu", "bfloat16", 1100, 256, 3072, {**TIED, "reduction": "mean"}),
    ],
    indirect=["kernel"],
)
def test_cross_entropy(kernel, dtype, tokens, width, classes, options):
    """With a softcap there is a bias too, and every number is learned."""
    hidden, w, bias = normal((tokens, width), (width, classes), (classes,), dtype=jnp.dtype(dtype))
    labels = np.random.default_rng(0).integers(classes, size=tokens)
    labels[:3] = -100, 0, classes - 1
    config = {"columns": 256 * (1 + classes // 2000), "kept": classes // 768 * 256 or 256, "rows": 64 << tokens // 300}
    numbers, reduction = [np.float32(0.1), np.float32(0.01)], options.get("reduction", "none")
    if "softcap" in options:
        w, numbers = (w / 4).T.copy(), [*numbers, np.float32(options["softcap"]), bias]
        config["rows"] = min(config["rows"], 192)

    def dense(hidden, w, smoothing, z_loss, softcap=None, bias=None):
        logits = hidden @ w if softcap is None else softcap * jnp.tanh((hidden @ w.T + bias) / softcap)
        log_p, lse = jax.nn.log_softmax(logits), jax.nn.logsumexp(logits, 1)
        loss = (smoothing - 1) * log_p[np.arange(tokens), labels] - smoothing * log_p.mean(1) + z_loss * lse**2
        loss = jnp.where(labels < 0, 0, loss)
        return {"none": loss, "sum": loss.sum(), "mean": loss.sum() / (tokens - 1)}[reduction]

    def call(hidden, w, *numbers):
        learned = dict(zip(("label_smoothing", "z_loss", "softcap", "bias"), numbers, strict=False))
        return kf.linear_cross_entropy(hidden, w, labels, **options | learned, backend=kernel, config=config)

    right = exact(jax.jit(with_gradients(dense)), hidden, w, *numbers)
    hidden[0] = np.nan
    found = jax.jit(with_gradients(call))(hidden, w, *numbers)
    assert_close(found[0], right[0])
    assert_close(found[1:], right[1:], dtype)


@pytest.mark.parametrize("kernel", [case("pallas-cpu"), case("pallas-gpu")], indirect=True)
@pytest.mark.jax_only
def test_other_derivatives_of_a_summed_cross_entropy(kernel):
    def derivatives(loss, *arrays):
        return jax.jvp(loss, arrays, arrays)[1], *jax.jvp(jax.grad(loss, (0, 1)), arrays, arrays)[1]

    def dense(hidden, w):
        return -jax.nn.log_softmax(hidden @ w).diagonal().mean()

    arrays = [array / 2 for array in normal((9, 16), (16, 264), dtype=jnp.bfloat16)]
    call = functools.partial(kf.linear_cross_entropy, labels=np.arange(9), reduction="mean", backend=kernel)
    found = jax.jit(functools.partial(derivatives, call))(*arrays)
    assert_close(found, exact(jax.jit(functools.partial(derivatives, dense)), *arrays), "bfloat16")


@pytest.mark.parametrize("kernel", [case("pallas-cpu"), case("pallas-gpu")], indirect=True)
def test_a_summed_cross_entropy_with_masked_classes_and_nan(kernel):
    masked = np.r_[0:256, 260]
    allowed = np.setdiff1d(np.arange(272), masked)
    hidden, w = masking(*normal((9, 15), (15, 272), dtype=jnp.bfloat16), masked)
    right = exact(
        jax.value_and_grad(lambda h, w: -jax.nn.log_softmax(h @ w[:, allowed])[1:, 3].sum(), (0, 1)), hidden, w
    )

    @jax.jit
    def gradients(hidden, labels, cotangent):
        call = functools.partial(kf.linear_cross_entropy, labels=labels, reduction="sum", backend=kernel)
        return pulled_back(call, (hidden, w), cotangent)

    hidden[0], labels = np.nan, np.r_[-100, [allowed[3]] * 8]
    found = gradients(hidden, labels, np.float32(1))
    assert_close(found[0], right[0])
    assert_close(found[1:], right[1], "bfloat16")
    loss, d_hidden, d_w = gradients(hidden, np.r_[-100, 272, labels[2:]], np.float32(1))
    assert np.isnan([loss, *d_hidden[1], *d_w.ravel()]).all()
    assert_close(d_hidden[2:], right[1][0][2:], "bfloat16")
    loss, *both = gradients(hidden, labels.clip(256), np.float32(0))
    assert np.isnan(loss) and not any(np.asarray(each).any() for each in both)


@pytest.mark.parametrize(
    ("kernel", "dtype", "scale"),
    [case("pallas-cpu", "float16", 2**17), case("pallas-gpu", "float16", 2**17), case("pallas-gpu", "bfloat16", 1)],
    indirect=["kernel"],
)
def test_cross_entropy_with_masked_classes_and_tokens(kernel, dtype, scale):
    # A whole tile is masked among the classes that are kept, and another among those that are computed again.
    masked = np.r_[0:256, 300, 512:768]
    allowed = np.setdiff1d(np.arange(800), masked)
    hidden, w = masking(*(array / 16 for array in normal((9, 15), (15, 800), dtype=jnp.dtype(dtype))), masked)
    labels, weights = np.arange(9) * 30, np.float32(np.arange(9) > 1) * scale / 4

    def dense(hidden, w):
        logits = hidden @ w[:, allowed]
        lse = jax.nn.logsumexp(logits, 1)
        return lse - logits[np.arange(9), labels] + 0.01 * lse**2

    # The first token is ignored, and nothing depends on the second. The third's weight is past float16's range.
    weights[2] *= 2
    hidden[2, -1] = 0.5
    loss, *right = exact(jax.jit(lambda *arrays: pulled_back(dense, arrays, weights)), hidden, w)
    hidden[:2], loss = np.nan, np.r_[0, np.nan, loss[2:]]
    keywords = {"z_loss": 0.01, "backend": kernel, "config": {"columns": 256, "kept": 512}}
    call = functools.partial(kf.linear_cross_entropy, labels=np.r_[-100, allowed[labels[1:]]], **keywords)
    found = jax.jit(functools.partial(pulled_back, call))((hidden, w), weights)
    assert_close(found[0], loss)
    assert_close(found[1:], right, dtype)
