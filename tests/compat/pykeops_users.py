"""Libraries that are built on PyKeOps, run on the drop-in. It takes PyKeOps's name, so this is a program of its own."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import kernfold.compat.pykeops

# One of each kind of test. All of them take half a minute.
QUICK = "block_sparse_reduction complex complex_numpy lazytensor_gaussian_inplace numpy transpose"


def assert_same(found, right, tolerance):
    for ours, dense in zip(found, right, strict=True):
        np.testing.assert_allclose(ours.detach(), dense.detach(), rtol=0, atol=tolerance * dense.abs().max().item())


def geomloss():
    from geomloss import SamplesLoss

    def loss(backend, name, **options):
        value = SamplesLoss(name, backend=backend, **options)(x, y)
        return value, *torch.autograd.grad(value, x)

    x, y = torch.rand(150, 2, dtype=torch.float64, requires_grad=True), torch.rand(200, 2, dtype=torch.float64) ** 2
    assert_same(loss("online", "sinkhorn"), loss("tensorized", "sinkhorn"), 1e-12)
    # Truncation at 5 widths drops terms of exp(-12.5), and a coarse start moves Sinkhorn's last iterate.
    assert_same(loss("multiscale", "gaussian", blur=0.05), loss("tensorized", "gaussian", blur=0.05), 1e-4)
    sparse = loss("multiscale", "sinkhorn", blur=0.02, scaling=0.9, truncate=20, cluster_scale=0.1)
    assert_same(sparse, loss("multiscale", "sinkhorn", blur=0.02, scaling=0.9, truncate=1e4, cluster_scale=0.1), 1e-6)
    assert_same(sparse[:1], loss("tensorized", "sinkhorn", blur=0.02, scaling=0.9)[:1], 1e-2)


def gpytorch():
    from gpytorch import kernels, settings

    def product(kernel):
        value = kernel.double()(x, y) @ b
        return value, *torch.autograd.grad(value.square().sum(), list(kernel.parameters()))

    x, y, b = (torch.rand(shape, dtype=torch.float64) for shape in ((2, 30, 2), (2, 40, 2), (40, 2)))
    with settings.max_cholesky_size(2):
        for name in ("RBFKernel", "MaternKernel", "PeriodicKernel"):
            lazy = getattr(kernels.keops, name)()
            assert kernfold.explain(product, lazy).kernels
            assert_same(product(lazy), product(getattr(kernels, name)()), 1e-12)


class Seeds:
    """Some of them draw data without a seed, and the block-sparse one fails on some data even in exact arithmetic."""

    def pytest_runtest_setup(self):
        np.random.seed(0)
        torch.manual_seed(0)

    pytest_collectstart = pytest_runtest_setup


def its_own_tests(folder, names):
    files = [str(folder / f"test_{name}.py") for name in names] or [str(folder)]
    options = ["-q", "--import-mode=importlib", "-p", "no:cacheprovider", f"--rootdir={folder}", "--tb=short"]
    assert pytest.main([*files, *options], plugins=[Seeds()]) == 0


if __name__ == "__main__":
    shipped = Path(importlib.util.find_spec("pykeops").origin).parent / "test"
    kernfold.compat.pykeops.install()
    torch.manual_seed(0)
    # GeomLoss rounds its temperature to the default dtype.
    torch.set_default_dtype(torch.float64)
    geomloss()
    gpytorch()
    torch.set_default_dtype(torch.float32)
    its_own_tests(shipped, [] if "--all" in sys.argv else QUICK.split())
    assert "jax" not in sys.modules
