"""A Gaussian process learns a length scale for each feature of the diabetes data, without storing the kernel matrix.

The data are from Efron, Hastie, Johnstone and Tibshirani, "Least Angle Regression" (2004), as scikit-learn ships them.
Its arguments are the picture's file and the number of patients.
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image, ImageDraw
from scipy.optimize import minimize
from sklearn.datasets import load_diabetes

import kernfold as kf

DATA = load_diabetes()
PATIENTS = int(sys.argv[2]) if len(sys.argv) > 2 else len(DATA.data)
X, Y = (((array - array.mean(0)) / array.std(0))[:PATIENTS].astype("float32") for array in (DATA.data, DATA.target))


def loss(theta):
    """Minus the log marginal likelihood. theta has the logs of the length scales and of the two variances."""
    z, (signal, noise) = X / jnp.exp(theta[:-2]), jnp.exp(theta[-2:])
    kernel = signal * kf.exp(-kf.sqdist(kf.Vi(z), kf.Vj(z)) / 2)
    nystrom = kf.nystrom(kernel, len(Y) // 2)
    fit = Y @ kernel.solve(Y, noise, preconditioner=nystrom)
    return (fit + kernel.logdet(noise, probes=128, preconditioner=nystrom) + len(Y) * np.log(2 * np.pi)) / 2


def dense_loss(theta):
    """The same by a Cholesky factorization, for comparison."""
    z, (signal, noise) = X / jnp.exp(theta[:-2]), jnp.exp(theta[-2:])
    factor = jnp.linalg.cholesky(signal * jnp.exp(-((z[:, None] - z) ** 2).sum(-1) / 2) + noise * jnp.eye(len(z)))
    white = jax.scipy.linalg.solve_triangular(factor, Y, lower=True)
    return (white @ white + len(Y) * np.log(2 * np.pi)) / 2 + jnp.log(factor.diagonal()).sum()


def learn(function, name):
    """Run L-BFGS, and return the best theta."""
    both, steps = jax.jit(jax.value_and_grad(function)), itertools.count(1)

    def show(intermediate_result):
        print(f"\r{name}: step {next(steps)}, loss {intermediate_result.fun:.2f}", end="", flush=True)

    def on_host(theta):
        return [np.asarray(each, float) for each in both(theta)]

    start = np.append(np.ones(X.shape[1]), [0, 0])
    found = minimize(on_host, start, jac=True, bounds=[(-3, 6)] * len(start), callback=show, tol=1e-6)
    print()
    return found.x


def picture(ours, dense, width=640, height=300, margin=40):
    """A feature matters as much as its length scale is short."""
    image = Image.new("RGB", (width, height), "white")
    draw, relevances = ImageDraw.Draw(image), np.exp(-np.array([ours[:-2], dense[:-2]]))

    def at(feature, value):
        return margin + (feature + 0.5) / X.shape[1] * (width - 2 * margin), height - margin - value / 0.4 * (
            height - 2 * margin
        )

    for tick in np.arange(5) / 10:
        draw.line([at(-0.5, tick), at(X.shape[1] - 0.5, tick)], "#dddddd")
        draw.text(at(-0.55, tick), f"{tick:.1f}", "black", anchor="rm")
    draw.text(at(-0.5, 0.42), "1 / length scale, in standard deviations", "black", anchor="ls")
    for side, (name, colour) in enumerate((("kernfold", "#1f5fbf"), ("dense", "#e8590c"))):
        draw.text(at(7.8 + side, 0.42), name, colour, anchor="ls")
        for feature, value in enumerate(relevances[side]):
            draw.rectangle([at(feature - 0.35 * (1 - side), value), at(feature + 0.35 * side, 0)], colour)
    for feature, name in enumerate(DATA.feature_names):
        draw.text(at(feature, -0.01), name, "black", anchor="mt")
    return image


if __name__ == "__main__":
    ours, dense = learn(loss, "kernfold"), learn(dense_loss, "dense")
    print(f"dense loss at our optimum: {dense_loss(ours):.2f}, and at its own: {dense_loss(dense):.2f}")
    print(
        "length scales:",
        *(f"{name} {scale:.1f}" for name, scale in zip(DATA.feature_names, np.exp(ours), strict=False)),
    )
    picture(ours, dense).save(sys.argv[1] if len(sys.argv) > 1 else "length_scales.png")
