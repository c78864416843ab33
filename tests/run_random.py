"""Run random cases of every operation against its definition: on the GPU if JAX has one, and otherwise on the CPU.

python tests/run_random.py 0:2600 --processes 8     these seeds
python tests/run_random.py 1234 --verbose           one case again, with its traceback
"""

import argparse
import collections
import gc
import itertools
import multiprocessing.connection
import os
import sys
import time
import traceback
from typing import NamedTuple

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.getenv('XLA_FLAGS', '')}"

import jax
import random_cases
import torch

_HUNG_SECONDS = 300


class Outcome(NamedTuple):
    seed: int
    notes: dict
    fault: str | None
    cpu_seconds: float = 0
    # After an error that is no mere wrong number, the process and the program's other cases are given up.
    is_fatal: bool = False


def run_case(seed, verbose):
    notes, fault, is_fatal, start = {}, None, False, sum(os.times()[:4])
    try:
        notes["share of the allowed error"] = round(float(random_cases.run(seed, notes)), 2)
    except Exception as error:
        fault = traceback.format_exc() if verbose else f"{type(error).__name__}: {str(error)[:600]}"
        is_fatal = not isinstance(error, AssertionError)
    return Outcome(seed, notes, fault, sum(os.times()[:4]) - start, is_fatal)


def serve(pipe, verbose):
    gc.set_threshold(50_000)
    jax.config.update("jax_traceback_in_locations_limit", 0)
    for count in itertools.count(1):
        for seed in pipe.recv():
            pipe.send(run_case(seed, verbose))
        torch.cuda.empty_cache()
        if count % 25 == 0:
            jax.clear_caches()


class Worker:
    """A process that runs one program's cases at a time. It is forked before anything has touched the GPU."""

    def __init__(self, verbose):
        self.pipe, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(target=serve, args=(theirs, verbose), daemon=True)
        self.process.start()
        theirs.close()
        self.seeds, self.heard = [], time.monotonic()

    def give(self, seeds):
        self.pipe.send(seeds)
        self.seeds = list(seeds)

    def outcomes(self):
        try:
            while self.seeds and self.pipe.poll():
                outcome, self.heard = self.pipe.recv(), time.monotonic()
                self.seeds.pop(0)
                yield outcome
        except (EOFError, ConnectionError):
            yield Outcome(self.seeds[0], {}, "the process crashed", is_fatal=True)
        if time.monotonic() > self.heard + _HUNG_SECONDS:
            yield Outcome(self.seeds[0], {}, "the process hung", is_fatal=True)


def run_programs(programs, processes, seconds, verbose):
    deadline, workers = time.monotonic() + seconds, [Worker(verbose) for _ in range(processes)]
    try:
        while time.monotonic() < deadline:
            for worker in workers:
                if not worker.seeds:
                    worker.give(next(programs, []))
            if not (busy := [worker for worker in workers if worker.seeds]):
                break
            multiprocessing.connection.wait([worker.pipe for worker in busy], 1)
            for worker in busy:
                for outcome in worker.outcomes():
                    yield outcome
                    if outcome.is_fatal:
                        worker.process.kill()
                        workers[workers.index(worker)] = Worker(verbose)
                        break
    finally:
        for worker in workers:
            worker.process.kill()


def summarize(outcomes):
    kinds = collections.defaultdict(list)
    for each in outcomes:
        kinds[f"{random_cases.family(each.seed).__name__} on {each.notes.get('backend')}"].append(each)
    print(f"{'':24} programs    cases   faults  CPU seconds")
    for kind, found in [*sorted(kinds.items()), ("all", outcomes)]:
        programs, faults = {random_cases.program(each.seed) for each in found}, [each for each in found if each.fault]
        seconds = sum(each.cpu_seconds for each in found)
        print(f"{kind:24} {len(programs):8} {len(found):8} {len(faults):8} {seconds:12.0f}")


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("seeds", nargs="+", type=seed_range, help="a seed, or FIRST:STOP")
    parser.add_argument("--only", nargs="+", choices=random_cases.FAMILIES, default=random_cases.FAMILIES)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this time")
    parser.add_argument("--verbose", action="store_true", help="print every case, and the tracebacks of faults")
    given, outcomes = parser.parse_args(), []

    seeds = (seed for seed in itertools.chain(*given.seeds) if random_cases.family(seed).__name__ in given.only)
    programs = (list(shared) for _, shared in itertools.groupby(seeds, random_cases.program))
    for each in run_programs(programs, given.processes, given.seconds, given.verbose):
        outcomes.append(each)
        if each.fault or given.verbose:
            name = f"{'FAULT' if each.fault else 'right'} {each.seed} {random_cases.family(each.seed).__name__}"
            print(f"{name} {each.cpu_seconds:.2f} s {each.notes} {each.fault or ''}", flush=True)
    summarize(outcomes)
    return not outcomes or any(each.fault for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())
