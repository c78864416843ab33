"""Each operation's built-in backends, and its names in other libraries."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from kernfold._core.dispatch.op import Op
from kernfold._core.options import Backend, Platform
from kernfold._pairwise.dispatch.ops import FORMULA

# The other backends run on every platform.
PLATFORMS: Mapping[str, tuple[Platform, ...]] = {
    Backend.PALLAS: (Platform.GPU, Platform.TPU),
    Backend.TRITON: (Platform.GPU,),
    Backend.CUDA: (Platform.GPU,),
    Backend.HIP: (Platform.GPU,),
    Backend.LLVM: (Platform.CPU,),
    Backend.OPENCL: (Platform.CPU, Platform.GPU),
    Backend.SYCL: (Platform.CPU, Platform.GPU),
}

_OTHER_NAMES = {
    "attention": "flash_attention scaled_dot_product_attention blocksparse_attention ragged_decode_attention",
    "latent_attention": "flash_mla",
    "paged_attention": """
        page_attention decode_attention prefill_page_attention unified_attention chunked_prefill_paged_decode
        ragged_page_attention_v2 ragged_page_attention_v2_turboquant multi_latent_ragged_page_attention
        ragged_page_attention_v3 ragged_page_attention_v3_turboquant multi_latent_ragged_page_attention_v2
    """,
    "indexed_attention": "deepseek_attn",
    "mean_pool": "mean_pooling",
    "linear_attention": "gla lightning_attn recurrent",
    "delta_rule": "gated_delta_rule ragged_gated_delta_rule kernel_delta_attention kda",
    "selective_scan": "state_space_v1 mamba1 ssm1",
    "ssd": "state_space_v2 mamba2 ssm2",
    "grouped_matmul": "grouped_matmulv2 grouped_matmulv3",
    "linear_cross_entropy": "fused_cross_entropy",
    "linear_kl_divergence": "fused_kl_divergence",
}
ALIASES = {alias: operation for operation, names in _OTHER_NAMES.items() for alias in names.split()}


@functools.cache
def backends() -> Mapping[str, Mapping[str, Any]]:
    """The backends of each operation, and of each step that has wisdom of its own. This imports JAX."""
    from kernfold._attention.dispatch import ops as attention
    from kernfold._matmul.dispatch import ops as matmul
    from kernfold._recurrences.dispatch import ops as recurrences

    ops: dict[str, Op[Any]] = {
        **dict.fromkeys(("formula", "matmul"), FORMULA),
        **dict.fromkeys(("attention", "ring_attention", "latent_attention"), attention.DENSE),
        **attention.OPS,
        **dict.fromkeys(("indexed_attention", "native_sparse_attention"), attention.OPS["selected_attention"]),
        **recurrences.OPS,
        **matmul.OPS,
    }
    return {name: op.backends for name, op in ops.items()}
