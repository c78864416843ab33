"""What only a GPU can show: streams, copies, graphs and sizes past 2³¹."""

import concurrent.futures

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal

import kernfold as kf

pytestmark = pytest.mark.gpu
DATA = normal((200, 3), (300, 3), (300, 2))


@pytest.fixture
def torch():
    need("torch")
    import torch

    return torch


def test_gpu_arrays_use_cuda_by_default(torch):
    for arrays in ([torch.tensor(array).cuda() for array in DATA], [jnp.asarray(array) for array in DATA]):
        assert kf.explain(gaussian, *arrays).kernels[0].backend is kf.Backend.CUDA
        assert_close(gaussian(*arrays), exact(dense_gaussian, *DATA))
        assert_close(kf.options(backend="xla")(gaussian)(*arrays), exact(dense_gaussian, *DATA))


def test_numpy_travels_only_when_the_work_pays():
    large = normal((50_000, 3), (50_000, 3), (50_000, 1))
    assert kf.explain(gaussian, *DATA).kernels[0].backend is kf.Backend.LLVM
    assert kf.explain(gaussian, *large).kernels[0].backend is kf.Backend.CUDA
    assert_close(gaussian(*large)[:20], exact(dense_gaussian, large[0][:20], *large[1:]))
    with kf.options(device=kf.devices()[1]):
        assert kf.explain(gaussian, *DATA).kernels[0].backend is kf.Backend.CUDA
    with kf.options(device=0):
        assert kf.explain(gaussian, *large).kernels[0].backend is kf.Backend.LLVM


def test_kernels_run_on_the_current_stream_of_pytorch(torch):
    x, y, b = (torch.tensor(array).cuda() for array in DATA)
    late = torch.zeros_like(b)
    gaussian(x, y, late)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        result = gaussian(x, y, late.copy_(b)).cpu()
    assert_close(result, exact(dense_gaussian, *DATA))


def test_kernels_run_on_the_current_stream_of_cupy():
    need("cupy")
    import cupy

    x, y, b = map(cupy.asarray, DATA)
    late, busy = cupy.zeros_like(b), cupy.zeros((200_000, 3), "float32")
    gaussian(busy, busy, busy[:, :2])
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(100):
            cupy.empty(10**8, "float32").fill(0)
        late[...] = b
        result = gaussian(x, y, late).get()
    assert_close(result, exact(dense_gaussian, *DATA))


def test_a_cuda_graph_replays_a_call(torch):
    x, y, b = (torch.tensor(array).cuda() for array in DATA)

    def call():
        return gaussian(x, y, b) + (kf.Vi(x)[0] * 2.0).evaluate()

    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    b.mul_(3)
    graph.replay()
    assert_close(result, 3 * exact(dense_gaussian, *DATA) + 2 * DATA[0][:, :1])


def test_threads_without_a_context(torch):
    tensors = [torch.tensor(array).cuda() for array in DATA]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for result in pool.map(lambda _: gaussian(*tensors), range(8)):
            assert_close(result, exact(dense_gaussian, *DATA))


def test_mismatched_devices_are_refused(torch):
    x = torch.tensor(DATA[0])
    with pytest.raises(kf.ValidationError, match="cpu and cuda:0"):
        gaussian(x, x.cuda(), x.cuda())
    with pytest.raises(kf.UnsupportedError, match="not on the CPU"):
        kf.Vj(x.cuda()).sum(over="j", backend="llvm")


def test_offsets_past_two_to_the_31(torch):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB of free GPU memory")
    x, y = torch.rand(70_000, device="cuda"), torch.rand(33_000, device="cuda")
    matrix = (kf.Vi(x) - kf.Vj(y)).evaluate()[..., 0]
    assert torch.equal(matrix[-2:], x[-2:, None] - y)
    points = matrix.view(-1, 3)
    points[-1] = 5
    assert kf.sqnorm(kf.Vj(points)).argmax(over="j").item() == len(points) - 1


def test_shard_map_on_the_gpu():
    mesh = jax.make_mesh((1,), ("a",), devices=jax.devices("cuda")[:1])
    split, whole = jax.P("a"), jax.P()
    mapped = jax.shard_map(gaussian, mesh=mesh, in_specs=(split, whole, whole), out_specs=split)
    with jax.set_mesh(mesh):
        arrays = jax.device_put(DATA, [split, whole, whole])
        found = jax.jit(jax.grad(lambda *a: mapped(*a).sum(), 1))(*arrays)
    assert_close(found, exact(jax.jit(jax.grad(lambda *a: dense_gaussian(*a).sum(), 1)), *DATA))


def test_equal_calls_give_equal_bits():
    arrays = [jnp.asarray(array) for array in normal((300, 3), (100_000, 3), (100_000, 1))]
    np.testing.assert_array_equal(gaussian(*arrays), gaussian(*arrays))
