"""Reductions of named variables, which are described once and run many times."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from kernfold._core.errors import ValidationError
from kernfold._core.options import FLOAT_DTYPES, Options, parse, parse_dtype
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.formula.build import build
from kernfold._pairwise.formula.call import COMPLEX_PARTS, as_bound, complex_parts, compute
from kernfold._pairwise.formula.printing import text
from kernfold._pairwise.formula.ranges import Ranges, checked_ranges
from kernfold._pairwise.formula.tape import Spec, Tape


class ReductionExpr:
    """A reduction that waits for its named variables. Give it to `compile`."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec

    def __repr__(self) -> str:
        if self._spec.reduction == "pairs" and self._spec.keep is not None:
            return f"<ReductionExpr: pairs where {text(self._spec.keep)}>"
        over = f" over {self._spec.over}" if self._spec.over else ""
        return f"<ReductionExpr: {self._spec.reduction}{over} of {text(self._spec.formula)}>"


def run(spec: Spec) -> Any:
    if any([term is not None and term.named for term in (spec.formula, spec.weight, spec.keep)]):
        return ReductionExpr(spec)
    return compute(spec, {})


class Reduction:
    """What `compile` returns. Call it with an array for each name."""

    def __init__(self, expr: ReductionExpr, dtype: Any = None, **options: Any) -> None:
        if not isinstance(expr, ReductionExpr):
            raise ValidationError(
                f"compile got a {type(expr).__name__}. Expected a reduction of named variables, "
                'such as kf.sqdist(kf.Vi("x", 3), kf.Vj("y", 3)).min(over="j").'
            )
        self._spec = expr._spec
        self._dtype = None if dtype is None else parse_dtype("dtype", dtype, FLOAT_DTYPES)
        self._overrides = parse({name: value for name, value in options.items() if value is not None})
        if backend := dict(self._overrides).get("backend"):
            choice.require(backend)
        self._declared: dict[str, tuple[str, int, bool]] = {}
        for leaf, _ in Tape(self._spec, {}).leaves:
            if leaf.op == "name":
                name, axis = leaf.attr
                is_complex = name.endswith(COMPLEX_PARTS)
                name, role = name.rpartition(".")[0] if is_complex else name, (axis, leaf.dim, is_complex)
                if self._declared.setdefault(name, role) != role:
                    raise ValidationError(
                        f"The name {name!r} is declared with two roles or widths. Give each its own name."
                    )

    if TYPE_CHECKING:
        # `linalg` adds these.
        linear_operator: Callable[..., Any]
        solve: Callable[..., Any]

    def with_ranges(self, ranges: Ranges, validate: bool = True) -> RangedReduction:
        """The same reduction over these blocks of pairs only. Concrete ranges are checked whatever `validate` is."""
        return RangedReduction(self, ranges)

    @property
    def names(self) -> tuple[str, ...]:
        """The variables that a call must give."""
        return tuple(self._declared)

    @property
    def key(self) -> str:
        """A SHA-256 of the formula's structure, dtype and options, equal in every process and on every machine.

        Names and run-time numbers are no part of it, since they do not change the kernel.
        """
        problem = build(Tape(self._spec, {}).request("float64", "int64"), "int64", knows_dtypes=False)
        options = Options(**dict(self._overrides + self._spec.overrides))
        changed = {name: value for name, value in options._asdict().items() if value != options._field_defaults[name]}
        parts: tuple[Any, ...] = (problem.key, self._dtype, sorted(changed.items()))
        # These two go on from a sum, so their problems do not tell them apart.
        if self._spec.is_mean_of_all or self._spec.reduction == "pairs":
            parts += (self._spec.reduction, self._spec.k)
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __call__(self, /, *positional: Any, **arrays: Any) -> Any:
        """The reduction of these arrays. A name that is missing or unknown raises `ValidationError`."""
        return compute(self._spec, self._bind(arrays, bool(positional)), self._dtype, self._overrides)

    def _bind(self, arrays: Mapping[str, Any], positional: bool = False, without: str | None = None) -> dict[str, Any]:
        declared = {name: role for name, role in self._declared.items() if name != without}
        missing = [name for name in declared if name not in arrays]
        unknown = [name for name in arrays if name not in declared]
        if positional or missing or unknown:
            faults = [f"{name!r} is missing" for name in missing] + [f"{name!r} is unknown" for name in unknown]
            fault = "Arrays must be given by name" if positional else ", and ".join(faults)
            raise ValidationError(f"{fault}. Expected a call with {', '.join([f'{name}=' for name in declared])}.")
        bound = {}
        for name, (axis, dim, is_complex) in declared.items():
            parts = zip(COMPLEX_PARTS, complex_parts(arrays[name]), strict=True) if is_complex else [("", arrays[name])]
            for suffix, part in parts:
                bound[name + suffix] = as_bound(part, axis, dim)
        return bound

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self._spec.reduction} of {', '.join(self._declared)}>"


class RangedReduction(Reduction):
    """What `with_ranges` returns. Ranges are data, so all of them share one kernel and one key."""

    def __init__(self, reduction: Reduction, ranges: Ranges) -> None:
        if ranges is None or reduction._spec.reduction == "evaluate":
            raise ValidationError("with_ranges needs a Ranges, and a reduction over i or j.")
        self._spec = reduction._spec._replace(ranges=checked_ranges(ranges))
        self._dtype, self._overrides, self._declared = reduction._dtype, reduction._overrides, reduction._declared
        self.ranges = ranges


def compile(expr: ReductionExpr, *, dtype: Any = None, **options: Any) -> Reduction:  # noqa: A001
    """Check a reduction of named variables, and return a function that runs it.

    `dtype` is the dtype of the results; by default it follows each call's arrays. Any option of `kf.options` may be
    given, and then holds for every call. The function takes an array for each name, in the shapes of `Vi` and `Vj`.

    >>> import kernfold as kf
    >>> nearest = kf.compile(kf.sqdist(kf.Vi("x", 2), kf.Vj("y", 2)).argmin(over="j"))
    >>> nearest(x=[[0.0, 0.0]], y=[[3.0, 4.0], [1.0, 1.0]]).tolist()
    [[1]]
    """
    return Reduction(expr, dtype, **options)
