"""Time each kind of job at a usual size and at ten times that. It fails if one grows faster than its own work.

python tests/run_growth.py [TEXT ...]     the rows whose names hold one of these
"""

import functools
import sys
import time

import jax
import numpy as np
from support import gaussian

import kernfold as kf
from kernfold._bench.contest import seconds_a_call

# Caches are outgrown, and timings vary.
_SLACK = 1.5


def normal(*shapes, dtype="float32"):
    values = np.random.default_rng(0).standard_normal(1_000_003, "float32").astype(dtype)
    return [jax.device_put(np.resize(values, shape)) for shape in shapes]


halves = functools.partial(normal, dtype="bfloat16")


def trained(function):
    return jax.value_and_grad(lambda arrays: function(*arrays).astype("float32").sum())


def kernel_sum(points, width=3, batch=1):
    x, y, b = normal(*[(batch, points, width)] * 2, (batch, points, 1))
    return gaussian, x / width**0.5, y / width**0.5, b


def neighbours(points, k, prune):
    search = kf.options(prune=prune)(lambda x, y: kf.sqdist(kf.Vi(x), kf.Vj(y)).argkmin(k))
    return search, *jax.device_put(list(np.random.default_rng(0).random((2, points, 3), "float32")))


def chain(steps, points):
    def call(x, y):
        return functools.reduce(lambda f, _: f * kf.Vi(x) / 9 + kf.Vj(y), range(steps), kf.Vj(y)).sum(over="j")

    return call, *normal((points, 1), (points, 1))


def attention(tokens, **keywords):
    return trained(functools.partial(kf.attention, causal=True, **keywords)), halves(*[(tokens, 4, 64)] * 3)


def decoding(sequences, pages):
    table = np.arange(sequences * pages, dtype="int32").reshape(sequences, pages)
    arrays = halves((sequences, 8, 128), *[(table.size, 16, 1, 128)] * 2)
    return kf.paged_attention, *arrays, *jax.device_put([table, np.full(sequences, 16 * pages, "int32")])


def recurrence(tokens):
    return trained(lambda q, k, v: kf.linear_attention(q, k, v)), halves(*[(1, tokens, 4, 64)] * 3)


def experts(groups, rows):
    sizes = jax.device_put(np.full(groups, rows, "int32"))
    return kf.grouped_matmul, *halves((groups * rows, 512), (groups, 512, 512)), sizes


def loss(classes, tokens):
    call = functools.partial(kf.linear_cross_entropy, labels=np.arange(tokens))
    return trained(call), halves((tokens, 256), (256, classes))


def rows(unit):
    """Each job as a function of a factor, and how much more work it is when the factor is 10."""
    return {
        "kernel sum, points": (lambda n: kernel_sum(2000 * unit * n), 100),
        "kernel sum, width": (lambda n: kernel_sum(1000 * unit, width=64 * n), 10),
        "kernel sum, batch": (lambda n: kernel_sum(100, batch=100 * unit * n), 10),
        "formula, operations": (lambda n: chain(100 * n, 500 * unit), 10),
        "neighbours, k": (lambda n: neighbours(2000 * unit, 10 * n, False), 10),
        "pruned neighbours, points": (lambda n: neighbours(10_000 * unit * n, 8, True), 12),
        "attention, tokens": (lambda n: attention(512 * unit * n), 100),
        "windowed attention, tokens": (lambda n: attention(2000 * unit * n, window=(255, 0)), 10),
        "decoding, sequences": (lambda n: decoding(8 * unit * n, 64), 10),
        "decoding, context": (lambda n: decoding(4, 64 * unit * n), 10),
        "linear attention, tokens": (lambda n: recurrence(1000 * unit * n), 10),
        "experts, groups": (lambda n: experts(4 * unit * n, 64), 10),
        "cross-entropy, classes": (lambda n: loss(3200 * unit * n, 256 * unit), 10),
    }


def measure(function, *arrays):
    """The seconds to compile and to run, and the bytes of all the program's arrays."""
    start = time.process_time()
    compiled = jax.jit(function).lower(*arrays).compile()
    compiling, memory = time.process_time() - start, compiled.memory_analysis()
    running = seconds_a_call(lambda: compiled(*arrays), jax.block_until_ready)
    return compiling, running, memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes


def main():
    print(f"{'':28} {'work':>6} {'compiling':>10} {'running':>10} {'memory':>10}")
    has_failed = False
    for name, (job, work) in rows(10 if jax.default_backend() == "gpu" else 1).items():
        if any(text in name for text in sys.argv[1:] or [""]):
            usual, larger = measure(*job(1)), measure(*job(10))
            growth = np.divide(larger, usual)
            is_steep = any(growth > _SLACK * np.array([10, work, 10]))
            figures, has_failed = " ".join(f"{each:9.1f}x" for each in growth), has_failed or is_steep
            print(f"{name:28} {work:5}x {figures}  to {larger[1]:.2g} s {'TOO STEEP' * is_steep}", flush=True)
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
