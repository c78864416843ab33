"""What the kernels share: warp specialization and a persistent tile scheduler, as in FlashAttention-3.

One block on each multiprocessor draws tiles from an atomic counter. Its producer warpgroup loads by TMA, and its
consumers compute. A tile's own operands are `resident`. Those of the tiles that it visits arrive in streams.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from kernfold._attention.backends import tiles
from kernfold._attention.backends.base import Job
from kernfold._core.errors import UnsupportedError
from kernfold._core.hopper.instructions import Hopper
from kernfold._core.hopper.layouts import CHUNK, Ref, View
from kernfold._core.hopper.pipeline import SHARED_BYTES, CircularBuffer, Stream, chunk_of, multiprocessors, persistent
from kernfold._core.jax.interpreter import interpreted
from kernfold._core.jax.launcher import unfused
from kernfold._core.jax.mosaic import replayed
from kernfold._core.runtime.devices import traced_for
from kernfold._core.sizes import ceil_div

# The registers of the producer and of each consumer, by the number of consumers.
_REGISTERS = {2: (24, 240), 3: (32, 160)}
_TICKETS = 4
_State = TypeVar("_State")
# Tiles are handed out longest first within a section of heads. Short sections stay in the L2 cache, of which a head
# takes more in the backward kernels. The last section has at least the second length, since it must even out the load.
_WAVES_IN_A_SECTION = {"forward": (1, 4), "keys": (1, 2), "queries": (1, 2)}


class Work(NamedTuple):
    """A tile of one head, and the tiles that it visits."""

    item: Array
    head: Array
    tile: Array
    partial_visits: Array
    visits: Array
    visited: Callable[[int | Array], Array]
    number: Array  # among this block's tiles, which is the step of the resident stream
    step: Array  # the other streams' first step for this tile
    run: Any = None  # what a paged kernel knows of the tile's sequence


@dataclasses.dataclass
class Block:
    """The memory of a thread block, as one of its warpgroups sees it."""

    hopper: Hopper
    group: Array
    inputs: Any
    outputs: Any
    totals: Any  # arrays in global memory that start at zero
    tickets: Stream
    counter: Ref  # the tickets drawn, and then the alarms
    resident: Stream
    streams: Sequence[Stream]
    scratch: Any

    def send(self, value: Array, staging: View, target: Ref, item: Array, row: Array, head: Array) -> None:
        """Start writing a warpgroup's rows of a result, through a resident buffer that it no longer reads."""
        self.hopper.store(value, staging)
        plgpu.commit_smem()
        for number, chunk in enumerate(staging.chunks()):
            plgpu.copy_smem_to_gmem(chunk, chunk_of(target, item, pl.ds(row, staging.rows), head, number * CHUNK))

    def check(self, tile: Array, by_rows: bool = False, alarm: int | Array = 0) -> None:
        self.hopper.raise_unless_finite(self.counter.at[1 + alarm], tile, by_rows)

    def draw(self, number: Array) -> None:
        """Get the ticket for the tile after this one."""
        self.tickets.acquire(number)
        self.hopper.draw_ticket(self.counter.at[0], self.tickets.buffer(number))
        self.tickets.publish(number)

    def release_previous(self, number: Array) -> None:
        """Free the resident buffers of the tile before this one, once its results have left them."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        self.resident.release(number - 1)


@dataclasses.dataclass(frozen=True)
class PersistentKernel:
    name: str
    job: Job
    groups: int
    heads: int
    visits: tiles.Kinds
    resident: CircularBuffer
    streams: Sequence[CircularBuffer]
    load: Callable[[Block, Work], None]
    compute: Callable[[Block, Work, Any], Any]  # It must call `release_previous` once.
    # `compute` may leave work unfinished, and gets it back with the next tile. These begin and end that chain.
    nothing_left: Callable[[], Any] = lambda: None
    finish: Callable[[Block, Array, Array, Any], None] = lambda block, number, step, left: None
    repeats: int = 1  # the steps for each visit
    scratch: Any = ()
    scratch_bytes: int = 0
    alarms: int = 1
    frees_resident: bool = False  # whether `compute` frees its own resident slot, in place of `release_previous`

    def __call__(self, inputs: Any, outputs: Any, totals: Any = ()) -> tuple[Any, Any, Array]:
        """Launch the kernel, given the shapes and dtypes of its outputs and totals. Return both, and the alarms."""
        needed = sum(each.bytes for each in (self.resident, *self.streams)) + self.scratch_bytes
        if needed > SHARED_BYTES:
            raise UnsupportedError(
                f"This config needs {needed} bytes of shared memory, but a block has {SHARED_BYTES}."
            )
        tickets = (
            [plgpu.SMEM((_TICKETS,), jnp.int32)],
            *(plgpu.Barrier(num_arrivals=count, num_barriers=_TICKETS) for count in (1, self.groups)),
        )
        buffers = [each.allocate(self.groups) for each in (self.resident, *self.streams)]
        flat, tree = jax.tree.flatten((inputs, jnp.asarray(self.visits)))
        out_types, output_tree = jax.tree.flatten(outputs)

        # The alarms lie beside the counter, so that one launch clears them all.
        alarms = jax.ShapeDtypeStruct((1 + self.alarms,), "int32")

        @jax.jit
        def call(*arrays: Array) -> Any:
            counter, sums = jax.tree.map(lambda like: jax.new_ref(jnp.zeros(like.shape, like.dtype)), (alarms, totals))

            def body(*refs: Ref, tickets: Any, buffers: Any, scratch: Any) -> None:
                own, visits = jax.tree.unflatten(tree, refs[: len(flat)])
                results = jax.tree.unflatten(output_tree, refs[len(flat) :])
                resident, *streams = (Stream(*each) for each in buffers)
                hopper, group, drawn = Hopper(self.job.interpret), lax.axis_index("group"), Stream(*tickets)
                self._run(Block(hopper, group, own, results, sums, drawn, counter, resident, streams, scratch), visits)

            memory = {"tickets": tickets, "buffers": buffers, "scratch": self.scratch}
            name = f"attention_{self.name}"
            results = persistent(body, name, self._blocks, self.groups, self.job.site, out_types, memory)(*arrays)
            return jax.tree.unflatten(output_tree, results), *jax.tree.map(jax.freeze, (sums, counter))

        if traced_for():
            views = 3 if self.name == "forward" else 4  # q, k, v and d_out
            return replayed(call, (outputs, totals, alarms), views, *flat)
        return interpreted(call, (outputs, totals, alarms), *flat) if self.job.interpret else unfused(call)(*flat)

    @property
    def _blocks(self) -> int:
        return min(self._units * self.visits.shape[2], multiprocessors(self.job.site))

    @property
    def _units(self) -> int:
        return self.job.shape.items * self.heads

    def count(self, visits: Ref) -> int | Array:
        """The tiles of a unit, which is one head of one item."""
        return visits.shape[2]

    def _unit_and_rank(self, ticket: Array, count: int | Array) -> tuple[Array, Array]:
        units, most = self._units, self.visits.shape[2]
        size, least = (ceil_div(waves * self._blocks, most) for waves in _WAVES_IN_A_SECTION[self.name])
        early = max(units - least, 0) // size * size
        rank, unit = _divide(ticket - early * count, units - early)
        unit += early
        if early:
            section, within = _divide(ticket, size * count)
            (own_rank, own_unit), is_early = _divide(within, size), ticket < early * count
            rank, unit = jnp.where(is_early, own_rank, rank), jnp.where(is_early, own_unit + section * size, unit)
        return unit, rank

    def work(self, visits: Ref, unit: Array, rank: Array, number: Array, step: Array) -> Work:
        item, head = _divide(unit, self.heads)
        row = visits.at[item if visits.shape[0] > 1 else 0, head if visits.shape[1] > 1 else 0, rank]
        tile, partial, total = (row[at] for at in (tiles.TILE, tiles.PARTIAL_COUNT, tiles.COUNT))
        return Work(item, head, tile, partial, total, lambda at: row[tiles.FIRST_VISIT + at], number, step)

    def _run(self, block: Block, visits: Ref) -> None:
        tickets, blocks, count = block.tickets, self._blocks, self.count(visits)
        buffers = (tickets, block.resident, *block.streams)

        def each_tile(function: Callable[[Block, Work, Any], Any], left: Any, computes: bool) -> Any:
            def turn(state: Any) -> Any:
                ticket, number, step, left = state
                work = self.work(visits, *self._unit_and_rank(ticket, count), number, step)
                left = function(block, work, left)
                tickets.wait(number)
                ticket = tickets.buffer(number)[...] + blocks
                if computes:
                    tickets.release(number)
                return ticket, number + 1, step + work.visits * self.repeats, left

            first = lax.axis_index("block"), jnp.int32(0), jnp.int32(0), left
            return lax.while_loop(lambda state: state[0] < self._units * count, turn, first)[1:]

        def producer() -> None:
            plgpu.set_max_registers(_REGISTERS[self.groups][0], action="decrease")
            each_tile(lambda block, work, _: self.load(block, work), None, computes=False)
            # Every phase of a barrier must be awaited.
            for stream in buffers:
                for slot in range(stream.stages):
                    stream.acquire(slot)

        def consumer() -> None:
            plgpu.set_max_registers(_REGISTERS[self.groups][1], action="increase")
            for stream in buffers:
                # `release_previous` frees the last resident slot.
                for slot in range(stream.stages - (stream is block.resident and not self.frees_resident)):
                    stream.release(slot)
            pl.when(block.group == self.groups - 1)(functools.partial(block.hopper.give_turn, jnp.int32(0)))
            number, step, left = each_tile(self.compute, self.nothing_left(), computes=True)
            pl.when(number > 0)(lambda: self.finish(block, number, step, left))
            if not self.frees_resident:
                block.release_previous(number)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(block.group == self.groups, producer, consumer)


def _divide(number: Array, divisor: int | Array) -> tuple[Array, Array]:
    return lax.div(number, jnp.int32(divisor)), lax.rem(number, jnp.int32(divisor))


def over_visits(
    work: Work, masks: bool, visit: Callable[[bool, Array, _State], _State], state: _State, first: int = 0
) -> _State:
    """Loop over the partly masked tiles, then over the full ones, with `visit(is_partial, position, state)`."""
    start = jnp.int32(first)
    if masks:
        state = lax.fori_loop(start, work.partial_visits, functools.partial(visit, True), state)
        start = work.partial_visits
    return lax.fori_loop(start, work.visits, functools.partial(visit, False), state)


def load_visits(
    block: Block, work: Work, resident: Sequence[Ref], streamed: Sequence[Sequence[Ref]], heads: Array, repeats: int = 1
) -> None:
    """Load whole tiles. `heads` is the first of `repeats` heads whose tiles are visited."""

    def load_resident() -> None:
        block.resident.load(work.number, resident, work.item, work.tile, work.head)

    def load_visit(step: Array, tile: Array, repeat: Array) -> None:
        for stream, sources in zip(block.streams, streamed, strict=True):
            stream.load(step, sources, work.item, tile, heads + repeat)

    produce(block, work, load_resident, load_visit, repeats)


def produce(
    block: Block,
    work: Work,
    load_resident: Callable[[], None],
    load_visit: Callable[[Array, Array, Array], None],
    repeats: int = 1,
) -> None:
    """Run the producer for one tile, with `load_visit(step, tile, repeat)`."""

    def after_first_visit() -> None:
        # With one stage, the resident buffers are the last to come free.
        if block.resident.stages == 1:
            load_resident()
        block.draw(work.number)

    def load(repeat: Array, at: Array, _: None) -> None:
        load_visit(work.step + repeat * work.visits + at, work.visited(at), repeat)
        pl.when(repeat + at == 0)(after_first_visit)

    def each_visit(repeat: Array, _: None) -> None:
        lax.fori_loop(jnp.int32(0), work.visits, functools.partial(load, repeat), None)

    if block.resident.stages > 1:
        load_resident()
    lax.fori_loop(jnp.int32(0), jnp.int32(repeats), each_visit, None)
