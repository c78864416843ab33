"""PyTorch's autograd, compiler and streams."""

import contextlib
import operator

import jax
import jax.numpy as jnp
import pytest
from support import assert_close, dense_gaussian, exact, gaussian, need, normal, python, sqdist

import kernfold as kf

DATA = normal((2, 20, 3), (2, 30, 3), (2, 30, 2))


@pytest.fixture
def torch():
    need("torch")
    import torch

    torch.compiler.reset()
    return torch


def test_backward_through_a_transposed_and_concatenated_result(torch, on_torch):
    x, y, b = (torch.nn.Parameter(tensor) for tensor in on_torch.arrays(*DATA))
    out = gaussian(x, y, b)
    (torch.cat([out.transpose(1, 2), out.transpose(1, 2)], 1) ** 2).sum().backward()
    expected = exact(jax.jit(jax.grad(lambda *a: 2 * (dense_gaussian(*a) ** 2).sum(), (0, 1, 2))), *DATA)
    assert_close([x.grad, y.grad, b.grad], expected)


def test_gradcheck(torch, on_torch):
    def function(x, y, b):
        return (-kf.sqdist(kf.Vi(x), kf.Vj(y)) / 3).sumsoftmaxweight(kf.Vj(b))

    tensors = [tensor[0, :4].double().requires_grad_() for tensor in on_torch.arrays(*DATA)]
    assert torch.autograd.gradcheck(function, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, tensors, check_fwd_over_rev=True)


def test_a_result_may_be_overwritten_before_backward(torch, on_torch):
    x, y, b = on_torch.arrays(*DATA)
    gaussian(x.requires_grad_(), y, b).mul_(2).sum().backward()
    assert_close(x.grad, exact(jax.jit(jax.grad(lambda *a: 2 * dense_gaussian(*a).sum())), *DATA))


def test_views_and_inference_mode(torch, on_torch):
    x, y, b = on_torch.arrays(*DATA)
    negated = torch.complex(x, -x).conj().imag
    with torch.inference_mode():
        result = gaussian(negated, y.mT.contiguous().mT, b[:1].expand(2, -1, -1))
    assert_close(result, exact(dense_gaussian, *DATA[:2], DATA[2][:1]))


def test_lists_and_host_numbers_join_tensors(torch, on_torch):
    x = on_torch.array(DATA[0])
    result = (kf.Vi(x) * kf.Param([1, 2, 3]) / torch.tensor(2.0, dtype=torch.float64)).evaluate()
    assert (result.dtype, result.device) == (x.dtype, x.device)
    assert_close(result, DATA[0] * [0.5, 1, 1.5])


@pytest.mark.slow
def test_compile_with_gradients(torch, on_torch):
    def loss(x, y, b, s):
        f = kf.sqdist(kf.Vi(x), kf.Vj(y))
        nearest = f.kmin_argkmin(2, where=kf.index("i") != kf.index("j") + 1)[0]
        return (kf.exp(-f / (2 * s**2)) @ b).sum() + (-f * s).logsumexp(over="i").sum() + nearest.sum()

    def dense(x, y, b, s):
        f = sqdist(x, y)[..., 0]
        nearest = jnp.sort(jnp.where(jnp.eye(20, 30, -1, bool), jnp.inf, f))[..., :2]
        return (jnp.exp(-f / (2 * s**2)) @ b).sum() + jax.nn.logsumexp(-f * s, -2).sum() + nearest.sum()

    tensors = [tensor.requires_grad_() for tensor in on_torch.arrays(*DATA, abs(DATA[0][0, 0, 0]) + 1)]
    value = torch.compile(loss, fullgraph=True)(*tensors)
    expected = exact(jax.jit(jax.value_and_grad(dense, (0, 1, 2, 3))), *DATA, tensors[3].item())
    assert_close((value, torch.autograd.grad(value, tensors)), expected)


def test_compile_with_changing_sizes_and_numbers(torch, on_torch):
    @torch.compile(fullgraph=True, backend="aot_eager")
    def product(x, y, b, width):
        return kf.exp(-kf.sqdist(kf.Vi(x), kf.Vj(y)) / width) @ b

    # More calls than the compiler would compile again for.
    for step in range(12):
        arrays, width = [array[:, : 5 + step] for array in DATA], 1.5 + step
        expected = exact(dense_gaussian, arrays[0] / width**0.5, arrays[1] / width**0.5, arrays[2])
        assert_close(product(*(tensor.contiguous() for tensor in on_torch.arrays(*arrays)), width), expected)


def test_compile_with_names_options_and_vmap(torch, on_torch):
    run = kf.compile(kf.exp(-kf.sqdist(kf.Vi("x", 3), kf.Vj("y", 3)) * kf.Param("s")) @ kf.Vj("b", 2))

    @torch.compile(fullgraph=True, backend="aot_eager")
    def product(x, y, b):
        with kf.options(sum_scheme="kahan"):
            return torch.vmap(lambda x, y, b: run(x=x, y=y, b=b, s=1.0))(x, y, b)

    assert_close(product(*on_torch.arrays(*DATA)), exact(dense_gaussian, *DATA))


