"""Under a sharded jit, each family keeps its kernel on every shard, and gathers nothing that could stay split."""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from mesh_support import collectives, mesh_of
from support import assert_close, need, normal, quick_jit

import kernfold as kf

pytestmark = pytest.mark.usefixtures("on_the_cpu")
SIZES = np.array([5, 0, 9, 14], "int32")
TABLE, LENGTHS = np.array([[3, 1], [0, 2], [4, 5], [7, 6]], "int32"), np.array([7, 2, 8, 5], "int32")
BLOCKS = np.array([0, 1], "int32")[None, None, None]
LABELS = np.array([3, -100, 200, 255, 0, 17, 128, 127], "int32")
WHOLE = P()


class Case(NamedTuple):
    call: Callable
    shapes: list
    specs: list
    result: P
    # An operand of the kernel, as each device has it.
    shard: str
    sums: bool = False  # Whether the forward pass adds up the devices' terms.
    has_gradient: bool = True


def paged(q, k, v, slopes, **keywords):
    def score(s, b, h, i, j):
        return s + slopes[h] * (j - i) + jnp.asarray(LENGTHS / 9, "float32")[b] * j

    return kf.paged_attention(q, k, v, TABLE, LENGTHS, sinks=slopes, **{"score": score} | keywords)


def grouped(x, w):
    return kf.grouped_matmul(x, w, SIZES)


def quantized(x, w):
    # The same codes for the kernel and the reference, placed as w is.
    return kf.quantized_matmul(x, kf.quantize(jax.lax.stop_gradient(w), "int4", 16, backend="xla"))


def gated_delta_rule(q, k, v, gate):
    return kf.delta_rule(q / 4, k / 4, v, jax.nn.sigmoid(gate), log_decay=-jnp.abs(gate))


def selective_scan(x, dt, rates, b):
    return kf.selective_scan(x, jnp.abs(dt), -jnp.abs(rates), b, b)


HEADS, PAGES = P("a", None, "b"), P(None, None, "b")
EXPERTS = [(32, 16), (4, 16, 32)]
CASES = {
    "attention": Case(
        functools.partial(kf.attention, causal=True), [(2, 9, 2, 16)] * 3, [HEADS] * 3, HEADS, "f32[1,9,1,16]"
    ),
    "decode, sequences and heads": Case(
        paged, [(4, 4, 16), *[(8, 4, 2, 16)] * 2, (4,)], [P("a", "b"), PAGES, PAGES, WHOLE], P("a", "b"), "f32[2,2,16]",
        has_gradient=False,
    ),
    "prefill, interleaved heads": Case(
        lambda q, pages, slopes: paged(q, pages, None, slopes, q_starts=[0, 3, 4, 6, 7], interleaved=True, score=None),
        [(7, 4, 16), (8, 4, 4, 16), (4,)], [P(None, "b"), PAGES, P("b")], P(None, "b"), "f32[8,4,2,16]",
        has_gradient=False,
    ),
    "decode, pages and heads": Case(
        functools.partial(paged, return_lse=True), [(4, 4, 16), *[(8, 4, 2, 16)] * 2, (4,)],
        [P(None, "b"), HEADS, HEADS, WHOLE], P(None, "b"), "f32[4,4,1,16]", sums=True, has_gradient=False,
    ),
    "prefill, pages": Case(
        lambda q, k, v: kf.paged_attention(q, k, v, TABLE, LENGTHS, q_starts=[0, 3, 4, 6, 6], window=(2, 0)),
        [(7, 4, 16), *[(8, 4, 2, 16)] * 2], [WHOLE, *[P(("a", "b"))] * 2], WHOLE, "f32[2,4,2,16]",
        sums=True, has_gradient=False,
    ),
    "selected": Case(
        lambda *qkv: kf.selected_attention(*qkv, BLOCKS, block_size=4),
        [(2, 8, 4, 16), *[(2, 8, 2, 16)] * 2], [HEADS] * 3, HEADS, "f32[1,8,2,16]",
    ),
    "grouped, tokens and columns": Case(grouped, EXPERTS, [P("a"), PAGES], P("a", "b"), "f32[4,16,16]"),
    "grouped, tokens and experts": Case(grouped, EXPERTS, [P("a"), P("b")], P("a"), "f32[2,16,32]", sums=True),
    "grouped, inner axis": Case(grouped, EXPERTS, [P("a", "b"), P(None, "b")], P("a"), "f32[4,8,32]", sums=True),
    "quantized, tokens and columns": Case(
        quantized, [(2, 3, 32), (32, 32)], [P("a"), P(None, "b")], HEADS, "u8[16,16]"
    ),
    "delta rule": Case(gated_delta_rule, [*[(2, 20, 2, 16)] * 3, (2, 20, 2)], [HEADS] * 4, HEADS, "f32[1,20,1,16]"),
    "linear attention, fewer keys than devices": Case(
        kf.linear_attention, [(1, 20, 4, 16), *[(1, 20, 2, 16)] * 2],
        [P(None, None, ("a", "b")), *[P(None, None, "a")] * 2], P(None, None, ("a", "b")), "f32[1,20,1,16]",
    ),
    "selective scan": Case(
        selective_scan, [(2, 6, 8), (2, 6, 8), (8, 4), (2, 6, 4)], [HEADS, HEADS, P("b"), P("a")], HEADS, "f32[1,6,1,4]"
    ),
}  # fmt: skip
QUICK = {
    ("decode, sequences and heads", "Auto"),
    ("grouped, tokens and experts", "Auto"),
    ("grouped, tokens and columns", "in_shardings"),
    ("quantized, tokens and columns", "Explicit"),
    ("selective scan", "Explicit"),
}


