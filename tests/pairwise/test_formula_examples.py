"""The programs in examples/ that use formulas."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from support import need, sqdist


def run(name):
    need("sklearn")
    return SimpleNamespace(
        **runpy.run_path(str(Path(__file__).parents[2] / "examples" / f"{name}.py"), None, "__main__")
    )


def test_the_gaussian_process_has_the_dense_posterior():
    gp = run("gaussian_process")
    own, across = (np.exp(-sqdist(gp.x, points)[..., 0] / (2 * gp.WIDTH**2)) for points in (gp.x, gp.queries))
    solved = np.linalg.solve(own + gp.NOISE * np.eye(len(own)), across)
    np.testing.assert_allclose([gp.mean, gp.variance], [gp.y @ solved, 1 - (across * solved).sum(0)], atol=1e-7)


def test_digits_are_clustered_and_classified():
    digits = run("digits")
    means = np.stack([digits.images[digits.clusters == cluster].mean(0) for cluster in range(10)])
    np.testing.assert_array_equal(digits.clusters, sqdist(digits.images, means)[..., 0].argmin(1))
    assert digits.agreeing > 0.75 * len(digits.labels)
    assert digits.right.mean() > 0.96


def test_registration_undoes_the_motion(tmp_path, monkeypatch):
    need("PIL")
    monkeypatch.setattr(sys, "argv", ["registration.py", str(tmp_path / "picture.png")])
    found = run("registration")
    original = (found.source - found.SHIFT) @ found.rotation(-found.ANGLE)
    # Within one pixel of the photograph, which is 427 high.
    assert abs(found.source @ found.turn + found.shift - original).max() < 1 / 427
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_mixture_conserves_its_energy_and_has_the_known_structure(tmp_path, monkeypatch):
    need("PIL")
    monkeypatch.setattr(sys, "argv", ["lennard_jones.py", str(tmp_path / "picture.png")])
    found = run("lennard_jones")
    mixture, radii = found.mixture, (found.EDGES[1:] + found.EDGES[:-1]) / 2
    # The kinetic energy of a particle is 1.5.
    assert np.ptp(found.energies) < 1e-3

    gaps = abs(mixture.x[:, None] - mixture.x) % mixture.side
    r = np.sqrt((np.minimum(gaps, mixture.side - gaps) ** 2).sum(-1)) + np.diag(np.full(len(gaps), np.inf))
    epsilon, sigma = (table[mixture.species][:, mixture.species] for table in (found.EPSILON, found.SIGMA))
    pair = np.where(r < 2.5 * sigma, 4 * epsilon * ((sigma / r) ** 12 - (sigma / r) ** 6 - 2.5**-12 + 2.5**-6), 0)
    np.testing.assert_allclose(found.energies[-1], (pair.sum() + (mixture.v**2).sum()) / 2 / len(r), rtol=1e-10)
    unlike = r[mixture.species == 0][:, mixture.species == 1]
    expected = np.histogram(unlike, found.EDGES)[0] / unlike.size / (4 / 3 * np.pi * np.diff(found.EDGES**3))
    np.testing.assert_allclose(found.samples[-1][0, 1], expected * mixture.side**3)
    # The first peaks lie a little inside the potentials' minima, at 1.12 diameters.
    np.testing.assert_allclose(radii[found.g[0].argmax(-1)], [1.06, 0.86], atol=0.05)
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_learned_length_scales_reach_the_dense_optimum(tmp_path, monkeypatch, capsys, on_the_cpu):
    need("PIL")
    monkeypatch.setattr(sys, "argv", ["length_scales.py", str(tmp_path / "picture.png"), "200"])
    found = run("length_scales")

    def loss(theta):
        z = found.X / np.exp(theta[:-2])
        matrix = np.exp(theta[-2] - sqdist(z, z)[..., 0] / 2) + np.exp(theta[-1]) * np.eye(len(z))
        return (found.Y @ np.linalg.solve(matrix, found.Y) + np.linalg.slogdet(matrix)[1]) / 2

    # One standard error in one of the twelve parameters would cost 0.5.
    assert loss(found.ours) < loss(found.dense) + 0.25 < loss(np.append(np.ones(10), [0, 0])) - 10
    assert "kernfold: step 2" in capsys.readouterr().out
    assert (tmp_path / "picture.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "bodies", [pytest.param(1000, marks=pytest.mark.slow), pytest.param(200_000, marks=pytest.mark.gpu)]
)
def test_the_galaxies_feel_newtons_forces_and_keep_their_energy(bodies, tmp_path, monkeypatch, capsys):
    need("PIL")
    monkeypatch.setattr(sys, "argv", ["galaxies.py", str(tmp_path / "picture.jpg"), str(bodies), "40"])
    found = run("galaxies")
    x, mass = np.asarray(found.x, float), np.asarray(found.mass, float)
    d = x - x[:: bodies // 50, None]
    expected = (d * (mass / ((d * d).sum(-1) + found.SOFTENING**2) ** 1.5)[..., None]).sum(1)
    assert np.linalg.norm(found.a[:: bodies // 50] - expected) < found.TOLERANCE * np.linalg.norm(expected)
    assert np.ptp(found.energies) < 1e-3 * -found.energies[0]
    assert "step 2 of 40" in capsys.readouterr().out
    assert (tmp_path / "picture.jpg").read_bytes().startswith(b"\xff\xd8")
