"""The CPU's code for Windows, macOS and Arm. It is compiled here, and may call only what those systems export."""

import struct

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import python

import kernfold as kf
from kernfold._core.dispatch import routines
from kernfold._core.jax import launcher
from kernfold._core.runtime import cpu, xla_ffi
from kernfold._pairwise.dispatch import choice

pytestmark = pytest.mark.usefixtures("on_the_cpu")

_MATH = {name + suffix for name in ("sin", "cos", "tan", "fmod", "floor", "ceil", "fma") for suffix in ("", "f")}
_C_LIBRARY = {"malloc", "free", "memcpy", "memmove", "memset", *_MATH}
# Windows has these in ucrtbase.dll, kernel32.dll and ntdll.dll, and macOS in libSystem. Neither has libgcc's helpers.
EXPORTED = {
    "windows": _C_LIBRARY | {"SwitchToThread", "__chkstk"},
    "darwin": {f"_{name}" for name in (*_C_LIBRARY, "sched_yield", "bzero")},
    "linux": _C_LIBRARY | {"sched_yield"},
}
# On Windows llvmlite asks LLVM for ELF objects, with the system's calling convention.
WINDOWS = cpu.Processor("x86_64-pc-windows-msvc-elf", "haswell", "+avx,+avx2,+f16c,+fma")
OLD_WINDOWS = WINDOWS._replace(name="x86-64", features="+sse2")
MACOS = cpu.Processor("arm64-apple-darwin", "apple-m1", "")
ARM = cpu.Processor("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")


def undefined_symbols(code):
    """Those of a 64-bit object file, in ELF or Mach-O."""

    def read(form, at):
        return struct.unpack_from(f"<{form}", code, at)

    if code.startswith(b"\x7fELF"):
        (first,), (count,) = read("Q", 40), read("H", 60)
        sections = [read("4xI16xQQI", first + 64 * at) for at in range(count)]
        _, start, size, link = next(each for each in sections if each[0] == 2)
        symbols, names = [read("I2xH", at) for at in range(start + 24, start + size, 24)], sections[link][1]
    else:
        at = 32
        while read("I", at) != (2,):
            at += read("I", at + 4)[0]
        start, count, names = read("III", at + 8)
        symbols = [read("IxB", start + 16 * at) for at in range(count)]
    return {code[names + name : code.index(0, names + name)].decode() for name, section in symbols if not section}


def check(source, processor, quickly=False):
    needed = undefined_symbols(cpu.compile_ir(source, processor, quickly))
    assert needed <= next(names for system, names in EXPORTED.items() if system in processor.triple)
    return needed


@pytest.mark.parametrize("processor", [WINDOWS, MACOS, ARM], ids=lambda each: each.name)
def test_the_handler_calls_only_what_the_system_has(processor):
    assert any("malloc" in name for name in check(xla_ffi.handler_source(processor), processor, quickly=True))


def test_the_check_finds_a_helper_that_only_compilers_have():
    source = "define float @widen(half %a) {\n %b = fpext half %a to float\n ret float %b\n}"
    with pytest.raises(AssertionError, match="__extendhfsf2"):
        check(source, OLD_WINDOWS)


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def distances(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y))


def formulas():
    """The sources of each kind of pairwise kernel."""

    def functions(x, y):
        f = distances(x, y)
        return (kf.sin(f) + kf.cos(f) + kf.tan(f) + f % 3 + kf.floor(f) + kf.ceiling(f) + f**f + kf.erfc(f)).sum("j")

    narrow, wide = (shaped(3000, 3),) * 2, (shaped(3000, 64, dtype="float16"),) * 2
    calls = [
        (functions, *narrow),
        (lambda x, y: (-distances(x, y)).logsumexp("j"), *narrow),
        (lambda x, y: (-distances(x, y)).logsumexp("j"), *wide),
        (lambda x, y: distances(x, y).argkmin(4), *wide),
    ]
    with kf.options(backend="llvm"):
        reports = [kf.explain(function, *(jnp.zeros(x.shape, x.dtype) for x in given)) for function, *given in calls]
    return [kernel.source for report in reports for kernel in report.kernels]


