"""Compiling LLVM IR for this machine, and running it on threads."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import importlib.util
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from kernfold._core.errors import BackendUnavailableError, ValidationError
from kernfold._core.runtime import cache
from kernfold._core.runtime.native import Launch, Program
from kernfold._core.threads import after_fork, lock

# Scalar operations in one task: about a millisecond, so that Ctrl-C is seen and threads end together.
_TASK_WORK = 20_000_000
# A model's operations are short and many, so their tasks are only about as long as it takes to wake a thread.
SHORT_TASK_WORK = 500_000
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)

# Every call of llvmlite is under this, destructors too, or a forked child could inherit llvmlite's own lock held.
_compiling = lock()
# The collector runs at any time, so it leaves the code of dead programs here for the next one to free.
_unused: list[_Loaded] = []


class Processor(NamedTuple):
    triple: str
    name: str
    features: str

    @property
    def vector_bytes(self) -> int:
        features = self.features.split(",")
        return 64 if "+avx512f" in features else 32 if "+avx" in features else 16

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def vector_registers(self) -> int:
        return 16 if self.is_x86 and self.vector_bytes < 64 else 32

    @property
    def converts_float16(self) -> bool:
        """Whether an instruction does. Otherwise LLVM calls a library that the process may lack."""
        return "+f16c" in self.features.split(",") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def _llvm() -> Any:
    with _compiling:
        from llvmlite import binding

        binding.initialize_all_targets()
        binding.initialize_all_asmprinters()
    return binding


@functools.cache
def host() -> Processor:
    with _compiling:
        llvm = _llvm()
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # LLVM cannot list them on every system, and the name then implies them.
            features = ""
        return Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def why_unavailable() -> str | None:
    return None if importlib.util.find_spec("llvmlite") else "llvmlite is not installed. Install it with pip."


def is_tested() -> bool:
    """Whether kernfold's tests have run on this kind of processor."""
    return "+avx2" in host().features.split(",")


def version() -> str:
    return ".".join(map(str, _llvm().llvm_version_info))


def _machine(processor: Processor, level: int = 2) -> Any:
    target = _llvm().Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=level, jit=True)


def compile_ir(source: str, processor: Processor, quickly: bool = False, assembly: bool = False) -> Any:
    """Object code, or else its assembly. `quickly` skips the passes that are slow on long functions."""
    with (
        _compiling,
        _machine(processor, 0 if quickly else 2) as machine,
        _llvm().create_context() as context,
        _llvm().parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = processor.triple, str(machine.target_data)
        module.verify()
        if not quickly:
            _optimize(module, machine)
        return machine.emit_assembly(module) if assembly else machine.emit_object(module)


def _optimize(module: Any, machine: Any) -> None:
    tuning = _llvm().create_pipeline_tuning_options(speed_level=1)
    tuning.loop_unrolling = False
    builder = _llvm().create_pass_builder(machine, tuning)
    builder.getModulePassManager().run(module, builder)


class _Loaded(NamedTuple):
    library: Any
    linker: Any

    def close(self) -> None:
        self.library.close()
        self.linker.close()


def _load(code: bytes, names: Sequence[str]) -> _Loaded:
    """LLVM's ORC linker resolves every symbol first. MCJIT would let the code jump to address 0 for a missing one."""
    builder = _llvm().JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in names:
        builder.export_symbol(name)
    with _machine(host()) as machine:
        linker = _llvm().create_lljit_compiler(machine)
    try:
        return _Loaded(builder.link(linker, "kernfold"), linker)
    except RuntimeError as error:
        linker.close()
        raise BackendUnavailableError(
            f"A kernel calls a function that this system's C library lacks, and that LLVM has named on stderr "
            f'({str(error).strip()}). Pass backend="xla".'
        ) from error


class CpuProgram(Program):
    platform = "cpu"

    def __init__(self, source: str, names: Sequence[str], quickly: bool = False) -> None:
        identity = ("llvm", version(), *host(), str(quickly), source)
        code = cache.get_or_build(identity, lambda: compile_ir(source, host(), quickly))
        with _compiling:
            while _unused:
                _unused.pop().close()
            loaded = _load(code, names)
            weakref.finalize(self, _unused.append, loaded)
            super().__init__(code, tuple(loaded.library[name] for name in names))
        self._functions = [_Entry(entry) for entry in self.entries]

    def launch(self, launch: Launch, words: bytes, device: int = 0, stream: int = 0) -> None:
        for function, blocks, work in zip(self._functions, launch.blocks, launch.work, strict=True):
            _share(functools.partial(function, words), blocks, blocks_in_a_task(work))


@functools.lru_cache(maxsize=256)
def program_of(source: str, names: tuple[str, ...]) -> CpuProgram:
    return CpuProgram(source, names)


def blocks_in_a_task(work: int, task_work: int = _TASK_WORK) -> int:
    return max(1, task_work // max(1, work))


@functools.cache
def core_count() -> int:
    """The cores that this process may use, by its affinity and its container's quota."""
    import loky

    return loky.cpu_count()


def thread_count() -> int:
    text = os.environ.get("KERNFOLD_NUM_THREADS", "").strip()
    if text and not (text.isdecimal() and int(text) > 0):
        raise ValidationError(f"KERNFOLD_NUM_THREADS is {text!r}. Expected a whole number of at least 1.")
    if text:
        return int(text)
    # OpenMP takes a number for each level of nesting, and ignores anything else.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), core_count()) if outermost.isdecimal() and int(outermost) else core_count()


@functools.cache
def _pool(threads: int) -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(threads - 1, "kernfold")


def _share(run: Callable[[int, int], None], blocks: int, step: int) -> None:
    """Call run(first, last) over all blocks. This thread works too, so a busy pool cannot stall it."""
    if blocks <= step:
        run(0, blocks)
        return
    tasks = list(reversed(range(0, blocks, step)))

    def work() -> None:
        while True:
            try:
                first = tasks.pop()
            except IndexError:
                return
            run(first, min(first + step, blocks))

    threads, helpers = thread_count(), []
    try:
        for _ in range(min(threads, len(tasks)) - 1):
            try:
                helpers.append(_pool(threads).submit(work))
            except RuntimeError:  # The interpreter is shutting down.
                break
        work()
    finally:
        # After Ctrl-C too, the buffers must outlive the tasks that are running.
        tasks.clear()
        concurrent.futures.wait([helper for helper in helpers if not helper.cancel()])


after_fork(_pool.cache_clear)
after_fork(core_count.cache_clear)
