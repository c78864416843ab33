"""The schedule of split-KV attention: which program takes which queries, and which split of their keys.

A run is the new tokens of one sequence. Its r query tiles see up to n keys, which are cut into

    splits = max(floor(n · min(waves · wave / Σ r · n, 1 / MIN_KEYS)), 1)

parts, so that all programs have about equal work. A wave is the programs that the GPU holds at once, and `waves` is
the count that should end first. Each run then has a range of programs. With several splits, it also has a range of
slots for their partial results, and one of tokens to merge. A plan holds the ends of these ranges, and the runs.

PLAN is "stored" if a kernel writes the plan beforehand. With few runs it is "own": each program makes the whole plan,
and keeps its entry. If there are more tiles than a wave holds, that plan is guided self-scheduling, which
splits the early runs least. PLAN is "even" if all runs have as many programs.

Unless IS_MARKED, the lengths, the starts and the table are the caller's. The kernels then find the lost sequences
themselves, by the rules of `calls/paged_mistakes.py`.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

# The fields of an entry. A plan is cut into blocks of BLOCK entries, in which each field is contiguous.
PROGRAM_END, SLOT_END, MERGE_END, SPLITS = map(tl.constexpr, range(4))
SEQUENCE, FIRST_TOKEN, RUN_TOKENS, POSITION, KEY_START, KEY_END, IS_LOST, LEFT, RIGHT = map(tl.constexpr, range(4, 13))


@jit
def await_earlier_launch():
    if OVERLAPS_LAUNCHES and ON_NVIDIA:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@jit
def admit_next_launch():
    if OVERLAPS_LAUNCHES and ON_NVIDIA:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@jit
def greater(a, b):
    return tl.maximum(a, b)


@jit
def is_in_doubt(runs, entry, first, end):
    """Whether the starts give a run other tokens than `first` to `end`, or a later sequence claims some of those."""
    n = tl.arange(0, PLAN_WIDTH)
    exists = n < runs[3]
    low, high = tl.load(runs[1] + n, exists, 0), tl.load(runs[1] + n + 1, exists, 0)
    claims = (tl.load(runs[0] + n, exists, 0) > 0) & (low != high)
    has_moved = (claims & ((low != first) | (high != end))) | ((n == 0) & (low > 0))
    is_claimed = claims & (n >= entry) & (tl.minimum(low, high) < end) & (first < end)
    return is_any(((n == entry - 1) & has_moved) | is_claimed)


@jit
def tokens_of(runs, entry):
    """A run's first token, its count of them, and whether they are in doubt. A vector of entries holds them all."""
    _, starts, _, sequences, tokens, _, _ = runs
    first = tl.load(starts + entry - 1, entry > 0, 0)
    end = tl.where(entry <= sequences, tl.load(starts + tl.minimum(entry, sequences)), tokens)
    if IS_MARKED:
        return first, end - first, entry == 0
    else:
        if len(entry.shape) > 0:
            first = tl.associative_scan(first, 0, greater)
        else:
            earlier = tl.arange(0, PLAN_WIDTH)
            first = tl.max(tl.load(starts + earlier, earlier < entry, 0))
        first = tl.minimum(tl.maximum(first, 0), tokens)
        end, is_lost = tl.minimum(tl.maximum(end, first), tokens), entry == 0
        if len(entry.shape) == 0:
            is_lost |= is_in_doubt(runs, entry, first, end)
        return first, end - first, is_lost


@jit
def paged_run(runs, entry):
    lengths, _, reach, sequences, _, capacity, done = runs
    if IS_DECODE:
        n, token, count, length, is_lost = entry, entry, 1, tl.load(lengths + entry), entry < 0
    else:
        # The tokens before the first sequence and after the last are runs with no keys. The former are lost.
        is_sequence = (entry > 0) & (entry <= sequences)
        n = tl.where(is_sequence, entry - 1, 0)
        length = tl.where(is_sequence, tl.load(lengths + n), 0)
        token, count, is_lost = tokens_of(runs, entry)
        if len(done) > 0:
            count = tl.where(is_sequence & (tl.load(done[0] + n) != 0), 0, count)
    left, right = tl.load(reach), tl.load(reach + 1)
    is_wrong = length < 0 if IS_MARKED else (length > capacity) | ((length > 0) & ((left < 0) | (right < 0)))
    length = tl.where(is_wrong, 0, tl.maximum(length, 0))
    start = tl.minimum(tl.maximum(length - count - left, 0), length)
    return n, token, count, length - count, start, length, (is_lost | is_wrong).to(tl.int32), left, right


