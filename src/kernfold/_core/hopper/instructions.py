"""The Hopper instructions that Pallas lacks, each beside the plain code that the interpreter runs in its place.

A matrix in shared memory is cut into chunks of 128 bytes a row, as (chunks, rows, columns of a chunk). TMA fills
such a chunk from any number of rows and columns, so no operand is padded. Pallas's own wgmma cannot read it.

A `TILED` matrix is (rows, columns) instead, and keeps the chunks of each 8 rows together. One copy fills whole rows.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, math, vector

Ref = Any
TILE, SCALAR = plgpu.Layout.WGMMA, plgpu.Layout.WG_SPLAT(())
SWIZZLE = (plgpu.SwizzleTransform(128),)
TILED = (plgpu.TilingTransform((8, 64)), *SWIZZLE)
# The rows of one wgmma, and the 16-bit columns of a chunk.
ROWS = CHUNK = 64
# In a descriptor's upper word, this says that rows are swizzled in 128 bytes.
_SWIZZLED = 1 << 30
_NO_WRAP = arith.IntegerOverflowFlags.nsw
_KINDS = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3"}
# Mosaic uses the lowest named barriers.
_FIRST_TURN = 8
# From JAX 0.12 on, a kernel must say that it only reads an input.
_READ_ONLY = plgpu.RefType(**{"write": False} if hasattr(plgpu.RefType, "write") else {})


class View(NamedTuple):
    """A block of a matrix in shared memory. `column` is at the start of a chunk."""

    matrix: Ref
    row: int | Array
    rows: int
    column: int | Array
    columns: int
    transposed: bool = False

    @property
    def T(self) -> View:  # noqa: N802
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    @property
    def is_tiled(self) -> bool:
        return len(self.matrix.shape) == 2

    @property
    def kind(self) -> Any:
        return plgpu.RefType(TILED if self.is_tiled else SWIZZLE)

    @property
    def chunk_width(self) -> int:
        return CHUNK if self.is_tiled else self.matrix.shape[-1]

    @property
    def strides(self) -> tuple[int, int]:
        """The distances between groups of 8 rows and between chunks, in units of 16 bytes."""
        return (self.matrix.shape[1], 64) if self.is_tiled else (64, self.matrix.shape[1] * 8)

    def chunks(self) -> list[Ref]:
        width, rows = self.chunk_width, pl.ds(self.row, self.rows)
        column = self.column if isinstance(self.column, int) else pl.multiple_of(self.column, width)
        if self.is_tiled:
            return [self.matrix.at[rows, pl.ds(column + at, width)] for at in range(0, self.columns, width)]
        return [self.matrix.at[column // width + at, rows] for at in range(-(-self.columns // width))]


def as_tile(value: Array, shape: Sequence[int]) -> Array:
    return plgpu.layout_cast(jnp.broadcast_to(value, shape), TILE)


def for_rows(value: float | Array) -> Array:
    return plgpu.layout_cast(jnp.full((ROWS,), value, "float32"), TILE.reduce(1))


def _inline(function: Callable[..., Any], args: Sequence[tuple[Any, Any]], results: Sequence[Array] = ()) -> Any:
    """Call Mosaic itself on (value, layout or reference type) pairs. `results` are arrays to imitate."""
    types = [plgpu.ShapeDtypeStruct(each.shape, each.dtype, TILE) for each in results]
    call = plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=types)
    return call(lambda _, *values: function(*values) or [])(*(value for value, _ in args))


def _words(array: Any) -> list[Any]:
    """List a thread's registers, in the order in which wgmma names them."""
    if utils.bitwidth(array.mlir_dtype) == 16:
        return [utils.bitcast(pair, ir.IntegerType.get_signless(32)) for pair in array.registers.flat]
    return [vector.extract(pair, [], [at]) for pair in array.registers.flat for at in range(2)]


def _in_eights(array: Any) -> Any:
    """Of every eight columns, a thread has two neighbours in each of two rows."""
    return np.reshape(_words(array), (-1, 2, 2))


def _from_words(words: Sequence[Any], shape: Sequence[int], is_signed: bool | None = None) -> Any:
    pairs = np.reshape(words, (-1, 2)).tolist()
    vectors = [vector.from_elements(ir.VectorType.get((2,), pair[0].type), pair) for pair in pairs]
    return _from_registers(vectors, shape, is_signed)


def _from_registers(vectors: Sequence[Any], shape: Sequence[int], is_signed: bool | None = None) -> Any:
    registers, layout = np.empty(len(vectors), object), TILE.to_mgpu()
    registers[:] = vectors
    return mgpu.FragmentedArray(
        _registers=registers.reshape(layout.registers_shape(shape)), _layout=layout, _is_signed=is_signed
    )


