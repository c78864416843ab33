"""Searches of wide points by filter and refine: on a GPU, and with its instructions emulated on the CPU."""

import math

import jax
import ml_dtypes
import numpy as np
import pytest
from support import assert_close, host, normal

import kernfold as kf
from kernfold._pairwise.backends import search_kernel
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import search, wide

FORMULAS = {
    "distance": lambda x, y: kf.sqdist(x, y),
    "root": lambda x, y: (y - x).norm() / 3 + 1,
    "farthest": lambda x, y: -2.0 * kf.sqdist(x, y),
    "dot": lambda x, y: -x.dot(y),
    "cosine": lambda x, y: 1 - x.normalize().dot(y.normalize()),
    "quotient": lambda x, y: -x.dot(y) / (x.norm() * y.norm()),
    "plateau": lambda x, y: kf.sqdist(x, y) + 1e8,
}


def on_card(*values):
    return [pytest.param(framework, *values, marks=pytest.mark.gpu) for framework in ("torch", "jax")]


def slow(*values):
    return pytest.param("emulated", *values, marks=pytest.mark.slow)


def placed(setup, dtype, *arrays):
    """The framework's arrays, and their values in float64."""
    rounded = [each.astype(getattr(ml_dtypes, dtype, dtype)).astype("float32") for each in arrays]
    given = setup.arrays(*rounded)
    if setup.framework == "torch":
        import torch

        return [each.to(getattr(torch, dtype)) for each in given], [each.astype("float64") for each in rounded]
    return [each.astype(dtype) for each in given], [each.astype("float64") for each in rounded]


@pytest.fixture
def searching(monkeypatch):
    """Call a function with the search, on columns in place and packed, and check that the direct path agrees."""

    def run(function, min_packed_rows):
        choice._choose.cache_clear()
        choice._build.cache_clear()
        choice._on_stored_pairs.cache_clear()
        jax.clear_caches()
        monkeypatch.setattr(search, "pays", lambda problem, sizes: bool(min_packed_rows))
        monkeypatch.setattr(wide, "min_width", lambda problem, sizes: None)
        monkeypatch.setattr(search_kernel, "_MIN_PACKED_ROWS", min_packed_rows)
        assert ("filter_and_refine({" in kf.explain(function).kernels[0].source) == bool(min_packed_rows)
        return host(function())

    def in_each_way(function):
        with kf.options(config={"unroll": 4}):
            direct = run(function, 0)
        np.testing.assert_equal(run(function, 1), direct)
        np.testing.assert_equal(run(function, math.inf), direct)
        return direct

    return in_each_way


def by_definition(name, x, y):
    x, y = x[..., :, None, :], y[..., None, :, :]
    squared, dot = ((x - y) ** 2).sum(-1), (x * y).sum(-1)
    cosine = dot / np.sqrt((x * x).sum(-1) * (y * y).sum(-1))
    values = {"distance": squared, "root": np.sqrt(squared) / 3 + 1, "farthest": -2 * squared, "dot": -dot}
    return (values | {"cosine": 1 - cosine, "quotient": -cosine, "plateau": squared + 1e8})[name]


@pytest.mark.parametrize(
    ("cores", "name", "dtype", "width", "k"),
    [
        ("emulated", "distance", "float32", 21, 5),
        slow("cosine", "bfloat16", 136, 3),
        slow("farthest", "float16", 13, 40),
        slow("dot", "float32", 40, 2),
        slow("plateau", "float32", 16, 2),
        *on_card("distance", "float32", 200, 10),
        *on_card("cosine", "bfloat16", 768, 10),
        on_card("distance", "float16", 128, 100)[0],
        on_card("root", "bfloat16", 13, 3)[0],
        on_card("farthest", "float32", 64, 20)[0],
        on_card("dot", "float16", 50, 128)[0],
        on_card("dot", "float32", 4100, 2)[0],
        on_card("quotient", "float32", 100, 7)[1],
        on_card("plateau", "float32", 16, 2)[1],
    ],
    indirect=["cores"],
)
def test_top_k_is_that_of_the_definition_and_of_the_direct_path(cores, searching, name, dtype, width, k):
    rows, columns = (140, 3000 if width < 1000 else 300) if cores.on_gpu else (35, 600)
    (x, y), exact = placed(cores, dtype, *normal((rows, width), (columns, width)))
    values, indices = searching(lambda: FORMULAS[name](kf.Vi(x), kf.Vj(y)).kmin_argkmin(k))
    right = by_definition(name, *exact)
    slack = max(1, math.sqrt(width) / 8)
    assert_close(values, np.sort(right)[:, :k], dtype, slack)
    assert_close(np.take_along_axis(right, indices, 1), np.sort(right)[:, :k], slack=slack)
    assert all(len(set(row)) == k for row in indices)


