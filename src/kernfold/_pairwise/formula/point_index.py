"""`PointIndex`: points, and the BVH over them that pruning would otherwise build in each call."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from kernfold._core import threads
from kernfold._core.errors import ValidationError
from kernfold._core.options import FLOAT_DTYPES, is_torch_compiling
from kernfold._core.runtime.arrays import AnyArray, ArrayLike
from kernfold._pairwise.backends.far_tree import kept_tables
from kernfold._pairwise.formula.tape import Indexed, Variable
from kernfold._pairwise.frameworks.base import NUMPY
from kernfold._pairwise.problems.pruning import MAX_COORDINATES, MIN_COLUMNS


class PointIndex(Indexed):
    """Points that are searched many times. `kf.Vj(index)` means `kf.Vj(points)`, but sorts and bounds them only once.

    Other arrays, and returned indices, stay in the points' own order. The index is a snapshot, so later changes to
    `points` do not reach it. It is a constant with no gradient, and a pytree.

    Parameters
    ----------
    points : array (..., N, D) or (N,)
        An array of any framework, whose leading axes are a batch. The index stays on its device.

    Examples
    --------
    >>> import kernfold as kf
    >>> index = kf.PointIndex([[0.0, 0.0], [3.0, 0.0], [1.0, 1.0]])
    >>> kf.sqdist(kf.Vi([[2.5, 0.0]]), kf.Vj(index)).argkmin(2).tolist()
    [[1, 2]]
    """

    def __init__(self, points: ArrayLike | PointIndex) -> None:
        if isinstance(points, str) or hasattr(points, "_term"):
            raise ValidationError(f"PointIndex got a {type(points).__name__}. Expected an array (..., N, D) of points.")
        variable = Variable(points, "j", label="The array given to PointIndex")
        framework = variable.framework
        if variable.foreign:
            # Like the list itself, it follows the formula's other arrays.
            self._hold(np.array(variable.source), _bvh(variable), True)
            return
        source: Any = framework.detach(variable.source)
        self._hold(source.clone() if framework.name == "PyTorch" else source.copy(), _bvh(variable), False)

    def _hold(self, points: Any, bvh: Sequence[Any], is_foreign: bool) -> PointIndex:
        self._points, self._bvh, self._is_foreign = points, tuple(bvh), is_foreign
        if not is_torch_compiling():
            for library, register in (("jax", _register_with_jax), ("torch", _register_with_torch)):
                if library in sys.modules:
                    register()
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_parts, (self._is_foreign, (self._points, *self._bvh))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the points."""
        return tuple(self._points.shape)

    @property
    def ndim(self) -> int:
        """The number of the points' axes."""
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        """The dtype of the points."""
        return self._points.dtype

    def __repr__(self) -> str:
        return f"<PointIndex of shape {getattr(self._points, 'shape', '?')}>"


def _bvh(variable: Variable) -> list[AnyArray]:
    """The arrays of a `KeptBvh`, and then a far field's tree if the points can have one.

    There are none if no call would read them, or the host cannot read the points.
    """
    framework, points = variable.framework, variable.array
    is_searched = variable.dim <= MAX_COORDINATES and variable.shape[-2] >= MIN_COLUMNS and 0 not in variable.shape
    if not is_searched or variable.dtype not in FLOAT_DTYPES or is_torch_compiling() or framework.name == "PyOpenCL":
        return []
    if not framework.is_readable(variable.source):
        return []
    if framework.name == "JAX":
        # Under jit, even an operation on concrete arrays would give a tracer.
        points = np.asarray(variable.source).reshape(variable.shape)
    else:
        points = framework.to_numpy(framework.cast(points, "float32") if variable.dtype == "bfloat16" else points)
    tables = kept_tables(NUMPY.cast(points, "float64" if variable.dtype == "float64" else "float32"))
    return [framework.placed(table, variable.source) for table in tables]


def _from_parts(is_foreign: bool, arrays: Sequence[Any]) -> PointIndex:
    points, *bvh = arrays
    return PointIndex.__new__(PointIndex)._hold(points, bvh, is_foreign)


@threads.once
def _register_with_jax() -> None:
    import jax

    jax.tree_util.register_pytree_node(PointIndex, lambda it: ((it._points, *it._bvh), it._is_foreign), _from_parts)


@threads.once
def _register_with_torch() -> None:
    from torch.utils import _pytree

    def unflatten(parts: Iterable[Any], is_foreign: bool) -> PointIndex:
        points, bvh = parts
        return _from_parts(is_foreign, (points, *bvh))

    names = ("_points", "_bvh")
    _pytree.register_pytree_node(
        PointIndex,
        lambda index: ([getattr(index, name) for name in names], index._is_foreign),
        unflatten,
        serialized_type_name="kernfold.PointIndex",
        flatten_with_keys_fn=lambda index: (
            [(_pytree.GetAttrKey(name), getattr(index, name)) for name in names],
            index._is_foreign,
        ),
    )
