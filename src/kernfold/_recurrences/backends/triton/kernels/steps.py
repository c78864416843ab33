"""The fused recurrent form, with the state in registers: decoding for every model, and all of the diagonal scans.

    S_t, o_t = step(S_{t-1}, x_t)

A program holds some columns of one head's state, as a tuple of PARTS tiles. `step` and `step_back` come from the
core's file. A token is a tuple too, of tiles that broadcast against the state. CHUNK tokens are loaded at once, a
chunk ahead. Those past the end are zeros, which leave the state as it is.

TOKENS has the heads, and the direction, of each of a token's arrays. An array with no heads is absent. The last is 1
where the state restarts, and the core does not see it. In a gradient, the output's cotangent follows that one.
"""

# ruff: noqa: F821, RUF005
import triton.language as tl
from triton import jit

TILES = tl.constexpr((DV + DV_TILE - 1) // DV_TILE)


@jit
def entries(owner, first):
    """A tile's sequence, head, rows and columns."""
    owner = tl.cast(owner, tl.int32)
    return owner // HEADS, owner % HEADS, tl.arange(0, PADDED_DK)[:, None], first + tl.arange(0, DV_TILE)[None, :]


@jit
def own_entries():
    return entries(tl.program_id(0) // TILES, tl.program_id(0) % TILES * DV_TILE)


@jit
def unless(is_excluded, x):
    """Only the CAREFUL kernels select. In the others x is 0 there already, or else NaN, which gets them flagged."""
    return tl.where(is_excluded, 0.0, x) if CAREFUL else x


@jit
def times(share, x):
    return unless(share == 0, share * x)


@jit
def restarted(state, token):
    found = ()
    for part in tl.static_range(PARTS):
        found = found + (times(1 - token[-1], state[part]) if RESTARTS else state[part],)
    return found


@jit
def advance(state, token, fixed):
    return step(restarted(state, token), token[:-1], fixed)


@jit
def advance_back(state, token, fixed, d_state, d_out, d_fixed):
    d_state, d_token, d_fixed = step_back(restarted(state, token), token[:-1], fixed, d_state, d_out, d_fixed)
    return restarted(d_state, token), d_token, d_fixed


@jit
def no_changes(weights):
    found = ()
    for _each in tl.static_range(len(weights)):
        found = found + (tl.full((PADDED_DK, DV_TILE), 0.0, tl.float32),)
    return found


@jit
def state_at(array, own, index):
    """The array holds states as users see them, or weights that are laid out alike."""
    _, head, rows, columns = own
    corner = array + (index.to(tl.int64) * HEADS + head) * (DK * DV)
    return corner + (rows * ROW_STRIDE + columns * COLUMN_STRIDE), (rows < DK) & (columns < DV)


@jit
def load_weight(array, own):
    addresses, is_entry = state_at(array, own, tl.full((), 0, tl.int32))
    return tl.load(addresses, is_entry, 0.0)


@jit
def load_state(array, own, index, exists):
    state = ()
    for part in tl.static_range(PARTS):
        addresses, is_entry = state_at(array, own, index * PARTS + part)
        state = state + (tl.load(addresses, is_entry & exists, 0.0).to(tl.float32),)
    return state


@jit
def store_state(array, own, index, exists, state):
    for part in tl.static_range(PARTS):
        addresses, is_entry = state_at(array, own, index * PARTS + part)
        tl.store(addresses, state[part].to(array.dtype.element_ty), is_entry & exists)


@jit
def vector_at(array, own, token, heads: tl.constexpr, along: tl.constexpr):
    """A token's addresses, which of them exist, and the distance to the next token's."""
    _, head, rows, columns = own
    pointer, token_stride, head_stride = array
    vector = pointer + (token * token_stride + head * heads // HEADS * head_stride)
    if along == ROWS:
        return vector + rows, rows < DK, token_stride
    elif along == COLUMNS:
        return vector + columns, columns < DV, token_stride
    else:
        return vector, True, token_stride


@jit
def result_at(pointer, own, token, along: tl.constexpr):
    """Inputs come with their strides, and results are contiguous."""
    width: tl.constexpr = DK if along == ROWS else DV if along == COLUMNS else 1
    return vector_at((pointer, HEADS * width, width), own, token, HEADS, along)


@jit
def are_tokens(done, length):
    found = ()
    for at in tl.static_range(CHUNK):
        found = found + ((done >= 0) & (done + (at if RAGGED else 0) < length),)
    return found


@jit
def load_chunk(arrays, own, start, done, length):
    """Return a tuple over the chunk's tokens for each array."""
    chunk, exists = (), are_tokens(done, length)
    for each in tl.static_range(len(arrays)):
        addresses, is_entry, stride = vector_at(arrays[each], own, start + done, TOKENS[each][0], TOKENS[each][1])
        vectors = ()
        for at in tl.static_range(CHUNK if TOKENS[each][0] > 0 else 0):
            if TOKENS[each][1] == ONE:
                # A load that all threads share is awaited at once, and not a chunk later.
                vectors = vectors + (tl.where(exists[at], 1.0, 0.0) if RAGGED else tl.full((), 1.0, tl.float32),)
            else:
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
def through_sequence(lengths, own, state, factor, saving, tokens, weights, out, states):
    start, length, first = sequence(lengths, own[0])
    fixed, is_saved = load_weights(weights, own), saving != 0
    ahead = load_chunk(tokens, own, start, 0, length)
    for done in range(0, length, CHUNK):
        chunk, ahead, results = ahead, load_chunk(tokens, own, start, done + CHUNK, length), ()
        if not IN_PLACE:
            store_state(states, own, first + done // CHUNK, is_saved, state)
        for at in tl.static_range(CHUNK):
            state, result = advance(state, token_of(chunk, at), fixed)
            results = results + (result * factor if IN_PLACE else result,)
        addresses, is_entry, stride = result_at(out, own, start + done, COLUMNS)
        exists = are_tokens(done, length)
        for at in tl.static_range(CHUNK):
            tl.store(addresses + at * stride, results[at].to(out.dtype.element_ty), exists[at] & is_entry)
    return state


@jit
def steps(lengths, saving, slots, tokens, weights, first_state, out, states, last_state):
    """If IN_PLACE, `last_state` is a pool of states, and `slots` has each sequence's slot and whether it is lost."""
    own, last = own_entries(), ()
    slot = tl.load(slots + 2 * own[0]) if IN_PLACE else own[0]
    factor = tl.where(tl.load(slots + 2 * own[0] + 1) != 0, float("nan"), 1.0) if IN_PLACE else 1.0
    state = load_state(last_state if IN_PLACE else first_state, own, slot, slot >= 0)
    state = through_sequence(lengths, own, state, factor, saving, tokens, weights, out, states)
    for part in tl.static_range(PARTS):
        last = last + (state[part] * factor,)
    if IN_PLACE:
        tl.debug_barrier()  # Several warps may have read one entry.
    store_state(last_state, own, slot, slot >= 0, last)


@jit
def steps_back(lengths, tokens, weights, states, d_last, d_first, d_weights, d_columns, d_rows):
    """Each sequence has its own cotangent of a weight. The tiles add those of vectors along the rows into SUMS sums."""
    own = own_entries()
    n, head, rows, _ = own
    start, length, first = sequence(lengths, n)
    d_state, fixed, d_fixed = load_state(d_last, own, n, True), load_weights(weights, own), no_changes(weights)
    count = (length + CHUNK - 1) // CHUNK
    ahead = load_chunk(tokens, own, start, (count - 1) * CHUNK, length)
    saved = load_state(states, own, first + count - 1, count > 0)
    for back in range(0, count):
        done = (count - 1 - back) * CHUNK
        chunk, ahead = ahead, load_chunk(tokens, own, start, done - CHUNK, length)
        befores, saved, changes = (saved,), load_state(states, own, first + count - 2 - back, done > 0), ()
        for at in tl.static_range(CHUNK - 1):
            befores = befores + (advance(befores[at], token_of(chunk, at)[:-1], fixed)[0],)
        for at in tl.static_range(CHUNK - 1, -1, -1):
            token = token_of(chunk, at)
            d_state, d_token, d_fixed = advance_back(befores[at], token[:-1], fixed, d_state, token[-1], d_fixed)
            changes = (d_token,) + changes
        exists = are_tokens(done, length)
        for each in tl.static_range(len(d_columns)):
            addresses, is_entry, stride = result_at(d_columns[each], own, start + done, COLUMNS)
            for at in tl.static_range(CHUNK):
                change = changes[at][each].to(d_columns[each].dtype.element_ty)
                tl.store(addresses + at * stride, change, exists[at] & is_entry)
        for each in tl.static_range(len(changes[0]) - len(d_columns)):
            sums = d_rows[each] + (((start + done) * HEADS + head) * SUMS + tl.program_id(0) % SUMS) * DK + rows
            for at in tl.static_range(CHUNK):
                change = changes[at][len(d_columns) + each]
                tl.atomic_add(sums + at * (HEADS * SUMS * DK), change, exists[at] & (rows < DK), sem="relaxed")
    store_state(d_first, own, n, True, d_state)
    for each in tl.static_range(len(weights)):
        addresses, is_entry = state_at(d_weights[each], own, n)
        tl.store(addresses, d_fixed[each], is_entry)
