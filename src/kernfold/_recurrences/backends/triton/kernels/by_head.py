"""The chunkwise form's intra-chunk part, and its gradient, for a scalar decay: Mamba-2's SSD and Gated DeltaNet.

    Γ_ij = exp(g_{j+1} + … + g_i) for j ≤ i        scores = (Q Kᵀ ∘ Γ) diag(β)
    inverse = (I + tril((K Kᵀ ∘ Γ) diag(β), -1))⁻¹

With DELTA, -k reads the state, β k writes what is fed back, and `inverse` is the UT transform of the WY representation.
Otherwise β is 1 and k writes v. The inverse norms of q and k go into the scores and the decays, so no vector is scaled.

Each decay is the exponential of a sum over just the tokens that it spans. Each token's gradient is a sum over just
the decays that span it, so nothing cancels, and that of a decay of -inf is exactly 0.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit


@jit
def load_decay(g, where):
    """Return each token's log decay, and the first token's again."""
    return (load_each(g, where), tl.load(g + where[0] * HEADS + where[2])) if HAS_G else (0.0, 0.0)


@jit
def load_strength(beta, where):
    return load_each(beta, where) if DELTA else tl.full((CHUNK,), 1.0, tl.float32)


@jit
def decays(log_decay):
    """Return Γ, and the decays from the chunk's start to each token, from each to its end, and over all of it."""
    i, j = pair_indices()
    if HAS_G:
        so_far = tl.where(j <= i, at_least(log_decay[0], FORGET)[None, :], 0.0)
        between = tl.where(j <= i, exp(sums(so_far, i > j, True)), 0.0)
        first = exp(log_decay[1])
        from_start = first * tl.sum(tl.where(j == 0, between, 0.0), 1)
        to_end = tl.sum(tl.where(i == CHUNK - 1, between, 0.0), 0)
        return between, from_start, to_end, first * tl.sum(tl.where(tl.arange(0, CHUNK) == 0, to_end, 0.0), 0)
    else:
        ones = tl.full((CHUNK,), 1.0, tl.float32)
        return tl.where(j <= i, 1.0, 0.0), ones, ones, 1.0


@jit
def with_keys(readers, k, where, heads: tl.constexpr):
    return inner_products(readers, heads, k, K_HEADS, where, DK, DK_STEP)


@jit
def prepare(lengths, tokens, scale, factors, scores, whole):
    q, k, _, g, beta, _, _ = tokens
    where = own_chunk(lengths)
    if where[1] > 0:
        log_decay, strength, factor = load_decay(g, where), load_strength(beta, where), tl.load(scale)
        of_q, of_k = inverse_norms(tokens, where)
        qk = with_keys(q, k, where, Q_HEADS)
        qk *= (of_q * factor)[:, None]
        greatest = tl.max(tl.abs(qk), 1)
        kk = with_keys(k, k, where, K_HEADS) if DELTA else qk
        between, from_start, to_end, over_all = decays(log_decay)
        at = factors + (tl.program_id(0).to(tl.int64) * CHUNK + tl.arange(0, CHUNK)) * 4
        tl.store(at, from_start * of_q * factor)
        strength *= of_k
        between *= strength[None, :]
        store_pairs(scores[1 if DELTA else 0], qk * between)
        tl.store(at + (3 if DELTA else 2), to_end * strength)
        if DELTA:
            tl.store(at + 1, -from_start * of_k)
            store_pairs(scores[3], inverted(-kk * of_k[:, None] * between))
        tl.store(whole + tl.program_id(0), over_all + nan_if_extreme(greatest, tokens, factor, where))


@jit
def gradients(lengths, tokens, scale, forward, backward, d_tokens, d_scale, flags):
    q, k, v, g, beta, _, _ = tokens
    fed, states = forward
    d_out, d_fed, d_states = backward
    d_q, d_k, d_g, d_beta, _, _ = d_tokens
    where = own_chunk(lengths)
    if where[1] > 0:
        i, j = pair_indices()
        factor = tl.load(scale)
        written = fed if DELTA else v
        heads: tl.constexpr = HEADS if DELTA else V_HEADS
        strength = load_strength(beta, where)
        between, from_start, to_end, over_all = decays(load_decay(g, where))
        of_q, of_k = inverse_norms(tokens, where)
        between, to_end = between * of_k[None, :], to_end * of_k

        # A share is a term times its cotangent, which is the cotangent of its logarithm.
        d_qk = pair_cotangent(d_out, written, where, heads) * of_q[:, None] * between
        pair_shares = d_qk * with_keys(q, k, where, Q_HEADS) * factor
        d_qk = (d_qk * strength[None, :]).to(WORK)
        if DELTA:
            d_kk = tl.where(j < i, -pair_cotangent(d_fed, fed, where, HEADS) * of_k[:, None] * between, 0.0)
            pair_shares += d_kk * with_keys(k, k, where, K_HEADS)
            d_kk = (d_kk * strength[None, :]).to(WORK)
            d_strength = tl.sum(pair_shares, 0)
        if HAS_G:
            spanning = tl.sum(tl.where(j <= i, dot(pair_shares * strength[None, :], tl.where(i < j, 1.0, 0.0)), 0.0), 0)

        start_shares, end_shares = tl.full((CHUNK,), 0.0, tl.float32), tl.full((CHUNK,), 0.0, tl.float32)
        d_factor, d_whole = tl.full((CHUNK,), 0.0, tl.float32), tl.full((DK_TILE,), 0.0, tl.float32)
        for first in range(0, DK, DK_TILE):
            channels = first + tl.arange(0, DK_TILE)
            queries, keys = load(q, where, Q_HEADS, DK, channels), load(k, where, K_HEADS, DK, channels)
            change = through_state(d_out, states, where, HEADS, channels) * (from_start * of_q)[:, None]
            start_shares += tl.sum(change * queries.to(tl.float32), 1) * factor
            change = dot(d_qk, keys, change)
            d_factor += tl.sum(change * queries.to(tl.float32), 1)
            store(d_q, where, DK, channels, change * factor)

            change = through_state(written, d_states, where, heads, channels) * to_end[:, None]
            if DELTA or HAS_G:
                end_shares += tl.sum(change * keys.to(tl.float32), 1)
            change = change * strength[:, None] + dot(tl.trans(d_qk), queries) * factor
            if DELTA:
                as_reader = through_state(d_fed, states, where, HEADS, channels) * -(from_start * of_k)[:, None]
                start_shares += tl.sum(as_reader * keys.to(tl.float32), 1)
                change = dot(tl.trans(d_kk), keys, dot(d_kk, keys, change + as_reader))
            store(d_k, where, DK, channels, change)
            if not DELTA and not HAS_G:
                # No share is needed then, and this is the cheaper check.
                end_shares += tl.sum(change, 1)
            if HAS_G:
                d_whole += whole_cotangent(states, d_states, channels)

        store_each(d_scale, where, d_factor)
        # Every term of the gradients of q and k has a part in these sums.
        total = d_factor + end_shares
        if DELTA:
            store_each(d_beta, where, d_strength + end_shares)
            total += d_strength
        if HAS_G:
            to_edges = tl.sum(tl.where(j <= i, start_shares[:, None], (end_shares * strength)[:, None]), 0)
            d_log_decay = spanning + to_edges + over_all * tl.sum(d_whole, 0)
            store_each(d_g, where, d_log_decay)
            total += d_log_decay
        flag_unless_moderate(flags, lengths, total)
        through_norms(d_tokens, tokens, where, (of_q, of_k))
