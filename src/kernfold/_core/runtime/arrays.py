"""What kernfold needs from each kind of array, and how each kind reaches each kind of kernel."""

from __future__ import annotations

import functools
import math
import struct
import typing
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from kernfold._core.runtime.native import Launch, Program, ShapeDtype

NumpyArray = npt.NDArray[Any]
Names = tuple[Any, ...]  # of mesh axes


class AnyArray(Protocol):
    """What the arrays of NumPy, JAX, PyTorch, CuPy and PyOpenCL share. The rest goes through `Arrays`."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def dtype(self) -> Any: ...
    @property
    def T(self) -> Any: ...  # noqa: N802
    def __len__(self) -> int: ...
    def __getitem__(self, key: Any, /) -> Any: ...
    def reshape(self, *args: Any, **kwargs: Any) -> Any: ...
    def sum(self, *args: Any, **kwargs: Any) -> Any: ...
    def swapaxes(self, first: int, second: int, /) -> Any: ...
    def clip(self, *args: Any, **kwargs: Any) -> Any: ...
    def max(self) -> Any: ...
    def any(self) -> Any: ...
    def __add__(self, other: Any, /) -> Any: ...
    def __sub__(self, other: Any, /) -> Any: ...
    def __mul__(self, other: Any, /) -> Any: ...
    def __rmul__(self, other: Any, /) -> Any: ...
    def __truediv__(self, other: Any, /) -> Any: ...
    def __rtruediv__(self, other: Any, /) -> Any: ...
    def __pow__(self, other: Any, /) -> Any: ...
    def __neg__(self) -> Any: ...
    def __abs__(self) -> Any: ...
    def __eq__(self, other: Any, /) -> Any: ...
    def __lt__(self, other: Any, /) -> Any: ...
    def __le__(self, other: Any, /) -> Any: ...
    def __gt__(self, other: Any, /) -> Any: ...
    def __and__(self, other: Any, /) -> Any: ...
    def __or__(self, other: Any, /) -> Any: ...
    def __invert__(self) -> Any: ...


# What a public call accepts. Its results are of its arguments' library, which no annotation can say.
ArrayLike = AnyArray | npt.ArrayLike
Function = Callable[..., Sequence[Any]]
# One library's arrays. Only Python 3.13 has defaults for type variables.
if TYPE_CHECKING:
    import typing_extensions

    Own = typing_extensions.TypeVar("Own", bound=AnyArray, default=Any)
else:
    Own = TypeVar("Own")


class Target(NamedTuple):
    """Where a call's operands are."""

    framework: str
    platform: str  # "cpu", "cuda", "rocm", "opencl", "tpu", ...
    # Among a backend's devices, the one that holds them or, for operands on the CPU, to which they could be copied.
    ordinal: int = 0
    # The program is being saved, so it cannot refer to code that lives in this process.
    exported: bool = False


