"""Model operations as custom operators, for torch.compile and other tracers. Importing this file imports Dynamo.

A compiled graph serves lengths that need several of our programs, and those may save different tensors for the
backward pass. The operator has the results of the program for the first lengths. If another's do not fit into them,
its backward pass repeats the forward one. So our guards never make Dynamo compile again.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import json
import math
import operator
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental import symbolic_shapes

from kernfold._core import options
from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.lengths import Length, evaluated, is_linear, value_of
from kernfold._core.torch import cache
from kernfold._core.torch.cache import Found
from kernfold._core.torch.derivatives import refuse_forward_mode, refuse_second_derivative
from kernfold._core.torch.passes import Program
from kernfold._core.torch.signatures import Call, Signature, signature_of
from kernfold._core.torch.steady import Choice
from kernfold._core.torch.structure import Arguments, Structure
from kernfold._core.torch.traits import TRAITS, Traits

# The structure of an integer that is an argument of the operator, since Dynamo may leave it symbolic.
_INTEGER = "integer", None
# What is constant in each call that has been traced, by the call's name.
_described: dict[str, tuple[Any, ...]] = {}
# The structure of its result. Dynamo would read a dict only once, and cannot take a type from a constant.
_results = types.SimpleNamespace()


_Type = tuple[tuple[Any, ...], torch.dtype]


class _Plan(NamedTuple):
    """All that the operators know of a call besides its operands. They take it as JSON."""

    name: str
    steady: bool
    needs_gradient: list[bool]
    types: list[list[Any]]  # The rank and dtype of each result, and then of each further tensor that is saved.
    results: int
    kept: list[int]  # The backward pass gets these of them.


def run(
    traits: Traits, arguments: Arguments, tensors: list[Tensor], writes: tuple[str, ...], overrides: options.Overrides
) -> tuple[Structure, Sequence[Tensor]]:
    """Dynamo traces this function, and the next two."""
    integers: list[int] = []
    arguments = tuple([(name, _slotted(x, integers) if name in traits.numbers else x) for name, x in arguments])
    name = _describe(traits.name, _specialized(arguments), writes, _specialized(overrides))
    results = _staged(name, tensors, integers)
    return getattr(_results, name), results


def _slotted(part: Structure, integers: list[int]) -> Structure:
    if len(part) == 3:
        return part[0], part[1], tuple([_slotted(each, integers) for each in part[2]])
    if len(part) and part[0] is int:
        integers.append(part[1])
        return _INTEGER
    return part


def _specialized(value: Any) -> Any:
    if isinstance(value, tuple):
        items = [_specialized(each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return symbolic_shapes.guard_scalar(value) if type(value) in (int, float) else value


@torch.compiler.assume_constant_result
def _describe(*constants: Any) -> str:
    """A name that depends on nothing else, since PyTorch's caches keep it from one process to the next."""
    name = f"{constants[0].replace('.', '_')}_{hashlib.sha256(repr(constants).encode()).hexdigest()[:24]}"
    _described[name] = constants
    return name


def _call(name: str, kinds: Sequence[tuple[Any, ...]], integers: Sequence[int]) -> Call:
    if name not in _described:
        raise UnsupportedError(
            f"This program calls kernfold's {_operation(name)}, which runs only in the process that has traced it. "
            "Compile or export the model again here."
        )
    traits, arguments, writes, overrides = _described[name]
    values = iter(integers)

    def filled(part: Structure) -> Structure:
        return (
            (*part[:2], tuple(map(filled, part[2])))
            if len(part) == 3
            else (int, next(values))
            if part == _INTEGER
            else part
        )

    arguments = tuple((key, filled(part)) for key, part in arguments) if integers else arguments
    return Call(TRAITS[traits], arguments, tuple(kinds), writes, overrides, cache.state(overrides))


def _operation(name: str) -> str:
    return name.rpartition("_")[0]