def hard_clouds(kind, rows, columns, width):
    x, y = normal((rows, width), (columns, width))
    match kind:
        case "far":
            return x + 1000, y + 1000
        case "tight":
            centres = normal((3, width), seed=1)
            return [centres[np.arange(len(each)) % 3] + each * np.float32(1e-4) for each in (x, y)]
        case "duplicates":
            return x, np.concatenate([x[:5], y[:2]])[np.arange(columns) % 7]
        case "lattice":
            return np.sign(x), np.sign(y)
        case "descending":
            return x, y * np.linspace(30, 1, columns, dtype="float32")[:, None]
        case "zeros":
            x[::3], y[::4] = 0, -0.0
        case "any size":
            x *= np.exp(np.linspace(-60, 50, rows, dtype="float32"))[:, None]
            y *= np.exp(np.linspace(50, -60, columns, dtype="float32"))[:, None]
        case "tiny":
            return x * np.float32(1e-23), y * np.float32(1e-23)
        case "not finite":
            x[1, 2], x[2, 0], y[3, 1], y[columns // 2, 0], y[-1] = np.nan, np.inf, -np.inf, np.nan, np.nan
    return x, y


KINDS = "far", "tight", "duplicates", "lattice", "descending", "zeros", "any size", "tiny", "not finite"


@pytest.mark.parametrize(
    ("cores", "name", "dtype", "k"),
    [
        slow("distance", "float32", 1),
        slow("cosine", "float32", 4),
        *(
            on_card(name, dtype, k)[0]
            for name in ("distance", "farthest", "dot", "cosine", "quotient")
            for dtype, k in (("float32", 1), ("float32", 6), ("bfloat16", 6))
        ),
    ],
    indirect=["cores"],
)
def test_hard_clouds_give_the_results_of_the_direct_path(cores, searching, name, dtype, k):
    for kind in KINDS:
        (x, y), exact = placed(cores, dtype, *hard_clouds(kind, *((300, 20000) if cores.on_gpu else (9, 700)), 24))
        f = FORMULAS[name](kf.Vi(x), kf.Vj(y))
        (indices,) = searching(lambda f=f: [f.argkmin(k) if k > 1 else f.argmin("j")])
        if kind == "lattice" and name in ("distance", "dot"):
            np.testing.assert_array_equal(indices, by_definition(name, *exact).argsort(kind="stable")[:, :k])


@pytest.mark.parametrize("cores", [slow(), *on_card()], indirect=True)
def test_conditions_batches_and_the_other_axis(cores, searching):
    points, others, labels = normal((2, 300, 16), (1, 70, 16), (300,))
    points[:, labels > 1] = np.nan
    (x,), (exact_x,) = placed(cores, "float16", points)
    (y, hidden), (exact_y, _) = placed(cores, "float32", others, labels)
    keep = (kf.Vi(hidden) <= 1) & (kf.index("i") >= 5 * kf.index("j"))
    values, indices = searching(lambda: kf.Vi(x).dot(kf.Vj(y)).kmax_argkmax(4, over="i", where=keep))
    kept = (labels <= 1) & (np.arange(300) >= 5 * np.arange(70)[:, None])
    right = np.where(kept, -by_definition("dot", exact_y, exact_x), -np.inf)
    assert_close(values, -np.sort(-right)[..., :4])
    np.testing.assert_array_equal(indices, np.where(values > -np.inf, np.argsort(-right)[..., :4], -1))


@pytest.mark.parametrize(
    ("cores", "name", "k"),
    [
        slow("distance", 3),
        slow("cosine", 1),
        *(on_card(name, k)[0] for name, k in (("distance", 40), ("farthest", 3), ("quotient", 10), ("plateau", 1))),
    ],
    indirect=["cores"],
)
def test_splits_and_passes_share_their_thresholds(cores, searching, monkeypatch, name, k):
    rows, columns, splits = (300, 40000, 12) if cores.on_gpu else (6, 1200, 2)
    monkeypatch.setattr(search_kernel.SearchKernel, "_splits", lambda *_: splits)
    monkeypatch.setattr(search_kernel, "_MIN_PACKED_TILES", 0)
    monkeypatch.setattr(search_kernel, "_packed_bytes", lambda *_: 50 * columns)
    for kind in KINDS:
        (x, y), _ = placed(cores, "float32", *hard_clouds(kind, rows, columns, 24))
        f = FORMULAS[name](kf.Vi(x), kf.Vj(y))
        searching(lambda f=f: f.kmin_argkmin(k) if k > 1 else f.min_argmin("j"))


@pytest.mark.parametrize("cores", [slow(), *on_card()], indirect=True)
def test_a_corpus_that_is_packed_a_part_at_a_time(cores, searching, monkeypatch):
    monkeypatch.setattr(search_kernel, "_MIN_PACKED_TILES", 0)
    monkeypatch.setattr(search_kernel, "_packed_bytes", lambda *_: 2 * 3 * 256 * 80)
    x, y = hard_clouds("lattice", 2 * 20, 2000, 12)
    (x, y), exact = placed(cores, "float32", x.reshape(2, 20, 12), y)
    _, indices = searching(lambda: kf.sqdist(kf.Vi(x), kf.Vj(y)).kmin_argkmin(5))
    np.testing.assert_array_equal(indices, by_definition("distance", *exact).argsort(kind="stable")[..., :5])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "columns", "k"), [(1, 300_000, 10), (500, 800_000, 10), (16, 300_000, 1), (300_000, 50, 1)]
)
def test_any_ratio_of_queries_to_points_takes_no_copy(rows, columns, k):
    torch = pytest.importorskip("torch")
    generator = torch.Generator("cuda").manual_seed(0)
    x, y = (torch.randn(n, 256, device="cuda", generator=generator).bfloat16() for n in (rows, columns))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = kf.sqdist(kf.Vi(x), kf.Vj(y)).argkmin(k)
    assert torch.cuda.max_memory_allocated() - before < max(x.nbytes, y.nbytes) / 6
    right = torch.cdist(x.double(), y.double())
    torch.testing.assert_close(right.gather(1, found), right.topk(k, largest=False).values, rtol=2e-6, atol=0)


