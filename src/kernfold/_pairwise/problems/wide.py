"""Finding a problem's matmuls for tensor cores: x[i] · y[j], |x[i] - y[j]|² and Σ_j w[i, j] · y[j] of wide vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import total
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.sizes import Sizes
from kernfold._pairwise.passes.factors import PRODUCTS, Factor, regrouped, scaled_sum, unchecked
from kernfold._pairwise.passes.slack import slack
from kernfold._pairwise.problems.folds import Softmax, Sum, parts
from kernfold._pairwise.problems.problem import NUMBERS, Problem, operand

# Narrower vectors are faster without tensor cores, and are often so close that they must be subtracted after all.
MIN_WIDTH = 12
MAX_WIDTH = 8192
# Wider vectors do not fit in registers, and are so slow without tensor cores that even few of them are worth packing.
_LOOPED, _MIN_LENGTH = 65, 8
# Without a wide distance or dot product beside it, a weighted sum needs this many output columns.
_MIN_WEIGHTS = 14
# The driver sets aside local memory for the sums of every thread that the GPU can hold, here 1 GB.
_MAX_WEIGHTS = 1024
_MAX_MONOMIALS = 8
_ALWAYS = graph.const(True, "bool")


class Product(NamedTuple):
    """Describes a leaf "product", which is one number for each pair."""

    packs: tuple[int, int]  # the positions of the operands that hold the rows' vectors and the columns'
    width: int
    is_distance: bool
    # Whether the formula names the row's vector first. A pass with i and j exchanged must round alike.
    rows_first: bool
    slack: Node | None = None  # of a distance: see `slack.py`


class Weighted(NamedTuple):
    """Describes a term "weighted" of (weight, keep): the weight times the column's vector, or the row's less that."""

    packs: tuple[int, ...]  # as above, with or without the rows'
    width: int
    distance: Product | None  # of the difference, if it is one


class Pack(NamedTuple):
    """Vectors that are prepared for the tensor cores. Both sides of a difference are moved by one centre."""

    vectors: Node
    difference: Node | None


class Plan(NamedTuple):
    problem: Problem  # its operands are the original ones, then the results of `shifts`, then the packs
    shifts: Problem | None  # the greatest logits of softmaxes with wide weights, which become plain sums
    packs: tuple[Pack, ...]


@functools.lru_cache(maxsize=64)
def min_width(problem: Problem, sizes: Sizes) -> int | None:
    """The least width at which tensor cores pay."""
    has_logits = any(node.op == "pinned" for node in problem.nodes)
    # Logits must be computed alike in a gradient, whose batch may be larger. So they go by the pairs of one entry.
    pairs = sizes.rows * sizes.columns
    least = max(MIN_WIDTH, 2**25 >> (pairs if has_logits else sizes.pairs).bit_length())
    least = min(least, _LOOPED) if has_logits else least
    least = max(least, _LOOPED) if min(sizes.rows, sizes.columns) < 64 else least
    return least if min(sizes.rows, sizes.columns) >= _MIN_LENGTH and pairs >= 2**12 and least <= problem.cost else None


def plan(
    problem: Problem,
    least: int,
    with_sums: bool,
    fits: Callable[[Problem], bool],
    dtypes: Container[str] = ("float32",),
    with_slack: bool = False,
) -> Plan | None:
    """Rewrite a problem for tensor cores so that it `fits` the device. None if it is better off as it is."""
    if problem.ranges or problem.bvh or not problem.folds:
        return None
    problem = problem.without_hints
    finder = _Finder(problem, least, dtypes, with_slack)
    found = finder.plan(problem.nodes, with_sums)
    is_whole = all(node.op == "weighted" or not finder.is_wide(node) for node in _by_pair(found.problem))
    # A logit must have the same bits in every pass, even in one that gains nothing by it.
    logits = graph.walk(node for node in problem.nodes if node.op == "pinned")
    if not (is_whole and fits(found.problem)):
        found = _Finder(problem, least, dtypes, with_slack).plan(logits, with_sums=False)
    pays = products(found.problem) or any(node.dim >= _MIN_WEIGHTS for node in found.problem.packed)
    return found if pays and fits(found.problem) else None


def products(problem: Problem) -> list[Product]:
    found = (node.attr if node.op == "product" else node.attr.distance for node in problem.packed)
    return list(dict.fromkeys(filter(None, found)))


def sums(problem: Problem) -> list[Node]:
    """The folds whose term is "weighted"."""
    return [fold for fold in problem.folds if fold.args[0].op == "weighted"]


def _by_pair(problem: Problem) -> list[Node]:
    terms = graph.walk([arg for fold in problem.folds for arg in fold.args], lambda node: node.axes != I | J)
    return [node for node in terms if node.axes == I | J]


def _with_slack(results: Sequence[Node]) -> Sequence[Node]:
    """Give the distances their slack. A logit's depends on that logit alone, and so is the same in every pass."""

    def eased(roots: Sequence[Node], is_logit: bool) -> Sequence[Node]:
        for leaf in graph.walk(roots):
            is_plain = leaf.op == "product" and leaf.attr.is_distance and not leaf.attr.slack
            if not (is_plain and (found := slack(roots, leaf, is_logit))):
                continue
            # The gradient in a logit's parameter needs the whole distance, which would then take a second matmul.
            if not is_logit or all(each.attr.layout == NUMBERS for each in graph.walk([found]) if each.op == "operand"):
                new = graph.make("product", (), leaf.attr._replace(slack=found), 1, leaf.dtype, I | J)
                roots = graph.substitute(roots, {leaf: new})
        return roots

    def with_its_distance(node: Node) -> Node:
        if node.op != "weighted" or node.attr.distance not in known:
            return node
        described = node.attr._replace(distance=known[node.attr.distance])
        return graph.make("weighted", node.args, described, node.dim, node.dtype)

    logits = {node: graph.pinned(*eased(node.args, True)) for node in graph.walk(results) if node.op == "pinned"}
    results = graph.substitute(results, logits)
    if not any(node.op == "fold" and node.attr.selects for node in graph.walk(results)):
        results = eased(results, False)
    known = {node.attr._replace(slack=None): node.attr for node in graph.walk(results) if node.op == "product"}
    return graph.rewrite(results, with_its_distance)


