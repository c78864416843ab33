"""Random and damaged text for each reader. TESTS_FUZZ=100 makes every test that many times longer."""

import contextlib
import inspect
import json
import os
import random
import re
from pathlib import Path

import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal

import kernfold as kf
from kernfold._core.dispatch import wisdom
from kernfold._core.dispatch.dry_run import dry_run
from kernfold._pairwise.problems.problem import parse
from kernfold.compat.pykeops._generic import Genred
from kernfold.compat.pykeops._strings import _FUNCTIONS

ALIASES = ["x = Vi(2)", "y = Vj(2)", "m = Vj(4)", "s = Pm(1)"]
ARRAYS = normal((3, 2), (4, 2), (4, 4), (1,), dtype="float64")
NUMBERS = ("0", "1", "1", "2", "2", "3", "4", "-1", "0.5", "1e400", "True", "100000", "10000000000", "9" * 400)
SCRAPS = (*"()[]{},.:;'\"\\ \n\0#@=-*_0é", "\ud800", "", "", "lambda", "null", "NaN", "1j", "9" * 5000, "[" * 5000)


def generators(count):
    return map(random.Random, range(count * int(os.environ.get("TESTS_FUZZ") or 1)))


def expression(rng, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(
            ["x", "y", "m", "s", "x", "y", "s", "Vi(0, 2)", rng.choice(NUMBERS), f"Zero({rng.choice(NUMBERS)})"]
        )
    if rng.random() < 0.3:
        symbol = rng.choice(["+", "-", "*", "/", "**", "|", "<", "==", "* -"])
        return f"({expression(rng, depth - 1)} {symbol} {expression(rng, depth - 1)})"

    def argument():
        lengths = f"[{', '.join(rng.choices(NUMBERS[:7], k=rng.randrange(3)))}]"
        return rng.choice([expression(rng, depth - 1)] * 3 + [rng.choice(NUMBERS)] * 2 + [lengths])

    first = expression(rng, depth - 1) if rng.random() < 0.9 else argument()
    name, count = rng.choice([*_FUNCTIONS, "Var", "Pm"]), rng.randint(1, 3)
    with contextlib.suppress(KeyError, ValueError, TypeError):
        count = len(inspect.signature(_FUNCTIONS[name]).parameters) + rng.choice([0] * 8 + [-1, 1])
    return f"{name}({', '.join([first, *(argument() for _ in range(count - 1))])})"


def damaged(rng, text):
    """With a few tokens dropped, repeated, or replaced by others."""
    tokens = re.findall(r"\w+|\W", text)
    for _ in range(rng.randint(1, 2)):
        at = rng.randrange(len(tokens))
        tokens[at] = rng.choice([rng.choice(SCRAPS), rng.choice(NUMBERS), rng.choice(tokens), tokens[at] * 2])
    return "".join(tokens)


@contextlib.contextmanager
def refused_or_taken(text):
    try:
        yield
    except kf.KernfoldError:
        pass
    except Exception as error:
        error.add_note(f"The text is {text[:400]!r}.")
        raise


def test_a_formula_string_is_refused_or_runs_and_its_problem_survives_as_text():
    taken = 0
    for rng in generators(1500):
        text, reduction = expression(rng, rng.randint(1, 3)), rng.choice(["Sum", "Sum", "Min", "LogSumExp", "KMin"])
        text = damaged(rng, text) if rng.random() < 0.3 else text
        aliases = [damaged(rng, alias) if rng.random() < 0.03 else alias for alias in ALIASES]
        with refused_or_taken(f"{text} {aliases}"):
            reduce = Genred(text, aliases, reduction, axis=1, opt_arg=2)
            if reduce._formula.dim > 10**5:
                continue
            with kf.options(backend="reference"), dry_run() as calls:
                reduce(*ARRAYS)
            with kf.options(backend="reference"):
                reduce(*ARRAYS)
            assert parse(calls[0].problem.text) == calls[0].problem
            taken += 1
    assert taken > 200


@pytest.fixture
def operator_call():
    """What a compiled or exported program gives to PyTorch's operator, and the right result."""
    need("torch")
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    tensors = [torch.tensor(array) for array in normal((5, 3), (7, 3), (7, 2))]
    nodes = make_fx(gaussian)(*tensors).graph.nodes
    (call,) = (node for node in nodes if node.target == torch.ops.kernfold.fold.default)
    return call.target, call.args[:2], tensors, exact(dense_gaussian, *tensors)


def test_the_operator_refuses_damaged_text(operator_call):
    operator, texts, tensors, right = operator_call
    assert_close(operator(*texts, tensors)[0], right)
    for rng in generators(300):
        given, at = list(texts), rng.random() < 0.3
        given[at] = damaged(rng, texts[at]).replace("\ud800", "")
        with refused_or_taken(given[at]):
            assert_close(operator(*given, tensors)[0], right)


def test_the_operator_refuses_other_tensors_than_it_was_traced_with(operator_call):
    operator, texts, (x, y, b), _ = operator_call
    for tensors in (
        [x.half(), y, b],
        [x[:, :2], y, b],
        [x, y[:3], b],
        [x, y],
        [x[0], y, b],
        [x.repeat(2, 1, 1), y.repeat(3, 1, 1), b],
    ):
        with pytest.raises(kf.ValidationError, match="Trace it again"):
            operator(*texts, tensors)


def with_a_value_replaced(rng, text):
    document = holder = json.loads(text)
    while True:
        key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        if not isinstance(holder[key], dict | list) or rng.random() < 0.15:
            holder[key] = rng.choice(
                [None, True, -1, 0, 3, 64, 2.0, 10**400, "", "xla", "\ud800", "x" * 9999, [], [[]], {}]
            )
            return json.dumps(document)
        holder = holder[key]


def test_a_wisdom_file_is_refused_whole_or_taken_whole(tmp_path, monkeypatch, capsys):
    from kernfold._cli.main import main

    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    sample, path, taken = (Path(__file__).parent / "samples/wisdom-v1.json").read_text(), tmp_path / "wisdom.json", 0
    for rng in generators(500):
        text, expected = rng.choice([damaged, with_a_value_replaced])(rng, sample), {}
        path.write_bytes(text.encode(rng.choice(["utf-8"] * 4 + ["utf-8-sig", "utf-16"]), "surrogatepass"))
        with refused_or_taken(text):
            kf.import_wisdom(path)
            expected, taken = wisdom.read(path), taken + 1
            assert main(["wisdom"]) == 0 and capsys.readouterr().out
        assert wisdom.stored() == expected
        kf.forget_wisdom()
    assert taken > 10
