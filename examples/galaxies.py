"""Two disc galaxies collide, and every body pulls on every other through one sum to a tolerance.

Its arguments are the picture's file, the number of bodies, which is a million on a GPU, and the number of steps.
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw

import kernfold as kf

# G is 1. A galaxy has a disc of scale length 1 / 2 in a Plummer halo, and half of its bodies are in each.
DISC_MASS, HALO_MASS, HALO_RADIUS = 0.25, 1.75, 1.5
SOFTENING, TOLERANCE, STEP = 0.1, 1e-2, 0.1


@jax.jit
def accelerations(x, mass):
    d = kf.Vj(x) - kf.Vi(x)
    return (d * (kf.sqnorm(d) + SOFTENING**2) ** -1.5 * kf.Vj(mass)).sum(over="j", tolerance=TOLERANCE)


@jax.jit
def energy(x, v, mass):
    inverse = kf.rsqrt(kf.sqdist(kf.Vi(x), kf.Vj(x)) + SOFTENING**2)
    potential = (inverse * kf.Vj(mass)).sum(over="j", tolerance=TOLERANCE / 10)[:, 0] - mass / SOFTENING
    return (mass * ((v * v).sum(1) - potential)).sum() / 2


@jax.jit
def advance(x, v, a, mass):
    """One step of leapfrog."""
    x = x + STEP * v + STEP**2 / 2 * a
    following = accelerations(x, mass)
    return x, v + STEP / 2 * (a + following), following


def galaxy(rng, count, tilt):
    """Positions, velocities and masses: of `count` stars on circular orbits, and then of as many bodies of the halo."""
    radius, angle = rng.gamma(2, 0.5, (count, 1)), rng.uniform(0, 2 * np.pi, count)
    outward = np.stack([np.cos(angle), np.sin(angle), 0 * angle], 1)
    directions = rng.normal(size=(count, 3))
    distance = HALO_RADIUS / np.sqrt(rng.uniform(0, 0.97, (count, 1)) ** (-2 / 3) - 1)
    halo = distance * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    x = np.vstack([radius * outward + rng.normal(0, [0, 0, 0.05], (count, 3)), halo])
    mass = np.repeat([DISC_MASS, HALO_MASS], count) / count

    pull = -(np.asarray(accelerations(x, mass))[:count] * outward).sum(1, keepdims=True)
    orbits = np.sqrt(radius * pull.clip(0)) * np.cross([0, 0, 1], outward) + rng.normal(0, 0.04, (count, 3))
    spread = np.sqrt((DISC_MASS + HALO_MASS) / 6 / np.hypot(distance, HALO_RADIUS))
    v = np.vstack([orbits, spread * rng.normal(size=(count, 3))])
    turn = np.array([[1, 0, 0], [0, np.cos(tilt), np.sin(tilt)], [0, -np.sin(tilt), np.cos(tilt)]])
    return x @ turn, v @ turn, mass


def encounter(bodies):
    """The two fall together on a nearly parabolic orbit, in the sense in which they spin."""
    rng, place, speed = np.random.default_rng(0), np.array([-5, -2.0, 0]), np.array([0.4, -0.05, 0])
    (x, v, mass), (y, w, _) = galaxy(rng, bodies // 4, 0.2), galaxy(rng, bodies // 4, -0.7)
    return np.vstack([x + place, y - place]), np.vstack([v + speed, w - speed]), np.tile(mass, 2)


def picture(snapshots, side=320, reach=11):
    """The stars from above, in a colour for each galaxy."""
    image = Image.new("RGB", (side * 2, side * 2))
    for at, (age, x) in enumerate(snapshots):
        stars = np.asarray(x).reshape(2, 2, -1, 3)[:, 0]
        counts = [np.histogram2d(-each[:, 1], each[:, 0], side, [(-reach, reach)] * 2)[0] for each in stars]
        light = np.stack(counts, -1) @ [[0.35, 0.6, 1], [1, 0.6, 0.3]] * (1e5 / stars.shape[1])
        panel = Image.fromarray((255 * (np.arcsinh(2 * light) / 6.5).clip(0, 1)).astype("uint8"))
        ImageDraw.Draw(panel).text((8, 8), f"t = {age:.0f}", "white")
        image.paste(panel, (at % 2 * side, at // 2 * side))
    return image


if __name__ == "__main__":
    bodies = int(sys.argv[2]) if len(sys.argv) > 2 else 10**6 if jax.default_backend() == "gpu" else 20_000
    steps = int(sys.argv[3]) if len(sys.argv) > 3 else 320
    x, v, mass = map(jnp.asarray, encounter(bodies))
    a, energies, snapshots, began = accelerations(x, mass), [energy(x, v, mass)], [], time.perf_counter()
    for step in range(1, steps + 1):
        x, v, a = jax.block_until_ready(advance(x, v, a, mass))
        print(f"\r{len(x):,} bodies: step {step} of {steps}, {time.perf_counter() - began:.0f} s", end="", flush=True)
        if 4 * step // steps > len(snapshots):
            snapshots.append((step * STEP, x))
            energies.append(energy(x, v, mass))
    print(f"\nenergy: {energies[0]:.4f}, within {np.ptp(energies):.0e}")
    picture(snapshots).save(sys.argv[1] if len(sys.argv) > 1 else "galaxies.jpg", quality=80)
