"""Fused linear cross-entropy on a CPU. The backward pass takes a chunk of classes at a time.

It computes their logits again, unless they were kept.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from kernfold._core.dispatch.backend import Config
from kernfold._core.jax.launcher import launch_on_cpu
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.jax.softmax import Softmax, along
from kernfold._core.lengths import greater, lesser
from kernfold._core.options import Options
from kernfold._core.runtime import cpu
from kernfold._core.runtime.launch import CpuKernel, InPlace, Output, Stage
from kernfold._core.sizes import ceil_div
from kernfold._matmul.backends.blocks import filled, varying_as
from kernfold._matmul.backends.llvm import BLOCKS_FOR_A_THREAD, FIXED_BLOCKS, SimdRoutine, loss_kernels
from kernfold._matmul.backends.llvm.writer import MOST_LANES, TILE_COLUMNS, TILE_ROWS, PanelBlock, panel_block
from kernfold._matmul.backends.logits import Pull, entropies, finite
from kernfold._matmul.backends.vocabulary import reduced, with_d_softcap
from kernfold._matmul.problems.products import Entropies, Head, Total

# A smaller w never repays the time that it takes to compile the kernels.
_LEAST_WEIGHTS = 1 << 14


class CrossEntropy(SimdRoutine):
    # Otherwise a gradient inside shard_map would run the forward pass again.
    tracks_varying_axes = True
    has_lengths = False
    choices = {"columns": tuple(TILE_ROWS << n for n in range(6))}

    def why_not_by_default(self, options: Options, problem: None, head: Head, *rest: Any) -> str | None:
        if head.w.size < _LEAST_WEIGHTS:
            return "w is too small for kernels to pay"
        return super().why_not_by_default(options, problem, head, *rest)

    def why_unsupported(self, problem: None, head: Head, labels: Array, total: Total | None) -> str | None:
        if others := {head.hidden.dtype.name, head.w.dtype.name} - {"float16", "bfloat16", "float32"}:
            return f"it takes float16, bfloat16 and float32, not {min(others)}"
        return "it takes no empty operand" if 0 in head.hidden.shape else None

    def configure(self, problem: None, head: Head, *_: Any) -> Config:
        # Longer chunks gain no speed, and their slopes take more memory.
        wanted = min(head.classes // 16, 8 * TILE_ROWS)
        return {"columns": max(each for each in self.choices["columns"] if each <= max(wanted, TILE_ROWS))}

    def run(self, problem: None, config: Config, head: Head, labels: Array, total: Total | None) -> Any:
        def plain(labels: Array, head: Head) -> Entropies:
            return self.fallback.by_default(None, head, labels, None)

        def backward(labels: Array, head: Head, kept: Array, out: Entropies, cotangents: Entropies) -> Head:
            found = _gradients(config["columns"], head, kept, Pull.of(labels, head.classes, out, cotangents))
            return with_d_softcap(self.fallback, found, head, labels, None, cotangents)

        return reduced(with_kernels(plain, _forward, backward, labels, head, self.site.expected), labels, total)


def _block(head: Head) -> PanelBlock:
    """The tokens are padded to whole vectors, so few of them get short ones."""
    tokens = head.hidden.shape[0]
    return panel_block(cpu.host(), 16 if tokens <= 112 else 32 if tokens < 256 else MOST_LANES)


def _padded(array: Array, lanes: int) -> Array:
    return jnp.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % lanes)])


def _in_panels(matrix: Array, lanes: int) -> Array:
    matrix = _padded(matrix.astype("float32"), lanes)
    return matrix.reshape(matrix.shape[0], matrix.shape[1] // lanes, lanes).transpose(1, 0, 2)


def _kernel(head: Head, *stages: Stage) -> CpuKernel:
    optional = head.bias is not None, head.softcap is not None
    layout = loss_kernels.Layout(cpu.host(), _block(head), head.w.dtype.name, head.is_transposed, *optional)
    return CpuKernel(loss_kernels.source(layout, tuple(each.name for each in stages)), stages)


def _operands(head: Head, labels: Array) -> list[Array]:
    softcap, lanes = None if head.softcap is None else head.softcap.reshape(1), _block(head).lanes
    return jax.tree.leaves([_in_panels(head.hidden.T, lanes), head.w, _padded(labels, lanes), head.bias, softcap])


def _panels_in_a_block(panels: Any, lanes: int, tiles: int) -> Any:
    """As many as fit the cache and leave each thread some blocks, which are about equal. It changes no bit."""
    wanted = ceil_div(BLOCKS_FOR_A_THREAD * cpu.thread_count(), tiles)
    return ceil_div(panels, greater(ceil_div(panels, TILE_COLUMNS // lanes), lesser(wanted, panels)))


def _forward(labels: Array, head: Head, saving: bool) -> tuple[Entropies, Array]:
    operands, classes = _operands(head, labels), head.classes
    (token_panels, width, lanes), span = operands[0].shape, ceil_div(classes, FIXED_BLOCKS * TILE_ROWS) * TILE_ROWS
    panels = _panels_in_a_block(token_panels, lanes, spans := ceil_div(classes, span))
    stage = Stage(*loss_kernels.FORWARD, spans * ceil_div(token_panels, panels), panels * lanes * span * width // 4)
    like = Output((spans, loss_kernels.STATISTICS, token_panels * lanes), "float32")
    # The logits that are kept take at most an eighth of the memory of w.
    kept = lesser(classes, head.w.size * head.w.dtype.itemsize // (32 * lanes * token_panels)) if saving else 0
    sizes = token_panels, width, classes, panels, span, kept // TILE_ROWS * TILE_ROWS
    results = like, Output((token_panels, greater(sizes[-1], 1), lanes), "float32")
    found, products = (
        varying_as(head.w, each) for each in launch_on_cpu(_kernel(head, stage), *operands, *results, *sizes)
    )
    shift, total, picked, mean = (found[:, at, : labels.shape[0]] for at in range(like.shape[1]))
    return entropies(Softmax(shift, total).merged(along(0))[0], labels, picked.sum(0), mean.sum(0)), products


def _gradients(span: int, head: Head, kept: Array, pull: Pull) -> Head:
    operands, classes, tiles = _operands(head, pull.label), head.classes, span // TILE_ROWS
    (token_panels, width, lanes), rows = operands[0].shape, _block(head).rows
    # A token that holds NaN still gives NaN through its factor, unless that is 0.
    hidden = _padded(finite(head.hidden).T, lanes).T
    operands += [_in_panels(hidden, lanes), _padded(jnp.stack(pull[1:]), lanes), kept]
    panels = _panels_in_a_block(greater(token_panels, ceil_div(width, lanes)), lanes, tiles)
    across = ceil_div(token_panels, panels)
    # Tiles of features are of equal height, and are lower if the threads would otherwise lack blocks.
    feature_tiles = greater(ceil_div(width, TILE_ROWS), ceil_div(BLOCKS_FOR_A_THREAD * cpu.thread_count(), across))
    features = ceil_div(width, feature_tiles * rows) * rows
    blocks = tiles * across, ceil_div(width, features) * across, tiles * ceil_div(width, panels * lanes)
    work = span * width * token_panels * lanes // 4
    kernel = _kernel(head, *(Stage(name, n, work // n) for name, n in zip(loss_kernels.BACKWARD, blocks, strict=True)))

    # With one axis they have one layout. XLA might otherwise transpose them again in every turn of the loop.
    flat = [each.ravel() for each in operands]

    def visit(sums: list[Any], start: Array) -> tuple[list[Array], Array | None]:
        sums = [each if isinstance(each, Output) else InPlace(each) for each in sums]
        results = Output((token_panels, span, lanes), "float32"), *sums
        sizes = token_panels, width, classes, panels, span, kept.shape[1] // TILE_ROWS * TILE_ROWS, features
        slopes, *sums = (varying_as(head.w, x) for x in launch_on_cpu(kernel, *flat, start[None], *results, *sizes))
        return sums, None if head.bias is None else slopes.sum((0, 2))

    # The first chunk allocates the gradient of w, which XLA would first fill on one core.
    sums, first = visit([filled(head.w, operands[0].shape, "float32"), Output.like(head.w)], jnp.int32(0))
    (d_hidden, d_w), later = lax.scan(visit, sums, jnp.arange(span, max(classes, span), span, "int32"))
    d_hidden = d_hidden.transpose(0, 2, 1).reshape(token_panels * lanes, width)[: head.hidden.shape[0]]
    d_bias = None if first is None or later is None else jnp.concatenate([first, later.ravel()])[:classes]
    return head._replace(hidden=d_hidden.astype(head.hidden.dtype), w=d_w, bias=d_bias)
