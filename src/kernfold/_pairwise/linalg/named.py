"""A compiled sum that is linear in one of its variables, as an operator on that variable."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.options import Overrides
from kernfold._core.runtime.arrays import AnyArray, ArrayLike
from kernfold._core.runtime.containers import plain
from kernfold._pairwise.formula.call import complete, prepare
from kernfold._pairwise.formula.compiled import Reduction
from kernfold._pairwise.formula.tape import Spec, Tape, Variable, declared_axis
from kernfold._pairwise.formula.terms import Term
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.frameworks.detect import framework_of
from kernfold._pairwise.linalg.columns import Zeros
from kernfold._pairwise.linalg.solvers import MatrixFree, if_traced, with_callables
from kernfold._pairwise.linalg.system import MISTAKEN, OPTIONS, System

# No variable of a user has this name.
_COTANGENT = " cotangent"
_ZERO, _FIXED, _LINEAR, _OTHER = range(4)


def _is_linear(tape: Tape, name: str) -> bool:
    """Whether the formula is linear in the variable by its very form."""
    unknown = [at for at, (leaf, _) in enumerate(tape.leaves) if leaf.op == "name" and leaf.attr[0] == name]
    forms: list[int] = []
    for op, args, attr, _, kind in tape.lines:
        given = [forms[arg] for arg in args]
        if not args:
            is_zero = op == "const" and float(attr) == 0
            forms.append(_LINEAR if op == "operand" and attr[0] in unknown else _ZERO if is_zero else _FIXED)
        elif max(given) < _LINEAR:
            forms.append(given[0] if op == "cast" else _FIXED)
        else:
            additive = op in ("add", "sub", "neg", "cat", "slice") or (op, attr) == ("reduce", "add")
            linear = (
                (additive and set(given) <= {_ZERO, _LINEAR})
                or (op == "where" and given[0] < _LINEAR and set(given[1:]) <= {_ZERO, _LINEAR})
                or (op in ("mul", "grad", "diff") and sum(form >= _LINEAR for form in given) == 1)
                or (op == "div" and given[1] < _LINEAR)
            )
            forms.append(_LINEAR if linear and _OTHER not in given and kind == "float" else _OTHER)
    return (
        len(unknown) == 1
        and forms[tape.roots[0] or 0] == _LINEAR
        and all(forms[root] < _LINEAR for root in tape.roots[1:] if root is not None)
    )


class ReductionOperator(MatrixFree):
    """The (..., M · dim, N · width) matrix from a variable of that width to a sum of `dim` components."""

    def __init__(self, run: Reduction, name: str, inputs: Mapping[str, Any]) -> None:
        spec = run._spec
        if spec.is_complex:
            raise UnsupportedError("An operator must be real. Give the real and imaginary parts as components.")
        if spec.reduction != "sum" or name not in run._declared or not _is_linear(tape := Tape(spec, {}), name):
            raise ValidationError(f"{run!r} is not a sum that is linear in {name!r}, so it is no operator on it.")
        ((leaf, axis),) = [each for each in tape.leaves if each[0].op == "name" and each[0].attr[0] == name]
        if (axis, leaf.attr[1]) != (spec.over, spec.over):
            raise ValidationError(f"{name!r} must be a V{spec.over} variable, since the sum is over {spec.over}.")
        self._run, self._bound = run, run._bind(inputs, without=name)
        # The transpose is the gradient in the unknown, which does not depend on the unknown's value.
        kept = "i" if axis == "j" else "j"
        cotangent = Term("name", (), (_COTANGENT, kept), spec.formula.dim, "float")
        pulled = Term("grad", (spec.formula, leaf, cotangent), None, leaf.dim, "float")
        self._directions = [(spec, name), (spec._replace(formula=pulled, over=kept), _COTANGENT)]

        self._name = name
        self._trees: dict[str, dict[int, AnyArray]] = {name: {}, _COTANGENT: {}}
        calls = [prepare(self._without_unknown(spec)._replace(over=over), self._bound, run._dtype) for over in "ij"]
        lengths = dict(zip("ij", calls[0].shape[-2:], strict=True))
        self.batch: tuple[int, ...] = calls[0].shape[:-2]
        self.dtype: Any = calls[0].framework.dtype_object(calls[0].dtype)
        self._shapes = [(lengths[kept], spec.formula.dim), (lengths[axis], leaf.dim)]

    def _without_unknown(self, spec: Spec) -> Spec:
        """A formula of all the other leaves."""
        leaves = [
            leaf if axis == declared_axis(leaf) else Term("swap", (leaf,), None, leaf.dim, leaf.kind)
            for leaf, axis in Tape(spec, self._bound).leaves
            if leaf.op != "name" or leaf.attr[0] != self._name
        ]
        return spec._replace(formula=Term("cat", tuple(leaves), None, 1, "float"), keep=None)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape, (..., M · dim, N · width)."""
        return (*self.batch, *(length * width for length, width in self._shapes))

    @property
    def T(self) -> ReductionOperator:  # noqa: N802
        """The transpose, which takes (..., M, dim) to (..., N, width)."""
        transposed = copy.copy(self)
        transposed._directions, transposed._shapes = self._directions[::-1], self._shapes[::-1]
        return transposed

    def _arguments(self, b: ArrayLike) -> tuple[Spec, dict[str, Any], str | None, Any]:
        spec, name = self._directions[0]
        bound = {**self._bound, name: b}
        if name == _COTANGENT:
            bound[self._name] = Zeros(self._shapes[0])
        return spec, bound, self._run._dtype, self._run._overrides

    def __matmul__(self, b: ArrayLike) -> Any:
        """The product (..., M, dim) with b (..., N, width). A flat b (N · width,), or columns of such, stay flat."""
        b = plain("The operand", b)
        b = b if framework_of(b) else np.asarray(b)
        (result, (length, width)), shape = self._shapes, tuple(b.shape)
        if shape[-2:] == (length, width):
            return complete(prepare(*self._arguments(b)), self._trees[self._directions[0][1]])
        if shape == (length * width,):
            return (self @ b.reshape(length, width)).reshape(*self.batch, result[0] * result[1])
        if len(shape) == 2 and shape[0] == length * width:
            columns = [self @ b[:, at] for at in range(shape[1])]
            return (framework_of(columns[0]) or NUMPY).namespace.stack(columns, -1)
        raise ValidationError(
            f"The operand has shape {shape}. Expected (..., {length}, {width}), ({length * width},) or columns of that."
        )

    def solve(
        self, b: ArrayLike, alpha: Any = 1e-10, *, eps: float = 1e-6, maxiter: int | None = None, **cg: Any
    ) -> Any:
        """Solve (K + alpha · I) x = b for b (..., N, width), as `kf.solve` with rtol=eps and max_iter=maxiter."""
        return self._system(b, alpha, {"rtol": eps, "max_iter": maxiter} | cg).solution()

    def _zeros(self, what: str) -> Zeros:
        if self._shapes[0] != self._shapes[1]:
            raise ValidationError(
                f"{what} needs a square matrix, but this operator turns {self._shapes[1]} into {self._shapes[0]}."
            )
        return Zeros(self._shapes[0])

    def _system(self, b: Any, alpha: Any, cg: dict[str, Any], overrides: Overrides = ()) -> System:
        given = Variable(b, "j", "b")
        if self._shapes[0] != self._shapes[1] or tuple(given.array.shape[-2:]) != self._shapes[0]:
            raise ValidationError(
                f"This operator turns {self._shapes[1]} into {self._shapes[0]}, and b has shape "
                f"{tuple(given.source.shape)}. A solve needs the same shape in all three."
            )
        name = self._directions[0][1]
        spec, bound, dtype, own = self._arguments(b)
        call = prepare(spec._replace(overrides=spec.overrides + overrides), bound, dtype, own, [name], if_traced(alpha))
        return System(call, name, alpha, with_callables(cg), coupled=True)


def linear_operator(
    self: Reduction, name: str, /, *, inputs: Mapping[str, Any] | None = None, **arrays: Any
) -> ReductionOperator:
    """This sum as an operator on the variable `name`, in which it must be linear. Give all the other variables."""
    return ReductionOperator(self, name, {**(inputs or {}), **arrays})


def solve(
    self: Reduction, name: str, b: ArrayLike, /, *, inputs: Mapping[str, Any] | None = None, **keywords: Any
) -> Any:
    """`linear_operator(name, ...).solve(b, ...)`. A variable that is named like an option goes into `inputs`."""
    known = ("alpha", "eps", "maxiter", *OPTIONS)
    options = {key: keywords.pop(key) for key in list(keywords) if key in known or key in MISTAKEN.keys() - self.names}
    return linear_operator(self, name, inputs=inputs, **keywords).solve(b, **options)


setattr(Reduction, "linear_operator", linear_operator)  # noqa: B010
setattr(Reduction, "solve", solve)  # noqa: B010