def trace_model_operations():
    def weights(name, *shape, dtype="float32"):
        return jax.eval_shape(lambda w: kf.quantize(w, name, 32, backend="xla"), shaped(*shape, dtype=dtype))

    def loss(hidden, w):
        return kf.linear_cross_entropy(hidden, w, np.arange(60), softcap=3.0).sum()

    def experts(x, qw):
        return kf.grouped_matmul(x, qw, np.int32([9, 50])).sum()

    def attend(q, mask):
        return kf.attention(q, q, q, softcap=3.0, mask=mask).sum()

    pages, batch = shaped(4, 16, 1, 20, dtype="float8_e4m3fn"), (np.int32([[0, 1]]), np.int32([30]))
    serve = jax.jit(lambda q, pages: kf.paged_attention(q, pages, pages, *batch, q_starts=[0, 30]))
    with kf.options(backend="llvm"):
        jax.jit(jax.grad(attend)).lower(shaped(40, 1, 20, dtype="float16"), shaped(40, 40, dtype="bool"))
        serve.lower(shaped(30, 2, 20, dtype="bfloat16"), pages)
        jax.eval_shape(jax.grad(loss, (0, 1)), shaped(60, 64), shaped(64, 500, dtype="float16"))
        jax.eval_shape(kf.quantized_matmul, shaped(1, 64), weights("nf4", 64, 64, dtype="float16"))
        jax.eval_shape(kf.quantized_matmul, shaped(2, 64), weights("int3", 64, 64))
        jax.eval_shape(jax.value_and_grad(experts), shaped(60, 64), weights("mxfp8", 2, 64, 64))


@pytest.fixture
def sources_for(monkeypatch):
    """A function that gives the kernels that a processor would get. None of them is loaded."""
    sources = []

    def forget():
        for cached in choice._choose, choice._build, routines._jitted:
            cached.cache_clear()
        jax.clear_caches()

    def zeros(program, stages, signature, *_):
        return [jnp.zeros(each.shape, each.dtype) for each in launcher._buffers(signature)[1].values()]

    def found(processor):
        monkeypatch.setattr(cpu, "host", lambda: processor)
        monkeypatch.setattr(cpu, "is_tested", lambda: True)
        monkeypatch.setattr(cpu, "program_of", lambda source, _: sources.append(source))
        monkeypatch.setattr(launcher, "_run", zeros)
        forget()
        if processor.converts_float16:
            trace_model_operations()
            assert len(sources) >= 7
        return dict.fromkeys([*sources, *formulas()])

    yield found
    forget()


@pytest.mark.slow
@pytest.mark.parametrize("processor", [WINDOWS, OLD_WINDOWS, MACOS], ids=lambda each: each.name)
def test_the_kernels_call_only_what_the_system_has(processor, sources_for):
    needed = set().union(*(check(source, processor) for source in sources_for(processor)))
    assert {"malloc", "sinf"} <= {name.removeprefix("_") for name in needed}


@pytest.mark.slow
def test_python_needs_nothing_that_only_linux_has():
    program = """
        import os, sys, numpy as np, kernfold as kf
        from kernfold._cli.main import main

        def refuse(event, arguments):
            if event == "open" and str(arguments[0]).startswith(("/proc/cpuinfo", "/proc/self", "/sys")):
                raise FileNotFoundError(arguments[0])

        import jax, loky
        for name in "fork", "register_at_fork", "sysconf", "sched_getaffinity":
            delattr(os, name)
        exists = os.path.exists
        os.path.exists = lambda path: not str(path).startswith("/sys") and exists(path)
        sys.addaudithook(refuse)
        assert main(["diagnostics"]) == 0
        x = np.zeros((300, 3), "float32")
        print(kf.explain(lambda: kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).sum("j", backend="llvm")))
        print(kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(x))).sum("j", backend="llvm").max())
    """
    assert python(program, PYTHONIOENCODING="cp1252", JAX_PLATFORMS="cpu").endswith("300.0")
