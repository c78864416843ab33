"""The sweep's families of grouped and quantized matmuls, expert layers and losses.

`lax.ragged_dot` multiplies every row by every matrix on most devices. So the plain programs pad each group to the
largest, and make one batched matmul.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import kernfold as kf
from kernfold._bench.dice import Dice
from kernfold._bench.sweep_programs import DTYPES, MOST_NUMBERS, Drawn, Normal, Program, described

# The odds of each choice. A format comes with its group size.
_FORMATS: dict[Any, int] = {
    ("int4", 128): 6,
    ("int4", 32): 1,
    ("int8", None): 2,
    ("nf4", 64): 2,
    ("mxfp4", None): 2,
    ("nvfp4", None): 1,
    ("fp8", None): 2,
    ("fp8", 128): 1,
}
_WIDTHS = {576: 1, 768: 2, 1024: 2, 1536: 1, 2048: 4, 2560: 1, 2880: 2, 3584: 1, 4096: 4, 5120: 1, 8192: 1}
_INNER_WIDTHS = {512: 2, 768: 3, 1024: 2, 1408: 2, 2048: 2, 2880: 2, 4096: 2, 11008: 1, 14336: 2}
# Experts, and how many of them a token takes.
_ROUTERS = {(8, 2): 3, (16, 2): 1, (32, 4): 2, (60, 4): 1, (64, 6): 2, (128, 8): 3, (256, 8): 1}
_CLASSES = {32000: 3, 32768: 1, 49152: 2, 50257: 2, 50304: 1, 128256: 3, 151936: 3, 201088: 1, 262144: 1}
_MOST_LAYERS, _MOST_TOKENS = 8, 16384


class Weights(NamedTuple):
    dtype: str
    format: str | None = None
    group_size: int | None = None

    @classmethod
    def drawn(cls, dice: Dice, device: str, quantized: float) -> Weights:
        return cls(dice.pick(DTYPES[device]), *(dice.pick(_FORMATS) if dice.chance(quantized) else ()))

    def __str__(self) -> str:
        groups = f" in groups of {self.group_size}" if self.group_size else ""
        return f"{self.dtype} by {self.format}{groups}" if self.format else self.dtype

    def made(self, normal: Normal, *shape: int) -> Any:
        w = normal(shape, self.dtype, shape[-2] ** -0.5)
        return kf.quantize(w, self.format, self.group_size) if self.format else w


def _plain_weights(w: Any, like: Array) -> Array:
    return (kf.dequantize(w) if isinstance(w, kf.Quantized) else w).astype(like.dtype)


def _split(weights: Weights, x: Any, w: Any, fixed: Any) -> tuple[Any, Any]:
    """Quantized weights are not learned."""
    return ((x, None), (w, fixed)) if weights.format else ((x, w), (None, fixed))


def _joined(function: Callable[..., Array]) -> Callable[[Any, Any], Array]:
    return lambda learned, fixed: function(learned[0], fixed[0] if learned[1] is None else learned[1], fixed[1])


def _within(dice: Dice, odds: dict[int, int], most: float) -> int:
    """If none is small enough, the greatest multiple of 32 that is."""
    return dice.pick({size: n for size, n in odds.items() if size <= most} or {max(int(most) // 32, 1) * 32: 1})


def _tokens(dice: Dice, backward: bool, most: float) -> int:
    """A forward pass may be a decode step."""
    return dice.length(512 if backward else 1, min(most, _MOST_TOKENS))


def _shares(experts: int) -> Any:
    return np.random.default_rng(experts).dirichlet(np.full(experts, 4.0))


def _grouped(weights: Weights, groups: int, m: int, k: int, n: int, transpose_w: bool, backward: bool) -> Program:
    sizes = np.random.default_rng(0).multinomial(m, _shares(groups)).astype("int32")
    capacity = -(-int(sizes.max()) // 8) * 8

    def operands(normal: Normal) -> tuple[Any, Any]:
        w = weights.made(normal, groups, *((n, k) if transpose_w else (k, n)))
        return _split(weights, normal((m, k), weights.dtype), w, jnp.asarray(sizes))

    def plain(x: Array, w: Any, sizes: Array) -> Array:
        starts, rows = jnp.cumsum(sizes) - sizes, jnp.arange(m)
        group = (starts[1:] <= rows[:, None]).sum(1)
        place = group, rows - starts[group]
        padded = jnp.zeros((groups, capacity, k), x.dtype).at[place].set(x, unique_indices=True)
        return jnp.einsum(f"gck,g{'nk' if transpose_w else 'kn'}->gcn", padded, _plain_weights(w, x))[place]

    ours = functools.partial(kf.grouped_matmul, transpose_w=transpose_w)
    return Program(_joined(ours), _joined(plain), operands, weights.dtype, backward)


def grouped(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    weights, (groups, chosen), backward = Weights.drawn(dice, device, 0.3), dice.pick(_ROUTERS), dice.chance(0.4)
    k = _within(dice, _WIDTHS, most / groups / 512)
    n = _within(dice, _INNER_WIDTHS, most / groups / k)
    k, n = (n, k) if dice.chance(0.5) else (k, n)
    m, transpose_w = chosen * _tokens(dice, backward, most / 4 / chosen / max(k, n)), dice.chance(0.25)
    program = functools.partial(_grouped, weights, groups, m, k, n, transpose_w, backward)
    sizes = f"{groups} groups, M {m}, K {k}, N {n}"
    return described(program, backward and "gradient", sizes, transpose_w and "transposed", weights)


def _in_eight_bits(x: Array, format: str) -> Array:
    """Numbers that rounding leaves as they are, since every group holds the format's greatest."""
    codes = jnp.round(x * 32).clip(-127, 127) if format == "int8" else (x * 64).astype(jnp.float8_e4m3fn)
    return codes.astype(x.dtype).at[:, ::32].set(127 if format == "int8" else 448) / 64


