"""Compile every kernel of the conformance suite with hiprtc, or with the NVRTC that is installed. It needs no GPU.

TESTS_JOBS=FOLDER ./dev test -m ''                 # records what the suite asks of its backends
python tests/compile_conformance.py FOLDER hip     # prints that in the dialect of hip or cuda, and compiles it
"""

import concurrent.futures
import contextlib
import functools
import hashlib
import os
import pickle
import re
import sys
from pathlib import Path
from unittest import mock

from kernfold._core.runtime import cache, cuda, hip
from kernfold._core.runtime.arrays import Target
from kernfold._pairwise.backends import cuda as cuda_backend
from kernfold._pairwise.backends import hip as hip_backend
from kernfold._pairwise.backends.base import Job
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import problem

# The backend, its dialect, its compiler and the architectures.
TARGETS = {
    "hip": (hip_backend.Hip(), hip_backend.DIALECT, hip.compile_source, ("gfx90a", "gfx942")),
    "cuda": (cuda_backend.Cuda(), cuda_backend.DIALECT, cuda.compile_source, ("sm_86",)),
}
# Starting a compiler takes longer than compiling a kernel, so one program holds many.
KERNELS_IN_A_PROGRAM = 40


def recording():
    """While it is entered, each job that is given to a backend is written to the folder TESTS_JOBS, if that is set."""
    folder, choose = os.environ.get("TESTS_JOBS"), choice.choose

    def recorded(*arguments):
        chosen = choose(*arguments)
        job = chosen.job
        path = Path(
            folder, hashlib.sha256(repr((job.problem.key, job.rank, job.numerics)).encode()).hexdigest() + ".job"
        )
        if not path.exists():
            cache.write(path, pickle.dumps((job.problem.text, job.rank, job.numerics, job.target.framework)))
        return chosen

    return mock.patch.object(choice, "choose", recorded) if folder else contextlib.nullcontext()


def kernels(name, path):
    """A job's source without the preamble, cut before each kernel unless they call functions that precede them."""
    backend, dialect, *_ = TARGETS[name]
    text, rank, numerics, framework = pickle.loads(path.read_bytes())
    job = Job(problem.parse(text), rank, numerics, Target(framework, "cpu"))
    source = backend.build(job, backend.configure(job)).source.removeprefix(dialect.preamble)
    helpers, *each = re.split(f"(?={re.escape(dialect.kernel)})", source)
    return [source] if helpers.strip() else each


def compile_together(name, number, pieces):
    """Programs take the architectures in turn, since the source is the same for all of them."""
    _, dialect, compile_source, architectures = TARGETS[name]
    renamed = (re.sub(r"\b(kernfold|call)_\w+(?=\()", rf"\g<0>_{at}", piece) for at, piece in enumerate(pieces))
    source = "".join([dialect.preamble, *renamed])
    assert compile_source(source, architectures[number % len(architectures)]).startswith(b"\x7fELF")


def main(folder, name):
    paths = sorted(Path(folder).glob("*.job"))
    assert paths, f"{folder} holds no jobs. Run the tests with TESTS_JOBS={folder} first."
    with concurrent.futures.ProcessPoolExecutor() as pool:
        printed = pool.map(functools.partial(kernels, name), paths)
        pieces = sorted({piece for each in printed for piece in each}, key=len, reverse=True)
        count = len(pieces) // KERNELS_IN_A_PROGRAM + 1
        programs = (pieces[at::count] for at in range(count))
        list(pool.map(functools.partial(compile_together, name), range(count), programs))
    print(f"Compiled {len(pieces)} kernels of {len(paths)} problems for {' or '.join(TARGETS[name][-1])}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
