"""`kernfold demo`: give one photograph the colours of another by entropic optimal transport."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from rich import filesize
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

import kernfold as kf
from kernfold._cli import pictures, transport
from kernfold._cli.pictures import Pixels
from kernfold._cli.transport import Cloud, Floats
from kernfold._core.runtime.devices import Device

# Colours lie in the unit cube. A smaller epsilon matches the target more closely, but gives harsher gradients.
EPSILON = 0.02
ROUNDS = 80
SAMPLE = 12_000
# With 52 steps a side, the lattice holds every fifth 8-bit level.
LATTICE = 52
# The pairs that a GPU spends on rounds over every colour. It makes one round however many that takes.
GPU_PAIRS = 4e12


class Stage(NamedTuple):
    source: Cloud
    target: Cloud
    epsilons: list[float]


@dataclasses.dataclass
class Work:
    """A count of what the kernels have done."""

    show: Callable[[float], None] = lambda fraction: None
    planned: int = 1
    pairs: int = 0
    largest: tuple[int, int] = (0, 0)
    seconds: float = 0.0

    def add(self, rows: int, columns: int) -> None:
        self.pairs += rows * columns
        self.largest = max((rows, columns), self.largest, key=math.prod)
        self.show(self.pairs / self.planned)


def run(source: Path | None, target: Path | None, out: Path) -> None:
    """Recolour `source` like `target`, write the before-and-after picture to `out`, and print the figures."""
    began = time.perf_counter()
    if source is None and target is None:
        source, target = pictures.examples()
    if source is None or target is None:
        raise kf.ValidationError("Give two pictures, SOURCE and TARGET, or neither to use the examples.")
    pictures.check_writable(out)
    before, colours = pictures.read(source), pictures.read(target)
    if out.exists() and (out.samefile(source) or out.samefile(target)):
        raise kf.ValidationError(f"{out} is one of the two pictures. Choose another file with --out.")

    device, backend = _device()
    on_gpu = device.platform == kf.Platform.GPU
    _say("Device", f"{device.name} ({'GPU' if on_gpu else f'CPU, {device.compute_units} threads'}, {backend} backend)")
    clouds = palette(before), palette(colours)
    for label, path, pixels, cloud in ("Source", source, before, clouds[0]), ("Target", target, colours, clouds[1]):
        _say(label, f"{path.name}, {pixels.shape[1]} x {pixels.shape[0]} pixels, distinct colours: {cloud.size:,}")
    stages = schedule(*clouds, every_pixel=on_gpu)
    fitted = stages[-1]
    used = "every pixel" if fitted.source is clouds[0] and fitted.target is clouds[1] else "a sample"
    _say("Fit on", f"{used}, as {fitted.source.size:,} x {fitted.target.size:,} points")

    with kf.options(device=device), _progress() as progress:
        work = Work(_bar(progress))
        after = recolour(before, clouds[0], stages, work, exact=on_gpu)
    rows, columns = work.largest
    _say("Speed", f"{work.pairs / work.seconds:.2e} pairs a second ({work.pairs:.2e} pairs in {work.seconds:.2f} s)")
    _say("Matrix", f"{rows:,} x {columns:,} in float32, {filesize.decimal(4 * rows * columns)}, never stored")
    pictures.write(out, before, colours, pictures.smooth_change(before, after))
    _say("Wrote", f"{out} ({time.perf_counter() - began:.1f} s in all)")


def palette(pixels: Pixels) -> Cloud:
    """The visible colours. Merging equal pixels into one heavier point leaves the transport exactly as it was."""
    masses = np.bincount(_codes(pixels).ravel(), weights=pixels[..., 3].ravel())
    codes = np.flatnonzero(masses)
    levels = np.stack([codes >> 16, codes >> 8 & 255, codes & 255], axis=1, dtype=np.float32)
    return Cloud(levels / np.float32(255), masses[codes] / masses.sum())


def schedule(source: Cloud, target: Cloud, every_pixel: bool) -> list[Stage]:
    """Anneal on a sample. For `every_pixel`, go on from there with the whole clouds."""
    stages = [Stage(source.sample(SAMPLE), target.sample(SAMPLE), transport.annealing(1.0, EPSILON, ROUNDS))]
    if every_pixel:
        rounds = int(GPU_PAIRS / (2 * source.size * target.size))
        stages.append(Stage(source, target, [EPSILON] * min(max(rounds, 1), ROUNDS)))
    return stages


def recolour(pixels: Pixels, colours: Cloud, stages: list[Stage], work: Work, exact: bool) -> Pixels:
    """Fit the transport, and move `pixels`, whose palette is `colours`. Unless `exact`, the map's work is bounded."""
    interpolate = not exact and colours.size > LATTICE**3
    points = _lattice() if interpolate else colours.points
    work.planned = _pairs(stages) + len(points) * stages[-1].target.size

    # Compile both kernels before the clock starts.
    few = colours.sample(64)
    transport.barycentric_map(few.points, transport.sinkhorn(few, few, [1.0]), 1.0)

    began, potential = time.perf_counter(), None
    for stage in stages:
        potential = transport.sinkhorn(*stage, start=potential, observe=work.add)
    assert potential is not None
    moved = transport.barycentric_map(points, potential, EPSILON)
    work.add(len(points), potential.cloud.size)
    work.seconds = time.perf_counter() - began

    if interpolate:
        return pictures.apply_lattice(pixels, moved.reshape(LATTICE, LATTICE, LATTICE, 3))
    table = np.zeros((1 << 24, 3), np.uint8)
    table[_codes(_levels(points))] = _levels(moved)
    return np.dstack([table[_codes(pixels)], pixels[..., 3]])