def _quantized(weights: Weights, layers: int, m: int, k: int, n: int, rounds: bool, backward: bool) -> Program:
    activations = weights.format if rounds else None

    def operands(normal: Normal) -> tuple[Any, Any]:
        xs, w = [normal((m, k), weights.dtype) for _ in range(layers)], weights.made(normal, k, n)
        return [_in_eight_bits(x, activations) for x in xs] if activations else xs, [w] * layers

    def over_layers(product: Callable[..., Array], xs: Sequence[Array], ws: Sequence[kf.Quantized]) -> Any:
        found = list(map(product, xs, ws))
        return found[0] if layers == 1 else found

    products = functools.partial(kf.quantized_matmul, activations=activations), lambda x, w: x @ _plain_weights(w, x)
    ours, plain = (functools.partial(over_layers, each) for each in products)
    return Program(ours, plain, operands, weights.dtype, backward)


def quantized(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    weights, backward, k = Weights.drawn(dice, device, 1), dice.chance(0.15), _within(dice, _WIDTHS, most / 512)
    n = _within(dice, _INNER_WIDTHS, most / k)
    k, n = (n, k) if dice.chance(0.5) else (k, n)
    m, rounds = _tokens(dice, backward, most / 2 / max(k, n)), weights.format in ("int8", "fp8") and dice.chance(0.4)
    # A launch would hide one small product.
    layers = min(most // (k * n), _MOST_LAYERS) if m <= 256 and not backward else 1
    program = functools.partial(_quantized, weights, max(layers, 1), m, k, n, rounds, backward)
    sizes = layers > 1 and f"{layers} layers", f"M {m}, K {k}, N {n}"
    return described(program, backward and "gradient", *sizes, rounds and "8-bit x", weights)


def _experts(weights: Weights, router: tuple[int, int], shape: tuple[int, ...], bias: bool, backward: bool) -> Program:
    (count, chosen), (tokens, width, inner), dtype = router, shape, weights.dtype
    scores = np.log(_shares(count)) + np.random.default_rng(0).gumbel(size=(tokens, count))
    routes = np.argsort(-scores)[:, :chosen].astype("int32")
    capacity = -(-int(np.bincount(routes.ravel()).max()) // 8) * 8

    def operands(normal: Normal) -> tuple[Any, Any]:
        matrices = weights.made(normal, count, width, 2 * inner), weights.made(normal, count, inner, width)
        biases = [normal((count, size), dtype, 0.1) if bias else None for size in (2 * inner, width)]
        gates = jax.nn.softmax(normal((tokens, chosen), "float32"))
        return _split(weights, (normal((tokens, width), dtype), gates, *biases), matrices, jnp.asarray(routes))

    def ours(arrays: Any, matrices: Any, experts: Array) -> Array:
        x, gates, bias_in, bias_out = arrays
        return kf.moe(x, matrices[0], matrices[1], experts, gates, bias_in=bias_in, bias_out=bias_out)

    def plain(arrays: Any, matrices: Any, experts: Array) -> Array:
        def linear(x: Array, w: Any, bias: Array | None) -> Array:
            return x @ _plain_weights(w, x) + (0 if bias is None else bias[:, None])

        (x, gates, *biases), flat = arrays, experts.ravel()
        ranks = jnp.cumsum(flat[:, None] == jnp.arange(count), 0)[jnp.arange(len(flat)), flat]
        place = experts, ranks.reshape(experts.shape) - 1
        padded = jnp.zeros((count, capacity, width), x.dtype).at[place].set(x[:, None], unique_indices=True)
        gate, up = jnp.split(linear(padded, matrices[0], biases[0]), 2, -1)
        found = linear(jax.nn.silu(gate) * up, matrices[1], biases[1])
        return (found[place] * gates[..., None]).sum(1).astype(x.dtype)

    return Program(_joined(ours), _joined(plain), operands, dtype, backward, roundings=1.5)


def experts(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    weights, router, backward = Weights.drawn(dice, device, 0.3), dice.pick(_ROUTERS), dice.chance(0.4)
    width = _within(dice, _WIDTHS, most / router[0] / 1024)
    inner = _within(dice, _INNER_WIDTHS, most / router[0] / 2 / width)
    tokens, bias = _tokens(dice, backward, most / 4 / router[1] / max(width, 2 * inner)), dice.chance(0.2)
    program = functools.partial(_experts, weights, router, (tokens, width, inner), bias, backward)
    sizes = f"T {tokens}, D {width}, F {inner}, {router[1]} of {router[0]} experts"
    return described(program, backward and "gradient", sizes, bias and "bias", weights)


class Loss(NamedTuple):
    tokens: int
    width: int
    classes: int
    dtype: str
    backward: bool
    transpose_w: bool
    reduction: str
    softcap: float | None
    teacher_width: int = 0  # With a teacher, it is the divergence.
    bias: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0

    def operands(self, normal: Normal) -> tuple[Any, Any]:
        def head(width: int) -> tuple[Array, Array]:
            shape = (self.classes, width) if self.transpose_w else (width, self.classes)
            return normal((self.tokens, width), self.dtype), normal(shape, self.dtype, 2 * width**-0.5)

        rng = np.random.default_rng(0)
        labels = np.where(rng.random(self.tokens) < 0.1, -100, rng.integers(self.classes, size=self.tokens))
        bias = normal((self.classes,), self.dtype) if self.bias else None
        teacher = head(self.teacher_width) if self.teacher_width else None
        return (*head(self.width), bias), (jnp.asarray(labels, "int32"), teacher)

    @property
    def _scale(self) -> int:
        """As in training, lest the gradients underflow."""
        return 1024 if self.dtype == "float16" and self.reduction == "mean" else 1

    def ours(self, learned: Any, fixed: Any) -> Array:
        (hidden, w, bias), (labels, teacher) = learned, fixed
        shared: dict[str, Any] = {"transpose_w": self.transpose_w, "reduction": self.reduction, "softcap": self.softcap}
        if teacher:
            return self._scale * kf.linear_kl_divergence(hidden, w, teacher[0], teacher[1], labels, **shared)
        shared |= {"label_smoothing": self.label_smoothing, "z_loss": self.z_loss}
        return self._scale * kf.linear_cross_entropy(hidden, w, labels, bias=bias, **shared)

    def plain(self, learned: Any, fixed: Any, rows: int | None = None) -> Array:
        (hidden, w, bias), (labels, teacher) = learned, fixed

        def logits(hidden: Array, w: Array, bias: Array | None = None) -> Array:
            found = hidden @ (w.T if self.transpose_w else w) + (0 if bias is None else bias)
            return found.astype(jnp.promote_types(found.dtype, "float32"))

        def loss(token: Any) -> Array:
            z = logits(token[0], w, bias)
            z = self.softcap * jnp.tanh(z / self.softcap) if self.softcap else z
            if teacher:
                log_p = jax.nn.log_softmax(logits(token[2], teacher[1]))
                return (jnp.exp(log_p) * (log_p - jax.nn.log_softmax(z))).sum()
            lse, target = jax.nn.logsumexp(z), z[token[1].clip(0)]
            target += self.label_smoothing * (z.mean() - target) if self.label_smoothing else 0
            return lse - target + self.z_loss * lse**2

        tokens = hidden, labels, teacher and teacher[0]
        losses = jax.lax.map(jax.checkpoint(loss), tokens, batch_size=rows) if rows else jax.vmap(loss)(tokens)
        losses = jnp.where(labels < 0, 0, losses) * self._scale
        return losses if self.reduction == "none" else losses.sum() / (labels >= 0).sum()

    def program(self) -> Program:
        exact = functools.partial(self.plain, rows=256)
        return Program(self.ours, self.plain, self.operands, self.dtype, self.backward, exact=exact)


def losses(rng: np.random.Generator, device: str) -> Drawn:
    dice, most = Dice(rng), MOST_NUMBERS[device]
    classes = _within(dice, _CLASSES, most / 128)
    width, tokens = _within(dice, _WIDTHS, most / classes), dice.length(1024, min(4 * most / classes, _MOST_TOKENS))
    kinds = dice.pick(DTYPES[device]), dice.chance(0.8), dice.chance(0.5), dice.pick({"mean": 3, "none": 1})
    case = Loss(tokens, width, classes, *kinds, dice.pick({None: 4, 30.0: 1}))
    if dice.chance(0.15):
        case = case._replace(teacher_width=_within(dice, _WIDTHS, most / classes))
    else:
        smoothing, z_loss = dice.pick({0.0: 5, 0.1: 1}), dice.pick({0.0: 4, 1e-4: 1})
        case = case._replace(bias=dice.chance(0.15), label_smoothing=smoothing, z_loss=z_loss)
    sizes = f"T {tokens}, D {width}, V {classes}", case.teacher_width and f"a teacher of D {case.teacher_width}"
    options = [name for name in ("transpose_w", "bias", "softcap", "label_smoothing", "z_loss") if getattr(case, name)]
    return described(
        case.program, case.backward and "gradient", *sizes, f"reduction {case.reduction}", *options, case.dtype
    )
