"""The conformance suites of the model operations run from both frameworks. `through_torch.py` makes PyTorch's calls."""

import importlib.util
import os
import zlib

import pytest
from support import need

SUITES = {
    *("test_attention", "test_attention_extremes", "test_attention_masked", "test_attention_properties"),
    *("test_attention_fp8", "test_prefill_kernel"),
    *("test_paged_attention", "test_page_formats", "test_serving_kernels", "test_sparse_attention"),
    "test_latent_kernel",
    *("test_grouped_matmul", "test_quantized", "test_quantized_checkpoints", "test_product_kernels", "test_losses"),
    *("test_recurrences", "test_recurrences_extremes", "test_recurrences_gpu"),
}
# The share of their cases that runs from PyTorch. It is the same sample in every run.
SHARE = float(os.environ.get("TESTS_FROM_TORCH", 0.08))


def pytest_generate_tests(metafunc):
    if metafunc.module.__name__ in SUITES:
        metafunc.parametrize("called_from", ["jax", "torch"], ids=[pytest.HIDDEN_PARAM, "from_torch"], indirect=True)


def pytest_collection_modifyitems(config, items):
    def is_left_out(item):
        # Only JAX can interpret a Pallas kernel, or lower one with no GPU.
        is_pallas = any(word in item.name for word in ("pallas", "tpu")) and not item.get_closest_marker("gpu")
        return is_pallas or item.get_closest_marker("jax_only") or zlib.crc32(item.name.encode()) >= SHARE * 2**32

    left_out = {each for each in items if "from_torch" in each.name and each.path.stem in SUITES and is_left_out(each)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [each for each in items if each not in left_out]


@pytest.fixture(autouse=True)
def called_from(request):
    if getattr(request, "param", "jax") == "jax":
        yield
        return
    if not importlib.util.find_spec("torch"):
        need("torch")
    from through_torch import through_torch

    with through_torch("cuda:0" if request.node.get_closest_marker("gpu") else "cpu"):
        yield
