"""examples/semantic_search.py, on a pretrained model and real sentences."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import need, unavailable

pytestmark = pytest.mark.slow
# A few roundings of a sum of 384 products of unit vectors. Closer neighbours may come in either order.
TIE = 1e-6


@pytest.fixture(scope="module")
def example():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["semantic_search.py"])
        path = str(Path(__file__).parents[2] / "examples" / "semantic_search.py")
        try:
            runpy.run_path(path)["load"]()
        except (ImportError, OSError) as error:
            unavailable("minilm", f"all-MiniLM-L6-v2 could not be loaded: {error}")
        return SimpleNamespace(**runpy.run_path(path, None, "__main__"))


def test_search_equals_brute_force(example):
    corpus = example.corpus
    for queries in (corpus, example.embed(*example.model, example.QUERIES)):
        cosines = queries.astype("float64") @ corpus.T.astype("float64")
        order = np.argsort(-cosines, axis=1, stable=True)[:, :11]
        best = np.take_along_axis(cosines, order, 1)
        values, places = example.search(queries, corpus, 10)
        np.testing.assert_allclose(values, best[:, :10], rtol=0, atol=TIE)
        np.testing.assert_allclose(np.take_along_axis(cosines, places, 1), best[:, :10], rtol=0, atol=TIE)
        is_clear = (-np.diff(best) > 2 * TIE).all(1)
        assert is_clear.mean() > 0.5
        np.testing.assert_array_equal(places[is_clear], order[is_clear, :10])
    assert "shutil.rmtree" in [example.names[at] for at in places[0]]
    assert "calendar.isleap" in [example.names[at] for at in places[1]]


def test_clusters_are_a_fixed_point_of_brute_force(example):
    points, centres = example.corpus.astype("float64"), example.centres.astype("float64")
    distances = np.stack([((points - centre) ** 2).sum(1) for centre in centres], 1)
    np.testing.assert_array_equal(example.clusters, distances.argmin(1))
    for cluster in np.unique(example.clusters):
        np.testing.assert_allclose(centres[cluster], points[example.clusters == cluster].mean(0), rtol=0, atol=3e-8)


def test_embeddings_are_those_of_transformers(example):
    need("torch")
    need("transformers")
    import torch
    import transformers

    sentences = list(example.texts.values())[:8]
    tokenizer = transformers.AutoTokenizer.from_pretrained(example.MODEL)
    inputs = tokenizer(sentences, padding=True, truncation=True, max_length=example.TOKENS, return_tensors="pt")
    with torch.no_grad():
        states = transformers.AutoModel.from_pretrained(example.MODEL).double()(**inputs).last_hidden_state
    right = torch.nn.functional.normalize((states * inputs["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose(example.corpus[:8], right, rtol=0, atol=1e-5)
