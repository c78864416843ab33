"""Vectors that are 0 in all but one component, which a pair can handle in constant time whatever their width.

    Σ_c where(c == at, v[c], 0) = pick(v, at),      where(c == at, v[c], 0) = spread(pick(v, at), at)

A histogram and its derivatives are written as the left sides, and a `lookup` and its derivatives as the right ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence

from kernfold._core.ir import graph
from kernfold._core.ir.derivatives import total
from kernfold._core.ir.graph import Node, apply

# The operations whose result is 0 if all their arguments are.
KEEPING_ZEROS = frozenset({"or", "add", "sub", "neg", "cast", "settled"})


def spread(value: Node, at: Node, dim: int) -> Node:
    """The vector that has `value` in the component `at`, which exists, and 0 in the others."""
    return graph.make("spread", (value, at), dim, dim, value.dtype)


def pick(vector: Node, at: Node) -> Node:
    """The component `at`, which exists. It is computed from the same component of the vector's arguments."""
    if at.op == "const":
        return graph.take(vector, at.attr, 1)
    new: dict[Node, Node] = {}
    for node in graph.walk([vector], lambda node: node.dim == 1 or not graph.is_elementwise(node)):
        if node.dim == 1:
            new[node] = node
        elif graph.is_elementwise(node):
            new[node] = apply(node.op, *(new[arg] for arg in node.args), dtype=node.dtype)
        elif node.op in ("iota", "broadcast"):
            new[node] = node.args[0] if node.args else at
        else:
            table, place = (node.args[0], at + node.attr) if node.op == "slice" else (node, at)
            new[node] = graph.make("pick", (table, place), table.dim, 1, node.dtype)
    return new[vector]


def flat(indices: Sequence[Node], shape: Sequence[int]) -> Node:
    """The place of an entry in a row-major table. The gradient reads the indices back, and `placed` then drops this."""
    if not indices:
        return graph.const(0, "int32")
    return apply("flat", *(each for both in zip(indices, shape, strict=True) for each in both))


def placed(node: Node) -> Node:
    """The arithmetic of a `flat`. Each index has its own product, so that it leaves the loops of the others."""
    indices, shape = node.args[::2], [length.attr for length in node.args[1::2]]
    steps = [index * math.prod(shape[k + 1 :]) for k, index in enumerate(indices)]
    return total(sorted(steps, key=lambda step: step.axes))


def as_spreads(vector: Node) -> dict[Node, Node] | None:
    """The value for each place, if the vector's form shows it to be a sum of spreads."""
    found: dict[Node, dict[Node, Node]] = {}
    zero = graph.const(0, vector.dtype)
    for node in graph.walk([vector], lambda node: node.op not in ("add", "sub", "neg", "where", "times")):
        known = [arg for arg in node.args if arg in found]
        if node.op == "spread":
            found[node] = {node.args[1]: node.args[0]}
        elif (node.args[0] if node.op == "broadcast" else node).equals(0):
            found[node] = {}
        elif known and len(known) == {"add": 2, "sub": 2, "where": 2, "neg": 1, "times": 1}.get(node.op):
            found[node] = {
                at: apply(node.op, *(found[arg].get(at, zero) if arg in found else pick(arg, at) for arg in node.args))
                for arg in known
                for at in found[arg]
            }
    return found.get(vector)


def zero_without(roots: Sequence[Node], is_cause: Callable[[Node], bool], keeping: Container[str]) -> set[Node]:
    """The nodes that are 0 or false wherever all the causes are."""
    zeros: set[Node] = set()
    for node in graph.walk(roots):
        found = [arg in zeros for arg in node.args]
        if node.op == "where":
            is_zero = found[2] and any(found[:2])
        elif node.op in ("pick", "spread"):
            is_zero = found[0]
        else:
            is_zero = any(found) if node.op in ("and", "times") else node.op in keeping and all(found)
        if is_zero or is_cause(node) or (node.args[0] if node.op == "broadcast" else node).equals(0):
            zeros.add(node)
    return zeros


def only_component(vector: Node) -> tuple[Node, Node] | None:
    """The value and the place of the only component that may not be 0, if the vector's form shows one."""
    for mark in graph.walk([vector], lambda node: node.dim == 1):
        if mark.op != "eq" or mark.dim != vector.dim or vector.dim == 1:
            continue
        at, places = sorted(mark.args, key=lambda arg: arg.dim)
        if places.op == "iota" and at.dim == 1 and vector in zero_without([vector], {mark}.__contains__, KEEPING_ZEROS):
            # Past either end the mark is false, and so the value is 0.
            at = apply("minimum", apply("maximum", at, 0), vector.dim - 1)
            return pick(vector, at), at
    return None
