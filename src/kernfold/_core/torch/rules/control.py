"""The rules for branches and loops. The host decides them, so it waits if only a GPU knows the condition."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from kernfold._core.torch.flat import Atom
from kernfold._core.torch.printer import Memory, Printer, Type, Value, dims, rule, type_of, unsupported
from kernfold._core.torch.statements import BREAK, Branches, Line, Loop


def _is_counter(x: Any) -> bool:
    """Whether it is a scalar that is best kept as a Python number."""
    return not x.shape and x.dtype.kind in "ib"


@rule("cond")
def _cond(p: Printer, eqn: JaxprEqn, index: Value, *operands: Value) -> list[Value]:
    branches = eqn.params["branches"]
    # Each branch is the operands' reader, in place of this equation.
    p.release(operands)
    if index.literal is not None:
        results = p.run(branches[min(max(int(index.literal), 0), len(branches) - 1)], operands)
        p.release(results)
    else:
        number, targets = p.awaited(index), [p.new_name() for _ in eqn.outvars]
        bodies, memories = [], [set[Memory]() for _ in targets]
        for branch in branches:
            with p.nested() as body:
                results = p.run(branch, operands)
                for target, memory, result in zip(targets, memories, results, strict=True):
                    is_whole = result.compact == result.shape and result.memory
                    memory.update(result.memory, [] if is_whole else [Memory(None)])
                    body.append(Line(p.tensor(result), [target]))
                p.release(results)
            bodies.append(body)
        headers = [f"{'elif' if at else 'if'} {number} <= {at}:" for at in range(len(branches) - 1)]
        p.block.append(Branches([*headers, "else:" if headers else "if True:"], bodies))
        results = [p.variable(*each) for each in zip(targets, map(type_of, eqn.outvars), memories, strict=True)]
    p.hold(operands)
    return results


class _Carry:
    """A loop's state. The loop owns its tensors, so the body updates them in place."""

    def __init__(self, p: Printer, first: Sequence[Value], body: ClosedJaxpr, skipped: int) -> None:
        self._p, self.values, flat = p, [], p.flattened(body)
        for at, value in enumerate(first):
            is_counted = value.held is None and _counts(flat.eqns, flat.invars[skipped + at], flat.outvars[at])
            if _is_counter(value) and (p.is_on_host or is_counted):
                text, value = p.awaited(value), p.host(p.new_name("n"), value)
            else:
                value = p.owned(value, dense=False)
                text, value = value.name, dataclasses.replace(value, name=p.new_name(), is_dense=False)
            p.block.append(Line(text, [value.name]))
            self.values.append(value)

    @contextlib.contextmanager
    def loop(self, header: str) -> Iterator[list[Value]]:
        p = self._p
        with p.nested(is_loop=True) as body:
            yield self._within(p.depth, is_carried=True)
        p.block.append(Loop(header, body))

    def advance(self, results: Sequence[Value]) -> None:
        """End a turn. All the results are read before any of the state is assigned."""
        p, texts = self._p, []
        for old, new in zip(self.values, results, strict=True):
            if old.held is None:
                texts.append(p.new_name("n"))
                p.block.append(Line(p.awaited(new), texts[-1:]))
            else:
                new = p.owned(new, dense=False)
                texts.append(new.name)
                if any(memory.is_pool for memory in new.memory):
                    for memory in old.memory:
                        memory.is_pool = True
        p.block.extend(Line(text, [old.name]) for old, text in zip(self.values, texts, strict=True))
        p.release(results)

    def _within(self, depth: int, is_carried: bool) -> list[Value]:
        def memory(value: Value) -> frozenset[Memory]:
            return frozenset(Memory(depth, each.is_pool, is_carried) for each in value.memory)

        return [dataclasses.replace(value, memory=memory(value)) for value in self.values]


def _counts(eqns: Sequence[JaxprEqn], old: Atom, new: Atom) -> bool:
    """Whether a turn leaves a variable as it is, or adds a number to it."""
    steps = (eqn for eqn in eqns if eqn.primitive.name == "add" and eqn.outvars[0] is new)
    return new is old or any(eqn.invars[0] is old and isinstance(eqn.invars[1], Literal) for eqn in steps)


@rule("while")
def _while(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    test, body, tested, fixed = (
        eqn.params[key] for key in ("cond_jaxpr", "body_jaxpr", "cond_nconsts", "body_nconsts")
    )
    if test.out_avals[0].shape:
        raise unsupported(eqn, " under vmap")
    carry = _Carry(p, operands[tested + fixed :], body, fixed)
    with carry.loop("while True:") as state:
        p.hold(state)
        (goes_on,) = p.run(test, [*operands[:tested], *state])
        p.line(BREAK.format(p.awaited(goes_on)))
        p.release([goes_on, *state])
        carry.advance(p.run(body, [*operands[tested : tested + fixed], *state]))
    return carry.values


@rule("scan")
def _scan(p: Printer, eqn: JaxprEqn, *operands: Value) -> list[Value]:
    body, (length,) = eqn.params["jaxpr"], dims([eqn.params["length"]])
    # The parameters that count the operands differ between releases, but ranks tell the same.
    carried = sum(len(type_of(var).shape) == own.ndim for var, own in zip(eqn.outvars, body.out_avals, strict=True))
    whole = sum(len(x.shape) == own.ndim for x, own in zip(operands, body.in_avals, strict=True))
    carry = _Carry(p, operands[whole - carried : whole], body, whole - carried)
    stacks, turn = [p.empty(type_of(var)) for var in eqn.outvars[carried:]], p.new_name("n")
    sources = [_Rows(p, x) for x in operands[whole:]]
    turns = f"range({length} - 1, -1, -1)" if eqn.params["reverse"] else f"range({length})"
    if length != 0:
        with carry.loop(f"for {turn} in {turns}:") as state:
            results = p.run(body, [*operands[: whole - carried], *state, *(rows.at(turn) for rows in sources)])
            for stack, row in zip(stacks, results[carried:], strict=True):
                p.line(f"{stack.name}[{turn}] = {p.tensor(row)}", changes=stack)
            p.release(results[carried:])
            carry.advance(results[:carried])
    return [*carry.values, *stacks]


class _Rows:
    """What a scan goes over. The host knows the entries of a constant list of integers."""

    def __init__(self, p: Printer, x: Value) -> None:
        self._p, self._x, self._like = p, x, Type(x.shape[1:], x.dtype)
        self._name = x.name if x.held is None else p.tensor(x)
        self._is_listed = self._name in p.known and _is_counter(self._like)

    def at(self, turn: str) -> Value:
        p, name = self._p, self._name
        if self._x.held is None:
            return dataclasses.replace(self._x, shape=self._x.shape[1:], compact=self._x.compact[1:])
        if self._is_listed:
            return p.host(f"{p.bind(p.known[name].tolist())}[{turn}]", self._like)
        return p.view(f"{name}[{turn}]", self._like, self._x)
