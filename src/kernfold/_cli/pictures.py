"""Reading and writing the demo's pictures. In memory a picture is (height, width, 4) bytes: sRGB, then alpha."""

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

import kernfold as kf
from kernfold._core.files import replacing

if TYPE_CHECKING:
    from PIL import Image

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Plane = NDArray[np.floating]

# Smoothing works on windows of this many to the shorter side, and keeps edges stronger than this many levels.
_WINDOWS, _EDGE = 40, 3.0
_SMALLEST_PANEL = 256
_PAPER, _INK = "#18181b", "#e4e4e7"


def _require(module: str, package: str) -> Path:
    """The folder of an optional package, found without importing it."""
    spec = importlib.util.find_spec(module)
    if spec is None or spec.origin is None:
        raise kf.KernfoldError(f'The demo needs {package}. In kernfold\'s folder, run: pip install ".[demo]"')
    return Path(spec.origin).parent


def examples() -> tuple[Path, Path]:
    """The paths of scikit-learn's two photographs, as source and target."""
    folder = _require("sklearn", "scikit-learn") / "datasets" / "images"
    return folder / "china.jpg", folder / "flower.jpg"


def read(path: Path) -> Pixels:
    """The picture in a file, upright. At least one of its pixels is visible."""
    _require("PIL", "Pillow")
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        # Given a path, Pillow maps an uncompressed TIFF into memory, and then scrambles it if it is rotated.
        with path.open("rb") as file, Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            pixels = _deep_grey(image) if image.mode.startswith(("I", "F")) else _srgb(image)
    except UnidentifiedImageError as error:
        raise kf.ValidationError(f"Cannot read {path}: it is not a picture in a format that Pillow knows.") from error
    except Exception as error:  # Pillow's decoders raise many kinds of error for a damaged file.
        raise kf.ValidationError(f"Cannot read {path}: {_reason(error)}.") from error
    if not pixels[..., 3].any():
        raise kf.ValidationError(f"{path} is fully transparent, so it has no colours. Choose another picture.")
    return pixels


def _deep_grey(image: Image.Image) -> Pixels:
    """Scale grey of more than 8 bits, which Pillow's own conversion would clip to white."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    # Only I;16 says what white is. For the others, take the first usual range that holds the values.
    usual = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    brightest = float(values.max())
    white = next((limit for limit in usual if brightest <= limit), brightest)
    grey = np.rint(values.clip(0) * (255 / white)).astype(np.uint8)
    alpha = np.where(values == image.info.get("transparency", np.nan), np.uint8(0), np.uint8(255))
    return np.dstack([grey, grey, grey, alpha])


def _srgb(image: Image.Image) -> Pixels:
    pixels = np.array(image.convert("RGBA"))
    if profile := image.info.get("icc_profile"):
        from PIL import ImageCms

        colours = image if image.mode in ("L", "CMYK") else image.convert("RGB")
        # As in a viewer, a profile that is damaged or does not suit the picture is ignored.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            pixels[..., :3] = np.asarray(
                ImageCms.profileToProfile(colours, io.BytesIO(profile), srgb, outputMode="RGB")
            )
    return pixels


def apply_lattice(pixels: Pixels, lattice: Floats) -> Pixels:
    """Recolour by trilinear interpolation in `lattice[red, green, blue]`, which is (n, n, n, 3) from 0 to 1."""
    from PIL import Image, ImageFilter

    table = ImageFilter.Color3DLUT(len(lattice), lattice.transpose(2, 1, 0, 3).ravel())
    return np.array(Image.fromarray(pixels).filter(table))


def smooth_change(before: Pixels, after: Pixels) -> Pixels:
    """Smooth `after - before` except across the edges of `before`, with a guided filter on each channel.

    Where a transport pulls close colours apart, it turns noise and JPEG blocks that nobody saw into blotches.
    """
    from PIL import Image

    height, width = before.shape[:2]
    window = min(height, width) // _WINDOWS
    if window < 2:
        return after

    def resize(plane: Plane, step: int) -> Plane:
        return np.asarray(Image.fromarray(plane).resize((width // step, height // step), Image.Resampling.BILINEAR))

    alpha, visible = before[..., 3].astype(np.float32), before[..., 3] > 0
    coverage = np.maximum(resize(alpha, window), np.float32(1e-9))

    def mean(plane: Plane) -> Plane:
        return resize(plane * alpha, window) / coverage

    result = after.copy()
    for channel in range(3):
        guide, moved = before[..., channel].astype(np.float32), after[..., channel]
        change = moved - guide
        mean_guide, mean_change = mean(guide), mean(change)
        slope = (mean(guide * change) - mean_guide * mean_change) / (mean(guide * guide) - mean_guide**2 + _EDGE**2)
        guide += resize(slope, 1) * guide + resize(mean_change - slope * mean_guide, 1)
        # The filter can overshoot into levels that the target does not have.
        result[..., channel] = np.rint(guide).clip(moved[visible].min(), moved[visible].max())
    return result


def check_writable(path: Path) -> None:
    """Raise now what `write` would raise later, and leave the file as it was."""
    existed = os.path.lexists(path)
    try:
        path.open("ab").close()
        if not existed:
            path.unlink()
    except OSError as error:
        raise _unwritable(path, error) from error


def write(path: Path, before: Pixels, colours: Pixels, after: Pixels) -> None:
    """Write the three pictures side by side as a PNG, with `before` and `after` at full resolution."""
    from PIL import Image, ImageDraw, ImageFont

    zoom = max(1, _SMALLEST_PANEL // max(before.shape[:2]))
    width, height = before.shape[1] * zoom, before.shape[0] * zoom
    left, right = (Image.fromarray(p).resize((width, height), Image.Resampling.NEAREST) for p in (before, after))
    # Wide enough for a caption, and high enough to show the colours, however thin the source is.
    cell_width, cell_height = max(width, _SMALLEST_PANEL), max(height, _SMALLEST_PANEL // 2)
    scale = min(cell_width / colours.shape[1], cell_height / colours.shape[0])
    middle = Image.fromarray(colours).resize(
        (max(1, round(colours.shape[1] * scale)), max(1, round(colours.shape[0] * scale)))
    )

    gap = max(8, cell_width // 50)
    sheet = Image.new("RGBA", (3 * cell_width + 4 * gap, cell_height + 5 * gap), _PAPER)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(2 * gap)
    for at, (caption, panel) in enumerate([("Before", left), ("Colours from", middle), ("After", right)]):
        x = gap + at * (cell_width + gap)
        # With no mask, pasting copies alpha too, so transparent pixels stay transparent.
        sheet.paste(panel, (x + (cell_width - panel.width) // 2, gap + (cell_height - panel.height) // 2))
        draw.text((x + cell_width // 2, cell_height + 3 * gap), caption, _INK, font, anchor="mm")
    try:
        with replacing(path) as file:
            # At the default level, compressing a large photograph takes longer than the transport.
            sheet.save(file, "PNG", compress_level=1)
    except OSError as error:
        raise _unwritable(path, error) from error


def _unwritable(path: Path, error: OSError) -> kf.ValidationError:
    return kf.ValidationError(f"Cannot write {path}: {_reason(error)}. Choose another file with --out.")


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error) or type(error).__name__).rstrip(".")
