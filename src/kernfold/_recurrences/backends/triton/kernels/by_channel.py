"""The chunkwise form's intra-chunk part, and its gradient, for a decay for each channel: GLA, KDA, RWKV-6 and 7.

    qk_ij = Σ_d q_id k_jd exp(g_{j+1,d} + … + g_id), and qb, rk and rb alike        inverse = (I - tril(rb, -1))⁻¹

Each pair of tokens lies across the middle of one block of 2, 4, 8... tokens. Cut there, its decay is a factor of the
reader times one of the writer, neither above 1, so each size of block is one matmul. Within a block whose decay is
mild, a pair's is the quotient of two cumulative decays, so `prepare` takes all the pairs of such blocks in one matmul.

Here every reader sees the state before its own token. One that should see it after has its own decay folded in, and
its own token on the diagonal. With DELTA, the reader r is -k and the writer b is beta k.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

DIRECT = tl.constexpr(not DELTA)
# The rounding of a cumulative log decay grows with its size, and float32 operands would show that of more than 4.
MILD_DECAY = tl.constexpr(4.0 if PRECISION == "tf32x3" else 41.0)
# It makes up for a reader's mild decay, so that nothing underflows. An overflow shows in the scores.
LIFT = tl.constexpr(2.0**60)


@jit
def across_halves(level):
    """Whether i is in the second half and j in the first of one block of 2, 4, 8... tokens."""
    i, j = pair_indices()
    return (i > j) & ((i ^ j) >> level == 1)


@jit
def to_middle(level):
    """Whether token j lies between token i and the middle of its block."""
    i, j = pair_indices()
    return (i >> level == j >> level) & (i != j) & ((j < i) == ((i >> level) % 2 == 1))


@jit
def operands(tokens, norms, where, channels):
    """Return g, and the readers and writers before any decay. Those that a model lacks are not used."""
    q, k, _, g, beta, a, b = tokens
    keys = load(k, where, K_HEADS, DK, channels).to(tl.float32) * norms[1][:, None]
    if DELTA:
        readers, writers = -keys, keys * load_each(beta, where)[:, None]
    elif FEEDS:
        readers = load(a, where, HEADS, DK, channels).to(tl.float32)
        writers = load(b, where, HEADS, DK, channels).to(tl.float32)
    else:
        readers, writers = keys, keys
    log_decay = at_least(load(g, where, HEADS, DK, channels), FORGET)
    return log_decay, load(q, where, Q_HEADS, DK, channels).to(tl.float32) * norms[0][:, None], readers, keys, writers


@jit
def with_own_decay(g, q, r):
    return q if LAG else q * exp(g), r * exp(g) if DELTA else r


@jit
def plus_scores(total, is_pair, reader, writer):
    reader, writer = reader * LIFT, tl.trans(writer)
    return dot(reader, writer, total) if is_pair is None else total + tl.where(is_pair, dot(reader, writer), 0.0)


@jit
def with_scores(scores, is_pair, q, r, k, b):
    """Add these pairs' scores, or all, to qk, qb, rk and rb."""
    qk, qb, rk, rb = scores
    if DIRECT:
        qk = plus_scores(qk, is_pair, q, k)
    if FEEDS:
        qb, rb = plus_scores(qb, is_pair, q, b), plus_scores(rb, is_pair, r, b)
    if DIRECT and FEEDS:
        rk = plus_scores(rk, is_pair, r, k)
    return qk, qb, rk, rb


@jit
def as_quotients(so_far, g, q, r, k, b):
    """Multiply the readers by the cumulative decay, and divide the writers by it."""
    after, before, undone = exp(so_far), exp(so_far - g), exp(-so_far)
    return q * (before if LAG else after), r * (after if DELTA else before), k * undone, b * undone


@jit
def store_sides(sides, where, channels, q, r, k, b):
    store(sides[0], where, DK, channels, q)
    if DIRECT:
        store(sides[2], where, DK, channels, k)
    if FEEDS:
        store(sides[1], where, DK, channels, r)
        store(sides[3], where, DK, channels, b)


@jit
def mild_levels(g, where):
    """Count the levels whose blocks decay by at most MILD_DECAY."""
    greatest, count = tl.max(tl.abs(load(g, where, HEADS, DK, tl.arange(0, PADDED_DK)))), 0
    for level in tl.static_range(LEVELS):
        count += tl.where(greatest <= MILD_DECAY / (2 << level), 1, 0)
    return count


