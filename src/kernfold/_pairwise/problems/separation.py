"""Separating the terms of a sum, so that a far field can interpolate them.

    Σ_j F(i, j) = Σ_t A_t(i) · Σ_j K_t(x[i], y[j]) · B_t(j)

The kernels K_t read only the coordinates of two points and the parameters. Whatever else a row or a column has is in
the factors A_t and B_t, which are never interpolated. The derivatives of such a sum have the same form.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node, apply, where
from kernfold._pairwise.passes.factors import PRODUCTS
from kernfold._pairwise.problems.folds import Sum
from kernfold._pairwise.problems.problem import Problem, operand

MAX_COORDINATES = 3
# Each product may be an argument of a kernel, and each operation is bounded over boxes and probed.
_MAX_PRODUCTS, _MAX_OPERATIONS = 192, 1000
_LINEAR = ("add", "sub", "neg", "broadcast", "slice", "cat", "frozen", *PRODUCTS)

# An operand's position, and one of its components.
Component = tuple[int, int]
# What the indices i and j count as.
_INDEX = -1, 0


class Product(NamedTuple):
    """Each factor has the width of the whole, or 1."""

    row: Node
    kernel: Node
    column: Node


class Separation(NamedTuple):
    """The kernels read two further operands, `x` and `y`, which follow the problem's own."""

    x: Node
    y: Node
    # Where the coordinates of the rows and of the columns come from.
    coordinates: tuple[tuple[Component, ...], tuple[Component, ...]]
    products: tuple[tuple[Product, ...], ...]  # for each fold
    # The products hold for all pairs but those whose j is i plus one of these, which must stay in the near field.
    diagonals: tuple[Node, ...]

    def whole_points(self, problem: Problem) -> list[int | None]:
        """For the rows and for the columns, the position of the operand that is just their coordinates, if any is."""
        firsts = [own[0][0] for own in self.coordinates]
        wholes = [tuple((at, component) for component in range(problem.operands[at].dim)) for at in firsts]
        return [at if own == whole else None for at, own, whole in zip(firsts, self.coordinates, wholes, strict=True)]

    @property
    def kernels(self) -> list[Node]:
        return list(dict.fromkeys(each.kernel for each in itertools.chain(*self.products)))


class _InseparableError(Exception):
    pass


@functools.lru_cache(maxsize=512)
def separate(problem: Problem) -> Separation | str:
    """The separated form, or why there is none."""
    if not problem.folds or not all(type(fold.attr) is Sum and fold.args[0].is_float for fold in problem.folds):
        return "it is not a plain sum of floats"
    if problem.ranges:
        return "it has ranges"
    if any(problem.operands[at].axes == I | J for at in problem.used):
        return "an operand has an entry for each pair"
    terms, diagonals = _off_the_diagonal([fold.args[0] for fold in problem.folds])
    try:
        return _separated(problem, terms, diagonals)
    except _InseparableError as error:
        return str(error)


def _separated(problem: Problem, terms: Sequence[Node], diagonals: tuple[Node, ...]) -> Separation:
    reads = _reads(terms)
    rows, columns = _coordinates(problem, terms, reads)
    dtype, count = problem.operands[rows[0][0]].dtype, len(problem.operands)
    if any(term.dtype != dtype for term in terms):
        raise _InseparableError("its terms are wider than its points")
    x, y = operand(count, "i", len(rows), dtype), operand(count + 1, "j", len(rows), dtype)
    places = {each: (points, at) for points, own in ((x, rows), (y, columns)) for at, each in enumerate(own)}
    kernels = {node for node, own in reads.items() if own is not None and own <= places.keys()}
    leaves = {node: _joined([places[each] for each in sorted(reads[node] or ())]) for node in kernels if _is_read(node)}
    products = tuple(
        tuple(each._replace(kernel=graph.substitute([each.kernel], leaves)[0]) for each in _expanded(term, kernels))
        for term in terms
    )
    found = Separation(x, y, (rows, columns), products, diagonals)
    if not 0 < sum(map(len, products)) <= _MAX_PRODUCTS or graph.size(found.kernels) > _MAX_OPERATIONS:
        raise _InseparableError(f"its kernels have more than {_MAX_OPERATIONS} operations, or {_MAX_PRODUCTS} terms")
    return found


