"""Running a function of formulas, and its gradients, in a drawn framework."""

import copy
import importlib.util
import pickle

import jax
import torch
from support import Setup, host

import kernfold as kf
from random_cases import oracle
from random_cases.draws import on_gpu

_COPIES = {"deepcopy": copy.deepcopy, "pickle": lambda value: pickle.loads(pickle.dumps(value))}


class Framework:
    """`function` takes arrays by name, and gives a dict of results. Only "out" is differentiated."""

    def __init__(self, draw, function, dtype, names=(*["torch"] * 12, "jax", "jax", "numpy", "numpy", "cupy")):
        name = draw.one(None, *names)
        if name == "cupy" and not (on_gpu() and importlib.util.find_spec("cupy") and dtype != "bfloat16"):
            name = "numpy"
        backend = draw.one(None, *["cuda" if on_gpu() else "llvm"] * 3, *["xla"] * (name == "jax"))
        self.setup = Setup(draw.note("framework", name), draw.note("backend", backend))
        self._function, self._dtype, self._under_jax = function, dtype, oracle.with_gradients(function)
        # Under JAX new lengths compile again, so a program has two sets of them.
        self._seeds = draw.rng.integers(2**30, size=2).tolist() if name == "jax" else None
        # Tracers cannot be pickled, and a tensor's copy would take its gradient, so copies are not differentiated.
        self._copy = draw.one("copy", *_COPIES) if draw.chance(None, 0.1 if name in ("torch", "jax") else 0.6) else None

    def copied(self, value):
        return _COPIES[self._copy](value) if self._copy else value

    def for_lengths(self, draw):
        return type(draw)(draw.one(None, *self._seeds), draw.notes) if self._seeds else draw

    def run(self, draw, arrays, **options):
        options = options | {"prune": None} if self.setup.backend == "xla" else options
        with kf.options(backend=self.setup.backend, **options), self.setup.allowing(self._dtype):
            return self._results(draw, arrays)

    def _results(self, draw, arrays):
        if self.setup.framework == "jax" and not self._copy:
            return jax.device_get(self._under_jax(arrays))
        given = {name: self.setup.array(array) for name, array in arrays.items()}
        if draw.chance("column-major", 0.3):
            given["x"] = self.setup.array(arrays["x"].swapaxes(-1, -2).copy()).swapaxes(-1, -2)
        if self.setup.framework != "torch" or self._copy:
            return {name: host(each) for name, each in self._function(**given).items()}
        return {name: host(each) for name, each in with_torch_gradients(self._function, given).items()}


def with_torch_gradients(function, tensors):
    varied = {name: each.requires_grad_() for name, each in tensors.items() if each.is_floating_point()}
    results = function(**tensors)
    cotangent = torch.from_numpy(oracle.cotangent(results["out"].shape)).to(results["out"])
    gradients = torch.autograd.grad(results["out"], list(varied.values()), cotangent, materialize_grads=True)
    return results | {f"d_{name}": each for name, each in zip(varied, gradients, strict=True)}
