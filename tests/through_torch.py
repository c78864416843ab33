"""A test that is written for JAX, with every call of a model operation made on tensors instead.

Arrays become tensors, `score` and `mask` become functions of tensors, and a gradient comes from PyTorch's autograd.
Under `jit`, a callback makes the call. What JAX traces then follows the rules for a GPU's tensors: nothing checks it.
"""

import contextlib
import functools
import sys
import threading
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.custom_derivatives import SymbolicZero
from torch_support import array_of, tensor_of

from kernfold._core import options
from kernfold._core.torch import cache, calls, entry, printer
from kernfold._core.torch.printer import Printer
from kernfold._core.torch.program import printed

# JAX keys its caches on this, so a function that another test has traced is traced again.
_framework = jax.make_user_context("jax")
_thread, _patching = threading.local(), threading.Lock()


@contextlib.contextmanager
def through_torch(device):
    run, first_tensor, checked = calls.run, entry.first_tensor, cache.Found.checked

    def is_diverted():
        return not getattr(_thread, "is_inside", False)

    def has_tensor(values):
        is_entry = sys._getframe(1).f_globals is vars(entry)
        return (is_entry and is_diverted()) or first_tensor(values)

    def diverted(traits, given):
        if not is_diverted():
            return run(traits, given)
        with _inside():
            return _Call(traits.function, functools.partial(run, traits), given, torch.device(device)).result()

    def checked_unless_traced(found, tensors):
        return found.program if getattr(_thread, "is_traced", False) else checked(found, tensors)

    with (
        _framework("torch"),
        mock.patch.object(cache.Found, "checked", checked_unless_traced),
        mock.patch.object(entry, "first_tensor", has_tensor),
        mock.patch.object(calls, "run", diverted),
    ):
        yield


@contextlib.contextmanager
def _inside():
    was, _thread.is_inside = getattr(_thread, "is_inside", False), True
    try:
        yield
    finally:
        _thread.is_inside = was


@jax.tree_util.register_pytree_node_class
class _Closure:
    """`score` or `mask`, with the arrays that it closes over as its leaves."""

    def __init__(self, closed, arrays):
        self.closed, self.arrays = closed, arrays

    @classmethod
    def of(cls, function, *examples):
        closed = jax.make_jaxpr(function)(*examples)
        types = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in closed.consts]
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(types, *examples)
        return cls(opened, list(closed.consts))

    def tree_flatten(self):
        return self.arrays, self.closed

    @classmethod
    def tree_unflatten(cls, closed, arrays):
        return cls(closed, arrays)

    def __call__(self, *arguments):
        return jax.core.eval_jaxpr(self.closed.jaxpr, self.closed.consts, *self.arrays, *arguments)[0]

    def of_tensors(self, device):
        # It must have only PyTorch's own operations, and none in place.
        with (
            _patching,
            mock.patch.dict(printer._RULES, dynamic_slice=_lookup),
            mock.patch.multiple(Printer, is_on_host=False, is_spare=lambda *_: False),
            mock.patch("kernfold._core.torch.program.can_fuse", lambda _: False),
        ):
            program = printed(self.closed, device, views=[0])
        return lambda *arguments: program(*self.arrays, *arguments)[0]


def _lookup(p, eqn, table, *starts, otherwise=printer._RULES["dynamic_slice"]):
    """One entry of a table is read in one step, as a user would write it."""
    if set(eqn.params["slice_sizes"]) != {1}:
        return otherwise(p, eqn, table, *starts)
    index = ", ".join(f"{p.tensor(start)}.clamp(0, {n - 1})" for start, n in zip(starts, table.shape, strict=True))
    return p.emit(f"{p.tensor(table)}[{index}].reshape({(1,) * len(starts)})", eqn.outvars[0].aval)


