"""The text of a kernel's module: its constants, a problem's expressions as functions, and files of `kernels`.

No length enters the text, so a new one compiles nothing. The expressions take their tables and their integers, such as
the causal offset and the sizes of tables, at run time, in one tuple that is called `captured`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

from kernfold._attention.backends.printer import Printer
from kernfold._attention.problems.band import Band
from kernfold._attention.problems.dense import Attention, Shape, split_factor, split_weight
from kernfold._core.codegen.triton import PRELUDE, constant_lines, kernel_file
from kernfold._core.ir import graph
from kernfold._core.ir.graph import I, J, Node
from kernfold._core.runtime.launch import Shaped

_PAIR = "captured, n, h, i, j"
# The sum of a tile over the axes on which an address does not depend.
_SUMS = {I | J: "{}", I: "tl.sum({}, 1, keep_dims=True)", J: "tl.sum({}, 0, keep_dims=True)", 0: "tl.sum({})"}


def module(constants: Mapping[str, object], *files: str, functions: str = "") -> str:
    texts = (kernel_file(f"{__name__.rsplit('.', 2)[0]}.kernels", name) for name in ("softmax", *files))
    return "\n\n".join([PRELUDE, constant_lines(constants), functions, *texts])


def is_compensated(problem: Attention, shape: Shape, table: int) -> bool:
    """Whether a table's sums are followed by what their additions lost, which in float32 would be their main error."""
    return shape.dtype == "float32" and problem.is_shared_by_pairs(table)


@dataclasses.dataclass(frozen=True)
class Expressions:
    text: str
    tables: tuple[int, ...]
    integers: tuple[int, ...]

    def captured(self, tables: Sequence[Shaped]) -> tuple[Shaped | int, ...]:
        return *(tables[at] for at in self.tables), *self.integers


@functools.lru_cache(maxsize=256)
def expressions(
    problem: Attention, shape: Shape, summed: tuple[int, ...] | None = None, compensated: tuple[int, ...] = ()
) -> Expressions:
    """Print a located problem. With `summed`, the tables whose cotangents are wanted, also print its derivatives."""
    problem = problem if shape.dtype == "float32" else problem.for_half_precision()
    printer = Printer(problem.roots, shape)
    heads = f"logit(s, {_PAIR})", f"keep({_PAIR})", f"weight({_PAIR})", "sink(captured, n, h)"
    parts = [printer.function(head, "{}", root) for head, root in zip(heads, problem.roots, strict=True)]
    factors = f"survives({_PAIR})", "weight_of_survivors(captured, n, h)"
    parts += [
        printer.function(head, "{}", root) for head, root in zip(factors, split_weight(problem.weight), strict=True)
    ]
    limits = map(printer.variable, Band.of(problem.keep, shape))
    parts.append(printer.function("band(captured, n)", "{}, {}, ({}, {}), ({}, {}), {}", *limits))
    constants = {"FACTOR": problem.factor}
    if summed is not None:
        slope, by_fetch = problem.slopes(summed)
        slope, slope_factor = _without_factor(slope)
        constants["SLOPE_FACTOR"] = problem.factor * slope_factor
        parts.append(printer.function(f"slope(s, {_PAIR})", "{}", slope))
        adding = printer.start(f"add_to_tables(sums, d_logit, s, {_PAIR})")
        for fetch, by_entry in by_fetch.items():
            row, offset, scale = map(adding.value, printer.hoisted(*fetch.args, by_entry * problem.factor))
            adding.add("part = " + _SUMS[fetch.axes].format(f"times(d_logit, {scale})"))
            lost_at = printer.integer(math.prod(shape.matrix(fetch.attr))) if fetch.attr in compensated else None
            address = printer.address(fetch, row, offset, f"sums[{summed.index(fetch.attr)}]")
            adding.add(f"add_atomically({address}, part, {lost_at})")
        parts.append(str(adding))
    return Expressions("\n\n".join([constant_lines(constants), *parts]), printer.tables, tuple(printer.integers))


def _without_factor(slope: Node) -> tuple[Node, float]:
    """A constant factor is applied once, to the sum. That also keeps small slopes from underflowing in float16."""
    if slope.op == "const" and 0 < abs(slope.attr) < 1:
        return graph.const(1, slope.dtype), slope.attr
    return split_factor(slope)
