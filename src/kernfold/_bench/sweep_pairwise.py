"""The sweep's pairwise family: what is drawn, and each draw as a formula, as plain PyTorch and in float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import kernfold as kf
from kernfold._bench import pairwise_tensors as tensors
from kernfold._bench.contest import Contest
from kernfold._bench.dice import Dice
from kernfold._bench.pairwise_tensors import Source

if TYPE_CHECKING:
    from torch import Tensor


class Scale(NamedTuple):
    least_pairs: float
    most_pairs: float  # of narrow points
    most_points: int
    most_numbers: int  # in one cloud
    block_bytes: int  # of the matrix that the plain program holds at once


SCALES = {"cuda": Scale(1e6, 4e9, 2 * 10**6, 2**27, 2**29), "cpu": Scale(1e5, 5e7, 10**6, 2**24, 2**25)}

# The odds of each choice. Narrow points are positions, and wide ones are features or embeddings.
_NARROW = 8
_WIDTHS = {1: 2, 2: 4, 3: 12, 4: 1, 6: 1, 8: 1, 16: 1, 32: 1, 64: 2, 128: 3, 256: 1, 384: 2, 768: 2, 1024: 1, None: 6}
_REDUCTIONS = {"sum": 7, "logsumexp": 2, "softmax": 2, "indices": 5, "selection": 3, "count": 1, "histogram": 1}
_NARROW_METRICS = {"L2": 8, "periodic": 2, "dot": 1, "L1": 1}
_WIDE_METRICS = {"L2": 6, "dot": 3, "cosine": 3, "L1": 1}
_NARROW_DTYPES = {"float32": 4, "float64": 1}
_WIDE_DTYPES = {"float32": 6, "bfloat16": 3, "float16": 2, "float64": 1}
_KS = {1: 8, 5: 2, 10: 4, 16: 2, 32: 2, 100: 2, 1000: 1}
_OUTPUTS = {1: 8, 3: 2, 10: 1, 64: 1}
_CONDITIONS = {"": 7, "other labels": 1, "j ≠ i": 1, "in a radius": 1}
# Each takes a formula or a tensor: a squared distance in bandwidths, or a similarity over a temperature.
_OF_DISTANCE: dict[str, Callable[[Any], Any]] = {
    "Gaussian": lambda s: (-s).exp(),
    "Laplacian": lambda s: (-s.sqrt()).exp(),
    "Matérn": lambda s: (1 + (r := s.sqrt())) * (-r).exp(),
    "softened 1 / r": lambda s: (1 + s).rsqrt(),
    "Student's t": lambda s: (1 + s) ** -1.3,
    "Ewald": lambda s: (r := (s + 0.01).sqrt()).erfc() / r,
}
_OF_SIMILARITY: dict[str, Callable[[Any], Any]] = {
    "exp": lambda s: s.exp(),
    "cos": lambda s: s.cos(),
    "cubic": lambda s: (1 + s) ** 3,
    "sigmoid": lambda s: s.sigmoid(),
}
_BINS, _LABELS = 32, 10
_STEPS = 256  # of the grid that points lie on, in one radius
# Gradients of sharp kernels cancel, so these are wider than the fixed rows' tolerances. A 16-bit result gets 2 ulp.
_TOLERANCES = {"float64": 1e-10, "float32": 3e-5, "float16": 2**-9, "bfloat16": 2**-6}


class Draw(NamedTuple):
    reduction: str
    metric: str
    kernel: str  # of a sum
    condition: str
    gradient: bool
    dtype: str
    batch: tuple[int, ...]
    rows: int
    columns: int
    width: int
    k: int  # neighbours, or a sum's output columns
    one_cloud: bool
    clusters: int  # 0 for spread points
    cluster_radius: float
    reach: float  # the share of pairs within a bandwidth or a radius
    seed: int

    @property
    def is_distance(self) -> bool:
        return self.metric not in ("dot", "cosine")

    @property
    def selects(self) -> bool:
        return self.reduction in ("indices", "selection")

    @property
    def broadcast_width(self) -> int:
        """The numbers that the plain program holds for each pair."""
        return self.width if self.metric in ("L1", "periodic") else 1

    def __str__(self) -> str:
        best = "least" if self.is_distance else "greatest"
        what = {
            "sum": f"{self.kernel} sum, E {self.k}",
            "softmax": f"softmax, E {self.k}",
            "indices": f"indices of the {self.k} {best}",
            "selection": f"the {self.k} {best}",
        }.get(self.reduction, self.reduction)
        sizes = " × ".join(map(str, (*self.batch, self.rows, "itself" if self.one_cloud else self.columns)))
        data = f"{self.clusters} clusters of radius {self.cluster_radius:.2f}" if self.clusters else "spread"
        reach = "" if self.selects else f"reach {self.reach:.1g}"
        parts = what, self.metric, self.condition, "gradient" * self.gradient, sizes, f"D {self.width}", self.dtype
        return ", ".join(filter(None, (*parts, data, reach)))


def _drawn(rng: np.random.Generator, scale: Scale) -> Draw:
    pick, between = Dice(rng).pick, Dice(rng).between
    reduction, condition, width = pick(_REDUCTIONS), pick(_CONDITIONS), pick(_WIDTHS) or int(between(5, 1024))
    counts = reduction in ("count", "histogram")
    width = pick({2: 1, 3: 3}) if counts else width
    is_narrow = width <= _NARROW
    metric = pick({"L2": 2, "periodic": 1} if counts else _NARROW_METRICS if is_narrow else _WIDE_METRICS)
    dtype = pick(_NARROW_DTYPES if is_narrow else _WIDE_DTYPES)
    if reduction == "count":
        condition = "in a radius"
    elif condition == "in a radius" and not (reduction == "sum" and is_narrow and metric in ("L2", "periodic")):
        condition = ""
    # Gradients in float16 need a scaled loss.
    gradient = rng.random() < 0.4 and not counts and reduction != "indices" and dtype != "float16"
    kernel = pick(dict.fromkeys(_OF_SIMILARITY if metric in ("dot", "cosine") else _OF_DISTANCE, 1))

    cost = width if metric in ("L1", "periodic") else 1 + width / 128
    pairs = between(scale.least_pairs, scale.most_pairs / cost / (1 + gradient))
    batch = (int(between(2, min(1000, max(2, pairs / 1e4)))),) if rng.random() < 0.2 else ()
    pairs /= math.prod(batch)
    most = min(scale.most_points, scale.most_numbers // max(width, 64 * (not counts)) // (1 + gradient))
    most = max(16, most // math.prod(batch))
    one_cloud = condition == "j ≠ i" or rng.random() < 0.2
    columns = max(16, int(min(most, pairs**0.5) if one_cloud else between(max(16, pairs / most), min(most, pairs))))
    rows = columns if one_cloud else max(1, min(most, int(pairs / columns)))
    k = min(pick(_KS), columns // 4) if reduction in ("indices", "selection") else pick(_OUTPUTS)
    clusters = int(between(2, 300)) if rng.random() < 0.5 else 0
    # Wide points lie at much the same distance from each other, and a softmax is not used with a tiny reach.
    reach = between(max(1e-4, 8 / columns) if is_narrow and reduction in ("sum", "count") else 0.01, 0.5)
    shape = batch, rows, columns, width, k, one_cloud
    data = clusters, between(0.05, 1), reach, int(rng.integers(2**31))
    return Draw(reduction, metric, kernel, condition, gradient, dtype, *shape, *data)


def _clouds(draw: Draw, source: Source) -> list[Tensor]:
    centres = source.spread(draw.clusters, draw.width)

    def cloud(*shape: int) -> Tensor:
        if draw.clusters:
            points = source.around(centres, draw.cluster_radius, *shape)
            points = tensors.unit(points) if draw.width > _NARROW else points
        else:
            points = (source.cube if draw.width <= 3 else source.spread)(*shape, draw.width)
        return tensors.snapped(points % 1, 2**-22) if draw.metric == "periodic" else points

    x = cloud(*draw.batch, draw.rows)
    return [x, x if draw.one_cloud else cloud(*draw.batch, draw.columns)]


def _scores(metric: str, y: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the plain program's matrix as a function of some rows. What depends on y alone is computed once."""
    if metric == "L2":
        norms = y.square().sum(-1)[..., None, :]
        return lambda x: ((-2 * x) @ y.mT + norms + x.square().sum(-1, keepdim=True)).clamp(min=0)
    if metric == "cosine":
        directions = tensors.unit(y)
        return lambda x: tensors.unit(x) @ directions.mT
    if metric == "dot":
        return lambda x: x @ y.mT

    def broadcast(x: Tensor) -> Tensor:
        gaps = x[..., :, None, :] - y[..., None, :, :]
        return (gaps.abs() if metric == "L1" else (gaps - gaps.round()).square()).sum(-1)

    return broadcast


