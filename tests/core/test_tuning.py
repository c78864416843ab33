"""Tuning and wisdom. Nothing here depends on how long a kernel takes."""

import concurrent.futures
import functools
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import Setup, assert_close, dense_gaussian, exact, gaussian, need, normal, python

import kernfold as kf
from kernfold._cli.main import main
from kernfold._core.dispatch import tuning, wisdom

SAMPLE = Path(__file__).parents[1] / "samples" / "wisdom-v1.json"
ARRAYS = normal((50, 3), (70, 3), (70, 1))


@pytest.fixture(autouse=True)
def _own_wisdom(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "0")


@pytest.fixture
def exported(tmp_path):
    def export():
        kf.export_wisdom(tmp_path / "exported.json")
        return json.loads((tmp_path / "exported.json").read_text())

    return export


def origin(function, *arrays):
    return kf.explain(function, *arrays).kernels[0].config_source


@pytest.mark.parametrize(
    ("framework", "backend"),
    [
        *[("numpy", "llvm"), ("jax", "xla"), ("jax", "llvm"), ("torch", "llvm")],
        *(pytest.param(framework, "cuda", marks=pytest.mark.gpu) for framework in ("numpy", "jax", "torch", "cupy")),
    ],
)
def test_a_tuned_call_is_right_and_is_remembered(framework, backend, monkeypatch, exported):
    need(framework)
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "1")
    with Setup(framework, backend).entered() as setup:
        arrays, run = setup.arrays(*ARRAYS), jax.jit(gaussian) if framework == "jax" else gaussian
        with kf.options(tune=True):
            assert origin(gaussian, *arrays) == "a heuristic"
            assert not exported()["entries"]
            assert_close(run(*arrays), exact(dense_gaussian, *ARRAYS))
        assert origin(gaussian, *arrays) == "wisdom"
        assert origin(gaussian, arrays[0][:40], *arrays[1:]) == "wisdom"
        assert origin(gaussian, arrays[0][:5], *arrays[1:]) == "a heuristic"
        with kf.options(config={"elements": 64} if backend == "xla" else {"rows": 1}):
            assert origin(gaussian, *arrays) == "the caller"
    assert [entry["backend"] for entry in exported()["entries"]] == [backend]


def test_attention_is_tuned_in_both_directions(exported):
    q, k, v = normal(*[(1, 40, 2, 8)] * 3)

    def gradient(q, backend="xla"):
        return jax.grad(lambda q: (kf.attention(q, k, v, causal=True, backend=backend) ** 2).sum())(q)

    with kf.options(tune=True):
        tuned = jax.jit(gradient)(q)
    assert_close(tuned, jax.jit(lambda q: gradient(q, "reference"))(q))
    assert [kernel.config_source for kernel in kf.explain(gradient, q).kernels] == ["wisdom"] * 2
    assert len(exported()["entries"]) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["pallas", "triton"])
def test_the_kernels_of_attention_are_tuned(name, monkeypatch):
    need(name)
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "5")
    arrays = [jax.numpy.asarray(each, "bfloat16") for each in normal(*[(1, 500, 2, 64)] * 3)]

    def attend(*arrays, backend=name):
        return kf.attention(*arrays, causal=True, backend=backend)

    with kf.options(tune=True):
        assert_close(jax.jit(attend)(*arrays), attend(*arrays, backend="reference"), "bfloat16")
    assert origin(attend, *arrays) == "wisdom"


def test_other_operations_are_tuned_and_their_wisdom_travels(tmp_path):
    x, w = normal((6, 4), (2, 4, 3))

    def product(x):
        return kf.grouped_matmul(x, w, np.array([2, 4]))

    def recurrence(x):
        return kf.linear_attention(*[x[:, None]] * 3)

    with kf.options(tune=True):
        assert_close(product(x), np.concatenate([x[:2] @ w[0], x[2:] @ w[1]]))
        assert_close(jax.jit(recurrence)(x)[:, 0], np.tril(x @ x.T) @ x / 2)
    kf.export_wisdom(tmp_path / "wisdom.json")
    kf.forget_wisdom()
    kf.import_wisdom(tmp_path / "wisdom.json")
    assert origin(product, x) == origin(recurrence, x) == "wisdom"


def _loss(x):
    return kf.linear_cross_entropy(x, jnp.tile(x, (40, 1)), np.arange(len(x)), transpose_w=True, reduction="mean")


