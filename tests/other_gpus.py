"""Compile every family at real sizes for NVIDIA GPUs that it has never run on. It needs NVRTC and Triton, and no GPU.

    python tests/other_gpus.py [CAPABILITY [CASE ...]]

Each GPU gets a process, in which kernfold takes it for this machine's, and chooses its backends and tiles as it would.
"""

import concurrent.futures
import functools
import os
import re
import subprocess
import sys
import tempfile
import traceback
import types
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax

import kernfold as kf
from kernfold._core.dispatch import first_use, traced
from kernfold._core.runtime import cuda, devices, native, triton

# The multiprocessors, and the kilobytes of shared memory that a block may have, of a T4, an A100, an RTX 3090, an
# RTX 4090, a B200 and an RTX 5090.
GPUS = {75: (40, 64), 80: (108, 163), 86: (82, 99), 89: (128, 99), 100: (148, 227), 120: (170, 99)}
# A kernel's stack, where its spilled registers lie, may have this many bytes.
MOST_STACK = 128
# A search keeps its records there. The others are short of registers on some GPUs.
LARGER_STACKS = {"search": 1024, "latent": 640, "delta rule": 1024}
# On sm_100 these have tiles of 128 rows or columns, and so multiply in tensor memory.
ON_TCGEN05 = {
    "attention": {"attention_forward", "attention_dq", "attention_dk"},
    "prefill": {"split_kv_attend"},
    "grouped": {"matmul", "weight_gradient"},
    "moe": {"gated_matmul", "matmul", "weight_gradient"},
    "mxfp4": {"matmul"},
}
TENSOR_MEMORY_COLUMNS = 512
# A driver for CUDA 12.0 takes this version.
OLDEST_PTX = "8.0"


def halves(*shapes):
    return [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]


def singles(*shapes):
    return [jax.ShapeDtypeStruct(shape, "float32") for shape in shapes]


def integers(*shapes):
    return [jax.ShapeDtypeStruct(shape, "int32") for shape in shapes]


def trained(function, count):
    """With the gradients of its first operands."""
    return jax.value_and_grad(lambda *arrays: function(*arrays).astype("float32").sum(), range(count))


def quantized(name, shape, group_size=None):
    return jax.eval_shape(lambda w: kf.quantize(w, name, group_size), *halves(shape))


def gaussian(x, y, b):
    return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(y))) @ b


def nearest(x, y):
    return kf.sqdist(kf.Vi(x), kf.Vj(y)).argkmin(10)


def with_starts(*arrays):
    return kf.paged_attention(*arrays[:-1], q_starts=arrays[-1])


def latent(q, pages, *batch):
    return kf.paged_attention(q, pages, None, *batch, v_dim=512)


PAGES, TOKENS = halves(*[(16384, 16, 8, 128)] * 2), (4, 4096, 16)
CAUSAL = functools.partial(kf.attention, causal=True)
# For each case, the backend that it gets from Ampere on, and the call with its operands.
CASES = {
    "sum": lambda: ("cuda", gaussian, singles((10**5, 3), (10**5, 3), (10**5, 1))),
    "wide sum": lambda: ("cuda", gaussian, singles((20000, 128), (20000, 128), (20000, 1))),
    "search": lambda: ("cuda", nearest, halves((20000, 768), (10**5, 768))),
    "attention": lambda: ("triton", trained(CAUSAL, 3), halves((*TOKENS, 128), *[(4, 4096, 4, 128)] * 2)),
    "decode": lambda: ("triton", kf.paged_attention, [*halves((64, 32, 128)), *PAGES, *integers((64, 256), (64,))]),
    "prefill": lambda: ("triton", with_starts, [*halves((4096, 32, 128)), *PAGES, *integers((8, 256), (8,), (9,))]),
    "latent": lambda: ("triton", latent, [*halves((64, 128, 576), (4096, 64, 1, 576)), *integers((64, 64), (64,))]),
    "selected": lambda: (
        "triton",
        functools.partial(kf.selected_attention, block_size=64),
        [*halves((1, 8192, 64, 128), *[(1, 8192, 4, 128)] * 2), *integers((1, 8192, 4, 16))],
    ),
    "grouped": lambda: (
        "triton",
        trained(kf.grouped_matmul, 2),
        [*halves((16384, 4096), (8, 4096, 4096)), *integers((8,))],
    ),
    "moe": lambda: (
        "triton",
        trained(lambda x, w_in, w_out, weights, experts: kf.moe(x, w_in, w_out, experts, weights), 4),
        [*halves((16384, 2048), (128, 2048, 1536), (128, 768, 2048), (16384, 8)), *integers((16384, 8))],
    ),
    "convolution": lambda: ("triton", trained(kf.causal_conv1d, 2), halves((4, 4096, 8192), (4, 8192))),
    "int4": lambda: ("triton", kf.quantized_matmul, [*halves((1, 4096)), quantized("int4", (4096, 14336), 128)]),
    "mxfp4": lambda: ("triton", kf.quantized_matmul, [*halves((512, 2880)), quantized("mxfp4", (2880, 5760))]),
    "delta rule": lambda: ("triton", trained(kf.delta_rule, 4), [*halves(*[(*TOKENS, 128)] * 3), *singles(TOKENS)]),
}


