"""The careful path: the recurrent form of `steps.py`, in place, for the heads that a fast kernel has flagged.

These kernels follow every fast one and leave at once if nothing is flagged, since a branch in XLA would make the host
wait. An owner is one head of one sequence, and has FLAGS flags. A program has up to OWNERS of them, and takes the tiles
of each in turn, so that sums over the columns need no atomics.
"""

# ruff: noqa: F821, RUF005
import triton.language as tl
from triton import jit

# The gradient finds a token's state from the start of its run, and that one from the start of its chunk.
RUN = tl.constexpr(min(CHUNK, 8))


@jit
def is_flagged(flags, owners, count):
    found = tl.load(flags + owners * FLAGS, owners < count, 0.0)
    for each in tl.static_range(1, FLAGS):
        found += tl.load(flags + owners * FLAGS + each, owners < count, 0.0)
    return found


@jit
def has_work(flags, count):
    return tl.max(is_flagged(flags, tl.program_id(0) + tl.arange(0, OWNERS) * tl.num_programs(0), count), 0) != 0


@jit
def token_at(arrays, own, at):
    token = ()
    for each in tl.static_range(len(arrays)):
        if TOKENS[each][0] > 0:
            addresses, is_entry, _ = vector_at(arrays[each], own, at, TOKENS[each][0], TOKENS[each][1])
            token = token + (tl.load(addresses, is_entry & (at >= 0), 0.0).to(tl.float32),)
        else:
            token = token + (0.0,)
    return token


@jit
def after_tokens(state, tokens, fixed, own, start, count):
    for done in range(0, count):
        state = advance(state, token_at(tokens, own, start + done)[:-1], fixed)[0]
    return state


@jit
def steps_again(lengths, count, flags, tokens, weights, first_state, results):
    """The results are the output and the last state."""
    if has_work(flags, count):
        for owner in range(tl.program_id(0), count, tl.num_programs(0)):
            for column in range(0, tl.where(is_flagged(flags, owner, count) != 0, DV, 0), DV_TILE):
                own = entries(owner, column)
                start, length, _first = sequence(lengths, own[0])
                state, fixed = load_state(first_state, own, own[0], HAS_FIRST), load_weights(weights, own)
                for done in range(0, length):
                    state, result = advance(state, token_at(tokens, own, start + done), fixed)
                    addresses, is_entry, _stride = result_at(results[0], own, start + done, COLUMNS)
                    tl.store(addresses, result.to(results[0].dtype.element_ty), is_entry)
                if HAS_LAST:
                    store_state(results[1], own, own[0], True, state)


@jit
def kept_at(kept, own, chunk, part: tl.constexpr):
    """The gradient keeps a checkpoint of this tile's state before each chunk."""
    index = (chunk.to(tl.int64) * HEADS + own[1]) * PARTS + part
    return block(kept, index, PADDED_DK, DV_TILE, tl.arange(0, PADDED_DK), tl.arange(0, DV_TILE))


@jit
def store_changes(arrays, own, at, changes, is_later_tile):
    """CHANGES has the direction of each. What does not lie along the columns is a sum over the tiles."""
    for each in tl.static_range(len(CHANGES)):
        if CHANGES[each] >= 0:
            addresses, is_entry, _ = result_at(arrays[each], own, at, CHANGES[each])
            change = changes[each]
            if CHANGES[each] != COLUMNS:
                change += tl.load(addresses, is_entry & is_later_tile, 0.0).to(tl.float32)
            tl.store(addresses, change.to(arrays[each].dtype.element_ty), is_entry & (at >= 0))


@jit
def tile_back(lengths, own, is_later_tile, tokens, weights, first_state, d_last, kept, results):
    start, length, first = sequence(lengths, own[0])
    count, fixed = (length + CHUNK - 1) // CHUNK, load_weights(weights, own)
    state = load_state(first_state, own, own[0], HAS_FIRST)
    for chunk in range(0, count):
        for part in tl.static_range(PARTS):
            tl.store(kept_at(kept, own, first + chunk, part), state[part])
        state = after_tokens(state, tokens, fixed, own, start + chunk * CHUNK, tl.where(chunk + 1 < count, CHUNK, 0))
    tl.debug_barrier()
    d_state, d_fixed = load_state(d_last, own, own[0], HAS_LAST), no_changes(weights)
    runs = (length + RUN - 1) // RUN
    for back in range(0, runs):
        done, opening = (runs - 1 - back) * RUN, ()
        for part in tl.static_range(PARTS):
            opening = opening + (tl.load(kept_at(kept, own, first + done // CHUNK, part)),)
        opening = after_tokens(opening, tokens, fixed, own, start + done - done % CHUNK, done % CHUNK)
        size = tl.minimum(length - done, RUN)
        for later in range(0, size):
            at = size - 1 - later
            before = after_tokens(opening, tokens, fixed, own, start + done, at)
            token = token_at(tokens, own, start + done + at)
            d_state, changes, d_fixed = advance_back(before, token[:-1], fixed, d_state, token[-1], d_fixed)
            store_changes(results, own, start + done + at, changes, is_later_tile)
    for each in tl.static_range(len(results) - len(CHANGES) - 1):
        addresses, is_entry = state_at(results[len(CHANGES) + each], own, own[0])
        tl.store(addresses, d_fixed[each], is_entry)
    if HAS_FIRST:
        store_state(results[len(results) - 1], own, own[0], True, d_state)
    tl.debug_barrier()


@jit
def steps_back_again(lengths, count, flags, tokens, weights, first_state, d_last, kept, results):
    """The results are the cotangents of the tokens, of each sequence's weights, and of the first state."""
    if has_work(flags, count):
        for owner in range(tl.program_id(0), count, tl.num_programs(0)):
            for column in range(0, tl.where(is_flagged(flags, owner, count) != 0, DV, 0), DV_TILE):
                own = entries(owner, column)
                tile_back(lengths, own, column > 0, tokens, weights, first_state, d_last, kept, results)