def with_gradients(call):
    def both(*arrays):
        out, pull = jax.vjp(call, *arrays)
        return out, pull(jnp.cos(out))

    return both


def check(case, way, kernel, dtype="float32", **options):
    mesh = mesh_of(AxisType.Explicit if way == "Explicit" else AxisType.Auto, a=2, b=2)
    arrays, shardings = normal(*case.shapes, dtype=jnp.dtype(dtype)), [NamedSharding(mesh, spec) for spec in case.specs]
    placed = arrays if way == "in_shardings" else jax.device_put(arrays, shardings)
    keywords = {"in_shardings": tuple(shardings)} if way == "in_shardings" else {}
    for function in [case.call, *[with_gradients(case.call)] * case.has_gradient]:
        with kf.options(**options):
            program = jax.jit(lambda *arrays, f=function: f(*arrays), **keywords).lower(*placed).compile()
        assert collectives(program) <= ({"all-reduce"} if case.sums or function is not case.call else set())
        if kernel:
            assert any(case.shard in line for line in re.findall(f".*{kernel}.*", program.as_text()))
    with kf.options(backend="reference"):
        right = quick_jit(lambda *arrays: function(*arrays))(*arrays)
    found = program(*placed)
    assert_close(found, right, dtype, 4)
    out = jax.tree.leaves(found)[0]
    assert out.sharding.is_equivalent_to(NamedSharding(mesh, case.result), out.ndim)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("name", "way"),
    [
        pytest.param(name, way, marks=[pytest.mark.slow] * ((name, way) not in QUICK))
        for name in CASES
        for way in ("Auto", "Explicit", "in_shardings")
    ],
)
def test_triton_runs_on_each_shard(name, way):
    need("triton")
    check(CASES[name], way, "kernfold_callback", backend="triton", interpret=True)


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize(
    ("name", "shard"),
    [
        ("decode, sequences and heads", "f32[4,2,16]"),
        ("grouped, tokens and experts", "f32[2,16,32]"),
        ("selective scan", "f32[2,6,1,4]"),
    ],
)
def test_triton_runs_on_the_shards_of_an_explicit_axis_that_shard_map_leaves_out(name, shard):
    """JAX itself gathers at the edge of such a shard_map, also round a plain matmul, so collectives say nothing."""
    need("triton")
    case = CASES[name]
    call = with_gradients(case.call) if case.has_gradient else case.call
    stages = normal(*[(2, *shape) for shape in case.shapes])
    with kf.options(backend="reference"):
        right = quick_jit(jax.vmap(call))(*stages)

    def stage(*arrays):
        return jax.tree.map(lambda result: result[None], call(*(array[0] for array in arrays)))

    # The pipeline takes the place of axis a.
    specs = [P("a", *(None if axis == "a" else axis for axis in spec)) for spec in case.specs]
    with jax.set_mesh(mesh_of(AxisType.Explicit, a=2, b=2)), kf.options(backend="triton", interpret=True):
        placed = jax.device_put(list(stages), specs)
        pipeline = jax.shard_map(stage, in_specs=P("a"), out_specs=P("a"), axis_names={"a"})
        program = jax.jit(pipeline).lower(*placed).compile()
        assert_close(program(*placed), right, slack=4)
    assert any(shard in line for line in re.findall(".*kernfold_callback.*", program.as_text()))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_xla_gathers_nothing_either(name):
    check(CASES[name], "Auto", None)


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("way", ["Auto", "Explicit"])
def test_a_tpu_kernel_runs_on_each_shard(way):
    case = Case(grouped, [(32, 128), (4, 128, 256)], [P("a"), PAGES], P("a", "b"), "f32[4,128,128]")
    check(case, way, "kernfold_callback", backend="pallas", interpret="tpu")


