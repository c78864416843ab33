"""Running a Pallas kernel in its interpreter, from inside any program."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from kernfold._core.runtime import xla_ffi
from kernfold._core.runtime.arrays import NumpyArray
from kernfold._core.runtime.native import host_memory

# The interpreters keep their state in globals, so they run one kernel at a time.
_lock = threading.Lock()
_numbers = itertools.count()


def interpreted(call: Callable[..., Any], results: Any, *arrays: Any) -> Any:
    """`call(*arrays)`, in a program of its own: the interpreters have effects, which a staged call cannot declare."""
    (operands, tree), (outputs, result_tree) = jax.tree.flatten(arrays), jax.tree.flatten(results)
    likes, jitted = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in (*operands, *outputs)], jax.jit(call)
    count = len(operands)

    def run(addresses: Sequence[int]) -> None:
        views = list(map(_view, addresses, likes))
        with _lock, jax.default_device(jax.local_devices(backend="cpu")[0]):
            found = jitted(*jax.tree.unflatten(tree, [view.copy() for view in views[:count]]))
            for view, result in zip(views[count:], jax.tree.leaves(found), strict=True):
                view[...] = result

    program, places = xla_ffi.Callback(f"Pallas {next(_numbers)}", run, len(likes)), range(len(likes))
    return jax.tree.unflatten(result_tree, xla_ffi.run(program, [(1, 1)], places, places, operands, likes[count:], {}))


def _view(address: int, like: jax.ShapeDtypeStruct) -> NumpyArray:
    return np.frombuffer(host_memory(address, like.size * like.dtype.itemsize), like.dtype).reshape(like.shape)
