"""`matmul`: the arrays' own product, or a formula on the backend that is asked for."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from kernfold._core import options
from kernfold._core.dispatch.operations import operation
from kernfold._core.errors import ValidationError
from kernfold._core.options import FLOAT_DTYPES, overrides_of
from kernfold._core.runtime.arrays import ArrayLike, transposed_view
from kernfold._pairwise.formula.call import complete, prepare
from kernfold._pairwise.formula.integers import bounds_of
from kernfold._pairwise.formula.tape import PreparedCall, Spec, Variable
from kernfold._pairwise.formula.variables import Vi, Vj
from kernfold._pairwise.formula.whole import EXACT_IN, magnitude
from kernfold._pairwise.frameworks.base import NUMPY, PYOPENCL

_NONE_HOLDS_IT = "none"


@operation
def matmul(a: ArrayLike, b: ArrayLike, *, backend: str | None = None, config: Mapping[str, int] | None = None) -> Any:
    """Multiply a (..., M, K) by b (..., K, N) into (..., M, N). Batch axes and vectors behave as in NumPy.

    It calls the arrays' own product at full precision. With a `backend` or a `config`, it runs kernfold's kernel.
    """
    left, right = Variable(a, "i", "a"), Variable(b, "j", "b")
    shapes = tuple(left.source.shape), tuple(right.source.shape)
    if shapes[0][-1] != right.array.shape[-2]:
        raise ValidationError(f"a has shape {shapes[0]} and b has {shapes[1]}. Expected (..., M, K) and (..., K, N).")
    transposed = transposed_view if right.framework is PYOPENCL else right.framework.transposed
    rows, columns = Vi(left.source[None] if left.source.ndim == 1 else left.source), Vj(transposed(right.array))
    spec = Spec(rows.dot(columns)._term, "evaluate", overrides=overrides_of(backend, config), drop_last_axis=True)
    call = prepare(spec, {}, as_floats=[""])  # Its variables have no names.
    framework = call.framework
    is_sent = framework is NUMPY and options.resolve(call.overrides).device is not None
    operands, wider = call.operands, _wider_dtype(call)
    if is_sent or framework is PYOPENCL or config or options.named_backend(backend) or wider == _NONE_HOLDS_IT:
        product = complete(prepare(spec, {}) if wider else call)
    else:
        if wider:
            operands = [framework.cast(framework.adopt(each.array, operands[0]), wider) for each in call.variables]
        product = framework.cast(framework.matmul(operands[0], framework.transposed(operands[1])), call.dtype)
    product = product[..., 0, :] if left.source.ndim == 1 else product
    return product[..., 0] if right.source.ndim == 1 else product


def _wider_dtype(call: PreparedCall) -> str | None:
    """One in which a product of integers is exact, if it may not be in the call's own floats."""
    if any([variable.dtype in FLOAT_DTYPES for variable in call.variables]):
        return None
    left, right = [magnitude(bounds_of(variable, is_large=True)) for variable in call.variables]
    greatest = left * right * call.variables[0].dim
    if greatest <= EXACT_IN["float64" if call.dtype == "float64" else "float32"]:
        return None
    if call.framework.widest_int() == "int32":
        return "int32" if greatest < 2**31 else _NONE_HOLDS_IT
    return "float64" if greatest <= EXACT_IN["float64"] else _NONE_HOLDS_IT
