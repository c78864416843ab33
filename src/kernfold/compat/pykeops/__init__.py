"""PyKeOps's interface, on kernfold's formulas. The same classes serve NumPy and PyTorch."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kernfold._core.errors import UnsupportedError
from kernfold._core.runtime import cuda
from kernfold.compat.pykeops import _methods, cluster, config, utils
from kernfold.compat.pykeops._generic import (
    Genred,
    KernelSolve,
    conjugate_gradient_solver,
    generic_argkmin,
    generic_argmin,
    generic_logsumexp,
    generic_sum,
)
from kernfold.compat.pykeops._installation import check_health, test_numpy_bindings, test_torch_bindings
from kernfold.compat.pykeops._lazy import ComplexLazyTensor, LazyTensor, Pm, Var, Vi, Vj
from kernfold.compat.pykeops.config import get_build_folder

__all__ = [
    "ComplexLazyTensor",
    "Genred",
    "KernelSolve",
    "LazyTensor",
    "Pm",
    "Vi",
    "Vj",
    "cluster",
    "config",
    "generic_argkmin",
    "generic_argmin",
    "generic_logsumexp",
    "generic_sum",
    "install",
    "utils",
]
__version__, verbose, default_device_id = "2.3", False, 0


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """kernfold prints nothing unasked, and looks after its own cache."""


set_verbose = set_build_folder = clean_pykeops = _do_nothing


def _package(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members, __path__=[], __spec__=ModuleSpec(name, None, is_package=True))
    return module


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def _modules(root: str) -> dict[str, ModuleType]:
    """What lies under PyKeOps's root, by full name."""
    lazy = _named(LazyTensor, ComplexLazyTensor, Vi, Vj, Pm)
    generic = _named(generic_sum, generic_logsumexp, generic_argmin, generic_argkmin)
    contents: dict[str, dict[str, Any]] = {
        "common": {},
        "common.gpu_utils": {"get_gpu_number": cuda.device_count},
        "common.lazy_tensor": {"GenericLazyTensor": LazyTensor, "ComplexGenericLazyTensor": ComplexLazyTensor},
        "common.operations": {"ConjugateGradientSolver": conjugate_gradient_solver},
    }
    modules: dict[str, ModuleType] = {f"{root}.config": config}
    for name, check in (("numpy", test_numpy_bindings), ("torch", test_torch_bindings)):
        contents |= {
            name: lazy | generic | _named(Genred, KernelSolve) | {"cluster": cluster, "utils": utils, "config": config},
            f"{name}.generic": {},
            f"{name}.generic.generic_ops": generic,
            f"{name}.generic.generic_red": _named(Genred),
            f"{name}.lazytensor": {},
            f"{name}.lazytensor.LazyTensor": lazy | _named(Var),
            f"{name}.operations": _named(KernelSolve),
            f"{name}.test_install": _named(check),
        }
        modules |= {f"{root}.{name}.cluster{part}": cluster for part in ("", ".grid_cluster", ".matrix", ".utils")}
        modules[f"{root}.{name}.utils"] = utils
    for name, members in contents.items():
        modules[f"{root}.{name}"] = _package(f"{root}.{name}", **members)
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(modules[f"{root}.{parent}"], own, modules[f"{root}.{name}"])
    return modules


def __getattr__(name: str) -> Any:
    if name in ("numpy_found", "torch_found", "show_cuda_status"):
        return getattr(config, "gpu_available" if name == "show_cuda_status" else name)
    raise AttributeError(f"kernfold's pykeops has no {name!r}.")


def install() -> None:
    """Make `import pykeops` give this package, in this process. Call it before anything imports PyKeOps."""
    if (present := sys.modules.get("pykeops")) is not None:
        if getattr(present, "config", None) is config:
            return
        raise UnsupportedError("PyKeOps itself is already imported. Call install() before anything that imports it.")
    modules = _modules("pykeops")
    members: dict[str, Any] = {name: modules[f"pykeops.{name}"] for name in ("common", "config", "numpy", "torch")}
    members |= _named(check_health, get_build_folder, test_numpy_bindings, test_torch_bindings, __getattr__)
    members |= {"set_verbose": set_verbose, "set_build_folder": set_build_folder, "clean_pykeops": clean_pykeops}
    members |= {"__version__": __version__, "verbose": verbose, "default_device_id": default_device_id}
    sys.modules.update(modules, pykeops=_package("pykeops", **members))
    # Programs import the compiler only to set its switches.
    sys.modules.setdefault("keopscore", _package("keopscore"))


_methods.attach()
sys.modules.update(_modules(__name__))
common, numpy, torch = (sys.modules[f"{__name__}.{name}"] for name in ("common", "numpy", "torch"))