def _assembly(text: str, count: int, updated: Sequence[Any], inputs: Sequence[Any] = ()) -> list[Any]:
    """Emit PTX that writes `count` floats, which start from `updated` if it is given, and reads 32-bit integers."""
    f32 = ir.F32Type.get()
    constraints = ",".join(["=f"] * count + ["r"] * len(inputs) + list(map(str, range(len(updated)))))
    results = llvm.inline_asm(
        llvm.StructType.get_literal([f32] * count), [*inputs, *updated], text, constraints, has_side_effects=True
    )
    return [llvm.extractvalue(f32, results, [at]) for at in range(count)]


def _address(view: View, matrix: Any, row: Any, column: Any) -> Any:
    """Compute a descriptor's lower word: the block's address and the distance between chunks, in units of 16 bytes."""
    i32, (group, chunk) = ir.IntegerType.get_signless(32), view.strides
    start = mgpu.FragmentedArray.splat(llvm.ptrtoint(i32, utils.memref_ptr(matrix)), (), is_signed=True)
    ahead = row * (group // 8) + (column >> view.chunk_width.bit_length() - 1) * chunk
    return (((start & 0x3FFFF) >> 4) + ahead + (chunk << 16)).registers.item()


def _condition(text: str, operands: Callable[..., Any], args: Sequence[tuple[Any, Any]]) -> Array:
    """Run PTX that sets the predicate p alike in a whole warp. `operands` makes $1, $2, ... from `args`."""
    text = "{ .reg .pred p; " + text + " selp.u32 $0, 1, 0, p; }"

    def run(_: Any, *values: Any) -> Any:
        i32 = ir.IntegerType.get_signless(32)
        found = utils.inline_ptx(text, *operands(*values), result_types=i32, has_side_effects=True, convergent=True)
        return mgpu.FragmentedArray.splat(found, (), is_signed=True)

    flag = plgpu.ShapeDtypeStruct((), jnp.dtype("int32"), SCALAR)
    return plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=flag)(run)(*(x for x, _ in args)) != 0


