"""Random functions of (b, h, i, j): their meaning in the graph, and the tile kinds that their bounds give."""

import operator
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_cases import coin, documents
from attention_support import dense_with_pairs, on, on_grid
from jax import lax
from support import quick_jit

import kernfold as kf
from kernfold._attention.backends import tiles
from kernfold._attention.backends.plan import plan
from kernfold._attention.backends.tile import Tile
from kernfold._attention.calls.hoisting import Reader
from kernfold._attention.calls.terms import Terms
from kernfold._attention.problems.dense import Attention, Shape, dot
from kernfold._core.ir import graph
from kernfold._core.jax.launcher import JaxLauncher
from kernfold._core.runtime.devices import jax_gpu_figures

SIZE = ITEMS, HEADS, ROWS, COLUMNS = 2, 2, 14, 19
OFFSETS = np.array([-3, 5], "int32")
INTEGERS = np.array([0, 1, -1, 2, 7, -5, 31, 32, 100, -(2**31), 2**31 - 1], "int32")
# Sums and products of such numbers are exact, so no comparison hangs on a rounding.
FLOATS = np.array([0, 0.5, -0.5, 1, 2.5, -1.5, 3, -8, np.inf, np.nan], "float32")
NARROW = ("int8", "uint8", "int16", "uint16", "uint32")


def through(dtype, function):
    return lambda *args: function(*(arg.astype(dtype) for arg in args)).astype(args[0].dtype)


def at(table, *indices, **mode):
    return jnp.asarray(table).at[indices].get(**mode)


