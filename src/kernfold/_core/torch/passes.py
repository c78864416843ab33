"""A signature's forward and backward pass as Python functions, and the guards under which they are right."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import torch
from jax.extend.core import ClosedJaxpr
from torch import Tensor

from kernfold._core import options
from kernfold._core.dispatch.dry_run import record
from kernfold._core.dispatch.traced import collect
from kernfold._core.errors import UnsupportedError
from kernfold._core.jax import arguments
from kernfold._core.jax.checks import Check
from kernfold._core.lengths import Gain, Length, Lengths, PinnedError, noting_gains
from kernfold._core.report import KernelReport
from kernfold._core.torch.constants import torch_dtype
from kernfold._core.torch.context import as_numpy, context, described
from kernfold._core.torch.program import printed
from kernfold._core.torch.signatures import Signature
from kernfold._core.torch.structure import Structure
from kernfold._core.torch.tracing import Trace, on_host

# It takes all the variables, then the call's `Number`s, and then tensors.
Pass = Callable[..., tuple[Tensor, ...]]
# It takes those scalars, and the operands.
RunTimeCheck = Callable[[Sequence[Any], Sequence[Tensor]], None]


@dataclasses.dataclass(eq=False)
class Program:
    """`Trace` describes the passes, `count`, `saved` and `pulled`. Nothing is saved if no operand needs a gradient."""

    forward: Pass
    backward: Pass
    result: Structure
    count: int
    saved: list[int]
    pulled: list[int]
    written: tuple[int, ...]
    checks: list[RunTimeCheck]
    # The shape and dtype of all that `forward` gives.
    outputs: list[tuple[tuple[Length | int, ...], torch.dtype]]
    # It gives all the variables from a call's lengths, or None if they fail a guard.
    variables: Callable[..., tuple[int, ...] | None] = lambda *lengths: lengths
    # The lengths of the trace, and those of them that it took for constants.
    lengths: Sequence[int] = ()
    pinned: Collection[int] = ()
    # If one of these holds for a call's variables, a program for just its lengths would be faster.
    gains: Sequence[Gain] = ()
    # If there is one, it gives what `backward` does, but overwrites saved tensors where that copies them.
    last_backward: Pass | None = None

    @classmethod
    def of(cls, trace: Trace, forward: Pass, backward: Pass) -> Program:
        checks = [found for each in trace.checks if (found := _at_run_time(each, trace))]
        outputs = [(each.shape, torch_dtype(each.dtype)) for each in trace.forward.out_avals]
        backward = functools.partial(_refuse, str(trace.refusal)) if trace.refusal else backward
        places = trace.saved, trace.pulled, trace.signature.written
        return cls(forward, backward, trace.result, trace.count, *places, checks, outputs)


def program(signature: Signature, lengths: Sequence[int]) -> Program:
    """A program for these lengths, and unless they are steady, for as many others as it can be."""
    pinned = set(lengths if signature.steady else ())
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


def _program(signature: Signature, lengths: Sequence[int], pinned: Collection[int]) -> Program:
    scope, device = Lengths(lengths, on_host), signature.device
    sizes: dict[str, Length | int] = {each.name: each for each in scope.given}
    for each in (each for each in scope.given if each.value in pinned):
        sizes[each.name] = each.value
        scope.guard(f"{each} == {each.value}", True)
    try:
        with _context(signature) as platform, noting_gains() as gains:
            trace, names = Trace(signature, sizes, platform, expands=True), None
            further = range(trace.count, len(trace.forward.out_avals))
            # A rule may define more variables, which it finds defined the second time.
            while names != (names := [*scope.names, *trace.numbers]):
                forward = printed(trace.forward, device, names, _written(trace), further)
                private = {len(signature.operands) + at for at in forward.unshared.intersection(further)}
                donated = [at for at, place in enumerate(trace.saved) if place in private]
                backward = printed(trace.backward, device, names, donated=donated)
    finally:
        variables = scope.close()
    found = Program.of(trace, forward, backward)
    if backward.spent:
        spent = [len(names or ()) + at for at in backward.spent]
        found.backward, found.last_backward = functools.partial(_on_copies, backward, spent), backward
    return dataclasses.replace(found, variables=variables, lengths=lengths, pinned=tuple(pinned), gains=gains)


def _on_copies(function: Pass, spent: Collection[int], *given: Any) -> tuple[Tensor, ...]:
    return function(*[each.clone() if at in spent else each for at, each in enumerate(given)])


def dry_program(signature: Signature, lengths: Sequence[int]) -> Program:
    """For `explain`: each pass records its kernels, and gives zeros."""
    with _context(signature) as platform:
        trace = Trace(signature, {f"n{at}": n for at, n in enumerate(lengths)}, platform, expands=False)

    def dry(closed: ClosedJaxpr, written: Mapping[int, int], *given: Any) -> tuple[Tensor, ...]:
        operands, reports = given[len(lengths) :], list[KernelReport]()
        with _context(signature), jax.enable_x64(trace.x64):
            recipes: list[Callable[[], Any]] = [functools.partial(as_numpy, each) for each in operands]
            collect(closed, recipes, platform, reports)
        for report in reports:
            record(_Reported(report))
        zeros = (operands[0].new_zeros(each.shape, dtype=torch_dtype(each.dtype)) for each in closed.out_avals)
        return tuple(operands[written[at]] if at in written else each for at, each in enumerate(zeros))

    return Program.of(
        trace, functools.partial(dry, trace.forward, _written(trace)), functools.partial(dry, trace.backward, {})
    )


class _Reported(NamedTuple):
    kernel: KernelReport

    def report(self) -> KernelReport:
        return self.kernel


@contextlib.contextmanager
def _context(signature: Signature) -> Iterator[str]:
    with context(place := described(signature.device, signature.steady)), options.exactly(signature.overrides):
        yield place.platform


def _written(trace: Trace) -> dict[int, int]:
    return dict(enumerate(written := trace.signature.written, trace.count - len(written)))


def _refuse(message: str, *_: object) -> NoReturn:
    message = message.replace("put lax.stop_gradient round", "detach")
    raise UnsupportedError(message.replace("jax.lax.stop_gradient", "torch.detach"))


def _at_run_time(check: Check, trace: Trace) -> RunTimeCheck | None:
    """None if a call can add nothing to what the trace has checked. The host never reads a GPU's values."""
    operands, is_on_host = (
        {id(each): at for at, each in enumerate(trace.operands)},
        trace.signature.device.type == "cpu",
    )
    if check.on_device and not is_on_host:
        (holds, message), place = check.on_device, operands[id(check.values[0])]
        return lambda _, tensors: torch._assert_async(holds(tensors[place]), message)  # type: ignore[call-arg]
    function, places = check.function, [operands.get(id(each)) if is_on_host else None for each in check.values]
    constants, sizes = [None if each is None else arguments.known(each) for each in check.values], check.sizes
    varies = Length in map(type, sizes.values()) and any(each is not None for each in constants)

    def run(scalars: Sequence[int], tensors: Sequence[Tensor]) -> None:
        values = (each if at is None else as_numpy(tensors[at]) for at, each in zip(places, constants, strict=True))
        function(*values, **{name: n.among(scalars) if isinstance(n, Length) else n for name, n in sizes.items()})

    return run if varies or any(at is not None for at in places) else None
