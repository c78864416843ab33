"""Many threads and processes, forked workers, long runs and Ctrl-C. Each program starts with nothing loaded."""

import concurrent.futures
import os
import textwrap

import pytest
from support import need, python

on_each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

# A Gaussian product, checked against NumPy's float64. Each width is another kernel.
CHECK = """
import numpy as np
import kernfold as kf

def gaussian(x, y, scale=0.5, **keywords):
    return (kf.exp(-scale * kf.sqdist(kf.Vi(x), kf.Vj(y))) * kf.Vj(y)).sum(over="j", **keywords)

def check(width, to=np.asarray, back=np.asarray, rows=2000, columns=2000, scale=0.5, **keywords):
    x, y = (np.random.default_rng(n).random((n, width), "float32") for n in (rows, columns))
    right = np.exp(-scale * ((x[-2:, None] - y.astype("float64")) ** 2).sum(-1)) @ y
    assert abs(back(gaussian(to(x), to(y), scale, **keywords))[-2:] - right).max() < 1e-5 * right.max()
"""


@pytest.fixture(autouse=True)
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KERNFOLD_NUM_THREADS", "3")
    return tmp_path


def run(program, device="cpu", seconds=300):
    hidden = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    names = f"DEVICE, BACKEND = {device!r}, {'llvm' if device == 'cpu' else 'cuda'!r}\n"
    return python(CHECK + names + textwrap.dedent(program), seconds, **hidden)


@pytest.mark.slow
@on_each_device
def test_eight_threads_start_at_once_with_their_own_frameworks_and_options(device):
    need("torch")
    program = """
        import concurrent.futures, sys, threading

        def in_numpy(at):
            while not imported.is_set():
                with kf.options(backend=BACKEND, sum_scheme=("kahan", "direct")[at % 2]):
                    check(1 + at % 2, rows=9, ranges=kf.Ranges([[0, 9]], [1], [[0, 2000]]))
                imported.wait(0.05)

        def in_torch(at):
            import torch
            tensor = lambda x: torch.tensor(x, device=DEVICE, requires_grad=True)
            for _ in range(5):
                check(3, tensor, lambda out: out.numpy(force=True))
                x = tensor(np.arange(at + 2.0))
                kf.sqdist(kf.Vi(x), kf.Vj(x.detach())).sum(over="j").sum().backward()
                assert x.grad.tolist() == (2 * len(x) * (x - x.mean())).tolist()

        def in_jax(at):
            # These import JAX by themselves. With equal logits, attention gives the mean of the values.
            q, v = np.zeros((9, 1, 64), "float16"), np.arange(9, dtype="float16").repeat(64).reshape(9, 1, 64)
            assert abs(np.asarray(kf.attention(q, q, v + at, causal=True)) - (v / 2 + at)).max() < 0.01
            assert (kf.grouped_matmul(v[:, 0], np.ones((1, 64, 64), "float16"), [9]) == 64 * v[:, 0]).all()
            import jax.numpy as jnp
            for _ in range(5):
                check(3, jnp.asarray, ranges=kf.Ranges([[0, 2000]], [1], [[0, 2000]]))

        def work(job, at):
            together.wait()
            job(at)

        sys.setswitchinterval(1e-4)
        together, imported = threading.Barrier(8), threading.Event()
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            jobs = [pool.submit(work, job, at) for at, job in enumerate([in_numpy] * 2 + [in_torch, in_jax] * 3)]
            concurrent.futures.wait(jobs[2:])
            imported.set()
        print(len([job.result() for job in jobs]))
    """
    assert run(program, device) == "8"


@on_each_device
def test_eight_processes_share_one_cold_cache(device, cold_cache):
    program = "for width in {}: check(width, backend=BACKEND)"
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda at: run(program.format([(1, 2), (2, 1)][at % 2]), device), range(8)))
    assert [path.suffix for path in cold_cache.iterdir()] == [".kernel"] * 2


