"""The rows of `kernfold bench`, from contests that need no GPU."""

import functools
import importlib
import json
import os
import pickle
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from kernfold._bench import (
    contest,
    decoder,
    pairwise,
    pairwise_cases,
    pairwise_solvers,
    serving,
    sweep,
    sweep_attention,
    sweep_pairwise,
    sweep_programs,
)
from kernfold._bench.attention_cases import Dense, plain_xla
from kernfold._bench.contest import Case, Contest, Entrant, SideBySide
from kernfold._bench.pairwise_tensors import Shape, selection_error
from kernfold._bench.serving_cases import Paged
from kernfold._cli.main import main


def missing():
    raise ImportError("No module named 'peer'")


@pytest.mark.parametrize(("error", "ending"), [(0.5, "ratio 2.00, 1.5 met"), (2.0, "ratio 2.00, 1.5 MISSED")])
def test_the_fastest_peer_counts_and_a_wrong_result_misses(monkeypatch, error, ending):
    monkeypatch.setattr(contest, "seconds_a_call", lambda call, *_: call())
    ours, slow, fast = (Entrant(lambda seconds=seconds: seconds, bool) for seconds in (1, 8, 4))
    peers = {"absent": missing, "variants": lambda: iter([slow, fast._replace(share=0.5)]), "slow": lambda: slow}
    row = contest.measure(Case("case", 1.5, lambda: Contest(ours, lambda _: error, 1, peers), lambda: None))
    line = contest.describe(row)
    assert row["peers"]["variants"] == {"ms": 2000} and "absent skipped: ImportError" in line
    assert line.endswith(ending) and row["correct"] == (error < 1) == ("WRONG" not in line)


@pytest.mark.parametrize(("prepare", "is_wrong"), [(missing, False), (lambda: 1 / 0, True)])
def test_a_missing_library_skips_a_case_and_any_other_failure_is_wrong(prepare, is_wrong):
    line = contest.describe(contest.measure(Case("case", 1, prepare, lambda: None)))
    assert "skipped: " in line and line.endswith("WRONG") == is_wrong


def test_each_pass_has_its_own_fastest_peer(monkeypatch):
    monkeypatch.setattr(contest, "seconds_a_call", lambda call, *_: call())
    ours, first, second = (Entrant(lambda a=a: a, both=lambda b=b: b) for a, b in ((1, 4), (2, 12), (3, 6)))
    peers = {"first": lambda: first, "absent": missing, "second": lambda: second}
    row = contest.measure(Case("case", (2, 1), lambda: Contest(ours, lambda _: 0, 1, peers), lambda: None))
    assert contest.describe(row).endswith("ratio 2.00 / 1.50, 2 / 1 met")


def test_the_rows_from_pytorch_can_be_sent_to_other_processes():
    pytest.importorskip("torch")
    from kernfold._bench.pytorch import CASES

    cases = [*CASES, *serving.CASES, *sweep.cases(0, 9)]
    assert [case.name for case in pickle.loads(pickle.dumps(cases))] == [case.name for case in cases]


@pytest.mark.parametrize("suite", ["attention", "serving", "matmul", "linear", "devices"])
def test_a_suite_loads_and_its_rows_have_names_of_their_own(suite):
    names = [case.name for case in importlib.import_module(f"kernfold._bench.{suite}").CASES]
    assert len(set(names)) == len(names) > 5


@pytest.mark.slow
def test_the_decoder_is_checked_and_gives_tokens_a_second(monkeypatch, on_the_cpu):
    monkeypatch.setattr(contest, "seconds_a_call", lambda call, wait, _=None: wait(call()) and 0.5)
    prepare = functools.partial(decoder.contest, decoder.Model(2, 4, 2, 16, 32, 50), 2, 16)
    row = contest.measure(Case("case", None, prepare, lambda: None))
    assert row["correct"], row
    assert row["tokens/s"] == row["peers"]["bfloat16"]["tokens/s"] == 4


