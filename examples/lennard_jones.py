"""Simulate the Kob-Andersen mixture of Lennard-Jones particles in a periodic box, and plot its radial distribution."""

import sys

import numpy as np
from PIL import Image, ImageDraw

import kernfold as kf

# For each two species, the depth of the well and the diameter. Four particles in five are of the first.
EPSILON, SIGMA = np.array([[1.0, 1.5], [1.5, 0.5]]), np.array([[1.0, 0.8], [0.8, 0.88]])
CUTOFF, SKIN, DENSITY, TEMPERATURE, STEP = 2.5, 0.3, 1.2, 1.0, 0.004
EDGES = np.linspace(0, 4, 101)


def potential(squared, epsilon, sigma):
    """The energy of a pair within the cutoff, shifted to vanish there. It takes arrays or formulas."""
    sixth = (sigma * sigma / squared) ** 3
    return 4 * epsilon * (sixth * (sixth - 1) - CUTOFF**-6 * (CUTOFF**-6 - 1))


class Mixture:
    def __init__(self, across=12):
        """Start from a cubic lattice with so many particles along each side."""
        rng, count = np.random.default_rng(0), across**3
        self.side = (count / DENSITY) ** (1 / 3)
        self.x = np.indices((across,) * 3).reshape(3, -1).T * (self.side / across)
        self.species = (rng.permutation(count) < count // 5).astype(int)
        self.v = rng.normal(0, TEMPERATURE**0.5, (count, 3))
        self.v -= self.v.mean(0)
        self.list_neighbours()
        self.force = self.forces()

    def formulas(self):
        """Each pair's squared distance by the minimum image, its depth and its diameter."""
        d, a, b = kf.Vi(self.x) - kf.Vj(self.x), kf.Vi(self.species), kf.Vj(self.species)
        return kf.sqnorm(d - self.side * kf.round(d / self.side)), kf.lookup(EPSILON, a, b), kf.lookup(SIGMA, a, b)

    def list_neighbours(self):
        """A Verlet list, which holds until some particle has moved by half the skin."""
        self.x %= self.side
        squared, _, sigma = self.formulas()
        self.i, self.j, _ = ((squared < (CUTOFF * sigma + SKIN) ** 2) & (kf.index("i") < kf.index("j"))).pairs()
        kinds = self.species[self.i], self.species[self.j]
        self.listed_at, self.epsilon, self.sigma = self.x.copy(), EPSILON[kinds], SIGMA[kinds]

    def forces(self):
        d = np.take(self.x, self.i, 0) - np.take(self.x, self.j, 0)
        d -= self.side * np.rint(d / self.side)
        squared = np.einsum("pc,pc->p", d, d)
        ratio = self.sigma**2 / squared
        sixth = ratio * ratio * ratio
        pushes = d.T * np.where(ratio > CUTOFF**-2, 24 * self.epsilon * sixth * (2 * sixth - 1) / squared, 0)
        count = len(self.x)
        return np.stack([np.bincount(self.i, each, count) - np.bincount(self.j, each, count) for each in pushes], -1)

    def advance(self, steps):
        """Velocity Verlet."""
        for _ in range(steps):
            self.v += STEP / 2 * self.force
            self.x += STEP * self.v
            if ((self.x - self.listed_at) ** 2).sum(1).max() > (SKIN / 2) ** 2:
                self.list_neighbours()
            self.force = self.forces()
            self.v += STEP / 2 * self.force

    def energy(self):
        """The total for each particle. It is summed over all pairs, so it checks the list too."""
        squared, epsilon, sigma = self.formulas()
        within = (squared < (CUTOFF * sigma) ** 2) & (kf.index("i") != kf.index("j"))
        return (
            (potential(squared, epsilon, sigma).sum(over="j", where=within).sum() + (self.v**2).sum()) / 2 / len(self.x)
        )

    def radial_distribution(self):
        """g[a, b, bin]: the density of species b round a particle of species a, over its mean."""
        distance, others = self.formulas()[0].sqrt(), kf.index("i") != kf.index("j")
        shells, members = 4 / 3 * np.pi * np.diff(EDGES**3), np.eye(2)[self.species].T
        counts = [members @ distance.histogram(EDGES, where=others & (kf.Vj(self.species) == b)) for b in range(2)]
        return np.stack(counts, 1) / np.outer(members.sum(1), members.sum(1))[..., None] / shells * self.side**3


def picture(g, width=640, height=360, margin=40, top=4):
    image = Image.new("RGB", (width, height), "white")
    draw = ImageDraw.Draw(image)

    def at(r, value):
        return margin + r / EDGES[-1] * (width - 2 * margin), height - margin - value / top * (height - 2 * margin)

    for tick in range(top + 1):
        draw.line([at(0, tick), at(EDGES[-1], tick)], "#dddddd")
        draw.text(at(-0.05, tick), str(tick), "black", anchor="rm")
        draw.text(at(tick, -0.1), str(tick), "black", anchor="mt")
    draw.text(at(0, top + 0.2), "g(r)", "black", anchor="ls")
    draw.text(at(EDGES[-1] / 2, -0.3), "r", "black", anchor="mt")
    for line, (a, b, colour) in enumerate(((0, 0, "#1f5fbf"), (0, 1, "#e8590c"), (1, 1, "#2b8a3e"))):
        draw.line(list(map(at, (EDGES[1:] + EDGES[:-1]) / 2, g[a, b])), colour, 2)
        draw.text(at(3.6, 3.8 - line / 4), "AB"[a] + "AB"[b], colour)
    return image


if __name__ == "__main__":
    mixture = Mixture()
    # The lattice melts while the velocities are rescaled. From then on the energy is constant.
    for _ in range(20):
        mixture.advance(10)
        mixture.v *= (TEMPERATURE / (mixture.v**2).mean()) ** 0.5
    energies, samples = [mixture.energy()], []
    for _ in range(12):
        mixture.advance(25)
        energies.append(mixture.energy())
        samples.append(mixture.radial_distribution())
    g = np.mean(samples, 0)
    print(f"energy for each particle: {energies[0]:.4f}, within {np.ptp(energies):.0e}")
    picture(g).save(sys.argv[1] if len(sys.argv) > 1 else "lennard_jones.png")