@pytest.mark.slow
@on_each_device
def test_forked_workers_of_a_data_loader(device):
    """On a GPU these arrays travel there in the parent. A forked child cannot use it, and takes the CPU."""
    need("torch")
    program = """
        import torch

        def both(width):
            check(width, rows=20_000, columns=20_000)
            check(width, torch.tensor)
            return str(kf.explain(gaussian, *np.zeros((2, 20_000, width), "float32")).kernels[0].backend)

        loader = torch.utils.data.DataLoader(
            [2, 2, 1], None, num_workers=2, collate_fn=both, multiprocessing_context="fork", timeout=100
        )
        print(both(2), *loader)
    """
    assert run(program, device).split() == ["llvm" if device == "cpu" else "cuda", "llvm", "llvm", "llvm"]


def test_a_fork_while_another_thread_builds_kernels():
    program = """
        import itertools, os, signal, threading, time

        def build():
            for number in itertools.count():
                (kf.Vj(np.ones(2)) * kf.constant(number)).sum(over="j")

        check(1, rows=9000)
        threading.Thread(target=build, daemon=True).start()
        for child in range(6):
            time.sleep(0.01 * child)
            if os.fork() == 0:
                signal.alarm(30)
                check(1, rows=9000)
                os._exit(int(kf.Vj([1.0, 3.0, 2.0]).argmax(over="j").item()))
            print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
        os._exit(0)
    """
    assert run(program).split() == ["1"] * 6


def test_llvm_is_called_only_where_a_fork_would_wait():
    program = """
        import gc
        from llvmlite.binding import ffi
        from kernfold._core.runtime import cpu

        guarded, source = set(), "define void @f() { ret void }"
        ffi.register_lock_callback(lambda: guarded.add(cpu._compiling._is_owned()), lambda: None)
        for _ in range(3):
            cpu.CpuProgram(source, ["f"])
            gc.collect()
        print(guarded, len(cpu._unused))
    """
    assert run(program) == "{True} 1"


@pytest.mark.parametrize(
    ("framework", "device"),
    [("numpy", "cpu"), *(pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in ("numpy", "torch", "jax"))],
)
def test_memory_stays_flat_as_sizes_and_numbers_change(framework, device):
    """TESTS_CALLS=100000 makes it a long run. JAX compiles for each shape, so it gets only a few.

    Sizes stay between two powers of 2, since a bounded cache has an entry for each such class.
    """
    calls = int(os.environ.get("TESTS_CALLS") or 3000)
    program = f"""
        import gc, os, sys
        to, back, shapes = np.asarray, np.asarray, 2**62
        if "{framework}" == "torch":
            import torch
            to = lambda x: torch.tensor(x, device=DEVICE, requires_grad=True)
            back = lambda out: out.sum().backward() or out.numpy(force=True)
        if "{framework}" == "jax":
            import jax
            to, shapes = jax.device_put, 5

        def after(calls):
            for call in calls:
                rows, columns = 130 + call % shapes % 101, 129 + call % shapes % 127
                check(2, to, back, rows, columns, 1 + call / 1e6, backend=BACKEND)
            gc.collect()
            with open("/proc/self/statm") as pages:
                return sys.getallocatedblocks(), int(pages.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        print(*np.subtract(after(range(1000)), after(range(1000, 1000 + {calls}))))
    """
    if not os.path.exists("/proc/self/statm"):
        pytest.skip("it reads the resident memory from Linux's /proc")
    objects, resident = (-int(word) for word in run(program, device, 300 + calls / 100).split())
    print(f"{objects} more objects, and {resident} more bytes")
    assert objects < 1000 and resident < 4 << 20


@pytest.mark.parametrize(
    "call",
    [
        "gaussian(np.zeros(10**7), np.zeros(10**7), backend='llvm')",
        "kf.sqdist(*(leaf(np.zeros((10**5, 300), 'float32')) for leaf in (kf.Vi, kf.Vj))).argkmin(3)",
    ],
    ids=["many pairs", "wide points"],
)
def test_ctrl_c_stops_a_long_reduction(call):
    program = f"""
        import os, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            {call}
        except KeyboardInterrupt:
            check(1)
            print("stopped")
    """
    assert run(program) == "stopped"