def _off_the_diagonal(terms: Sequence[Node]) -> tuple[list[Node], tuple[Node, ...]]:
    """The terms where every i == j is false, and j - i where one is true. A shard's indices have offsets."""
    diagonals: list[Node] = []

    def offset(side: Node) -> Node | None:
        if side.op == "index":
            return graph.const(0, "int32")
        is_shifted = side.op == "add" and side.args[0].op == "index" and not side.args[1].axes
        return side.args[1] if is_shifted else None

    def rule(node: Node) -> Node:
        if node.op not in ("eq", "ne") or {arg.axes for arg in node.args} != {I, J}:
            return node
        row, column = (offset(arg) for arg in sorted(node.args, key=lambda arg: arg.axes))
        if row is None or column is None or node.dim > 1:
            return node
        diagonals.append(row - column)
        return graph.const(node.op == "ne", "bool")

    return graph.rewrite(terms, rule), tuple(dict.fromkeys(diagonals))


def _is_read(node: Node) -> bool:
    """Whether it is an operand of the rows or of the columns, or a slice of one."""
    return bool(node.axes) and (node.args[0] if node.op == "slice" else node).op == "operand"


def _reads(terms: Sequence[Node]) -> dict[Node, frozenset[Component] | None]:
    """The components of the rows and columns that each node reads. None stands for too many to be coordinates."""
    reads: dict[Node, frozenset[Component] | None] = {}
    for node in graph.walk(terms, _is_read):
        if _is_read(node):
            source, first = (node.args[0], node.attr) if node.op == "slice" else (node, 0)
            own = [
                frozenset((source.attr.position, first + at) for at in range(min(node.dim, 2 * MAX_COORDINATES + 1)))
            ]
        else:
            own = [frozenset([_INDEX])] if node.op == "index" else [reads[arg] for arg in node.args]  # type: ignore[misc]
        joined = None if None in own else frozenset().union(*own)
        reads[node] = joined if joined is not None and len(joined) <= 2 * MAX_COORDINATES else None
    return reads


def _conjuncts(condition: Node) -> list[Node]:
    return graph.frontier([condition], lambda node: node.op not in ("and", "broadcast"))


def _linear_arguments(node: Node) -> Sequence[Node]:
    """The arguments that `_expanded` can look into."""
    if node.op in _LINEAR or (node.op == "reduce" and node.attr == "add"):
        return node.args
    return node.args[:1] if node.op == "div" else node.args[1:] if node.op == "where" else ()


def _inseparable(terms: Sequence[Node]) -> Iterator[Node]:
    """The parts of the terms in which a row and a column meet in another way than as factors."""
    pending, seen = list(terms), set()
    while pending:
        if (node := pending.pop()).axes != I | J or node in seen:
            continue
        seen.add(node)
        pending += (inner := _linear_arguments(node))
        closed = _conjuncts(node.args[0]) if node.op == "where" else node.args[1:] if node.op == "div" else ()
        yield from (each for each in (closed if inner else [node]) if each.axes == I | J)


def _coordinates(
    problem: Problem, terms: Sequence[Node], reads: dict[Node, frozenset[Component] | None]
) -> tuple[tuple[Component, ...], tuple[Component, ...]]:
    """The components that the kernels read, with those that the formula subtracts in the same places."""
    found = [reads[node] for node in _inseparable(terms)]
    read = frozenset().union(*(each for each in found if each is not None))
    if not found:
        raise _InseparableError("it is a polynomial, and has no kernel of two points")
    if _INDEX in read or any(not problem.operands[position].is_float for position, _ in read):
        raise _InseparableError("its kernel reads integers, other than to leave out i == j")
    rows, columns = (sorted(each for each in read if problem.operands[each[0]].axes == axis) for axis in (I, J))
    if None in found or max(len(rows), len(columns)) > MAX_COORDINATES:
        raise _InseparableError(f"its kernel reads more than {MAX_COORDINATES} coordinates of a point")
    if len(rows) != len(columns):
        raise _InseparableError(f"its kernel reads {len(rows)} numbers of a row, but {len(columns)} of a column")
    partners: dict[Component, Component] = {}
    for node in (node for node in reads if node.op == "sub" and {arg.axes for arg in node.args} == {I, J}):
        own, other = (sorted(reads[arg] or ()) for arg in sorted(node.args, key=lambda arg: arg.axes))
        partners = dict(zip(own, other, strict=True)) | partners if len(own) == len(other) else partners
    paired = [partners.get(each, _INDEX) for each in rows]
    return tuple(rows), tuple(paired if sorted(paired) == columns else columns)


def _joined(places: Sequence[tuple[Node, int]]) -> Node:
    points, first = places[0]
    is_run = [at for _, at in places] == list(range(first, first + len(places)))
    return graph.take(points, first, len(places)) if is_run else graph.cat([graph.take(*each, 1) for each in places])


