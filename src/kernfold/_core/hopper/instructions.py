"""The Hopper instructions that Pallas lacks, each beside the plain code that the interpreter runs in its place.

`Hopper` has them all. Its own are those that synchronize, and those that look for numbers that are not finite.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math

from kernfold._core.hopper import ptx
from kernfold._core.hopper.layouts import (
    SCALAR,
    TILE,
    Ref,
    View,
    read_view,
)
from kernfold._core.hopper.memory import Memory
from kernfold._core.hopper.tensor_cores import TensorCores

# Mosaic uses the lowest named barriers.
_FIRST_TURN = 8


class Hopper(TensorCores, Memory):
    def draw_ticket(self, counter: Ref, ticket: Ref) -> None:
        """One thread adds 1 to the counter, and puts its old value in shared memory."""
        if self.interpreted:
            ticket[...] = counter[...]
            counter[...] += 1
            return

        def take(source: Any, target: Any) -> None:
            text = "{ .reg .b32 old; @$2 atom.add.s32 old, [$0], 1; @$2 st.shared.b32 [$1], old; }"
            elected = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP)
            utils.inline_ptx(text, utils.memref_ptr(source), utils.memref_ptr(target), elected)

        ptx.inline(take, [(counter, plgpu.RefType()), (ticket, plgpu.RefType())])

    def fence(self) -> None:
        """Let wgmma and TMA see each thread's stores, once it has arrived at a barrier."""
        if self.interpreted:
            plgpu.commit_smem()
        else:
            ptx.inline(lambda: utils.inline_ptx("fence.proxy.async.shared::cta;"), [])

    def sync_warps(self) -> None:
        if not self.interpreted:
            ptx.inline(utils.warpgroup_barrier, [])

    def sync_warpgroups(self, barrier: Ref) -> None:
        """Wait until every warpgroup's stores are visible to wgmma, and its copies have left shared memory."""
        if self.interpreted:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
        else:
            # Pallas would add a barrier of its own to each.
            ptx.inline(lambda: utils.inline_ptx("cp.async.bulk.wait_group.read 0; fence.proxy.async.shared::cta;"), [])
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    def await_turn(self, group: Array) -> None:
        """Ping-pong scheduling: warpgroups take turns to start wgmmas, so one's softmax overlaps another's matmuls."""
        self._turn("sync", group)

    def give_turn(self, group: Array) -> None:
        self._turn("arrive", group)

    def _turn(self, action: str, group: Array) -> None:
        def meet(number: Any) -> None:
            utils.inline_ptx(f"bar.{action} $0, 256;", number.registers.item())

        # Turns change only the timing.
        if not self.interpreted:
            ptx.inline(meet, [(group + _FIRST_TURN, SCALAR)])

    def raise_unless_finite(self, alarm: Ref, tile: Array, by_rows: bool) -> None:
        """Put -1 in `alarm` unless the tile is finite. `by_rows` says that one entry speaks for its row."""
        if self.interpreted:
            alarm[...] = jnp.where(jnp.isfinite(tile).all(), alarm[...], -1)
            return

        def test(target: Any, array: Any) -> None:
            words = ptx.in_eights(array)
            total = _sum_of_products(words[:1, :, 0] if by_rows else words.reshape(-1, 2))
            text = "{ .reg .pred p; testp.finite.f32 p, $1; @!p st.s32 [$0], -1; }"
            utils.inline_ptx(text, utils.memref_ptr(target), total)

        ptx.inline(test, [(alarm, plgpu.RefType()), (tile, TILE)])

    def clear_unless_finite(self, views: Sequence[View], tile: Array) -> Array:
        """Unless the tile's first row is finite, put 0 in place of what is not finite in tiled views from (0, 0).

        Return whether there was any. The warpgroup's threads wait for each other before they write.
        """
        if self.interpreted:
            values = list(map(read_view, views))
            are_cleared = ~jnp.isfinite(jnp.stack(values)) & ~jnp.isfinite(tile[0]).all()
            for view, each, is_cleared in zip(views, values, are_cleared, strict=True):
                self.store(jnp.where(is_cleared, 0, each), view)
            return are_cleared.any()
        dtype = views[0].matrix.dtype
        kind, infinity = ptx.TYPES[dtype.name] + "x2", np.full(2, np.inf, dtype).view("u4").item()
        clear = "abs.{0} mask, x{1}; set.lt.u32.{0} mask, mask, top; and.b32 x{1}, x{1}, mask; and.b32 all, all, mask;"
        loops = (
            f"""{{ mov.b32 row, ${4 + number};
            rows: .pragma "nounroll"; mad.lo.u32 at, $2, 16, row;
            words: .pragma "nounroll"; sub.u32 mask, at, row; setp.ge.u32 p, mask, {16 * view.columns}; @p bra next;
            ld.shared.v4.b32 {{x0, x1, x2, x3}}, [at];
            {" ".join(clear.format(kind, at) for at in range(4))} st.shared.v4.b32 [at], {{x0, x1, x2, x3}};
            add.u32 at, at, 2048; bra words;
            next: add.u32 row, row, {16 * view.strides[0]}; sub.u32 mask, row, ${4 + number};
            setp.lt.u32 p, mask, {2 * view.rows * view.strides[0]}; @p bra rows; }}"""
            for number, view in enumerate(views)
        )
        text = f""".reg .b32 at, row, mask, all, top, x<4>;
            testp.finite.f32 p, $1; setp.lt.and.u32 p, $2, 4, !p; bar.red.or.pred p, $3, 128, p; @!p bra.uni done;
            mov.b32 all, -1; mov.b32 top, {infinity}; {" ".join(loops)}
            setp.ne.u32 p, all, -1; bar.red.or.pred p, $3, 128, p; done:"""

        def operands(array: Any, *matrices: Any) -> list[Any]:
            i32 = ir.IntegerType.get_signless(32)
            thread, barrier = arith.andi(mgpu.thread_idx(), mgpu.c(127, i32)), utils.warpgroup_barrier_idx(sync=False)
            starts = (llvm.ptrtoint(i32, utils.memref_ptr(each)) for each in matrices)
            return [_sum_of_products(ptx.in_eights(array)[:, 0]), thread, barrier, *starts]

        return ptx.condition(text, operands, [(tile, TILE), *((view.matrix, view.kind) for view in views)])


def _sum_of_products(pairs: Any) -> Any:
    """One multiply-add tests that two entries are finite. If it overflows, the alarm is false and costs only time."""
    # In a single chain, each would wait for the one before.
    chains = [arith.mulf(*pair) for pair in pairs[:4]]
    for at, (first, second) in enumerate(pairs[4:]):
        chains[at % 4] = math.fma(first, second, chains[at % 4])
    return functools.reduce(arith.addf, chains)
