"""The disk cache, and threads."""

import concurrent.futures
import os
import signal
import subprocess
import sys

import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, normal, python

import kernfold as kf
from kernfold._cli.main import main
from kernfold._core.runtime import cache, cpu, xla_ffi

SUM = 'import kernfold as kf; print(kf.exp(kf.Vj([0.0, 0.0])).sum(over="j", backend="llvm").item())'


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_a_second_process_compiles_nothing(folder):
    assert python(SUM) == "2.0"
    assert python(f"from kernfold._core.runtime import cpu; cpu.compile_ir = None\n{SUM}") == "2.0"


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:40] + b"!" + b[41:]])
def test_a_damaged_entry_is_built_again(folder, damage):
    cache.get_or_build(["a"], lambda: b"code" * 10)
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.get_or_build(["a"], lambda: b"again") == b"again"
    assert cache.get_or_build(["a"], lambda: b"never") == b"again"


def test_a_kill_in_mid_write_leaves_no_entry(folder):
    killed = f"import os; os.replace = lambda *_: os.kill(os.getpid(), 9)\n{SUM}"
    assert subprocess.run([sys.executable, "-c", killed]).returncode == -signal.SIGKILL
    (partial,) = folder.iterdir()
    os.utime(partial, (0, 0))
    assert python(SUM) == "2.0"
    assert [path.suffix for path in folder.iterdir()] == [".kernel"]


def test_a_home_that_cannot_be_written(tmp_path):
    # Below a file nothing can be created, even by root.
    (tmp_path / "file").touch()
    assert python(SUM, HOME=str(tmp_path / "file"), XDG_CACHE_HOME="", KERNFOLD_CACHE_DIR="") == "2.0"


def test_the_least_recently_used_entries_go_first(folder, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_MB", "1")
    (folder / "notes.txt").write_bytes(bytes(2**21))
    for age, name in enumerate("abac"):
        cache.get_or_build([name], lambda: bytes(400_000))
        os.utime(cache.entries()[0][0], (age, age))
    assert [len(cache.get_or_build([name], lambda: b"")) for name in "abc"] == [400_000, 0, 400_000]
    assert main(["cache", "clear"]) == 0
    assert [path.name for path in folder.iterdir()] == ["notes.txt"]


def test_many_threads_call_at_once():
    def check(width):
        x, y, b = normal((3000, width), (3000, width), (3000, 1))
        return gaussian(x, y, b)[:9], (x[:9], y, b)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result, arrays in pool.map(check, [2, 4, 6, 7] * 4):
            assert_close(result, exact(dense_gaussian, *arrays))


def test_the_number_of_threads_changes_no_bit(monkeypatch):
    arrays, results = normal((100, 3), (300_000, 3), (300_000, 1)), []
    for threads in "1", "5":
        monkeypatch.setenv("KERNFOLD_NUM_THREADS", threads)
        with kf.options(backend="llvm"):
            results.append(gaussian(*arrays))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(
    ("ours", "openmp", "right"),
    [("", "", 6), ("", "2", 2), ("", "3,2", 3), ("", "99", 6), ("", "0", 6), ("", "many", 6), ("9", "2", 9)],
)
def test_threads_follow_the_environment(monkeypatch, ours, openmp, right):
    monkeypatch.setattr(cpu, "core_count", lambda: 6)
    monkeypatch.setenv("KERNFOLD_NUM_THREADS", ours)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert cpu.thread_count() == right


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has cgroups.")
def test_threads_follow_a_containers_quota(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000\n")

    def redirected(function):
        return lambda path, *rest: function(tmp_path / "cpu.max" if path == "/sys/fs/cgroup/cpu.max" else path, *rest)

    cpu.core_count()  # The library is imported before `open` is replaced.
    with monkeypatch.context() as patch:
        patch.setattr("builtins.open", redirected(open))
        patch.setattr(os.path, "exists", redirected(os.path.exists))
        assert cpu.core_count.__wrapped__() == 1


def test_code_that_calls_a_missing_function_is_not_loaded(capfd):
    source = "declare void @absent_here()\ndefine void @entry() {\n call void @absent_here()\n ret void\n}"
    with pytest.raises(kf.BackendUnavailableError, match="C library lacks"):
        cpu.CpuProgram(source, ["entry"])
    assert "absent_here" in capfd.readouterr().err


def test_the_handler_calls_only_what_windows_has():
    windows = cpu.Processor("x86_64-pc-windows-msvc", "x86-64", "")
    assembly = cpu.compile_ir(xla_ffi.handler_source(windows), windows, quickly=True, assembly=True)
    assert "SwitchToThread" in assembly and "sched_yield" not in assembly
