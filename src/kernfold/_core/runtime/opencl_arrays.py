"""pyopencl's arrays. They stay on their device, and their events order our kernels among the user's."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.runtime import opencl
from kernfold._core.runtime.arrays import AnyArray, Arrays, NumpyArray, Target, pack
from kernfold._core.runtime.native import Launch, Program, ShapeDtype

_TYPES = {"bool": "uchar", "float16": "half", "float32": "float", "float64": "double"} | {
    f"{sign}int{bits}": sign + name
    for sign in ("", "u")
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
}
_LANES = 64
# pyopencl itself can neither copy a strided array nor convert halves. Strides are in bytes.
_CONVERT = """\
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif
__kernel void kernfold_convert(__global const char* from, __global {target}* to, long count, long start{axes}) {{
  const long at = get_global_id(0);
  if (at >= count) return;
  long rest = at;
{steps}  __global const {source}* item = (__global const {source}*)(from + start);
  {store};
}}
"""


@functools.cache
def _converter(source: str, target: str, rank: int) -> Program:
    value = "vload_half(0, item)" if source == "float16" else "*item"
    stores = {
        "float16": f"vstore_half({'' if source == 'float64' else '(float)'}{value}, at, to)",
        "bool": f"to[at] = {value} != 0",
    }
    text = _CONVERT.format(
        source=_TYPES[source],
        target=_TYPES[target],
        axes="".join(f", long length{axis}, long stride{axis}" for axis in range(rank)),
        steps="".join(f"  start += rest % length{a} * stride{a}; rest /= length{a};\n" for a in reversed(range(rank))),
        store=stores.get(target, f"to[at] = {value}"),
    )
    return opencl.OpenclProgram(text, ["kernfold_convert"])


class _Namespace:
    """pyopencl has few of NumPy's functions."""

    def zeros_like(self, array: Any) -> Any:
        return OpenclArrays().zeros((array.shape, array.dtype.name), array)

    def __getattr__(self, name: str) -> Any:
        raise UnsupportedError(
            f"This needs `{name}`, which pyopencl's arrays lack. They serve reductions and evaluate, without pruning. "
            "For anything else, pass NumPy arrays and backend='opencl'."
        )


class OpenclArrays(Arrays):
    name = "PyOpenCL"

    @property
    def namespace(self) -> Any:
        return _Namespace()

    def default_float(self) -> str:
        return "float32"  # Not every device has float64.

    def cast(self, array: Any, dtype: str) -> Any:
        return array if self.dtype(array) == dtype else self._converted(array, dtype)

    def device(self, array: Any) -> str:
        return f"{_queue(array).device.name} in context {array.context.int_ptr:#x}"

    def target(self, array: Any) -> Target:
        return Target(self.name, "opencl", opencl.ordinal_of(_queue(array).device))

    def adopt(self, array: Any, like: Any) -> Any:
        if not isinstance(array, np.ndarray):
            if array.context != like.context:
                raise ValidationError("This formula has arrays of different OpenCL contexts. Move them to one.")
            return array
        result = self.empty((array.shape, array.dtype.name), like)
        if array.size:
            with opencl.calling() as cl:
                cl.enqueue_copy(result.queue, result.data, np.ascontiguousarray(array, result.dtype))
        return result

    def to_numpy(self, array: Any) -> NumpyArray:
        with opencl.calling():
            return self.contiguous(array).get(_queue(array))

    def empty(self, shape_dtype: ShapeDtype, like: Any) -> Any:
        (shape, dtype), queue = shape_dtype, _queue(like)
        data = opencl.new_buffer(queue, math.prod(shape) * np.dtype(dtype).itemsize)
        return importlib.import_module("pyopencl.array").Array(queue, shape, dtype, data=data)

    def contiguous(self, array: Any) -> Any:
        """A kernel takes a whole buffer, so an array that starts inside one is copied too."""
        is_whole = array.flags.c_contiguous and not array.offset
        return array if is_whole else self._converted(array, self.dtype(array))

    def pointer(self, array: Any) -> int:
        if not array.size:
            return 0
        if not isinstance(array.base_data, opencl.bindings().MemoryObjectHolder):
            raise UnsupportedError("This pyopencl array lives in shared virtual memory. Allocate it in a buffer.")
        return int(array.base_data.int_ptr)

    def call_native(
        self, program: Program, launch: Launch, inputs: Sequence[Any], like: Any, target: Target, count: int
    ) -> Sequence[AnyArray]:
        return self._run(program, launch, [self.contiguous(self.adopt(array, like)) for array in inputs], like)[:count]

    def _converted(self, array: Any, dtype: str) -> Any:
        """A contiguous copy."""
        source, shape_dtype = self.dtype(array), (array.shape, dtype)
        if source not in _TYPES or dtype not in _TYPES or not array.dtype.isnative:
            raise UnsupportedError(f"OpenCL cannot convert {array.dtype} to {dtype}. Pass arrays of float32.")
        hardware = opencl.hardware(self.target(array).ordinal)
        if "float64" in (source, dtype) and not hardware.has_float64:
            raise UnsupportedError(f"{hardware.name} has no float64. Pass arrays of float32.")
        if not array.size:
            return self.empty(shape_dtype, array)
        axes = (number for axis in zip(array.shape, array.strides, strict=True) for number in axis)
        lanes = min(_LANES, hardware.max_threads)
        launch = Launch(
            (-(-array.size // lanes),), lanes, (array.size, array.offset, *axes), (False,), (shape_dtype,), ()
        )
        return self._run(_converter(source, dtype, array.ndim), launch, [array], array)[0]

    def _run(self, program: Program, launch: Launch, inputs: Sequence[Any], like: Any) -> list[Any]:
        queue, outputs = _queue(like), [self.empty(shape_dtype, like) for shape_dtype in launch.outputs]
        words = pack([self.pointer(array) for array in (*inputs, *outputs)], launch)
        with opencl.calling() as cl:
            if awaited := [event for array in inputs for event in array.events]:
                cl.enqueue_barrier(queue, wait_for=awaited)
            program.launch(launch, words, 0, queue.int_ptr)
            done = cl.enqueue_marker(queue)
            # Another queue may wait for the event, which must then have been sent to the device.
            queue.flush()
        for array in outputs:
            array.add_event(done)
        return outputs


def _queue(array: Any) -> Any:
    if array.queue is None:
        raise ValidationError("This pyopencl array has no queue. Give it one with array.with_queue(queue).")
    return array.queue