@pytest.mark.slow
def test_compile_as_the_first_call_and_without_jax(torch):
    program = """
        import sys, torch, kernfold as kf
        function = lambda x: kf.sqdist(kf.Vi(x), kf.Vj(x)).sum(over="j")
        x = torch.arange(3.0, requires_grad=True)
        torch.compile(function, fullgraph=True, backend="aot_eager")(x).sum().backward()
        print(x.grad.tolist(), function(x).flatten().tolist(), "jax" in sys.modules)
    """
    assert python(program) == "[-12.0, 0.0, 12.0] [5.0, 2.0, 5.0] False"


def test_explain_sees_the_backward_pass(torch, on_torch):
    x, y, b = on_torch.arrays(*DATA)
    report = kf.explain(lambda x: torch.autograd.grad(gaussian(x, y, b).sum(), x), x.requires_grad_())
    assert [kernel.backend for kernel in report.kernels] == [on_torch.backend] * 2


def test_jit_trace_is_refused(torch):
    with pytest.raises(kf.UnsupportedError, match=r"torch\.compile"):
        torch.jit.trace(lambda x: kf.Vj(x).sum(over="j"), torch.ones(3))


def test_mixed_frameworks_are_refused(torch):
    for other in (DATA[1], jnp.asarray(DATA[1])):
        with pytest.raises(kf.ValidationError, match="mixes PyTorch and"):
            kf.sqdist(kf.Vi(torch.tensor(DATA[0])), kf.Vj(other)).sum(over="j")


def test_operators_between_formulas_and_tensors_keep_their_order(torch):
    def table(x, s, join):
        operators = [operator.sub, operator.truediv, operator.pow, operator.lt, operator.le, operator.gt, operator.ge]
        return join([op(a, b) * 1.0 for op in operators for a, b in ((x, s), (s, x))])

    def fused(x, s):
        return table(kf.Vi(x), s, kf.cat).evaluate()

    x, s = torch.tensor([[1.0], [2.0], [3.0]]), torch.tensor(2.0)
    for function in (fused, torch.compile(fused, fullgraph=True, backend="eager")):
        assert_close(function(x, s), table(x, s, torch.hstack).numpy())
    with pytest.raises(TypeError):
        x.T @ (kf.Vi(x) * kf.Vj(x))


def test_compile_compares_with_a_number_that_changes(torch):
    def total(compare):
        return torch.compile(lambda y, n: kf.Vj(y).sum(over="j", where=compare(kf.index("j"), n)), backend="eager")

    y = torch.arange(9.0)
    assert [total(kf.eq)(y, n).item() for n in (2, 3, 4)] == [2, 3, 4]
    assert [total(operator.lt)(y, torch.tensor(n)).item() for n in (2, 3, 4)] == [1, 3, 6]
    # Dynamo may fail at `formula == n`, but that must never become a wrong value.
    with contextlib.suppress(torch._dynamo.exc.InternalTorchDynamoError):
        assert [total(operator.eq)(y, n).item() for n in (2, 3, 4)] == [2, 3, 4]


def test_an_eager_call_does_not_import_the_compiler(torch):
    program = """
        import sys, torch, kernfold as kf
        x = torch.ones(3, requires_grad=True)
        (x[0] * kf.Vj(x)).sum(over="j").sum().backward()
        print("torch._dynamo" in sys.modules)
    """
    assert python(program) == "False"


def test_compile_with_every_size_dynamic(torch):
    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def function(x, power):
        return (kf.sqdist(kf.Vi(x), kf.Vj(x)) ** power * kf.Param([1.0, 2.0])).sum(over="j")

    for width, power in ((2, 2), (3, 3)):
        x = DATA[0][0, :, :width].copy()
        assert_close(function(torch.tensor(x), power), (sqdist(x.astype("float64"), x) ** power * [1, 2]).sum(1))


def test_tracers_and_compiled_transformations_see_the_kernel(torch):
    x, y, b = map(torch.tensor, DATA)

    def function(x):
        return (kf.exp(-0.5 * 2 * kf.sqdist(kf.Vi(x), kf.Vj(y))) * kf.Vj(b)).sum(over="j")

    change = exact(lambda x, y, b: jax.jvp(lambda x: dense_gaussian(x, y, b), (x,), (x,))[1], *DATA)
    assert_close(torch.func.linearize(function, x)[1](x), change)
    assert_close(torch.compile(lambda x: torch.func.jvp(function, (x,), (x,))[1], backend="aot_eager")(x), change)
    gradient = torch.compile(torch.func.grad(lambda x: function(x).sum()), backend="aot_eager")(x)
    assert_close(gradient, exact(jax.jit(jax.grad(lambda *a: dense_gaussian(*a).sum())), *DATA))
    assert gaussian(x.to("meta"), y.to("meta"), b.to("meta")).shape == (2, 20, 2)
    with torch._subclasses.FakeTensorMode():
        assert (kf.Vj(torch.ones(5, 3)) * 2).sum(over="j").shape == (1, 3)
