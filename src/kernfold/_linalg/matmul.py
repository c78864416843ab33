"""`matmul`: the arrays' own product, or a formula on the backend that is asked for."""

from __future__ import annotations

from collections.abc import Mapping

from kernfold import _options
from kernfold._dispatch.operations import operation
from kernfold._errors import ValidationError
from kernfold._formula.call import Spec, Variable, complete, prepare
from kernfold._formula.compiled import overrides_of
from kernfold._formula.variables import Vi, Vj
from kernfold._frameworks.base import NUMPY, PYOPENCL
from kernfold._runtime.arrays import Array


@operation
def matmul(a: Array, b: Array, *, backend: str | None = None, config: Mapping[str, int] | None = None) -> Array:
    """a (..., M, K) times b (..., K, N). Batch axes broadcast, and a vector's missing axis is dropped, as in NumPy."""
    left, right = Variable(a, "i", "a"), Variable(b, "j", "b")
    a, b = left.source, right.source
    if a.shape[-1] != right.array.shape[-2]:
        raise ValidationError(
            f"a has shape {tuple(a.shape)} and b has {tuple(b.shape)}. Expected (..., M, K) and (..., K, N)."
        )
    transposed = PYOPENCL.transposed_view if right.framework is PYOPENCL else right.framework.transposed
    rows, columns = Vi(a[None] if a.ndim == 1 else a), Vj(transposed(right.array))
    spec = Spec(rows.dot(columns)._term, "evaluate", overrides=overrides_of(backend, config), drop_last_axis=True)
    call = prepare(spec, {}, as_floats=[""])  # Its variables have no names.
    framework = call.framework
    is_sent = framework is NUMPY and _options.resolve(call.overrides).device is not None
    if is_sent or framework is PYOPENCL or config or _options.named_backend(backend):
        product = complete(call)
    else:
        product = framework.matmul(call.operands[0], framework.transposed(call.operands[1]))
        product = framework.cast(product, call.dtype)
    product = product[..., 0, :] if a.ndim == 1 else product
    return product[..., 0] if b.ndim == 1 else product
