"""Random formulas and reductions: dense, with ranges, pruned, and on wide or integer points."""

import math
from typing import NamedTuple

import numpy as np
import torch
from support import host

import kernfold as kf
from random_cases import oracle
from random_cases.draws import filled
from random_cases.frameworks import Framework

# A formula and a tensor (..., M, N, dim) have the same methods, but for these three.


def total(f):
    return f.sum(-1, keepdim=True) if torch.is_tensor(f) else f.sum()


def last(f):
    return f[..., -1:] if torch.is_tensor(f) else f[-1]


def where(condition, f, g):
    return (torch.where if torch.is_tensor(f) else kf.where)(condition, f, g)


def quarters(x, y):
    """What a histogram bins. It is exact in every dtype, and often lies on an edge."""
    return (last(x) * 4).floor() - (last(y) * 4).floor()


def distance(x, y):
    return total((x - y) ** 2) if torch.is_tensor(x) else kf.sqdist(x, y)


# Each keeps values of order 1 near 1, and has a continuous derivative.
STEPS = {
    "add": lambda f, g: f + g / 3,
    "product": lambda f, g: -f * g * 0.5,
    "quotient": lambda f, g: f / (1 + g**2),
    "gaussian": lambda f, g: (-((f - g) ** 2) / 2).exp(),
    "log": lambda f, g: (2 + f.tanh()).log() * g,
    "root": lambda f, g: g * (1 + total(f**2)).rsqrt(),
    "dot": lambda f, g: (total(f * g) / 8).sin(),
    "branch": lambda f, g: where(f > 0, f * f / (1 + abs(f)), -f * f * g.cos() / 4),
    "share": lambda f, g: last(f) * f.sigmoid() + last(g),
    "erf": lambda f, g: f.erf() + g.atan() - (2 + f.tanh()).lgamma() * g.asinh() / 2,
    "power": lambda f, g: (1.5 + f.cos()) ** g.tanh(),
    "soft": lambda f, g: (f**2).log1p() - (1 + g**2).sqrt() + (-(g**2)).expm1(),
}
# Logits, and the kernels that are summed, of x, y and a positive number.
LOGITS = {
    "distance": lambda x, y, s: -distance(x, y) / s,
    "dot": lambda x, y, s: total(x * y) * s,
    "laplace": lambda x, y, s: -(distance(x, y) / s + 1e-3).sqrt(),
    "scaled": lambda x, y, s: -distance(x / s, y / s),
}
SELECTIONS = ("min", "max", "kmin", "kmax")
OF_KERNELS = ("sum", "sum", "product", "mean", "prod", "histogram")
REDUCTIONS = (*OF_KERNELS, "logsumexp", "weighted logsumexp", "softmax", *SELECTIONS)
DTYPES = ("float32",) * 5 + ("float64", "float16", "bfloat16")


