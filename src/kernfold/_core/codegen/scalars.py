"""A graph of scalars, evaluated on JAX arrays that broadcast together: in XLA, or in a Pallas kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.lengths import Length

# A rule takes the node, and then the values of its arguments.
Rules = Mapping[str, Callable[..., Array | None]]

_LAX_NAMES = {
    "minimum": "min",
    "maximum": "max",
    "quotient": "div",
    "truncated_quotient": "div",
    "remainder": "rem",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "not": "bitwise_not",
    "frozen": "stop_gradient",
    "fast_tanh": "tanh",
}
_RULES: Rules = {
    "const": lambda node: (
        jnp.asarray(node.attr).astype(node.dtype)
        if isinstance(node.attr, Length)
        else np.dtype(node.dtype).type(node.attr)
    ),
    "cast": lambda node, a: lax.convert_element_type(a, node.dtype),
    "where": lambda node, condition, a, b: jnp.where(condition, a, b),
    "shift_right": lambda node, a, b: jnp.right_shift(a, b),
    "round_to_float16": lambda node, a: a.astype("float16").astype(a.dtype),
    "round_to_bfloat16": lambda node, a: lax.reduce_precision(a, 8, 7),
}


def evaluate(roots: Sequence[Node], given: Mapping[Node, Any], rules: Rules = MappingProxyType({})) -> list[Array]:
    """`rules` add to the common ones, or replace them."""
    values = dict(given)
    for node in graph.walk(roots, given.__contains__):
        if node not in values:
            args = [values[arg] for arg in node.args]
            rule = rules.get(node.op) or _RULES.get(node.op)
            values[node] = rule(node, *args) if rule else getattr(lax, _LAX_NAMES.get(node.op, node.op))(*args)
    return [values[root] for root in roots]
