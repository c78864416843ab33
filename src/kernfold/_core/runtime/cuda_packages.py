"""Whether the installed packages suit the NVIDIA driver, and the command that mends them."""

from __future__ import annotations

import ctypes
import functools
import sys

_OLDEST = 12
EXTRAS = {12: "cuda12", 13: "cuda"}


@functools.cache
def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports. Asking needs no package, and does not start the driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    driver.cuDriverGetVersion(ctypes.byref(number := ctypes.c_int()))
    return divmod(number.value // 10, 100) if number.value else None


def major() -> int:
    """The CUDA whose packages to use."""
    version = driver_version()
    return _OLDEST if version and version[0] <= _OLDEST else max(EXTRAS)


def version_of(package: str) -> str | None:
    import importlib.metadata  # It takes a quarter of the time of `import kernfold`.

    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def how_to_install() -> str:
    """A JAX plugin for another CUDA would clash with the right one, and NVRTC 13 would be loaded in place of 12."""
    others = [f"jax-cuda{each}-{part}" for each in EXTRAS if each != major() for part in ("plugin", "pjrt")]
    clashing = " ".join(filter(version_of, [*others, *["nvidia-cuda-nvrtc"] * (major() == 12)]))
    extra, removal = EXTRAS[major()], clashing and f"pip uninstall -y {clashing} && "
    return f'Install the {extra} extra: {removal}pip install ".[{extra}]" in a clone of kernfold.'


def why_driver_is_too_old() -> str | None:
    if not (version := driver_version()) or version[0] >= _OLDEST:
        return None
    return (
        f"The NVIDIA driver supports only CUDA {version[0]}.{version[1]}, and kernfold needs CUDA {_OLDEST}. "
        "Install driver 525 or later, on Ubuntu by: sudo ubuntu-drivers install."
    )


def why_too_new(package: str, built_for: int) -> str | None:
    """A driver runs what was built for its own major version of CUDA, or for an earlier one."""
    if not (version := driver_version()) or built_for <= version[0]:
        return None
    supported = f"the NVIDIA driver supports only CUDA {version[0]}.{version[1]}"
    return why_driver_is_too_old() or f"{package} is for CUDA {built_for}, but {supported}. {how_to_install()}"


def why_jax_lacks_the_gpu() -> str | None:
    """Without a driver there is no GPU to lack."""
    if not driver_version() or why_driver_is_too_old():
        return why_driver_is_too_old()
    match [each for each in EXTRAS if version_of(f"jax-cuda{each}-plugin")]:
        case []:
            return f"JAX has no CUDA plugin. {how_to_install()}"
        case [only]:
            return why_too_new(f"jax-cuda{only}-plugin", only)
    return f"JAX has plugins for both CUDA 12 and CUDA 13. {how_to_install()}"
