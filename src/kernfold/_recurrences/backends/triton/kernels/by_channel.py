"""The chunkwise form's intra-chunk part, and its gradient, for a decay for each channel: GLA, KDA, RWKV-6 and 7.

    qk_ij = Σ_d q_id k_jd exp(g_{j+1,d} + … + g_id), and qb, rk and rb alike        inverse = (I - tril(rb, -1))⁻¹

Each pair of tokens lies across the middle of one block of 2, 4, 8... tokens. Cut there, its decay is a factor of the
reader times one of the writer, neither above 1, so each size of block is one matmul.

Here every reader sees the state before its own token. One that should see it after has its own decay folded in, and
its own token on the diagonal. With DELTA, the reader r is -k and the writer b is beta k.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

DIRECT = tl.constexpr(not DELTA)


@jit
def to_middle(level):
    """Whether token j lies between token i and the middle of its block."""
    i, j = pair_indices()
    return (i >> level == j >> level) & (i != j) & ((j < i) == ((i >> level) % 2 == 1))


@jit
def operands(tokens, where, channels):
    """Return g, and the readers and writers before any decay. Those that a model lacks are not used."""
    q, k, _, g, beta, a, b = tokens
    keys = load(k, where, K_HEADS, DK, channels).to(tl.float32)
    if DELTA:
        readers, writers = -keys, keys * load_each(beta, where)[:, None]
    elif FEEDS:
        readers = load(a, where, HEADS, DK, channels).to(tl.float32)
        writers = load(b, where, HEADS, DK, channels).to(tl.float32)
    else:
        readers, writers = keys, keys
    log_decay = at_least(load(g, where, HEADS, DK, channels), FORGET)
    return log_decay, load(q, where, Q_HEADS, DK, channels).to(tl.float32), readers, keys, writers


@jit
def with_own_decay(g, q, r):
    return q if LAG else q * exp(g), r * exp(g) if DELTA else r


@jit
def prepare(lengths, tokens, scale, sides, scores, whole):
    where = own_chunk(lengths)
    if where[1] > 0:
        i, j = pair_indices()
        qk = tl.full((CHUNK, CHUNK), 0.0, tl.float32)
        qb, rk, rb = qk, qk, qk
        for first in range(0, DK, DK_TILE):
            channels = first + tl.arange(0, DK_TILE)
            g, q, r, k, b = operands(tokens, where, channels)
            q *= tl.load(scale)
            if not LAG:
                qk += tl.where(i == j, tl.sum(q * k, 1)[:, None], 0.0)
                qb += tl.where(i == j, tl.sum(q * b, 1)[:, None], 0.0)
            q, r = with_own_decay(g, q, r)
            from_start, to_end = exp(sums(j < i, g, False)), exp(sums(j > i, g, False))
            tl.store(whole + tl.program_id(0).to(tl.int64) * PADDED_DK + channels, exp(tl.sum(g, 0)))
            store(sides[0], where, DK, channels, q * from_start)
            if DIRECT:
                store(sides[2], where, DK, channels, k * to_end)
            if FEEDS:
                store(sides[1], where, DK, channels, r * from_start)
                store(sides[3], where, DK, channels, b * to_end)
            for level in range(0, LEVELS):
                factor, is_pair = exp(sums(to_middle(level), g, False)), across_halves(level)
                if DIRECT:
                    qk += tl.where(is_pair, dot(q * factor, tl.trans(k * factor)), 0.0)
                if FEEDS:
                    qb += tl.where(is_pair, dot(q * factor, tl.trans(b * factor)), 0.0)
                    rb += tl.where(is_pair, dot(r * factor, tl.trans(b * factor)), 0.0)
                if DIRECT and FEEDS:
                    rk += tl.where(is_pair, dot(r * factor, tl.trans(k * factor)), 0.0)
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
def diagonal(matrix):
    i, j = pair_indices()
    return tl.sum(tl.where(i == j, matrix.to(tl.float32), 0.0), 1)[:, None]


@jit
def gradients(lengths, tokens, scale, forward, backward, d_tokens, d_scale, flags):
    v = tokens[2]
    fed, states = forward
    d_out, d_fed, d_states = backward
    where = own_chunk(lengths)
    if where[1] > 0:
        i, j = pair_indices()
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
            g, q, r, k, b = operands(tokens, where, channels)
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
            g, q, r, k, b = operands(tokens, where, channels)
            d_q, d_r = with_own_decay(g, d_q, d_r)
            if DIRECT and not LAG:
                d_q, d_k = d_q + diagonal(d_qk) * k, d_k + diagonal(d_qk) * tl.load(scale) * q
            if FEEDS:
                d_q, d_b = d_q + diagonal(d_qb) * b, d_b + diagonal(d_qb) * tl.load(scale) * q
            d_factor += tl.sum(d_q * q, 1)
            store(d_tokens[0], where, DK, channels, d_q * tl.load(scale))
            if DELTA:
                d_strength += tl.sum(d_b * k, 1)
                d_k = d_b * load_each(tokens[4], where)[:, None] - d_r
            elif FEEDS:
                store(d_tokens[4], where, DK, channels, d_r)
                store(d_tokens[5], where, DK, channels, d_b)
            store(d_tokens[1], where, DK, channels, d_k)
            flag_unless_moderate(flags, lengths, tl.sum(d_k + d_r + d_b if DIRECT and FEEDS else d_k, 1))
        store_each(d_scale, where, d_factor)
        if DELTA:
            store_each(d_tokens[3], where, d_strength)
        flag_unless_moderate(flags, lengths, d_factor + d_strength)


@jit
def shares(d_plain, plain, d_feeding, feeding, has_plain: tl.constexpr):
    """The terms times their cotangents, which is the cotangent of the logarithm of a factor that they share."""
    if not FEEDS:
        return d_plain * plain
    elif has_plain:
        return tl.fma(d_plain, plain, d_feeding * feeding)
    else:
        return d_feeding * feeding
