"""Printing a jaxpr's equations as statements on tensors, by a rule for each primitive.

Much is settled while printing, and so costs a call nothing. Reshapes and broadcasts wait until an operation needs
them. What depends on constants alone is computed at once. Integers that the host knows stay Python numbers. A count of
each allocation's readers shows where an update may be made in place.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from kernfold._core.errors import UnsupportedError
from kernfold._core.torch.constants import from_bytes, held_dtype
from kernfold._core.torch.flat import Atom, Flat, accumulated, flattened, merged, variables
from kernfold._core.torch.statements import Line, Statement, names

# A length that is known only in a call is the text of its expression.
Dim = int | str
Shape = tuple[Dim, ...]
Rule = TypeVar("Rule", bound=Callable[..., Any])

_RULES: dict[str, Callable[..., Any]] = {}
MOST_FOLDED = 1 << 18
# This is how torch.compile's code allocates, on the current GPU and without the dispatcher's microseconds.
allocated = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Typed(Protocol):
    @property
    def shape(self) -> Sequence[Any]: ...
    @property
    def dtype(self) -> Any: ...


class Type(NamedTuple):
    shape: Sequence[Any]
    dtype: Any


@dataclasses.dataclass(eq=False)
class Memory:
    """An allocation. Only statements in as many loops as `depth` may overwrite it, and none if that is None."""

    depth: int | None
    is_pool: bool = False  # It may be an operand that the call writes in place.
    is_carried: bool = False
    readers: int = 0
    # It is an operand that `owned` may take in place of a copy, and whether it has.
    is_donated: bool = False
    is_spent: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An array: the tensor `name` of shape `held`, reshaped to `compact`, and broadcast to `shape`.

    If `held` is None, `name` is a Python number, which every entry equals.
    """

    name: str
    shape: Shape
    dtype: np.dtype[Any]
    held: Shape | None
    compact: Shape
    memory: frozenset[Memory] = frozenset()
    is_dense: bool = False  # The tensor is known to be contiguous, and no view.
    literal: float | None = None

    def as_shape(self, shape: Sequence[Any]) -> Value:
        """Equal lengths may be spelled differently in two types."""
        new = dims(shape)
        if new == self.shape:
            return self
        compact = tuple(to if own == old else 1 for own, old, to in zip(self.compact, self.shape, new, strict=True))
        held = compact if self.held == self.compact else self.held
        return dataclasses.replace(self, shape=new, held=held, compact=compact)


def rule(*primitives: str) -> Callable[[Rule], Rule]:
    """Register `function(printer, equation, *operands)`, which returns a value or a sequence of them."""

    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(primitives, function))
        return function

    return register


def dims(shape: Iterable[Any]) -> Shape:
    """Lengths are compared as text, so that printing adds no guard."""
    return tuple(n if isinstance(n, str) else _dim(str(n)) for n in shape)


def _dim(text: str) -> Dim:
    return int(text) if text.lstrip("-").isdigit() else text if text.isidentifier() else f"({text})"


def type_of(atom: Atom) -> Type:
    aval: Any = atom.aval
    return Type(dims(aval.shape), aval.dtype)


def size(shape: Shape) -> Dim:
    known = math.prod(n for n in shape if isinstance(n, int))
    factors = [n for n in shape if isinstance(n, str)] + [str(known)] * (known != 1)
    if not known or all(isinstance(n, int) for n in shape):
        return known
    return factors[0] if len(factors) == 1 else f"({' * '.join(factors)})"


def unsupported(eqn: JaxprEqn, case: str = "") -> UnsupportedError:
    return UnsupportedError(
        f"kernfold cannot run the operation {eqn.primitive.name!r}{case} on PyTorch tensors. If it comes from `score` "
        "or `mask`, compute that part beforehand, and index the resulting tensor."
    )


