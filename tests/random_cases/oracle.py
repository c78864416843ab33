"""Right values and gradients, and how far from them a result may be.

A definition is dense PyTorch code in float64, which needs no compiling. A result may be a few roundings of its largest
entry away. Where terms cancel that is too little, so it may also be a few times as far away as the definition itself
moves when its arithmetic is rounded at random.
"""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import kernfold as kf
from random_cases.draws import on_gpu

# Eighths are the same numbers in every dtype.
_EIGHTHS = np.random.default_rng(1).integers(-16, 17, 10_007).astype("float32") / 8
_ROUNDINGS = {"float16": 2, "bfloat16": 2, "float32": 16, "float64": 64}
_SHAKES = 6
_ROUNDED = "add", "sub", "rsub", "mul", "sum", "exp", "log", "tanh", "sigmoid", "logsumexp", "_log_softmax"


def epsilon(dtype):
    return float(jnp.finfo(dtype).eps)


def is_float(array):
    return not isinstance(array, kf.Quantized) and jnp.issubdtype(array.dtype, jnp.floating)


def cotangent(shape):
    return np.resize(_EIGHTHS, shape)


def tensor(array):
    array = np.asarray(array)
    array = array.astype("float64" if is_float(array) else "bool" if array.dtype == bool else "int64")
    return torch.from_numpy(array).to("cuda" if on_gpu() else "cpu")


def with_gradients(function):
    """Compile a JAX function from a dict of arrays to one of results, adding the gradient of each float array."""

    @jax.jit
    def both(arrays, eighths):
        floats = {name: array for name, array in arrays.items() if is_float(array)}
        results, pull = jax.vjp(lambda floats: function(**arrays | floats), floats)
        cotangents = {
            name: jnp.resize(eighths, each.shape).astype(each.dtype)
            if is_float(each)
            else np.zeros(each.shape, jax.dtypes.float0)
            for name, each in results.items()
        }
        return results | {f"d_{name}": each for name, each in pull(cotangents)[0].items()}

    return lambda arrays: both(arrays, _EIGHTHS)


class _RoundedAtRandom(TorchDispatchMode):
    """As a plain program in this dtype rounds: products and quotients to it, and the rest to at least float32."""

    def __init__(self, dtype, seed):
        super().__init__()
        wide = epsilon(jnp.promote_types(dtype, "float32"))
        self._sizes = dict.fromkeys(("mm", "bmm", "div"), epsilon(dtype))
        self._sizes |= dict.fromkeys(_ROUNDED, wide)
        torch.manual_seed(seed)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result, size = operation(*args, **kwargs or {}), self._sizes.get(operation.overloadpacket.__name__)
        if size and result.is_floating_point():
            return result * (1 + size * (2 * torch.rand_like(result) - 1))
        return result


def evaluate(definition, arrays, wanted):
    tensors = {name: tensor(array) for name, array in arrays.items()}
    varied = {name: each.requires_grad_() for name, each in tensors.items() if f"d_{name}" in wanted}
    results = definition(**tensors)
    if varied:
        outputs = [each for each in results.values() if each.requires_grad]
        cotangents = [tensor(cotangent(each.shape)) for each in outputs]
        gradients = torch.autograd.grad(outputs, list(varied.values()), cotangents, materialize_grads=True)
        results |= {f"d_{name}": each for name, each in zip(varied, gradients, strict=True)}
    return {name: each.numpy(force=True) for name, each in results.items()}


def shaker(definition, arrays, wanted, dtype):
    def shaken(seed):
        with _RoundedAtRandom(dtype, seed):
            return evaluate(definition, arrays, wanted)

    return shaken


def check(found, definition, arrays, dtype, computed_in=None, spoiled=None):
    """`definition` takes the arrays by name, and gives the results of `found` that are not gradients."""
    exact, shaken = evaluate(definition, arrays, found), shaker(definition, arrays, found, computed_in or dtype)
    return compare(found, exact, shaken, dtype, computed_in, spoiled)


def compare(found, exact, shaken, dtype, computed_in=None, spoiled=None):
    """The greatest error, as a share of what is allowed. `shaken(seed)` gives `exact` with random roundings.

    `spoiled` has, for some results, a mask of the entries that depend on a NaN which the definition was not given.
    """
    errors, allowed, slack = {}, {}, _ROUNDINGS[computed_in or dtype]
    for name, actual in found.items():
        own, right = np.asarray(actual), exact[name]
        assert own.shape == right.shape, f"{name} has the shape {own.shape}, and not {right.shape}"
        # A number past the range of the result's dtype rounds to infinity.
        with np.errstate(over="ignore", invalid="ignore"):
            actual = np.where(np.isinf(own) & (right.astype(own.dtype) == own), right, own.astype("float64"))
        actual = np.where((spoiled or {}).get(name, False), right, actual)
        assert not np.isnan(right).any(), f"{name} has no right value"
        wrong = (actual != right) & ~(np.isfinite(actual) & np.isfinite(right))
        assert not wrong.any(), f"{name}{np.argwhere(wrong)[0]} is {actual[wrong][0]}, and not {right[wrong][0]}"
        errors[name] = _distance(actual, right)
        least = float(jnp.finfo(dtype).smallest_normal)
        allowed[name] = _ROUNDINGS[dtype] * epsilon(dtype) * _largest(right) + least
    shares = {name: errors[name] / allowed[name] for name in found}
    for seed in range(_SHAKES):
        if max(shares.values()) <= 1:
            break
        moved = shaken(seed)
        for name in found:
            room = allowed[name] + slack * _distance(moved[name], exact[name])
            shares[name] = min(shares[name], errors[name] / room)
    faults = [
        f"{name} is off by {errors[name]:.3g}, {share:.3g} times too much"
        for name, share in shares.items()
        if share > 1
    ]
    assert not faults, "; ".join(faults)
    return max(shares.values())


def _distance(array, right):
    with np.errstate(invalid="ignore"):
        return _largest(array - right)


def _largest(array):
    sizes = np.abs(array)
    return sizes.max(initial=0, where=sizes < np.inf)


def softmax(logits, keep, axis=-1, sink=None):
    """The weights and the log of their divisor: 0 and -inf where nothing is kept."""
    logits = logits.where(keep, -torch.inf)
    sink = logits.new_tensor(-torch.inf) if sink is None else sink
    shift = logits.amax(axis, keepdim=True).maximum(sink).detach().clamp(min=-1e300)
    terms = (logits - shift).exp()
    total = terms.sum(axis, keepdim=True) + (sink - shift).exp()
    divisor = total.where(total != 0, 1)
    return terms / divisor, (shift + divisor.log()).where(total != 0, -torch.inf).squeeze(axis)


def capped(logits, softcap):
    return logits if softcap is None else softcap * (logits * (1 / softcap)).tanh()