def _hint(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    if size.node.hint is None:
        raise UnsupportedError(
            "A size depends on a tensor's data, but kernfold needs an example of it. Pad to a bound."
        )
    return int(size.node.hint)


@torch.compiler.allow_in_graph
def _staged(name: str, tensors: list[Tensor], integers: list[int]) -> list[Tensor]:
    """Dynamo does not look inside. It runs on fake tensors, whose sizes may be symbolic."""
    needs = [torch.is_grad_enabled() and each.requires_grad for each in tensors]
    places = [torch.device("cpu") if all(x.is_meta for x in tensors) else each.device for each in tensors]
    kinds = [(tuple(map(_hint, x.shape)), x.dtype, *more) for x, *more in zip(tensors, places, needs, strict=True)]
    call = _call(name, kinds, list(map(_hint, integers)))
    # The constants of a program are real tensors.
    with torch.utils._python_dispatch._disable_current_modes():
        signature, values = signature_of(call)
        lengths = _symbolic_lengths(signature, tensors, values)
        # Dynamo has made the lengths symbolic if it has seen them change.
        if (chosen := Choice(call)).may_change and all(map(symbolic_shapes.is_concrete_int, lengths)):
            chosen.settle()
        steady, program = chosen.is_steady, chosen.found.program
    setattr(_results, name, program.result)
    shapes = _symbolic_types(signature, program, lengths)
    if signature.written:
        fresh = [tensors[0].new_empty(shape, dtype=dtype) for shape, dtype in shapes[: -len(signature.written)]]
        pools = [tensors[at] for at in signature.written]
        others = [each for at, each in enumerate(tensors) if at not in signature.written]
        _write(name, steady, others, integers, signature.written, pools, fresh)
        return [*fresh, *pools]
    kept = [at - len(tensors) for at in program.saved if at >= len(tensors)]
    plan = _Plan(
        name, steady, needs, [[len(shape), str(dtype)] for shape, dtype in shapes], program.count, sorted(kept)
    )
    return _forward(json.dumps(plan), tensors, integers, [n for shape, _ in shapes for n in shape])[: program.count]


def _symbolic_lengths(signature: Signature, tensors: Sequence[Tensor], values: Sequence[int]) -> list[Any]:
    """Each length of the signature. The comparisons make PyTorch guard on what it takes for equal or constant."""
    found: dict[str, Any] = {}
    for operand, tensor in zip(signature.operands, tensors, strict=True):
        for ours, size in zip(operand.shape, tensor.shape, strict=True):
            if size != (found.setdefault(ours, size) if isinstance(ours, str) else ours):
                raise AssertionError("A signature does not hold for its own tensors.")
    return [found[f"n{at}"] for at in range(len(values))]


def _symbolic_types(signature: Signature, program: Program, lengths: Sequence[Any]) -> list[_Type]:
    """Those of the program's outputs. The results' must hold even where our guards fail, or else PyTorch gets those."""
    given, fresh = (
        dict(zip(program.lengths, lengths, strict=True)),
        program.outputs[: program.count - len(program.written)],
    )
    keeps_lengths = signature.traits.keeps_lengths and all(dtype.is_floating_point for _, dtype in fresh)
    # These comparisons become PyTorch's guards.
    if any(given[n] != n for n in program.pinned) or not (keeps_lengths or program.variables(*lengths) is not None):
        raise AssertionError("A program does not hold for its own lengths.")

    def size(length: Length | int) -> Any:
        return evaluated(length, lengths, torch.sym_min, torch.sym_max)

    def of_result(length: Length | int) -> Any:
        return (
            given[value_of(length)]
            if keeps_lengths and not is_linear(length) and value_of(length) in given
            else size(length)
        )

    # The further ones are flat and have at least 2 entries, or PyTorch would guard on whether an axis has 0 or 1.
    counts = ((math.prod(map(size, shape)), dtype) for shape, dtype in program.outputs[program.count :])
    further = [((n if isinstance(n, int) else torch.sym_max(n, 2),), dtype) for n, dtype in counts]
    return [(tuple(map(of_result, shape)), dtype) for shape, dtype in program.outputs[: program.count]] + further


_plan = functools.lru_cache(maxsize=1024)(lambda text: _Plan(*json.loads(text)))


def _found(name: str, steady: bool, tensors: Sequence[Tensor], needs: Any, integers: Sequence[int]) -> Found:
    kinds = [(x.shape, x.dtype, x.device, is_needed) for x, is_needed in zip(tensors, needs, strict=False)]
    return cache.found(_call(name, kinds, integers), steady)


def _types(plan: _Plan, sizes: Sequence[int]) -> Iterator[_Type]:
    rest = iter(sizes)
    return ((tuple(itertools.islice(rest, rank)), getattr(torch, dtype[6:])) for rank, dtype in plan.types)


def _further(found: Found) -> list[_Type]:
    """The types of what the forward pass gives after the results."""
    outputs = found.program.outputs[found.program.count :]
    return [(tuple(n.among(found.scalars) if isinstance(n, Length) else n for n in x), dtype) for x, dtype in outputs]


def _fits(plan: _Plan, found: Found, flat: Sequence[_Type]) -> bool:
    """Whether the graph, whose further tensors have these types, hands this program's backward pass all it needs."""
    operands = len(plan.needs_gradient)
    is_kept = all(at < operands or at - operands in plan.kept for at in found.program.saved)
    return is_kept and [((math.prod(shape),), dtype) for shape, dtype in _further(found)] == list(flat)


def _require(name: str, results: Sequence[Tensor], shapes: Sequence[Sequence[int]]) -> None:
    if [each.shape for each in results] != list(map(tuple, shapes)):
        raise ValidationError(
            f"A traced {_operation(name)} gives shapes {[tuple(each.shape) for each in results]} for these tensors, "
            f"but its graph expects {list(shapes)}. Compile it with dynamic=False."
        )


@torch.library.custom_op("kernfold::forward", mutates_args=())
def _forward(text: str, operands: Sequence[Tensor], integers: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
    # PyTorch would drop the tangents, and so give derivatives of 0.
    if forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
        refuse_forward_mode()
    plan = _plan(text)
    found, kinds = _found(plan.name, plan.steady, operands, plan.needs_gradient, integers), list(_types(plan, sizes))
    with torch.no_grad():
        made = list(found.checked(operands).forward(*found.scalars, *operands))
    _require(plan.name, made[: plan.results], [shape for shape, _ in kinds[: plan.results]])
    if not _fits(plan, found, further := kinds[plan.results :]):
        return made[: plan.results] + [operands[0].new_zeros(shape, dtype=dtype) for shape, dtype in further]
    # An operator's results have the strides of its fake ones, and memory of their own.
    taken = {each.untyped_storage()._cdata for each in (*operands, *made[: plan.results])}
    for at, each in enumerate(made[plan.results :], plan.results):
        if (memory := each.untyped_storage()._cdata) in taken or not each.is_contiguous() or each.storage_offset():
            each = each.clone(memory_format=torch.contiguous_format)
        made[at] = each.view(-1).detach()
        taken.add(memory)
    return made


@_forward.register_fake
def _(text: str, operands: Sequence[Tensor], integers: Sequence[int], sizes: Sequence[int]) -> list[Tensor]:
    return [operands[0].new_empty(shape, dtype=dtype) for shape, dtype in _types(_plan(text), sizes)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.text, operands, ctx.integers, ctx.sizes = inputs
    plan = _plan(ctx.text)
    ctx.save_for_backward(*operands, *(output[at] for at in plan.kept))
    ctx.mark_non_differentiable(*output[plan.results :])


def _pull(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    plan, saved = _plan(ctx.text), ctx.saved_tensors
    if any(map(operator.gt, ctx.needs_input_grad[1], plan.needs_gradient)):
        raise UnsupportedError(
            f"A traced {_operation(plan.name)} lacks a gradient that was not needed then. Trace it again."
        )
    count = len(plan.needs_gradient)
    found = iter(_backward(ctx.text, saved[:count], ctx.integers, saved[count:], cotangents[: plan.results]))
    gradients = [next(found) if is_needed else None for is_needed in plan.needs_gradient]
    # PyTorch takes an empty list for a list of tensors.
    return None, gradients, *([] if not each else None for each in (ctx.integers, ctx.sizes))


@torch.library.custom_op("kernfold::backward", mutates_args=())
def _backward(
    text: str, operands: Sequence[Tensor], integers: Sequence[int], kept: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor]:
    plan = _plan(text)
    found, made = (
        _found(plan.name, plan.steady, operands, plan.needs_gradient, integers),
        dict(zip(plan.kept, kept, strict=True)),
    )
    program, count = found.program, len(operands)
    with torch.no_grad():
        if _fits(plan, found, [(x.shape, x.dtype) for at, x in made.items() if at >= plan.results]):
            made |= {at: made[at].view(shape) for at, (shape, _) in enumerate(_further(found), plan.results)}
        else:
            made = dict(enumerate(program.forward(*found.scalars, *operands)))
        saved = [operands[at] if at < count else made[at - count] for at in program.saved]
        return list(program.backward(*found.scalars, *saved, *(cotangents[at] for at in program.pulled)))


@_backward.register_fake
def _(text: str, operands: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in itertools.compress(operands, _plan(text).needs_gradient)]


_forward.register_autograd(_pull, setup_context=_save)
_backward.register_autograd(refuse_second_derivative)


@torch.library.custom_op("kernfold::write", mutates_args=("pools", "results"))
def _write(
    name: str,
    steady: bool,
    others: Sequence[Tensor],
    integers: Sequence[int],
    places: Sequence[int],
    pools: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    """The pools have these places among the operands. An operator that writes can return no list."""
    rest, at_place = iter(others), dict(zip(places, pools, strict=True))
    operands = [at_place[at] if at in at_place else next(rest) for at in range(len(others) + len(pools))]
    found = _found(name, steady, operands, itertools.repeat(False), integers)
    with torch.no_grad():
        made = found.checked(operands).forward(*found.scalars, *operands)[: len(results)]
        _require(name, made, [each.shape for each in results])
        for result, each in zip(results, made, strict=True):
            result.copy_(each)