def _exact_scores(metric: str, y: Tensor) -> Callable[[Tensor], Tensor]:
    if metric in ("L2", "periodic"):
        # The root of a distance of 0 has the slope 0 in a formula, and would give NaN here.
        return lambda x: tensors.exact_distances(x, y, metric == "periodic").clamp(min=1e-200)
    if metric == "L1":
        return lambda x: _scores(metric, y)(x).clamp(min=1e-200)
    return _scores(metric, y)


class _Programs:
    """A draw's data, and the three programs that compute its result."""

    def __init__(self, draw: Draw, device: str) -> None:
        import torch

        source, dtype = Source(device, draw.seed), getattr(torch, draw.dtype)
        x, y = _clouds(draw, source)
        self.draw, self.block_bytes = draw, SCALES[device].block_bytes
        self.unit = self._bandwidth(x, y)
        # On a grid, and with thresholds between its squared distances, no rounding moves a pair across one.
        step = 2.0 ** math.floor(math.log2(self.unit**0.5 / _STEPS))
        self.edges = ((torch.linspace(0, self.unit / step**2, _BINS + 1).round() - 0.5) * step**2).to(device, dtype)
        self.squared_radius = float(self.edges[-1])
        if draw.condition == "in a radius" or draw.reduction == "histogram":
            x, y = tensors.snapped(x, step), tensors.snapped(y, step)
        x = x.to(dtype)
        self.inputs = [x, x if draw.one_cloud else y.to(dtype)]
        outputs = draw.k if draw.reduction != "logsumexp" else 1
        if draw.reduction in ("sum", "softmax", "logsumexp"):
            # With larger weights, a long sum's true value would overflow float16.
            size = draw.columns**-0.5 if draw.reduction == "sum" else 1
            self.inputs.append((size * source.normal(*draw.batch, draw.columns, outputs)).to(dtype))
        self.cotangent = source.normal(*draw.batch, draw.rows, outputs).to(dtype) if draw.gradient else None
        self.labels = [torch.arange(count, device=device) for count in (draw.rows, draw.columns)]
        if draw.condition == "other labels":
            self.labels = [each % _LABELS for each in self.labels]

    def _bandwidth(self, x: Tensor, y: Tensor) -> float:
        """Return the distance within which the draw's reach lies, or a temperature that keeps logits within 8."""
        first = (0,) * len(self.draw.batch)
        sample = _exact_scores(self.draw.metric, y[first][-2048:].double())(x[first][:64].double()).flatten()
        if not self.draw.is_distance:
            return float(sample.abs().max()) / min(8, self.draw.reach**-0.5)
        return float(sample[sample > 1e-12].quantile(self.draw.reach))

    def _leaves(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return [each.detach().requires_grad_() for each in inputs] if self.draw.gradient else inputs

    def _terms(self, scores: Any) -> Any:
        return (_OF_DISTANCE | _OF_SIMILARITY)[self.draw.kernel](scores / self.unit)

    def _logits(self, scores: Any) -> Any:
        return scores / (-self.unit if self.draw.is_distance else self.unit)

    def _formula(self, x: Tensor, y: Tensor, *weights: Tensor) -> list[Tensor]:
        draw, xi, yj = self.draw, kf.Vi(x), kf.Vj(y)
        metrics: dict[str, Callable[[], kf.Formula]] = {
            "L2": lambda: kf.sqdist(xi, yj),
            "L1": lambda: abs(xi - yj).sum(),
            "periodic": lambda: kf.sqnorm(xi - yj - kf.round(xi - yj)),
            "dot": lambda: xi.dot(yj),
            "cosine": lambda: xi.normalize().dot(yj.normalize()),
        }
        scores = metrics[draw.metric]()
        conditions: dict[str, Callable[[], kf.Formula | None]] = {
            "": lambda: None,
            "other labels": lambda: kf.ne(kf.Vi(self.labels[0]), kf.Vj(self.labels[1])),
            "j ≠ i": lambda: kf.ne(kf.index("i"), kf.index("j")),
            "in a radius": lambda: scores < self.squared_radius,
        }
        where = conditions[draw.condition]()
        match draw.reduction:
            case "sum":
                return [(self._terms(scores) * kf.Vj(weights[0])).sum(over="j", where=where)]
            case "softmax":
                return [self._logits(scores).sumsoftmaxweight(kf.Vj(weights[0]), where=where)]
            case "logsumexp":
                return [(self._logits(scores) + kf.Vj(weights[0])).logsumexp(where=where)]
            case "count":
                return [(scores < self.squared_radius).sum(over="j")]
            case "histogram":
                return [scores.histogram(self.edges, where=where)]
        best, k = "min" if draw.is_distance else "max", (draw.k,) * (draw.k > 1)
        name = f"k{best}" if k else best
        if draw.reduction == "indices":
            return [getattr(scores, f"arg{name}")(*k, over="j", where=where)]
        return list(getattr(scores, f"{name}_arg{name}")(*k, over="j", where=where))

    def ours(self) -> list[Tensor]:
        """Return the results, followed by the gradients if the draw has them."""
        import torch

        results = self._formula(*(inputs := self._leaves(self.inputs)))
        return [*results, *torch.autograd.grad(results[0], inputs, self.cotangent)] if self.draw.gradient else results

    def _masked(self, values: Tensor, scores: Tensor, rows: slice, fill: float) -> Tensor:
        if self.draw.condition == "in a radius":
            return values.where(scores < self.squared_radius, fill)
        return values.where(self.labels[0][rows, None] != self.labels[1], fill) if self.draw.condition else values

    def _candidates(self, scores: Tensor, rows: slice) -> Tensor:
        return self._masked(scores, scores, rows, math.inf if self.draw.is_distance else -math.inf)

    def _reduced(self, scores: Tensor, rows: slice, *weights: Tensor) -> list[Tensor]:
        import torch

        draw = self.draw
        match draw.reduction:
            case "sum":
                return [self._masked(self._terms(scores), scores, rows, 0) @ weights[0]]
            case "softmax":
                return [self._masked(self._logits(scores), scores, rows, -math.inf).softmax(-1) @ weights[0]]
            case "logsumexp":
                logits = self._masked(self._logits(scores) + weights[0].mT, scores, rows, -math.inf)
                return [logits.logsumexp(-1, keepdim=True)]
            case "count":
                return [(scores < self.squared_radius).sum(-1, keepdim=True)]
            case "histogram":
                bins = torch.bucketize(self._candidates(scores, rows), self.edges.to(scores.dtype))
                counts = bins.new_zeros((*bins.shape[:-1], _BINS + 2))
                return [counts.scatter_add_(-1, bins, bins.new_ones(1).expand_as(bins))[..., 1:-1]]
        scores = self._candidates(scores, rows)
        if draw.k > 1:
            return list(scores.topk(draw.k, largest=not draw.is_distance))
        return list((scores.min if draw.is_distance else scores.max)(-1, keepdim=True))

    def _block_rows(self, bytes_a_pair: int) -> int:
        return max(1, self.block_bytes // (bytes_a_pair * math.prod(self.draw.batch) * self.draw.columns))

    def plain(self) -> list[Tensor]:
        """Run the program that a user would write, in blocks of rows if the matrix is large."""
        import torch

        x, y, *weights = inputs = self._leaves(self.inputs)
        scores, step = _scores(self.draw.metric, y), self._block_rows(x.element_size() * self.draw.broadcast_width)
        parts = []
        for rows in (slice(at, at + step) for at in range(0, self.draw.rows, step)):
            results = self._reduced(scores(x if step >= self.draw.rows else x[..., rows, :]), rows, *weights)
            if self.cotangent is not None:
                results[0].backward(self.cotangent[..., rows, :], retain_graph=rows.stop < self.draw.rows)
                results = [each.detach() for each in results]
            parts.append(results)
        results = [torch.cat(each, -2) for each in zip(*parts, strict=True)] if len(parts) > 1 else parts[0]
        return results + [each.grad for each in inputs if each.grad is not None]

    def error(self, found: Sequence[Tensor]) -> float:
        """Return the greatest error against float64, in tolerances. Without gradients, a sample of rows is checked."""
        import torch

        draw, tolerance = self.draw, _TOLERANCES[self.draw.dtype]
        x, y, *weights = inputs = self._leaves([each.double() for each in self.inputs])
        every = slice(None) if draw.gradient else tensors.checked_rows(draw.rows, draw.columns * math.prod(draw.batch))
        checked = range(draw.rows)[every]
        step = self._block_rows(16 * (draw.width if draw.width <= _NARROW else draw.broadcast_width))
        exact, errors, parts = _exact_scores(draw.metric, y), [], []
        for block in (checked[at : at + step] for at in range(0, len(checked), step)):
            scores = exact(x[..., (rows := slice(block.start, block.stop, block.step)), :])
            if draw.selects:
                # A near-tie may go either way, so values and gradients are those of our indices, once they are checked.
                indices, ranked = found[draw.reduction == "selection"][..., rows, :], self._candidates(scores, rows)
                ranked, scale = (ranked, 1e-30) if draw.is_distance else (-ranked, 1)
                error = tensors.selection_error(ranked.detach(), indices, scale)
                # Even 16-bit points are ranked in float32, whose error grows with the root of the width.
                errors.append(error / min(tolerance, tensors.TOLERANCE * max(1, draw.width / 128) ** 0.5))
                right = scores.gather(-1, indices.clamp(0, draw.columns - 1))
            else:
                (right,) = self._reduced(scores, rows, *weights)
            if self.cotangent is not None:
                right.backward(self.cotangent[..., rows, :].double(), retain_graph=True)
            parts.append(right.detach().double())
        if draw.reduction != "indices":
            error = tensors.relative_error(found[0][..., every, :], torch.cat(parts, -2))
            errors.append(error / (tolerance if found[0].is_floating_point() else _TOLERANCES["float64"]))
        if draw.gradient:
            gradients = [each.grad for each in inputs if each.grad is not None]
            errors += [
                tensors.relative_error(*pair) / tolerance for pair in zip(found[-len(inputs) :], gradients, strict=True)
            ]
        return float(np.max(errors))


def contest(draw: Draw, device: str) -> Contest:
    programs = _Programs(draw, device)
    plain = tensors.contest(device, programs.ours, programs.error, "plain PyTorch", programs.plain, 1)
    return plain._replace(error_name="error over tolerance", seconds=tensors.SECONDS / 2)


def draw(rng: np.random.Generator, device: str) -> tuple[str, Callable[[], Contest]]:
    drawn = _drawn(rng, SCALES[device])
    return str(drawn), functools.partial(contest, drawn, device)
