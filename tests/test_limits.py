"""What docs/limits.md states: each limit is refused quickly, and loops take time in proportion to their length."""

import functools
import re
import time

import jax
import numpy as np
import pytest

import kernfold as kf
from kernfold.compat.pykeops._generic import Genred

Y = np.ones((3, 1), "float32")


def huge(*shape):
    """It takes no memory."""
    return np.broadcast_to(np.float32(1), shape)


def abstract(*shapes, dtype="bfloat16"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


PAST_A_LIMIT = {
    "20000 operations deep": lambda: functools.reduce(lambda f, _: f + 1, range(10**6), kf.Vj(Y)),
    "has more than 50000 operations": lambda: kf.cat([kf.Vj(Y) * n for n in range(26_000)]).sum(over="j"),
    "one by one needs more than 50000": lambda: list(kf.Vj(huge(3, 10**8))),
    "kmin of 100000 components needs more": lambda: kf.Vj(huge(3, 10**5)).kmin(2),
    "softdtw_sqdist of 9999": lambda: kf.softdtw_sqdist(kf.Vi(huge(3, 9999)), kf.Vj(huge(3, 9999)), 1.0),
    "The limit is 10000000": lambda: kf.tensordot(*[kf.Vj(huge(3, 10**4))] * 2, [10**4], [10**4], [], []),
    "256 arrays": lambda: kf.cat([kf.Vj(Y + number) for number in range(300)]).sum(over="j"),
    "more than 2000000000 components": lambda: kf.cat([kf.Vj(huge(3, 2**30))] * 2),
    "rows, and the limit is 2000000000": lambda: kf.Vj(huge(2**31, 1)).sum(over="j"),
    "k is 1000001, and the limit is 1000000": lambda: kf.Vj(Y).kmin(10**6 + 1),
    "nested too deeply": lambda: Genred("y" + "+y" * 10**4, ["y = Vj(1)"], "Sum", axis=1),
    r"A sequence has at most 2\*\*30 tokens": lambda: jax.eval_shape(kf.attention, *abstract(*[(2**30 + 1, 1, 8)] * 3)),
    r"fewer than 2\*\*31 entries": lambda: jax.eval_shape(
        lambda q, bias: kf.attention(q, q, q, bias=bias), *abstract((2**16, 1, 8), (2**16, 2**16))
    ),
    r"page_table holds 2147483648. Expected at most 2\*\*30": lambda: jax.eval_shape(
        kf.paged_attention, *abstract((1, 1, 8), *[(9, 256, 1, 8)] * 2), *abstract((1, 2**23), (1,), dtype="int32")
    ),
    "at most 536870912 pairs": lambda: kf.attention(*[np.ones((2**15, 1, 1), "float32")] * 3, backend="reference"),
}


@pytest.mark.parametrize("message", PAST_A_LIMIT)
def test_a_call_past_a_limit_is_refused_quickly(message):
    start = time.thread_time()
    with pytest.raises((kf.ValidationError, kf.UnsupportedError), match=message):
        PAST_A_LIMIT[message]()
    assert time.thread_time() - start < 10


@pytest.mark.parametrize(
    ("function", "integers"),
    [(kf.linear_attention, []), (functools.partial(kf.selected_attention, block_size=64), [(1, 4096, 1, 4)])],
    ids=["recurrences", "sparse attention"],
)
def test_no_step_of_a_loop_converts_a_whole_bfloat16_array(function, integers):
    """XLA does so on a CPU to write one slice, and then the time grows with the square of the tokens."""
    if jax.default_backend() != "cpu":
        pytest.skip("the CPU is not JAX's default device")
    train = jax.value_and_grad(lambda arrays, *others: function(*arrays, *others).astype("float32").sum())
    lowered = jax.jit(train).lower(abstract(*[(1, 4096, 1, 16)] * 3), *abstract(*integers, dtype="int32"))
    written = re.findall(r"dynamic_update_slice .*x(\w+)>$", lowered.as_text(), re.MULTILINE)
    assert "f32" in written and "bf16" not in written
