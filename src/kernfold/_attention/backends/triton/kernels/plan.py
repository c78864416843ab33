"""The schedule of split-KV attention: which program takes which queries, and which split of their keys.

A run is the new tokens of one sequence. Its r query tiles see up to n keys, which are cut into

    splits = max(floor(n · min(waves · wave / Σ r · n, 1 / MIN_KEYS)), 1)

parts, so that all programs have about equal work. A wave is the programs that the GPU holds at once, and `waves` is
the count that should end first. Each run then has a range of programs. With several splits, it also has a range of
slots for their partial results, and one of query tiles to merge. A plan holds the ends of these ranges, and the runs.

If all runs have as many programs, no plan is launched, and each program computes its own entry.
"""

# ruff: noqa: F821
import triton.language as tl
from triton import jit

# The fields of an entry. A plan is cut into blocks of BLOCK entries, in which each field is contiguous.
PROGRAM_END, SLOT_END, MERGE_END, SPLITS = map(tl.constexpr, range(4))
SEQUENCE, FIRST_TOKEN, RUN_TOKENS, POSITION, KEY_START, KEY_END, IS_LOST, LEFT, RIGHT = map(tl.constexpr, range(4, 13))


@jit
def paged_run(runs, entry):
    lengths, starts, reach, sequences, tokens = runs
    if IS_DECODE:
        n, token, count, marked = entry, entry, 1, tl.load(lengths + entry)
    else:
        # The tokens before the first sequence and after the last are runs with no keys. The former are lost.
        is_sequence = (entry > 0) & (entry <= sequences)
        n, token = tl.where(is_sequence, entry - 1, 0), tl.load(starts + entry - 1, entry > 0, 0)
        count = tl.where(entry <= sequences, tl.load(starts + tl.minimum(entry, sequences)), tokens) - token
        marked = tl.where(is_sequence, tl.load(lengths + n), tl.where(entry == 0, -1, 0))
    length, left, right = marked ^ (marked >> 31), tl.load(reach), tl.load(reach + 1)
    start = tl.minimum(tl.maximum(length - count - left, 0), length)
    return n, token, count, length - count, start, length, (marked < 0).to(tl.int32), left, right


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
def range_lengths(tiles, splits):
    merged = tl.where(splits > 1, tiles, 0)
    return tiles * splits, merged * splits, merged


@jit
def address_of(plan, entry):
    return plan + (entry // BLOCK).to(tl.int64) * (BLOCK * FIELDS) + entry % BLOCK


@jit
def entry_at(plan, captured, entry):
    """What `field` reads. `plan` is the number of entries, and then their memory or the runs and the most splits."""
    if IS_PLANNED:
        return address_of(plan[1], entry)
    else:
        n, token, count, position, start, end, is_lost, left, right = run_at(plan[1], captured, entry)
        splits = tl.maximum(tl.minimum((end - start) // MIN_KEYS, plan[2]), 1)
        programs, slots, merges = range_lengths(ceil_div(count, TOKENS) * (entry + 1), splits)
        return programs, slots, merges, splits, n, token, count, position, start, end, is_lost, left, right


@jit
def field(run, name: tl.constexpr, volatile: tl.constexpr = False):
    if IS_PLANNED:
        return tl.load(run + name * BLOCK, volatile=volatile)
    else:
        return tl.full((), 0, tl.int32) + run[name]


@jit
def find(plan, captured, ends: tl.constexpr, number):
    """The entry whose range holds this number. It is past the last if none does."""
    entry = tl.full((), 0, tl.int32)
    if IS_PLANNED:
        for level in tl.static_range(SEARCH_LEVELS):
            last = entry + (tl.arange(0, BLOCK) + 1) * BLOCK ** (SEARCH_LEVELS - 1 - level) - 1
            is_before = tl.load(address_of(plan[1], last) + ends * BLOCK, last < plan[0], 2147483647) <= number
            entry += tl.sum(is_before.to(tl.int32)) * BLOCK ** (SEARCH_LEVELS - 1 - level)
    else:
        length = field(entry_at(plan, captured, entry), ends)
        entry = tl.where(length > 0, number // tl.maximum(length, 1), plan[0])
    return entry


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
def best_rate(runs, captured, entries, setting):
    """The splits for each key."""
    wave, max_waves = setting[1]
    products = tl.full((PLAN_WIDTH,), 0, tl.int64)
    for first in range(0, entries, PLAN_WIDTH):
        _, _, tiles, keys = work_at(runs, captured, entries, setting, first)
        products += tiles.to(tl.int64) * keys.to(tl.int64)
    work, waves = tl.maximum(tl.sum(products).to(tl.float32), 1.0), tl.minimum(tl.arange(1, WAVES + 1), max_waves)
    # The margin lets a whole number of splits survive rounding. It is too small to add one.
    rates = tl.minimum(tl.div_rn((waves * wave).to(tl.float32) * (1 + 2.0**-20), work), 1 / MIN_KEYS)
    programs, longest = tl.full((WAVES,), 0, tl.float32), tl.full((WAVES,), 0, tl.float32)
    for first in range(0, tl.where(max_waves > 1, entries, 0), PLAN_WIDTH):
        _, _, tiles, keys = work_at(runs, captured, entries, setting, first)
        splits = splits_at(keys[None, :], rates[:, None])
        programs += tl.sum(splits * tiles.to(tl.float32)[None, :], 1)
        longest = tl.maximum(longest, tl.max(tl.where(tiles > 0, keys, 0.0)[None, :] / splits, 1))
    programs = tl.maximum(programs, 1.0)
    rounds = tl.ceil(tl.div_rn(programs, wave.to(tl.float32)))
    speeds = -tl.maximum(rounds * (work / programs + OVERHEAD), longest + OVERHEAD)
    return -tl.max(tl.where(speeds == tl.max(speeds), -rates, -INFINITY))


@jit
def write_plan(runs, captured, entries, setting, plan):
    rate, before = best_rate(runs, captured, entries, setting), (0, 0, 0)
    for first in range(0, entries, PLAN_WIDTH):
        entry, run, tiles, keys = work_at(runs, captured, entries, setting, first)
        splits, own = splits_at(keys, rate).to(tl.int32), address_of(plan, entry)
        lengths = range_lengths(tiles, splits)
        for name in tl.static_range(SPLITS):
            tl.store(own + name * BLOCK, before[name] + tl.cumsum(lengths[name]), entry < entries)
        tl.store(own + SPLITS * BLOCK, splits, entry < entries)
        for name in tl.static_range(len(run)):
            tl.store(own + (SEQUENCE + name) * BLOCK, run[name], entry < entries)
        before = before[0] + tl.sum(lengths[0]), before[1] + tl.sum(lengths[1]), before[2] + tl.sum(lengths[2])


@jit
def split_kv_plan(runs, captured, entries, settings, plans):
    """Each program writes the plan of one tile. A setting is the tile's tokens and its runs' limits, then its waves."""
    setting, plan = settings[0], plans[0]
    if len(plans) > 1:  # noqa: SIM102
        if tl.program_id(0) > 0:
            setting, plan = settings[1], plans[1]
    write_plan(runs, captured, entries, setting, plan)
