"""The Triton kernels of attention, compiled for GPUs that need not be here. The conformance suite runs them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import assert_as_accurate, assert_like_dense, dense, exact_and_plain, on, with_gradients
from jax import lax
from support import assert_close, exact, need, normal, python, quick_jit

import kernfold as kf
from kernfold._attention.backends.triton import dense as triton_backend
from kernfold._attention.backends.triton.launches import dense_layouts, dense_tiling
from kernfold._attention.dispatch import dense as dispatch
from kernfold._core.dispatch import routines
from kernfold._core.dispatch.backend import Site
from kernfold._core.runtime import triton as runtime


@pytest.fixture(autouse=True)
def _triton(monkeypatch, tmp_path):
    need("triton")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.fixture
def compile_for(monkeypatch, triton_kernels):
    """Lower a function as if this architecture were here. Gives the program's text, and each kernel by name."""

    def lower(architecture, function, *operands):
        monkeypatch.setattr(dispatch, "jax_gpu_figures", lambda: (80, 108))
        monkeypatch.setattr(triton_backend, "_architecture", lambda job: architecture)
        # A GPU that is here could not run these kernels to check them.
        monkeypatch.setattr(triton_backend.Triton, "has_run_here", lambda *_: True)
        return jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",)).as_text(), triton_kernels

    return lower


def blanks(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("architecture", "dtype", "tokens", "widths", "product"),
    [
        ("sm_80", "float32", 1000, (40, 24), "mma.sync"),
        ("sm_100", "bfloat16", 1024, (128, 128), "tcgen05.mma"),
        ("gfx942", "float16", 512, (64, 48), "v_mfma"),
    ],
)
@pytest.mark.slow
def test_forward_and_backward_compile(compile_for, architecture, dtype, tokens, widths, product):
    def loss(q, k, v, bias, sinks, documents):
        out = kf.attention(
            *(q, k, v),
            causal=True,
            softcap=30.0,
            bias=bias,
            sinks=sinks,
            score=lambda s, b, h, i, j: s + 0.5**h * (j - i),
            segment_ids=documents,
            dropout=0.1,
            key=jax.random.key(0),
            backend="triton",
        )
        return out.astype("float32").sum()

    shapes = (2, tokens, 4, widths[0]), (2, tokens, 2, widths[0]), (2, tokens, 2, widths[1]), (tokens, tokens), (4,)
    operands = *blanks(dtype, *shapes), *blanks("int8", (2, tokens))
    program, kernels = compile_for(architecture, jax.grad(loss, range(5)), *operands)
    main, repairs = ["attention_dk", "attention_dq", "attention_forward"], ["backward", "forward"]
    plans = [f"attention_{name}" for name in ("bound_mask", "count_visits", "list_visits")]
    parts = ["attention_presplit"] * (dtype == "float32")
    assert kernels.keys() - plans == {*main, *parts, *(f"attention_repair_{name}" for name in repairs)}
    assert all(product in kernels[name].assembly for name in main)
    # The repairs work in place, and the gradient of the bias is added to zeros that XLA makes anew for each call.
    assert program.count("output_operand_aliases") == 3
    # Each main kernel has one call for its plan.
    assert program.count("kernfold_cuda") == 8 + len(parts) and "stablehlo.sort" not in program