def _in_groups(chunk: Any) -> Any:
    """A warpgroup's rows of a chunk, in groups of 8."""
    shape = chunk.type.shape
    return chunk if len(shape) == 4 else mgpu.memref_reshape(chunk, (ROWS // 8, 1, 8, shape[1]))


class Hopper:
    def __init__(self, interpreted: bool) -> None:
        self.interpreted = interpreted

    def wgmma(self, a: View | Array, b: View, total: Array | None = None) -> Array:
        """Start total + a @ b on the tensor cores. Nothing may read the result before `wait` has returned it."""
        zeros = jnp.zeros((ROWS, b.shape[1]), "float32")
        if self.interpreted:
            left, right = (_read(each) if isinstance(each, View) else each for each in (a, b))
            return jnp.dot(left.astype("float32"), right.astype("float32")) + (zeros if total is None else total)
        views = [each for each in (b, a) if isinstance(each, View)]
        count, kind, size = b.shape[1] // 2, _KINDS[b.matrix.dtype.name], b.matrix.dtype.itemsize
        # B's depth runs along its rows and A's along its columns, unless they are transposed.
        along_rows = [not b.transposed, *(view.transposed for view in views[1:])]
        assert size == 2 or not any(along_rows), "The tensor cores transpose only 16-bit operands."
        transposes = along_rows[::-1] if size == 2 else []

        def step(depth: int) -> str:
            """`depth` counts 16-bit words."""
            moves = []
            for at, view in enumerate(views):
                group, chunk = view.strides
                ahead = depth // 8 * group if along_rows[at] else depth // CHUNK * chunk + depth % CHUNK // 8
                moves.append(f"add.s32 low, ${count + at}, {ahead}; mov.b64 d{at}, {{low, {group | _SWIZZLED}}};")
            left = "d1" if len(views) == 2 else _list(range(count + 1 + depth // 4, count + 5 + depth // 4))
            flags = ", ".join(str(int(flag)) for flag in (depth > 0 or total is not None, 1, 1, *transposes))
            shape = f"m64n{b.shape[1]}k{32 // size}.f32.{kind}.{kind}"
            return f"{' '.join(moves)} wgmma.mma_async.sync.aligned.{shape} {_list(range(count))}, {left}, d0, {flags};"

        steps = "\n".join(map(step, range(0, b.shape[0] * size // 2, 16)))
        text = "{ .reg .b32 low; .reg .b64 d0, d1; wgmma.fence.sync.aligned;\n"
        text += steps + "\nwgmma.commit_group.sync.aligned; }"

        def issue(*values: Any) -> Any:
            inputs = [_address(view, *values[3 * at : 3 * at + 3]) for at, view in enumerate(views)]
            inputs += _words(values[3]) if len(views) == 1 else []
            updated = [] if total is None else _words(values[-1])
            return [_from_words(_assembly(text, count, updated, inputs), zeros.shape)]

        args: list[tuple[Any, Any]] = []
        for view in views:
            args += [(view.matrix, view.kind)] + [(jnp.int32(at), SCALAR) for at in (view.row, view.column)]
        args += [(each, TILE) for each in (a, total) if each is not None and not isinstance(each, View)]
        return _inline(issue, args, [zeros])[0]

    def wait(self, result: Array, later: int = 0) -> Array:
        """Wait for a wgmma, after which `later` more have been started."""
        return self._pass_through(f"wgmma.wait_group.sync.aligned {later};", result)

    def compute_now(self, value: Array) -> Array:
        """Keep the work behind `value` ahead of the next wait, where it overlaps a wgmma."""
        # ptxas moves a wait up as far as the last branch, so here is one that is never taken.
        test = "mov.u32 id, %smid; setp.eq.s32 never, id, -1;"
        return self._pass_through(f"{{ .reg .pred never; .reg .b32 id; again: {test} @never bra.uni again; }}", value)

    def pin(self, value: Array) -> Array:
        """Keep the work behind `value` ahead of a following `compute_now`."""
        return self._pass_through("", value)

    def _pass_through(self, text: str, value: Array) -> Array:
        def through(array: Any) -> Any:
            return [_from_words(_assembly(text, value.shape[1] // 2, _words(array)), value.shape)]

        return value if self.interpreted else _inline(through, [(value, TILE)], [value])[0]

    def rarely(self, name: str, tile: Array, of_rows: Array) -> Array:
        """Apply `mul` or `sub` with a number for each row. A warp skips it if its numbers would change nothing."""
        operand = plgpu.layout_cast(lax.broadcast_in_dim(of_rows, (ROWS, 8), [0]), TILE)
        if self.interpreted:
            return getattr(lax, name)(tile, operand[:, :1])
        count, neutral = tile.shape[1] // 2, float(name == "mul")
        text = (
            f"{{ .reg .pred p; setp.neu.f32 p, ${count}, {neutral}; setp.neu.or.f32 p, ${count + 1}, {neutral}, p; "
            "vote.sync.any.pred p, p, 0xffffffff; @!p bra.uni done; "
            + " ".join(f"{name}.rn.f32 ${at}, ${at}, ${count + at // 2 % 2};" for at in range(count))
            + " done: }"
        )

        def update(array: Any, numbers: Any) -> Any:
            inputs = [arith.bitcast(ir.IntegerType.get_signless(32), word) for word in _words(numbers)[::2]]
            return [_from_words(_assembly(text, count, _words(array), inputs), tile.shape)]

        return _inline(update, [(tile, TILE), (operand, TILE)], [tile])[0]

    def load(self, view: View) -> Array:
        """Read a warpgroup's rows into registers, from where a wgmma takes them without using shared memory again."""
        if self.interpreted:
            return _read(view)

        def read(chunk: Any) -> Any:
            return [mgpu.FragmentedArray.load_tiled(_in_groups(chunk), swizzle=128, layout=TILE.to_mgpu())]

        like = jnp.zeros((ROWS, view.chunk_width), view.matrix.dtype)
        parts = [_inline(read, [(chunk, view.kind)], [like])[0] for chunk in view.chunks()]
        return jnp.concatenate(parts, 1)[:, : view.columns]

    def to_fp8(self, tile: Array) -> Array:
        """Round the left operand of a wgmma. Its columns come `in_fp8_order`, and on a GPU two to a 16-bit word."""
        if self.interpreted:
            return in_fp8_order(tile).astype("float8_e4m3fn")
        text = "{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, $2, $1; cvt.rn.satfinite.e4m3x2.f32 b, $4, $3; "
        like = jnp.zeros((ROWS, tile.shape[1] // 2), "bfloat16")

        def pack(array: Any) -> Any:
            i32, pair = ir.IntegerType.get_signless(32), ir.VectorType.get((2,), ir.BF16Type.get())
            fours = _in_eights(array).reshape(-1, 2, 2, 2).swapaxes(1, 2).reshape(-1, 4)
            words = (llvm.inline_asm(i32, list(four), text + "mov.b32 $0, {a, b}; }", "=r,f,f,f,f") for four in fours)
            return [_from_registers([utils.bitcast(word, pair) for word in words], like.shape)]

        return _inline(pack, [(tile, TILE)], [like])[0]

    def row_max(self, tile: Array, floor: Array) -> Array:
        """Return each row's greatest entry, or its floor. NaN may be passed over."""
        if self.interpreted:
            return jnp.maximum(tile.max(1), floor)

        def chains(operation: str) -> str:
            """Each of a thread's two rows has two chains."""
            owners = (at // 2 % 2 * 2 + at // 4 % 2 for at in range(tile.shape[1] // 2))
            return " ".join(f"{operation} ${own}, ${own}, ${4 + at};" for at, own in enumerate(owners))

        # Floats that are not negative compare as integers do, and one instruction takes three of those.
        text = (
            "{ .reg .pred p; .reg .b32 signs; or.b32 signs, $0, $2; setp.lt.s32 p, signs, 0; "
            f"vote.sync.any.pred p, p, 0xffffffff; @p bra.uni floats; {chains('max.s32')} bra.uni done; "
            f"floats: {chains('max.f32')} done: }}"
        )

        def reduce(array: Any, floors: Any) -> Any:
            i32, f32 = ir.IntegerType.get_signless(32), ir.F32Type.get()
            given = [arith.bitcast(i32, word) for word in (*_words(array), *_words(floors))]
            constraints = ",".join(["=&r"] * 4 + ["r"] * (len(given) - 4) + list("0123"))
            found = llvm.inline_asm(
                llvm.StructType.get_literal([i32] * 4), given, text, constraints, has_side_effects=True
            )
            return [
                _from_words([arith.bitcast(f32, llvm.extractvalue(i32, found, [at])) for at in range(4)], (ROWS, 8))
            ]

        floors = spread(floor, 0, (ROWS, 8))
        return _inline(reduce, [(tile, TILE), (floors, TILE)], [floors])[0].max(1)

    def thread_sums(self, tile: Array) -> Array:
        """Add up a tile's groups of 8 columns, which needs no shuffle."""
        if self.interpreted:
            return tile.reshape(ROWS, -1, 8).sum(1)

        def add(array: Any) -> Any:
            chains = _in_eights(array).reshape(-1, 4).T
            return [_from_words([functools.reduce(arith.addf, chain) for chain in chains], (ROWS, 8))]

        return _inline(add, [(tile, TILE)], [jnp.zeros((ROWS, 8), "float32")])[0]

    def store(self, value: Array, view: View) -> None:
        width = view.chunk_width
        if overhang := -value.shape[1] % width:
            value = jnp.concatenate([value, as_tile(jnp.zeros((), value.dtype), (ROWS, overhang))], 1)

        def write(part: Any, chunk: Any) -> None:
            part.store_tiled(_in_groups(chunk), swizzle=128)

        for at, chunk in enumerate(view.chunks()):
            part = value[:, at * width : (at + 1) * width].astype(view.matrix.dtype)
            if self.interpreted:
                chunk[...] = part
            else:
                _inline(write, [(part, TILE), (chunk, view.kind)])

    def load_vector(self, source: Ref) -> Array:
        """Read a number for each row."""
        return source[...] if self.interpreted else plgpu.load(source, layout=TILE.reduce(1), optimized=False)

    def store_vector(self, target: Ref, first: Array, count: Array, of_rows: Array) -> None:
        """Write the numbers of the first `count` rows, a multiple of 8, to a vector in global memory."""
        if self.interpreted:
            for at in range(0, ROWS, 8):
                pl.when(at < count)(functools.partial(target.__setitem__, pl.ds(first + at, 8), of_rows[at : at + 8]))
            return

        def write(array: Any, end: Any, rows: Any, values: Any) -> None:
            text = "{ .reg .pred p; setp.lt.s32 p, $2, $3; @p st.f32 [$0], $1; }"
            for row, value in zip(_words(rows)[::2], _words(values)[::2], strict=True):
                pointer = utils.getelementptr(utils.memref_ptr(array), [row], value.type)
                utils.inline_ptx(text, pointer, value, row, end.registers.item())

        tiles = self.indices(0, first, (ROWS, 8)), spread(of_rows, 0, (ROWS, 8))
        _inline(write, [(target, plgpu.RefType()), (first + count, SCALAR), *((x, TILE) for x in tiles)])

    def any_above(self, tile: Array, of_rows: Array) -> Array:
        """Whether an entry is NaN or above its row's number. Each warp answers for its own rows."""
        limits = spread(of_rows, 0, (ROWS, 8))
        if self.interpreted:
            return ~(tile <= limits[:, :1]).all()

        def operands(array: Any, numbers: Any) -> list[Any]:
            chains = [functools.reduce(arith.maximumf, chain) for chain in _in_eights(array).reshape(-1, 4).T]
            return [arith.maximumf(*chains[:2]), arith.maximumf(*chains[2:]), *_words(numbers)[::2]]

        text = "setp.gtu.f32 p, $1, $3; setp.gtu.or.f32 p, $2, $4, p; vote.sync.any.pred p, p, 0xffffffff;"
        return _condition(text, operands, [(tile, TILE), (limits, TILE)])

    def clear_unless_finite(self, views: Sequence[View], tile: Array) -> Array:
        """Unless the tile's first row is finite, put 0 in place of what is not finite in tiled views from (0, 0).

        Return whether there was any. The warpgroup's threads wait for each other before they write.
        """
        if self.interpreted:
            values = list(map(_read, views))
            are_cleared = ~jnp.isfinite(jnp.stack(values)) & ~jnp.isfinite(tile[0]).all()
            for view, each, is_cleared in zip(views, values, are_cleared, strict=True):
                self.store(jnp.where(is_cleared, 0, each), view)
            return are_cleared.any()
        dtype = views[0].matrix.dtype
        kind, infinity = _KINDS[dtype.name] + "x2", np.full(2, np.inf, dtype).view("u4").item()
        clear = "abs.{0} mask, x{1}; set.lt.u32.{0} mask, mask, top; and.b32 x{1}, x{1}, mask; and.b32 all, all, mask;"
        loops = (
            f"""{{ mov.b32 row, ${4 + number};
            rows: .pragma "nounroll"; mad.lo.u32 at, $2, 16, row;
            words: .pragma "nounroll"; sub.u32 mask, at, row; setp.ge.u32 p, mask, {16 * view.columns}; @p bra next;
            ld.shared.v4.b32 {{x0, x1, x2, x3}}, [at];
            {" ".join(clear.format(kind, at) for at in range(4))} st.shared.v4.b32 [at], {{x0, x1, x2, x3}};
            add.u32 at, at, 2048; bra words;
            next: add.u32 row, row, {16 * view.strides[0]}; sub.u32 mask, row, ${4 + number};
            setp.lt.u32 p, mask, {2 * view.rows * view.strides[0]}; @p bra rows; }}"""
            for number, view in enumerate(views)
        )
        text = f""".reg .b32 at, row, mask, all, top, x<4>;
            testp.finite.f32 p, $1; setp.lt.and.u32 p, $2, 4, !p; bar.red.or.pred p, $3, 128, p; @!p bra.uni done;
            mov.b32 all, -1; mov.b32 top, {infinity}; {" ".join(loops)}
            setp.ne.u32 p, all, -1; bar.red.or.pred p, $3, 128, p; done:"""

        def operands(array: Any, *matrices: Any) -> list[Any]:
            i32 = ir.IntegerType.get_signless(32)
            thread, barrier = arith.andi(mgpu.thread_idx(), mgpu.c(127, i32)), utils.warpgroup_barrier_idx(sync=False)
            starts = (llvm.ptrtoint(i32, utils.memref_ptr(each)) for each in matrices)
            return [_sum_of_products(_in_eights(array)[:, 0]), thread, barrier, *starts]

        return _condition(text, operands, [(tile, TILE), *((view.matrix, view.kind) for view in views)])

    def fence(self) -> None:
        """Let wgmma and TMA see each thread's stores, once it has arrived at a barrier."""
        if self.interpreted:
            plgpu.commit_smem()
        else:
            _inline(lambda: utils.inline_ptx("fence.proxy.async.shared::cta;"), [])

    def sync_warps(self) -> None:
        if not self.interpreted:
            _inline(utils.warpgroup_barrier, [])

    def store_rows(self, tile: Array, target: Ref, row: Array, head: Array, count: Array) -> None:
        """Write up to `count` rows to (1, tokens, heads, width). TMA would write the others too."""
        width, tile = target.shape[3], tile.astype(target.dtype)
        if self.interpreted:

            def write_part(size: int) -> None:
                first = count & -2 * size
                target[0, pl.ds(row + first, size), head] = lax.dynamic_slice_in_dim(tile[:, :width], first, size)

            count = jnp.clip(count, 0, ROWS)
            for size in (2**power for power in range(ROWS.bit_length())):
                pl.when(count & size != 0)(functools.partial(write_part, size))
            return
        own, stride = self.indices(0, jnp.int32(0), (ROWS, 8)), target.shape[2] * width
        across = self.indices(1, jnp.int32(0), (ROWS, 8))
        text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.b32 [$0+%d], $2; }"

        def write(first: Any, array: Any, offsets: Any, wanted: Any) -> None:
            # A word is a pair of 16-bit columns, or the first column of 32 bits.
            words = np.reshape(_words(array), (tile.shape[1] // 8, 2, -1))[: -(-width // 8), :, 0]
            for half in range(2):
                offset, is_wanted = (_in_eights(each)[0, half, 0] for each in (offsets, wanted))
                pointer = utils.getelementptr(utils.memref_ptr(first), [offset], array.mlir_dtype)
                for at, word in enumerate(words[:, half]):
                    utils.inline_ptx(text % (16 * at), pointer, is_wanted, word, has_side_effects=True)

        wanted = ((own < count) & (across < width)).astype("int32")
        given = [(each, TILE) for each in (tile, own * stride + across, wanted)]
        _inline(write, [(target.at[0, row, head], plgpu.RefType()), *given])

    def tma_add(self, source: Ref, target: Ref) -> None:
        """Start adding a chunk in shared memory to global memory, atomically."""
        if self.interpreted:
            source[...] += target[...]
            plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(source, target, reduction_op=None if self.interpreted else "add")

    def store_transposed(self, value: Array, view: View) -> None:
        """The view has 64 columns, and a row for each column of the value."""
        value, width = value.astype(view.matrix.dtype), view.matrix.shape[-1]
        if self.interpreted:
            for at, chunk in enumerate(view.chunks()):
                chunk[...] = value[at * width : (at + 1) * width].T
            return

        def write_halves(array: Any, chunk: Any) -> None:
            # Each lane gives the address of one row of four matrices of 8 × 8.
            thread, words = _thread(), _words(array)
            unit = ((thread >> 5) * 2 + (thread >> 3 & 1)) ^ thread & 7
            start = _shared(chunk) + ((thread >> 4 & 1) * 8 + (thread & 7)) * 128 + unit * 16
            for at in range(0, len(words), 4):
                text = f"stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [$0 + {at * 512}], {{$1, $2, $3, $4}};"
                utils.inline_ptx(text, start.registers.item(), *words[at : at + 4])

        def write_floats(array: Any, chunk: Any, _: Any) -> None:
            # A chunk holds the rows of two warps. Its units of 16 bytes are swizzled by the row.
            thread = _thread()
            unit = ((thread >> 5 & 1) * 4 + (thread >> 4 & 1)) ^ (thread & 3) * 2
            row = (thread >> 6) * view.matrix.shape[1] + (thread & 3) * 2
            start = _opaque(_shared(chunk) + row * 128 + unit * 16 + (thread >> 2 & 3) * 4)
            for (eight, half, second), word in np.ndenumerate(_in_eights(array)):
                address = (start ^ (2 * half + second) * 16).registers.item()
                utils.inline_ptx(f"st.shared.f32 [$0 + {(eight * 8 + second) * 128}], $1;", address, word)

        chunks = [(chunk, plgpu.RefType(SWIZZLE)) for chunk in view.chunks()]
        _inline(write_halves if width == CHUNK else write_floats, [(value, TILE), *chunks])

    def peek(self, numbers: Ref) -> Array:
        """Start reading up to 128 floats of shared memory for `rarely_subtract`. Each lane joins the bits of four."""
        if self.interpreted:
            return jnp.int32(0)
        text = "{ .reg .b32 a, b, c, d; ld.shared.v4.b32 {a, b, c, d}, [$1]; "
        text += "lop3.b32 a, a, b, c, 254; or.b32 $0, a, d; }"

        @plgpu.inline_mgpu(arg_types=[plgpu.RefType()], return_type=plgpu.ShapeDtypeStruct((), "int32", SCALAR))
        def read(_: Any, source: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            start = _shared(source) + (_thread() & 31).min(mgpu.c(numbers.shape[0] // 4 - 1, i32)) * 16
            bits = utils.inline_ptx(text, start.registers.item(), result_types=i32, has_side_effects=True)
            return mgpu.FragmentedArray.splat(bits, (), is_signed=True)

        return read(numbers)

    def rarely_subtract(self, tile: Array, numbers: Ref, peeked: Array) -> Array:
        """Subtract a number in shared memory from each column, unless they are all 0."""
        if self.interpreted:
            return tile - numbers[...]
        count = tile.shape[1] // 2
        text = f"{{ .reg .pred p; .reg .f32 n0, n1; setp.ne.s32 p, ${count}, 0; vote.sync.any.pred p, p, 0xffffffff; "
        text += "@!p bra.uni done; "
        for at in range(count):
            text += f"ld.shared.v2.f32 {{n0, n1}}, [${count + 1} + {8 * at}]; " * (at % 4 == 0)
            text += f"sub.rn.f32 ${at}, ${at}, n{at % 2}; "

        def update(array: Any, source: Any, bits: Any) -> Any:
            inputs = [each.registers.item() for each in (bits, _shared(source) + (_thread() & 3) * 8)]
            return [_from_words(_assembly(text + "done: }", count, _words(array), inputs), tile.shape)]

        return _inline(update, [(tile, TILE), (numbers, plgpu.RefType()), (peeked, SCALAR)], [tile])[0]

    def indices(self, axis: int, start: Array, shape: Sequence[int]) -> Array:
        """Count start, start + 1, ... along one axis of a tile."""
        if self.interpreted:
            return lax.broadcasted_iota("int32", shape, axis) + start

        def count(first: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True)
            own = (thread & 3) * 2 if axis else (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
            # If the compiler saw the thread's part, it would keep each of its sums in a register throughout.
            base = utils.inline_ptx(
                "mov.b32 $0, $1;", (own + first).registers.item(), result_types=i32, has_side_effects=True
            )
            steps = (at // 4 * 8 + at % 2 if axis else at % 4 // 2 * 8 for at in range(shape[1] // 2))
            # Without wrapping, a step becomes the constant part of an address.
            words = [arith.addi(base, mgpu.c(step, i32), overflow_flags=_NO_WRAP) for step in steps]
            return [_from_words(words, shape, is_signed=True)]

        return _inline(count, [(jnp.int32(start), SCALAR)], [jnp.zeros(shape, "int32")])[0]

    def repeat_diagonals(self, value: Array) -> Array:
        """Rebuild a tile that is constant along its diagonals from half of its entries, so the rest are dead code."""
        if self.interpreted:
            return value.at[8:, 8:].set(value[:-8, :-8])

        def repeat(array: Any) -> Any:
            words = _in_eights(array)
            words[1:, 1] = words[:-1, 0]
            return [_from_words(words.ravel().tolist(), value.shape, array.is_signed)]

        return _inline(repeat, [(value, TILE)], [value])[0]

    def math(self, name: str, shape: Sequence[int], *args: Array) -> Array:
        """Apply a function of jax.lax to each element. exp2 and tanh are the hardware's approximations."""
        args = tuple(as_tile(arg, shape) for arg in args)
        if self.interpreted:
            return getattr(lax, name)(*args)

        def compute(first: Any, *rest: Any) -> Any:
            if name in ("exp2", "tanh"):
                return [getattr(first, name)(approx=True)]
            return [first._pointwise(getattr(math, "powf" if name == "pow" else name), *rest)]

        return _inline(compute, [(arg, TILE) for arg in args], args[:1])[0]

    def gather(self, table: Ref, batch_head: Array, offsets: Array, dtype: str) -> Array:
        """Load table[batch_head, offsets], widened to `dtype`."""
        if self.interpreted:
            return table[batch_head][offsets].astype(dtype)
        widen = {"f": arith.extf, "V": arith.extf, "i": arith.extsi, "u": arith.extui}[table.dtype.kind]

        def read(row: Any, places: Any) -> Any:
            def one(offset: Any, _: Any) -> Any:
                stored = row.type.element_type
                value = llvm.load(stored, utils.getelementptr(utils.memref_ptr(row), [offset], stored), invariant=True)
                return value if table.dtype.itemsize == 4 else widen(utils.dtype_to_ir_type(dtype), value)

            return [places.foreach(one, create_array=True, is_signed=utils.is_signed(jnp.dtype(dtype)))]

        return _inline(read, [(table.at[batch_head], _READ_ONLY), (offsets, TILE)], [offsets.astype(dtype)])[0]

    def load_bits(self, words: Ref, start: Array, shape: Sequence[int]) -> Array:
        """Load a tile of booleans from the rows of `words` that begin at `start`.

        A row has four words for every 128 columns, one for each thread that shares it. So column 8 g + 2 t + e is bit
        2 g + e of word t.
        """
        if self.interpreted:
            at = jnp.arange(shape[1], dtype="int32")
            own = words[pl.ds(start, ROWS)][:, at // 128 * 4 + at // 2 % 4]
            return own >> (at % 128 // 8 * 2 + at % 2) & 1 != 0
        length = words.shape[1]

        def read(rows: Any, first: Any) -> Any:
            i32 = ir.IntegerType.get_signless(32)
            thread = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True)
            offset = ((first + (thread >> 5 & 3) * 16 + (thread >> 2 & 7)) * length + (thread & 3)).registers.item()
            base = utils.getelementptr(utils.memref_ptr(rows), [offset], i32)

            @functools.cache
            def word(half: int, number: int) -> Any:
                return llvm.load(i32, utils.getelementptr(base, [half * 8 * length + number * 4], i32), invariant=True)

            places = np.ndindex(shape[1] // 8, 2, 2)
            bits = [arith.andi(word(half, g // 16), mgpu.c(1 << g % 16 * 2 + e, i32)) for g, half, e in places]
            return [_from_words(bits, shape, is_signed=True)]

        return _inline(read, [(words, _READ_ONLY), (jnp.int32(start), SCALAR)], [jnp.zeros(shape, "int32")])[0] != 0

    def scatter_add(
        self, table: Ref, batch_head: Array, offsets: Array, values: Array, equal_along: int | None
    ) -> None:
        """Add to table[batch_head, offsets] atomically. Along an axis of equal offsets, values are summed first."""
        if self.interpreted:
            table[batch_head] = table[batch_head].at[offsets].add(values)
            return

        def add(row: Any, places: Any, amounts: Any) -> None:
            at, terms = (_in_eights(each) for each in (places, amounts))
            if equal_along == 1:
                at, terms = at[0, :, 0], [functools.reduce(arith.addf, terms[:, half].flat) for half in range(2)]
            elif equal_along == 0:
                at, terms = at[:, 0], list(map(_sum_down_warp, terms[:, 0].flat, terms[:, 1].flat))
            text = "{ .reg .pred p; .reg .b64 at; setp.neu.f32 p, $1, 0.0; cvta.to.global.u64 at, $0; "
            for offset, amount in zip(at.flat, np.ravel(terms), strict=True):
                pointer = utils.getelementptr(utils.memref_ptr(row), [offset], amount.type)
                utils.inline_ptx(text + "@p red.global.add.f32 [at], $1; }", pointer, amount)

        _inline(add, [(table.at[batch_head], plgpu.RefType()), (offsets, TILE), (values, TILE)])

    def draw_ticket(self, counter: Ref, ticket: Ref) -> None:
        """One thread adds 1 to the counter, and puts its old value in shared memory."""
        if self.interpreted:
            ticket[...] = counter[...]
            counter[...] += 1
            return

        def take(source: Any, target: Any) -> None:
            text = "{ .reg .b32 old; @$2 atom.add.s32 old, [$0], 1; @$2 st.shared.b32 [$1], old; }"
            elected = mgpu.single_thread_predicate(mgpu.ThreadSubset.WARPGROUP)
            utils.inline_ptx(text, utils.memref_ptr(source), utils.memref_ptr(target), elected)

        _inline(take, [(counter, plgpu.RefType()), (ticket, plgpu.RefType())])

    def raise_unless_finite(self, alarm: Ref, tile: Array, by_rows: bool) -> None:
        """Put -1 in `alarm` unless the tile is finite. `by_rows` says that one entry speaks for its row."""
        if self.interpreted:
            alarm[...] = jnp.where(jnp.isfinite(tile).all(), alarm[...], -1)
            return

        def test(target: Any, array: Any) -> None:
            words = _in_eights(array)
            total = _sum_of_products(words[:1, :, 0] if by_rows else words.reshape(-1, 2))
            text = "{ .reg .pred p; testp.finite.f32 p, $1; @!p st.s32 [$0], -1; }"
            utils.inline_ptx(text, utils.memref_ptr(target), total)

        _inline(test, [(alarm, plgpu.RefType()), (tile, TILE)])

    def sync_warpgroups(self, barrier: Ref) -> None:
        """Wait until every warpgroup's stores are visible to wgmma, and its copies have left shared memory."""
        if self.interpreted:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.commit_smem()
        else:
            # Pallas would add a barrier of its own to each.
            _inline(lambda: utils.inline_ptx("cp.async.bulk.wait_group.read 0; fence.proxy.async.shared::cta;"), [])
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    def await_turn(self, group: Array) -> None:
        """Ping-pong scheduling: warpgroups take turns to start wgmmas, so one's softmax overlaps another's matmuls."""
        self._turn("sync", group)

    def give_turn(self, group: Array) -> None:
        self._turn("arrive", group)

    def _turn(self, action: str, group: Array) -> None:
        def meet(number: Any) -> None:
            utils.inline_ptx(f"bar.{action} $0, 256;", number.registers.item())

        # Turns change only the timing.
        if not self.interpreted:
            _inline(meet, [(group + _FIRST_TURN, SCALAR)])


def _sum_of_products(pairs: Any) -> Any:
    """One multiply-add tests that two entries are finite. If it overflows, the alarm is false and costs only time."""
    # In a single chain, each would wait for the one before.
    chains = [arith.mulf(*pair) for pair in pairs[:4]]
    for at, (first, second) in enumerate(pairs[4:]):
        chains[at % 4] = math.fma(first, second, chains[at % 4])
    return functools.reduce(arith.addf, chains)


def _thread() -> Any:
    """A thread's number in its warpgroup."""
    return mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 127


def _shared(ref: Any) -> Any:
    address = llvm.ptrtoint(ir.IntegerType.get_signless(32), utils.memref_ptr(ref))
    return mgpu.FragmentedArray.splat(address, (), is_signed=True)


def _opaque(number: Any) -> Any:
    """Hide a number's origin, so that the compiler keeps nothing that follows from it in registers across a loop."""
    word = number.registers.item()
    word = utils.inline_ptx("mov.b32 $0, $1;", word, result_types=word.type, has_side_effects=True)
    return mgpu.FragmentedArray.splat(word, (), is_signed=True)


def _sum_down_warp(upper: Any, lower: Any) -> Any:
    """Sum over a warp's 16 rows. The threads of its first row get the sum, and the others get 0."""
    total = arith.addf(upper, lower)
    for distance in (4, 8, 16):
        total = arith.addf(total, utils.shfl_bfly(total, distance))
    is_first = mgpu.FragmentedArray.splat(mgpu.thread_idx(), (), is_signed=True) & 31 < 4
    return arith.select(is_first.registers.item(), total, mgpu.c(0, total.type))


def _list(operands: Sequence[int]) -> str:
    return "{" + ", ".join(f"${at}" for at in operands) + "}"


def _read(view: View) -> Array:
    block = jnp.concatenate([chunk[...] for chunk in view.chunks()], 1)[:, : view.columns]
    return block.T if view.transposed else block


def in_fp8_order(array: Array) -> Array:
    """Permute the last axis. Of every 16 columns, the four that a thread holds of a result become neighbours."""
    return array.reshape(*array.shape[:-1], -1, 2, 4, 2).swapaxes(-2, -3).reshape(array.shape)


def spread(vector: Array, axis: int, shape: Sequence[int]) -> Array:
    """Broadcast `vector` to a tile, in which it runs along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), TILE)