def test_both_passes_must_meet_their_ratios():
    row = {"case": "case", "TFLOP/s": [600, 500], "correct": True, "peers": {}, "ratios": [1.1, 0.8]}
    assert contest.describe(row | {"required": (1, 0.9)}).endswith(
        "600 / 500 TFLOP/s | ratio 1.10 / 0.80, 1 / 0.9 MISSED"
    )
    assert contest.describe(row | {"required": None}).endswith("ratio 1.10 / 0.80")


def test_the_benchmark_checks_its_results(tmp_path, monkeypatch, capsys):
    small = [
        case._replace(rows=1000, columns=300, platform="cpu")
        for case in pairwise_cases.SHAPES
        if "logsumexp, N 2e4" in case.name
    ]
    monkeypatch.setattr(pairwise, "CASES", list(map(pairwise.case_of, small)))
    # Other processes would not see what is patched here.
    monkeypatch.setattr(pairwise, "SIDE_BY_SIDE", None)
    monkeypatch.setitem(sys.modules, "pykeops", None)
    assert main(["bench", "pairwise", "--json", str(tmp_path / "bench.json")]) == 0
    report = json.loads((tmp_path / "bench.json").read_text())
    (row,) = report["rows"]
    assert row["correct"]
    assert row["peers"]["XLA"]["ratio"] == row["peers"]["XLA"]["ms"] / row["ms"]
    assert "skipped" in row["peers"]["PyKeOps"]
    assert "first call on llvm, s" in report["overheads"]

    right = pairwise.formula
    monkeypatch.setattr(pairwise, "formula", lambda *arguments: right(*arguments) * 1.001)
    assert main(["bench", "pairwise", "--only", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


def test_processes_check_and_time_both_passes_of_attention(monkeypatch):
    monkeypatch.setattr(contest.cuda, "why_unavailable", lambda: None)
    monkeypatch.setattr(contest.cuda, "gpu", lambda _: SimpleNamespace(memory=2))
    small = Dense(1, 64, 2, 1, 16, alibi=True)
    cases = [
        Case("small", None, functools.partial(small.contest, {}, "xla"), str),
        Case("absent", None, dict, functools.partial(str, "No GPU.")),
    ]
    row, absent = contest.rows(cases, SideBySide(1))
    assert row["correct"] and absent == {"case": "absent", "skipped": "No GPU."}
    assert all(len(row[name]) == 2 for name in ("ms", "TFLOP/s", "first call, s", "error over plain"))


def rolled(array):
    return np.roll(array, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        Dense(2, 40, 4, 2, 16, window=9, softcap=2.0, masking="padding", backward=False),
        Dense(2, 40, 4, 2, 16, causal=False, dropout=0.3, masking="array", other_keys=24),
    ],
)
def test_a_dense_row_tells_a_right_result_from_a_wrong_one(case):
    row = case.contest({"plain": plain_xla})
    *right, last = row.ours.both() if case.backward else [row.ours.call()]
    assert row.error([*right, last]) <= row.tolerance < row.error([*right, rolled(last)])
    # The plain program's dropout has another pattern.
    assert (row.error(row.peers["plain"]().call()) <= row.tolerance) == (not case.dropout)


@pytest.mark.slow
def test_a_paged_row_tells_a_right_result_from_a_wrong_one():
    case = Paged([30, 9, 21], 5, "float32", (4, 2), 16, page_size=4, decodes=1, window=12, softcap=2.0)
    row = sweep_attention.contest(case)
    out = row.ours.call()
    assert row.error(out) <= row.tolerance < row.error(rolled(out))
    np.testing.assert_allclose(row.peers["plain XLA"]().call(), out, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_draws_of_attention_cover_the_ranges_and_fit(device):
    most = sweep_attention.MOST_LOGITS[device]
    dense, paged = (
        [family(np.random.default_rng(seed), device)[1].args[0] for seed in range(300)]
        for family in (sweep_attention.dense, sweep_attention.paged)
    )
    assert len({(case.masking, case.causal, case.backward) for case in dense}) == 16
    assert len({(case.new > 1, case.decodes > 0, case.v_dim) for case in paged}) == 6
    assert all(case.items * case.heads * case.tokens * case.keys <= most for case in dense)
    assert all(case.heads[0] * case.starts[-1] * max(case.lengths) <= 2 * most for case in paged)


def test_a_process_that_dies_fails_only_its_own_cases(monkeypatch):
    monkeypatch.setattr(contest.cuda, "why_unavailable", lambda: None)
    monkeypatch.setattr(contest.cuda, "gpu", lambda _: SimpleNamespace(memory=2))
    monkeypatch.setattr(contest.cpu, "core_count", lambda: 2)
    steps = [functools.partial(os._exit, 1), *(functools.partial(functools.partial, dict, ms=at) for at in range(1, 6))]
    cases = [Case(str(at), None, step, str, list if at == 1 else None) for at, step in enumerate(steps)]
    rows = list(contest.rows(cases, SideBySide(1, 2)))
    assert rows[1::2] == [{"case": str(at), "ms": at} for at in (1, 3, 5)]
    assert [row["correct"] for row in rows[::2]] == [False] * 3


def shrunk(case):
    """The row's contest on a few points, on the CPU."""
    _, shape, *rest = case.prepare.args
    rows, columns = min(shape.rows, 300), 300 if shape.rows == shape.columns else 120
    small = shape._replace(rows=rows, columns=columns, width=min(shape.width, 24), k=min(shape.k, 20))
    return case.prepare.func("cpu", small, *rest)


def spoiled(result):
    """The last of some results, with its rows in another order."""
    if isinstance(result, tuple | list):
        at = max(at for at, each in enumerate(result) if np.ndim(each) and len(each) > 1)
        return [*result[:at], spoiled(result[at]), *result[at + 1 :]]
    return result.flatten().roll(1).reshape(result.shape) if result.numel() > 1 else result + 1


@pytest.mark.slow
def test_the_solvers_rows_check_their_results():
    pytest.importorskip("torch")
    for row in pairwise_solvers.likelihood("cpu", 30), pairwise_solvers.divergence("cpu", 100, 1e-3):
        value, gradient = row.ours.call()
        assert row.error((value, gradient)) < row.tolerance < row.error((value, gradient * 1.01))


ON_TENSORS = [case for case in pairwise.CASES if any(isinstance(each, Shape) for each in case.prepare.args)]


def marked(case):
    is_repeat = case.name.endswith("normal") or (case.name.startswith("functions") and "cos," not in case.name)
    return pytest.param(case, id=case.name, marks=[pytest.mark.slow] * is_repeat)


@pytest.mark.slow
@pytest.mark.parametrize("case", [marked(case) for case in ON_TENSORS])
def test_a_row_tells_a_right_result_from_a_wrong_one(case):
    pytest.importorskip("torch")
    small = shrunk(pickle.loads(pickle.dumps(case)))
    result = small.ours.call()
    assert small.error(result) <= small.tolerance
    assert small.error((spoiled(result[0]), result[1]) if "step," in case.name[:17] else spoiled(result)) > 1e-3
    for name in small.peers.keys() & {"a prebuilt cKDTree", "NumPy's sort"} | {n for n in small.peers if "our" in n}:
        built = small.peers[name]()
        (built if isinstance(built, Entrant) else next(built)).call()


def test_neighbours_may_swap_at_a_tie_but_not_repeat_or_be_missing():
    torch = pytest.importorskip("torch")
    values = torch.tensor([[1.0, 1.0, 2.0]])
    errors = [selection_error(values, torch.tensor([found])) for found in ([1, 0], [0, 2], [0, 0], [0, -1])]
    assert errors == [0, 1, np.inf, np.inf]


@pytest.fixture
def small_draws(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(sweep.cuda, "why_unavailable", lambda: "No GPU.")
    monkeypatch.setitem(sweep_pairwise.SCALES, "cpu", sweep_pairwise.Scale(2e3, 4e4, 2000, 2**16, 2**14))
    monkeypatch.setitem(sweep_attention.MOST_LOGITS, "cpu", 2**14)
    monkeypatch.setitem(sweep_programs.MOST_NUMBERS, "cpu", 2**13)


@pytest.mark.slow
@pytest.mark.parametrize("at", [pytest.param(at, marks=[pytest.mark.slow] * (at >= 10)) for at in range(60)])
def test_a_draws_three_programs_agree(small_draws, at):
    draw, device = sweep_pairwise.draw(np.random.default_rng([0, at]), "cpu")[1].args
    ours = sweep_pairwise.contest(draw, device)
    assert ours.error(result := ours.ours.call()) <= 1
    assert ours.error([spoiled(result[0]), *result[1:]]) > 1 and ours.error(spoiled(result)) > 1
    # The plain program's distances cancel, so it is held to the definition in float64, and more loosely.
    exact = sweep_pairwise.contest(draw._replace(dtype="float64"), device)
    plain = exact.peers["plain PyTorch"]().call()[draw.reduction == "indices" :]
    for theirs, right in zip(plain, exact.ours.call(), strict=True):
        assert theirs.shape == right.shape
        if right.is_floating_point() and not (draw.one_cloud and draw.gradient):
            assert (theirs - right).norm() <= 1e-5 * right.norm()


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_draws_cover_the_ranges_and_fit(device):
    scale = sweep_pairwise.SCALES[device]
    draws = [sweep_pairwise.draw(np.random.default_rng(seed), device)[1].args[0] for seed in range(1000)]
    assert {1, 1024} <= {draw.width for draw in draws}
    ratios = [draw.rows / draw.columns for draw in draws]
    assert min(ratios) < 1e-4 and max(ratios) > 1e3
    for draw in draws:
        batch = np.prod(draw.batch)
        assert batch * draw.rows * draw.columns <= scale.most_pairs
        assert batch * max(draw.rows, draw.columns) * draw.width <= scale.most_numbers


@pytest.mark.slow
@pytest.mark.parametrize("family", ["grouped", "quantized", "moe", "losses", "recurrence", "conv1d"])
def test_a_layer_of_the_sweep_agrees_with_its_plain_program(small_draws, family):
    drawn = next(case for case in sweep.cases(0, 90) if f": {family}, " in case.name and "gradient" in case.name)
    layer = drawn.prepare()
    found = layer.ours.call()
    assert layer.error(found) <= layer.tolerance < layer.error((found[0], jax.tree.map(lambda x: -x, found[1])))


@pytest.mark.slow
def test_the_sweep_repeats_its_draws_and_prints_the_worst_first(small_draws, tmp_path, capsys):
    def names(*arguments):
        return [case.name for case in sweep.cases(*arguments)]

    assert names(1, 3) == names(1, 9)[:3] != names(2, 3)
    assert main(["bench", "sweep", "--seed", "1", "--draws", "4", "--skip", "#0:", "--json", f"{tmp_path}/out"]) == 0
    report = json.loads((tmp_path / "out").read_text())
    assert sorted(row["case"] for row in report["rows"]) == names(1, 4)[1:]
    assert (ratios := [np.min(row.get("ratios") or row["ratio"]) for row in report["rows"]]) == sorted(ratios)
    assert capsys.readouterr().out.splitlines()[-1] == report["verdict"]


@pytest.mark.parametrize(
    ("others", "ending"),
    [
        ([{"correct": True, "ratio": 0.7}], ": met"),
        ([{"correct": True, "ratio": 0.9}] * 2, "MISSED"),
        ([{"correct": True, "ratio": 0.69}], "MISSED"),
        ([{"correct": True, "ratios": [2, 0.69]}], "MISSED"),
        ([{"correct": False, "ratio": 5}], "MISSED"),
        ([{"skipped": "No PyTorch."}], "MISSED"),
    ],
)
def test_the_sweeps_verdict(others, ending):
    assert sweep.verdict([{"correct": True, "ratio": 1}] * 9 + others).endswith(ending)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep --draws 0", "--draws of 1 or more"),
        ("sweep --seed -1", "--seed of 0 or more"),
        ("pairwise --seed 1", "are for `sweep`"),
        ("pairwise --only CPU --skip cpu", "--skip leaves no case"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    assert main(["bench", *arguments.split()]) == 1
    assert message in capsys.readouterr().err