def every_operation(q, k, v, backend):
    narrow = [jnp.arange(-10, 10).astype(dtype) for dtype in ("bool", "int8", "uint16", "float16", "bfloat16")]
    functions = "sin cos tan arcsin arccos arctan sinh cosh tanh exp expm1 log1p negative"

    def score(s, b, h, i, j):
        x, n = jnp.clip(s / 8, -0.9, 0.9), i + j - 16
        bits = (i * j).astype("uint32") * np.uint32(0x9E3779B9)
        terms = [getattr(jnp, name)(x) for name in functions.split()]
        terms += [lax.erf(x), lax.erfc(x), jnp.log(x + 1), jnp.sqrt(x + 1), (x + 1) ** x, jnp.arctan2(x, 2.0)]
        terms += [1 / (x + 2), jnp.floor(n / 4), jnp.ceil(n / 4), jnp.sign(n / 3), (n / 4).astype(int)]
        terms += [(n / 7).astype("bfloat16"), (n / 7).astype("float16")]
        terms += [lax.div(n, 4), lax.rem(n, -4), abs(n), jnp.sign(-n), n >> 2, (n << 1) & 7, (~n | 3) ^ 1]
        terms += [bits >> 30, bits % 5, bits // 2**30, jnp.sign(bits), bits > 2**30, jnp.minimum(bits, 3)]
        terms += [table[(i * j) % 20] for table in narrow]
        return sum(term.astype("float32") for term in terms) / 8

    def mask(b, h, i, j):
        return ~(i == j + 1) & ((i < j) ^ (i + j > 9)) | (j == 0)

    return kf.attention(q, k, v, score=score, mask=mask, backend=backend)


@pytest.mark.parametrize("architecture", ["sm_80", "gfx942"])
@pytest.mark.slow
def test_every_operation_compiles(compile_for, architecture):
    operands = blanks("float32", *[(16, 1, 16)] * 3)
    assert compile_for(architecture, lambda *qkv: every_operation(*qkv, "triton"), *operands)[1]


def test_every_operation_has_its_meaning():
    operands = normal(*[(16, 1, 16)] * 3)
    with kf.options(interpret=True), jax.default_device(jax.devices("cpu")[0]):
        assert_close(*(jax.jit(every_operation, static_argnums=3)(*operands, name) for name in ("triton", "xla")))


@pytest.mark.parametrize("architecture", ["sm_90", "gfx942"])
def test_in_float32_the_terms_of_a_shared_table_are_added_in_float64(compile_for, architecture):
    def loss(slopes, gate, q):
        return kf.attention(q, q, q, score=lambda s, b, h, i, j: s * gate[j] + slopes[h] * j, backend="triton").sum()

    _, kernels = compile_for(architecture, jax.grad(loss, (0, 1)), *blanks("float32", (1,), (16,), (16, 1, 16)))
    assert [name for name, kernel in kernels.items() if "f64" in kernel.assembly] == ["attention_dq"]


def _causal_gradients(tokens):
    def loss(*qkv):
        return kf.attention(*qkv, causal=True, backend="triton").sum()

    return jax.grad(loss, range(3)), *blanks("float16", *[(tokens % 7, tokens, 2, 16)] * 3)


def _with_tables(tokens):
    def attend(q, k, bias, distances):
        keywords = {"score": lambda s, b, h, i, j: s + distances[abs(i - j)], "mask": lambda b, h, i, j: j % 3 != i % 2}
        return kf.attention(q, k, k, bias=bias, **keywords, backend="triton")

    items, keys = tokens % 7, 2 * tokens + 1
    return attend, *blanks("float16", (items, tokens, 2, 16), (items, keys, 1, 16), (items, 1, tokens, keys), (keys,))


def _few_queries(keys):
    def attend(q, k, lengths):
        return kf.attention(q, k, k, window=(keys // 2, 0), kv_lengths=lengths, backend="triton")

    items = keys % 7
    return attend, *blanks("float16", (items, 1, 2, 16), (items, 3 * keys, 1, 16)), *blanks("int32", (items,))


def _selected(tokens):
    def loss(q, k, blocks):
        config = {"by_block": 1, "backward_by_block": 1, "run": 16}
        return kf.selected_attention(q, k, k, blocks, block_size=16, config=config, backend="triton").sum()

    shapes = (tokens % 7, tokens, 2, 16), (tokens % 7, 2 * tokens, 1, 16)
    return jax.grad(loss, (0, 1)), *blanks("float16", *shapes), *blanks("int32", (tokens % 7, tokens, 1, 2))


def _paged(tokens):
    def attend(q, pages, table, lengths, starts):
        return kf.paged_attention(q, pages, pages, table, lengths, q_starts=starts, backend="triton")

    items = tokens % 7
    indices = blanks("int32", (items, tokens // 4), (items,), (items + 1,))
    return attend, *blanks("float16", (tokens, 2, 16), (tokens, 16, 1, 16)), *indices


@pytest.mark.parametrize("program", [_causal_gradients, _with_tables, _few_queries, _selected, _paged])
def test_new_lengths_and_batch_sizes_compile_nothing(monkeypatch, program):
    def record(kernel, signature, architecture):
        # A compiled kernel depends on nothing else.
        kernels.add((kernel._replace(programs=1), signature))
        return runtime.Compiled(kernel.name, "sm_0", b"", "", 32, 0, 0, 0)

    monkeypatch.setattr(runtime, "compile_kernel", record)
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (90, 132)))
    monkeypatch.setattr(dispatch, "jax_gpu_figures", lambda: (90, 132))
    found = []
    for length in (201, 227, 297):
        kernels, (function, *operands) = set(), program(length)
        jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))
        found.append(kernels)
    assert found[0] and found[0] == found[1] == found[2]


BANDS = {
    "left padding": lambda x: {"mask": lambda b, h, i, j: (j >= x[b]) & (i > x[b]), "causal": True},
    "a window ahead": lambda x: {"mask": lambda b, h, i, j: (j - i > x[b]) & (j < i + 60)},
    "a window for each head": lambda x: {"mask": lambda b, h, i, j: i - j < x[h]},
    "lengths": lambda x: {"q_lengths": x + 20, "kv_lengths": 2 * x, "window": (40, 17)},
    "a sum that wraps": lambda x: {"mask": lambda b, h, i, j: j <= i + (2**31 - 1 - x[b])},
}


@on("triton-interpreted", "triton-gpu")
@pytest.mark.parametrize("name", BANDS)
def test_a_kernel_finds_the_tiles_of_a_band(setup, name):
    tiles = square_tiles(16) | {"rows": 32}

    def program(attention, q, k, v, limits):
        keywords = BANDS[name](limits) | ({"config": tiles} if attention is kf.attention else {})
        return with_gradients(functools.partial(attention, **keywords), q, k, v)

    arrays = normal((2, 70, 2, 16), (2, 70, 1, 16), (2, 70, 1, 16), dtype="float16")
    assert_like_dense(setup, program, *arrays, np.int32([3, 33]))


def square_tiles(side):
    return {prefix + name: side for prefix in ("", "dq_", "dk_") for name in ("rows", "columns")}


@on("triton-interpreted", "triton-gpu")
@pytest.mark.parametrize(("dtype", "widths"), [("bfloat16", (264, 40)), ("float32", (40, 136))])
def test_wide_heads_take_several_panels_and_hide_masked_values(setup, monkeypatch, dtype, widths):
    monkeypatch.setattr(dense_layouts, "_PANEL_TOKENS", 16)
    monkeypatch.setattr(dense_tiling, "_OFTEN", 16)
    monkeypatch.setattr(dense_tiling, "head_parts", lambda *_: 1 if dtype == "float32" else 2)

    def program(attention, q, k, v, hidden):
        keywords = {"config": square_tiles(16)} if attention is kf.attention else {}
        call = functools.partial(attention, mask=lambda b, h, i, j: j != hidden, **keywords)
        # Only the second item needs a repair.
        return with_gradients(call, q, k, v.at[1, hidden].set(jnp.nan) if keywords else v)

    arrays = normal((2, 16, 2, widths[0]), (2, 40, 1, widths[0]), (2, 40, 1, widths[1]), dtype=dtype)
    assert_like_dense(setup, program, *arrays, np.int32(3))


@on("triton-interpreted", "triton-gpu")
def test_one_tile_of_keys_gives_dq_too(setup):
    def program(attention, q, k, v):
        keywords = {"config": {"dk_rows": 16}} if attention is kf.attention else {}
        # The first tile of queries sees no key, and none sees the last.
        call = functools.partial(attention, causal=True, q_offset=-20, **keywords)
        return with_gradients(call, q, k.at[:, -1].set(jnp.nan) if keywords else k, v)

    assert_like_dense(setup, program, *normal((1, 40, 2, 24), (1, 30, 1, 24), (1, 30, 1, 16), dtype="float16"))


def _ends_of_float32(width, tiny):
    """Operands whose parts could underflow, overflow or turn into NaN."""
    q, k, v = normal(*[(1, 32, 1, width)] * 3)
    # XLA would flush a subnormal operand of the definition.
    q, v = (np.where(abs(each) < 0.05, 0.05, each) for each in (q, v))
    first, odd = np.arange(width) == 0, (np.arange(32) % 2 == 1)[:, None, None]
    yield q, k, v * tiny
    yield q * tiny, k / tiny, v
    yield np.where(first, 0, q), np.where(first, np.finfo("float32").max, k), v
    yield q * np.where(first, 1e20, 1e-20), k * np.where(first, 1e-20, 1e20), v
    yield np.where(first, 1, q), np.where(first & odd, -np.inf, k), v


@on("triton-interpreted", "triton-gpu")
@pytest.mark.parametrize("width", [16, 136])
def test_float32_keeps_its_accuracy_at_the_ends_of_its_range(setup, width):
    # The interpreter runs in XLA's threads, which flush subnormal numbers.
    operands = _ends_of_float32(width, 1e-30 if setup.is_interpreted else 1e-36)
    q, k, v = (np.concatenate(each).astype("float32") for each in zip(*operands, strict=True))
    found = setup.jit(functools.partial(kf.attention, return_lse=True))(q, k, v)
    results = found, *exact_and_plain(functools.partial(dense, return_lse=True))(q, k, v)
    assert_as_accurate(*([list(np.asarray(each)) for each in result] for result in results))


@on("triton-gpu")
@pytest.mark.parametrize(("width", "split"), [(32, 0), (128, 0), (128, 1)])
def test_every_kernel_finds_the_same_huge_float32_logits(setup, width, split):
    def dv(attention, q, k, v, **keywords):
        return with_gradients(functools.partial(attention, q, k, **keywords), v)

    q, k, v = normal((1, 32, 1, width), *[(1, 128, 1, width)] * 2)
    found = setup.jit(functools.partial(dv, kf.attention, config={"split": split}))(q * 1e9, k, v)
    assert_close(found, exact(quick_jit(functools.partial(dv, dense)), q * 1e9, k, v))


def test_stages_give_way_to_shared_memory(compile_for, monkeypatch):
    def attend(x):
        return kf.attention(x, x, x, backend="triton", config={"rows": 32, "columns": 128, "stages": 3})

    (x,) = blanks("float16", (512, 1, 128))
    assert compile_for("sm_86", attend, x)[1]["attention_forward"].shared_bytes <= 99 * 1024
    monkeypatch.setattr(runtime, "shared_bytes", lambda architecture: 1024)
    with pytest.raises(kf.UnsupportedError, match="smaller tiles"):
        compile_for("sm_86", lambda x: attend(x), x)


def test_what_it_declines():
    def attend(x):
        return kf.attention(x, x, x, backend="triton")

    with pytest.raises(kf.UnsupportedError, match="interpret=True"):
        jax.jit(attend).trace(*blanks("float16", (8, 1, 8))).lower(lowering_platforms=("cpu",))
    with pytest.raises(kf.UnsupportedError, match="more than 512"):
        jax.jit(attend).trace(*blanks("float16", (8, 1, 513))).lower(lowering_platforms=("cuda",))
    with pytest.raises(kf.UnsupportedError, match="exported"):
        jax.export.export(jax.jit(attend), platforms=["cuda"])(*blanks("float16", (8, 1, 8)))


def test_importing_the_backend_does_not_import_triton():
    assert python("import sys, kernfold._attention.backends.triton.dense; print('triton' in sys.modules)") == "False"