# JAX 0.10 itself crashes when it compiles a division of two constants by 0, so there divisors are odd.
_ODD = jax.__version_info__ < (0, 11)
_OF_INTEGERS = [
    *(operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor),
    *(operator.lshift, operator.rshift, jnp.minimum, jnp.maximum),
    *(
        (lambda a, b, divide=divide: divide(a, b | 1)) if _ODD else divide
        for divide in (operator.floordiv, operator.mod, lax.div, lax.rem)
    ),
]
_COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
# For each type of result, groups of functions with the types of their arguments: i(nteger), f(loat) or b(oolean).
OPERATIONS = {
    "i": [
        ("ii", _OF_INTEGERS),
        ("ii", [operator.add, operator.sub, operator.mul, lax.shift_right_logical]),
        ("ii", [through(dtype, each) for dtype in NARROW for each in _OF_INTEGERS]),
        ("i", [operator.neg, abs, operator.invert, jnp.sign, jnp.square, lambda a: a**3]),
        ("i", [lambda a: a // 4, lambda a: a % 5, lambda a: jnp.take(INTEGERS, a, mode="wrap")]),
        ("i", [lambda a: at(INTEGERS, a), lambda a: jnp.take(INTEGERS, a)]),
        ("ii", [lambda a, b: at(INTEGERS[:10].reshape(2, 5), a, b), lambda a, b: jnp.stack([a, b]).max()]),
        ("f", [lambda a, dtype=dtype: a.astype(dtype).astype("int32") for dtype in ("int32", *NARROW)]),
        ("bii", [jnp.where, lambda c, a, b: c * a + b, lambda c, a, b: jnp.clip(a, c, b)]),
    ],
    "f": [
        ("ff", [operator.add, operator.sub, operator.mul, jnp.minimum, jnp.maximum, lambda a, b: a / jnp.sign(b)]),
        ("ff", [through(dtype, operator.mul) for dtype in ("float16", "bfloat16")]),
        ("f", [operator.neg, abs, jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jax.nn.relu, jnp.nan_to_num]),
        ("i", [lambda a: jnp.clip(a, -99, 99) / 4, lambda a: at(FLOATS, a), lambda a: jnp.take(FLOATS, a)]),
        ("bff", [jnp.where]),
    ],
    "b": [
        ("ii", _COMPARISONS),
        ("ii", [*_COMPARISONS, lambda a, b: a.astype("uint32") < b.astype("uint32")]),
        ("ff", _COMPARISONS),
        ("bb", [operator.and_, operator.or_, operator.xor, *_COMPARISONS, lambda a, b: a & ~b]),
        ("f", [jnp.isnan, jnp.isfinite, lambda a: a.astype(bool)]),
        ("ii", [lambda a, b: at(coin(4, 6), a, b), lambda a, b: at(coin(4, 6), a // 4, b // 4, mode="fill")]),
    ],
}
LEAVES = [
    *[lambda b, h, i, j: i, lambda b, h, i, j: j] * 3,
    lambda b, h, i, j: i - j,
    lambda b, h, i, j: j - i + b - 2 * h,
    lambda b, h, i, j: i + j,
    lambda b, h, i, j: h - b,
]


def expression(rng, kind, depth):
    if kind == "i" and (depth <= 0 or rng.random() < 0.15):
        number = rng.choice(INTEGERS)
        return rng.choice(LEAVES) if rng.random() < 0.75 else lambda *_: jnp.int32(number)
    kinds, functions = rng.choice([group for group in OPERATIONS[kind] if depth > 1 or set(group[0]) == {"i"}])
    function, arguments = rng.choice(functions), [expression(rng, each, depth - 1) for each in kinds]
    return lambda *indices: function(*(argument(*indices) for argument in arguments))


def indices(offsets):
    b, h, i, j = (jnp.arange(n, dtype="int32") for n in SIZE)
    return b, h, i + jnp.broadcast_to(offsets, ITEMS)[:, None], j


def read(function, s, offsets):
    """The function as a node, and what that reads."""
    shape = Shape((ITEMS,), ROWS, COLUMNS, HEADS, HEADS, 1, 1, "float32", ())
    reader = Reader(shape)
    node, _ = reader.read("function", function, s, offsets)
    return node, shape._replace(tables=tuple(table.shape for table in reader.tables)), reader.tables


def evaluated(node, shape, tables, s=None):
    one = graph.const(1, "float32")
    problem = (
        Attention(one, 1.0, node, one, one) if s is None else Attention(node, 1.0, graph.const(True, "bool"), one, one)
    )
    matrices = [table.reshape(shape.matrix(at)) for at, table in enumerate(tables)]
    tile = Tile(problem.located(shape), shape, matrices, (0,) * 4, SIZE)
    return jnp.broadcast_to(tile.keep, SIZE) if s is None else tile.logits(s)


def true_kinds(keep, tile):
    overhang = [(0, 0), (0, 0), *((0, -length % size) for length, size in zip(keep.shape[2:], tile, strict=True))]
    keep = np.pad(keep, overhang, "edge")
    blocks = keep.reshape(*keep.shape[:2], -1, tile[0], keep.shape[3] // tile[1], tile[1])
    return np.where(blocks.all((3, 5)), tiles.FULL, np.where(blocks.any((3, 5)), tiles.PARTIAL, tiles.EMPTY))


@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.slow)])
def test_expressions_mean_what_they_mean_in_jax(seed):
    rng = random.Random(seed)
    functions = [expression(rng, kind, 3) for kind in "iifb" * 5]
    functions.append(lambda b, h, i, j: 100 // j + lax.rem(j, h) + 7 // (i - j) + lax.div(i * j, j - i))
    operations = []

    def both_ways(traced):
        offsets = traced if seed % 2 else 0
        nodes = [read(function, None, offsets) for function in functions]
        operations.extend(node.op for node, _, _ in nodes)
        return [evaluated(*each) for each in nodes], [on_grid(each, *indices(offsets)) for each in functions]

    for number, pair in enumerate(zip(*quick_jit(both_ways)(OFFSETS), strict=True)):
        np.testing.assert_array_equal(*pair, f"expression {number}")
    assert operations.count("opaque") <= 2


@pytest.mark.parametrize("seed", range(2))
def test_the_kind_of_a_tile_is_never_wrong(seed):
    rng = random.Random(seed)
    masks, tile = [expression(rng, "b", rng.choice([2, 3])) for _ in range(12)], rng.choice([(2, 3), (4, 2), (1, 1)])

    def both_ways(traced):
        offsets = traced if seed % 2 else 0
        return [(tiles.kinds(*read(mask, None, offsets), tile), on_grid(mask, *indices(offsets))) for mask in masks]

    decided = []
    for number, (kinds, keep) in enumerate(jax.device_get(quick_jit(both_ways)(OFFSETS))):
        assert ((kinds == tiles.PARTIAL) | (kinds == true_kinds(keep, tile))).all(), f"mask {number}"
        decided.append((kinds != tiles.PARTIAL).mean())
    assert np.mean(decided) > 0.3


@pytest.mark.parametrize("seed", range(4))
def test_the_kernels_for_a_cpu_keep_the_pairs_that_a_mask_does(seed, on_the_cpu):
    """With equal logits and one-hot values, the result shows each pair. Both kernels skip tiles of 16 keys."""
    rng = random.Random(seed)
    mask, rows = expression(rng, "b", 3), 3 if seed % 3 == 2 else 40
    q, v = np.zeros((ITEMS, rows, 4, 1), "float32"), np.eye(50, dtype="float32")[None, :, None].repeat(ITEMS, 0)

    def both_ways(offsets):
        out = kf.attention(q, v[..., :1], v, mask=mask, q_offset=offsets, config={"keys": 16})
        b, h, i, j = (jnp.arange(n, dtype="int32") for n in (ITEMS, 4, rows, 50))
        return out.swapaxes(1, 2) > 0, on_grid(mask, b, h, i + offsets[:, None], j)

    np.testing.assert_array_equal(*quick_jit(both_ways)(OFFSETS))


def assert_plans_like_xla(setup, masks, shape, tile, by_keys=False):
    """Each of `masks` gives a node and its tables."""
    launch = JaxLauncher(None if setup.is_interpreted else f"sm_{jax_gpu_figures()[0]}")

    def both_ways():
        problems = [(keep, shape._replace(tables=tuple(x.shape for x in own)), own) for keep, own in masks()]
        return [[plan(each, *problem, tile, by_keys).visits for each in (launch, None)] for problem in problems]

    for number, (ours, right) in enumerate(jax.device_get(setup.jit(both_ways)())):
        np.testing.assert_array_equal(*np.broadcast_arrays(ours, right), f"mask {number}")


@on("triton-interpreted", "triton-gpu")
@pytest.mark.jax_only
def test_the_kernel_of_a_plan_bounds_expressions_as_xla_does(setup):
    stamps = np.where(np.arange(COLUMNS) == 7, np.nan, np.arange(COLUMNS)).astype("float32")
    functions = [
        lambda b, h, i, j: jnp.where(j > 9, lax.rem(i + j, 12) < 7, lax.div(i - j, 3) >> 1 == h - 1),
        lambda b, h, i, j: (at(stamps, j) <= abs(i - j) / 2) | ((i + j) * 2**27 < 0),
    ]
    _, shape, _ = read(functions[0], None, 0)
    assert_plans_like_xla(setup, lambda: [read(each, None, OFFSETS)[::2] for each in functions], shape, (4, 3))


@on("triton-interpreted", "triton-gpu")
@pytest.mark.parametrize(("tile", "by_keys"), [((16, 16), False), ((48, 256), True)])
@pytest.mark.jax_only
def test_the_kernels_of_a_plan_list_the_visits_that_xla_does(setup, tile, by_keys):
    shape, ids = Shape((2,), 144, 2112, 2, 1, 1, 1, "float32", ()), np.arange(2112) // np.array([[100], [333]])
    matrix = coin(1, 1, 4, 4).repeat(36, 2).repeat(528, 3)
    given = [(lambda b, h, i, j: at(coin(2, 3, 9), h, i // 48, j // 256), (ids[:, :144], ids)), (matrix, None)]

    def masks():
        for mask, segment_ids in given[: 1 + by_keys]:
            terms = Terms(shape, kv_lengths=np.array([2112, 500]))
            yield terms.keep(False, None, mask, segment_ids), terms.tables

    assert_plans_like_xla(setup, masks, shape, tile, by_keys)


SMOOTH = [jnp.exp, jnp.exp2, jnp.expm1, jnp.log, jnp.log1p, jnp.log2, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos, jnp.tan]
SMOOTH += [jnp.arcsin, jnp.arccos, jnp.arctan, jnp.sinh, jnp.cosh, jnp.tanh, lax.erf, lax.erfc, abs, jnp.reciprocal]
SMOOTH += [jax.nn.sigmoid, jax.nn.relu, jax.nn.softplus, jax.nn.silu, jax.nn.gelu, jax.nn.elu, jax.nn.leaky_relu]
SMOOTH += [
    lambda s: s**-2,
    lambda s: s**1.5,
    lambda s: 2**s,
    lambda s: jnp.arctan2(s, 0.3),
    lambda s: jnp.clip(s, 0, 0.5),
]
SMOOTH += [lambda s: s * lax.stop_gradient(s), jax.nn.log_sigmoid, jax.nn.relu6, jax.nn.hard_tanh]


def test_functions_of_the_logit_have_the_values_and_slopes_of_jax():
    s = np.resize(np.array([-100, -3, -0.7, 0, 0.2, 0.5, 1, 6, 30], "float32"), SIZE)

    def both_ways(s, function):
        node, shape, tables = read(lambda s, *_: function(s), dot(), 0)
        assert node.op != "opaque", node.attr.reason
        # Kernels take the slope from the graph.
        slope, _ = Attention(node, 1.0, *[node] * 3).located(shape).slopes([])
        return [evaluated(each, shape, tables, s) for each in (node, slope)], jax.jvp(function, (s,), (jnp.ones(SIZE),))

    for number, (ours, right) in enumerate(quick_jit(lambda s: [both_ways(s, each) for each in SMOOTH])(s)):
        ours, right = np.array(ours), np.array(right)
        is_defined = np.isfinite(right) & np.isfinite(right[0])
        np.testing.assert_allclose(ours[is_defined], right[is_defined], 1e-5, 1e-6, err_msg=f"function {number}")


IDS = documents([3, 17, 1, 11], [8, 8, 16, 0])
EXACT = {
    "causal": dict(causal=True, q_offset=np.array([-6, 3])),
    "window": dict(window=(13, 2)),
    "lengths": dict(q_lengths=np.array([9, 32]), kv_lengths=np.array([16, 0])),
    "documents": dict(segment_ids=IDS),
    "documents as a function": dict(mask=lambda b, h, i, j: at(IDS, b, i) == at(IDS, b, j)),
    "block table": dict(mask=lambda b, h, i, j: at(coin(2, 6, 8), h, i // 6, j // 4)),
    "block table of numbers": dict(mask=lambda b, h, i, j: at(coin(8, 4) * 3, i // 4, j // 8) > 0),
    "dense mask": dict(mask=coin(2, 1, 6, 4).repeat(6, 2).repeat(9, 3)[..., :32, :32]),
    "dense mask as a function": dict(mask=lambda b, h, i, j: at(np.tri(32, k=3, dtype=bool), i, j)),
}


@pytest.mark.parametrize("name", EXACT)
def test_the_kinds_of_common_masks_are_exact(name):
    q, tile, given = np.zeros((2, 32, 2, 1), "float32"), (4, 8), EXACT[name].get

    def both_ways():
        terms = Terms(Shape.of(q, q, q), given("q_lengths"), given("kv_lengths"), given("q_offset"))
        keep = terms.keep(given("causal", False), given("window"), given("mask"), given("segment_ids"))
        operands = [q, q, q, *terms.tables]
        return tiles.kinds(keep, Shape.of(*operands), operands[3:], tile), dense_with_pairs(q, q, q, **EXACT[name])[1]

    kinds, keep = jax.device_get(quick_jit(both_ways)())
    np.testing.assert_array_equal(np.broadcast_to(kinds, (2, 2, 8, 4)), true_kinds(keep, tile))
