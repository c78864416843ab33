"""Reductions and solves that are given as strings."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import kernfold as kf
from kernfold._core.errors import ConvergenceError, ValidationError
from kernfold._core.runtime.arrays import AnyArray
from kernfold.compat.pykeops import _calls
from kernfold.compat.pykeops._strings import Alias, Parser, parse_alias


class _Routine:
    def __init__(self, formula: str, formula2: str | None, aliases: Sequence[str], axis: int, keywords: Any) -> None:
        self.formula, self.aliases, self.axis = formula, list(aliases), axis
        self._options = _calls.options_of(keywords)
        declared = [parse_alias(text, place) for place, text in enumerate(self.aliases)]
        self._names = {name: alias for name, alias in declared if name}
        parser = Parser(self._names)
        self._formula, self._weight = parser.parse(formula), parser.parse(formula2) if formula2 else None
        # An axis that the formula does not use takes its length from an alias, or else has length 1.
        for category in {0, 1} - {alias.category for alias in parser.used}:
            unused = [_calls.symbol(*alias) for _, alias in declared if alias.category == category]
            self._formula = _calls.spanning(self._formula, unused[0] if unused else _calls.unit_axis(category))
        self._parameters = [alias.position for alias in parser.used if alias.category == 2]
        self._points = [alias.position for alias in parser.used if alias.category != 2]
        self._count = 1 + max((alias.position for alias in parser.used.union(each for _, each in declared)), default=-1)

    def _check(self, arrays: Sequence[AnyArray], keywords: Any) -> dict[str, Any]:
        if len(arrays) != self._count:
            raise ValidationError(f"Got {len(arrays)} arrays. Expected {self._count}, for {', '.join(self.aliases)}.")
        return self._options | _calls.options_of(keywords)

    def _arrays(self, args: Sequence[AnyArray]) -> Sequence[AnyArray]:
        """In PyKeOps, only the points say how many batch axes there are."""
        arrays = list(args)
        for at in self._parameters:
            if (rank := getattr(args[at], "ndim", 0)) > 1 and self._points:
                extra = rank - max(2, *(getattr(args[other], "ndim", 2) for other in self._points)) + 1
                if extra > 0 and set(args[at].shape[:extra]) != {1}:
                    raise ValidationError(
                        f"The parameter at position {at} has shape {tuple(args[at].shape)}, and so more batch axes "
                        "than the points. Flatten a matrix with reshape(-1), or give the points those axes too."
                    )
                arrays[at] = args[at][(0,) * extra] if extra > 0 else args[at]
        return arrays


class Genred(_Routine):
    """A reduction of a formula over i (axis 0) or j (axis 1). Call it with an array for each alias."""

    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        *more: Any,
        **keywords: Any,
    ) -> None:
        keywords = dict(zip(_calls.POSITIONAL.split(), more, strict=False)) | keywords
        super().__init__(formula, formula2, aliases, axis, keywords)
        self.reduction_op, self.opt_arg = reduction_op, opt_arg
        first = "Max" if reduction_op in _calls.SHIFTED_SUMS else reduction_op
        self._run = kf.compile(_calls.reduced(self._formula, first, axis, self._weight, opt_arg))

    def __call__(self, *args: AnyArray, ranges: Any = None, out: AnyArray | None = None, **keywords: Any) -> Any:
        blocks = _calls.ranges_of(ranges)
        run = self._run if blocks is None else self._run.with_ranges(blocks)
        with _calls.under(self._check(args, keywords)):
            arrays = self._arrays(args)
            if self.reduction_op in _calls.SHIFTED_SUMS:
                result = _calls.shifted_sums(self._formula, self.axis, self._weight, blocks, arrays)
            else:
                result = run(**_calls.bound(run, arrays))
            return _calls.finished(result, (), out)


class KernelSolve(_Routine):
    """Solves (alpha · I + K) a = b, where K is the formula's sum as a function of the variable `varinvalias`.

    A call takes b in that variable's place.
    """

    def __init__(self, formula: str, aliases: Sequence[str], varinvalias: str, axis: int = 0, **keywords: Any) -> None:
        keywords.pop("opt_arg", None)  # PyKeOps takes it, and a sum has no use for it.
        super().__init__(formula, None, aliases, axis, keywords)
        self._unknown: Alias = self._names.get(varinvalias) or parse_alias(varinvalias, 0)[1]
        self._run = kf.compile(_calls.reduced(self._formula, "Sum", axis))

    def __call__(
        self, *args: AnyArray, alpha: Any = 1e-10, eps: float = 1e-6, ranges: Any = None, **keywords: Any
    ) -> Any:
        blocks, name = _calls.ranges_of(ranges), f"arg{self._unknown.position}"
        run = self._run if blocks is None else self._run.with_ranges(blocks)
        with _calls.under(self._check(args, keywords)):
            others = _calls.bound(run, self._arrays(args), name)
            return run.solve(name, args[self._unknown.position], alpha=alpha, eps=eps, **others)


def conjugate_gradient_solver(
    binding: str, linop: Callable[[AnyArray], AnyArray], b: AnyArray, eps: float = 1e-6
) -> AnyArray:
    """a with linop(a) = b. All of b is one vector, so `linop` may mix its columns."""
    found = kf.conjugate_gradient(lambda a: linop(a.reshape(b.shape)).reshape(-1), b.reshape(-1), rtol=eps)
    if not found.converged:
        raise ConvergenceError(
            f"The solve did not converge: the relative residual is {float(found.residual):.2g} and eps is {eps:g}. "
            "linop must be linear, symmetric and not singular."
        )
    return found.x.reshape(b.shape)


def _generic(reduction_op: str, formula: str, output: str, aliases: Sequence[str], keywords: Any) -> Genred:
    """The output's alias says which axis is kept, and its width is k."""
    _, (_, width, category) = parse_alias(output, 0)
    return Genred(formula, aliases, reduction_op, 1 - category, opt_arg=width, **keywords)


def generic_sum(formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    """A `Genred` that sums the formula. `output` is an alias such as "a = Vi(1)", whose axis is kept."""
    return _generic("Sum", formula, output, aliases, keywords)


def generic_logsumexp(formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    """A `Genred` that gives log Σ exp(formula)."""
    return _generic("LogSumExp", formula, output, aliases, keywords)


def generic_argmin(formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    """A `Genred` that gives the index of the least value."""
    return _generic("ArgMin", formula, output, aliases, keywords)


def generic_argkmin(formula: str, output: str, *aliases: str, **keywords: Any) -> Genred:
    """A `Genred` that gives the indices of the least values, as many as `output` is wide."""
    return _generic("ArgKMin", formula, output, aliases, keywords)
