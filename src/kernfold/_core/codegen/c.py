"""The printer for C-like GPU languages. Each language is a `Dialect` table."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from kernfold._core.codegen.vector_math import CALLABLE
from kernfold._core.codegen.writer import Buffer, Local, Signature, Writer, int32
from kernfold._core.ir.graph import Node

TYPES = {"bool": "bool", "int32": "int", "int64": "long long", "float32": "float", "float64": "double"}


class Dialect(NamedTuple):
    preamble: str
    kernel: str  # what precedes a kernel's name
    outlined: str  # what precedes a function that must not be inlined
    input: str  # parameters, from {type}, {name} and {count}
    output: str
    shared: str
    barrier: str
    lane: str
    lanes: str
    block: str
    # Spellings by (operation, dtype), which replace or add to the common ones.
    operations: Mapping[tuple[str, str], str]
    inline: str = ""  # a parameter that is passed by value
    types: Mapping[str, str] = TYPES
    has_closures: bool = True
    library: str = ""  # what precedes the name of a mathematical function
    # The functions of `vector_math` that are faster than the library's, by (operation, dtype).
    written_out: Mapping[tuple[str, str], Callable[..., Node]] = MappingProxyType({})


_OPERATORS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "quotient": "{0} / {1}",
    "wrapping_add": "({type})((unsigned {type}){0} + (unsigned {type}){1})",
    "wrapping_sub": "({type})((unsigned {type}){0} - (unsigned {type}){1})",
    "wrapping_mul": "({type})((unsigned {type}){0} * (unsigned {type}){1})",
    "neg": "-{0}",
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "not": "!{0}",
    "bitwise_and": "{0} & {1}",
    "bitwise_xor": "{0} ^ {1}",
    "shift_left": "({type})((unsigned {type}){0} << {1})",
    "shift_right": "{0} >> {1}",
    "bitcast": "__builtin_bit_cast({type}, {0})",
    "where": "{0} ? {1} : {2}",
    "cast": "({type}){0}",
}
_CHEAP_CALLS = {name: name for name in ("floor", "ceil", "fma", "copysign")}
_CHEAP_CALLS |= {"abs": "fabs", "fast_maximum": "fmax", "fast_minimum": "fmin"}
_COSTLY = "sqrt exp expm1 log log1p pow sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh erf erfc"
_CALLS = _CHEAP_CALLS | {name: name for name in _COSTLY.split()} | {"fast_exp2": "exp2"}

_PIECE = 200
_NAME = re.compile(r"\b[a-z]\w*")
_VALUE = re.compile(r"\bv\d+\b")
_OWN = re.compile(r"(?:bool|int|long|float|double) ([ks]\d+)\b")
_DEFINITION = re.compile(r"\s*const (?P<type>[a-z ]+) (?P<name>v\d+) = ")


def source(dialect: Dialect, signature: Signature, stages: Mapping[str, Callable[[Writer], None]], large: bool) -> str:
    """A program with one kernel for each stage. A `large` one gives up some speed to compile sooner."""

    def parameter(buffer: Buffer, form: str) -> str:
        form = dialect.inline if buffer.inline else form
        return form.format(type=dialect.types[buffer.dtype], name=buffer.name, count=buffer.inline)

    parameters = {
        **{buffer.name: parameter(buffer, dialect.input) for buffer in signature.inputs},
        **{buffer.name: parameter(buffer, dialect.output) for buffer in signature.outputs},
        **{name: f"{dialect.types['int64']} {name}" for name in signature.sizes},
    }
    helpers: dict[str, str] = {}
    kernels = []
    for name, write in stages.items():
        writer = _CWriter(dialect, helpers, large)
        write(writer)
        body = writer.in_pieces(parameters) if large else writer.body
        kernels.append(f"{dialect.kernel} {name}({', '.join(parameters.values())}) {{\n{body}}}\n")
    return "\n".join([dialect.preamble, *helpers.values(), *kernels])


class _CWriter(Writer):
    def __init__(self, dialect: Dialect, helpers: dict[str, str], large: bool) -> None:
        super().__init__()
        self._dialect, self._helpers, self._large = dialect, helpers, large
        self.line(f"const int lane = {dialect.lane}, lanes = {dialect.lanes}, block = {dialect.block};")
        self.lane = self.symbol("lane", "int32", varying=True)
        self.lanes = self.symbol("lanes", "int32", varying=False)
        self.block = self.symbol("block", "int32", varying=False)
        # The names that `fresh` has not made for a value, as a function would take them.
        self._declared = {name: f"int {name}" for name in ("lane", "lanes", "block")}

    def in_pieces(self, parameters: Mapping[str, str]) -> str:
        """The body with its long runs of definitions cut into pieces, since compile time grows faster than a
        function's length. Values that a piece shares with other code move into arrays."""
        pieces: list[tuple[bool, list[str]]] = []
        for defines, group in itertools.groupby(self._scopes[0], lambda line: bool(_DEFINITION.match(line))):
            run = list(group)
            if defines:
                pieces += [(len(run) > _PIECE // 4, run[at : at + _PIECE]) for at in range(0, len(run), _PIECE)]
            else:
                pieces += [("\n" in line, [line]) for line in run]
        names = [set(_VALUE.findall("".join(piece))) for _, piece in pieces]
        mentions = collections.Counter(itertools.chain(*names))
        kept = {name for (apart, _), own in zip(pieces, names, strict=True) for name in own if apart}
        counts: collections.Counter[str] = collections.Counter()
        places: dict[str, tuple[str, str]] = {}
        declared = {**parameters, **self._declared}
        body: list[str] = []
        for apart, piece in pieces:
            lines: list[str] = []
            # A piece reads each value once. Reading it again between stores takes a compiler minutes to analyse.
            local: set[str] = set()
            for line in piece:
                if apart:
                    wanted = sorted((places.keys() & _VALUE.findall(line)) - local)
                    lines += [f"const {places[name][0]} {name} = {places[name][1]};" for name in wanted]
                    local.update(_VALUE.findall(line))
                lines.append(line if apart else _VALUE.sub(lambda value: places.get(value[0], ("", value[0]))[1], line))
                if (found := _DEFINITION.match(line)) and found["name"] in kept and mentions[found["name"]] > 1:
                    kind, array = found["type"], f"kept_{found['type'].split()[0]}"
                    places[found["name"]], declared[array] = (kind, f"{array}[{counts[kind]}]"), f"{kind}* {array}"
                    lines.append(f"{array}[{counts[kind]}] = {found['name']};")
                    counts[kind] += 1
            body += [self._apart("\n".join(lines), declared)] if apart else lines
        arrays = [f"  {kind} kept_{kind.split()[0]}[{count}];" for kind, count in counts.items()]
        return "\n".join([*arrays, *body, ""])

    def _apart(self, statements: str, declared: Mapping[str, str]) -> str:
        """A statement that runs these, which are compiled on their own."""
        used = sorted((declared.keys() & _NAME.findall(statements)) - set(_OWN.findall(statements)))
        if self._dialect.has_closures:
            # What is captured is read again after each store. So only shared tiles and inline numbers are.
            passed = [each for each in used if not each.startswith("tile") and "Inline" not in declared[each]]
            head = f"[&]({', '.join(declared[each] for each in passed)}) __attribute__((noinline))"
            return f"{head} {{\n{statements}\n}}({', '.join(passed)});"
        name = f"piece{len(self._helpers)}"
        head = f"{self._dialect.outlined} void {name}({', '.join(declared[each] for each in used)})"
        self._helpers[head] = f"{head} {{\n{statements}\n}}"
        return f"{name}({', '.join(used)});"

    def _literal(self, node: Node) -> str:
        value, kind = node.attr, self._dialect.types[node.dtype]
        if not node.is_float:
            return str(value).lower() if node.dtype != "int64" and value >= 0 else f"(({kind}){int(value)})"
        if not math.isfinite(value):
            return f"(({kind}){'NAN' if math.isnan(value) else 'INFINITY' if value > 0 else '-INFINITY'})"
        text = repr(value) + "f" * (node.dtype == "float32")
        return f"({text})" if text.startswith("-") else text

    def _operation(self, node: Node, args: Sequence[str], lines: list[str]) -> str | None:
        kind = self._dialect.types[node.dtype]
        function = self._dialect.written_out.get((node.op, node.dtype))
        if function and not self._large:
            return self.value(function(*node.args))
        if node.op == "load":
            buffer, lanewise = node.attr
            expression = f"{buffer.name}[{args[0]}{' + lane' * (lanewise and not buffer.is_private)}]"
        elif node.op == "or_library":
            call = f"{self._dialect.library}{node.attr}({', '.join(['{}'] * len(args[2:]))})"
            expression = f"{args[0]} ? {args[1]} : {self._call(node.attr, kind, call, len(args[2:])).format(*args[2:])}"
        elif form := self._dialect.operations.get((node.op, node.dtype)) or _OPERATORS.get(node.op):
            expression = (self._outlined(node, kind, form) if node.op == "div" else form).format(*args, type=kind)
        elif self._large and (function := function or CALLABLE.get(node.op)):
            # It is not the library's, since a logit must have the same bits in a large kernel as in a small one.
            inner, names = _CWriter(self._dialect, self._helpers, large=False), "abc"[: len(args)]
            # It needs no lane's number, and PoCL inlines every function that asks for one.
            inner._scopes[0].clear()
            result = inner.value(function(*(inner.symbol(name, node.dtype, varying=True) for name in names)))
            expression = self._call(f"own_{node.op}", kind, result, len(args), inner.body).format(*args)
        elif node.is_float and node.op in _CALLS:
            form = f"{self._dialect.library}{_CALLS[node.op]}({', '.join(['{}'] * len(args))})"
            expression = (form if node.op in _CHEAP_CALLS else self._outlined(node, kind, form)).format(*args)
        else:
            return None
        name = self.fresh()
        lines.append(f"const {kind} {name} = {expression};")
        return name

    def _outlined(self, node: Node, kind: str, form: str) -> str:
        """In a large program, a costly operation is compiled once, and called."""
        return self._call(node.op, kind, form, len(node.args)) if self._large else form

    def _call(self, op: str, kind: str, form: str, arity: int, body: str = "") -> str:
        """The form of a call of a function that runs `body`, returns `form`, and is not inlined."""
        name, names = f"call_{op}", "abc"[:arity]
        head = f"{self._dialect.outlined} {kind} {name}({', '.join(f'{kind} {arg}' for arg in names)})"
        self._helpers[head] = f"{head} {{ {body}return {form.format(*names)}; }}"
        return f"{name}({', '.join(['{}'] * len(names))})"

    @contextlib.contextmanager
    def loop(self, start: Node, stop: Node, step: Node) -> Iterator[Node]:
        name = self.fresh("k")
        self._declared[name] = f"int {name}"
        head = f"for (int {name} = {self.value(start)}; {name} < {self.value(stop)}; {name} += {self.value(step)}) {{"
        # The template has already unrolled the loops that take longer steps.
        with self.scope([head] if step.equals(1) else ["#pragma unroll 1", head], ["}"]):
            yield self.symbol(name, "int32", varying=False)

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Node], None]]:
        with self.scope(["for (;;) {"], ["}"]):
            yield lambda condition: self.line(f"if (!{self.value(condition)}) break;")

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Join the statements into one entry of their scope, which `in_pieces` does not cut."""
        scope = self._scopes[-1]
        first = len(scope)
        yield
        # Later code may use the definitions that are not in a loop.
        outside = [line for line in scope[first:] if line.startswith("const ")]
        inside = [line for line in scope[first:] if not line.startswith("const ")]
        if len(inside) <= 4 * _PIECE:
            scope[first:] = [*outside, "\n".join(inside)]

    def when(self, condition: Node) -> contextlib.AbstractContextManager[None]:
        return self.scope([f"if ({self.value(condition)}) {{"], ["}"])

    def local(self, dtype: str) -> Local:
        local = Local(self.fresh("s"), dtype)
        self._declare(local.name, f"{self._dialect.types[dtype]} {local.name};")
        return local

    def read(self, local: Local) -> Node:
        name = self.fresh()
        self.line(f"const {self._dialect.types[local.dtype]} {name} = {local.name};")
        return self.symbol(name, local.dtype, varying=True)

    def write(self, local: Local, value: Node) -> None:
        self.line(f"{local.name} = {self.value(value)};")

    def store(self, buffer: Buffer, offset: Node, value: Node, only: Node | None = None) -> None:
        guard, lane = ("", " + lane" * (not buffer.is_private)) if only is None else (f"if ({self.value(only)}) ", "")
        self.line(f"{guard}{buffer.name}[{self.value(offset)}{lane}] = {self.value(value)};")

    def private(self, dtype: str, length: int) -> tuple[Buffer, Node]:
        buffer = Buffer(self.fresh("own"), dtype, is_private=True)
        self._declare(buffer.name, f"{self._dialect.types[dtype]} {buffer.name}[{length}];")
        return buffer, int32(1)

    def shared(self, dtype: str, length: int) -> Buffer:
        buffer = Buffer(self.fresh("tile"), dtype)
        kind = self._dialect.types[dtype]
        self._declare(buffer.name, self._dialect.shared.format(type=kind, name=buffer.name, count=length))
        return buffer

    def _declare(self, name: str, statement: str) -> None:
        self.line(statement)
        self._declared[name] = statement.removesuffix(";")

    def barrier(self) -> None:
        self.line(self._dialect.barrier)
