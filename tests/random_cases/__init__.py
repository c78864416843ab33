"""Random calls of every operation, compared with their definitions. `tests/run_random.py` runs them.

A seed is a case, and neighbouring seeds share a program. The program draws what must be compiled: the operation,
options, widths and dtype. The case draws the data, and whatever sizes, lengths and masks need no compiling.
"""

import functools

from random_cases import attention, extremes, formulas, products, recurrences
from random_cases.draws import Draw

# Programs take these families in turn. Formulas compile fastest and have the most forms, so they get more programs.
_TURNS = (
    *(formulas.dense, attention.training, formulas.ranges, recurrences.recurrences, formulas.wide, formulas.dense),
    *(products.grouped, formulas.pruned, attention.paged, formulas.dense, formulas.ranges, products.losses),
    *(formulas.wide, attention.selected, formulas.dense, products.quantized, formulas.pruned, attention.training),
    *(formulas.integers, extremes.magnitudes, extremes.coincident, extremes.zero_weights) * 2,
    products.experts,
)
FAMILIES = sorted({each.__name__ for each in _TURNS})
_PAIRWISE = formulas.__name__, extremes.__name__
# For each seed of a round, its family and its place among the program's cases.
_ROUND = [(each, at) for each in _TURNS for at in range(10 if each.__module__ in _PAIRWISE else 20)]


def family(seed):
    return _ROUND[seed % len(_ROUND)][0]


def program(seed):
    """The first seed that has the same one."""
    return seed - _ROUND[seed % len(_ROUND)][1]


@functools.lru_cache(maxsize=1)
def _drawn(first_seed):
    draw = Draw((0, first_seed))
    return family(first_seed)(draw), draw.notes


def run(seed, notes):
    """The case's greatest error, as a share of what is allowed. What is drawn is written into `notes`."""
    check, shared = _drawn(program(seed))
    notes.update(shared)
    return check(Draw((1, seed), notes))
