"""A formula as text, in the words with which it was written."""

from __future__ import annotations

from typing import Any

from kernfold._pairwise.formula.terms import WRAPPERS, Term

# Each operator's symbol, and how tightly it binds.
_INFIX = {
    **{op: (symbol, 1) for op, symbol in (("lt", "<"), ("le", "<="), ("eq", "=="), ("ne", "!="))},
    "or": ("|", 2),
    "and": ("&", 3),
    "add": ("+", 4),
    "sub": ("-", 4),
    "mul": ("*", 5),
    "div": ("/", 5),
    "%": ("%", 5),
    "pow": ("**", 7),
}
_PREFIX, _ATOM = 6, 8
_NAMES = {"add": "sum", "minimum": "min", "maximum": "max"}
# Shared terms are printed each time, so the text could be exponentially long.
_MAX_TERMS = 120


def text(root: Term) -> str:
    budget = _MAX_TERMS

    def show(value: Any, least: int = 0) -> str:
        nonlocal budget
        if isinstance(value, list | tuple):
            return f"[{', '.join([show(each) for each in value])}]"
        term = getattr(value, "_term", value)
        if not isinstance(term, Term):
            return repr(value) if isinstance(value, int | float | str | None) else "array"
        budget -= 1
        words, binding = spelled(term) if budget > 0 else ("...", _ATOM)
        return words if binding >= least else f"({words})"

    def spelled(term: Term) -> tuple[str, int]:
        op, args = term.spelling or ("%" if term.op == "mod" else term.op, term.args)
        if op in _INFIX:
            symbol, binding = _INFIX[op]
            return f"{show(args[0], binding + (binding in (1, 7)))} {symbol} {show(args[1], binding + 1)}", binding
        if op in ("neg", "not"):
            return ("-" if op == "neg" else "~") + show(args[0], _PREFIX), _PREFIX
        if op in ("cast", "requires"):
            return spelled(args[0])
        if op in ("number", "const"):
            return str(term.attr), _PREFIX if str(term.attr).startswith("-") else _ATOM
        return atom(term, op, args), _ATOM

    def atom(term: Term, op: str, args: Any) -> str:
        match op:
            case "name":
                return str(term.attr[0])
            case "array":
                return f"{WRAPPERS[term.attr.axis]}[{', '.join(map(str, term.attr.shape))}]"
            case "scalar":
                return "Param[]"
            case "index":
                return str(term.attr)
            case "swap":
                return f"{show(args[0], _ATOM)}.T"
            case "slice":
                return f"{show(args[0], _ATOM)}[{term.attr}{f':{term.attr + term.dim}' * (term.dim > 1)}]"
            case "reduce" | "first_best":
                return f"{show(args[0], _ATOM)}.{'arg' * (op != 'reduce')}{_NAMES[term.attr]}()"
        return f"{'ceiling' if op == 'ceil' else op}({', '.join([show(arg) for arg in args])})"

    return show(root)
