"""A graph of scalars as a Triton function, whose arguments are tensors that broadcast together.

Kernels are compiled without contraction. Multiply-adds are placed here, so every kernel gets the same bits.
"""

from __future__ import annotations

import functools
import importlib.resources
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node
from kernfold._core.lengths import Length

# What printed functions and the kernels round them need. The runtime defines ON_NVIDIA.
PRELUDE = """\
import triton.language as tl
from triton import jit
from triton.language.extra import libdevice


@jit
def fast_tanh(x):
    if ON_NVIDIA:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        return libdevice.tanh(x)


@jit
def truncated_quotient(a, b):
    # Triton takes neighbours to have equal quotients, as they would if a were never negative.
    size = (tl.abs(a).to(tl.uint32) // tl.abs(b).to(tl.uint32)).to(tl.int32)
    return tl.where((a ^ b) < 0, 0 - size, size)
"""

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "quotient": "//",
    "truncated_quotient": "//",
    "remainder": "%",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_LIBRARY = "exp expm1 log log1p sin cos tan asin acos atan sinh cosh tanh erf erfc"
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    **{op: f"libdevice.{op}({{0}})" for op in _LIBRARY.split()},
    **{op: f"libdevice.{op}({{0}}, {{1}})" for op in ("pow", "atan2")},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "ceil")},
    **{op: f"tl.{op}({{0}}, {{1}})" for op in ("minimum", "maximum")},
    **{f"round_to_{name}": f"{{0}}.to(tl.{name}).to(tl.float32)" for name in ("float16", "bfloat16")},
    **dict.fromkeys(("frozen", "pinned"), "{0}"),
    "neg": "0 - {0}",
    "not": "{0} == 0",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "div": "tl.div_rn({0}, {1})",
    "sqrt": "tl.sqrt_rn({0})",
    "where": "tl.where({0}, {1}, {2})",
    "fast_tanh": "fast_tanh({0})",
}
_FORMS_OF_DTYPE = {
    "float32": {
        **{op: f"tl.{op}({{0}}, {{1}}, tl.PropagateNan.ALL)" for op in ("minimum", "maximum")},
        "neg": "{0} * -1.0",
    },
    "int32": {
        "truncated_quotient": "truncated_quotient({0}, {1})",
        "remainder": "{0} - truncated_quotient({0}, {1}) * {1}",
    },
    "uint32": {"sign": "({0} != 0).to(tl.uint32)"},
}


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _type(dtype: str) -> str:
    return "tl.int1" if dtype == "bool" else f"tl.{dtype}"


class Function:
    """The text of one function. `address` gives the pointer of a fetch, from the names of its row and offset."""

    def __init__(self, head: str, given: Mapping[Node, str], address: Callable[[Node, str, str], str]) -> None:
        self._head, self._names, self._address = head, dict(given), address
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n    ".join([f"@jit\ndef {self._head}:", *(self._lines or ["pass"])]) + "\n"

    def add(self, line: str) -> None:
        self._lines.append(line)

    def value(self, root: Node) -> str:
        """The name of a variable that holds `root`."""
        for node in graph.walk([root], self._names.__contains__):
            if node not in self._names:
                expression = self._expression(node, [self._names[arg] for arg in node.args])
                self._names[node] = f"x{len(self._lines)}"
                self.add(f"{self._names[node]} = {expression}")
        return self._names[root]

    def _expression(self, node: Node, args: Sequence[str]) -> str:
        if node.op == "const":
            return f"tl.full((), {number(_pinned(node.attr))}, {_type(node.dtype)})"
        if node.op == "code":  # The caller has printed this leaf.
            return node.attr
        if node.op == "cast":
            return f"{args[0]}.to({_type(node.dtype)})"
        if node.op == "fetch":
            return f"tl.load({self._address(node, *args)}).to({_type(node.dtype)})"
        if node.op == "add" and node.is_float:
            for product, other in zip(node.args, reversed(args), strict=True):
                if product.op == "mul" and _has_dot(product):
                    return f"tl.fma({', '.join(self._names[arg] for arg in product.args)}, {other})"
        # A mask may hang on the last bit of a quotient, but the product has no exact bits to keep.
        if node.op == "div" and _has_dot(node):
            return " / ".join(args)
        return _FORMS_OF_DTYPE.get(node.dtype, {}).get(node.op, _FORMS[node.op]).format(*args)


def _has_dot(node: Node) -> bool:
    return any(each.op == "dot" for each in graph.walk([node]))


def padded(length: int, least: int = 16) -> int:
    """A side of a tensor is a power of 2, and at least 16 in a matmul."""
    return max(least, 1 << (length - 1).bit_length())


def _pinned(value: Any) -> Any:
    """A kernel's text holds for one value of each length in it."""
    return tuple(map(_pinned, value)) if type(value) is tuple else int(value) if isinstance(value, Length) else value


def constant_lines(constants: Mapping[str, object]) -> str:
    return "".join(f"{name} = tl.constexpr({_pinned(value)!r})\n" for name, value in constants.items())


@functools.cache
def kernel_file(package: str, name: str) -> str:
    """The text of kernels that are not imported, since they need a call's constants."""
    return importlib.resources.files(package).joinpath(f"{name}.py").read_text("utf-8")