@pytest.mark.parametrize("cores", [slow(), on_card()[0]], indirect=True)
def test_a_view_that_starts_between_two_loads(cores, searching):
    (x, flat), (exact_x, exact_flat) = placed(cores, "float16", *normal((5, 16), (1 + 200 * 16,)))
    (found,) = searching(lambda: [kf.sqdist(kf.Vi(x), kf.Vj(flat[1:].reshape(200, 16))).argmin("j")])
    np.testing.assert_array_equal(
        found[:, 0], by_definition("distance", exact_x, exact_flat[1:].reshape(200, 16)).argmin(1)
    )


@pytest.mark.parametrize("cores", [slow()], indirect=True)
def test_zero_by_zero_wins_a_minimum_among_infinities(cores, searching):
    x, y = np.ones((2, 16), "float32"), -np.ones((6000, 16), "float32")
    y[5000, :8] = 1
    x, y, divisors = cores.arrays(x, y, np.array([[0], [2]], "float32"))
    found = searching(lambda: (kf.Vi(x).dot(kf.Vj(y)) / kf.Vi(divisors)).min_argmin("j"))
    np.testing.assert_equal(found, ([[np.nan], [-8]], [[5000], [0]]))


@pytest.mark.parametrize("cores", ["emulated"], indirect=True)
def test_a_factor_that_jumps_at_some_norm_is_no_search(cores, monkeypatch):
    monkeypatch.setattr(search, "pays", lambda problem, sizes: True)
    x, y = cores.arrays(*normal((2, 16), (300, 16)))
    f = kf.Vi(x).dot(kf.Vj(y)) * kf.where(kf.Vj(y).sqnorm() != 16, 1.0, -50.0)
    assert "filter_and_refine({" not in kf.explain(lambda: f.argmin("j")).kernels[0].source


@pytest.mark.parametrize("cores", [slow()], indirect=True)
def test_a_factor_that_peaks_at_some_norm(cores, searching):
    x, y = np.ones((2, 16), "float32"), np.full((300, 16), 2, "float32")
    y[200] = 1
    x, y = cores.arrays(x, y)
    gap = kf.Vj(y).sqnorm() + -16.0
    (found,) = searching(lambda: [(kf.Vi(x).dot(kf.Vj(y)) * (1 + 1 / (gap * gap * 1e9 + 1e-3))).argmax("j")])
    np.testing.assert_array_equal(found, 200)
