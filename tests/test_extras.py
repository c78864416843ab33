"""The extras that messages and the manual tell users to install. `.ci/extras` installs them."""

import re
import tomllib
from importlib import metadata
from pathlib import Path

from kernfold._core.runtime import cuda_packages

ROOT = Path(__file__).parents[1]
EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]


def named_in(*patterns):
    text = "".join(path.read_text("utf-8") for pattern in patterns for path in ROOT.glob(pattern))
    found = re.findall(r'pip install "\.\[([\w,-]+)\]"|[Tt]he `?([\w-]+)`? extra\b(?! memory)', text)
    return {name for names in found for name in "".join(names).split(",")}


def test_every_extra_that_is_named_exists():
    assert {"demo", "opencl", "sycl", "tpu", "triton"} <= named_in("src/**/*.py") <= EXTRAS.keys()
    assert {"cuda", "cuda12"} == set(cuda_packages.EXTRAS.values()) <= EXTRAS.keys()
    assert named_in("README.md", "docs/**/*.md", "examples/**/*.py") <= EXTRAS.keys()


def test_the_tpu_extra_leads_to_libtpu():
    """It is never installed, since libtpu calls a cloud's metadata server when it is loaded."""
    assert EXTRAS["tpu"] == ["jax[tpu]"]
    assert any(re.fullmatch(r"libtpu\b.*; extra == .tpu.", each) for each in metadata.requires("jax"))