def _expanded(term: Node, kernels: set[Node]) -> list[Product]:
    """The term as a sum of products. `kernels` are the nodes that read nothing but coordinates and parameters."""

    def is_factor(node: Node) -> bool:
        if node.op == "broadcast":
            return False
        # A factor of one axis need not be smooth, so it stays out of the kernel even if it reads only coordinates.
        has_own_factor = node.op in PRODUCTS and any(arg.axes in (I, J) for arg in node.args)
        return node.axes != I | J or (node in kernels and not has_own_factor)

    sums: dict[Node, list[Product]] = {}
    for node in graph.walk([term], is_factor):
        if not node.is_float:
            continue
        if is_factor(node):
            one = graph.const(1, node.dtype)
            sums[node] = [] if node.equals(0) else [_with(Product(one, one, one), node, lambda _: node)]  # noqa: B023
        elif _linear_arguments(node):
            sums[node] = _merged(_products(node, [sums.get(arg, []) for arg in node.args]))
            if len(sums[node]) > _MAX_PRODUCTS:
                raise _InseparableError(f"it separates into more than {_MAX_PRODUCTS} terms")
    return sums[term]


def _with(product: Product, reader: Node, change: Callable[[Node], Node]) -> Product:
    """Change the factor that may read what `reader` reads."""
    name = {I: "row", J: "column"}.get(reader.axes, "kernel")
    return product._replace(**{name: change(getattr(product, name))})


def _negated(products: Sequence[Product]) -> list[Product]:
    return [each._replace(kernel=-each.kernel) for each in products]


def _masked(products: Sequence[Product], conditions: Sequence[Node]) -> list[Product]:
    for condition in conditions:
        products = [_with(each, condition, lambda factor: where(condition, factor, 0)) for each in products]  # noqa: B023
    return list(products)


def _sliced(product: Product, start: int, dim: int) -> Product:
    return Product(*(graph.take(factor, start, dim) if factor.dim > 1 else factor for factor in product))


def _products(node: Node, args: Sequence[list[Product]]) -> list[Product]:
    first, last = args[0], args[-1]
    match node.op:
        case "add" | "sub":
            return first + (last if node.op == "add" else _negated(last))
        case "neg":
            return _negated(first)
        case "mul" | "times":
            return [Product(*map(functools.partial(apply, node.op), a, b)) for a in first for b in last]
        case "div":
            return [_with(each, node.args[1], lambda factor: factor / node.args[1]) for each in first]
        case "slice":
            return [_sliced(each, node.attr, node.dim) for each in first]
        case "where":
            conditions = _conjuncts(node.args[0])
            if len({each.axes for each in conditions}) == 1:
                return _masked(args[1], node.args[:1]) + _masked(last, [~node.args[0]])
            return _masked(args[1] + _negated(last), conditions) + last
        case "cat":
            starts = itertools.accumulate((arg.dim for arg in node.args), initial=0)
            parts = zip(args, starts, node.args, strict=False)
            return [_padded(each, start, arg.dim, node.dim) for own, start, arg in parts for each in own]
        case "reduce":
            return [part for each in first for part in _summed(each, node.args[0].dim)]
    return first


def _padded(product: Product, start: int, dim: int, whole: int) -> Product:
    """The product as components `start` to `start + dim` of a vector that is otherwise 0."""

    def placed(factor: Node) -> Node:
        zero = graph.const(0, factor.dtype)
        parts = zip((zero, factor, zero), (start, dim, whole - start - dim), strict=True)
        return graph.cat([graph.broadcast(part, width) for part, width in parts if width])

    return Product(placed(product.row), *(placed(factor) if factor.dim > 1 else factor for factor in product[1:]))


def _summed(product: Product, dim: int) -> list[Product]:
    """The sum of a product's `dim` components."""
    wide = sum(factor.dim > 1 for factor in product)
    if wide > 1:
        return [_sliced(product, at, 1) for at in range(dim)]
    summed = Product(*(graph.reduce("add", factor) for factor in product))
    return [summed if wide else summed._replace(kernel=summed.kernel * dim)]


def _merged(products: Sequence[Product]) -> list[Product]:
    """Add the kernels that have the same factors."""
    kernels: dict[tuple[Node, Node], Node] = {}
    for row, kernel, column in products:
        kernels[row, column] = kernels[row, column] + kernel if (row, column) in kernels else kernel
    return [Product(row, kernel, column) for (row, column), kernel in kernels.items()]
