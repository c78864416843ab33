"""kernfold as an attention implementation of Hugging Face's transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from kernfold._attention.calls import dense
from kernfold._core.errors import UnsupportedError
from kernfold._core.torch.functions import Recorded, record

__all__ = ["register"]

# Its annotations name only JAX's arrays.
_attend: Callable[..., Any] = dense.attention
# A model that passes one of these expects a kernel of its own to read it.
_UNSUPPORTED = "indices", "block_indices", "sinks"


def register() -> None:
    """Let the models of transformers take `attn_implementation="kernfold"`.

    It covers padding, packed sequences, sliding windows, softcap, sinks and `generate`, and builds no T by T mask.
    """
    AttentionInterface.register("kernfold", _attention)
    AttentionMaskInterface.register("kernfold", _mask)


class _NoTensorError(UnsupportedError, AttributeError):
    pass


class _Mask:
    """What a model hands its layers in place of a (B, 1, T, S) tensor. With no function, it is plainly causal."""

    ndim = 4

    def __init__(self, function: Recorded | None) -> None:
        self.function = function

    def to(self, device: torch.device, *args: object, **kwargs: object) -> _Mask:
        """A model that is spread over devices moves each layer's arguments so."""
        if self.function is None or isinstance(device, torch.dtype):
            return self
        return _Mask(Recorded(self.function.text, False, [each.to(device) for each in self.function.tensors]))

    def __getattr__(self, *args: object) -> NoReturn:
        raise _NoTensorError(
            'This model reads its attention mask as a tensor, which attn_implementation="kernfold" does not build. '
            'Use "sdpa" or "eager" for it.'
        )

    __getitem__ = __add__ = __radd__ = __invert__ = __getattr__


def _mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Any = None,
    allow_is_bidirectional_skip: bool = False,
    device: torch.device | str = "cpu",
    **kwargs: object,
) -> _Mask | None:
    """Record the model's mask once for all its layers. No value is read, so the host does not wait."""
    # With a static cache, `generate` makes the mask, and the model asks again.
    if isinstance(attention_mask, _Mask):
        return attention_mask
    if attention_mask is None:
        if allow_is_bidirectional_skip and mask_function is masking_utils.bidirectional_mask_function:
            return None
        is_last = not isinstance(q_offset, Tensor) and q_offset + q_length == kv_offset + kv_length
        if is_last and mask_function is masking_utils.causal_mask_function:
            return _Mask(None)
    padding = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
    padding = None if padding is None else padding[:, kv_offset : kv_offset + kv_length].bool()

    def sees(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        allowed = mask_function(b, h, i + q_offset, j + kv_offset)
        return allowed if padding is None else allowed & padding[b, j]

    found = record("mask", sees, torch.empty(0, device=device))
    # Positions fit in 32 bits. They are copied, since a static cache advances its own in place.
    tensors = [each.to(torch.int32, copy=True) if each.dtype == torch.int64 else each for each in found.tensors]
    return _Mask(Recorded(found.text, False, tensors))


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    is_causal: bool | None = None,
    **kwargs: object,
) -> tuple[Tensor, None]:
    for name in _UNSUPPORTED:
        if kwargs.get(name) is not None:
            raise UnsupportedError(f'attn_implementation="kernfold" cannot read this model\'s {name}. Use "eager".')
    terms: dict[str, Any] = {"bias": position_bias}
    if isinstance(attention_mask, _Mask):
        terms["causal"], terms["mask"] = attention_mask.function is None, attention_mask.function
    elif attention_mask is None:
        # As for "sdpa", a single query sees the whole cache, and several are the first tokens.
        if (getattr(module, "is_causal", True) if is_causal is None else is_causal) and query.shape[2] > 1:
            terms["causal"], terms["q_offset"] = True, 0
    elif attention_mask.ndim != 4:
        raise UnsupportedError(f"The model's attention mask has shape {attention_mask.shape}. Expected (B, H, T, S).")
    elif attention_mask.dtype == torch.bool:
        terms["mask"] = attention_mask[..., : key.shape[2]]
    else:
        added = attention_mask[..., : key.shape[2]]
        terms["bias"] = added if position_bias is None else added + position_bias
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    # Models take views of the result.
    return _attend(q, k, v, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout, **terms).contiguous(), None