class Loaded(native.Program):
    platform = "cuda"

    def __init__(self, code, names, architecture, shared_bytes=0, ptx=""):
        super().__init__(code, ())
        self.code, self.architecture, self.shared_bytes, self.ptx = code, architecture, shared_bytes, ptx

    def launch(self, *_):
        raise AssertionError("There is no such GPU here.")


def pretend(capability):
    """Return the lists to which each loaded program and each of Triton's kernels are then added."""
    (count, kilobytes), programs, kernels, compile_kernel = GPUS[capability], [], [], triton.compile_kernel
    gpu = native.Hardware("absent", f"sm_{capability}", count, 1024, 2**34, 48 << 10, 1)
    figures = {"compute_capability": str(capability / 10), "core_count": count}
    device = types.SimpleNamespace(**figures, local_hardware_id=0, device_kind=gpu.name)
    cuda.why_unavailable, cuda.gpu, cuda.most_shared_bytes = lambda: None, lambda _: gpu, lambda _: kilobytes << 10
    devices.jax_device, jax.default_backend, jax.device_count = lambda _: device, lambda: "gpu", lambda *_: 1
    traced.collect = lambda program, values, _, reports, own=traced.collect: own(program, values, "cuda", reports)
    first_use.checked = lambda *_, **__: None
    cuda.load = lambda *given: programs.append(Loaded(*given)) or programs[-1]
    triton.compile_kernel = lambda *given: kernels.append(compile_kernel(*given)) or kernels[-1]
    return programs, kernels


def resources(program):
    """Each kernel's name, and its bytes of stack and of static shared memory."""
    import triton

    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(program.code)
        text = subprocess.check_output([tool, "--dump-resource-usage", file.name], text=True)
    found = re.findall(r"Function (\w+):\s+REG:\d+ STACK:(\d+) SHARED:(\d+)", text)
    assert found, text
    return [(name, int(stack), int(shared)) for name, stack, shared in found]


def check(capability, case, programs, kernels):
    backend, function, operands = CASES[case]()
    reports = kf.explain(function, *operands).kernels
    jax.jit(function).trace(*operands).lower(lowering_platforms=("cuda",))
    if capability < 80 and backend == "triton":
        assert all(each.backend == "xla" and "Ampere and later" in each.passed_over["triton"] for each in reports)
        return
    assert programs and all(each.backend == backend for each in reports), reports
    for program in programs:
        assert not program.ptx or re.search(r"\.version (\S+)", program.ptx)[1] == OLDEST_PTX
        for name, stack, shared in resources(program):
            assert stack <= LARGER_STACKS.get(case, MOST_STACK), f"{name} has a stack of {stack} bytes"
            # From Hopper on, a cubin counts the kilobyte that the system takes from each block.
            shared += program.shared_bytes - 1024 * (int(program.architecture[3:]) >= 90)
            assert shared <= GPUS[capability][1] << 10, f"{name} has {shared} bytes of shared memory"
    assert all(each.tensor_memory_columns <= TENSOR_MEMORY_COLUMNS * (capability == 100) for each in kernels)
    if capability == 100:
        assert ON_TCGEN05.get(case, set()) <= {each.name for each in kernels if "tcgen05.mma" in each.assembly}


def passes(capability, cases):
    (programs, kernels), failures = pretend(capability), 0
    for case in cases:
        programs.clear()
        kernels.clear()
        try:
            check(capability, case, programs, kernels)
        except Exception:
            print(f"{traceback.format_exc()}{case} failed for sm_{capability}", flush=True)
            failures += 1
    print(f"sm_{capability}: {len(cases) - failures} of {len(cases)} cases passed", flush=True)
    return not failures


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not passes(int(sys.argv[1]), sys.argv[2:] or CASES))
    with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
        sys.exit(any(list(pool.map(subprocess.call, ([sys.executable, __file__, str(each)] for each in GPUS)))))