TRAINED = {
    "attention": lambda x: kf.attention(*[x[:, None]] * 3, backend="xla"),
    "loss": _loss,
    "recurrence": lambda x: kf.delta_rule(*[x[:, None] / 4] * 3, x[:, :1] * 0 + 0.5, log_decay=-(x[:, :1] ** 2)),
}


@pytest.mark.parametrize("family", ["attention", "loss", pytest.param("recurrence", marks=pytest.mark.slow)])
def test_what_is_tuned_for_inference_leaves_training_alone(family, monkeypatch):
    """The search is replaced by one that stores a configuration, after a look at what it was to time."""
    call, x, timed = TRAINED[family], normal((8, 4)), []

    def tune(topic, choices, default, trial, rival=None):
        timed.append([np.shape(each) for each in trial(default)()])
        wisdom.store(topic, next(tuning._neighbours(default, choices)))

    def gradient(x):
        # Under jit, the call is traced before anything shows that a gradient is taken.
        return jax.grad(jax.jit(lambda x: (call(x) ** 2).sum()))(x)

    def sources(function):
        return [kernel.config_source for kernel in kf.explain(function, x).kernels]

    right = jax.jit(gradient)(x)
    monkeypatch.setattr(tuning, "tune", tune)
    with kf.options(tune=True):
        jax.jit(call)(x)
    assert sources(call) == ["wisdom"] and len(timed) == 1
    # Only attention's two passes have configurations of their own.
    assert sources(gradient) == (["wisdom", "a heuristic"] if family == "attention" else ["a heuristic"] * 2)
    with kf.options(tune=True):
        assert_close(jax.jit(lambda x: gradient(x))(x), right)
    assert set(sources(gradient)) == {"wisdom"} and len(timed) == 2
    # Each operand ends in an axis of 4, and the second trial gave the gradients of two or more.
    before, after = (sum(shape[-1:] == (4,) for shape in shapes) for shapes in timed)
    assert after >= before + 2


def test_the_search_weighs_both_passes(monkeypatch):
    """Candidates are ranked by a cost that is made up, in which the backward pass prefers other blocks."""
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "1000")
    in_jax, x = tuning.in_jax, normal((8, 4))

    def with_costs(*arguments):
        build = in_jax(*arguments)

        def trial(config):
            run = functools.partial(build(config))
            run.cost = abs(config["columns"] - (128 if len(run()) == 1 else 256)) + 1
            return run

        return trial

    monkeypatch.setattr(tuning, "in_jax", with_costs)
    monkeypatch.setattr(tuning, "_gain", lambda old, new: old.cost / new.cost)
    monkeypatch.setattr(tuning, "_neighbours", lambda config, _: [{**config, "columns": 256}])
    with kf.options(tune=True):
        for function in _loss, jax.grad(_loss):
            jax.eval_shape(function, x)
    assert [kf.explain(each, x).kernels[0].config["columns"] for each in (_loss, jax.grad(_loss))] == [128, 256]


def test_training_on_tensors_is_tuned_apart(exported):
    need("torch")
    import torch

    x, w = map(torch.tensor, normal((8, 4), (4, 30)))
    with kf.options(tune=True):
        for hidden in x, x.clone().requires_grad_():
            loss = kf.linear_cross_entropy(hidden, w, torch.arange(8), reduction="sum")
    loss.backward()
    assert_close(hidden.grad, (((x @ w).softmax(1) - torch.eye(8, 30)) @ w.T).numpy())
    assert len(exported()["entries"]) == 2


def test_the_search_takes_the_fastest_of_the_right_candidates(monkeypatch):
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "1000")
    monkeypatch.setattr(tuning, "_gain", lambda old, new: old.cost / new.cost)

    def trial(config):
        def run():
            return [np.array([np.nan, 1.001 if config["rows"] == 16 else 1], "float32")]

        if config["tile"] == 64:
            raise MemoryError
        assert config["shortcuts"] == 0
        run.cost = 1 / (config["rows"] * config["tile"])
        return run

    topic = wisdom.Topic("formula", "llvm", "a device", "a problem", (1,))
    choices = {"rows": range(1, 17), "tile": (16, 32, 64), "shortcuts": (0, 1)}
    tuning.tune(topic, choices, {"rows": 2, "tile": 16, "shortcuts": 0}, trial)
    assert wisdom.find(topic) == {"rows": 8, "tile": 32}


