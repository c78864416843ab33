"""The expert layer against its definition, on every backend, from both frameworks and on several devices."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType
from products_support import check, collectives, dense_moe, make_mesh, on_each_mesh, placed, with_gradients
from support import assert_close, exact, host, need, normal, quick_jit

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime.devices import jax_gpu_figures
from kernfold._matmul.backends import routing, schedule
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.problems import activation as reader

gpu, interpreted, slow = pytest.mark.gpu, pytest.mark.interpreted, pytest.mark.slow


def layer(tokens=9, features=6, width=5, count=4, k=3, dtype="float32"):
    """x, w_in, w_out, weights and both biases, and experts among which are -1 and repeats."""
    shapes = (tokens, features), (count, features, 2 * width), (count, width, features), (tokens, k)
    x, w_in, w_out, *rest = normal(*shapes, (count, 2 * width), (count, features))
    arrays = x, w_in / features**0.5, w_out / width**0.5, *rest
    experts = np.random.default_rng(1).integers(-1, count, (tokens, k), "int32")
    return [each.astype(jnp.dtype(dtype)) for each in arrays], experts


def moe(x, w_in, w_out, weights, bias_in=None, bias_out=None, *, experts, transpose_w=False, **keywords):
    w_in, w_out = (w_in.mT, w_out.mT) if transpose_w else (w_in, w_out)
    keywords |= {"bias_in": bias_in, "bias_out": bias_out, "transpose_w": transpose_w}
    return kf.moe(x, w_in, w_out, experts, weights, **keywords)


def given(function, **keywords):
    return functools.partial(function, **keywords)


def geglu(gate, up):
    return gate * (1 + jax.lax.erf(gate / 2**0.5)) / 2 * up


def clamped(gate, up, alpha=1.702, limit=1.0):
    gate = jnp.minimum(gate, limit)
    return gate * jax.nn.sigmoid(alpha * gate) * (jnp.clip(up, -limit, limit) + 1)


def normalized(gate, up):
    return gate / jnp.linalg.norm(gate, axis=-1, keepdims=True) * up


@pytest.mark.parametrize(
    ("backend", "activation", "definition", "transpose_w"),
    [
        ("xla", "swiglu", None, False),
        ("xla", "geglu", geglu, True),
        ("reference", clamped, clamped, False),
        pytest.param("reference", normalized, normalized, True, marks=slow),
        pytest.param("xla", normalized, normalized, False, marks=slow),
    ],
)
def test_values_and_gradients(backend, activation, definition, transpose_w):
    arrays, experts = layer()
    call = given(moe, experts=experts, activation=activation, backend=backend, transpose_w=transpose_w)
    check(call, given(dense_moe, experts=experts, activation=definition), *arrays)


def test_arrays_that_the_activation_closes_over_have_gradients():
    check_captured()


def check_captured(**keywords):
    arrays, experts = layer(tokens=4)

    def closing(function):
        def call(alpha, scale, x):
            def activation(gate, up):
                return clamped(gate, up, alpha) * scale

            return function(x, *arrays[1:4], experts=experts, activation=activation)

        return call

    check(closing(given(moe, **keywords)), closing(dense_moe), np.float32(1.5), normal((5,)), arrays[0])


def test_only_the_same_activation_shares_a_program(caplog):
    arrays, experts = layer(tokens=2, k=1)
    for factor, is_new in (2.0, True), (2.0, False), (2.0001, True):
        activation = functools.partial(lambda factor, gate, up: gate * factor + up, factor)
        caplog.clear()
        with jax.log_compiles():
            found = moe(*arrays[:4], experts=experts, activation=activation)
        assert ("kernfold_moe" in caplog.text) == is_new
        assert_close(found, exact(given(dense_moe, experts=experts, activation=activation), *arrays[:4]))


@pytest.mark.parametrize("backend", ["xla", pytest.param("reference", marks=slow)])
def test_what_is_skipped_leaks_nothing_and_a_traced_mistake_is_its_token_alone(backend):
    check_routings(backend, *layer(count=5))


def check_routings(backend, arrays, experts, slack=1, **keywords):
    """One program, with the experts traced. What a routing does not use holds NaN."""
    count, dtype = len(arrays[1]), arrays[0].dtype.name
    wrong = np.where(experts == 1, 0, experts)
    wrong[0], wrong[2, 0], wrong[5, -1] = -1, count, -2
    definition = keywords.get("activation")

    @quick_jit
    def call(experts, *arrays):
        return with_gradients(given(moe, experts=experts, backend=backend, **keywords))(*arrays)

    @quick_jit
    def dense(experts, *arrays):
        return with_gradients(given(dense_moe, experts=experts, activation=definition))(*arrays)

    for chosen in experts, wrong, np.full_like(experts, count - 1), np.full_like(experts, -1):
        right = [each.copy() for each in exact(functools.partial(dense, chosen), *arrays)]
        is_wrong, is_idle = (chosen < -1) | (chosen >= count), ~np.isin(np.arange(count), chosen)
        right[0][is_wrong.any(1)] = right[1][is_wrong.any(1)] = right[4][is_wrong] = np.nan
        poisoned = [each.copy() for each in arrays]
        unused = (chosen == -1).all(1), is_idle, is_idle, chosen == -1, is_idle, is_idle
        for array, is_unused in zip(poisoned, unused, strict=False):
            array[is_unused] = np.nan
        assert_close(call(chosen, *poisoned), right, dtype, slack)


def check_quantized(backend, formats, dtype, sizes=(9, 32, 16), slack=1):
    """The gradients of x, the weights and the scales."""
    (x, w_in, w_out, weights, *biases), experts = layer(*sizes, dtype=dtype)
    matrices = [kf.quantize(w, name, 16) if name else w for w, name in zip((w_in, w_out), formats, strict=True)]
    leaves, tree = jax.tree.flatten(matrices)
    floats = [at for at, each in enumerate(leaves) if jnp.issubdtype(each.dtype, jnp.floating)]

    def rebuilt(moving):
        replaced = dict(zip(floats, moving, strict=True))
        return jax.tree.unflatten(tree, [replaced.get(at, each) for at, each in enumerate(leaves)])

    def call(x, weights, *moving):
        return moe(x, *rebuilt(moving), weights, *biases, experts=experts, backend=backend)

    def dense(x, weights, *moving):
        decoded = (kf.dequantize(w, "float64") if isinstance(w, kf.Quantized) else w for w in rebuilt(moving))
        return dense_moe(x, *decoded, weights, *biases, experts=experts)

    arrays = x, weights, *(leaves[at] for at in floats)
    right = exact(quick_jit(with_gradients(dense)), *arrays)
    assert_close(quick_jit(with_gradients(call))(*arrays), right, dtype, slack)


@pytest.mark.parametrize(
    ("backend", "formats"),
    [("xla", ("int4", "mxfp4")), ("llvm", ("mxfp4", None)), pytest.param("reference", (None, "nf4"), marks=slow)],
)
def test_quantized_matrices(backend, formats):
    check_quantized(backend, formats, "float32")


@slow
def test_vmap_forward_mode_and_a_second_derivative():
    (x, *rest), experts = layer(tokens=4)

    def transformed(function):
        def slope(x):
            return jax.grad(lambda x: (function(x, *rest[:3], experts=experts) ** 2).sum())(x)

        return lambda xs: jax.vmap(lambda x: jax.jvp(slope, (x,), (x,))[1])(xs)

    xs = np.stack([x, x[::-1]])
    assert_close(quick_jit(transformed(moe))(xs), exact(quick_jit(transformed(dense_moe)), xs), slack=4)


@pytest.mark.parametrize("shape", [(0, 6, 5, 4, 3), (9, 6, 5, 4, 0), (9, 0, 5, 4, 3)])
def test_nothing_to_do(shape):
    tokens, features, width, count, k = shape
    arrays = map(np.ones, ((tokens, features), (count, features, 2 * width), (count, width, features), (tokens, k)))
    assert_close(moe(*arrays, experts=np.zeros((tokens, k), int)), np.zeros((tokens, features)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"experts": np.full((9, 3), 4)}, "experts holds 4, but there are 4 experts"),
        ({"experts": np.full((9, 3), -2)}, "or -1 to skip one"),
        ({"experts": np.full((9, 3), 2**32)}, "experts holds 4294967296"),
        ({"experts": np.zeros((9, 3))}, "Expected integer values"),
        ({"experts": np.zeros(9, int)}, r"Expected \(T, k\), with T = 9"),
        ({"weights": np.ones((9, 2))}, r"weights has shape \(9, 2\). Expected \(T, k\) = \(9, 3\)"),
        ({"bias_in": np.ones((4, 5))}, r"Expected \(E, 2F\) = \(4, 10\)"),
        ({"bias_out": np.ones(6)}, r"Expected \(E, D\) = \(4, 6\)"),
        ({"w_in": np.ones((4, 6, 5))}, r"w_in \(E, D, 2F\) and w_out \(E, F, D\); got"),
        ({"w_in": np.ones((0, 6, 10)), "w_out": np.ones((0, 5, 6))}, "at least one expert"),
        ({"transpose_w": True}, "These fit transpose_w=False"),
        ({"activation": "relu"}, 'Expected "swiglu", "geglu" or a function'),
        ({"activation": lambda gate, up: gate.sum()}, "Expected one array of their shape"),
        ({"activation": lambda gate: gate}, "could not be traced"),
        ({"activation": lambda gate, up: np.tanh(gate)}, "use JAX's functions"),
        ({"axis_name": "a"}, "inside jax.shard_map"),
    ],
)
def test_bad_input(change, message):
    arrays, experts = layer()
    with pytest.raises(kf.ValidationError, match=message):
        kf.moe(**dict(zip(("x", "w_in", "w_out", "weights"), arrays, strict=False), experts=experts) | change)


def test_too_many_pairs_are_refused():
    shapes = (2**28, 1), (1, 1, 2), (1, 1, 1), (2**28, 8), (2**28, 8)
    types = map(jax.ShapeDtypeStruct, shapes, ["float32"] * 3 + ["int32", "float32"])
    with pytest.raises(kf.ValidationError, match=r"at most 2\*\*30"):
        jax.eval_shape(kf.moe, *types)


def expert_parallel(mesh, names, **keywords):
    def local(experts, alpha, *arrays):
        return moe(*arrays, experts=experts, activation=given(smooth, scale=alpha), axis_name=names, **keywords)

    return jax.shard_map(local, mesh=mesh, in_specs=(P(names), P(), *[P(names)] * 6), out_specs=P(names))


@pytest.mark.parametrize("names", [("a", "b"), pytest.param("b", marks=slow)])
def test_tokens_travel_to_their_experts_and_none_is_dropped(names):
    arrays, experts = layer(tokens=18, count=12)
    arrays, call = [np.float32(1.5), *arrays], expert_parallel(make_mesh(AxisType.Auto), names)

    def both(function):
        return quick_jit(lambda experts, *arrays: with_gradients(functools.partial(function, experts))(*arrays))

    def definition(experts, alpha, *arrays):
        return dense_moe(*arrays, experts=experts, activation=given(smooth, scale=alpha))

    compiled, dense = both(call).lower(experts, *arrays).compile(), both(definition)
    assert "all-to-all" in collectives(compiled) and "all-gather" not in collectives(compiled)
    for chosen in experts, np.full_like(experts, 7):
        assert_close(compiled(chosen, *arrays), exact(functools.partial(dense, chosen), *arrays))
    experts[4, 1] = 12
    assert np.isnan(compiled(experts, *arrays)[0]).any(1).nonzero()[0].tolist() == [4]


@slow
@on_each_mesh
def test_split_experts_and_tokens_stay_split(kind):
    (arrays, experts), mesh = layer(tokens=8, count=6), make_mesh(kind)
    split = [placed(mesh, each, P(axis)) for each, axis in zip(arrays, "abbabb", strict=True)]
    call = quick_jit(with_gradients(given(moe, experts=experts)))
    with jax.set_mesh(mesh):
        compiled = call.lower(*split).compile()
    assert collectives(compiled) == {"all-reduce"}
    assert_close(compiled(*split), exact(quick_jit(with_gradients(given(dense_moe, experts=experts))), *arrays))


def _gpt_oss(sizes):
    import torch
    from transformers.models.gpt_oss import modeling_gpt_oss as model

    block = model.GptOssMLP(model.GptOssConfig(**sizes, intermediate_size=8, num_local_experts=5))
    own = block.experts

    def activation(gate, up):
        gate, up = gate.clamp(max=own.limit), up.clamp(-own.limit, own.limit)
        return (up + 1) * gate * torch.sigmoid(own.alpha * gate)

    def halves(interleaved):
        return torch.cat([interleaved[..., ::2], interleaved[..., 1::2]], -1)

    def ours(x):
        _, weights, experts = block.router(x)
        biases = {"bias_in": halves(own.gate_up_proj_bias), "bias_out": own.down_proj_bias}
        return kf.moe(x, halves(own.gate_up_proj), own.down_proj, experts, weights, activation=activation, **biases)

    return block, lambda x: block(x[None])[0][0], ours


def _qwen3(sizes):
    from transformers.models.qwen3_moe import modeling_qwen3_moe as model

    block = model.Qwen3MoeSparseMoeBlock(model.Qwen3MoeConfig(**sizes, moe_intermediate_size=8, num_experts=5))

    def ours(x):
        _, weights, experts = block.gate(x)
        return kf.moe(x, block.experts.gate_up_proj, block.experts.down_proj, experts, weights, transpose_w=True)

    return block, lambda x: block(x[None])[0], ours


@pytest.mark.parametrize("build", [_gpt_oss, _qwen3])
def test_the_blocks_of_transformers(build):
    need("torch")
    need("transformers")
    import torch

    block, theirs, ours = build({"hidden_size": 16, "num_experts_per_tok": 2, "experts_implementation": "eager"})
    for at, parameter in enumerate(block.parameters()):
        # These are large enough to reach the clamps.
        parameter.data = torch.tensor(normal(parameter.shape, seed=at))

    def results(function, dtype):
        x, d_out = (torch.tensor(each, dtype=dtype) for each in normal((11, 16), (11, 16), seed=9))
        block.to(dtype)
        out = function(x.requires_grad_())
        return host([out, *torch.autograd.grad(out, [x, *block.parameters()], d_out)])

    assert_close(results(ours, torch.float32), results(theirs, torch.float64), slack=4)


def test_a_function_of_tensors_sees_whole_rows_and_its_tensors_have_gradients():
    need("torch")
    import torch

    arrays, experts = layer()
    scale, x, *rest = (torch.tensor(each, requires_grad=True) for each in (normal((5,)), *arrays[:4]))

    def activation(scale, gate, up):
        return gate * scale / gate.shape[-1] + up

    out = moe(x, *rest, experts=torch.tensor(experts).long(), activation=functools.partial(activation, scale))
    found = out, *torch.autograd.grad(out.sum(), [scale, x])

    def dense(scale, x):
        return dense_moe(x, *arrays[1:4], experts=experts, activation=functools.partial(activation, scale))

    def definition(*pair):
        return dense(*pair), *jax.grad(lambda *pair: dense(*pair).sum(), (0, 1))(*pair)

    assert_close(found, exact(quick_jit(definition), host(scale), host(x)))
    with pytest.raises(kf.ValidationError, match="experts holds 4"):
        moe(x, *rest, experts=torch.full((9, 3), 4))


def case(name, *values, quick=False):
    marks = [gpu] if name.endswith("gpu") else [interpreted] + [slow] * (not quick)
    return pytest.param(name, *values, marks=marks)


@pytest.fixture
def kernel(request):
    name, _, place = request.param.partition("-")
    need(name)
    need("triton")
    with jax.default_device(jax.devices("cuda" if place == "gpu" else "cpu")[0]), kf.options(interpret=place == "cpu"):
        yield name


def smooth(gate, up, scale):
    return gate * jax.nn.sigmoid(1.702 * gate) * (up * scale + 1)


def scaled(width):
    return given(smooth, scale=np.linspace(0.5, 1, width, dtype="float32"))


# In 16 bits, each of three results is rounded before the next step reads it.
@pytest.mark.parametrize(
    ("kernel", "dtype", "sizes", "keywords"),
    [
        case("triton-cpu", "float32", (6, 20, 5, 3, 2), {"activation": scaled(5)}, quick=True),
        case("triton-cpu", "bfloat16", (6, 20, 5, 3, 2), {"activation": normalized, "transpose_w": True}),
        case("pallas-gpu", "bfloat16", (700, 328, 200, 5, 3), {"activation": scaled(200)}),
        case(
            "pallas-gpu",
            "float16",
            (300, 64, 72, 40, 9),
            {"transpose_w": True, "config": {"columns": 256, "stages": 4}},
        ),
        case("triton-gpu", "bfloat16", (700, 333, 1100, 5, 3), {"transpose_w": True}),
        case("triton-gpu", "float32", (60, 72, 40, 300, 2), {"activation": scaled(40)}),
    ],
    indirect=["kernel"],
)
def test_kernels_with_traced_experts(kernel, dtype, sizes, keywords):
    check_routings(kernel, *layer(*sizes, dtype), slack=1 if dtype == "float32" else 3, **keywords)


@pytest.mark.parametrize("kernel", [case("pallas-cpu")], indirect=True)
def test_the_hopper_kernels_gather_and_gate(kernel):
    arrays, experts = layer(5, 16, 8, 2, 2, "bfloat16")
    call = given(moe, experts=experts, activation=scaled(8))
    right = exact(given(dense_moe, experts=experts, activation=scaled(8)), *arrays)
    assert_close(quick_jit(given(call, backend=kernel))(*arrays), right, "bfloat16", slack=3)


@pytest.mark.parametrize(
    ("kernel", "formats", "dtype", "sizes"),
    [
        case("triton-cpu", ("int4", None), "float32", (3, 32, 16, 2, 1)),
        case("triton-gpu", ("nf4", "int8"), "float16", (40, 256, 128)),
        case("cuda-gpu", ("int4", "mxfp4"), "bfloat16", (300, 256, 128)),
    ],
    indirect=["kernel"],
)
def test_kernels_with_quantized_matrices(kernel, formats, dtype, sizes):
    check_quantized(kernel, formats, dtype, sizes, slack=1 if dtype == "float32" else 3)


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("cuda-gpu")], indirect=True)
def test_kernels_with_act_order(kernel):
    dtype, slack = ("float32", 1) if kernel == "triton" else ("bfloat16", 3)
    (x, *matrices, weights, _, _), experts = layer(3, 32, 32, 2, 2, dtype)
    rng = np.random.default_rng(0)
    index = rng.permuted(np.int32([np.arange(32) // 16] * 2), axis=1)
    parts = ((rng.integers(16, size=w.shape, dtype="uint8"), np.float32(w[:, :2]) / 4, 8.0) for w in matrices)
    packed = [kf.Quantized.from_codes(*each, format="int4", group_index=index) for each in parts]
    right = exact(given(dense_moe, experts=experts), x, *(np.asarray(kf.dequantize(w)) for w in packed), weights)
    assert_close(quick_jit(given(moe, experts=experts, backend=kernel))(x, *packed, weights), right, dtype, slack)


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu")], indirect=True)
def test_kernels_give_captured_arrays_their_gradients(kernel):
    check_captured(backend=kernel)


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("pallas-gpu")], indirect=True)
def test_kernels_inside_shard_map_run_the_forward_pass_once(kernel):
    dtype, slack = ("float32", 1) if kernel == "triton" else ("bfloat16", 3)
    (arrays, experts), devices = layer(4, 8, 8, 2, 2, dtype), jax.devices(None if kernel == "pallas" else "cpu")[:2]
    call = expert_parallel(
        jax.make_mesh((len(devices),), ("a",), (AxisType.Auto,), devices=devices), "a", backend=kernel
    )
    both = quick_jit(with_gradients(functools.partial(call, experts, np.float32(1.5))))
    right = exact(with_gradients(given(dense_moe, experts=experts, activation=given(smooth, scale=1.5))), *arrays)
    assert_close(both(*arrays), right, dtype, slack)
    assert kernel != "pallas" or both.lower(*arrays).as_text().count("@mosaic_gpu") == 8


@pytest.mark.parametrize(
    ("kernel", "shape", "count"),
    [case("triton-cpu", (2049, 1), 3), case("triton-gpu", (40001, 7), 600), case("triton-gpu", (9, 3), 4095)],
    indirect=["kernel"],
)
def test_the_sort_is_stable_and_plans_every_row(kernel, shape, count, request):
    experts = np.random.default_rng(0).integers(-2, count + 1, shape, "int32")
    launch = JaxLauncher(f"sm_{jax_gpu_figures()[0]}" if request.node.get_closest_marker("gpu") else None)
    found = jax.device_get(jax.jit(lambda experts: routing.route(launch, experts, count, 16))(experts))
    keys = np.where(experts < 0, count, experts).ravel()
    assert (found.pairs == keys.argsort(kind="stable")).all() and (found.tokens == found.pairs // shape[1]).all()
    assert (found.pairs[found.rows].ravel() == np.arange(keys.size)).all()
    assert (found.sizes == np.bincount(keys, minlength=count)[:count]).all()
    tiles = found.table[[schedule.GROUP, schedule.TOP, schedule.END]].T.tolist()
    spans = enumerate(itertools.pairwise(found.bounds.tolist()))
    right = [[group, top, min(top + 16, end)] for group, (start, end) in spans for top in range(start, end, 16)]
    assert tiles == right + [[-1, 0, 0]] * (len(tiles) - len(right)) and found.table[schedule.TOTAL, 0] == len(right)


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        *((each, True) for each in ("swiglu", "geglu", clamped, scaled(4), lambda gate, up: jax.nn.relu(gate) ** 2)),
        *(
            (each, False)
            for each in (normalized, lambda gate, up: gate[:, ::-1] * up, lambda gate, up: gate[0, 1] * up)
        ),
    ],
)
def test_what_acts_on_each_column_alone_is_a_formula(function, is_fused):
    activation = reader.read(function, 4, "float32")[0]
    assert (activation.formula is not None) == (activation.with_slopes is not None) == is_fused


@pytest.mark.parametrize("kernel", [case("triton-cpu"), case("triton-gpu"), case("pallas-gpu")], indirect=True)
def test_kernels_on_tensors(kernel, request, monkeypatch):
    """The function is gpt-oss's, and runs in the product's epilogue."""
    need("torch")
    import torch
    from torch_support import tensor_of

    def activation(gate, up):
        gate = gate.clamp(max=100)
        return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-100, 100) + 1)

    monkeypatch.setattr(Gating, "_in_jax", None)
    on_gpu = request.node.get_closest_marker("gpu")
    device, dtype, slack = ("cuda", "bfloat16", 3) if on_gpu else ("cpu", "float32", 1)
    for tokens in (300, 301) if on_gpu and kernel == "triton" else (5,):
        arrays, experts = layer(tokens, 24, 8, 3, 2, dtype)
        floats = [tensor_of(each, device).requires_grad_() for each in arrays]
        out = moe(*floats, experts=torch.tensor(experts, device=device).long(), activation=activation, backend=kernel)
        d_out = tensor_of(normal(out.shape, seed=7).astype(jnp.bfloat16).astype(dtype), device)
        right = exact(with_gradients(given(dense_moe, experts=experts, activation=given(smooth, scale=1))), *arrays)
        assert_close([out, *torch.autograd.grad(out, floats, d_out)], right, dtype, slack)


@slow
def test_no_permuted_copy_of_the_tokens_is_made_on_hopper(monkeypatch):
    need("pallas")
    need("triton")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    arrays, experts = layer(100, 64, 24, 4, 3, "bfloat16")
    traced = jax.jit(with_gradients(given(moe, experts=experts))).trace(*arrays[:4])
    program = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert program.count("@mosaic_gpu") == 6 and "stablehlo.gather" not in program and "stablehlo.sort" not in program
    few = given(moe, experts=experts[:2])
    assert kf.explain(few, arrays[0][:2], *arrays[1:3], arrays[3][:2]).kernels[0].backend == "triton"