class _Call:
    def __init__(self, on_arrays, on_tensors, given, device):
        self._on_arrays, self._on_tensors, self._device = on_arrays, on_tensors, device
        self._overrides, self._is_wide = options.active(), jax.enable_x64.value
        logit = np.zeros((), "float64" if getattr(given.get("q"), "dtype", None) == "float64" else "float32")
        for name, examples in (("score", [logit]), ("mask", [])):
            if callable(given.get(name)):
                # A function that JAX cannot trace is left for PyTorch's side to refuse.
                with contextlib.suppress(TypeError):
                    given[name] = _Closure.of(given[name], *examples, *[np.int32(0)] * 4)
        self._order = list(given)
        leaves, self._tree = jax.tree.flatten(given)
        self._leaves = [jax.random.key_data(each) if _is_key(each) else each for each in leaves]
        self._traced = [at for at, each in enumerate(self._leaves) if isinstance(each, jax.core.Tracer)]

    def result(self):
        if not any(isinstance(each, np.ndarray | jax.Array) for each in self._leaves):
            return self._on_arrays(**self._given(self._leaves))
        if not self._traced:
            return jax.tree.map(lambda each: jnp.asarray(array_of(each)), self._run(self._tensors([])))
        traced = [jnp.copy(self._leaves[at]) for at in self._traced]
        types = jax.eval_shape(lambda *arrays: self._on_arrays(**self._given(self._with(arrays))), *traced)

        @jax.custom_vjp
        def call(*arrays):
            return _callback(self._forward, types, *arrays)

        def forward(*primals):
            arrays = [each.value for each in primals]
            return call(*arrays), [
                (x, None) if p.perturbed else (None, x) for x, p in zip(arrays, primals, strict=True)
            ]

        def backward(saved, cotangents):
            moving = [at for at, (array, _) in enumerate(saved) if array is not None and _is_float(array)]
            arrays, cotangents = jax.tree.leaves(saved), jax.tree.leaves(cotangents)
            used = {at: x for at, x in enumerate(cotangents) if not isinstance(x, SymbolicZero) and _is_float(x)}
            likes = {at: jax.ShapeDtypeStruct(arrays[at].shape, arrays[at].dtype) for at in moving}
            found = _callback(functools.partial(self._backward, moving), likes, arrays, used)
            return tuple(map(found.get, range(len(arrays))))

        call.defvjp(forward, backward, symbolic_zeros=True)
        return call(*traced)

    def _with(self, arrays):
        own = dict(zip(self._traced, arrays, strict=True))
        return [own.get(at, each) for at, each in enumerate(self._leaves)]

    def _given(self, leaves):
        given = jax.tree.unflatten(self._tree, leaves)
        return {name: given[name] for name in self._order}

    def _tensors(self, arrays):
        def tensor(array):
            is_narrowed = array.dtype == "float64" and not self._is_wide
            return tensor_of(np.asarray(array, "float32" if is_narrowed else None), self._device)

        return [tensor(each) if isinstance(each, np.ndarray | jax.Array) else each for each in self._with(arrays)]

    def _run(self, leaves):
        given = self._given(leaves)
        given |= {name: each.of_tensors(self._device) for name, each in given.items() if isinstance(each, _Closure)}
        # Callbacks run in several threads at once, so a patch made here could outlive them.
        _thread.is_traced = bool(self._traced)
        with _inside(), options.exactly(self._overrides):
            return self._on_tensors(given)

    def _forward(self, *arrays):
        return jax.tree.map(array_of, self._run(self._tensors(arrays)))

    def _backward(self, moving, arrays, cotangents):
        leaves = self._tensors(arrays)
        inputs = [leaves[self._traced[at]].requires_grad_() for at in moving]
        # A pool is written in place, which a leaf cannot be.
        results = jax.tree.leaves(self._run([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves]))
        used = [at for at in cotangents if results[at].requires_grad]
        weights = [tensor_of(cotangents[at], self._device) for at in used]
        with _inside():
            found = torch.autograd.grad([results[at] for at in used], inputs, weights, materialize_grads=True)
        return dict(zip(moving, map(array_of, found), strict=True))


def _callback(function, types, *arrays):
    return jax.pure_callback(function, types, *arrays, vmap_method="sequential")


def _is_key(value):
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def _is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)
