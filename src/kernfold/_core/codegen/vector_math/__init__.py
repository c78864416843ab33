"""Scalar functions as graphs without branches or tables, so that each is written once for every language.

Each reduces its argument to a short interval, on which a minimax polynomial approximates it. The plain forms are within
a few ulp everywhere. The `fast_` forms are shorter, and give NaN for rare arguments. See `passes/arithmetic.py`.
"""

from __future__ import annotations

from collections.abc import Callable

from kernfold._core.codegen.vector_math import exponentials, floats, special, trigonometry
from kernfold._core.ir.graph import Node

# A language may take these in place of its library's functions.
FUNCTIONS: dict[str, Callable[..., Node]] = {
    "fast_exp2": exponentials.fast_exp2,
    "exp": exponentials.exp,
    "expm1": exponentials.expm1,
    "log": exponentials.log,
    "log1p": exponentials.log1p,
    "pow": exponentials.power,
    "sinh": exponentials.sinh,
    "cosh": exponentials.cosh,
    "tanh": exponentials.tanh,
    "asinh": exponentials.asinh,
    "acosh": exponentials.acosh,
    "atanh": exponentials.atanh,
    "sin": trigonometry.sin,
    "cos": trigonometry.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "erf": special.erf,
    "erfc": special.erfc,
}
# Every language takes these, unless it has an instruction.
EXPANSIONS: dict[str, Callable[..., Node]] = {
    "modulo": floats.modulo,
    "lgamma": special.lgamma,
    "polygamma": special.polygamma,
    "fast_sin": trigonometry.fast_sin,
    "fast_cos": trigonometry.fast_cos,
    "fast_tan": trigonometry.fast_tan,
    "fast_pow": exponentials.fast_pow,
    "log2_near_1": exponentials.log2_near_1,
}
# What each shorter form stands for. Most give NaN for rare arguments, so they are bounded by these.
PLAIN_FORMS = {f"fast_{op}": op for op in ("sin", "cos", "tan", "pow", "expm1", "sinh", "asinh", "acosh", "atanh")}
PLAIN_FORMS |= {"fast_log": "log", "flushing_log": "log", "fast_log1p": "log1p"}
# A large program compiles each of these once, and calls it. The order of a polygamma must be a constant.
CALLABLE = {op: function for op, function in EXPANSIONS.items() if op != "polygamma"}
