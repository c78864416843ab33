"""Lengths that record their guards, and the programs that they let serve other lengths."""

import operator
import random
import threading

import jax
import pytest
from jax.core import ShapedArray

from kernfold._core.lengths import Lengths, PinnedError, evaluated, greater, lesser

_OPERATIONS = (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, lesser, greater)
_QUESTIONS = (operator.lt, operator.eq, operator.ne, lambda a, _: a.bit_length() > 2, lambda a, _: bool(a))


def _computation(seed, *given):
    """Arithmetic that branches on what it computes, as the code that chooses tiles does."""
    rng, numbers = random.Random(seed), [*given, 0, 1, 2, 3]
    for _ in range(8):
        (a, b), (first, second) = rng.choices(numbers, k=2), rng.choices(_OPERATIONS, k=2)
        numbers.append((first if rng.choice(_QUESTIONS)(a, b) else second)(a, b))
    return numbers


def test_a_trace_is_right_for_all_lengths_that_pass_its_guards():
    served = 0
    for seed in range(400):
        scope = Lengths([5, 9], None)
        try:
            traced = _computation(seed, *scope.given)
        except (ZeroDivisionError, PinnedError):
            continue
        variables = scope.close()
        for given in [(a, b) for a in range(2, 12) for b in range(2, 12)]:
            if (found := variables(*given)) is not None:
                known, right = dict(zip(scope.names, found, strict=True)), _computation(seed, *given)
                assert [known[str(each)] if str(each) in known else int(str(each)) for each in traced] == right
                assert [evaluated(each, given, min, max) for each in traced] == right
                served += 1
    assert served > 4000


def test_lengths_of_other_traces_and_threads_are_never_equal():
    first, second = Lengths([7], None), Lengths([7], None)
    found = []
    thread = threading.Thread(target=lambda: found.append(first.given[0] == 7))
    thread.start()
    thread.join()
    second.close()
    assert found == [False]
    assert first.given[0] != second.given[0]
    assert first.close()(8) == (8,)
    with pytest.raises(RuntimeError, match="after its trace had ended"):
        first.given[0] + 1


def test_the_types_of_jax_arrays_never_come_to_hold_a_length():
    scope = Lengths([2], None)
    with jax.core.eval_context():
        kept = [ShapedArray((scope.given[0] + n,), "int32") for n in range(1, 3000)]
        plain = [ShapedArray((n,), "int32") for n in range(3, len(kept) + 3)]
    assert {type(each.shape[0]) for each in plain} == {int}
