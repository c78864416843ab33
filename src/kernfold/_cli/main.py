"""`kernfold`, and `python -m kernfold`."""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kernfold import __version__
from kernfold._bench import contest, sweep
from kernfold._cli import demo
from kernfold._cli.check import check_backends
from kernfold._core.dispatch import wisdom
from kernfold._core.errors import BackendUnavailableError, KernfoldError, ValidationError
from kernfold._core.files import replacing
from kernfold._core.runtime import cache
from kernfold._registry.diagnostics import diagnostics
from kernfold._registry.wisdom_files import export_wisdom, forget_wisdom, import_wisdom


def _demo(arguments: argparse.Namespace) -> int:
    demo.run(arguments.source, arguments.target, arguments.out)
    return 0


def _diagnostics(arguments: argparse.Namespace) -> int:
    report = diagnostics()
    checks = list(check_backends()) if arguments.check else []
    status = int(any(check["error"] for check in checks))
    if arguments.json:
        print(json.dumps(report | ({"checks": checks} if arguments.check else {}), indent=2))
        return status
    print(", ".join(f"{name} {version}" for name, version in report["versions"].items() if version))
    for device in report["devices"]:
        print("device {index}: {name}, {compute_units} compute units, on {backend}".format_map(device))
    for name, backend in report["backends"].items():
        print(f"backend {name}: {backend['reason'] or 'available'}")
    if report["why_jax_lacks_the_gpu"]:
        print(report["why_jax_lacks_the_gpu"])
    for check in checks:
        print(f"check of {check['operation']} on {check['backend']}: {check['error'] or 'right'}")
    _print_cache(report["cache"])
    return status


def _print_cache(state: Mapping[str, Any]) -> None:
    print(
        f"cache {state['folder']}: {state['entries']} kernels, {state['bytes'] / 2**20:.1f} of "
        f"{state['limit'] / 2**20:.0f} MB{'' if state['writable'] else ', not writable'}"
    )


def _cache(arguments: argparse.Namespace) -> int:
    if arguments.action == "clear":
        cache.trim(-1)
    _print_cache(diagnostics()["cache"])
    return 0


def _wisdom(arguments: argparse.Namespace) -> int:
    action, path = arguments.action, arguments.file
    if (path is not None) != (action in ("export", "import")):
        raise ValidationError(f"wisdom {action} takes {'a' if path is None else 'no'} FILE.")
    if action == "forget":
        forget_wisdom()
    elif path is not None:
        (export_wisdom if action == "export" else import_wisdom)(path)
    entries = wisdom.stored()
    for topic, config in sorted(entries.items()) if action == "show" else ():
        sizes = " x ".join(map(str, topic.sizes))
        print(f"{topic.operation} {topic.problem[:8]}, up to {sizes}, {topic.backend} on {topic.device}: {config}")
    print(f"wisdom {wisdom.folder()}: {len(entries)} configurations")
    return 0


def _chosen(cases: Sequence[contest.Case], only: Sequence[str], skip: Sequence[str]) -> list[contest.Case]:
    def holds(case: contest.Case, texts: Sequence[str]) -> bool:
        return any(text.lower() in case.name.lower() for text in texts)

    if not (chosen := [case for case in cases if holds(case, only or [""]) and not holds(case, skip)]):
        names = "; ".join(case.name for case in cases)
        problem = "--skip leaves no case" if skip else f"No case's name holds {' or '.join(map(repr, only))}"
        raise ValidationError(f"{problem}. The cases are: {names}.")
    return chosen


def _bench(arguments: argparse.Namespace) -> int:
    # JAX would otherwise take most of the GPU's memory from PyTorch.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        suite = importlib.import_module(f"kernfold._bench.{arguments.suite}")
    except ModuleNotFoundError as error:
        raise BackendUnavailableError(f"The {arguments.suite} benchmark needs {error.name}. Install it.") from error
    drawing = {name: value for name in ("seed", "draws") if (value := getattr(arguments, name)) is not None}
    if drawing and suite is not sweep:
        raise ValidationError(f"The {arguments.suite} benchmark has fixed cases. --seed and --draws are for `sweep`.")
    cases = _chosen(sweep.cases(**drawing) if suite is sweep else suite.CASES, arguments.only, arguments.skip)
    if arguments.json:
        arguments.json.touch()  # so that a bad path fails now, and not after the run
    machine = diagnostics()
    print("; ".join(f"{device['name']} ({device['compute_units']} compute units)" for device in machine["devices"]))
    print("A ratio is the peer's time over ours. The figure after it is the least that the project accepts.")
    rows, measured = [], contest.rows(cases, getattr(suite, "SIDE_BY_SIDE", None))
    for row in sweep.worst_first(measured) if suite is sweep else measured:
        print(contest.describe(row), flush=True)
        rows.append(row)
    overheads: dict[str, float] = {} if arguments.only or arguments.skip else getattr(suite, "overheads", dict)()
    for name, figure in overheads.items():
        print(f"{name}: {figure:.3g}")
    report = {"devices": machine["devices"], "versions": machine["versions"], "rows": rows, "overheads": overheads}
    if suite is sweep:
        print(report.setdefault("verdict", sweep.verdict(rows)))
    if arguments.json:
        with replacing(arguments.json) as file:
            file.write(f"{json.dumps(report, indent=2)}\n".encode())
    return 0 if all(row.get("correct", True) for row in rows) else 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="kernfold", description="Fused reductions over all pairs.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    demo = commands.add_parser("demo", help="give one photograph the colours of another")
    demo.add_argument("source", type=Path, nargs="?", metavar="SOURCE", help="the photograph to recolour")
    demo.add_argument("target", type=Path, nargs="?", metavar="TARGET", help="the photograph that lends its colours")
    demo.add_argument(
        "--out", type=Path, default=Path("kernfold-demo.png"), metavar="FILE", help="default: %(default)s"
    )
    demo.set_defaults(run=_demo)

    report = commands.add_parser("diagnostics", help="show what works here, and how to enable what does not")
    report.add_argument("--json", action="store_true", help="print JSON")
    report.add_argument("--check", action="store_true", help="run each available backend, and check its result")
    report.set_defaults(run=_diagnostics)

    bench = commands.add_parser("bench", help="check and time kernfold beside the peers that are installed")
    suites = "pairwise", "attention", "serving", "matmul", "linear", "pytorch", "devices", "sweep"
    bench.add_argument("suite", choices=suites)
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    for flag, verb in (("--only", "run only"), ("--skip", "leave out")):
        text = f"{verb} the cases whose name holds TEXT. It may be repeated"
        bench.add_argument(flag, action="append", default=[], metavar="TEXT", help=text)
    bench.add_argument("--seed", type=int, metavar="N", help="the seed of the sweep's draws. Default: 0")
    bench.add_argument("--draws", type=int, metavar="N", help=f"how many the sweep makes. Default: {sweep.DRAWS}")
    bench.set_defaults(run=_bench)

    tuned = commands.add_parser("wisdom", help="show, export, import or forget tuned configurations")
    tuned.add_argument("action", choices=["show", "export", "import", "forget"], nargs="?", default="show")
    tuned.add_argument("file", type=Path, nargs="?", metavar="FILE")
    tuned.set_defaults(run=_wisdom)

    kernels = commands.add_parser("cache", help="show or clear the cache of compiled kernels")
    kernels.add_argument("action", choices=["info", "clear"], nargs="?", default="info")
    kernels.set_defaults(run=_cache)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (KernfoldError, OSError) as error:
        print(f"kernfold: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