def _pairs(stages: list[Stage]) -> int:
    pairs, known = 0, stages[0].target
    for source, target, epsilons in stages:
        # A stage's first reduction is over the target of the stage before.
        pairs += source.size * (known.size + (2 * len(epsilons) - 1) * target.size)
        known = target
    return pairs


def _codes(pixels: Pixels) -> NDArray[np.int32]:
    """Each colour as the number 0xRRGGBB."""
    return pixels[..., 0].astype(np.int32) << 16 | pixels[..., 1].astype(np.int32) << 8 | pixels[..., 2]


def _levels(colours: Floats) -> Pixels:
    return np.rint(colours * 255).astype(np.uint8)


def _lattice() -> Floats:
    return np.indices((LATTICE,) * 3, np.float32).reshape(3, -1).T / np.float32(LATTICE - 1)


def _device() -> tuple[Device, str]:
    """Where kernfold would run a large reduction, which takes the user's options into account."""
    points = np.zeros((100_000, 3), np.float32)
    backend = kf.explain(lambda: kf.sqdist(kf.Vi(points), kf.Vj(points)).logsumexp(over="j")).kernels[0].backend
    own, asked = [device for device in kf.devices() if device.backend == backend], kf.diagnostics()["options"]["device"]
    return next((device for device in own if device.index == asked), (own or kf.devices())[0]), backend


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = TextColumn("Sinkhorn"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
    return Progress(*columns, console=console, disable=not console.is_interactive)


def _bar(progress: Progress) -> Callable[[float], None]:
    """A function that shows the fraction done: as a bar on a terminal, else as a line for each quarter."""
    task = progress.add_task("", total=1)
    quarters = 0

    def show(fraction: float) -> None:
        nonlocal quarters
        progress.update(task, completed=fraction)
        if progress.disable and int(4 * fraction) > quarters:
            quarters = int(4 * fraction)
            progress.console.out(f"Sinkhorn {fraction:.0%}")

    return show


def _say(label: str, text: str) -> None:
    print(f"{label:<9}{text}", flush=True)
