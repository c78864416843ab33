"""Derivatives of a problem, as further problems. So any order works on every backend."""

from __future__ import annotations

import functools
from typing import NamedTuple

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import reverse
from kernfold._core.ir.graph import Node
from kernfold._pairwise.passes.coincidence import tangents_of
from kernfold._pairwise.problems import tables
from kernfold._pairwise.problems.folds import Sum, parts
from kernfold._pairwise.problems.problem import Problem, operand, swap_axes


def _is_part(node: Node) -> bool:
    return node.op == "part"


class Linearization(NamedTuple):
    # The original results, followed by any further parts of the folds' states that the tangents need.
    primal: Problem
    # Its operands are the original ones, then the results of `primal` at `saved`, then the tangents.
    linear: Problem
    saved: tuple[int, ...]
    # The original results that have a tangent: `linear` has one result for each.
    moved: tuple[int, ...]


@functools.lru_cache(maxsize=512)
def linearize(problem: Problem, wrt: tuple[int, ...]) -> Linearization:
    """The tangents of the results, given those of the operands at the positions `wrt`."""
    sources = [problem.operands[position] for position in wrt]
    # Their true positions are known only when the saved states have been counted.
    seeds = {node: operand(-1 - at, node.attr.layout, node.dim, node.dtype) for at, node in enumerate(sources)}
    states = [part for fold in problem.folds for part in parts(fold)]
    stand_ins = {part: operand(-1 - len(wrt) - at, "i", part.dim, part.dtype) for at, part in enumerate(states)}

    outer_seeds = dict(seeds)
    for fold in problem.folds:
        state = [stand_ins[part] for part in parts(fold)]
        changes = tangents_of(fold.attr.varying(fold.args, state), seeds)
        for part, summand in zip(parts(fold), fold.attr.tangents(fold.args, changes, state), strict=True):
            if summand is not None:
                (outer_seeds[stand_ins[part]],) = Sum()(graph.broadcast(summand, part.dim))
    tangents = tangents_of(graph.substitute(problem.results, stand_ins), outer_seeds)
    moved = {at: tangent for at, tangent in enumerate(tangents) if tangent is not None}

    needed = set(graph.walk(moved.values()))
    kept = [part for part in states if stand_ins[part] in needed]
    # A maximum is a negated minimum, which need not be stored twice.
    stored = [-part if part.is_float and -part in problem.results else part for part in kept]
    results = [*problem.results, *(each for each in stored if each not in problem.results)]
    added = [*(stand_ins[part] for part in kept), *seeds.values()]
    placed = {
        node: operand(position, node.attr.layout, node.dim, node.dtype)
        for position, node in enumerate(added, len(problem.operands))
    }
    operands = (*problem.operands, *placed.values())
    for part, each in zip(kept, stored, strict=True):
        if each is not part:
            placed[stand_ins[part]] = -placed[stand_ins[part]]
    summed = tuple(at for at, result in enumerate(moved) if result in problem.summed)
    linear = Problem(operands, tuple(graph.substitute(list(moved.values()), placed)), problem.matrix, summed)
    return Linearization(problem.with_results(results), linear, tuple(map(results.index, stored)), tuple(moved))


class Pullback(NamedTuple):
    """One pass of a gradient. Its operands are the original ones, then the cotangents.

    Each result still has to be summed down to the shape of the operand at `targets`. Those of the `blocks` follow.
    """

    problem: Problem
    targets: tuple[int, ...]
    blocks: tuple[tables.Block, ...] = ()


@functools.lru_cache(maxsize=512)
def transpose(problem: Problem, wrt: tuple[int, ...], given: tuple[int, ...]) -> tuple[Pullback, ...]:
    """The cotangents of the operands `wrt`, in which `problem` is linear, from those of the results `given`."""
    layout = "ij" if problem.matrix else "i"
    seeds = [
        (result, operand(position, layout, result.dim, result.dtype))
        for position, result in enumerate((problem.results[at] for at in given), len(problem.operands))
    ]
    operands = (*problem.operands, *(cotangent for _, cotangent in seeds))
    sources = [problem.operands[position] for position in wrt]

    by_row: dict[Node, Node] = {}
    if not problem.matrix:
        sums = [parts(fold)[0] for fold in problem.folds if isinstance(fold.attr, Sum)]
        by_row = reverse(seeds, [*sources, *sums], _is_part, graph.times)
        seeds = [(part.args[0].args[0], by_row.pop(part)) for part in sums if part in by_row]
    by_pair = reverse(seeds, sources, product=graph.times)

    # One pass for each layout. A parameter's gradient joins a pass that runs anyway.
    layouts = {node.attr.layout for node in by_pair}
    shared = "j" if "j" in layouts and "i" not in layouts else "i"
    passes: dict[str, dict[Node, Node]] = {"i": by_row}
    blocks: list[tables.Block] = []
    for found, axes in ((by_row, "i"), (by_pair, "ji" if shared == "j" else "ij")):
        for node in list(found):
            if of_table := tables.blocks(node, found[node], axes, is_summed=found is by_pair):
                blocks += of_table
                del found[node]
    passes |= {block.axis: {} for block in blocks if block.axis not in passes}
    for node, value in by_pair.items():
        own = node.attr.layout or shared
        if own.startswith("j"):
            (value,) = swap_axes([value])
        if len(own) == 1:
            (value,) = Sum()(value)
        results = passes.setdefault(own, {})
        results[node] = results[node] + value if node in results else value

    pullbacks = []
    for own, results in passes.items():
        its_blocks = tuple(block for block in blocks if block.axis == own)
        if roots := (*results.values(), *(result for block in its_blocks for result in block.results)):
            summed = tuple(at for at, node in enumerate(results) if not node.attr.axes)
            arranged = tuple(swap_axes(operands)) if own.startswith("j") else operands
            each = Problem(arranged, roots, len(own) == 2, summed)
            pullbacks.append(Pullback(each, tuple(node.attr.position for node in results), its_blocks))
    return tuple(pullbacks)
