"""Pages and pools of states in tensors are written in place, with no copy of them."""

import jax
import numpy as np
import pytest
from recurrence_support import inputs, ours
from support import assert_close, need, normal, quick_jit

import kernfold as kf

torch = pytest.importorskip("torch")

from torch_support import Calls, array_of, tensor_of  # noqa: E402

from kernfold._core.torch import calls  # noqa: E402

SLOW = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
BATCH = {"page_table": np.int32([[7, 2], [900, 4]]), "kv_lengths": np.int32([6, 2]), "q_starts": np.int32([0, 3, 4])}


@pytest.fixture(params=DEVICES)
def in_place(request, monkeypatch, on_the_cpu):
    """Check that a function gives on tensors what it gives on arrays, and that its last results are the pools."""
    # Otherwise the call would be one operator to `Calls`.
    monkeypatch.setattr(calls, "_is_usual", lambda tensors: True)
    device, how = "cuda:0" if request.param == "cuda" else "cpu", {}
    if request.param == "interpreted":
        need("triton")
        how = {"interpret": True, "backend": "triton"}

    def check(function, arrays, pools, view=lambda pool: pool):
        right, tensors = quick_jit(function)(arrays), jax.tree.map(lambda x: tensor_of(x, device), arrays)
        tensors |= {name: jax.tree.map(view, tensors[name]) for name in pools}
        written = jax.tree.leaves([tensors[name] for name in pools])
        with kf.options(**how):
            function(jax.tree.map(torch.clone, tensors))
            with Calls() as made:
                found = jax.tree.leaves(function(tensors))
        assert all(result is pool for result, pool in zip(found[-len(written) :], written, strict=True))
        assert made.bytes < written[0].nbytes / 2
        for each, expected in zip(found, jax.tree.leaves(right), strict=True):
            assert_close(array_of(each).astype("float32"), np.asarray(expected, "float32"), slack=4)

    return check


def append(arrays):
    return kf.append_pages(**arrays)


@pytest.mark.parametrize("dtype", ["bfloat16", *(pytest.param(x, marks=SLOW) for x in ("int8", "float8_e4m3fn"))])
def test_pages_that_are_views_of_one_tensor(in_place, dtype):
    (k, v), pages = normal((4, 2, 16), (4, 2, 16)), np.ones((1000, 4, 2, 16), dtype)
    arrays = {"k_pages": pages, "v_pages": pages, "k": k, "v": v, **BATCH}
    arrays |= {"k_scale": np.float32(0.25), "v_scale": np.float32(0.5)} if dtype == "int8" else {}
    in_place(append, arrays, ["k_pages", "v_pages"], lambda pool: torch.stack([pool, pool], 1)[:, 1])


def test_turboquant_pages(in_place):
    pages, tensors = (kf.turboquant_pages((4000, 4, 2, 16), unbiased=True, device=at) for at in (None, "cpu"))
    jax.tree.map(np.testing.assert_array_equal, jax.tree.map(array_of, tensors), pages)
    assert torch.equal(tensors.decode(), torch.zeros(tensors.shape))
    in_place(append, {"k_pages": pages, "v_pages": None, "k": normal((4, 2, 16)), "v": None, **BATCH}, ["k_pages"])


@pytest.mark.parametrize("in_place", [*DEVICES, pytest.param("interpreted", marks=SLOW)], indirect=True)
@pytest.mark.parametrize("starts", [None, [0, 1, 3, 3]], ids=["a step", "runs"])
@pytest.mark.parametrize(
    "model", ["delta_rule:token", *(pytest.param(x, marks=SLOW) for x in ("rwkv4", "rwkv7", "selective_scan", "ssd"))]
)
def test_a_pool_of_states(in_place, model, starts):
    arrays = inputs(model, 1, 3, states=6000) | {"state_indices": np.int32([5999, -1, 3])}
    in_place(ours(model), arrays | ({"q_starts": np.int32(starts)} if starts else {}), ["initial_state"])
