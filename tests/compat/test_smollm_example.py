"""examples/smollm.py, on a pretrained model, against transformers' own attention and loss."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import unavailable

pytestmark = pytest.mark.slow


def stock_loss(model, tokens, positions, labels):
    return model(tokens, position_ids=positions, labels=labels, use_cache=False).loss


def test_it_generates_the_same_tokens_and_follows_the_stock_loss_curve(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["smollm.py"])
    path = str(Path(__file__).parents[2] / "examples" / "smollm.py")
    try:
        stock = runpy.run_path(path)["load"]("eager")
    except (ImportError, OSError) as error:
        unavailable("smollm", f"SmolLM2 could not be loaded: {error}")
    example = SimpleNamespace(**runpy.run_path(path, None, "__main__"))

    assert example.model.config._attn_implementation == "kernfold"
    assert example.answered.tolist() == example.answers(*stock, example.QUESTIONS).tolist()
    assert "Paris" in example.tokenizer.decode(example.answered[0])
    np.testing.assert_allclose(example.curve, example.fine_tune(*stock, len(example.curve), stock_loss), rtol=1e-4)
    assert example.curve[2] < example.curve[0]
    assert example.curve[3] < example.curve[1]