def test_wisdom_travels_and_is_used(tmp_path, exported):
    with kf.options(backend="llvm"):
        with kf.options(tune=True):
            gaussian(*ARRAYS)
        document = exported()
        kf.forget_wisdom()
        assert origin(gaussian, *ARRAYS) == "a heuristic"
        document["entries"][0]["config"]["rows"] = 3
        # As an editor on Windows saves it.
        (tmp_path / "edited.json").write_text(json.dumps(document, indent=4), "utf-8-sig", newline="\r\n")
        kf.import_wisdom(tmp_path / "edited.json")
        assert kf.explain(gaussian, *ARRAYS).kernels[0].config["rows"] == 3
        assert_close(gaussian(*ARRAYS), exact(dense_gaussian, *ARRAYS))
    kf.import_wisdom(SAMPLE)
    assert len(exported()["entries"]) == 3


def test_a_file_of_version_1_opens_whole(exported, capsys):
    assert main(["wisdom", "import", str(SAMPLE)]) == 0
    assert exported() == json.loads(SAMPLE.read_text())
    assert main(["wisdom"]) == 0
    assert "llvm on" in capsys.readouterr().out
    assert main(["wisdom", "forget"]) == 0
    assert exported() == {"version": 1, "entries": []}


def test_wisdom_of_version_1_still_finds_its_formula(tmp_path, exported):
    def density(x):
        return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).sum(over="j")

    x = ARRAYS[0].astype("float32")
    with kf.options(backend="llvm", tune=True):
        density(x)
    here = exported()["entries"][0]["device"]
    kf.forget_wisdom()
    (tmp_path / "old.json").write_text(SAMPLE.read_text().replace('"AMD EPYC"', json.dumps(here)))
    kf.import_wisdom(tmp_path / "old.json")
    with kf.options(backend="llvm"):
        assert origin(density, x) == "wisdom"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"entries"', "entries", "not JSON"),
        ('"version": 1', '"version": 2', "Upgrade"),
        ('"version": 1', '"version": "1"', "no version"),
        ('"entries"', '"other"', "no list"),
        ('"lanes": 8', '"lanes": 7', "must be one of"),
        ('"lanes": 8', '"lanes": "8; abort()"', "whole numbers"),
        ('"lanes": 8', '"lanes": true', "whole numbers"),
        ('"lanes": 8', '"colour": 8', "keys of the llvm backend"),
        ('"lanes": 8', '"shortcuts": 1', "changes results"),
        ('"llvm"', '"other"', "no kernel"),
        ('"sizes"', '"lengths"', "'sizes' is missing"),
    ],
)
def test_a_bad_file_is_refused_whole(old, new, cause, tmp_path, exported):
    kf.import_wisdom(SAMPLE)
    before, text = exported(), SAMPLE.read_text().replace('"rows": 256', '"rows": 32')
    assert old in text
    (tmp_path / "bad.json").write_text(text.replace(old, new))
    with pytest.raises(kf.ValidationError, match=cause):
        kf.import_wisdom(tmp_path / "bad.json")
    assert exported() == before


@pytest.mark.parametrize("damage", [lambda text: text[:50], lambda text: text.replace('"tile": 128', '"tile": 0')])
def test_damaged_wisdom_in_the_cache_gives_a_warning_and_the_default(damage):
    with kf.options(backend="llvm", tune=True):
        gaussian(*ARRAYS)
    (path,) = wisdom.folder().iterdir()
    path.write_text(damage(path.read_text()))
    kf.import_wisdom(SAMPLE)
    with kf.options(backend="llvm"), pytest.warns(RuntimeWarning, match="not used"):
        assert_close(gaussian(*ARRAYS), exact(dense_gaussian, *ARRAYS))


def test_a_folder_that_cannot_be_written_costs_one_search(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path / "file" / "cache"))
    with kf.options(backend="llvm", tune=True):
        gaussian(*ARRAYS)
        assert origin(gaussian, *ARRAYS) == "wisdom"
    kf.forget_wisdom()


def test_processes_lose_nothing_of_each_others(exported):
    program = """
        from kernfold._core.dispatch import wisdom
        for at in range(100):
            for device in ("shared", "{}"):
                wisdom.store(wisdom.Topic("formula", "llvm", device, str(at), (1,)), {{"rows": 2}})
    """
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        list(pool.map(python, map(program.format, "abc")))
    assert len(exported()["entries"]) == 400
