"""The rows of `kernfold bench`, from contests that need no GPU."""

import pytest

from kernfold._bench import contest
from kernfold._bench.contest import Case, Contest, Entrant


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


def test_both_passes_must_meet_their_ratios():
    row = {"case": "case", "TFLOP/s": [600, 500], "correct": True, "peers": {}, "ratios": [1.1, 0.8]}
    assert contest.describe(row | {"required": (1, 0.9)}).endswith(
        "600 / 500 TFLOP/s | ratio 1.10 / 0.80, 1 / 0.9 MISSED"
    )
    assert contest.describe(row | {"required": None}).endswith("ratio 1.10 / 0.80")