class Printer:
    def __init__(self, device: torch.device, fuse: Callable[..., Flat] = lambda flat, on_host: flat) -> None:
        self.device, self._fuse = device, fuse
        self.block: list[Statement] = []
        self.depth, self.has_launches = 0, False
        self.globals: dict[str, Any] = {"torch": torch, "_inf": math.inf, "_nan": math.nan, "_device": device}
        # The names with which constants are computed, on the CPU.
        self.known: dict[str, Any] = self.globals | {"_device": "cpu"}
        self._count = itertools.count()
        self._seen: collections.ChainMap[Any, Value] = collections.ChainMap()
        self._constants: dict[Any, Value] = {}
        self._bound: dict[int, str] = {}

    @property
    def is_on_host(self) -> bool:
        """Whether the host can read a tensor without waiting."""
        return self.device.type == "cpu"

    def flattened(self, closed: ClosedJaxpr) -> Flat:
        return flattened(closed, "cpu" if self.device.type == "cpu" else "cuda")

    def run(self, closed: ClosedJaxpr, operands: Sequence[Value]) -> list[Value]:
        """Print the equations. The caller must `release` the results."""
        flat = accumulated(merged(self.flattened(closed)))
        flat = self._fuse(flat, {var for var, x in zip(flat.invars, operands, strict=True) if x.held is None})
        uses = collections.Counter(variables([*(atom for eqn in flat.eqns for atom in eqn.invars), *flat.outvars]))
        values: dict[Var, Value] = {}

        def define(targets: Iterable[Var], results: Iterable[Value]) -> None:
            for var, value in zip(targets, results, strict=True):
                if uses[var]:
                    # A random key is held as its data, which has another shape.
                    is_plain = isinstance(type_of(var).dtype, np.dtype)
                    values[var] = value.as_shape(type_of(var).shape) if is_plain else value
                    self.hold([value], uses[var])

        def read(atom: Atom) -> Value:
            return self.constant(atom.val, type_of(atom).dtype) if isinstance(atom, Literal) else values[atom]

        define(flat.invars, operands)
        define(flat.constants, (self.constant(array, type_of(var).dtype) for var, array in flat.constants.items()))
        for eqn in flat.eqns:
            if eqn.primitive.name not in _RULES:
                raise unsupported(eqn)
            inputs = list(map(read, eqn.invars))
            if all(0 in type_of(var).shape for var in eqn.outvars):
                results = [self.full(0, type_of(var)) for var in eqn.outvars]
            else:
                results = _RULES[eqn.primitive.name](self, eqn, *inputs)
            define(eqn.outvars, [results] if isinstance(results, Value) else results)
            self.release(inputs)
        return list(map(read, flat.outvars))

    def hold(self, values: Iterable[Value], readers: int = 1) -> None:
        for value in values:
            for memory in value.memory:
                memory.readers += readers

    def release(self, values: Iterable[Value]) -> None:
        self.hold(values, -1)

    @contextlib.contextmanager
    def nested(self, is_loop: bool = False) -> Iterator[list[Statement]]:
        """Collect the statements of a branch or of a loop's body."""
        outer = self.block, self._seen, self.depth
        self.block, self._seen, self.depth = [], self._seen.new_child(), self.depth + is_loop
        yield self.block
        self.block, self._seen, self.depth = outer

    def new_name(self, kind: str = "t") -> str:
        return f"_{kind}{next(self._count)}"

    def bind(self, thing: Any, is_pure: bool = False) -> str:
        """Return a global name. A pure function may be called while printing, on constants on the CPU."""
        if id(thing) not in self._bound:
            self._bound[id(thing)] = name = self.new_name("g") + (thing.__name__ if is_pure else "")
            self.globals[name] = thing
            if is_pure:
                self.known[name] = thing
        return self._bound[id(thing)]

    def shape(self, shape: Iterable[Any]) -> str:
        lengths = dims(shape)
        return f"({', '.join(map(str, lengths))}{',' * (len(lengths) == 1)})"

    def line(self, text: str, changes: Value | None = None) -> None:
        """Add a statement. If all it does is change a value, it goes when that value is dead."""
        self.block.append(Line(text, changes=[changes.name] if changes else []))

    def variable(self, name: str, like: Typed, memory: Iterable[Memory], is_dense: bool = False) -> Value:
        shape = dims(like.shape)
        return Value(name, shape, np.dtype(like.dtype), shape, shape, frozenset(memory), is_dense)

    def emit(self, expression: str, like: Typed, is_dense: bool = False) -> Value:
        """Return the new tensor that an expression gives."""
        return self._evaluated(expression, like, [Memory(self.depth)], is_dense)

    def view(self, expression: str, like: Typed, *of: Value) -> Value:
        """Return a tensor that may share its memory with other values."""
        memory = {memory for value in of for memory in value.memory}
        if any(value.compact != value.shape or not value.memory for value in of):
            memory.add(Memory(None))
        return self._evaluated(expression, like, memory, False)

    def empty(self, like: Typed) -> Value:
        shape = dims(like.shape)
        if self.device.type != "cuda":
            return self._allocated(f"torch.empty({self.shape(shape)}, {self.options(like.dtype)})", like)
        strides = self.shape(size(shape[at + 1 :]) for at in range(len(shape)))
        return self._allocated(
            f"{self.bind(allocated)}({self.shape(shape)}, {strides}, {held_dtype(like.dtype)})", like
        )

    def launch(self, run: Callable[..., None], arguments: Iterable[str], comment: str) -> None:
        """Call `run(stream, *arguments)`, in the GPU's context."""
        self.has_launches = True
        self.line(f"{self.bind(run)}({', '.join(['_stream', *arguments])})  # {comment}")

    def options(self, dtype: Any) -> str:
        return f"dtype={held_dtype(dtype)}, device=_device"

    def host(self, expression: str, like: Typed) -> Value:
        """Return an array whose entries all equal a Python expression."""
        if (found := self._folded(expression, Type((), like.dtype))) is not None:
            return self.full(found, like)
        name = expression
        if not expression.isidentifier():
            if expression not in self._seen:
                self._seen[expression] = self.host(self.new_name("n"), like)
                self.block.append(Line(expression, [self._seen[expression].name]))
            name = self._seen[expression].name
        return Value(name, dims(like.shape), np.dtype(like.dtype), None, (1,) * len(like.shape))

    def full(self, number: float, like: Typed) -> Value:
        """The number is as a tensor holds it, so for some dtypes it is the bits."""
        number = bool(number) if like.dtype == "bool" else number
        name = f"({number!r})" if repr(number).startswith("-") else repr(number)
        name = name.replace("inf", "_inf").replace("nan", "_nan")
        return Value(name, dims(like.shape), np.dtype(like.dtype), None, (1,) * len(like.shape), literal=number)

    def constant(self, array: Any, dtype: Any) -> Value:
        array = np.asarray(array).astype(dtype, copy=False)
        key = array.tobytes(), array.dtype, array.shape
        if key not in self._constants:
            self._constants[key] = self._constant(from_bytes(key[0], held_dtype(dtype), array.shape), array)
        return self._constants[key]

    def number(self, value: Value) -> str | None:
        """Return a Python expression for every entry, if the host has one without waiting for a device."""
        if value.held is None:
            return value.name
        if self.is_on_host and size(value.shape) == 1:
            return self.awaited(value)
        return None

    def awaited(self, value: Value) -> str:
        """Return a scalar as a Python number, for which the host may have to wait."""
        return value.name if value.held is None else self.host(f"{value.name}.item()", value).name

    def broadcastable(self, value: Value) -> tuple[str, int]:
        """Return a tensor that PyTorch broadcasts to the value, and its rank."""
        if value.held is None:
            return self._scalar(value), 0
        extra = len(value.compact) - len(value.held)
        if extra >= 0 and (1,) * extra + value.held == value.compact:
            return value.name, len(value.held)
        return self._reshaped(value), len(value.compact)

    def tensor(self, value: Value) -> str:
        """Return a tensor of the value's shape. It may have any strides, 0 too."""
        if value.compact == value.shape and value.held is not None:
            return self._reshaped(value)
        name, _ = self.broadcastable(value)
        return self._step(f"{name}.expand({self.shape(value.shape)})", value.shape, value) if value.shape else name

    def dense(self, value: Value) -> str:
        if value.held is None and value.shape:
            return self._step(self._filled(value), value.shape, value)
        name = self.tensor(value)
        if not value.shape or name in self.known or (value.is_dense and value.compact == value.shape):
            return name
        return self._step(f"{name}.contiguous()", value.shape, value)

    def buffer(self, value: Value) -> str:
        """Return a contiguous tensor of the value's entries, in any shape."""
        if value.held is not None and value.compact == value.shape:
            value = dataclasses.replace(value, shape=value.held, compact=value.held)
        return self.dense(value)

    def is_contiguous(self, value: Value) -> bool:
        """Whether `buffer` costs nothing more."""
        is_made = value.is_dense or (f"{value.name}.contiguous()", "step") in self._seen
        return is_made and value.held is not None and value.compact == value.shape

    def is_spare(self, value: Value) -> bool:
        """Whether the one reader that is left may overwrite it."""
        is_whole = bool(value.memory) and value.compact == value.shape
        return is_whole and all(each.depth == self.depth and each.readers == 1 for each in value.memory)

    def owned(self, value: Value, dense: bool = True) -> Value:
        """Return an operand in a tensor that may be overwritten. That is a copy only if another reader needs it."""
        if not self.is_spare(value):
            is_donated = [each.is_donated and each.readers == 1 for each in value.memory] == [True]
            if not is_donated or self.depth or value.compact != value.shape:
                return self.copy(value)
            next(iter(value.memory)).is_spent = True
        name = self.dense(value) if dense else self.tensor(value)
        result = self._allocated(name, value, value.is_dense and name == value.name)
        for memory in value.memory:
            for new in result.memory:
                new.is_pool |= memory.is_pool
                new.is_carried |= memory.is_carried
        return result

    def copy(self, value: Value) -> Value:
        if value.held is None:
            return self._allocated(self._filled(value), value)
        return self._allocated(f"{self.tensor(value)}.clone(memory_format=torch.contiguous_format)", value)

    def _filled(self, value: Value) -> str:
        return f"torch.full({self.shape(value.shape)}, {value.name}, {self.options(value.dtype)})"

    def _scalar(self, value: Value) -> str:
        return self._step(self._filled(dataclasses.replace(value, shape=())), (), value)

    def _reshaped(self, value: Value) -> str:
        if value.held == value.compact:
            return value.name
        return self._step(f"{value.name}.reshape({self.shape(value.compact)})", value.compact, value)

    def _step(self, expression: str, shape: Shape, of: Value) -> str:
        """Return the name of a tensor on the way to a value. Nothing overwrites it while the value has a reader."""
        key = expression, "step"
        if key not in self._seen:
            like = Type(shape, of.dtype)
            if (found := self._folded(expression, like)) is None:
                self._seen[key] = self._allocated(expression, like)
            else:
                self._seen[key] = self._named_constant(found, like)
        return self._seen[key].name

    def _allocated(self, expression: str, like: Typed, is_dense: bool = True) -> Value:
        result = self.variable(self.new_name(), like, [Memory(self.depth)], is_dense)
        self.block.append(Line(expression, [result.name]))
        return result

    def _evaluated(self, expression: str, like: Typed, memory: Iterable[Memory], is_dense: bool) -> Value:
        if (found := self._folded(expression, like)) is not None:
            return self._constant(found, like)
        result = self.variable(self.new_name(), like, memory, is_dense)
        self.block.append(Line(expression, [result.name]))
        return result

    def _folded(self, expression: str, like: Typed) -> Any:
        """Return an expression's result, if it is small and reads only constants."""
        count = size(dims(like.shape))
        if isinstance(count, str) or count > MOST_FOLDED or not self.known.keys() >= names(expression):
            return None
        try:
            return eval(expression, self.known)
        except NameError:  # It reads a length, or a function that is not pure.
            return None

    def _constant(self, tensor: torch.Tensor, like: Typed) -> Value:
        return self.full(tensor.item(), like) if tensor.numel() == 1 else self._named_constant(tensor, like)

    def _named_constant(self, tensor: torch.Tensor, like: Typed) -> Value:
        self.known[name := self.new_name("c")] = tensor
        return self.variable(name, like, [])
