"""A short run of the random cases. `run_random.py` runs any number."""

import pytest
from support import need

FAMILIES = (
    *("coincident", "dense", "experts", "grouped", "integers", "losses", "magnitudes", "paged", "pruned", "quantized"),
    *("ranges", "recurrences", "selected", "training", "wide", "zero_weights"),
)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_the_first_cases_of_each_family_are_right(name):
    need("torch")
    import random_cases

    assert tuple(random_cases.FAMILIES) == FAMILIES
    seeds = [seed for seed in range(1000) if random_cases.family(seed).__name__ == name]
    programs = sorted({random_cases.program(seed) for seed in seeds})[:2]
    for seed in (first + at for first in programs for at in range(4)):
        notes = {}
        try:
            assert random_cases.run(seed, notes) <= 1
        except Exception as error:
            error.add_note(f"Seed {seed}: {notes}")
            raise