@pytest.mark.slow
@pytest.mark.interpreted
@pytest.mark.parametrize("way", ["Auto", "Explicit"])
def test_the_hopper_cross_entropy_runs_on_each_part_of_the_vocabulary(way):
    need("pallas")

    def loss(hidden, w):
        return kf.linear_cross_entropy(hidden / 8, w, LABELS)

    case = Case(loss, [(8, 64), (64, 256)], [P("a"), P(None, "b")], P("a"), "bf16[", sums=True)
    check(case, way, "kernfold_callback", "bfloat16", backend="pallas", interpret=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_an_nvidia_gpu_would_take_the_kernels_unasked(kind, monkeypatch):
    need("triton")
    monkeypatch.setattr("kernfold._core.dispatch.routines.jax_platform", lambda: "gpu")
    monkeypatch.setattr("kernfold._core.dispatch.routines.jax_gpu_figures", lambda: (90, 132))
    mesh = mesh_of(kind, a=2, b=2)
    for name in "decode, sequences and heads", "grouped, tokens and experts", "selective scan":
        call, shapes, specs, *_ = CASES[name]
        types = [
            jax.ShapeDtypeStruct(*x, "float32", sharding=NamedSharding(mesh, y))
            for *x, y in zip(shapes, specs, strict=True)
        ]
        assert [kernel.backend for kernel in kf.explain(call, *types).kernels] == ["triton"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_vmap_second_derivatives_and_eager_calls_on_a_mesh(kind):
    def hessian_times_x(x, w):
        def loss(x):
            return jnp.sin(jax.vmap(grouped, (0, None))(x, w)).sum()

        return jax.jvp(jax.grad(loss), (x,), (x,))[1]

    mesh, arrays = mesh_of(kind, a=2, b=2), normal((2, 32, 4), (4, 4, 6))
    with kf.options(backend="reference"):
        right = quick_jit(hessian_times_x)(*arrays), grouped(arrays[0][0], arrays[1])
    with jax.set_mesh(mesh):
        x, w = jax.device_put(arrays, [P("a"), P("b")])
        program = quick_jit(lambda *arrays: hessian_times_x(*arrays)).lower(x, w).compile()
        assert_close((program(x, w), grouped(jax.device_put(arrays[0][0], P("a")), w)), right, slack=4)
    assert collectives(program) == {"all-reduce"}


def test_an_abstract_mesh_can_be_exported_for():
    mesh = jax.sharding.AbstractMesh((2,), ("a",), (AxisType.Auto,))
    types = (jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P("a"))) for shape in EXPERTS)
    assert jax.export.export(jax.jit(grouped))(*types).nr_devices == 2


@pytest.mark.slow
@pytest.mark.interpreted
def test_among_several_devices_a_gradient_on_one_runs_one_forward_pass_and_copies_no_weights():
    need("triton")
    x, ws = normal((32, 16), (5, 4, 16, 16))

    def loss(x, ws):
        return jax.lax.scan(lambda x, w: (jnp.tanh(grouped(x, w)), None), x, ws)[0].sum()

    def scan(x, rates):
        return selective_scan(x, x, rates, x).sum()

    with kf.options(backend="triton", interpret=True):
        kept = jax.make_jaxpr(lambda *arrays: jax.vjp(loss, *arrays))(x, ws)
        alone = jax.jit(jax.value_and_grad(scan)).lower(x[None], x[:16]).compile().as_text()
    assert ws.shape not in [result.aval.shape for equation in kept.eqns for result in equation.outvars]
    # Forward, backward and the careful backward pass.
    assert alone.count('custom_call_target="kernfold_callback"') == 3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_quantized_rows_stay_split_between_whole_groups(kind):
    mesh, (x, w) = mesh_of(kind, b=2), normal((3, 64), (64, 8))
    qw = kf.quantize(w, "int4", 16)
    placed = jax.device_put((x, qw), (NamedSharding(mesh, P(None, "b")), NamedSharding(mesh, P("b"))))
    program = quick_jit(kf.quantized_matmul).lower(*placed).compile()
    assert collectives(program) == {"all-reduce"}
    assert_close(program(*placed), x @ np.asarray(kf.dequantize(qw), "float64"))