def _is_difference(node: Node) -> bool:
    return node.op == "sub" and {(arg.axes, arg.dim) for arg in node.args} == {(I, node.dim), (J, node.dim)}


def _times(nodes: Iterable[Node], dtype: str) -> Node:
    """Multiply vectors to be packed. A product that leaves the range is NaN, so its pairs are computed as written."""
    return unchecked([regrouped([Factor(node) for node in (graph.const(1, dtype), *nodes)])], poisoned=I | J)[0]


def _joined(number: Node, factor: Factor) -> Node:
    """Combine two numbers that the formula applies to a vector one after the other."""
    if number.axes | factor.value.axes == I | J:
        return number / factor.value if factor.divides else graph.times(number, factor.value)
    return regrouped([Factor(number), factor])


def _both(a: Node, b: Node) -> Node:
    return b if a is _ALWAYS else a if b is _ALWAYS else a & b


# A vector as a sum: for some vectors that are multiplied and a condition, the number that scales them where it holds.
# Each of those vectors depends on one axis at most, or is the difference of a row's and a column's.
_Polynomial = Mapping[tuple[tuple[Node, ...], Node], Node]


def _collected(terms: Iterable[tuple[tuple[Node, ...], Node, Node]]) -> _Polynomial | None:
    found: dict[tuple[tuple[Node, ...], Node], Node] = {}
    for vectors, keep, number in terms:
        found[vectors, keep] = found[vectors, keep] + number if (vectors, keep) in found else number
    return found if len(found) <= _MAX_MONOMIALS and all(len(vectors) <= 4 for vectors, _ in found) else None


def _polynomial(node: Node, args: Sequence[_Polynomial | None]) -> _Polynomial | None:
    """`args` are the polynomials of the node's arguments."""
    # A distance loses a few bits in a matmul, and whoever asks for float64 wants them all.
    if not node.is_float or (node.dtype == "float64" and node.dim > 1 and _is_difference(node)):
        return None
    if node.dim == 1:
        return {} if node.equals(0) else {((), _ALWAYS): node}
    if node.op == "broadcast":
        return args[0]
    if node.axes != I | J or _is_difference(node):
        return {((node,), _ALWAYS): graph.const(1, node.dtype)}
    known = [[(*key, number) for key, number in each.items()] for each in args if each is not None]
    if node.op == "where" and node.args[0].dim == 1 and len(known) == 2:
        branches = zip(known, (node.args[0], ~node.args[0]), strict=True)
        return _collected((vectors, _both(keep, on), n) for terms, on in branches for vectors, keep, n in terms)
    if len(known) < len(args):
        return None
    if node.op in ("add", "sub", "neg"):
        signs = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}[node.op]
        signed = zip(known, signs, strict=True)
        return _collected((vectors, keep, n * sign) for terms, sign in signed for vectors, keep, n in terms)
    if node.op == "div" and node.args[1].dim == 1:
        return _collected((vectors, keep, _joined(n, Factor(node.args[1], True))) for vectors, keep, n in known[0])
    if node.op in PRODUCTS and all(known):
        both = itertools.product(*known)
        return _collected((a + b, _both(on, too), _joined(m, Factor(n))) for (a, on, m), (b, too, n) in both)
    return None


