"""A launch of a Triton, CUDA or LLVM kernel, described with no framework: `launcher(kernel, *arguments)`.

Code that builds a launch reads only the shapes of arrays, so JAX's launcher and PyTorch's can both run it. An argument
is one of these, or a tuple of arguments:

- an array, which the kernel reads through a pointer to contiguous, aligned memory;
- `Strided(array)`, which it reads in place, through a tuple of a pointer and strides;
- `Output(shape, dtype)`, a pointer to a new contiguous array, or `InPlace(array)`, to one that the kernel updates;
- an integer, such as a length, which is passed at run time and so compiles nothing anew.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from kernfold._core.runtime.arrays import numpy_dtype

# The widest load, in bytes.
ALIGNMENT = 16
_SHORT_NAMES = {"bool": "u8", "bfloat16": "bf16"}


class Shaped(Protocol):
    """All that a launch's description reads of an array."""

    @property
    def shape(self) -> tuple[Any, ...]: ...  # In a program for tensors, a length may be symbolic.
    @property
    def dtype(self) -> object: ...


Tensor = TypeVar("Tensor", bound=Shaped)


class Kernel(NamedTuple):
    """The function `name` of `source`, on a grid of one axis.

    If it executes `griddepcontrol.wait`, it is a programmatic dependent launch: it may start before the launch ahead of
    it has ended. Until that instruction it must write nothing, and read nothing that an unfinished launch writes.
    """

    source: str
    name: str
    programs: int
    warps: int
    stages: int  # It gets fewer if they do not fit in shared memory.
    registers: int | None = None  # A limit for each thread, which lets more programs share a multiprocessor.
    # It follows on the same arguments. XLA lets two launches overlap in a CUDA graph only if they are one call.
    then: Kernel | None = None
    # With this, the source is CUDA C++. Like Triton's kernels, it must end its parameters with two spare pointers.
    cuda_shared_bytes: int | None = None

    @property
    def chain(self) -> tuple[Kernel, ...]:
        return self._replace(then=None), *(self.then.chain if self.then else ())


class Stage(NamedTuple):
    """A function of a `CpuKernel`. The cores share its blocks, and take them in order. Both numbers may be lengths."""

    name: str
    blocks: Any
    work: Any  # Roughly the scalar operations in one block. A stage with little in all stays on one core.


class CpuKernel(NamedTuple):
    """A module of `codegen.llvm.source`, whose stages run one after another on the same arguments.

    Whatever the order of the arguments, its signature has their pointers, then their integers, and then the strides of
    each `Strided` array. No stride is a constant, and a pointer is aligned only to its elements.
    """

    source: str
    stages: tuple[Stage, ...]


@dataclasses.dataclass(frozen=True)
class Output:
    shape: tuple[Any, ...]
    dtype: str

    @classmethod
    def like(cls, array: Shaped) -> Output:
        return cls(tuple(array.shape), dtype_name(array))


@dataclasses.dataclass(frozen=True)
class InPlace:
    array: Shaped


@dataclasses.dataclass(frozen=True)
class Strided:
    """The kernel gets a stride, in elements, for each axis but the last, along which elements are adjacent.

    The lengths of the last `fixed_axes` axes are constants of the kernel. If the array is contiguous along those, the
    strides that follow from them are constants too. So there are two classes of layout, whatever the other lengths.
    Triton 3.6 loses those constants in a nested tuple at a loop or a branch, unless the kernel has assigned it first.
    """

    array: Shaped
    fixed_axes: int = 1
    word: int = 1  # The kernel may read this many elements as one, so they must be aligned for that.


class Launcher(Protocol[Tensor]):
    def __call__(self, kernel: Kernel, *arguments: Any) -> list[Tensor]:
        """Launch the kernel, and return the array of each `Output` and `InPlace`, in order."""


class Layout(NamedTuple):
    """An array as its framework has it in memory."""

    dtype: str
    strides: Sequence[int]
    address: int = 0  # XLA's addresses are known only at run time, and always aligned.