class Points(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    s: float
    has_exact_ties: bool = False


def _program(draw):
    names = [draw.one(None, *STEPS) for _ in range(draw.one(None, 1, 2, 3, 5, 8))]
    steps = draw.note("steps", [(name, *draw.rng.integers(at + 3, size=2).tolist()) for at, name in enumerate(names)])
    is_scalar = draw.chance("scalar", 0.5)

    def formula(x, y, s):
        values = [x, y, s]
        for name, f, g in steps:
            values.append(STEPS[name](values[f], values[g]))
        f = values[-1] + values[-2] * x + s * y / 4
        return total(f) / 4 if is_scalar else f

    return formula, is_scalar


def _general(draw, has_ranges):
    width = draw.one("width", 1, 2, 3, 3, 4, 5, 7, 16, 33, 64, 65, 130)
    formula, is_scalar = _program(draw)
    channels = draw.one("channels", 1, 2, 5, 16, 70) if is_scalar else draw.one("channels", 1, width)

    def points(draw, batches):
        most = 2**21 // max(width, channels) // math.prod(np.broadcast_shapes(*batches))
        first = draw.length(None, draw.one(None, 9, 300, 2000))
        lengths = first, draw.length(None, min(most // first + 1, draw.one(None, 40, 1000, 70_000)))
        rows, columns = draw.one(None, lengths, lengths[::-1])
        return Points(draw.normal(*batches[0], rows, width), draw.normal(*batches[1], columns, width), 0.7)

    return _Reduction(draw, formula, formula, points, channels, draw.one("reduction", *REDUCTIONS), has_ranges).check


def dense(draw):
    return _general(draw, has_ranges=False)


def ranges(draw):
    return _general(draw, has_ranges=True)


def _clouds(draw, shapes, name, spread):
    """Two clouds of one kind, with distances of about `spread`."""
    kind, width = draw.one("cloud", "normal", "clusters", "far", "lattice", "duplicates"), shapes[0][-1]
    x, y = (draw.normal(*shape, scale=spread / width**0.5) for shape in shapes)
    if kind == "clusters":
        centres = draw.normal(7, width, scale=spread / width**0.5)
        x, y = (each / 30 + centres[draw.rng.integers(7, size=each.shape[:-1])] for each in (x, y))
    if kind == "far" and name in ("distance", "laplace"):
        x, y = x + 100, y + 100
    if kind == "lattice":
        x, y = (np.round(each * 4) / 4 for each in (x, y))
    if kind == "duplicates":
        y = np.resize(x, y.shape)
    is_exact = kind == "lattice" and name in ("distance", "dot")
    return Points(x, y, 0.5 if is_exact else draw.one("s", 0.3, 0.7, 2.0), is_exact)


def _of_clouds(draw, name, points, channels, **options):
    logit, reduction = LOGITS[name], draw.one("reduction", *REDUCTIONS)
    is_compact = name == "distance" and draw.chance("compact", 0.3)

    def kernel(*operands):
        return (1 + logit(*operands)).relu() ** 3 if is_compact else logit(*operands).exp()

    def nearest_first(*operands):
        return -logit(*operands)

    of_logits = nearest_first if reduction in ("min", "kmin") else logit
    return _Reduction(draw, kernel, of_logits, points, channels, reduction, **options).check


def pruned(draw):
    width, name = draw.one("width", 1, 2, 3, 3, 5, 8), draw.one("logit", "distance", "distance", "laplace", "scaled")

    def points(draw, batches):
        rows = draw.length(None, 1500)
        most = 2**23 // width // math.prod(np.broadcast_shapes(*batches)) // rows
        shapes = (*batches[0], rows, width), (*batches[1], draw.length(None, min(most, 40_000)), width)
        return _clouds(draw, shapes, name, draw.one("spread", 2, 8, 30))

    return _of_clouds(
        draw, name, points, draw.one("channels", 1, 1, 3), has_ranges=draw.chance("ranges", 0.3), prune=True
    )


def wide(draw):
    width, name = draw.one("width", 12, 16, 17, 31, 64, 65, 100, 128, 200, 300), draw.one("logit", *LOGITS)

    def points(draw, batches):
        # Just enough pairs for the tensor cores.
        pairs = 2**24 // width // math.prod(np.broadcast_shapes(*batches))
        rows = 63 + draw.length(None, int(2 * pairs**0.5))
        shapes = (*batches[0], rows, width), (*batches[1], 64 + pairs // rows + draw.length(None, 64), width)
        return _clouds(draw, shapes, name, 1)

    return _of_clouds(draw, name, points, draw.one("channels", 1, 1, 3, 16, 24, 33))


def integers(draw):
    """Points that are close beside their distance from 0, as timestamps are, or that span a narrow type."""
    width, name = draw.one("width", 1, 1, 2, 3, 16, 70), draw.one("logit", "distance", "laplace")
    stored = draw.one("points", "uint8", "int8", "int16", "int32", "int32", "int64", "int64")

    def points(draw, batches):
        limits, spread = np.iinfo(stored), draw.one("spread", 3, 20, 255)
        least = draw.one("least", limits.min, limits.max - spread, max(limits.min, limits.max // 5 - spread))
        shapes = [(*batch, draw.length(None, 500), width) for batch in batches]
        x, y = ((least + draw.rng.integers(spread + 1, size=shape)).astype(stored) for shape in shapes)
        return Points(x, y, 2.0 ** min(15, round(np.log2(width * spread**2 / 20))), name == "distance")

    options = draw.some(0.3, prune=(True,))
    return _of_clouds(draw, name, points, draw.one("channels", 1, 3), integers=stored, **options)


class _Reduction:
    """One reduction: of `kernel` if it is a sum, and otherwise of `logit`. Both take x, y and a number."""

    def __init__(self, draw, kernel, logit, points, channels, reduction, has_ranges=False, integers="int32", **options):
        self.formula = kernel if reduction in OF_KERNELS else logit
        self.points, self.channels, self.reduction, self.has_ranges = points, channels, reduction, has_ranges
        self.dtype, self.over = draw.one("dtype", *DTYPES), draw.one("over", "j", "j", "i")
        self.k = draw.one("k", 1, 2, 5, 10, 20, 33, 70, 200, 700) if reduction.startswith("k") else 1
        if reduction == "histogram":
            self.edges = draw.one("edges", [-1, 0.5, 3], [*range(-9, 10)], [-math.inf, *(n**3 / 64 for n in range(20))])
        self.condition = draw.one("where", None, None, "off the diagonal", "labels", "labels")
        self.is_branch = self.condition and reduction == "sum" and draw.chance("as a branch", 0.5)
        self.batches = draw.one("batches", *[((), ())] * 4, ((3,), (3,)), ((2,), ()), ((2, 1), (1, 2)))
        self.options = options | draw.some(
            0.12,
            sum_scheme=("direct", "kahan"),
            acc_dtype=("float64",),
            fp_contract=(False,),
            index_dtype=("int32",),
        )
        self.framework = Framework(draw, self._fused, "float64" if integers == "int64" else self.dtype)
        self.label_dtype = "int32" if self.framework.setup.framework == "jax" else draw.one(None, "int32", "int64")

    def _arrays(self, draw):
        source = self.framework.for_lengths(draw)
        x, y, s, has_exact_ties = self.points(source, self.batches)
        rows, columns = draw.note("lengths", (x.shape[-2], y.shape[-2]))
        data = {"x": draw.rng.permutation(x, axis=-2), "y": y, "s": np.array([s])}
        if self.reduction in ("product", "weighted logsumexp", "softmax"):
            b = draw.normal(*(y if self.over == "j" else x).shape[:-1], self.channels)
            data["b"] = b * (draw.rng.random(b.shape) >= draw.one("zero weights", 0, 0, 0.5))
        arrays = {name: each.astype(self.dtype) if oracle.is_float(each) else each for name, each in data.items()}
        if self.condition == "labels":
            labels = draw.ids(draw.rng.integers(4, size=rows + columns), self.label_dtype)
            arrays |= {"u": labels[:rows], "v": labels[rows:]}
        if self.has_ranges:
            count = source.one("clusters", 1, 3, 10, 100)
            arrays |= {"of_i": draw.labels(count, rows), "of_j": draw.labels(count, columns)}
            arrays["near"] = draw.rng.random((count, count)) < draw.one(None, 0.1, 0.5, 0.9)
        return arrays, has_exact_ties

    def _with_junk(self, draw, arrays):
        """In each row and column that has no pair."""
        keep, junk = host(self._counted(**{name: oracle.tensor(each) for name, each in arrays.items()})), draw.junk()
        idle = {"x": ~keep.any(1), "y": ~keep.any(0), "b": ~keep.any(0 if self.over == "j" else 1)}
        return {
            name: filled(each, idle[name], junk) if name in idle and oracle.is_float(each) else each
            for name, each in arrays.items()
        }

    def _keep(self, i, j, u, v):
        return i != j if self.condition == "off the diagonal" else u > v

    def _fused(self, x, y, s, b=None, u=None, v=None, of_i=None, of_j=None, near=None):
        f, keywords = self.formula(kf.Vi(x), kf.Vj(y), kf.Param(s)), {"over": self.over}
        if self.condition:
            labels = (None, None) if u is None else (kf.Vi(u), kf.Vj(v))
            keywords["where"] = self._keep(kf.index("i"), kf.index("j"), *labels)
        if self.has_ranges:
            keywords["ranges"] = kf.ranges_from_labels(of_i, of_j, near)
        b = None if b is None else (kf.Vj if self.over == "j" else kf.Vi)(b)
        f, b, keywords = self.framework.copied((f, b, keywords))
        if self.is_branch:
            f = kf.where(keywords.pop("where"), f, 0)
        if self.reduction in SELECTIONS:
            select = getattr(f, f"{self.reduction}_arg{self.reduction}")
            return dict(zip(("out", "at"), select(*[self.k] * self.reduction.startswith("k"), **keywords), strict=True))
        if self.reduction == "histogram":
            return {"out": quarters(kf.Vi(x), kf.Vj(y)).histogram(self.edges, weight=last(f), **keywords)}
        if self.reduction == "mean":
            return {"out": f.mean(**keywords)}
        if self.reduction == "prod":
            return {"out": (1 + f.tanh() / (y if self.over == "j" else x).shape[-2]).prod(**keywords)}
        if self.reduction == "softmax":
            return {"out": f.sumsoftmaxweight(b, **keywords)}
        if self.reduction.endswith("logsumexp"):
            return {"out": f.logsumexp(weight=None if b is None else b**2, **keywords)}
        return {"out": (f if b is None else f * b).sum(**keywords)}

    def _counted(self, x, y, u=None, v=None, of_i=None, of_j=None, near=None, **_):
        i, j = oracle.tensor(np.arange(x.shape[-2]))[:, None], oracle.tensor(np.arange(y.shape[-2]))
        keep = self._keep(i, j, None if u is None else u[:, None], v) if self.condition else i + j >= 0
        return (keep & near[of_i[:, None], of_j] if self.has_ranges else keep)[..., None]

    def _pairs(self, x, y, s, **others):
        """The formula and which pairs count, with the reduced axis at -2."""
        f, keep = self.formula(x[..., :, None, :], y[..., None, :, :], s), self._counted(x, y, **others)
        return (f, keep) if self.over == "j" else (f.transpose(-2, -3), keep.transpose(-2, -3))

    def _folded(self, b=None, **arrays):
        (f, keep), b = self._pairs(**arrays), 1 if b is None else b[..., None, :, :]
        if self.reduction == "histogram":
            values = quarters(arrays["x"][..., :, None, :], arrays["y"][..., None, :, :])
            values, edges = values if self.over == "j" else values.transpose(-2, -3), f.new_tensor(self.edges)
            is_inside = (edges[:-1] <= values) & ((values < edges[1:]) | (values == edges[-1]) & (values == edges[1:]))
            return {"out": last(f).where(keep & is_inside, 0).sum(-2)}
        if self.reduction == "mean":
            return {"out": f.where(keep, 0).sum(-2) / keep.sum(-2).clamp(min=1)}
        if self.reduction == "prod":
            return {"out": (1 + f.tanh() / f.shape[-2]).where(keep, 1).prod(-2)}
        if self.reduction == "softmax":
            return {"out": (oracle.softmax(f, keep, -2)[0] * b).sum(-2)}
        if self.reduction == "weighted logsumexp":
            f, keep = f + (b**2).where(b != 0, 1).log(), keep & (b != 0)
        if self.reduction.endswith("logsumexp"):
            return {"out": oracle.softmax(f, keep, -2)[1]}
        return {"out": (f.where(keep, 0) * b).sum(-2)}

    def _selected(self, at, **arrays):
        """The best values and their indices. Rounding decides near ties, so `out` takes the indices that were found."""
        (f, keep), sign = self._pairs(**arrays), -1 if self.reduction.endswith("max") else 1
        f = torch.nn.functional.pad((sign * f).where(keep, torch.inf), (0, 0, 0, self.k), value=torch.inf)
        best, first = (each[..., : self.k, :] for each in f.detach().sort(dim=-2, stable=True))
        chosen = f.gather(-2, at.reshape(best.shape) % f.shape[-2])
        results = {"out": sign * chosen, "best": sign * best, "at": first.where(best != torch.inf, -1)}
        return {name: each.reshape(at.shape) for name, each in results.items()}

    def check(self, draw):
        arrays, has_exact_ties = self._arrays(draw)
        found = self.framework.run(draw, self._with_junk(draw, arrays), **self.options)
        definition = self._folded
        if self.reduction == "mean":
            keep = self._counted(**{name: oracle.tensor(each) for name, each in arrays.items()})
            is_empty = ~host(keep).any(1 if self.over == "j" else 0)
            assert (np.isnan(found["out"].astype("float64")) == is_empty).all(), "a mean is NaN just if it has no pair"
            found["out"] = np.where(is_empty, np.zeros_like(found["out"]), found["out"])
        if self.reduction in SELECTIONS:
            definition, arrays["at"], found["best"] = self._selected, found.pop("at"), found["out"]
            if self.k > 1:
                ordered = np.sort(np.moveaxis(arrays["at"], len(np.broadcast_shapes(*self.batches)) + 1, 0), 0)
                assert ((ordered[1:] != ordered[:-1]) | (ordered[1:] == -1)).all(), "an index is repeated"
            if has_exact_ties:
                right = self._selected(**{name: oracle.tensor(array) for name, array in arrays.items()})["at"]
                assert (host(right) == arrays["at"]).all(), "a tie did not go to the lowest index"
        return oracle.check(found, definition, arrays, self.dtype, "float64" if self.dtype == "float64" else "float32")