class _Finder:
    def __init__(self, problem: Problem, least: int, dtypes: Container[str], with_slack: bool) -> None:
        self._problem, self._least, self._dtypes, self._with_slack = problem, least, dtypes, with_slack
        self._packs: dict[Pack, int] = {}
        self._polynomials: dict[Node, _Polynomial | None] = {}

    def is_wide(self, node: Node) -> bool:
        return self._least <= node.dim <= MAX_WIDTH

    def plan(self, eligible: Sequence[Node], with_sums: bool) -> Plan:
        """Of the reductions over components, only the `eligible` ones become products."""
        operands, results = list(self._problem.operands), list(self._problem.results)
        softmaxes = [fold for fold in self._problem.folds if with_sums and self._has_wide_weights(fold)]
        for fold in softmaxes:
            operands.append(shift := operand(len(operands), "i", 1, "float32"))
            scale = graph.apply("exp", fold.args[0] - shift)
            state = [shift, *(Sum()(scale * weight)[0] for weight in fold.args[1:])]
            results = graph.substitute(results, dict(zip(parts(fold), state, strict=True)))
        self._first, allowed = len(operands), set(eligible)

        new: dict[Node, Node] = {}
        for old in graph.walk(results):
            node = graph.rebuild(old, [new[arg] for arg in old.args])
            if old in allowed and node.op == "reduce" and node.attr == "add" and node.axes == I | J:
                node = self._as_product(node.args[0]) or node
            elif with_sums and node.op == "part" and type(node.args[0].attr) is Sum:
                node = self._as_sums(node.args[0].args[0]) or node
            new[old] = node
        operands += [operand(at, "ij"[pack.vectors.axes == J], 1, "float32") for pack, at in self._packs.items()]
        shifts = [parts(graph.make("fold", fold.args[:1], fold.attr, 0, "bool", I))[0] for fold in softmaxes]
        results = [new[result] for result in results]
        return Plan(
            Problem(tuple(operands), tuple(_with_slack(results) if self._with_slack else results)),
            self._problem.with_results(shifts) if shifts else None,
            tuple(self._packs),
        )

    def _has_wide_weights(self, fold: Node) -> bool:
        is_plain = isinstance(fold.attr, Softmax) and (fold.args[0].dim, fold.args[0].dtype) == (1, "float32")
        return is_plain and any(map(self.is_wide, fold.args[1:]))

    def _expanded(self, root: Node) -> _Polynomial | None:
        if not (self.is_wide(root) and root.dtype in self._dtypes):
            return None
        known = self._polynomials
        for node in graph.walk([root], lambda node: node in known or node.dim == 1):
            if node not in known:
                known[node] = _polynomial(node, [known.get(arg) for arg in node.args])
        return known[root]

    def _pack(self, vectors: Node, difference: Node | None = None) -> int:
        return self._packs.setdefault(Pack(vectors, difference), self._first + len(self._packs))

    def _product(self, sides: Iterable[Node], difference: Node | None = None) -> Product:
        first, second = sides
        row, column = (first, second) if first.axes == I else (second, first)
        packs = self._pack(row, difference), self._pack(column, difference)
        return Product(packs, row.dim, difference is not None, row is first)

    def _as_product(self, vector: Node) -> Node | None:
        """The sum of a vector's components as a matmul. It takes only one monomial, since several might cancel."""
        if len(polynomial := self._expanded(vector) or {}) != 1:
            return None
        ((vectors, keep), number), *_ = polynomial.items()
        # A selection is never computed again, so its factors stay where they were written.
        if any(fold.attr.selects for fold in self._problem.folds) and (len(vectors) > 2 or number.op != "const"):
            return None
        axes = [each.axes for each in vectors if each.axes]
        if len(vectors) == 2 and vectors[0] is vectors[1] and axes[:1] == [I | J]:
            product = self._product(vectors[0].args, vectors[0])
        elif set(axes) == {I, J}:
            sides = ([each for each in vectors if (each.axes in (0, axes[0])) == is_it] for is_it in (1, 0))
            product = self._product(_times(side, vector.dtype) for side in sides)
        else:
            return None
        return graph.where(keep, number * graph.make("product", (), product, 1, vector.dtype, I | J), 0)

    def _as_sums(self, term: Node) -> Node | None:
        """The sum of a term over j, as weighted sums on tensor cores."""
        polynomial = self._expanded(term) if term.axes == I | J and term.dim <= _MAX_WEIGHTS else None
        varying = [[each for each in vectors if each.axes & J] for vectors, _ in polynomial or ()]
        if not polynomial or any(len(each) > 1 and any(map(_is_difference, each)) for each in varying):
            return None
        summands = []
        for ((vectors, keep), weight), inside in zip(polynomial.items(), varying, strict=True):
            summed = self._sum(_times(inside, term.dtype), weight, keep) if inside else Sum()(weight, keep=keep)[0]
            outside = [Factor(each) for each in vectors if not each.axes & J]
            # A row that keeps no pair is 0, even if its factor is not finite.
            is_needless = keep is _ALWAYS or not outside
            any_kept = _ALWAYS if is_needless else Sum()(graph.cast(keep, "int32"))[0] > 0
            summands.append(graph.where(any_kept, scaled_sum(outside, summed, weight) if outside else summed, 0))
        return graph.broadcast(total(summands), term.dim)

    def _sum(self, vector: Node, weight: Node, keep: Node) -> Node:
        distance = self._product(vector.args, vector) if _is_difference(vector) else None
        described = Weighted(distance.packs if distance else (self._pack(vector),), vector.dim, distance)
        # The indices say that it depends on both axes, whatever its weight does.
        args = weight, keep, graph.index("i"), graph.index("j")
        (summed,) = Sum()(graph.make("weighted", args, described, vector.dim, vector.dtype))
        return -summed if distance and not distance.rows_first else summed
