"""Arrays as tensors and back, in any dtype, and functions of arrays on tensors."""

import jax
import numpy as np
import torch

from kernfold._core.runtime.devices import TensorDevice, tracing_for
from kernfold._core.torch.program import printed


def tensor_of(array, device="cpu"):
    array = np.array(array, order="C")
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.to(device).view(getattr(torch, array.dtype.name)).detach()


def array_of(tensor):
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
    return bits.copy().view(str(tensor.dtype).removeprefix("torch."))


def replayed(function, *tensors):
    """A function of JAX arrays, which may launch kernels, on pytrees of tensors."""
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, str(x.dtype).removeprefix("torch.")), tensors)
    leaves = jax.tree.leaves(tensors)
    with tracing_for(TensorDevice(leaves[0].device.type)):
        traced, results = jax.make_jaxpr(function, return_shape=True)(*types)
    return jax.tree.unflatten(jax.tree.structure(results), printed(traced, leaves[0].device)(*leaves))


class Calls(torch.utils._python_dispatch.TorchDispatchMode):
    """The operations that PyTorch runs, and the bytes that they allocate."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.names.append(function.overloadpacket.__name__)
        if isinstance(result, torch.Tensor) and function._schema.returns[0].alias_info is None:
            self.bytes += result.nbytes
        return result
