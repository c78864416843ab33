"""What a CPU kernel needs to work on the rows of arrays in place: any stored dtype, ragged ends, and sums of lanes.

A `Buffer` here may have any dtype in `STORED`. Floats are read as float32, and narrow integers as int32.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from kernfold._core.codegen.llvm import TYPES
from kernfold._core.codegen.simd import SimdWriter
from kernfold._core.codegen.vectors import Component, long
from kernfold._core.codegen.writer import Buffer, Local
from kernfold._core.ir import graph
from kernfold._core.ir.graph import Node

# The type of each dtype in memory.
STORED = (
    dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn", "float8_e5m2"), "i8")
    | dict.fromkeys(("int16", "uint16", "float16", "bfloat16"), "i16")
    | {name: TYPES[name] for name in ("int32", "uint32", "int64", "float32", "float64")}
)
_CACHE_LINE = 64
# The bits of x86's MXCSR that make 0 of subnormal operands and results.
_FLUSH = 0x8040

# Most lookups of a vector read one entry, or adjacent ones up or down, and one load is far quicker than a gather.
_ENTRIES = """\
define internal {vector} {name}(ptr %start, {offsets} %at) alwaysinline nounwind willreturn memory(argmem: read) {{
  %first = extractelement {offsets} %at, i32 0
  %firsts = shufflevector {offsets} %at, {offsets} poison, <{lanes} x i32> zeroinitializer
  %steps = sub {offsets} %at, %firsts
  %address = getelementptr {kind}, ptr %start, {index} %first
  %rising = icmp eq {offsets} %steps, <{rising}>
  %rises = call i1 {every}(<{lanes} x i1> %rising)
  br i1 %rises, label %up, label %test
up:
  %upward = load {vector}, ptr %address, align 1
  ret {vector} %upward
test:
  %falling = icmp eq {offsets} %steps, <{falling}>
  %falls = call i1 {every}(<{lanes} x i1> %falling)
  br i1 %falls, label %down, label %last
down:
  %lowest = getelementptr {kind}, ptr %address, i64 -{last}
  %backward = load {vector}, ptr %lowest, align 1
  %downward = shufflevector {vector} %backward, {vector} poison, <{lanes} x i32> <{reverse}>
  ret {vector} %downward
last:
  %level = icmp eq {offsets} %steps, zeroinitializer
  %stays = call i1 {every}(<{lanes} x i1> %level)
  br i1 %stays, label %same, label %apart
same:
  %one = load <1 x {kind}>, ptr %address, align 1
  %repeated = shufflevector <1 x {kind}> %one, <1 x {kind}> poison, <{lanes} x i32> zeroinitializer
  ret {vector} %repeated
apart:
  %addresses = getelementptr {kind}, ptr %start, {offsets} %at
  %gathered = call {vector} {gather}(<{lanes} x ptr> %addresses, i32 1, <{lanes} x i1> splat (i1 true), {vector} poison)
  ret {vector} %gathered
}}
"""


def entry(buffer: Buffer, start: Node, offset: Node, dtype: str) -> Node:
    """buffer[start + offset], of an array that does not change. `start` has 64 bits, and either may vary by lane."""
    return graph.make("entry", (start, offset), buffer, 1, dtype)


def least(a: graph.Operand, b: graph.Operand) -> Node:
    return graph.apply("minimum", a, b)


def _bytes(dtype: str) -> int:
    kind = STORED[dtype]
    return {"float": 4, "double": 8}.get(kind) or int(kind[1:]) // 8


class RowWriter(SimdWriter):
    def __init__(self, lanes: int, helpers: dict[str, str], large: bool) -> None:
        super().__init__(lanes, helpers, large, {})

    def function(self, head: str, last: str) -> str:
        """A block's function would be optimized twice if it were inlined into the loop over the blocks."""
        return super().function(f"{head} noinline" if "%block" in head else head, last)

    def workspaces(self, *parts: tuple[str, Component]) -> list[Buffer]:
        """Memory for each dtype and length, in one piece, which an allocator keeps at hand for the next block."""
        sizes = [(long(length) * _bytes(dtype) // _CACHE_LINE + 1) * _CACHE_LINE for dtype, length in parts]
        *starts, total = itertools.accumulate(sizes, initial=long(0))
        whole = self.workspace("bool", total)
        return [self.moved(whole, start)._replace(dtype=dtype) for start, (dtype, _) in zip(starts, parts, strict=True)]

    @contextlib.contextmanager
    def scope(self, opening: Sequence[str], closing: Sequence[str]) -> Iterator[None]:
        """A workspace lasts as long as the branch in which it is made."""
        outer, self._freeing = self._freeing, []
        with super().scope(opening, closing):
            yield
            self.line(*self._freeing)
        self._freeing = outer

    def moved(self, buffer: Buffer, offset: Component) -> Buffer:
        """The part of a buffer that starts at this offset."""
        address = f"getelementptr {STORED[buffer.dtype]}, ptr %{buffer.name}, i64 {self.value(long(offset))}"
        return buffer._replace(name=self._emit(address).removeprefix(self.sigil))

    def either(self, condition: Node, first: Buffer, second: Buffer) -> Buffer:
        address = self._emit(f"select i1 {self.value(condition)}, ptr %{first.name}, ptr %{second.name}")
        return first._replace(name=address.removeprefix(self.sigil))

    def row(self, buffer: Buffer, offset: Component, count: Node | None = None) -> Node:
        """buffer[offset + lane] as float32. Lanes from `count` on read nothing, and get 0."""
        vector, address = f"<{self.width} x {STORED[buffer.dtype]}>", self.moved(buffer, offset).name
        instruction = f"load {vector}, ptr %{address}, align 1"
        if count is not None:
            name = f"@llvm.masked.load.{self._stored_suffix(buffer)}.p0"
            self._declared(name, vector, ["ptr", "i32", self._type("bool"), vector])
            mask = self._vector(self.lane < count)
            instruction = f"call {vector} {name}(ptr %{address}, i32 1, {mask}, {vector} zeroinitializer)"
        text, dtype = self._decoded(buffer.dtype, self._emit(instruction), True, self._scopes[-1])
        return graph.cast(self.symbol(text, dtype, varying=True), "float32")

    def store_row(self, buffer: Buffer, offset: Component, value: Node, count: Node | None = None) -> None:
        """Write buffer[offset + lane] in the lanes before `count`. The value has the buffer's dtype."""
        if count is None:
            return self.store(buffer, long(offset), value)
        name = f"@llvm.masked.store.{self._suffix(value.dtype)}.p0"
        self._declared(name, "void", [self._type(value.dtype), "ptr", "i32", self._type("bool")])
        stored, mask = self._vector(value), self._vector(self.lane < count)
        return self.line(f"call void {name}({stored}, ptr %{self.moved(buffer, offset).name}, i32 1, {mask})")

    def ask_for(self, buffer: Buffer, offset: Component) -> None:
        """Prefetch the cache line of an entry, which need not exist."""
        name = self._declared("@llvm.prefetch.p0", "void", ["ptr", "i32", "i32", "i32"])
        self.line(f"call void {name}(ptr %{self.moved(buffer, offset).name}, i32 0, i32 2, i32 1)")

    def holding(self, value: Node) -> Local:
        """A new variable with this value."""
        self.write(local := self.local(value.dtype), value)
        return local

    def update(self, local: Local, op: str, value: Node) -> None:
        self.write(local, graph.apply(op, self.read(local), value))

    def across(self, op: str, value: Node) -> Node:
        """Combine the lanes with a binary primitive, into a scalar."""
        count = self.width if value.axes else 0
        while count := count // 2:
            value = graph.apply(op, value, self._mixed(value, value, [lane ^ count for lane in range(self.width)]))
        return self.first_lane(value)

    def first_lane(self, value: Node) -> Node:
        if not value.axes:
            return value
        return self.symbol(self._emit(f"extractelement {self._vector(value)}, i32 0"), value.dtype, varying=False)

    def sums_of_lanes(self, values: Sequence[Node]) -> Node:
        """A vector whose lane u has the bits of `across("add", values[u])`."""
        lanes = range(self.width)
        while half := len(values) // 2:
            own = [lane + self.width * bool(lane & half) for lane in lanes]
            pairs = zip(values[:half], values[half:], strict=True)
            values = [self._mixed(a, b, own) + self._mixed(a, b, [at ^ half for at in own]) for a, b in pairs]
        return values[0]

    def first_where(self, start: Node, stop: Node, holds: Callable[[Node], Node]) -> Node:
        """The first index at which a scalar condition holds, or `stop`, which is at least `start`."""
        with self.loop(start, stop, graph.const(1, "int32")) as at:
            name = self.value(at)
            self.line(f"br i1 {self.value(holds(at))}, label {name}.done, label {name}.on", f"{name[1:]}.on:")
        return self.symbol(name, "int32", varying=False)

    @contextlib.contextmanager
    def flushing_subnormals(self) -> Iterator[None]:
        """For x86, where one may cost a hundred cycles. XLA's threads flush them anyway, and PyTorch's do not."""
        old, new = self.fresh("s"), self.fresh("s")
        self._allocations += [f"  {name} = alloca i32\n" for name in (old, new)]
        read, write = (self._declared(f"@llvm.x86.sse.{name}", "void", ["ptr"]) for name in ("stmxcsr", "ldmxcsr"))
        self.line(f"call void {read}(ptr {old})")
        flags = self._emit(f"or i32 {self._emit(f'load i32, ptr {old}')}, {_FLUSH}")
        self.line(f"store i32 {flags}, ptr {new}", f"call void {write}(ptr {new})")
        yield
        self.line(f"call void {write}(ptr {old})")

    def _mixed(self, a: Node, b: Node, order: Sequence[int]) -> Node:
        text = self._shuffled(self._type(a.dtype), self.value(a), self.value(b), order)
        return self.symbol(text, a.dtype, varying=True)

    def _stored_suffix(self, buffer: Buffer) -> str:
        return self._suffix(buffer.dtype) if "float32" in buffer.dtype else f"v{self.width}{STORED[buffer.dtype]}"

    def _operation(self, node: Node, args: Sequence[str], lines: list[str]) -> str | None:
        if node.op != "entry":
            return super()._operation(node, args, lines)
        (start, offset), kind = node.args, STORED[node.attr.dtype]
        if start.axes:
            return self.value(entry(node.attr, long(0), start + long(offset), node.dtype))
        address = self._define(lines, f"getelementptr {kind}, ptr %{node.attr.name}, i64 {args[0]}")
        given = f"ptr {address}, {self._type(offset.dtype, bool(offset.axes))} {args[1]}"
        if offset.axes:
            instruction = f"call <{self.width} x {kind}> {self._entries(node.attr, offset.dtype)}({given})"
        else:
            instruction = f"load {kind}, ptr {self._define(lines, f'getelementptr {kind}, {given}')}, align 1"
        return self._decoded(node.attr.dtype, self._define(lines, instruction), bool(node.axes), lines)[0]

    def _entries(self, buffer: Buffer, dtype: str) -> str:
        lanes, index, kind, suffix = self.width, TYPES[dtype], STORED[buffer.dtype], self._stored_suffix(buffer)
        name, vector, mask = f"@entries.{suffix}.{index}", f"<{lanes} x {kind}>", self._type("bool")
        gather = f"@llvm.masked.gather.{suffix}.v{lanes}p0"
        self._helpers[name] = _ENTRIES.format(
            **{"name": name, "lanes": lanes, "last": lanes - 1, "index": index, "kind": kind, "vector": vector},
            offsets=self._type(dtype),
            rising=", ".join(f"{index} {lane}" for lane in range(lanes)),
            falling=", ".join(f"{index} {-lane}" for lane in range(lanes)),
            reverse=", ".join(f"i32 {lane}" for lane in reversed(range(lanes))),
            every=self._declared(f"@llvm.vector.reduce.and.{self._suffix('bool')}", "i1", [mask]),
            gather=self._declared(gather, vector, [f"<{lanes} x ptr>", "i32", mask, vector]),
        )
        return name

    def _decoded(self, dtype: str, bits: str, varying: bool, lines: list[str]) -> tuple[str, str]:
        """The value of stored bits, and its dtype."""

        def typed(kind: str) -> str:
            return f"<{self.width} x {kind}>" if varying else kind

        def converted(instruction: str, source: str, text: str, target: str) -> str:
            return self._define(lines, f"{instruction} {typed(source)} {text} to {typed(target)}")

        def with_number(instruction: str, kind: str, text: str, number: float) -> str:
            constant = f"splat ({kind} {number})" if varying else number
            return self._define(lines, f"{instruction} {typed(kind)} {text}, {constant}")

        if dtype == "bool":
            return with_number("icmp ne", "i8", bits, 0), dtype
        if dtype in TYPES:
            return bits, dtype
        if "int" in dtype:
            return converted("zext" if dtype[0] == "u" else "sext", STORED[dtype], bits, "i32"), "int32"
        if dtype == "bfloat16":
            word = with_number("shl", "i32", converted("zext", "i16", bits, "i32"), 16)
            return converted("bitcast", "i32", word, "float"), "float32"
        if dtype != "float16":
            bits = with_number("shl", "i16", converted("sext", "i8", bits, "i16"), 8 if "e5m2" in dtype else 7)
        if "e4m3" in dtype:
            # The sign has filled the exponent's first bit too. Only NaN, with all ones below, carries into that bit.
            flipped = with_number("and", "i16", with_number("add", "i16", bits, 0x80), 0x4000)
            bits = self._define(lines, f"xor {typed('i16')} {bits}, {flipped}")
        value = converted("fpext", "half", converted("bitcast", "i16", bits, "half"), "float")
        return with_number("fmul", "float", value, 256.0) if "e4m3" in dtype else value, "float32"
