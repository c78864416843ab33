"""The programs in examples/."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from mesh_support import placement
from support import assert_close, need, quick_jit, unavailable

import kernfold as kf

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name, *needs):
    for package in needs:
        need(package)
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def pretrained(gpt):
    """Our weights and tokenizer, and the model of transformers."""
    import transformers

    try:
        return *gpt.load(), transformers.GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        unavailable("distilgpt2", f"the model could not be downloaded: {error}")


@pytest.mark.slow
def test_distilgpt2_gives_the_logits_of_transformers(on_the_cpu):
    gpt = example("distilgpt2", "torch", "transformers")
    weights, tokenizer, model = pretrained(gpt)
    import torch

    tokens = np.array([tokenizer.encode("A kernel folds each row of a matrix that it never stores, tile by").ids])
    with torch.no_grad():
        right = model(torch.tensor(tokens)).logits.numpy()
    # In two halves, so that the second reads the first from the cache.
    forward, cache, half = quick_jit(gpt.forward), gpt.empty_cache(1, 20), tokens.shape[1] // 2
    for start in (0, half):
        logits, cache = forward(weights, tokens[:, start : start + half], cache, start)
        np.testing.assert_allclose(logits, right[:, start : start + half], rtol=0, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("format", [None, "int4"])
def test_continuous_batching_gives_the_greedy_tokens_of_transformers(on_the_cpu, monkeypatch, format):
    monkeypatch.syspath_prepend(EXAMPLES)
    server = example("continuous_batching", "torch", "transformers")
    weights, tokenizer, model = pretrained(server)
    import torch

    if format:  # transformers gets the dequantized model.
        weights = server.quantized(weights, format)
        layers = {name: w for name, w in weights.items() if isinstance(w, kf.Quantized)}
        assert len(layers) == 24
        for name, w in layers.items():
            model.transformer.get_parameter(name).data = torch.tensor(np.asarray(kf.dequantize(w)))
    prompts = [tokenizer.encode(prompt).ids for prompt in server.PROMPTS]
    assert len(set(map(len, prompts))) > server.SEQUENCES
    for prompt, tokens in zip(prompts, server.serve(weights, prompts, 6), strict=True):
        # They are greedy if each is the likeliest after those before it.
        with torch.no_grad():
            likeliest = model(torch.tensor([tokens[:-1]])).logits[0, -6:].argmax(-1)
        assert tokens == prompt + likeliest.tolist()
    assert server.forward._cache_size() == 1


def test_the_relative_bias_has_the_dense_gradient(on_the_cpu):
    t5 = example("relative_bias")
    offsets = np.array([0, -7, -8, -12, -50, -127, -999, 1, 23, 999])
    assert quick_jit(t5.bucket)(offsets).tolist() == [0, 7, 8, 9, 13, 15, 15, 17, 27, 31]
    assert_close(*quick_jit(t5.gradients)())


def test_the_gallery(on_the_cpu):
    i, j = np.indices((24, 24))
    squares = np.zeros((4, 6, 4, 6))
    for y, x in np.ndindex(4, 6):
        top, left = [0, 0, 1, 1][y], [0, 0, 1, 2, 3, 3][x]
        squares[y, x, top : top + 3, left : left + 3] = 1
    unnormalized = {
        "ALiBi": np.exp(np.multiply.outer([1 / 16, 1 / 256], j - i)) * (j <= i),
        "prefix-LM": (j < 8) | (j <= i),
        "neighbourhood": squares.reshape(24, 24),
        "window with sinks": (j <= i) & (j > i - 6),
        "packed documents": (j <= i) & (i // 10 == j // 10),
    }
    for name, weights in quick_jit(example("gallery").weights)().items():
        totals = unnormalized[name].sum(-1, keepdims=True) + ("sinks" in name)
        assert_close(weights, np.broadcast_to(unnormalized[name] / totals, weights.shape))


@pytest.mark.gpu
def test_training_follows_the_loss_curve_of_cudnn():
    training = example("train_transformer", "flax")
    ours, theirs = training.report("cudnn", training.loss_curves("cudnn", **training.ON_GPU))
    np.testing.assert_allclose(ours, theirs, rtol=0.02)
    # The frequencies of single bytes alone give 3.2.
    assert ours[-1] < 2.6


def test_training_on_the_cpu(on_the_cpu):
    training = example("train_transformer", "flax")
    curves = quick_jit(lambda: training.loss_curves("xla", steps=20, batch=2, length=32, width=64, layers=1))()
    ours, theirs = training.report("xla", curves)
    np.testing.assert_allclose(ours, theirs, rtol=0.005)
    assert ours[-1] < ours[0] - 1


@pytest.mark.slow
@pytest.mark.parametrize("order", ["contiguous", "zigzag"])
def test_the_turns_of_the_ring_model_see_the_earlier_keys(order, on_the_cpu):
    model, rank = example("ring_model"), 3
    # One-hot values make the result the weights.
    marks = np.eye(4, dtype="float32")[None, :, None]
    turn = quick_jit(lambda *arrays: model.turn(order, *arrays))
    places = placement(4 * model.RANKS, model.RANKS, order).reshape(model.RANKS, 4)
    for source in range(model.RANKS):
        seen = turn(marks, marks, marks, rank, source)[0, :, 0] > 0
        np.testing.assert_array_equal(seen, places[source] <= places[rank][:, None])
