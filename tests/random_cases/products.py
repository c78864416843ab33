"""Random grouped and quantized products, and losses."""

import copy
import pickle

import jax
import numpy as np
import torch
from products_support import FORMATS
from support import quick_jit

import kernfold as kf
from random_cases import oracle
from random_cases.draws import Backends, filled, scaled

DTYPES = ("bfloat16", "bfloat16", "bfloat16", "float16", "float32")


def _side(draw, name, most):
    """Half are multiples of 64, for which the kernels have their own paths."""
    return draw.one(name, draw.length(None, most), 64 * draw.length(None, most // 64))


def _quantized(draw, shape, dtype):
    """Quantized weights, and what they stand for."""
    name = draw.one("format", "int4", "int4", "int8", *FORMATS)
    group_size = None if name[:2] in ("mx", "nv") else draw.one("group_size", None, 16, 24, 32, 128, 128)

    def both(w):
        weights = kf.quantize(w, name, group_size, backend="xla")
        return weights, kf.dequantize(weights, backend="xla")

    with jax.default_device(jax.devices("cpu")[0]):
        weights, decoded = jax.device_get(quick_jit(both)(draw.normal(*shape, dtype=dtype)))
    return draw.one(None, weights, copy.deepcopy(weights), pickle.loads(pickle.dumps(weights))), decoded


def grouped(draw):
    dtype, rows, groups = draw.one("dtype", *DTYPES), draw.length("rows", 1200), draw.one("groups", 1, 2, 5, 8, 33)
    most = 520 if groups < 8 else 260
    shape, others = (groups, _side(draw, "k", most), _side(draw, "n", most)), draw.one("other groups", 0, 0, 3)
    weights, decoded = _quantized(draw, shape, dtype) if draw.chance(None, 0.25) else (None, None)
    keywords = draw.some(0.3, out_dtype=("float32",), **{} if weights else {"transpose_w": (True,)})
    backends = Backends(draw, None, "pallas", "pallas", "triton", on_a_cpu="llvm")

    @oracle.with_gradients
    def fused(x, sizes, offset, w):
        w = w.mT if "transpose_w" in keywords else w
        return {"out": kf.grouped_matmul(x, w, sizes, group_offset=offset, **keywords)}

    def check(draw):
        bounds, offset = draw.bounds(groups + others, rows), draw.one("offset", *range(others + 1))
        if draw.chance(None, 0.5):
            bounds[-1] = rows
        x, sizes = draw.normal(rows, shape[1], dtype=dtype), np.int32(draw.note("sizes", np.diff(bounds).tolist()))
        w, bounds = decoded if weights else draw.normal(*shape, dtype=dtype), bounds[offset : offset + groups + 1]
        size, junk = draw.magnitude(dtype), draw.junk()
        x, w = scaled(x, size), w if weights else scaled(w, 1 / size)

        def definition(x, w):
            parts = [x[start:end] @ each for start, end, each in zip(bounds, bounds[1:], w, strict=False)]
            return {"out": torch.nn.functional.pad(torch.cat(parts), (0, 0, int(bounds[0]), rows - int(bounds[-1])))}

        padded = x.copy()
        padded[: bounds[0]] = padded[bounds[-1] :] = junk
        given = {"x": padded, "w": weights or filled(w, np.diff(bounds)[:, None, None] == 0, junk)}
        found = backends.run(draw, fused, given | {"sizes": sizes, "offset": np.int32(offset)})
        return oracle.check(found, definition, {"x": x, "w": w}, dtype)

    return check


def quantized(draw):
    dtype, shape = draw.one("dtype", *DTYPES), (_side(draw, "k", 2100), _side(draw, "n", 700))
    (weights, decoded), backends = (
        _quantized(draw, shape, dtype),
        Backends(draw, None, "triton", "triton", on_a_cpu="llvm"),
    )
    rows = [draw.one(None, (), (draw.length(None, 17),), (2, 3)), (draw.length(None, 400),)]
    fused = oracle.with_gradients(lambda x, w: {"out": kf.quantized_matmul(x, w)})

    def check(draw):
        arrays = {"x": draw.normal(*draw.one("rows", *rows), shape[0], dtype=dtype, scale=draw.magnitude(dtype))}
        found = backends.run(draw, fused, arrays | {"w": weights})
        return oracle.check(found, lambda x, w: {"out": x @ w}, arrays | {"w": decoded}, dtype)

    return check


def experts(draw):
    dtype, tokens, count = draw.one("dtype", *DTYPES), draw.length("tokens", 700), draw.one("experts", 1, 2, 5, 8, 33)
    features, width, k = _side(draw, "features", 300), _side(draw, "width", 200), draw.one("k", 1, 2, 3, 8, 9)
    shapes = {"w_in": (count, features, 2 * width), "w_out": (count, width, features)}
    packed = {name: _quantized(draw, shape, dtype) for name, shape in shapes.items() if draw.chance(None, 0.2)}
    shapes |= draw.some(0.4, bias_in=((count, 2 * width),), bias_out=((count, features),))
    activation, backends = (
        draw.one("activation", "swiglu", "geglu"),
        Backends(draw, None, "pallas", "triton", on_a_cpu="llvm"),
    )
    transpose_w = not packed and draw.chance("transpose_w", 0.3)

    @oracle.with_gradients
    def fused(w_in, w_out, **arrays):
        w_in, w_out = (w_in.mT, w_out.mT) if transpose_w else (w_in, w_out)
        return {"out": kf.moe(w_in=w_in, w_out=w_out, **arrays, activation=activation, transpose_w=transpose_w)}

    def definition(x, w_in, w_out, experts, weights, bias_in=(0,) * count, bias_out=(0,) * count):
        function, out = torch.nn.functional.silu if activation == "swiglu" else torch.nn.functional.gelu, 0
        for at in range(count):
            gate, up = (x @ w_in[at] + bias_in[at]).chunk(2, 1)
            out += (weights * (experts == at)).sum(1, keepdim=True) * (function(gate) * up @ w_out[at] + bias_out[at])
        return {"out": out}

    def check(draw):
        chosen = draw.rng.choice(draw.rng.integers(-1, count, draw.one("distinct", 1, 3, 99), "int32"), (tokens, k))
        arrays = {name: draw.normal(*shape, dtype=dtype, scale=shape[1] ** -0.5) for name, shape in shapes.items()}
        is_idle, junk = ~np.isin(range(count), chosen), draw.junk()
        given = {name: filled(each, is_idle.reshape(-1, *[1] * (each.ndim - 1)), junk) for name, each in arrays.items()}
        x = draw.normal(tokens, features, dtype=dtype, scale=features**-0.5 if "w_in" in packed else 1)
        arrays |= {"x": x, "experts": chosen, "weights": draw.normal(tokens, k, dtype=dtype)}
        given |= {"x": filled(x, (chosen < 0).all(1)[:, None], junk), "experts": chosen}
        given |= {"weights": filled(arrays["weights"], chosen < 0, junk)}
        found = backends.run(draw, fused, given | {name: each[0] for name, each in packed.items()})
        return oracle.check(found, definition, arrays | {name: each[1] for name, each in packed.items()}, dtype)

    return check


def _entropy(hidden, w, labels, label_smoothing=0, z_loss=0, softcap=None, bias=0):
    logits = oracle.capped(hidden @ w + bias, softcap)
    lse, own = logits.logsumexp(-1), logits.gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return lse - (1 - label_smoothing) * own - label_smoothing * logits.mean(-1) + z_loss * lse**2


def _divergence(hidden, w, teacher_hidden, teacher_w, labels, softcap=None, teacher_softcap=None, temperature=1):
    log_q = (oracle.capped(hidden @ w, softcap) / temperature).log_softmax(-1)
    log_p = (oracle.capped(teacher_hidden @ teacher_w, teacher_softcap) / temperature).log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def losses(draw):
    dtype, tokens = draw.one("dtype", *DTYPES), draw.length("tokens", 600)
    width, classes = _side(draw, "width", 400), _side(draw, "classes", 5000)
    if draw.chance("divergence", 0.2):
        loss, right, models = kf.linear_kl_divergence, _divergence, ("", "teacher_")
        numbers = draw.some(0.3, softcap=(3.0,), teacher_softcap=(5.0,), temperature=(0.5, 2.0))
    else:
        loss, right, models = kf.linear_cross_entropy, _entropy, ("",)
        numbers = draw.some(0.25, label_smoothing=(0.1, 1.0), z_loss=(0.01,), softcap=(3.0,))
    has_bias, transpose_w = len(models) == 1 and draw.chance("bias", 0.3), draw.chance("transpose_w", 0.4)
    keywords = {"transpose_w": transpose_w, "reduction": draw.one("reduction", "none", "none", "sum", "mean")}
    fused = oracle.with_gradients(lambda **arrays: {"out": loss(**arrays, **numbers, **keywords)})
    backends = Backends(draw, None, "pallas", "pallas", on_a_cpu="llvm")

    def definition(**arrays):
        is_counted = arrays["labels"] != -100
        losses = right(**turned(arrays), **numbers)
        reduced = {"none": losses.where(is_counted, 0), "sum": losses[is_counted].sum()}
        return {"out": reduced.get(keywords["reduction"], losses[is_counted].mean())}

    def turned(arrays):
        return arrays | {f"{model}w": arrays[f"{model}w"].T for model in models if transpose_w}

    def check(draw):
        is_ignored, scale = draw.rng.random(tokens) < draw.one("ignored", 0, 0.3, 0.95), draw.one("scale", 0.1, 2, 9)
        labels = draw.rng.integers(-1, classes + 1, tokens, "int32").clip(0, classes - 1)
        arrays = {"labels": np.where(is_ignored, -100, labels)}
        for model in models:
            arrays[f"{model}hidden"] = draw.normal(tokens, width, dtype=dtype)
            arrays[f"{model}w"] = draw.normal(width, classes, dtype=dtype, scale=scale / width**0.5)
        if has_bias:
            arrays["bias"] = draw.normal(classes, dtype=dtype)
        given = dict(arrays)
        # A target that gives them a share makes the loss infinite, which no finite stand-in does.
        has_share = "label_smoothing" in numbers or ("teacher_softcap" in numbers and "softcap" not in numbers)
        if not has_share and draw.chance("banned classes", 0.3):
            # Their logits are -inf. In the definition they are finite, and so low that their probability is 0 too.
            is_banned = (draw.rng.random(classes) < draw.one(None, 0.01, 0.9)) & ~np.isin(range(classes), labels)
            for model in models:
                arrays[f"{model}hidden"][:, 0] = 1
                entries = (np.arange(width) == 0)[:, None] & is_banned
                given[f"{model}w"] = filled(arrays[f"{model}w"], entries, -np.inf)
                arrays[f"{model}w"] = filled(arrays[f"{model}w"].astype("float64"), entries, -1e6)
        given["hidden"] = filled(arrays["hidden"], is_ignored[:, None], draw.junk())
        return oracle.check(backends.run(draw, fused, turned(given)), definition, turned(arrays), dtype)

    return check
