"""From a call's types to its programs: JAX traces it on shapes alone, and the jaxprs are printed for PyTorch."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.core import ShapedArray
from jax.extend import core

from kernfold._core import options
from kernfold._core.dispatch.dry_run import record
from kernfold._core.dispatch.traced import collect
from kernfold._core.errors import UnsupportedError
from kernfold._core.jax import arguments, checks, internals, jaxprs
from kernfold._core.jax.opaque import is_float
from kernfold._core.lengths import Length, Lengths, PinnedError, evaluated, is_linear, value_of
from kernfold._core.report import KernelReport
from kernfold._core.runtime.devices import traced_for
from kernfold._core.torch import structure
from kernfold._core.torch.constants import torch_dtype
from kernfold._core.torch.context import as_numpy, context, described, jax_dtype
from kernfold._core.torch.flat import Flat, flattened, variables
from kernfold._core.torch.functions import Recorded
from kernfold._core.torch.printer import Printer, Value, rule
from kernfold._core.torch.program import printed
from kernfold._core.torch.structure import Arguments, Structure
from kernfold._core.torch.traits import Traits

# A scalar that the host knows, by the name of its variable. And a cotangent, which becomes an operand of its own.
_LENGTH, _COTANGENT = core.Primitive("length"), core.Primitive("cotangent")
_LENGTH.def_abstract_eval(lambda dim, dtype: ShapedArray((), dtype, weak_type=True))
_COTANGENT.def_abstract_eval(lambda like, result: like)
internals.register_dimension(Length)
_VIEWS = frozenset({"reshape", "transpose", "squeeze", "broadcast_in_dim", "slice"})


@rule("length")
def _length(p: Printer, eqn: core.JaxprEqn) -> Value:
    return p.host(eqn.params["dim"], eqn.outvars[0].aval)


@rule("searchsorted")
def _searchsorted(p: Printer, eqn: core.JaxprEqn, ordered: Value, values: Value) -> Value:
    side = eqn.params["side"]
    return p.emit(
        f"torch.searchsorted({p.dense(ordered)}, {p.dense(values)}, out_int32=True, {side=})", eqn.outvars[0].aval
    )


class Number:
    """`(Number, (kind, interval))` is the structure of a Python number that the program takes at run time."""


class Operand(NamedTuple):
    shape: tuple[int | str, ...]  # A string is the variable of a length: "n0", "n1" and so on.
    dtype: torch.dtype
    needs_gradient: bool


class Signature(NamedTuple):
    """All that a trace knows of a call, but for the lengths."""

    traits: Traits
    arguments: Arguments
    operands: tuple[Operand, ...]
    written: tuple[int, ...]  # The last results go into these operands.
    device: torch.device
    overrides: options.Overrides
    steady: bool


@dataclasses.dataclass(eq=False)
class Program:
    """Its functions take all the `variables`, then the call's `Number`s, and then tensors."""

    # From the call's lengths. It gives None if they fail a guard.
    variables: Callable[..., tuple[int, ...] | None]
    # From the operands, it gives `count` results and then further tensors for the backward pass.
    forward: Callable[..., tuple[torch.Tensor, ...]]
    result: Structure
    count: int
    # The shape and dtype of all that `forward` gives.
    outputs: list[tuple[tuple[Length | int, ...], torch.dtype]]
    written: tuple[int, ...]
    # Each takes the variables and the operands.
    checks: list[Callable[[Sequence[Any], Sequence[torch.Tensor]], None]]
    # From the tensors `saved`, among the operands and then those of `forward`, and the `floats` results' cotangents,
    # it gives the gradients of the operands that need one. If there are none, nothing is saved.
    backward: Callable[..., tuple[torch.Tensor, ...]]
    saved: list[int]
    floats: list[int]
    # The lengths of the trace, and those of them that it took for constants.
    lengths: Sequence[int] = ()
    pinned: Collection[int] = ()
    keeps_lengths: bool = True

    def further(self, variables: Sequence[Any]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """The types of what `forward` gives after the results."""
        return [
            (tuple(variables[int(n.variable[1:])] if isinstance(n, Length) else n for n in shape), dtype)
            for shape, dtype in self.outputs[self.count :]
        ]

    def types(self, lengths: Sequence[Any]) -> list[tuple[tuple[int, ...], torch.dtype]]:
        """Those of `outputs`, for PyTorch's symbolic integers. The results' hold even where our guards fail."""
        given = dict(zip(self.lengths, lengths, strict=True))
        # These comparisons become PyTorch's guards.
        assert all(given[value] == value for value in self.pinned)
        if is_guarded := not self.keeps_lengths:
            assert self.variables(*lengths) is not None

        def size(length: Length | int, is_result: bool) -> Any:
            if is_result and not (is_guarded or is_linear(length)) and value_of(length) in given:
                return given[value_of(length)]
            found = evaluated(length, lengths, torch.sym_min, torch.sym_max)
            return found if is_result or is_linear(length) else torch.sym_max(found, 0)

        return [(tuple(size(n, at < self.count) for n in x), dtype) for at, (x, dtype) in enumerate(self.outputs)]


def program(signature: Signature, lengths: Sequence[int], is_exact: bool = False) -> Program:
    """A program for these lengths, and unless `is_exact`, for as many others as it can be."""
    pinned = set(lengths if is_exact else ())
    while True:
        try:
            return _program(signature, lengths, pinned)
        except PinnedError as error:
            pinned.add(error.value)
        except Exception:
            # With plain integers, either the code works after all or its error shows the true shapes.
            if pinned.issuperset(lengths):
                raise
            pinned.update(lengths)


class Trace:
    """A call and its gradient as one jaxpr, and its two parts."""

    def __init__(self, signature: Signature, sizes: dict[str, Any]) -> None:
        self.signature, self.numbers, self.checks = signature, list[str](), list[checks.Check]()
        self.is_wide = any(each.dtype == torch.float64 for each in signature.operands) or any(
            part[:1] == (Recorded,) and Recorded.tree_unflatten(part[1], ()).needs_x64
            for _, part in signature.arguments
        )
        self.moving = [at for at, each in enumerate(signature.operands) if each.needs_gradient]
        self.refusal: UnsupportedError | None = None
        likes = [
            ShapedArray(tuple(sizes.get(n, n) for n in each.shape), jax_dtype(each.dtype))  # type: ignore[arg-type]
            for each in signature.operands
        ]
        try:
            whole = jaxprs.traced(self._with_gradient if self.moving else self._alone, likes, self.is_wide)
        except UnsupportedError as error:
            if not self.moving:
                raise
            # In PyTorch an operand often needs a gradient that nobody will ask for, so the error waits for that.
            self.refusal, whole = error, jaxprs.traced(self._alone, likes, self.is_wide)
        self._cut(flattened(jaxprs.pruned(whole), _platform()))

    def _call(self, arrays: Sequence[Array]) -> list[Array]:
        self.numbers, self.operands, leaves, results = [], arrays, iter(arrays), list[Array]()
        given = {
            name: structure.unflattened(self._with_numbers(each), leaves) for name, each in self.signature.arguments
        }
        with checks.collected() as self.checks:
            found = self.signature.traits.function(**given)
        self.result = structure.flattened("A result", found, results, Array | np.ndarray)
        self.count, self.floats = len(results), [at for at, each in enumerate(results) if is_float(each)]
        return results

    def _with_numbers(self, part: Structure) -> Structure:
        if part[:1] == (Number,):
            self.numbers.append(f"x{len(self.numbers)}")
            return Array, _LENGTH.bind(dim=self.numbers[-1], dtype=jnp.result_type(part[1][0]))
        return (*part[:2], tuple(map(self._with_numbers, part[2]))) if len(part) == 3 else part

    def _alone(self, *arrays: Array) -> list[Array]:
        return self._call(arrays)

    def _with_gradient(self, *arrays: Array) -> list[Array]:
        def function(*moving: Array) -> tuple[list[Array], list[Array]]:
            replaced = dict(zip(self.moving, moving, strict=True))
            results = self._call([replaced.get(at, each) for at, each in enumerate(arrays)])
            return [results[at] for at in self.floats], results

        floats, pull, results = jax.vjp(function, *(arrays[at] for at in self.moving), has_aux=True)
        likes = (jax.typeof(each).strip_weak_type() for each in floats)
        cotangents = [_COTANGENT.bind(like=like, result=at) for at, like in zip(self.floats, likes, strict=True)]
        return [*results, *pull(cotangents)]

    def _cut(self, whole: Flat) -> None:
        """The forward pass computes only what the results need. The backward pass takes from it what it can."""
        operands, results, gradients = whole.invars, whole.outvars[: self.count], whole.outvars[self.count :]
        # Views are made again, and so is what depends on no operand, such as a length.
        known, moving = dict.fromkeys(operands), set(operands)
        for equation in _part(whole, operands, results).eqns:
            if not moving.isdisjoint(variables(equation.invars)):
                moving.update(equation.outvars)
                is_view = equation.primitive.name in _VIEWS and equation.outvars[0] not in variables(results)
                known.update({} if is_view else dict.fromkeys(equation.outvars))
        marks = [each for each in whole.eqns if each.primitive is _COTANGENT]
        cotangents, self.pulled = [each.outvars[0] for each in marks], [each.params["result"] for each in marks]
        steps = _part(whole, [*known, *cotangents], gradients).eqns
        # A second derivative would reach the operands that move, so it is refused only if they are saved too.
        read = {
            *variables([*(x for each in steps for x in each.invars), *gradients]),
            *(operands[at] for at in self.moving),
        }
        saved = [each for each in known if each in read]
        places = {x: at for at, x in reversed(list(enumerate([*operands, *results]))) if isinstance(x, core.Var)}
        further = [each for each in saved if each not in places]
        places |= {x: at for at, x in enumerate(further, len(operands) + self.count)}
        self.saved = [places[each] for each in saved]
        self.forward = _part(whole, operands, [*results, *further])
        self.backward = _part(whole, [*saved, *cotangents], gradients)

    def program(self, variables: Any, forward: Any, backward: Any, names: Sequence[str]) -> Program:
        signature = self.signature
        outputs = [(each.shape, torch_dtype(each.dtype)) for each in self.forward.out_avals]
        found = [x for each in self.checks if (x := _at_run_time(each, self.operands, signature.device, names))]
        backward = _refusing(self.refusal) if self.refusal else backward
        fresh = outputs[: self.count - len(signature.written)]
        keeps_lengths = signature.traits.keeps_lengths and all(dtype.is_floating_point for _, dtype in fresh)
        made = variables, forward, self.result, self.count, outputs, signature.written, found, backward
        return Program(*made, self.saved, self.pulled, keeps_lengths=keeps_lengths)


def _part(whole: Flat, operands: Sequence[Any], results: Sequence[Any]) -> core.ClosedJaxpr:
    """The program that computes some of a program's variables from others."""
    given, equations = set(operands), []
    wanted = set(variables(results)) - given
    for equation in reversed(whole.eqns):
        if not wanted.isdisjoint(equation.outvars):
            equations.append(equation)
            wanted.update(set(variables(equation.invars)) - given)
    constants = {name: array for name, array in whole.constants.items() if name in wanted}
    info = core.DebugInfo("kernfold", "a call on tensors", None, None)
    jaxpr = core.Jaxpr(list(constants), operands, results, equations[::-1], debug_info=info)
    return core.ClosedJaxpr(jaxpr, list(constants.values()))


def _program(signature: Signature, values: Sequence[int], pinned: Collection[int]) -> Program:
    scope = Lengths(values, lambda length: _LENGTH.bind(dim=str(length), dtype=jnp.result_type(int)))
    sizes = {each.name: each.value if each.value in pinned else each for each in scope.given}
    for name, size in sizes.items():
        if isinstance(size, int):
            scope.guard(f"{name} == {size}", True)
    device = signature.device
    with _context(signature):
        try:
            trace = Trace(signature, sizes)
            forward, backward = (
                jaxprs.expanded(x, _platform(), trace.is_wide) for x in (trace.forward, trace.backward)
            )
            written = dict(enumerate(signature.written, trace.count - len(signature.written)))
            names = None
            # A rule may define further variables, which it finds defined the second time.
            while names != (names := [*scope.names, *trace.numbers]):
                run = printed(forward, device, names, written, views=range(trace.count, len(forward.out_avals)))
                pull = printed(backward, device, names) if backward.out_avals else None
        finally:
            variables = scope.close()
    return dataclasses.replace(trace.program(variables, run, pull, scope.names), lengths=values, pinned=tuple(pinned))


def dry_program(signature: Signature, lengths: Sequence[int], tensors: Sequence[torch.Tensor]) -> Program:
    """For `explain`: each pass records its kernels, and gives zeros."""
    device = signature.device

    def dry(program: core.ClosedJaxpr, written: Mapping[int, int], *given: Any) -> tuple[torch.Tensor, ...]:
        operands, reports = given[len(lengths) :], list[KernelReport]()
        with _context(signature), jax.enable_x64(True):
            recipes = [functools.partial(lambda each: jnp.asarray(as_numpy(each)), each) for each in operands]
            with jax.enable_x64(trace.is_wide):
                collect(program, recipes, _platform(), reports)
        for report in reports:
            record(types.SimpleNamespace(report=lambda report=report: report))
        return tuple(
            operands[written[at]] if at in written else torch.zeros(x.shape, dtype=torch_dtype(x.dtype), device=device)
            for at, x in enumerate(program.out_avals)
        )

    with _context(signature):
        trace = Trace(signature, {f"n{at}": n for at, n in enumerate(lengths)})
    written = dict(enumerate(signature.written, trace.count - len(signature.written)))
    return trace.program(
        None, functools.partial(dry, trace.forward, written), functools.partial(dry, trace.backward, {}), ()
    )


@contextlib.contextmanager
def _context(signature: Signature) -> Iterator[None]:
    with context(described(signature.device, signature.steady)), options.exactly(signature.overrides):
        yield


def _platform() -> str:
    device = traced_for()
    assert device is not None
    return device.platform


def _refusing(error: UnsupportedError | None) -> Callable[..., Any]:
    message = (
        str(error).replace("put lax.stop_gradient round", "detach").replace("jax.lax.stop_gradient", "torch.detach")
    )

    def refuse(*_: Any) -> None:
        raise UnsupportedError(message)

    return refuse


def _at_run_time(
    check: checks.Check, operands: Sequence[Array], device: torch.device, names: Sequence[str]
) -> Callable[[Sequence[int], Sequence[torch.Tensor]], None] | None:
    """The check as a function of a call's variables and tensors. None if a call can add nothing to the trace's own."""
    function, places = (
        check.function,
        [next((at for at, x in enumerate(operands) if x is v), None) for v in check.values],
    )
    if check.on_device and device.type != "cpu":
        (holds, message), (place,) = check.on_device, places
        assert place is not None
        return lambda _, tensors: torch._assert_async(holds(tensors[place]), message)  # type: ignore[call-arg]
    places = places if device.type == "cpu" else [None] * len(places)
    constants = [None if each is None else arguments.known(each) for each in check.values]
    lengths = {name: names.index(size.variable) for name, size in check.sizes.items() if isinstance(size, Length)}
    sizes = {name: size for name, size in check.sizes.items() if name not in lengths}
    if all(at is None for at in places) and (not lengths or all(each is None for each in constants)):
        return None

    def run(variables: Sequence[int], tensors: Sequence[torch.Tensor]) -> None:
        values = (each if at is None else as_numpy(tensors[at]) for at, each in zip(places, constants, strict=True))
        function(*values, **sizes, **{name: variables[at] for name, at in lengths.items()})

    return run