@jit
def is_kept(captured, n, tile, unit, first, end):
    """1 for each unit of keys in which the mask keeps a pair of the tile, among the keys from `first` to `end`."""
    first_head, heads, lowest, highest = tile
    slot = tl.arange(0, PADDED_UNIT)[:, None]
    j = unit[None, :] * UNIT + slot
    is_seen = tl.full(j.shape, 0, tl.int1)
    for member in range(heads if MASK_READS_HEAD else 1):
        for i in range(lowest, highest + 1):
            is_seen |= keep(captured, n, first_head + member, i, j)
    return tl.max((is_seen & (slot < UNIT) & (first <= j) & (j < end)).to(tl.int32), 0)


@jit
def run_at(runs, captured, entry):
    """The fields from SEQUENCE on. Without pages, a run is a batch item, and its mask alone says what it sees."""
    if TABLE == "pages":
        return paged_run(runs, entry)
    else:
        if TABLE == "tiles":
            start, end = 0, tl.load(runs[1] + entry)
        else:
            left, right, queries, keys, _ = band(captured, entry)
            start, end = seen_range(left, right, queries, keys, 0, runs[0] - 1)
        return entry, entry * runs[0], runs[0], 0, start, end, 0, 1 << 30, 1 << 30


@jit
def range_lengths(tokens, tiles, splits):
    return tiles * splits, tl.where(splits > 1, tiles * splits, 0), tl.where((splits > 1) & (tiles > 0), tokens, 0)


