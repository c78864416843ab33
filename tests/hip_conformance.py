"""Compile every kernel of the conformance suite for AMD GPUs. It needs hiprtc, and no GPU.

TESTS_JOBS=FOLDER ./dev test -m ''         # records what the suite asks of its backends
python tests/hip_conformance.py FOLDER     # prints that in the dialect of hip, and compiles it
"""

import concurrent.futures
import contextlib
import hashlib
import os
import pickle
import re
import sys
from pathlib import Path
from unittest import mock

from kernfold._core.runtime import cache, hip
from kernfold._core.runtime.arrays import Target
from kernfold._pairwise.backends import hip as backend
from kernfold._pairwise.backends.base import Job
from kernfold._pairwise.dispatch import choice
from kernfold._pairwise.problems import problem

ARCHITECTURES = "gfx90a", "gfx942"
# Starting hiprtc takes longer than compiling a kernel, so one program holds many.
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


def kernels(path):
    """A job's source without the preamble, cut before each kernel unless they call functions that precede them."""
    text, rank, numerics, framework = pickle.loads(path.read_bytes())
    job = Job(problem.parse(text), rank, numerics, Target(framework, "cpu"))
    source = backend.Hip().build(job, backend.Hip().configure(job)).source.removeprefix(backend.DIALECT.preamble)
    helpers, *each = re.split(f"(?={re.escape(backend.DIALECT.kernel)})", source)
    return [source] if helpers.strip() else each


def compile_together(pieces):
    renamed = (re.sub(r"\b(kernfold|call)_\w+(?=\()", rf"\g<0>_{at}", piece) for at, piece in enumerate(pieces))
    source = "".join([backend.DIALECT.preamble, *renamed])
    for architecture in ARCHITECTURES:
        assert hip.compile_source(source, architecture).startswith(b"\x7fELF")


def main(folder):
    paths = sorted(Path(folder).glob("*.job"))
    assert paths, f"{folder} holds no jobs. Run the tests with TESTS_JOBS={folder} first."
    with concurrent.futures.ProcessPoolExecutor() as pool:
        pieces = sorted({piece for each in pool.map(kernels, paths) for piece in each}, key=len, reverse=True)
        count = len(pieces) // KERNELS_IN_A_PROGRAM + 1
        list(pool.map(compile_together, (pieces[at::count] for at in range(count))))
    print(f"Compiled {len(pieces)} kernels of {len(paths)} problems for {' and '.join(ARCHITECTURES)}.")


if __name__ == "__main__":
    main(sys.argv[1])
