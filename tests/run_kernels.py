"""Launch each family of GPU kernels once, forward and backward at small odd sizes, for compute-sanitizer to watch.

    compute-sanitizer --tool memcheck --report-api-errors no python tests/run_kernels.py [FAMILY ...]

cuda-bindings probes the driver with calls that fail, hence the flag. The frameworks' memory pools would hide an
overrun, so they are turned off. XLA still keeps one program's temporary arrays in one allocation.
"""

import functools
import os
import sys
import time
import traceback
from unittest import mock

os.environ |= {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
# Neither XLA's own candidates nor a replayed graph should run in place of plain launches.
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 --xla_gpu_enable_command_buffer= {os.getenv('XLA_FLAGS', '')}"

import jax
import jax.numpy as jnp
import numpy as np
import recurrence_support
from paged_support import Requests
from support import gaussian, normal

import kernfold as kf
from kernfold._pairwise.backends.cuda import Cuda

halves = functools.partial(normal, dtype="bfloat16")


def in_jax(backend, function, *arrays, gradients=True):
    def both(*arrays):
        results, pull = jax.vjp(function, *arrays)
        return results, pull(jax.tree.map(jnp.ones_like, results))

    with kf.options(backend=backend):
        results = jax.device_get(jax.jit(both if gradients else function)(*arrays))
    assert not any(np.isnan(each).any() for each in jax.tree.leaves(results))


def in_torch(function, *arrays, **options):
    import torch

    tensors = [torch.tensor(array, device="cuda", requires_grad=True) for array in arrays]
    with kf.options(backend="cuda", **options):
        result = function(*tensors)
    gradients = torch.autograd.grad(result, tensors, torch.ones_like(result), materialize_grads=True)
    assert not any(each.isnan().any() for each in (result, *gradients))


def folds(rows, columns, width, channels, ranges=None, **options):
    """A sum, a softmax and a selection."""
    x, y, b = normal((2, rows, width), (columns, width), (columns, channels))
    for fold in (
        lambda f, b: (kf.exp(-f) * b).sum(over="j", ranges=ranges),
        lambda f, b: (-f).sumsoftmaxweight(b, ranges=ranges),
        lambda f, b: f.kmin(5, ranges=ranges),
    ):
        in_torch(lambda x, y, b, fold=fold: fold(kf.sqdist(kf.Vi(x), kf.Vj(y)) / 9, kf.Vj(b)), x, y, b, **options)


def in_phases(x, y):
    return functools.reduce(lambda f, _: f * kf.Vi(x) / 9 + kf.Vj(y), range(700), kf.Vj(y)).sum(over="j")


def dense():
    folds(131, 1031, 3, 2)
    folds(37, 67, 67, 1)
    in_torch(lambda x, y: kf.sqdist(kf.Vi(x), kf.Vj(y)).kmin(101), *normal((37, 3), (1031, 3)))
    in_torch(kf.matmul, *normal((131, 67), (67, 135)))
    in_jax("cuda", in_phases, *normal((37, 1), (131, 1)), gradients=False)
    in_jax("cuda", lambda x, y: kf.sqdist(kf.Vi(x), kf.Vj(y)).logsumexp(), *normal((131, 3), (1031, 3)))


def ranges():
    labels = np.arange(131) // 19, np.arange(1031) // 150
    folds(131, 1031, 3, 2, kf.ranges_from_labels(*labels, np.tri(7, dtype=bool)))


def pruned():
    folds(131, 2051, 3, 1, prune=True)


def far_field():
    def potential(x, y, b):
        terms = kf.rsqrt(kf.sqdist(kf.Vi(x), kf.Vj(y)) + 1e-6) * kf.Vj(b)
        return terms.sum(over="j", where=kf.index("i") != kf.index("j"), tolerance=1e-2)

    x, b = normal((20_011, 3), (20_011, 5))
    with mock.patch.object(Cuda, "min_far_pairs", return_value=0):
        in_torch(potential, x, x, b)


def tensor_cores():
    with kf.options(backend="cuda"):
        (kernel,) = kf.explain(gaussian, *normal((2, 521, 67), (1031, 67), (1031, 25))).kernels
    assert "Product<" in kernel.source, "these sizes no longer reach the tensor cores"
    folds(521, 1031, 67, 25)
    # These have several anchors, and rows too long for registers.
    x, y, b, centres = normal((5003, 200), (7001, 200), (7001, 1), (3, 200))
    in_torch(gaussian, *(each / 14 + centres[np.arange(len(each)) % 3] for each in (x, y)), b)


def attention(backend):
    def call(q, k, v, table):
        def score(s, b, h, i, j):
            return s + table[jnp.clip(i - j, 0, 8), h]

        return kf.attention(q, k, v, causal=True, score=score, kv_lengths=np.int32([261, 77]), q_offset=126)

    arrays = halves((2, 135, 2, 80), (2, 261, 1, 80), (2, 261, 1, 40))
    in_jax(backend, call, *arrays, normal((9, 2)))
    with kf.options(deterministic=True):
        in_jax(backend, functools.partial(kf.attention, window=(70, 3)), *halves(*[(1, 131, 1, 128)] * 3))
    mask, ids = normal((1, 2, 1101, 1101)) > 0, np.arange(2 * 1101).reshape(2, 1101) // 300
    in_jax(backend, functools.partial(kf.attention, mask=mask, segment_ids=ids), *halves(*[(2, 1101, 2, 40)] * 3))
    # Tiles are cut to fit unmasked keys, and short sequences.
    for rows, columns in (261, 197), (37, 37):
        in_jax(backend, kf.attention, *halves((2, rows, 1, 40), *[(2, columns, 1, 40)] * 2))
    if backend == "triton":
        # Wide heads in several panels, and float32 in parts.
        in_jax(backend, kf.attention, *halves((1, 1100, 2, 264), (1, 2100, 1, 264), (1, 2100, 1, 40)))
        for width in 40, 136:
            in_jax(backend, kf.attention, *normal(*[(1, 530, 1, width)] * 3))


def fp8():
    for width, return_lse in (80, False), (200, True):
        arrays = normal((2, 261, 2, width), *[(2, 135, 1, width)] * 2, dtype="float8_e4m3fn")
        call = functools.partial(kf.attention, causal=True, v_scale=normal((2, 1)), return_lse=return_lse)
        in_jax("pallas", call, *arrays, gradients=False)


def paged():
    for stored in "bfloat16", "float8_e4m3fn":
        case = Requests([531, 0, 77, 9], [35, 1, 1, 2], page_size=7, heads=(6, 2), widths=(80, 40), tokens=41)
        case.q, case.k, case.v = case.q.astype("bfloat16"), case.k.astype(stored), case.v.astype(stored)
        call = functools.partial(kf.paged_attention, q_starts=case.starts)
        in_jax("triton", call, *case.arguments, gradients=False)
    many = Requests([19] * 201, [1] * 201, page_size=7, heads=(8, 8), widths=(24, 24))
    many.q, many.k, many.v = (each.astype("bfloat16") for each in (many.q, many.k, many.v))
    in_jax("triton", kf.paged_attention, *many.arguments, gradients=False)
    few = functools.partial(kf.attention, config={"split": 1})
    in_jax("triton", few, *halves((1, 3, 2, 80), (1, 531, 1, 80), (1, 531, 1, 80)), gradients=False)


def latent():
    for heads, counts, page_size in (16, None, 16), (70, [3, 1, 1, 2], 8):
        case = Requests(
            [931, 0, 77, 9], counts, page_size=page_size, heads=(heads, 1), widths=(576, 1), tokens=9 if counts else 4
        )
        q, pages = case.q.astype("bfloat16"), case.paged(case.k.astype("bfloat16"))
        call = functools.partial(kf.paged_attention, v_dim=512, q_starts=case.starts if counts else None)
        call = functools.partial(call, mask=(lambda b, h, i, j: j // 24 % 3 != b) if counts else None)
        in_jax("pallas", call, q, pages, None, case.table, case.lengths, gradients=False)


def prefill():
    case = Requests([531, 0, 177, 9], [135, 1, 97, 2], page_size=24, heads=(6, 2), widths=(80, 40))
    q, k, v = (np.nan_to_num(each).astype("bfloat16") for each in case.arguments[:3])
    call = functools.partial(kf.paged_attention, q_starts=case.starts)
    in_jax("pallas", call, q, k, v, case.table, case.lengths, gradients=False)


def sparse():
    blocks = np.random.default_rng(0).permuted(np.broadcast_to(np.arange(-1, 5), (1, 67, 2, 6)), axis=-1)[..., :3]
    for by_block in 0, 1:
        config = {"by_block": by_block, "backward_by_block": by_block}
        call = functools.partial(kf.selected_attention, blocks=blocks, block_size=32, config=config)
        in_jax("triton", call, *halves((1, 67, 6, 80), (1, 131, 2, 80), (1, 131, 2, 40)))


def grouped(backend):
    call = functools.partial(kf.grouped_matmul, group_sizes=np.int32([131, 0, 5, 129]))
    in_jax(backend, call, *halves((267, 77), (4, 77, 135)))


def experts(backend):
    x, w_in, w_out, weights, bias_in, bias_out = halves((701, 72), (3, 72, 80), (3, 40, 72), (701, 3), (3, 80), (3, 72))

    def call(x, w_in, w_out, weights, bias_in=None, bias_out=None):
        chosen = np.resize(np.int32([2, -1, 0, 2, 2]), weights.shape)
        return kf.moe(x, w_in, w_out, chosen, weights, bias_in=bias_in, bias_out=bias_out)

    in_jax(backend, call, x, w_in, w_out, weights)
    in_jax(backend, call, x[:3], w_in, w_out, weights[:3], bias_in, bias_out, gradients=False)
    if backend == "triton":
        in_jax(backend, call, x[:3], kf.quantize(w_in, "int8"), w_out, weights[:3], bias_in, gradients=False)


def quantized():
    for name, rows in ("int4", 3), ("int3", 67), ("nvfp4", 17):
        with jax.default_device(jax.devices("cpu")[0]):
            weights = jax.device_get(kf.quantize(halves((272, 135)), name, 16))
        in_jax("triton", lambda x, weights=weights: kf.quantized_matmul(x, weights), halves((rows, 272)))
    for name, rows, activations in ("int4", 3, None), ("int4", 27, None), ("mxfp4", 67, None), ("fp8", 300, "fp8"):
        with jax.default_device(jax.devices("cpu")[0]):
            weights = jax.device_get(kf.quantize(halves((1024, 272)), name))
        call = functools.partial(kf.quantized_matmul, qw=weights, activations=activations)
        in_jax("cuda", call, halves((rows, 1024)), gradients=False)
    # Act-order experts, of which the second has uneven groups.
    codes, scales, index = np.ones((2, 520, 272), "uint8"), np.ones((2, 5, 272)), np.arange(520) % [[520], [300]]
    with jax.default_device(jax.devices("cpu")[0]):
        weights = kf.Quantized.from_codes(codes, scales, 8, format="int4", group_index=index[:, ::-1] // 128)
    call = functools.partial(kf.grouped_matmul, w=jax.device_get(weights), group_sizes=[9, 40])
    in_jax("cuda", call, halves((51, 520)), gradients=False)


def losses():
    call = functools.partial(kf.linear_cross_entropy, labels=np.resize([0, 1030, -100, 517], 131), z_loss=0.1)
    in_jax("pallas", call, *halves((131, 77), (77, 1031)))

    def tied(hidden, w, bias):
        # The infinite weight makes the repair run.
        return call(hidden, w.at[5, 70].set(-np.inf), bias=bias, transpose_w=True, softcap=9, reduction="sum")

    in_jax("pallas", tied, *halves((131, 77), (1032, 77), (1032,)))


def recurrences(*models, length=71, **keywords):
    for model in models:
        arguments = recurrence_support.inputs(model, 1, length, heads=(1, 1, 2), size=24, width=40)
        arguments |= {name: arguments[name].astype("bfloat16") for name in "qrkvx" if name in arguments}
        in_jax("triton", recurrence_support.ours(model, **keywords), arguments, gradients=length > 8)


def convolution():
    x, w, pool = (
        np.random.default_rng(0).standard_normal(shape, "float32") for shape in [(1, 71, 50), (4, 50), (3, 3, 50)]
    )
    pooled = {"q_starts": np.array([0, 1, 1, 71]), "state_indices": np.array([2, 0, -1])}
    for state, packing in [(pool, pooled), (pool[:1], {"segment_ids": np.arange(71)[None] // 23})]:
        call = functools.partial(kf.causal_conv1d, activation="silu", return_state=True, **packing)
        for gradients in (False, True):
            arguments = {"x": x, "w": w, "initial_state": state}
            in_jax("triton", lambda arguments, call=call: call(**arguments), arguments, gradients=gradients)


FAMILIES = {
    "far_field": far_field,
    **{each.__name__: each for each in (dense, ranges, pruned, tensor_cores, paged, latent, sparse, quantized, losses)},
    **{
        f"{each.__name__}_{backend}": functools.partial(each, backend)
        for each in (attention, grouped, experts)
        for backend in ("pallas", "triton")
    },
    "fp8": fp8,
    "chunks": functools.partial(recurrences, "delta_rule:token", "rwkv7"),
    "parts": functools.partial(recurrences, "delta_rule:token", normalize_qk=True, config={"tokens": 16, "parts": 4}),
    "convolution": convolution,
    "prefill": prefill,
    "scans": functools.partial(recurrences, "selective_scan", "rwkv4"),
    "steps": functools.partial(recurrences, "delta_rule:channel", "ssd", length=3),
}


def run(name):
    start = time.monotonic()
    try:
        FAMILIES[name]()
    except Exception:
        print(f"{traceback.format_exc()}{name} failed", flush=True)
        return False
    print(f"{name} ran in {time.monotonic() - start:.0f} s", flush=True)
    return True


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - FAMILIES.keys():
        sys.exit(f"There is no family {min(unknown)!r}. The families are: {', '.join(FAMILIES)}.")
    sys.exit(False in [run(name) for name in sys.argv[1:] or FAMILIES])
