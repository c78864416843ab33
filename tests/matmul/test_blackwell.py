"""The Mosaic GEMM with tcgen05 and tensor memory, which has never run on a GPU."""

import functools
import re

import jax
import numpy as np
import pytest
from products_support import dense_moe, grouped_by_definition
from support import assert_close, exact, need, normal, unavailable

import kernfold as kf
from kernfold._core.dispatch import first_use, routines, tuning
from kernfold._core.dispatch.backend import Site
from kernfold._core.runtime import triton
from kernfold._matmul.dispatch.ops import OPS

pytestmark = [pytest.mark.jax_only, pytest.mark.interpreted]


@pytest.fixture
def interpreted(monkeypatch, on_the_cpu):
    need("pallas")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cpu", (100, 148), interpret=True))
    monkeypatch.setattr("kernfold._core.hopper.accumulators.Registers.sum", None)


def test_a_grouped_matmul_and_its_gradients(interpreted):
    (x, w, d_out), sizes = normal((300, 77), (4, 77, 136), (300, 136), dtype="bfloat16"), np.int32([5, 135, 0, 63])
    right = grouped_by_definition(x, w, d_out, sizes, 0)
    x[203:] = d_out[203:] = w[2] = np.nan
    call = functools.partial(kf.grouped_matmul, group_sizes=sizes, backend="pallas")
    out, pull = jax.vjp(call, x, w)
    assert_close([out, *pull(d_out)], list(right), "bfloat16")


def test_an_expert_layer(interpreted):
    need("triton")
    x, w_in, w_out, weights = normal((20, 16), (3, 16, 48), (3, 24, 16), (20, 2), dtype="bfloat16")
    experts = np.arange(40).reshape(20, 2) % 3
    right = exact(functools.partial(dense_moe, experts=experts), x, w_in, w_out, weights)
    assert_close(kf.moe(x, w_in, w_out, experts, weights, backend="pallas"), right, "bfloat16")


# What XLA must know of a B200 to compile for it.
B200 = """platform_name: "CUDA" device_description_str: "NVIDIA B200" gpu_device_info {
cuda_compute_capability { major: 10 } core_count: 148 fpus_per_core: 128 threads_per_warp: 32 clock_rate_ghz: 1.9
threads_per_block_limit: 1024 threads_per_core_limit: 2048 registers_per_core_limit: 65536
registers_per_block_limit: 65536 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
shared_memory_per_core: 233472 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
memory_bandwidth: 8000000000000 l2_cache_size: 132120576 device_memory_size: 190000000000 }"""


def test_it_compiles_for_sm_100a_without_spills(monkeypatch, capfd):
    need("pallas")
    from jax.experimental import topologies

    try:
        jax.devices()  # This loads the plugins.
        (device,) = topologies.get_topology_desc("b200", "cuda", target_config=B200, topology="1x1x1").devices
    except NotImplementedError:
        unavailable("cuda_plugin", "JAX has loaded no CUDA plugin. .ci/installed shows how it can without a GPU")
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (100, 148)))
    monkeypatch.setattr(first_use, "checked", lambda *_: None)
    # XLA then plans the tiles, since it could not load a kernel of Triton's.
    monkeypatch.setattr(triton, "why_unavailable", lambda: "It is left out.")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    typed = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.NamedSharding(jax.sharding.Mesh([device], "gpu"), jax.P())
    )

    def both(x, w, sizes):
        out, pull = jax.vjp(lambda x, w: kf.grouped_matmul(x, w, sizes, backend="pallas"), x, w)
        return pull(out)

    operands = typed((16384, 4096), "bfloat16"), typed((8, 4096, 4096), "bfloat16"), typed((8,), "int32")
    traced = jax.jit(both).trace(*operands)
    with jax.default_device(device):  # Mosaic reads its architecture.
        traced.lower().compile()
    report = "".join(capfd.readouterr())
    assert report.count("_mosaic_gpu_kernel' for 'sm_100a'") == 3
    assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


@pytest.mark.parametrize(("gain", "winner"), [(2.0, "pallas"), (0.5, "triton")])
def test_it_runs_unasked_only_if_tuning_finds_it_faster(monkeypatch, tmp_path, on_the_cpu, gain, winner):
    """The plain backend stands in for both kernels."""
    backends, checked = OPS["grouped_matmul"].backends, []
    for kind in type(backends["pallas"]), type(backends["triton"]):
        monkeypatch.setattr(kind, "why_unavailable", lambda _: None)
        monkeypatch.setattr(
            kind, "run", lambda self, problem, _, *arrays: self.fallback.by_default(problem, *arrays[:3])
        )
    monkeypatch.setattr(routines, "_site", lambda *_: Site("cuda", (100, 148)))
    monkeypatch.setattr(first_use, "checked", lambda key, *_: checked.append(key[1]))
    monkeypatch.setattr(tuning, "_gain", lambda old, new: gain)
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KERNFOLD_TUNE_SECONDS", "0")
    x, w = map(jax.device_put, normal((16, 8), (2, 8, 8), dtype="bfloat16"))
    call = functools.partial(kf.grouped_matmul, group_sizes=np.int32([9, 7]))
    assert "nobody has timed" in kf.explain(call, x, w).kernels[0].passed_over["pallas"] and "pallas" not in checked
    with kf.options(tune=True):
        call(x, w)
    assert kf.explain(call, x, w).kernels[0].backend == winner and "pallas" in checked
    jax.clear_caches()
