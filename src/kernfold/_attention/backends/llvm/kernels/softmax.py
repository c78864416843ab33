"""The online softmax as nodes, and the products that keep masked NaN out of its sums."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from kernfold._core.codegen import gemm
from kernfold._core.codegen.vector_math.exponentials import decay
from kernfold._core.codegen.vector_math.floats import bits_of, from_bits, pattern
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node, apply, where

# A pair that is left out has this weight. No other has its bits, so a careful product can pass it by.
LEFT_OUT = -0.0


class Softmax(NamedTuple):
    """A row's state. Its sums of values are kept times `scale`, so that they cannot overflow."""

    shift: Node
    total: Node
    scale: Node  # a power of 2 under 1 / total

    @classmethod
    def of(cls, sink: Node) -> Softmax:
        """A sink of -inf stands for none, and one of NaN makes the total NaN."""
        shift = apply("maximum", sink, float(np.finfo(sink.dtype).min))
        return cls(shift, where(sink.eq(-math.inf), 0, sink - shift + 1), graph.const(1, sink.dtype))

    def raised(self, shift: Node, factor: float, keys: int) -> tuple[Softmax, Node]:
        """The state with a greater shift and room for so many more keys, and what its sums must be multiplied by."""
        rescale = weight(self.shift, shift, factor)
        total = self.total * rescale
        exponent = apply("bitwise_and", bits_of(total + keys), pattern(math.inf, total.dtype))
        scale = from_bits(pattern(2.0**126, total.dtype) - exponent)
        return Softmax(shift, total, scale), rescale * (scale / self.scale)


def weight(logit: Node, shift: Node, factor: float) -> Node:
    return decay((logit - shift) * factor)


def is_wild(values: Node) -> Node:
    return ~(apply("abs", values) < math.inf)


def skipping(weight_is_first: bool) -> gemm.Step:
    """The step of a careful product, in which a pair that is left out adds nothing, even with a value of NaN."""

    def step(a: Node, b: Node, total: Node, r: int, u: int) -> Node:
        is_left_out = bits_of(a if weight_is_first else b).eq(pattern(LEFT_OUT, total.dtype))
        return where(is_left_out, total, apply("fma", a, b, total))

    return step
