"""`kernfold demo`: give one photograph the colours of another by entropic optimal transport."""

from __future__ import annotations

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
from kernfold._cli import pictures
from kernfold._cli.pictures import Floats, Pixels
from kernfold._core.runtime.devices import Device
from kernfold._pairwise.transport.calls import SinkhornResult

# Colours lie in the unit cube. A smaller epsilon matches the target more closely, but gives harsher gradients.
EPSILON = 0.02
SAMPLE = 12_000
# With 52 steps a side, the lattice holds every fifth 8-bit level.
LATTICE = 52
# The most pairs for the iterations on the whole clouds. There is one iteration however many that takes.
MOST_PAIRS = 4e12


class Cloud(NamedTuple):
    """Points (N, D), and their positive masses (N,), which sum to 1."""

    points: Floats
    masses: NDArray[np.float64]

    @property
    def size(self) -> int:
        return len(self.points)

    def sample(self, size: int) -> Cloud:
        """At most `size` points, drawn in proportion to their masses."""
        if self.size <= size:
            return self
        # Evenly spaced draws vary less than random ones, and give the same answer on every run.
        draws = np.searchsorted(np.cumsum(self.masses), (np.arange(size) + 0.5) / size)
        chosen, counts = np.unique(draws, return_counts=True)
        return Cloud(self.points[chosen], counts / size)


class Work(NamedTuple):
    """What the kernels have done."""

    iterations: int
    error: float
    pairs: int
    largest: tuple[int, int]
    seconds: float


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
    fitted = [cloud if on_gpu else cloud.sample(SAMPLE) for cloud in clouds]
    used = "every pixel" if fitted[0] is clouds[0] and fitted[1] is clouds[1] else "a sample"
    _say("Fit on", f"{used}, as {fitted[0].size:,} x {fitted[1].size:,} points")

    with kf.options(device=device), _progress() as progress:
        after, work = recolour(before, clouds[0], fitted[0], fitted[1], exact=on_gpu, show=_bar(progress))
    _say("Sinkhorn", f"{work.iterations} iterations, and the marginals miss by {work.error:.1e}")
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


def fit(source: Cloud, target: Cloud) -> SinkhornResult:
    a, b = source.masses.astype(np.float32), target.masses.astype(np.float32)
    most = max(1, min(int(MOST_PAIRS / (2 * source.size * target.size)), 1000))
    return kf.sinkhorn(source.points, target.points, a, b, epsilon=EPSILON, max_iter=most)


def barycentric_map(points: Floats, target: Cloud, potential: Floats) -> Floats:
    """The mean of the places that each point's mass goes to. The points need not be those that were fitted."""
    offsets, ends = (np.log(target.masses) + potential / EPSILON).astype(np.float32), kf.Vj(target.points)
    return (kf.Vj(offsets) - kf.sqdist(kf.Vi(points), ends) * (1 / EPSILON)).sumsoftmaxweight(ends, over="j")


def recolour(
    pixels: Pixels, colours: Cloud, source: Cloud, target: Cloud, exact: bool, show: Callable[[float], None]
) -> tuple[Pixels, Work]:
    """Fit the transport, and move `pixels`, whose palette is `colours`. Unless `exact`, the map's work is bounded."""
    interpolate = not exact and colours.size > LATTICE**3
    points = _lattice() if interpolate else colours.points

    # Compile the kernels before the clock starts.
    few = colours.sample(64)
    barycentric_map(few.points, few, fit(few, few).g)

    began = time.perf_counter()
    found = fit(source, target)
    fitted = 2 * found.iterations * source.size * target.size
    pairs = fitted + len(points) * target.size
    show(fitted / pairs)
    moved = barycentric_map(points, target, found.g)
    largest = max(len(points), source.size), target.size
    work = Work(found.iterations, float(found.error), pairs, largest, time.perf_counter() - began)
    show(1)

    if interpolate:
        return pictures.apply_lattice(pixels, moved.reshape(LATTICE, LATTICE, LATTICE, 3)), work
    table = np.zeros((1 << 24, 3), np.uint8)
    table[_codes(_levels(points))] = _levels(moved)
    return np.dstack([table[_codes(pixels)], pixels[..., 3]]), work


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
    task = progress.add_task("", total=None)
    quarters = 0

    def show(fraction: float) -> None:
        nonlocal quarters
        progress.update(task, total=1, completed=fraction)
        if progress.disable and int(4 * fraction) > quarters:
            quarters = int(4 * fraction)
            progress.console.out(f"Sinkhorn {fraction:.0%}")

    return show


def _say(label: str, text: str) -> None:
    print(f"{label:<9}{text}", flush=True)
