"""Finding out what a function would run."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from kernfold._core import threads
from kernfold._core.dispatch.dry_run import NeedsTracingError, dry_run
from kernfold._core.report import KernelReport, Report


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """A `Report` of the kernels that `fn(*args, **kwargs)` would run, with their backends, configurations and sources.

    None of them is compiled or launched. JAX arrays are traced, as under `jit`. With other arrays `fn` itself runs,
    and sees zeros in place of each kernel's results. Where pruning depends on the data, a sample runs on the CPU.

    >>> import kernfold as kf
    >>> report = kf.explain(lambda x: (kf.Vi(x) * kf.Vj(x)).sum(over="j"), [1.0, 2.0, 3.0])
    >>> [(kernel.rows, kernel.columns) for kernel in report.kernels]
    [(3, 3)]
    """
    with contextlib.ExitStack() as stack:
        calls = stack.enter_context(dry_run())
        stack.enter_context(warnings.catch_warnings(action="ignore", category=RuntimeWarning))
        if torch := threads.imported("torch"):
            # Otherwise a backward pass runs on another thread, where it would be launched for real.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if "jax" not in sys.modules:
            with contextlib.suppress(NeedsTracingError):
                fn(*args, **kwargs)
                return Report(tuple(call.report() for call in calls))
            calls.clear()
        traced = _traced(fn, args, kwargs)
    return Report((*(call.report() for call in calls), *traced))


def _traced(fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[KernelReport]:
    import jax

    from kernfold._core.dispatch.traced import collect, given

    leaves, tree = jax.tree.flatten((args, kwargs))
    arrays = {at: leaf for at, leaf in enumerate(leaves) if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)}

    def call(tracers: Mapping[int, Any]) -> None:
        args, kwargs = jax.tree.unflatten(tree, [tracers.get(at, leaf) for at, leaf in enumerate(leaves)])
        fn(*args, **kwargs)

    traced = jax.make_jaxpr(call)(arrays)
    if not traced.eqns:
        return []
    placed: list[Any] = [array for array in (*arrays.values(), *traced.consts) if getattr(array, "committed", False)]
    client = next(iter((placed[0] if placed else jax.numpy.zeros(())).devices())).client
    platform = next((name for name in ("cuda", "rocm") if name in client.platform_version.lower()), client.platform)
    reports: list[KernelReport] = []
    values = [
        None if isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer) else given(array) for array in arrays.values()
    ]
    collect(traced, values, platform, reports)
    return reports
