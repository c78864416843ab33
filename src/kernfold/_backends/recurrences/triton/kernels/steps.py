"""Token by token, with the state in registers: decoding for every model, and the whole of the diagonal scans.

A program holds some columns of one head's state, as a tuple of PARTS tiles. `step` and `step_back` come from the
core's file. A token is a tuple too, of tiles that broadcast against the state. CHUNK tokens are loaded at once, a
chunk ahead. Those past the end are zeros, which leave the state as it is.

TOKENS has the heads, and the direction, of each of a token's arrays and then of the output. No heads means absent.
"""

# ruff: noqa: F821, RUF005
import triton.language as tl
from triton import jit

TILES = tl.constexpr((VALUES + VALUE_TILE - 1) // VALUE_TILE)


@jit
def own_entries():
    """This program's sequence, head, rows and columns."""
    owner, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * VALUE_TILE
    return owner // HEADS, owner % HEADS, tl.arange(0, PADDED_SIZE)[:, None], first + tl.arange(0, VALUE_TILE)[None, :]


@jit
def state_at(array, index):
    """In an array of states as users see them, or of weights that are laid out alike."""
    _, head, rows, columns = own_entries()
    corner = array + (index.to(tl.int64) * HEADS + head) * (SIZE * VALUES)
    return corner + (rows * ROW_STRIDE + columns * COLUMN_STRIDE), (rows < SIZE) & (columns < VALUES)


@jit
def load_weight(array):
    addresses, is_entry = state_at(array, tl.full((), 0, tl.int32))
    return tl.load(addresses, is_entry, 0.0)


@jit
def load_state(array, index, exists):
    state = ()
    for part in tl.static_range(PARTS):
        addresses, is_entry = state_at(array, index * PARTS + part)
        state = state + (tl.load(addresses, is_entry & exists, 0.0).to(tl.float32),)
    return state


@jit
def store_state(array, index, exists, state):
    for part in tl.static_range(PARTS):
        addresses, is_entry = state_at(array, index * PARTS + part)
        tl.store(addresses, state[part].to(array.dtype.element_ty), is_entry & exists)


@jit
def vector_at(array, token, heads: tl.constexpr, along: tl.constexpr):
    """A token's addresses, which of them exist, and the distance to the next token's."""
    _, head, rows, columns = own_entries()
    vector = token * heads + head * heads // HEADS
    if along == ROWS:
        return array + vector * SIZE + rows, rows < SIZE, heads * SIZE
    elif along == COLUMNS:
        return array + vector * VALUES + columns, columns < VALUES, heads * VALUES
    else:
        return array + vector, True, heads


@jit
def are_tokens(done, length):
    found = ()
    for at in tl.static_range(CHUNK):
        found = found + ((done >= 0) & (done + (at if RAGGED else 0) < length),)
    return found


@jit
def load_chunk(arrays, start, done, length):
    """For each array, a tuple over the tokens."""
    chunk, exists = (), are_tokens(done, length)
    for each in tl.static_range(len(arrays)):
        addresses, is_entry, stride = vector_at(arrays[each], start + done, TOKENS[each][0], TOKENS[each][1])
        vectors = ()
        for at in tl.static_range(CHUNK if TOKENS[each][0] > 0 else 0):
            vectors = vectors + (tl.load(addresses + at * stride, exists[at] & is_entry, 0.0),)
        chunk = chunk + (vectors,)
    return chunk


@jit
def token_of(chunk, at: tl.constexpr):
    token = ()
    for each in tl.static_range(len(chunk)):
        token = token + (chunk[each][at].to(tl.float32) if TOKENS[each][0] > 0 else 0.0,)
    return token


@jit
def through_sequence(table, n, state, is_right, saving, tokens, weights, out, states):
    """The state after sequence n. Unless `is_right`, its outputs are NaN."""
    start, length, first = sequence(table, n)
    fixed, is_saved = load_weights(weights), tl.load(saving) != 0
    ahead = load_chunk(tokens, start, 0, length)
    for done in range(0, length, CHUNK):
        chunk, ahead, results = ahead, load_chunk(tokens, start, done + CHUNK, length), ()
        if not IN_PLACE:
            store_state(states, first + done // CHUNK, is_saved, state)
        for at in tl.static_range(CHUNK):
            state, result = step(state, token_of(chunk, at), fixed)
            results = results + (tl.where(is_right, result, float("nan")) if IN_PLACE else result,)
        addresses, is_entry, stride = vector_at(out, start + done, HEADS, COLUMNS)
        exists = are_tokens(done, length)
        for at in tl.static_range(CHUNK):
            tl.store(addresses + at * stride, results[at].to(out.dtype.element_ty), exists[at] & is_entry)
    return state


@jit
def steps(table, saving, turns, tokens, weights, first_state, out, states, last_state):
    """If IN_PLACE, the two states are one pool, and `turns` are those of `Packing`. A slot past the pool gives NaN."""
    n = own_entries()[0]
    if IN_PLACE:
        slot, n = tl.load(turns + 3 * n), tl.load(turns + 3 * n + 1)
        has_slot = (slot >= 0) & (slot < SLOTS)
        while n >= 0:
            state = load_state(first_state, slot, has_slot)
            state = through_sequence(table, n, state, slot < SLOTS, saving, tokens, weights, out, states)
            n = tl.load(turns + 3 * n + 2)
            tl.debug_barrier()  # Several warps may have read one entry.
            store_state(last_state, slot, has_slot & (n < 0), state)
    else:
        state = load_state(first_state, n, True)
        store_state(last_state, n, True, through_sequence(table, n, state, True, saving, tokens, weights, out, states))


@jit
def steps_back(table, tokens, weights, states, d_out, d_last, _zeros, d_first, d_weights, d_columns, d_rows):
    """Each sequence has its own cotangent of a weight. The tiles add those of vectors along the rows into SUMS sums."""
    n, head, rows, _ = own_entries()
    start, length, first = sequence(table, n)
    d_state, fixed, d_fixed = load_state(d_last, n, True), load_weights(weights), ()
    for _each in tl.static_range(len(weights)):
        d_fixed = d_fixed + (tl.full((PADDED_SIZE, VALUE_TILE), 0.0, tl.float32),)
    count = (length + CHUNK - 1) // CHUNK
    ahead = load_chunk(tokens + (d_out,), start, (count - 1) * CHUNK, length)
    saved = load_state(states, first + count - 1, count > 0)
    for back in range(0, count):
        done = (count - 1 - back) * CHUNK
        chunk, ahead = ahead, load_chunk(tokens + (d_out,), start, done - CHUNK, length)
        befores, saved, changes = (saved,), load_state(states, first + count - 2 - back, done > 0), ()
        for at in tl.static_range(CHUNK - 1):
            befores = befores + (step(befores[at], token_of(chunk, at)[:-1], fixed)[0],)
        for at in tl.static_range(CHUNK - 1, -1, -1):
            token = token_of(chunk, at)
            d_state, d_token, d_fixed = step_back(befores[at], token[:-1], fixed, d_state, token[-1], d_fixed)
            changes = (d_token,) + changes
        exists = are_tokens(done, length)
        for each in tl.static_range(len(d_columns)):
            addresses, is_entry, stride = vector_at(d_columns[each], start + done, HEADS, COLUMNS)
            for at in tl.static_range(CHUNK):
                tl.store(
                    addresses + at * stride,
                    changes[at][each].to(d_columns[each].dtype.element_ty),
                    exists[at] & is_entry,
                )
        for each in tl.static_range(len(changes[0]) - len(d_columns)):
            sums = d_rows[each] + (((start + done) * HEADS + head) * SUMS + tl.program_id(0) % SUMS) * SIZE + rows
            for at in tl.static_range(CHUNK):
                change = changes[at][len(d_columns) + each]
                tl.atomic_add(sums + at * (HEADS * SUMS * SIZE), change, exists[at] & (rows < SIZE), sem="relaxed")
    store_state(d_first, n, True, d_state)
    for each in tl.static_range(len(weights)):
        addresses, is_entry = state_at(d_weights[each], n)
        tl.store(addresses, d_fixed[each], is_entry)
