"""Drivers and packages for CUDA 12 and 13, which are only pretended here."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import need

import kernfold as kf
from kernfold._core.runtime import cuda, cuda_packages, launch, triton

FOR_12 = {"cuda-bindings": "12.9.1", "jax-cuda12-plugin": "0.11.2", "jax-cuda12-pjrt": "0.11.2"}
FOR_13 = {
    "cuda-bindings": "13.0.3",
    "jax-cuda13-plugin": "0.11.2",
    "jax-cuda13-pjrt": "0.11.2",
    "nvidia-cuda-nvrtc": "13",
}
FROM_13 = 'pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt nvidia-cuda-nvrtc && pip install ".[cuda12]"'


@pytest.fixture
def machine(monkeypatch):
    def pretend(driver, packages):
        monkeypatch.setattr(cuda_packages, "driver_version", lambda: driver)
        monkeypatch.setattr(cuda_packages, "version_of", packages.get)

    return pretend


@pytest.mark.parametrize(
    ("driver", "packages", "cause", "command"),
    [
        ((11, 8), FOR_12, "only CUDA 11.8", "ubuntu-drivers install"),
        ((12, 4), {}, "no CUDA plugin", ': pip install ".[cuda12]"'),
        ((13, 0), {}, "no CUDA plugin", ': pip install ".[cuda]"'),
        ((12, 4), FOR_13, "jax-cuda13-plugin is for CUDA 13, but the NVIDIA driver supports only CUDA 12.4", FROM_13),
        ((12, 8), FOR_12 | FOR_13, "both", FROM_13),
        (
            (13, 1),
            FOR_12 | FOR_13,
            "both",
            'pip uninstall -y jax-cuda12-plugin jax-cuda12-pjrt && pip install ".[cuda]"',
        ),
    ],
)
def test_diagnostics_gives_the_cause_and_the_command(machine, driver, packages, cause, command):
    cuda.why_unavailable()  # The answer is kept, so it must be this machine's.
    machine(driver, packages)
    message = kf.diagnostics()["why_jax_lacks_the_gpu"]
    assert cause in message and command in message


@pytest.mark.parametrize(("driver", "packages"), [(None, {}), ((12, 2), FOR_12), ((13, 0), FOR_12), ((14, 0), FOR_13)])
def test_packages_that_suit_the_driver_get_no_message(machine, driver, packages):
    machine(driver, packages)
    assert cuda_packages.why_jax_lacks_the_gpu() is None


def test_the_cuda_backend_names_what_is_newer_than_the_driver(machine, monkeypatch):
    machine((12, 4), FOR_13)
    assert cuda._start().startswith("cuda-bindings is for CUDA 13") and FROM_13 in cuda._start()
    machine((11, 4), {})
    assert "driver 525" in cuda._start()
    machine((12, 4), FOR_12 | {"nvidia-cuda-nvrtc": "13.0"})
    monkeypatch.setattr(cuda, "compiler_version", lambda: "13.0")
    message = cuda.why_no_compiler.__wrapped__()
    assert message.startswith("NVRTC is for CUDA 13") and "uninstall -y nvidia-cuda-nvrtc &&" in message


def test_triton_assembles_with_cuda_12_for_such_a_driver(machine):
    need("triton")
    machine((12, 8), FOR_12)
    source = "import triton.language as tl\nfrom triton import jit\n@jit\ndef twelve(x):\n    tl.store(x, 12)\n"
    signature = launch.parameters((launch.Output((1,), "int32"),), None)
    compiled = triton.compile_kernel(launch.Kernel(source, "twelve", 1, 1, 1), signature, "sm_120")
    assert b"release 12." in compiled.binary and b"release 13." not in compiled.binary


@pytest.mark.parametrize(("version", "extras"), [("12.4", "[demo,cuda12]"), ("13.0", "[demo,cuda]"), (None, "[demo]")])
def test_dev_chooses_the_extra_by_the_driver(tmp_path, version, extras):
    for name in "dev", "pyproject.toml":
        shutil.copy(Path(__file__).parents[2] / name, tmp_path)
    (tools := tmp_path / ".venv/bin").mkdir(parents=True)
    gpu = f"echo 'GPU 0'; echo '| Driver Version: 550.54   CUDA Version: {version} |'" if version else "exit 9"
    for name, body in {"nvidia-smi": gpu, "uv": "exit 1", "pip": 'echo "$@"', "kernfold": "true"}.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{tools}{os.pathsep}{os.environ['PATH']}"}
    assert extras in subprocess.check_output([tmp_path / "dev", "demo"], env=environment, text=True)