@jit
def address_of(plan, entry):
    return plan + (entry // BLOCK).to(tl.int64) * (BLOCK * FIELDS) + entry % BLOCK


@jit
def field(run, name: tl.constexpr, volatile: tl.constexpr = False):
    if PLAN == "stored":
        return tl.load(run + name * BLOCK, volatile=volatile)
    else:
        return run[name]


@jit
def as_entry(ends, splits, run):
    zero = tl.full((), 0, tl.int32)
    n, token, count, position, start, end, is_lost, left, right = run
    first = zero + ends[0], zero + ends[1], zero + ends[2], splits, n, token, zero + count, zero + position
    return first + (zero + start, zero + end, zero + is_lost, zero + left, zero + right)  # noqa: RUF005


@jit
def find_stored(plan, ends: tl.constexpr, number):
    entries, memory = plan
    entry = tl.full((), 0, tl.int32)
    for level in tl.static_range(SEARCH_LEVELS):
        last = entry + (tl.arange(0, BLOCK) + 1) * BLOCK ** (SEARCH_LEVELS - 1 - level) - 1
        is_before = tl.load(address_of(memory, last) + ends * BLOCK, last < entries, 2147483647) <= number
        entry += tl.sum(is_before.to(tl.int32)) * BLOCK ** (SEARCH_LEVELS - 1 - level)
    return address_of(memory, entry), entry < entries


@jit
def guided_splits(products, work, keys, wave):
    """Each split is about a wave's share of the work that is left, so the last are short. They fit in four waves."""
    left = tl.maximum(work - tl.cumsum(products) + products, work // 4 + 1).to(tl.float32)
    return tl.maximum(tl.floor(tl.minimum(keys * wave.to(tl.float32) / left + 0.5, keys * (1 / MIN_KEYS))), 1.0)


@jit
def find_own(plan, captured, ends: tl.constexpr, number):
    entries, runs, setting = plan
    every, every_run, tiles, keys = work_at(runs, captured, entries, setting, 0)
    wave, max_waves = setting[1]
    products = tiles.to(tl.int64) * keys.to(tl.int64)
    work = tl.sum(products)
    if (tl.sum(tiles) > wave) & (max_waves >= 4):
        splits = guided_splits(products, work, keys, wave).to(tl.int32)
    else:
        splits = splits_at(keys, best_rate(runs, captured, entries, setting, work)).to(tl.int32)
    lengths = range_lengths(every_run[2], tiles, splits)
    entry = tl.sum((tl.cumsum(lengths[ends]) <= number).to(tl.int32))
    run, is_up_to = run_at(runs, captured, tl.minimum(entry, entries - 1)), (every <= entry).to(tl.int32)
    own_ends = tl.sum(lengths[0] * is_up_to), tl.sum(lengths[1] * is_up_to), tl.sum(lengths[2] * is_up_to)
    return as_entry(own_ends, tl.sum(tl.where(every == entry, splits, 0)), run), entry < entries


@jit
def find_even(plan, captured, ends: tl.constexpr, number):
    entries, runs, most = plan
    zero = tl.full((), 0, tl.int32)
    first = run_at(runs, captured, zero)
    tiles, splits = ceil_div(first[2], TOKENS), zero + 1
    if MAY_SPLIT:
        splits = tl.maximum(tl.minimum((zero + first[5] - first[4]) // MIN_KEYS, most), 1)
    length = range_lengths(first[2], tiles, splits)[ends]
    entry = tl.where(length > 0, number // tl.maximum(length, 1), entries)
    run = run_at(runs, captured, tl.minimum(entry, entries - 1))
    return as_entry(range_lengths(first[2] * (entry + 1), tiles * (entry + 1), splits), splits, run), entry < entries


@jit
def find(plan, captured, ends: tl.constexpr, number):
    """The entry whose range holds this number, as `field` reads it, and whether there is one."""
    if PLAN == "stored":
        return find_stored(plan, ends, number)
    elif PLAN == "own":
        return find_own(plan, captured, ends, number)
    else:
        return find_even(plan, captured, ends, number)


@jit
def work_at(runs, captured, entries, setting, first):
    """Some entries, their runs, and their query tiles and keys. A run of too few or too many tokens has no tiles."""
    entry = first + tl.arange(0, PLAN_WIDTH)
    run, zero = run_at(runs, captured, tl.minimum(entry, entries - 1)), entry * 0
    tile_tokens, min_tokens, max_tokens = setting[0]
    is_own = (entry < entries) & (min_tokens <= run[2]) & (max_tokens >= run[2])
    return (
        entry,
        run,
        tl.where(is_own, ceil_div(zero + run[2], tile_tokens), 0),
        (zero + run[5] - run[4]).to(tl.float32),
    )


@jit
def splits_at(keys, rate):
    return tl.maximum(tl.floor(keys * rate), 1.0)


@jit
def rate_for(programs, work):
    # The margin lets a whole number of splits survive rounding. It is too small to add one.
    return tl.minimum(programs.to(tl.float32) * (1 + 2.0**-20) / work, 1 / MIN_KEYS)


@jit
def best_rate(runs, captured, entries, setting, products):
    """The splits for each key. `products` is Σ r · n."""
    wave, max_waves = setting[1]
    work = tl.maximum(products.to(tl.float32), 1.0)
    rate = rate_for(wave, work)
    # A short call has one wave, and would notice the time that the comparison takes.
    if (max_waves > 1) & (rate < 1 / (2 * MIN_KEYS)):
        rates = rate_for(tl.minimum(tl.arange(1, WAVES + 1), max_waves) * wave, work)
        programs, longest = tl.full((WAVES,), 0, tl.float32), tl.full((WAVES,), 0, tl.float32)
        for first in range(0, entries, PLAN_WIDTH):
            _, _, tiles, keys = work_at(runs, captured, entries, setting, first)
            splits = splits_at(keys[None, :], rates[:, None])
            programs += tl.sum(splits * tiles.to(tl.float32)[None, :], 1)
            longest = tl.maximum(longest, tl.max(tl.where(tiles > 0, keys, 0.0)[None, :] / splits, 1))
        programs = tl.maximum(programs, 1.0)
        rounds = tl.ceil((programs - 0.5) / wave.to(tl.float32))
        speeds = -tl.maximum(rounds * (work / programs + OVERHEAD), longest + OVERHEAD)
        rate = -tl.max(tl.where(speeds == tl.max(speeds), -rates, -INFINITY))
    return rate


@jit
def write_plan(runs, captured, entries, setting, plan):
    products = tl.full((PLAN_WIDTH,), 0, tl.int64)
    for first in range(0, entries, PLAN_WIDTH):
        _, _, tiles, keys = work_at(runs, captured, entries, setting, first)
        products += tiles.to(tl.int64) * keys.to(tl.int64)
    rate, before = best_rate(runs, captured, entries, setting, tl.sum(products)), (0, 0, 0)
    for first in range(0, entries, PLAN_WIDTH):
        entry, run, tiles, keys = work_at(runs, captured, entries, setting, first)
        splits, own = splits_at(keys, rate).to(tl.int32), address_of(plan, entry)
        lengths = range_lengths(run[2], tiles, splits)
        for name in tl.static_range(SPLITS):
            tl.store(own + name * BLOCK, before[name] + tl.cumsum(lengths[name]), entry < entries)
        tl.store(own + SPLITS * BLOCK, splits, entry < entries)
        for name in tl.static_range(len(run)):
            tl.store(own + (SEQUENCE + name) * BLOCK, run[name], entry < entries)
        before = before[0] + tl.sum(lengths[0]), before[1] + tl.sum(lengths[1]), before[2] + tl.sum(lengths[2])


@jit
def split_kv_plan(runs, captured, entries, settings, plans):
    """Each program writes the plan of one tile. A setting is the tile's tokens and its runs' limits, then its waves."""
    await_earlier_launch()
    admit_next_launch()
    setting, plan = settings[0], plans[0]
    if len(plans) > 1:  # noqa: SIM102
        if tl.program_id(0) > 0:
            setting, plan = settings[1], plans[1]
    write_plan(runs, captured, entries, setting, plan)
