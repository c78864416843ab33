"""The printer for LLVM IR. A block's lanes are the elements of a vector register."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence

from kernfold._core.codegen.vector_math import CALLABLE, FUNCTIONS
from kernfold._core.codegen.writer import Buffer, Local, Signature, Writer, int32
from kernfold._core.ir.graph import Node

TYPES = {"bool": "i1", "int32": "i32", "uint32": "i32", "int64": "i64", "float32": "float", "float64": "double"}
_SUFFIXES = TYPES | {"float32": "f32", "float64": "f64"}
_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"} | {
    op: f"fcmp {test}" for op, test in (("lt", "olt"), ("le", "ole"), ("eq", "oeq"), ("ne", "une"))
}
_INTEGER_INSTRUCTIONS = (
    {op: op for op in ("add", "sub", "mul", "and", "or")}
    | {f"wrapping_{op}": op for op in ("add", "sub", "mul")}
    | {"quotient": "udiv", "shift_left": "shl", "shift_right": "ashr", "bitwise_and": "and", "bitwise_xor": "xor"}
    | {"truncated_quotient": "sdiv", "remainder": "srem", "bitwise_or": "or"}
    | {op: f"icmp {test}" for op, test in (("lt", "slt"), ("le", "sle"), ("eq", "eq"), ("ne", "ne"))}
)
_UNSIGNED_INSTRUCTIONS = _INTEGER_INSTRUCTIONS | {
    **{"truncated_quotient": "udiv", "remainder": "urem", "shift_right": "lshr", "lt": "icmp ult", "le": "icmp ule"}
}
_INTRINSICS = {op: op for op in ("floor", "ceil", "sqrt", "copysign")} | {
    "abs": "fabs",
    "fma": "fmuladd",
    "exact_fma": "fma",
}
_PURE = "nounwind willreturn memory(none)"

# Without a frame pointer LLVM does not align the stack, and in some processes spilled vectors straddle cache lines.
_ENTRY = """\
define void @{name}(ptr %words, i64 %first, i64 %last) nounwind "frame-pointer"="all" {{
start:
{unpack}  %any = icmp slt i64 %first, %last
  br i1 %any, label %next, label %done
next:
  %at = phi i64 [%first, %start], [%after, %next]
  %block = trunc i64 %at to i32
  call void @{name}_block({arguments}, i32 %block)
  %after = add i64 %at, 1
  %more = icmp slt i64 %after, %last
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""


def source(
    lanes: int,
    signature: Signature,
    stages: Mapping[str, Callable[[Writer], None]],
    large: bool,
    new_writer: Callable[[int, dict[str, str], bool], LlvmWriter] | None = None,
) -> str:
    """A module with a function `(words, first block, last block)` for each stage.

    `words` holds the signature's arguments, 8 bytes each.
    """
    typed = [("ptr", buffer.name) for buffer in (*signature.inputs, *signature.outputs)]
    typed += [("i64", name) for name in signature.sizes]
    unpack = "".join(
        f"  %{name}.word = getelementptr i64, ptr %words, i64 {at}\n  %{name} = load {kind}, ptr %{name}.word\n"
        for at, (kind, name) in enumerate(typed)
    )
    arguments = ", ".join(f"{kind} %{name}" for kind, name in typed)
    helpers: dict[str, str] = {}
    functions = []
    for name, write in stages.items():
        writer = (new_writer or LlvmWriter)(lanes, helpers, large)
        write(writer)
        head = f"define internal void @{name}_block({arguments.replace('ptr', 'ptr noalias')}, i32 %block) nounwind"
        functions += [writer.function(head, "ret void"), _ENTRY.format(name=name, unpack=unpack, arguments=arguments)]
    return "\n".join([*functions, *helpers.values()])


class LlvmWriter(Writer):
    sigil = "%"

    def __init__(self, lanes: int, helpers: dict[str, str], large: bool) -> None:
        super().__init__()
        self._width, self._helpers, self._large = lanes, helpers, large
        self._allocations: list[str] = []
        self.lane = self.symbol(f"<{', '.join(f'i32 {lane}' for lane in range(lanes))}>", "int32", varying=True)
        self.lanes = int32(lanes)
        self.block = self.symbol("%block", "int32", varying=False)

    def function(self, head: str, last: str) -> str:
        return f"{head} {{\n{''.join(self._allocations)}{self.body}  {last}\n}}\n"

    def _type(self, dtype: str, varying: bool = True) -> str:
        return f"<{self._width} x {TYPES[dtype]}>" if varying else TYPES[dtype]

    def _suffix(self, dtype: str, varying: bool = True) -> str:
        return f"v{self._width}" * varying + _SUFFIXES[dtype]

    def _define(self, lines: list[str], instruction: str) -> str:
        name = self.fresh()
        lines.append(f"{name} = {instruction}")
        return name

    def _splat(self, node: Node, text: str, lines: list[str]) -> str:
        if node.axes:
            return text
        kind, scalar = self._type(node.dtype), TYPES[node.dtype]
        if node.op == "const":
            return f"splat ({scalar} {text})"
        first = self._define(lines, f"insertelement {kind} poison, {scalar} {text}, i32 0")
        return self._define(
            lines, f"shufflevector {kind} {first}, {kind} poison, {self._type('int32')} zeroinitializer"
        )

    def _vector(self, node: Node) -> str:
        return f"{self._type(node.dtype)} {self._splat(node, self.value(node), self._scopes[-1])}"

    def _literal(self, node: Node) -> str:
        return f"0x{struct.pack('>d', node.attr).hex()}" if node.is_float else str(node.attr).lower()

    def _operation(self, node: Node, args: Sequence[str], lines: list[str]) -> str | None:
        if node.op == "load":
            return self._load(node, args[0], lines)
        if node.op == "or_library":
            return self._or_library(node, args, lines)
        op, varying, operand = node.op, bool(node.axes), node.args[-1]
        if op in ("frozen", "pinned") or (op == "cast" and TYPES[operand.dtype] == TYPES[node.dtype]):
            return args[0]
        if op == "round_to_float16":
            kind = self._type(node.dtype, varying)
            half = kind.replace(TYPES[node.dtype], "half")
            return self._define(
                lines, f"fpext {half} {self._define(lines, f'fptrunc {kind} {args[0]} to {half}')} to {kind}"
            )
        of_integers = _UNSIGNED_INSTRUCTIONS if operand.dtype == "uint32" else _INTEGER_INSTRUCTIONS
        instructions = _FLOAT_INSTRUCTIONS if operand.is_float else of_integers
        is_call = node.is_float and (op in _INTRINSICS or op in FUNCTIONS or (self._large and op in CALLABLE))
        if not (is_call or op in instructions or op in ("where", "cast", "bitcast", "neg", "not")):
            return None
        if varying:
            args = [self._splat(arg, text, lines) for arg, text in zip(node.args, args, strict=True)]
        typed = [f"{self._type(arg.dtype, varying)} {text}" for arg, text in zip(node.args, args, strict=True)]
        kind = self._type(node.dtype, varying)
        if is_call:
            instruction = f"call {kind} {self._callee(node)}({', '.join(typed)})"
        elif op in instructions:
            # An index that cannot wrap lets a loop step through memory with one pointer.
            is_index = op == "add" and not (varying or node.is_float)
            instruction = f"{instructions[op]}{' nsw' * is_index} {', '.join([typed[0], *args[1:]])}"
        elif op == "where":
            instruction = f"select {', '.join(typed)}"
        elif op == "neg":
            instruction = f"sub {kind} zeroinitializer, {args[0]}"
        elif op == "not":
            instruction = f"icmp eq {typed[0]}, zeroinitializer"
        elif node.dtype == "bool":
            instruction = f"icmp ne {typed[0]}, zeroinitializer"
        else:
            instruction = f"{op if op == 'bitcast' else _conversion(operand.dtype, node.dtype)} {typed[0]} to {kind}"
        return self._define(lines, instruction)

    def _declared(self, name: str, returns: str, parameters: Sequence[str], attributes: str = "") -> str:
        self._helpers[name] = f"declare {returns} {name}({', '.join(parameters)}) {attributes}"
        return name

    def _callee(self, node: Node) -> str:
        varying, arity = bool(node.axes), len(node.args)
        kind, suffix = self._type(node.dtype, varying), self._suffix(node.dtype, varying)
        if node.op in _INTRINSICS:
            return self._declared(f"@llvm.{_INTRINSICS[node.op]}.{suffix}", kind, [kind] * arity)
        name = f"@{node.op}.{suffix}"
        if name not in self._helpers:
            inner = LlvmWriter(self._width, self._helpers, self._large)
            result = inner.value(
                (FUNCTIONS | CALLABLE)[node.op](*(inner.symbol(f"%a{at}", node.dtype, varying) for at in range(arity)))
            )
            inner._become(name, kind, arity, "noinline" if self._large else "alwaysinline", result)
        return name

    def _become(self, name: str, kind: str, arity: int, attributes: str, result: str) -> None:
        """Make what has been written a helper, whose parameters are %a0, %a1 and so on."""
        parameters = ", ".join(f"{kind} %a{at}" for at in range(arity))
        head = f"define internal {kind} {name}({parameters}) {attributes} {_PURE}"
        self._helpers[name] = self.function(head, f"ret {kind} {result}")

    def _library(self, function: str, dtype: str, arity: int, varying: bool) -> str:
        """A function of the C library, or a helper that calls it for one lane after another."""
        kind, scalar, name = self._type(dtype), TYPES[dtype], f"@library.{function}.{self._suffix(dtype)}"
        library = self._declared(f"@{function}{'f' * (scalar == 'float')}", scalar, [scalar] * arity, _PURE)
        if varying and name not in self._helpers:
            inner, result = LlvmWriter(self._width, self._helpers, self._large), "poison"
            lines = inner._scopes[-1]
            for lane in range(self._width):
                args = [inner._define(lines, f"extractelement {kind} %a{at}, i32 {lane}") for at in range(arity)]
                value = inner._define(lines, f"call {scalar} {library}({', '.join(f'{scalar} {arg}' for arg in args)})")
                result = inner._define(lines, f"insertelement {kind} {result}, {scalar} {value}, i32 {lane}")
            inner._become(name, kind, arity, "noinline cold", result)
        return name if varying else library

    def _or_library(self, node: Node, args: Sequence[str], lines: list[str]) -> str:
        """The library is called only if some lane needs it, and the other lanes keep their values."""
        varying = bool(node.axes)
        if varying:
            args = [self._splat(arg, text, lines) for arg, text in zip(node.args, args, strict=True)]
        (ordinary, value, *operands), kind, mask = args, self._type(node.dtype, varying), self._type("bool", varying)
        skips = ordinary
        if varying:
            every_lane = self._declared(f"@llvm.vector.reduce.and.{self._suffix('bool')}", "i1", [mask])
            skips = self._define(lines, f"call i1 {every_lane}({mask} {ordinary})")
        callee, name = self._library(node.attr, node.dtype, len(operands), varying), self.fresh()
        label = name.removeprefix("%")
        lines += [
            f"br label {name}.test",
            f"{label}.test:",
            f'br i1 {skips}, label {name}.done, label {name}.rare, !prof !{{!"branch_weights", i32 9999, i32 1}}',
            f"{label}.rare:",
            f"{name}.called = call {kind} {callee}({', '.join(f'{kind} {operand}' for operand in operands)})",
            f"{name}.mixed = select {mask} {ordinary}, {kind} {value}, {kind} {name}.called",
            f"br label {name}.done",
            f"{label}.done:",
            f"{name} = phi {kind} [{value}, {name}.test], [{name}.mixed, {name}.rare]",
        ]
        return name

    def _address(self, buffer: Buffer, offset: Node, text: str, lines: list[str]) -> str:
        index = self._type(offset.dtype, bool(offset.axes))
        return self._define(lines, f"getelementptr {TYPES[buffer.dtype]}, ptr %{buffer.name}, {index} {text}")

    def _load(self, node: Node, offset: str, lines: list[str]) -> str:
        address = self._address(node.attr[0], node.args[0], offset, lines)
        kind = self._type(node.dtype, bool(node.axes))
        if not node.args[0].axes:
            return self._define(lines, f"load {kind}, ptr {address}, align 4")
        pointers, mask = f"<{self._width} x ptr>", self._type("bool")
        name = f"@llvm.masked.gather.{self._suffix(node.dtype)}.v{self._width}p0"
        gather = self._declared(name, kind, [pointers, "i32", mask, kind])
        return self._define(
            lines, f"call {kind} {gather}({pointers} {address}, i32 4, {mask} splat (i1 true), {kind} poison)"
        )

    def store(self, buffer: Buffer, offset: Node, value: Node, only: Node | None = None) -> None:
        stored = self._vector(value)
        address = self._address(buffer, offset, self.value(offset), self._scopes[-1])
        if only is None:
            self.line(f"store {stored}, ptr {address}, align 4")
            return
        pointers = f"<{self._width} x ptr>"
        name = f"@llvm.masked.scatter.{self._suffix(value.dtype)}.v{self._width}p0"
        scatter = self._declared(name, "void", [self._type(value.dtype), pointers, "i32", self._type("bool")])
        self.line(f"call void {scatter}({stored}, {pointers} {address}, i32 4, {self._vector(only)})")

    @contextlib.contextmanager
    def loop(self, start: Node, stop: Node, step: Node) -> Iterator[Node]:
        k = self.fresh("k")
        label = k.removeprefix("%")
        opening = [
            f"br label {k}.start",
            f"{label}.start:",
            f"br label {k}.test",
            f"{label}.test:",
            f"{k} = phi i32 [{self.value(start)}, {k}.start], [{k}.next, {k}.step]",
            f"{k}.more = icmp slt i32 {k}, {self.value(stop)}",
            f"br i1 {k}.more, label {k}.body, label {k}.done",
            f"{label}.body:",
        ]
        closing = [
            f"br label {k}.step",
            f"{label}.step:",
            f"{k}.next = add nsw i32 {k}, {self.value(step)}",
            f"br label {k}.test",
            f"{label}.done:",
        ]
        with self.scope(opening, closing):
            yield self.symbol(k, "int32", varying=False)

    def _in_any_lane(self, condition: Node) -> str:
        any_lane = self._declared(f"@llvm.vector.reduce.or.{self._suffix('bool')}", "i1", [self._type("bool")])
        return self._define(self._scopes[-1], f"call i1 {any_lane}({self._vector(condition)})")

    @contextlib.contextmanager
    def repeat(self) -> Iterator[Callable[[Node], None]]:
        name = self.fresh("k")
        label = name.removeprefix("%")

        def go_on_while(condition: Node) -> None:
            self.line(f"br i1 {self._in_any_lane(condition)}, label {name}.body, label {name}.done", f"{label}.body:")

        with self.scope([f"br label {name}.test", f"{label}.test:"], [f"br label {name}.test", f"{label}.done:"]):
            yield go_on_while

    def when(self, condition: Node) -> contextlib.AbstractContextManager[None]:
        test = self._in_any_lane(condition)
        label = test.removeprefix("%")
        opening = [f"br i1 {test}, label {test}.then, label {test}.done", f"{label}.then:"]
        return self.scope(opening, [f"br label {test}.done", f"{label}.done:"])

    def local(self, dtype: str) -> Local:
        local = Local(self.fresh("s"), dtype)
        self._allocations.append(f"  {local.name} = alloca {self._type(dtype)}\n")
        return local

    def private(self, dtype: str, length: int) -> tuple[Buffer, Node]:
        name = self.fresh("own")
        self._allocations.append(f"  {name} = alloca [{length} x {self._type(dtype)}]\n")
        return Buffer(name.removeprefix(self.sigil), dtype, is_private=True), self.lanes

    def read(self, local: Local) -> Node:
        name = self._define(self._scopes[-1], f"load {self._type(local.dtype)}, ptr {local.name}")
        return self.symbol(name, local.dtype, varying=True)

    def write(self, local: Local, value: Node) -> None:
        self.line(f"store {self._vector(value)}, ptr {local.name}")


def _conversion(source: str, target: str) -> str:
    is_unsigned = source in ("bool", "uint32")
    if target.startswith("float"):
        widen = "fpext" if target == "float64" else "fptrunc"
        return widen if source.startswith("float") else "uitofp" if is_unsigned else "sitofp"
    if source.startswith("float"):
        return "fptoui" if target == "uint32" else "fptosi"
    return "zext" if is_unsigned else "sext" if target == "int64" else "trunc"
