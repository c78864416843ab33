"""One description of a launch, which JAX and PyTorch both run."""

import functools

import jax
import numpy as np
import pytest
from support import need, python

from kernfold._core.codegen import llvm
from kernfold._core.codegen.simd import SimdWriter
from kernfold._core.codegen.vectors import long
from kernfold._core.codegen.writer import Buffer, Signature
from kernfold._core.ir import graph
from kernfold._core.jax.launcher import JaxLauncher, launch_on_cpu
from kernfold._core.runtime import cuda, triton
from kernfold._core.runtime.launch import CpuKernel, InPlace, Kernel, Output, Stage, Strided

SOURCE = """
import triton.language as tl
from triton import jit


@jit
def add_rows(x, heads, total, far, out):
    pointer, token_stride, head_stride = x
    token, head, column = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.arange(0, 8)
    row = tl.load(pointer + token * token_stride + head * head_stride + column)
    tl.store(out + tl.program_id(0) * 8 + column, row + (far >> 40))
    tl.atomic_add(total + column, row)
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def add_rows(launch, x, total):
    tokens, heads, _ = x.shape
    kernel = Kernel(SOURCE, "add_rows", tokens * heads, warps=1, stages=1)
    return launch(kernel, Strided(x, fixed_axes=2), heads, InPlace(total), 3 << 40, Output.like(x))


def numbers(tokens):
    return np.arange(tokens * 3 * 8, dtype="float32").reshape(tokens, 3, 8)


@pytest.mark.parametrize("device", DEVICES)
def test_jax_runs_a_launch(device):
    need("triton")
    launch, x = JaxLauncher(cuda.gpu(0).architecture if device == "cuda" else None), numbers(5)
    with jax.default_device(jax.devices(device)[0]):
        ones = jax.numpy.ones(8)
        total, out = jax.jit(lambda *arrays: add_rows(launch, *arrays))(x, ones)
    np.testing.assert_array_equal(out, x + 3)
    np.testing.assert_array_equal(total, x.sum((0, 1)) + 1)
    np.testing.assert_array_equal(ones, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_an_update_in_place_survives_slices_and_stacked_results(device):
    """XLA would fuse such slices into the call, since they are aligned."""
    need("triton")
    launch, x = JaxLauncher(cuda.gpu(0).architecture if device == "cuda" else None), numbers(8)
    totals = np.arange(3 * 64, dtype="float32").reshape(3, 64)

    def update(total):
        return add_rows(launch, x, total)[0]

    def in_three_ways(totals):
        return jax.vmap(update)(totals), jax.lax.map(update, totals), update(totals[1])

    with jax.default_device(jax.devices(device)[0]):
        mapped, scanned, sliced = jax.jit(in_three_ways)(totals)
    expected = totals + np.pad(x.sum((0, 1)), (0, 56))
    np.testing.assert_array_equal(mapped, expected)
    np.testing.assert_array_equal(scanned, expected)
    np.testing.assert_array_equal(sliced, expected[1])


@pytest.mark.parametrize("device", DEVICES)
def test_pytorch_runs_it_on_views_and_a_new_length_compiles_nothing(device, triton_kernels):
    need("torch")
    import torch
    from torch_support import replayed

    views = {
        "contiguous": lambda x: x,
        "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
        "unaligned": lambda x: torch.nn.functional.pad(x, (1, 0))[..., 1:],
        "by columns": lambda x: x.mT.contiguous().mT,
    }
    for view in views.values():
        compiled = set()
        for tokens in (5, 16, 33):
            x = view(torch.tensor(numbers(tokens), device=device))
            given = torch.ones(8, device=device)
            total, out = replayed(functools.partial(add_rows, JaxLauncher(None)), x, given)
            assert (
                torch.equal(given, torch.ones_like(given))
                and torch.equal(total, x.sum((0, 1)) + 1)
                and torch.equal(out, x + 3)
            )
            compiled.add(triton_kernels.get("add_rows"))
        assert len(compiled) == 1


def add_rows_on_cpu(x, total):
    """The second stage reads all that the first has written, and the third has no blocks."""
    source, sums, out = (Buffer(name, "float32") for name in ("x", "total", "out"))

    def copy(w):
        token, head = long(w.block) // w.size("heads"), long(w.block) % w.size("heads")
        row = w.vector(source, token * w.size("token_stride") + head * w.size("head_stride"))
        w.store(out, long(w.block) * 8, row + 3)

    def add(w):
        with w.count(graph.cast(w.size("rows"), "int32")) as row:
            w.store(sums, long(0), w.vector(sums, 0) + w.vector(out, long(row) * 8) - 3)

    signature = Signature((source,), (sums, out), ("heads", "rows", "token_stride", "head_stride"))
    text = llvm.source(
        8, signature, {"copy": copy, "add": add, "never": add}, False, functools.partial(SimdWriter, halves={})
    )
    rows = x.shape[0] * x.shape[1]
    kernel = CpuKernel(text, (Stage("copy", rows, 10**6), Stage("add", 1, rows), Stage("never", 0, 0)))
    return launch_on_cpu(kernel, Strided(x), x.shape[1], InPlace(total), rows, Output.like(x))


def test_jax_runs_a_launch_on_the_cpu(on_the_cpu):
    x, ones = numbers(50), jax.numpy.ones(8)
    total, out = jax.jit(add_rows_on_cpu)(x, ones)
    np.testing.assert_array_equal(out, x + 3)
    np.testing.assert_array_equal(total, x.sum((0, 1)) + 1)
    np.testing.assert_array_equal(ones, 1)


def test_pytorch_runs_a_launch_on_the_cpu_on_views():
    need("torch")
    import torch
    from torch_support import replayed

    x, given = torch.tensor(numbers(50)), torch.ones(8)
    for view in x, x.transpose(0, 1).contiguous().transpose(0, 1), x.mT.contiguous().mT:
        total, out = replayed(add_rows_on_cpu, view, given)
        assert torch.equal(given, torch.ones(8)) and torch.equal(total, x.sum((0, 1)) + 1) and torch.equal(out, x + 3)


def test_an_error_in_the_interpreter_reaches_the_caller(on_the_cpu):
    need("triton")
    kernel = Kernel(SOURCE, "missing", 1, warps=1, stages=1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="KeyError: 'missing'"):
        JaxLauncher(None)(kernel, Output((1,), "float32"))[0].block_until_ready()


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_a_program_ends_while_its_interpreted_kernels_are_queued(devices):
    need("triton")
    program = f"""
        import jax, numpy as np, kernfold as kf
        jax.config.update("jax_num_cpu_devices", 2)
        jax.set_mesh(jax.make_mesh(({devices},), ("a",), devices=jax.devices()[:{devices}]))
        arrays = jax.device_put((np.ones((320, 160), "float32"), np.ones((4, 160, 320), "float32")), jax.P("a"))
        with kf.options(backend="triton", interpret=True):
            call = jax.jit(lambda x, w: kf.grouped_matmul(x, w, np.array([5, 0, 9, 140], "int32")))
            for _ in range(3):
                call(*arrays)
        print("ended")
    """
    assert python(program, 90, JAX_PLATFORMS="cpu") == "ended"


def test_descriptors_of_narrow_tiles_are_built_without_a_64_bit_addition():
    narrow, wide = "%rd2, %rd1, -4611685949707911136", "%rd3, %rd1, 4611686293305294976"
    hashed = "%rd4, %rd1, -4611685949707911104"
    additions = "".join(f"add.s64 \t{operands};\n" for operands in (narrow, wide, hashed))
    ptx = triton._with_32_bit_descriptors(f"cvt.u64.u32 %rd1, %r1;\n{additions}wgmma.mma_async %rd3, %rd2;")
    assert narrow not in ptx and wide in ptx and hashed in ptx
    assert f"add.u32 low, low, 32; mov.b32 high, {0xC0000010}; mov.b64 %rd2, {{low, high}};" in ptx
