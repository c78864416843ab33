"""Arrays as tensors and back, in any dtype."""

import numpy as np
import torch


def tensor_of(array, device="cpu"):
    array = np.array(array, order="C")
    bits = torch.from_numpy(array.view(f"int{8 * array.itemsize}"))
    return bits.to(device).view(getattr(torch, array.dtype.name)).detach()


def array_of(tensor):
    bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy()
    return bits.copy().view(str(tensor.dtype).removeprefix("torch."))
