"""How little a formula asks of a small distance.

An error of e (d + slack) in d is a relative error of e (k + |s d|) in exp(s d + c) if slack = k / |s|. It is
one of e in c + s d if slack = c / s is positive. So d needs its own leading bits only where it is above its slack.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply

# This is k. A greater one keeps tighter clusters on the tensor cores, but shows in the last bits of their terms.
_SHARE = 0.5


def slack(roots: Sequence[Node], distance: Node, are_logits: bool = False) -> Node | None:
    """The least over all uses of the distance. It depends on no axis. None if some use needs every bit."""
    order = graph.walk(roots)
    # What is affine in the distance has a slope, and is `shifted` unless it is a multiple.
    slopes, shifted, found = {distance: graph.const(1, distance.dtype)}, set[Node](), []
    for node in order:
        places = [at for at, arg in enumerate(node.args) if arg in slopes]
        if not places:
            continue
        own, other = node.args[places[0]], node.args[places[0] == 0 and len(node.args) > 1]
        slope, is_number = slopes[own], not other.axes and other.dim == 1
        if len(places) > 1 or node.dim > 1:
            return None
        if node.op == "exp":
            found.append(_SHARE / apply("abs", slope))
        elif node.op == "add" and is_number and own not in shifted and not _is_exponent(node, order, are_logits):
            found.append(other / slope)
        elif node.op in ("add", "sub", "neg", "where"):
            slopes[node] = -slope if node.op == "neg" or (node.op, places) == ("sub", [1]) else slope
        elif is_number and (node.op in ("mul", "times") or (node.op, places) == ("div", [0])):
            slopes[node] = slope / other if node.op == "div" else slope * other
        else:
            return None
        if node.op in ("add", "sub") or own in shifted:
            shifted.add(node)
    if (reached := [slopes[root] for root in roots if root in slopes]) and not are_logits:
        return None
    found += [_SHARE / apply("abs", slope) for slope in reached]
    return functools.reduce(functools.partial(apply, "minimum"), found) if found else None


def _is_exponent(node: Node, order: Sequence[Node], is_last_one: bool) -> bool:
    return (is_last_one and node is order[-1]) or any(each.op == "exp" and each.args[0] is node for each in order)
