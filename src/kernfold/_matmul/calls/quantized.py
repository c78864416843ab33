"""`Quantized`: packed weights as a pytree. JAX is imported when the first is made."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec

import numpy as np

from kernfold._core import threads
from kernfold._core.dispatch.operations import OPERATIONS
from kernfold._core.errors import ValidationError
from kernfold._core.runtime.arrays import numpy_dtype
from kernfold._core.torch.entry import first_tensor, takes_tensors
from kernfold._matmul.problems.formats import FORMATS, Packed, Storage

if TYPE_CHECKING:
    import torch
    from jax import Array
    from jax.typing import ArrayLike, DTypeLike

Arguments = ParamSpec("Arguments")


def _loader(function: Callable[Arguments, Quantized]) -> Callable[Arguments, Quantized]:
    """Let a `from_` method take tensors. What depends on their values is decided after their trace."""
    traced = takes_tensors()(function)

    @functools.wraps(function)
    def load(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Quantized:
        from kernfold._matmul.calls import checkpoints

        qw = traced(*args, **kwargs)
        return Quantized(qw._storage, checkpoints.settled(qw._storage, qw._arrays))

    return load


class Quantized:
    """Weights (..., K, N) in a quantized format. `kf.quantize`, `load` and the `from_` methods make them.

    It is a pytree whose arrays have the weights' rank and leading axes, so it can be stacked, mapped, scanned over
    and sharded. What the arrays hold is private. `x @ qw` is `kf.quantized_matmul(x, qw)`. If it is made from
    PyTorch's tensors, or moved by `to`, it holds tensors.

    >>> import jax.numpy as jnp, kernfold as kf
    >>> qw = kf.quantize(jnp.ones((64, 8)), "int4", group_size=32)
    >>> qw.shape, qw.nbytes, (jnp.ones((3, 64)) @ qw).shape
    ((64, 8), 384, (3, 8))
    """

    __array_ufunc__ = None  # So NumPy leaves `x @ qw` to this class.
    # What `load` has read stays on the host until JAX needs it, since JAX would claim the GPU of a PyTorch user.
    _is_unplaced = False

    def __init__(self, storage: Storage, packed: Packed) -> None:
        if not isinstance(storage, Storage):
            raise ValidationError("Make a Quantized with kf.quantize, Quantized.load or Quantized.from_codes.")
        _register()
        self._storage, self._arrays = storage, packed

    def __reduce__(self) -> tuple[Any, ...]:
        return Quantized, (self._storage, self._arrays), {"_is_unplaced": True} if self._is_unplaced else None

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[Any, ...]]:
        """The arrays, some of which may be None, and the plain values that describe them."""
        return tuple(self._arrays), (self.format, *self._storage[1:])

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: Sequence[Any]) -> Quantized:
        """The inverse of `tree_flatten`."""
        qw = object.__new__(cls)  # torch.compile cannot trace the lock in `__init__`.
        qw._storage, qw._arrays = Storage(FORMATS[static[0]], *static[1:]), Packed(*arrays)
        return qw

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Quantized:
        """The same weights in PyTorch's tensors on this device, whatever arrays they are in now."""
        from kernfold._matmul.backends.act_order import with_sorted_codes
        from kernfold._matmul.calls import quantized_tensors

        arrays = quantized_tensors.moved(self._arrays, device, non_blocking)
        return Quantized(self._storage, with_sorted_codes(arrays, self._storage.format))

    @property
    def device(self) -> Any:
        """Where the arrays are."""
        return self._arrays.codes.device

    def __rmatmul__(self, x: Array) -> Array:
        return OPERATIONS["quantized_matmul"](x, self)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        """torch.compile never tries `__rmatmul__` after a tensor."""
        if function.__name__ in ("matmul", "__matmul__") and not kwargs and isinstance(args[1], Quantized):
            return args[1].__rmatmul__(args[0])
        return NotImplemented

    @property
    def format(self) -> str:
        """The format's name, as `quantize` takes it."""
        return self._storage.format.name

    @property
    def group_size(self) -> int:
        """The number of rows of a column that share a scale."""
        return self._storage.group_size

    @property
    def dtype(self) -> np.dtype[Any] | torch.dtype:
        """The dtype of the decoded weights, which is PyTorch's if this holds tensors."""
        if first_tensor(self._arrays) is not None:
            import torch

            return getattr(torch, self._storage.dtype)
        return np.dtype(numpy_dtype(self._storage.dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the decoded weights, (..., K, N)."""
        rows, shape = self._storage.held_by(self._arrays).rows, self._arrays.codes.shape
        return (*shape[:-2], rows, shape[-1])

    @property
    def ndim(self) -> int:
        """The length of `shape`."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes of the codes and all that goes with them."""
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in self._arrays if array is not None)

    def __repr__(self) -> str:
        try:
            held = f"shape={self.shape}"
        except (AttributeError, ValidationError):  # A pytree may hold anything, such as shardings.
            held = repr(self._arrays)
        return f"Quantized({self.format}, {held}, group_size={self.group_size}, dtype={self._storage.dtype})"

    @property
    def _packed(self) -> Packed:
        """The arrays, for JAX."""
        if self._is_unplaced:
            import jax

            from kernfold._matmul.backends.act_order import with_sorted_codes

            with jax.ensure_compile_time_eval():
                arrays = jax.tree.map(jax.numpy.asarray, self._arrays)
                self._arrays, self._is_unplaced = with_sorted_codes(arrays, self._storage.format), False
        return self._arrays

    def _local(self) -> tuple[Storage, Packed]:
        return self._storage.held_by(self._packed), self._packed

    @staticmethod
    @_loader
    def from_codes(
        codes: ArrayLike,
        scales: ArrayLike,
        zeros: ArrayLike | None = None,
        *,
        format: str,
        group_size: int | None = None,
        tensor_scale: ArrayLike | None = None,
        group_index: ArrayLike | None = None,
        dtype: DTypeLike = "float32",
    ) -> Quantized:
        """Pack one unsigned code for each weight, (..., K, N), with scales (..., groups, N). Nothing is rounded again.

        Integer formats need `zeros`, which broadcast to the scales. nv formats may have a `tensor_scale` for each
        matrix, which multiplies. compressed-tensors' `weight_global_scale` divides, so pass its inverse.
        `group_index` (..., K) gives each row's group, if groups are not runs of `group_size` rows. `dtype` is that of
        the decoded weights.

        >>> import kernfold as kf
        >>> kf.dequantize(kf.Quantized.from_codes([[9], [6]], [[0.5]], 8, format="int4")).tolist()
        [[0.5], [-1.0]]
        """
        from kernfold._matmul.calls import checkpoints

        parts = checkpoints.from_codes(codes, scales, zeros, format, group_size, tensor_scale, group_index, dtype)
        return Quantized(*parts)

    @staticmethod
    @_loader
    def from_gptq(
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        g_idx: ArrayLike | None = None,
        *,
        bits: int = 4,
        group_size: int | None = None,
        checkpoint_format: str = "gptq",
        dtype: DTypeLike = "float32",
    ) -> Quantized:
        """Read a GPTQ layer: int32 qweight (K · bits / 32, N) and qzeros (groups, N · bits / 32), scales (groups, N).

        `bits` is 2, 3, 4 or 8, and `g_idx` (K,) gives each row's group under act-order. The `checkpoint_format` "gptq"
        stores zero points less one, and "gptq_v2" stores them as they are.
        """
        from kernfold._matmul.calls import checkpoints

        parts = checkpoints.gptq_codes(qweight, qzeros, scales, bits, checkpoint_format)
        size = checkpoints.without_minus_one(group_size)
        return Quantized.from_codes(*parts, format=f"int{int(bits)}", group_size=size, group_index=g_idx, dtype=dtype)

    @staticmethod
    @_loader
    def from_awq(
        qweight: ArrayLike,
        qzeros: ArrayLike,
        scales: ArrayLike,
        *,
        group_size: int | None = None,
        dtype: DTypeLike = "float32",
    ) -> Quantized:
        """Read a 4-bit AWQ GEMM layer: int32 qweight (K, N / 8) and qzeros (groups, N / 8), and scales (groups, N)."""
        from kernfold._matmul.calls import checkpoints

        parts, size = checkpoints.awq_codes(qweight, qzeros, scales), checkpoints.without_minus_one(group_size)
        return Quantized.from_codes(*parts, format="int4", group_size=size, dtype=dtype)

    @staticmethod
    @_loader
    def from_mxfp4(blocks: ArrayLike, scales: ArrayLike, *, dtype: DTypeLike = "float32") -> Quantized:
        """Read weights (..., K, N) from gpt-oss's uint8 blocks (..., N, K / 32, 16) and scales (..., N, K / 32)."""
        from kernfold._matmul.calls import checkpoints

        return Quantized.from_codes(*checkpoints.mxfp4_codes(blocks, scales), format="mxfp4", dtype=dtype)

    @staticmethod
    @_loader
    def from_block_fp8(
        weight: ArrayLike, scale_inv: ArrayLike, *, block: tuple[int, int] = (128, 128), dtype: DTypeLike = "float32"
    ) -> Quantized:
        """Read fp8 weights (..., K, N) from DeepSeek's layout: e4m3fn `weight` (..., N, K), and `scale_inv`.

        That has one multiplier for each `block` of `weight`. The blocks at the edges may be partial.
        """
        from kernfold._matmul.calls import checkpoints

        codes, scales, size = checkpoints.block_fp8_codes(weight, scale_inv, block)
        return Quantized.from_codes(codes, scales, format="fp8", group_size=size, dtype=dtype)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, at exactly this path. If that fails, a file that was there stays as it was."""
        from kernfold._matmul.calls import quantized_file

        quantized_file.save(self._storage.held_by(self._arrays), self._arrays, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Quantized:
        """Read what `save` wrote, in this or an earlier release. For PyTorch, follow it with `to`."""
        from kernfold._matmul.calls import quantized_file

        qw = Quantized(*quantized_file.load(path))
        qw._is_unplaced = True
        return qw


@threads.once
def _register() -> None:
    from jax import tree_util

    keys = [tree_util.GetAttrKey(name) for name in Packed._fields]
    tree_util.register_pytree_with_keys(
        Quantized,
        lambda qw: (list(zip(keys, qw._packed, strict=True)), qw._storage),
        lambda storage, arrays: Quantized(storage, Packed(*arrays)),
        lambda qw: (qw._packed, qw._storage),
    )
