"""GPU kernels built for the CPU, against headers that emulate the threads of a block."""

import re
import subprocess
from pathlib import Path

HERE = Path(__file__).parent


def build(library, source, *flags):
    command = ["c++", "-std=c++17", "-shared", "-fPIC", *flags, "-o", library, "-x", "c++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    return library


def build_for_host(folder, source, header):
    """A library with `launch_NAME(blocks, threads, wavefront, words, size)` for each kernel."""
    path = folder / f"{hash(source)}.so"
    entries = "".join(
        f'extern "C" bool launch_{name}(unsigned a, unsigned b, unsigned c, const char* d, size_t e) '
        f"{{ return launch<{name}>(a, b, c, d, e); }}\n"
        for name in re.findall(r"(kernfold_\w+)\(", source)
    )
    return path if path.exists() else build(path, source + entries, "-include", HERE / header)
