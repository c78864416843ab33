"""The README's chart, from the ratios in the tables of performance.md."""

import math
import re
from typing import NamedTuple
from xml.sax.saxutils import escape


class Bar(NamedTuple):
    label: str
    peer: str
    # Where its ratio stands: the start of a section's title, and a row's first cell. The first such row counts.
    section: str
    case: str


BARS = [
    Bar("Gaussian sum, 10⁵ points", "PyKeOps", "Pairwise", "Gaussian sum, N 10⁵"),
    Bar("Gaussian sum, with gradients", "PyKeOps", "Pairwise", "with gradients in x, y and b, N 10⁵"),
    Bar("Gaussian sum, 128 dimensions", "PyKeOps", "High dimensions", "the same, D 128"),
    Bar("10 nearest of 10⁶ points, pruned", "PyKeOps", "High dimensions", "10 nearest of 10⁶ points in a cube, pruned"),
    Bar("causal attention, with gradients", "FlashAttention-4", "Training attention", "causal"),
    Bar("ALiBi attention, with gradients", "FlexAttention on FA4", "Training attention", "ALiBi, as `score`"),
    Bar("decode from a paged KV cache", "FlashInfer", "Serving", "decode, B 64 × 4096"),
    Bar("Gated DeltaNet, forward", "flash-linear-attention", "Linear attention", "Gated DeltaNet, forward"),
    Bar("MoE grouped matmul, 8 experts", "PyTorch", "Matmuls", "grouped matmul, 8 groups, M 16384, K = N = 4096"),
    Bar("an 8B model in int4", "bfloat16 weights", "Matmuls", "a token of a model with Llama 3 8B's shape, in int4"),
    Bar(
        "cross-entropy without the logits",
        "XLA, which stores them",
        "Matmuls",
        "cross-entropy with gradients, 8192 tokens, D 4096, vocabulary 131072",
    ),
]

WIDTH, TOP, STEP = 840, 62, 21
# The columns of the labels and the peers, and the two ends of the logarithmic axis.
LABELS, PEERS, LEFT, RIGHT = 16, 244, 416, 786
LEAST = 0.7
# It has a background of its own, so that it reads the same on a light page and on a dark one.
PAPER, INK, FAINT, GRID, FASTER, SLOWER = "#18181b", "#e4e4e7", "#a1a1aa", "#3f3f46", "#38bdf8", "#fb923c"


def ratio(page, bar):
    """The row's ratio as it is written. Of two, forward and then with gradients, it is the second."""
    section = next((each for each in page.split("\n## ") if each.startswith(bar.section)), "")
    for table in re.findall(r"(?m)(?:^\|.*\n)+", section + "\n"):
        head, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines())
        for row in (row for row in rows if row[0] == bar.case):
            cell = next(cell for title, cell in zip(head, row, strict=True) if title.startswith("Ratio"))
            return cell.split("/")[-1].strip(" *")
    raise SystemExit(f"performance.md has no row {bar.case!r} under {bar.section!r}. Change BARS in {__file__}.")


def text(x, y, words, colour=INK, more=""):
    return f'<text x="{x:.0f}" y="{y}" fill="{colour}"{more}>{escape(words)}</text>'


def picture(page):
    written = [ratio(page, bar) for bar in BARS]
    ratios = [float(each.replace(",", "")) for each in written]
    least, most, bottom = min(LEAST, *ratios), max(ratios), TOP + STEP * len(BARS)

    def place(value):
        return LEFT + (RIGHT - LEFT) * math.log(value / least) / math.log(most / least)

    title = "How many times as fast as the peer, on an H100 or an H200"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + 26}" '
        f'viewBox="0 0 {WIDTH} {bottom + 26}" font-family="Helvetica, Arial, sans-serif" font-size="13">',
        f"<title>{title}</title>",
        f'<rect width="100%" height="100%" rx="6" fill="{PAPER}"/>',
        text(LABELS, 26, title, more=' font-size="15" font-weight="bold"'),
        text(LABELS, TOP - 10, "Job", FAINT, ' font-weight="bold"'),
        text(PEERS, TOP - 10, "Peer", FAINT, ' font-weight="bold"'),
        text(RIGHT, TOP - 10, "logarithmic scale", FAINT, ' text-anchor="end" font-size="11"'),
    ]
    for tick in (tick for tick in (1, 10, 100, 1000) if tick <= most):
        parts.append(f'<path d="M{place(tick):.1f} {TOP - 3}V{bottom}" stroke="{FAINT if tick == 1 else GRID}"/>')
        parts.append(text(place(tick), bottom + 16, f"{tick}×", FAINT, ' text-anchor="middle" font-size="11"'))
    for at, (bar, figure, value) in enumerate(zip(BARS, written, ratios, strict=True)):
        y, (start, end) = TOP + STEP * at, sorted([place(1), place(value)])
        colour = FASTER if value >= 1 else SLOWER
        parts += [
            text(LABELS, y + 12, bar.label),
            text(PEERS, y + 12, bar.peer, FAINT),
            f'<rect x="{start:.1f}" y="{y + 1}" width="{max(end - start, 1):.1f}" height="13" fill="{colour}"/>',
            text(end + 6, y + 12, f"{figure}×", colour, ' font-weight="bold"'),
        ]
    return "\n".join([*parts, "</svg>", ""])