@jit
def through_channels(tokens, scale, sides, whole, where, mild):
    """Store the sides and the whole chunk's decay, and return the scores. `mild` is None if the whole chunk is."""
    i, j = pair_indices()
    zeros, norms = tl.full((CHUNK, CHUNK), 0.0, tl.float32), inverse_norms(tokens, where)
    found = zeros, zeros, zeros, zeros
    for first in range(0, DK, DK_TILE):
        channels = first + tl.arange(0, DK_TILE)
        g, q, r, k, b = operands(tokens, norms, where, channels)
        q, over_all = q * scale, exp(tl.sum(g, 0))
        tl.store(whole + tl.program_id(0).to(tl.int64) * PADDED_DK + channels, over_all)
        if mild is None:
            q, r, k, b = as_quotients(tl.cumsum(g, 0), g, q, r, k, b)
            store_sides(sides, where, channels, q, r, k * over_all[None, :], b * over_all[None, :])
            found = with_scores(found, None, q, r, k, b)
        else:
            is_inside = i >> mild == j >> mild
            so_far = sums(is_inside & (j <= i) & (mild > 0), g, False)
            found = with_scores(found, is_inside, *as_quotients(so_far, g, q, r, k, b))
            q, r = with_own_decay(g, q, r)
            from_start, to_end = exp(sums(j < i, g, False)), exp(sums(j > i, g, False))
            store_sides(sides, where, channels, q * from_start, r * from_start, k * to_end, b * to_end)
            for level in range(mild, LEVELS):
                factor = exp(sums(to_middle(level), g, False))
                found = with_scores(found, across_halves(level), q * factor, r * factor, k * factor, b * factor)
    return found


@jit
def prepare(lengths, tokens, scale, sides, scores, whole):
    where = own_chunk(lengths)
    if where[1] > 0:
        i, j = pair_indices()
        mild = mild_levels(tokens[3], where)
        if mild == LEVELS:
            found = through_channels(tokens, tl.load(scale), sides, whole, where, None)
        else:
            found = through_channels(tokens, tl.load(scale), sides, whole, where, mild)
        qk, qb = tl.where(j <= i - LAG, found[0] * (1 / LIFT), 0.0), tl.where(j <= i, found[1] * (1 / LIFT), 0.0)
        rk, rb = tl.where(j < i, found[2] * (1 / LIFT), 0.0), found[3] * (1 / LIFT)
        lost = nan_if_extreme(tl.max(tl.abs(qk if DIRECT else qb), 1), tokens, tl.load(scale), where)
        if DIRECT:
            store_pairs(scores[0], qk + lost)
        if DIRECT and FEEDS:
            store_pairs(scores[2], rk)
        if FEEDS:
            store_pairs(scores[1], qb + lost)
            store_pairs(scores[3], inverted(rb))
        if PADDED_DK > DK:
            padding = tl.arange(0, PADDED_DK)
            tl.store(whole + tl.program_id(0).to(tl.int64) * PADDED_DK + padding, 0.0, padding >= DK)


@jit
def through_pairs(d_scores, is_pair, reader, writer, d_reader, d_writer):
    chosen = tl.where(is_pair, d_scores, tl.full((CHUNK, CHUNK), 0.0, WORK))
    return dot(chosen, writer, d_reader), dot(tl.trans(chosen), reader, d_writer)