def prefill(q, pages, table, lengths):
    return kf.paged_attention(q, pages, pages, table, lengths, q_starts=[0, 3, 4, 6, 7])


def with_pool(q, pool, slots):
    return kf.linear_attention(q, q, q, initial_state=pool, state_indices=slots, return_state=True)


def in_shard_map_of_one_axis(x, w):
    def stage(x, w):
        return grouped(jax.sharding.reshard(x[0], P("b")), w[0])[None]

    if jax.sharding.get_abstract_mesh().empty:
        return jax.vmap(grouped)(x, w)
    return jax.shard_map(stage, out_specs=P("a"), in_specs=P("a"), axis_names={"a"})(x, w)


# Each is a call, its arrays and their splits.
CORNERS = {
    "rows in one byte": (
        lambda x, w: kf.quantized_matmul(x, kf.quantize(w, "int4")), normal((3, 2), (2, 4)), [P(None, "a"), WHOLE]
    ),
    "one channel on each device": (
        with_gradients(kf.rwkv4), normal((2,), (2,), (2, 3, 2), (2, 3, 2)), [WHOLE, WHOLE, HEADS, HEADS]
    ),
    "a prefill's split table": (
        prefill, [*normal((7, 2, 4), (8, 4, 2, 4)), TABLE, LENGTHS], [P(None, "b"), PAGES, P("a"), P("a")]
    ),
    "split slots": (
        with_pool, [*normal((2, 2, 4), (3, 2, 4, 4)), np.array([2, 0], "int32")], [P("a", "b"), P(None, "b"), P("a")]
    ),
    "a gradient in a partial shard_map": (
        with_gradients(in_shard_map_of_one_axis), normal((2, 32, 4), (2, 4, 4, 6)), [P("a"), P("a")]
    ),
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", CORNERS)
def test_corners_of_an_explicit_mesh(name):
    call, arrays, specs = CORNERS[name]
    right = quick_jit(call)(*arrays)
    with jax.set_mesh(mesh_of(AxisType.Explicit, a=2, b=2)):
        assert_close(quick_jit(call)(*jax.device_put(arrays, specs)), right, slack=4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Auto", "Explicit"])
def test_a_vocabulary_along_an_axis_of_vmap(way):
    def loss(hidden, w):
        return jax.vmap(lambda part: kf.linear_cross_entropy(hidden, part, LABELS, axis_name="v"), axis_name="v")(w)

    check(Case(loss, [(8, 4), (2, 4, 128)], [P("a"), PAGES], P(None, "a"), "", sums=True), way, None)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_split_pages_keep_nan_to_the_sequences_that_read_it_or_are_lost(kind):
    q, k, v = normal((4, 2, 4), *[(10, 4, 1, 4)] * 2, dtype=jnp.bfloat16)
    # The first sequence reads page 3, nobody reads page 9, and the last one names a page that does not exist.
    k[9], v[9], v[3, 0] = np.nan, np.nan, np.nan
    table, mesh = np.where(TABLE == 7, 99, TABLE), mesh_of(kind, a=2)
    call = quick_jit(functools.partial(kf.paged_attention, return_lse=True))
    with jax.set_mesh(mesh):
        pages = jax.device_put((k, v), P("a"))
        found = call(q, *pages, *jax.device_put((table, LENGTHS), P("a")))
    with kf.options(backend="reference"):
        right = jax.jit(lambda *arrays: kf.paged_attention(*arrays, return_lse=True))(q, k, v, table, LENGTHS)
    assert np.isnan(np.asarray(right[0], "float32")).any((1, 2)).tolist() == [True, False, False, True]
    assert_close(found, right, "bfloat16")
