"""The short causal convolution and its gradient, with a sliding window in registers.

    y_t = silu(bias + w[0] x_{t-W+1} + … + w[W-1] x_t)

A program has one chunk of one sequence, and TILE of the CHANNELS, which take the place of a head. The window is a tuple
of the last KEPT = W - 1 inputs, oldest first. UNROLL tokens are loaded at once. No chunk is shorter than the window,
so only a sequence's first reads its state. `sizes` counts the sequences and the tokens of a packed row.
"""

# ruff: noqa: F821, RUF005
import triton.language as tl
from triton import jit


@jit
def own_tokens(lengths):
    """Return the sequence, its first token and its length, the tokens before the chunk, and the channels."""
    n = own_sequence(lengths)
    start, length, first = sequence(lengths, n)
    channels = tl.program_id(0) % HEADS * TILE + tl.arange(0, TILE)
    return n, start, length, (tl.program_id(0) // HEADS - first) * CHUNK, channels


@jit
def zeros(count: tl.constexpr):
    found = ()
    for _each in tl.static_range(count):
        found = found + (tl.full((TILE,), 0.0, tl.float32),)
    return found


@jit
def row_at(array, index, channels):
    return array + tl.cast(index, tl.int64) * CHANNELS + channels


@jit
def load_token(array, token, channels, exists):
    return tl.load(array[0] + token * array[1] + channels, exists & (channels < CHANNELS), 0.0)


@jit
def store_row(array, index, channels, exists, values):
    tl.store(row_at(array, index, channels), values.to(array.dtype.element_ty), exists & (channels < CHANNELS))


@jit
def load_filter(w, bias, channels):
    taps = ()
    for tap in tl.static_range(KEPT + 1):
        taps = taps + (tl.load(row_at(w, tap, channels), channels < CHANNELS, 0.0).to(tl.float32),)
    return taps, tl.load(bias + channels, (channels < CHANNELS) & HAS_BIAS, 0.0).to(tl.float32)


@jit
def restarts(ids, start, at, length):
    exists = (at > 0) & (at < length)
    return tl.load(ids + start + at, exists, 0) != tl.load(ids + start + at - 1, exists, 0) if SEGMENTS else False


@jit
def window_before(at, x, ids, states, slot, start, length, channels):
    window, is_cut = (), False
    for lag in tl.static_range(1, KEPT + 1):
        values = load_token(x, start + at - lag, channels, at >= lag).to(tl.float32)
        if HAS_FIRST:
            exists = (at < lag) & (slot >= 0) & (channels < CHANNELS)
            kept = tl.load(row_at(states, tl.cast(slot, tl.int64) * KEPT + KEPT + at - lag, channels), exists, 0.0)
            values = tl.where(at < lag, kept.to(tl.float32), values)
        if SEGMENTS:
            values = tl.where(is_cut, 0.0, values)
            is_cut |= restarts(ids, start, at - lag, length)
        window = (values,) + window
    return window


@jit
def load_tokens(array, start, at, length, channels):
    found = ()
    for each in tl.static_range(UNROLL):
        found = found + (load_token(array, start + at + each, channels, at + each < length),)
    return found


@jit
def joined(window, token, restart):
    found = ()
    for each in tl.static_range(KEPT):
        found = found + (tl.where(restart, 0.0, window[each]) if SEGMENTS else window[each],)
    return found + (token.to(tl.float32),)


@jit
def filtered(inputs, taps, total):
    for tap in tl.static_range(KEPT + 1):
        total = tl.fma(inputs[tap], taps[tap], total)
    return total


@jit
def sigmoid(x):
    """A division would take five instructions."""
    root = tl.rsqrt(1 + exp(-x))
    return root * root


@jit
def clear_unused(lengths, sizes, array, channels):
    """The programs that no sequence needs write 0 for the tokens before the first sequence and after the last."""
    if PACKED:
        count, total = sizes
        spare = tl.program_id(0) // HEADS - tl.load(lengths[1] + count)
        first, end = tl.load(lengths[0]), tl.load(lengths[0] + count)
        for at in range(tl.maximum(spare, 0) * CHUNK, tl.minimum((spare + 1) * CHUNK, total - end + first)):
            store_row(array, tl.where(at < first, at, at + end - first), channels, True, zeros(1)[0])


@jit
def convolve(lengths, sizes, slots, x, ids, w, bias, first_state, out, last_state):
    """If IN_PLACE, `last_state` is a pool of states, and `slots` has each sequence's slot and whether it is lost."""
    tokens = x
    n, start, length, done, channels = own_tokens(lengths)
    slot, states = tl.load(slots + 2 * n) if IN_PLACE else n, last_state if IN_PLACE else first_state
    factor = tl.where(tl.load(slots + 2 * n + 1) != 0, float("nan"), 1.0) if IN_PLACE else 1.0
    clear_unused(lengths, sizes, out, channels)
    if done < length:
        taps, offset = load_filter(w, bias, channels)
        window, end = window_before(done, tokens, ids, states, slot, start, length, channels), done + CHUNK
        offset *= factor
        end = tl.minimum(end, length)
        for at in range(done, end, UNROLL):
            loaded = load_tokens(tokens, start, at, end, channels)
            for each in tl.static_range(UNROLL):
                inputs = joined(window, loaded[each], restarts(ids, start, at + each, end))
                total, window = filtered(inputs, taps, offset), inputs[1:]
                store_row(out, start + at + each, channels, at + each < end, total * sigmoid(total) if SILU else total)
    if HAS_LAST and done == 0:
        last = window_before(length, tokens, ids, states, slot, start, length, channels)
        tl.debug_barrier()  # Several warps may have read one entry.
        for each in tl.static_range(KEPT):
            store_row(last_state, tl.cast(slot, tl.int64) * KEPT + each, channels, slot >= 0, last[each] * factor)


@jit
def convolve_back(lengths, sizes, x, ids, w, bias, first_state, d_out, d_x, d_first, d_filter):
    """Each chunk has its own cotangent of the taps and the bias. It goes on for KEPT tokens, which read its inputs."""
    tokens, cotangents = x, d_out
    n, start, length, done, channels = own_tokens(lengths)
    clear_unused(lengths, sizes, d_x, channels)
    taps, offset = load_filter(w, bias, channels)
    end, d_taps, d_window, age = tl.minimum(done + CHUNK, length), zeros(KEPT + 2), zeros(KEPT), KEPT
    if (done < length) | (done == 0):
        window = window_before(done, tokens, ids, first_state, n, start, length, channels)
        for at in range(done, end + KEPT, UNROLL):
            seen = tl.minimum(end + KEPT, length)
            loaded = load_tokens(tokens, start, at, seen, channels)
            d_loaded = load_tokens(cotangents, start, at, seen, channels)
            for each in tl.static_range(UNROLL):
                restart = restarts(ids, start, at + each, seen)
                inputs, change = joined(window, loaded[each], restart), d_loaded[each].to(tl.float32)
                # What a loss leaves out adds nothing, even if it is NaN.
                is_used, age = change != 0, tl.where(restart, 0, age + 1)
                if SILU:
                    total = filtered(inputs, taps, offset)
                    gate = sigmoid(total)
                    change *= gate * tl.fma(total, 1 - gate, 1.0)
                is_own, d_before, d_inputs, d_after = is_used & (at + each < end), d_window + zeros(1), (), ()
                for tap in tl.static_range(KEPT + 1):
                    is_read = is_used & (age >= KEPT - tap) if SEGMENTS else is_used
                    d_inputs = d_inputs + (tl.where(is_read, tl.fma(change, taps[tap], d_before[tap]), d_before[tap]),)
                    d_after = d_after + (tl.where(is_own, tl.fma(change, inputs[tap], d_taps[tap]), d_taps[tap]),)
                d_taps = d_after + (tl.where(is_own, d_taps[KEPT + 1] + change, d_taps[KEPT + 1]),)
                window, d_window, oldest = inputs[1:], d_inputs[1:], at + each - KEPT
                store_row(d_x, start + oldest, channels, (oldest >= done) & (oldest < end), d_inputs[0])
                if HAS_FIRST:
                    store_row(d_first, tl.cast(n, tl.int64) * KEPT + KEPT + oldest, channels, oldest < 0, d_inputs[0])
    for each in tl.static_range(KEPT + 2):
        store_row(d_filter, (tl.program_id(0) // HEADS).to(tl.int64) * (KEPT + 2) + each, channels, True, d_taps[each])
