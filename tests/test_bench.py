"""The rows of `kernfold bench`, from contests that need no GPU."""

import functools
import json
import sys
from types import SimpleNamespace

import pytest

from kernfold._bench import attention, attention_cases, contest, pairwise, pairwise_cases
from kernfold._bench.contest import Case, Contest, Entrant
from kernfold._cli.main import main


def missing():
    raise ImportError("No module named 'peer'")


@pytest.mark.parametrize(("error", "ending"), [(0.5, "ratio 2.00, 1.5 met"), (2.0, "ratio 2.00, 1.5 MISSED")])
def test_the_fastest_peer_counts_and_a_wrong_result_misses(monkeypatch, error, ending):
    monkeypatch.setattr(contest, "seconds_a_call", lambda call, wait: call())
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
    monkeypatch.setattr(contest, "seconds_a_call", lambda call, wait: call())
    ours, first, second = (Entrant(lambda a=a: a, both=lambda b=b: b) for a, b in ((1, 4), (2, 12), (3, 6)))
    peers = {"first": lambda: first, "absent": missing, "second": lambda: second}
    row = contest.measure(Case("case", (2, 1), lambda: Contest(ours, lambda _: 0, 1, peers), lambda: None))
    assert contest.describe(row).endswith("ratio 2.00 / 1.50, 2 / 1 met")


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
    small = attention_cases.Dense("small", "alibi", None, 1, 64, 2, 1, 16, peers=())
    cases = [
        Case("small", None, functools.partial(attention.contest, small, "xla"), str),
        Case("absent", None, dict, functools.partial(str, "No GPU.")),
    ]
    row, absent = contest.rows(cases, bytes_a_process=1)
    assert row["correct"] and absent == {"case": "absent", "skipped": "No GPU."}
    assert all(len(row[name]) == 2 for name in ("ms", "TFLOP/s", "first call, s", "error over plain"))