class Arrays(Generic[Own]):
    """NumPy's arrays. A subclass replaces what its library does differently, and takes that library's arrays."""

    name = "NumPy"
    index_dtype = "int64"

    @property
    def namespace(self) -> Any:
        """The module that has NumPy's functions for these arrays."""
        return np

    def can_branch(self, like: Any) -> bool:
        """Whether `cond` follows its condition."""
        return True

    def cond(self, condition: AnyArray, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if condition else if_false()

    def scan(self, step: Callable[[Any, Any], tuple[Any, Sequence[AnyArray]]], state: Any, count: int) -> Any:
        """Run `step(state, turn)`, which gives a state and arrays. Return the last state and the arrays, stacked."""
        outputs = []
        for turn in range(count):
            state, output = step(state, turn)
            outputs.append(output)
        return state, [self.namespace.stack(each) for each in zip(*outputs, strict=True)]

    def arange(self, length: int, like: Any) -> AnyArray:
        """The first int32 numbers, made on the device of `like`."""
        return self.namespace.arange(length, dtype="int32")

    def stable_argsort(self, array: Any) -> AnyArray:
        """Sort along the last axis."""
        return self.namespace.argsort(array, axis=-1, kind="stable")

    def least_places(self, matrix: Any, k: int) -> AnyArray:
        """The first k columns of `stable_argsort`, for a matrix with no NaN."""
        return self.stable_argsort(matrix)[:, :k]

    def take(self, array: Any, positions: Any) -> AnyArray:
        """The rows of an array (n, D) at these positions, which are in bounds: (*positions.shape, D)."""
        return array[positions]

    def sum_at(self, values: Any, positions: Any, length: int, platform: str) -> AnyArray:
        """Add the rows of values (n, D) into (length, D), in an order that is the same in every run."""
        totals = self.namespace.zeros((length, values.shape[1]), values.dtype)
        self.namespace.add.at(totals, positions, values)
        return totals

    def default_float(self) -> str:
        return "float64"

    def widest_int(self) -> str:
        return "int64"

    def dtype(self, array: Own) -> str:
        return _dtype_name(array.dtype)

    def cast(self, array: Own, dtype: str) -> AnyArray:
        with np.errstate(over="ignore"):
            return typing.cast(NumpyArray, array).astype(numpy_dtype(dtype), copy=False)

    def device(self, array: Own) -> str:
        """A name that differs between devices whose arrays cannot meet in one call."""
        return "cpu"

    def target(self, array: Own) -> Target:
        return Target(self.name, "cpu")

    def adopt(self, array: AnyArray, like: Own) -> AnyArray:
        """A NumPy array, or one of this kind, on the device of `like`."""
        return array

    def to_numpy(self, array: Own) -> NumpyArray:
        return typing.cast(NumpyArray, array)

    def empty(self, shape_dtype: ShapeDtype, like: Own) -> AnyArray:
        return np.empty(*shape_dtype)

    def zeros(self, shape_dtype: ShapeDtype, like: Own) -> AnyArray:
        return self.adopt(np.zeros(*shape_dtype), like)

    def contiguous(self, array: Own) -> AnyArray:
        own = typing.cast(NumpyArray, array)
        return own if own.flags.c_contiguous and own.flags.aligned else own.copy()

    def pointer(self, array: Own) -> int:
        return int(typing.cast(NumpyArray, array).ctypes.data)

    def stream(self, ordinal: int) -> int:
        return 0

    def call_numpy(
        self, function: Function, operands: Sequence[Own], results: Sequence[ShapeDtype]
    ) -> Sequence[AnyArray]:
        """Run a function of NumPy arrays. The first operand is always of this kind, and the others may be NumPy's."""
        arrays = (array if isinstance(array, np.ndarray) else self.to_numpy(array) for array in operands)
        return [self.adopt(result, operands[0]) for result in function(*arrays)]

    def call_jax(
        self, function: Function, operands: Sequence[Own], results: Sequence[ShapeDtype]
    ) -> Sequence[AnyArray]:
        """Run a jitted function."""
        import jax

        def on_host(*arrays: AnyArray) -> Sequence[AnyArray]:
            with jax.enable_x64(True), jax.core.eval_context():
                return [np.array(result) for result in function(*arrays)]

        return self.call_numpy(on_host, operands, results)

    def call_native(
        self, program: Program, launch: Launch, inputs: Sequence[AnyArray], like: Own, target: Target, count: int
    ) -> Sequence[AnyArray]:
        """Run a compiled program, and return its first `count` outputs."""
        ready: list[Any] = [
            array if inline else self.contiguous(typing.cast(Own, self.adopt(array, like)))
            for array, inline in zip(inputs, launch.inline, strict=True)
        ]
        if program.platform != target.platform:
            return self._call_on_copies(program, launch, ready, like, target.ordinal, count)
        outputs: list[Any] = [self.empty(shape_dtype, like) for shape_dtype in launch.outputs]
        arguments = [each if inline else self.pointer(each) for each, inline in zip(ready, launch.inline, strict=True)]
        words = pack([*arguments, *map(self.pointer, outputs)], launch)
        program.launch(launch, words, target.ordinal, 0 if target.platform == "cpu" else self.stream(target.ordinal))
        return outputs[:count]

    def _call_on_copies(
        self, program: Program, launch: Launch, inputs: Sequence[Any], like: Own, ordinal: int, count: int
    ) -> Sequence[AnyArray]:
        sizes = [array.nbytes for array in inputs]
        sizes += [math.prod(shape) * np.dtype(dtype).itemsize for shape, dtype in launch.outputs]
        results: list[Any] = [self.empty(shape_dtype, like) for shape_dtype in launch.outputs[:count]]
        with program.staging(ordinal, sizes) as staging:
            arguments: list[int | NumpyArray] = list(staging.buffers)
            for at, (array, inline) in enumerate(zip(inputs, launch.inline, strict=True)):
                if inline:
                    arguments[at] = array
                elif array.nbytes:
                    staging.upload(staging.buffers[at], self.pointer(array), array.nbytes)
            program.launch(launch, pack(arguments, launch), ordinal, 0)
            for result, pointer in zip(results, staging.buffers[len(inputs) :], strict=False):
                staging.download(self.pointer(result), pointer, result.nbytes)
        return results


def pack(arguments: Sequence[int | NumpyArray], launch: Launch) -> bytes:
    """Pointers, inline arrays and sizes, each padded to whole words."""
    words = [struct.pack("Q", a) if isinstance(a, int) else a.tobytes() + bytes(-a.nbytes % 8) for a in arguments]
    return b"".join(words) + struct.pack(f"{len(launch.sizes)}q", *launch.sizes)


def transposed_view(array: Any) -> Any:
    """Exchange the last two axes. PyOpenCL's arrays have no `swapaxes`."""
    return array.transpose((*range(array.ndim - 2), array.ndim - 1, array.ndim - 2))


@functools.cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy builds this string anew each time, which takes microseconds.


def numpy_dtype(name: str) -> Any:
    if name != "bfloat16":
        return name
    import ml_dtypes

    return ml_dtypes.bfloat16


class CupyArrays(Arrays):
    name = "CuPy"

    @functools.cached_property
    def namespace(self) -> Any:
        import cupy

        return cupy

    def cast(self, array: Any, dtype: str) -> AnyArray:
        with array.device:
            return super().cast(array, dtype)

    def device(self, array: Any) -> str:
        return f"cuda:{array.device.id}"

    def target(self, array: Any) -> Target:
        return Target(self.name, "rocm" if self.namespace.cuda.runtime.is_hip else "cuda", array.device.id)

    def adopt(self, array: Any, like: Any) -> AnyArray:
        if not isinstance(array, np.ndarray):
            return array
        with like.device:
            return self.namespace.asarray(array)

    def to_numpy(self, array: Any) -> NumpyArray:
        return array.get()

    def empty(self, shape_dtype: ShapeDtype, like: Any) -> AnyArray:
        with like.device:
            return self.namespace.empty(*shape_dtype)

    def contiguous(self, array: Any) -> AnyArray:
        return array if array.flags.c_contiguous else array.copy()

    def pointer(self, array: Any) -> int:
        return int(array.data.ptr)

    def stream(self, ordinal: int) -> int:
        return int(self.namespace.cuda.get_current_stream(ordinal).ptr)