@dataclasses.dataclass(frozen=True)
class Parameter:
    """One parameter of a kernel. Its value is all that a compiled kernel does not depend on."""

    type: str  # As Triton spells it: "*bf16", "i32" or "constexpr".
    divisor: int = 1  # The compiler may take the address, or the integer, for a multiple of this.
    constant: int | None = None
    value: Any = dataclasses.field(default=None, compare=False)  # An integer, or the argument that it points to.

    @property
    def is_pointer(self) -> bool:
        return self.type.startswith("*")


def dtype_name(array: Shaped) -> str:
    return str(array.dtype).removeprefix("torch.")


def array_of(argument: Any) -> Any:
    return argument.array if isinstance(argument, InPlace | Strided) else argument


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    return tuple(mapped(function, each) for each in tree) if isinstance(tree, tuple) else function(tree)


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Each leaf of nested tuples, after its indices."""
    if isinstance(tree, tuple):
        for at, each in enumerate(tree):
            yield from leaves(each, (*path, at))
    else:
        yield path, tree


def parameters(arguments: tuple[Any, ...], layout_of: Callable[[Any], Layout]) -> tuple[Any, ...]:
    """The arguments as nested tuples of `Parameter`."""

    def parameter(argument: Any) -> Any:
        if isinstance(argument, int):
            return Parameter(_integer_type(argument), value=argument)
        if isinstance(argument, Output):
            return _pointer(Layout(argument.dtype, ()), argument)
        layout = layout_of(array_of(argument))
        return _with_strides(argument, layout) if isinstance(argument, Strided) else _pointer(layout, argument)

    return mapped(parameter, arguments)


def pointees(signature: tuple[Any, ...]) -> list[Any]:
    """What each pointer points to: an `Output` or an array."""
    return [array_of(each.value) for _, each in leaves(signature) if each.is_pointer]


def packed(signature: tuple[Any, ...]) -> tuple[NDArray[np.int64], list[int]]:
    """The parameters as the driver takes them, in words of 8 bytes, and the word that awaits each pointer."""
    data, places = bytearray(), []
    for each in (each for _, each in leaves(signature) if each.constant is None):
        form = "i" if each.type == "i32" else "q"
        data += bytes(-len(data) % struct.calcsize(form))
        places += [len(data) // 8] * each.is_pointer
        data += struct.pack(form, 0 if each.is_pointer else each.value)
    return np.frombuffer(data, np.int64), places


def _integer_type(greatest: int) -> str:
    return "i32" if abs(greatest) < 2**31 else "i64"


def _pointer(layout: Layout, argument: Any) -> Parameter:
    name = layout.dtype
    if name.startswith("float8"):  # Triton has few of these formats, and only on some GPUs. Kernels get the bits.
        name = "uint8"
    name = _SHORT_NAMES.get(name) or name.replace("float", "fp").replace("uint", "u").replace("int", "i")
    return Parameter(f"*{name}", math.gcd(layout.address, ALIGNMENT), value=argument)


def stride_class(shape: Sequence[int], strides: Sequence[int], fixed_axes: int, itemsize: int) -> tuple[int, str, int]:
    """All that a kernel knows of strides: the first that is a constant, and the others' type and common divisor."""
    first_fixed = len(shape) - 1 - fixed_axes
    if tuple(strides[first_fixed:]) != contiguous_strides(shape[first_fixed:]):
        first_fixed = len(shape)
    kind = _integer_type(sum(map(operator.mul, shape, strides)))
    # The width is a constant, and bounds the alignment of a contiguous array whatever its lengths are.
    return first_fixed, kind, math.gcd(ALIGNMENT // itemsize, shape[-1] if fixed_axes else 1, *strides[:-1])


def _with_strides(argument: Strided, layout: Layout) -> tuple[Parameter, ...]:
    itemsize = 1 if layout.dtype.startswith("float8") else np.dtype(numpy_dtype(layout.dtype)).itemsize
    first_fixed, kind, divisor = stride_class(argument.array.shape, layout.strides, argument.fixed_axes, itemsize)
    return _pointer(layout, argument), *(
        Parameter("constexpr", constant=stride) if axis >= first_fixed else Parameter(kind, divisor, value=stride)
        for axis, stride in enumerate(layout.strides[:-1])
    )