@jit
def gradients(lengths, tokens, scale, forward, backward, d_tokens, d_scale, flags):
    v = tokens[2]
    fed, states = forward
    d_out, d_fed, d_states = backward
    where = own_chunk(lengths)
    if where[1] > 0:
        i, j = pair_indices()
        norms = inverse_norms(tokens, where)
        if DIRECT:
            d_qk = pair_cotangent(d_out, v, where, V_HEADS).to(WORK)
        if FEEDS:
            d_qb = pair_cotangent(d_out, fed, where, HEADS).to(WORK)
            d_rb = pair_cotangent(d_fed, fed, where, HEADS).to(WORK)
        if DIRECT and FEEDS:
            d_rk = pair_cotangent(d_fed, v, where, V_HEADS).to(WORK)
        d_factor, d_strength = tl.full((CHUNK,), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
        for first in range(0, DK, DK_TILE):
            channels = first + tl.arange(0, DK_TILE)
            g, q, r, k, b = operands(tokens, norms, where, channels)
            q, r = with_own_decay(g, q * tl.load(scale), r)
            zeros = tl.full((CHUNK, DK_TILE), 0.0, tl.float32)
            from_start, to_end = exp(sums(j < i, g, False)), exp(sums(j > i, g, False))
            d_q = through_state(d_out, states, where, HEADS, channels) * from_start
            d_r = through_state(d_fed, states, where, HEADS, channels) * from_start if FEEDS else zeros
            d_k = through_state(v, d_states, where, V_HEADS, channels) * to_end if DIRECT else zeros
            d_b = through_state(fed, d_states, where, HEADS, channels) * to_end if FEEDS else zeros
            d_g = zeros + (exp(tl.sum(g, 0)) * whole_cotangent(states, d_states, channels))[None, :]
            d_g = dot(tl.where(i < j, 1.0, 0.0), shares(d_q, q, d_r, r, True), d_g)
            d_g = dot(tl.where(i > j, 1.0, 0.0), shares(d_k, k, d_b, b, DIRECT), d_g)

            for level in range(0, LEVELS):
                factor, is_pair = exp(sums(to_middle(level), g, False)), across_halves(level)
                by_q, by_r, by_k, by_b = zeros, zeros, zeros, zeros
                if DIRECT:
                    by_q, by_k = through_pairs(d_qk, is_pair, q * factor, k * factor, by_q, by_k)
                if FEEDS:
                    by_q, by_b = through_pairs(d_qb, is_pair, q * factor, b * factor, by_q, by_b)
                    by_r, by_b = through_pairs(d_rb, is_pair, r * factor, b * factor, by_r, by_b)
                if DIRECT and FEEDS:
                    by_r, by_k = through_pairs(d_rk, is_pair, r * factor, k * factor, by_r, by_k)
                d_q, d_r = tl.fma(by_q, factor, d_q), tl.fma(by_r, factor, d_r)
                d_k, d_b = tl.fma(by_k, factor, d_k), tl.fma(by_b, factor, d_b)
                share = (shares(by_q, q, by_r, r, True) + shares(by_k, k, by_b, b, DIRECT)) * factor
                d_g = dot(tl.trans(tl.where(to_middle(level), 1.0, 0.0)), share, d_g)

            if not LAG:
                d_g += d_q * q
            if DELTA:
                d_g += d_r * r
            store(d_tokens[2], where, DK, channels, d_g)
            flag_unless_moderate(flags, lengths, tl.sum(d_g, 1))
            g, q, r, k, b = operands(tokens, norms, where, channels)
            d_q, d_r = with_own_decay(g, d_q, d_r)
            if DIRECT and not LAG:
                own = diagonal(d_qk)[:, None]
                d_q, d_k = d_q + own * k, d_k + own * tl.load(scale) * q
            if FEEDS:
                own = diagonal(d_qb)[:, None]
                d_q, d_b = d_q + own * b, d_b + own * tl.load(scale) * q
            d_factor += tl.sum(d_q * q, 1)
            store(d_tokens[0], where, DK, channels, d_q * (norms[0] * tl.load(scale))[:, None])
            if DELTA:
                d_strength += tl.sum(d_b * k, 1)
                d_k = d_b * load_each(tokens[4], where)[:, None] - d_r
            elif FEEDS:
                store(d_tokens[4], where, DK, channels, d_r)
                store(d_tokens[5], where, DK, channels, d_b)
            store(d_tokens[1], where, DK, channels, d_k * norms[1][:, None])
            flag_unless_moderate(flags, lengths, tl.sum(d_k + d_r + d_b if DIRECT and FEEDS else d_k, 1))
        store_each(d_scale, where, d_factor)
        if DELTA:
            store_each(d_tokens[3], where, d_strength)
        flag_unless_moderate(flags, lengths, d_factor + d_strength)
        through_norms(d_tokens, tokens, where, norms)


@jit
def shares(d_plain, plain, d_feeding, feeding, has_plain: tl.constexpr):
    """The terms times their cotangents, which is the cotangent of the logarithm of a factor that they share."""
    if not FEEDS:
        return d_plain * plain
    elif has_plain:
        return tl.fma(d_plain, plain, d_feeding * feeding)
    else:
        return d_feeding * feeding
