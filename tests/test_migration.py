"""Each row of docs/migration.md: the page's own code is evaluated, and compared with the definition in float64."""

import ast
import tempfile

import jax
import numpy as np
import pytest
import recurrence_support as recurrences
import scipy.special
from attention_support import dense_with_pairs
from docs_support import ROOT, code_spans, table_rows
from mesh_support import mesh_of
from paged_support import Requests
from sparse_support import NATIVE, dense, native_sparse
from support import assert_close, exact, need, normal, quick_jit

import kernfold as kf
from kernfold._core.dispatch import wisdom
from kernfold.compat import pykeops

# By the peer, and the first name in the row's first cell.
ROWS = {
    (heading.removeprefix("From "), next(iter(cells.values())).content.split(",")[0].strip("`")): cells
    for heading, cells in table_rows("docs/migration.md")
    if "kernfold" in cells
}
CHECKS = {}


def checks(peer, *names):
    def add(check):
        CHECKS.update({(peer, name): check for name in names})
        return check

    return add


class Row:
    def __init__(self, peer, name):
        self.peer, self.name, self.cells = peer, name, ROWS[peer, name]

    def __call__(self, column="kernfold", spans=slice(None), /, **variables):
        """The value of each expression in a cell, or of its only one. An assignment holds for those after it."""
        variables, values = {"kf": kf, "np": np} | variables, []
        for code in code_spans(self.cells[column])[spans]:
            if isinstance(ast.parse(code).body[0], ast.Assign):
                exec(code, variables)
            else:
                values.append(eval(code, variables))
        return values[0] if len(values) == 1 else values

    def jitted(self, static=None, **arrays):
        return quick_jit(lambda arrays: self(**arrays, **static or {}))(arrays)


def test_every_row_has_a_check():
    assert set(ROWS) == set(CHECKS)


def test_the_registry_knows_each_name_of_ejkernel_as_the_row_does():
    for (peer, _), cells in ROWS.items():
        for name in code_spans(cells["ejkernel"]) if peer == "ejkernel" else ():
            calls = "kf.paged_attention(" if "turboquant" in name else cells["kernfold"].content
            assert f"kf.{kf.kernel_registry.get_kernel(name).__name__}(" in calls


@pytest.mark.slow
@pytest.mark.parametrize("key", ROWS, ids=": ".join)
def test_row(key):
    with jax.default_matmul_precision("highest"):
        CHECKS[key](Row(*key))


X, Y, B = normal((20, 3), (30, 3), (30, 1), dtype="float64")
DISTANCES = ((X[:, None] - Y) ** 2).sum(-1)
GAUSSIAN = np.exp(-DISTANCES / 0.5)
LABELS_X, LABELS_Y, KEEP = np.arange(20) // 10, np.arange(30) // 10, np.array([[1, 0, 1], [0, 1, 0]], bool)
KEPT = KEEP[LABELS_X][:, LABELS_Y]


def solved(width):
    return np.linalg.solve(np.exp(-((Y[:, None] - Y) ** 2).sum(-1) / width) + 0.5 * np.eye(len(Y)), B)


def by_cell():
    labels = np.unique((X - X.min(0)) // 0.5, axis=0, return_inverse=True)[1].ravel()
    return X[labels.argsort(stable=True)], np.sort(labels)


PYKEOPS = {
    "a product": lambda: GAUSSIAN @ B,
    "an axis": lambda: [DISTANCES.sum(1)[:, None], DISTANCES.min(0)[:, None]],
    "neighbours": lambda: DISTANCES.argsort(1)[:, :3],
    "a softmax": lambda: [scipy.special.logsumexp(DISTANCES, 1)[:, None], scipy.special.softmax(DISTANCES, 1) @ B],
    "a string": lambda: DISTANCES.sum(1)[:, None],
    "a shorthand": lambda: DISTANCES.argmin(1)[:, None],
    "a solve": lambda: solved(1),
    "clusters": by_cell,
    "ranges": lambda: (DISTANCES * KEPT).sum(1)[:, None],
}


@checks("PyKeOps", "a formula", *PYKEOPS)
def _pykeops(row):
    """Both columns. PyKeOps's runs on the drop-in."""
    variables = {"x": X, "y": Y, "b": B, "labels_x": LABELS_X, "labels_y": LABELS_Y, "keep": KEEP}
    variables |= {f"ranges_{name}": pykeops.cluster.cluster_ranges(variables[f"labels_{name}"]) for name in "xy"}
    variables |= {name: getattr(pykeops, name) for name in pykeops.__all__}
    for column, axis in ("kernfold", "j"), ("PyKeOps 2.3", 1):
        d = Row("PyKeOps", "a formula")(column, **variables)
        if row.name == "a formula":
            assert_close(d.sum(axis), DISTANCES.sum(1)[:, None])
        else:
            assert_close(row(column, d=d, **variables), PYKEOPS[row.name]())


@checks("kernox", "named variables", "compiling", "blocks of pairs", "operators")
def _kernox(row):
    run = Row("kernox", "compiling")("kernfold", slice(1), f=Row("kernox", "named variables")())
    assert_close(run(x=X, y=Y, s=0.5, b=B), GAUSSIAN @ B)
    if row.name == "blocks of pairs":
        ranges = {"ranges_i": [[0, 10], [10, 20]], "slices_i": [2, 3], "redranges_j": [[0, 10], [20, 30], [10, 20]]}
        assert_close(row(run=run, x=X, y=Y, b=B, **ranges), GAUSSIAN * KEPT @ B)
    if row.name == "operators":
        assert_close(row(run=run, x=X, y=Y, b=B), [GAUSSIAN @ B, solved(0.5)])


@checks("kernox", "wisdom")
def _wisdom(row):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERNFOLD_CACHE_DIR", folder)
        kf.import_wisdom(ROOT / "tests/samples/wisdom-v1.json")
        before = wisdom.stored()
        row(path=f"{folder}/wisdom.json")
        assert before and wisdom.stored() == before
        kf.forget_wisdom()


@checks("kernox", "diagnostics")
def _diagnostics(row):
    assert row()["backends"]["llvm"]["available"]


@checks("krnl", "add", "sigmoid", "a matrix product", "device information")
def _krnl(row):
    need("opencl")
    a, b = normal((17, 17), (17, 17))
    with kf.options(backend="opencl"):
        found = row(a=a, b=b)
    if row.name == "device information":
        assert all(each.name and each.compute_units and each.global_memory for each in found)
        assert "opencl" in [each.backend for each in found]
    else:
        a = a.astype("float64")
        right = {"add": [a + b, a - b, a * b], "sigmoid": scipy.special.expit(a), "a matrix product": a @ b}
        assert_close(found, right[row.name])


Q, K, V = normal((2, 8, 4, 8), (2, 12, 2, 8), (2, 12, 2, 5))


def attended(q=Q, k=K, v=V, **arguments):
    """out and lse."""
    return exact(quick_jit(lambda *qkv: dense_with_pairs(*qkv, **arguments)[0]), q, k, v)


MODS = {
    "score_mod": lambda s, b, h, i, j: s + (j - i) / 2**h,
    "mask_mod": lambda b, h, i, j: (i + j + b) % 3 > 0,
    "other": lambda b, h, i, j: j > h,
}
FLEX = {
    "a score": {"score": MODS["score_mod"]},
    "a mask": {"mask": MODS["mask_mod"]},
    "two masks": {"mask": lambda b, h, i, j: ((i + j + b) % 3 > 0) & (j > h)},
    "a causal mask": {"mask": lambda b, h, i, j: i >= j},
    "fewer key heads": {"scale": 0.2},
    "the lse": {},
}


@checks("FlexAttention", *FLEX)
def _flex(row):
    results = attended(**FLEX[row.name])
    assert_close(row.jitted(MODS, q=Q, k=K, v=V), results if row.name == "the lse" else results[0])


@checks("ejkernel", "attention")
def _attention(row):
    sinks = normal(4)
    assert_close(row.jitted(q=Q, k=K, v=V, sinks=sinks), attended(causal=True, scale=0.2, softcap=3, sinks=sinks)[0])


@checks("ejkernel", "blocksparse_attention")
def _blocks(row):
    layout = normal((4, 2, 3)) > 0
    assert_close(row.jitted(q=Q, k=K, v=V, layout=layout), attended(mask=layout.repeat(4, 1).repeat(4, 2))[0])


@checks("ejkernel", "ragged_decode_attention")
def _decode(row):
    start, end = np.array([3, 0]), np.array([12, 7])
    seen = (start[:, None] <= np.arange(12)) & (np.arange(12) < end[:, None])
    right = attended(Q[:, :1], mask=seen[:, None, None])[0][:, 0]
    assert_close(row.jitted(q=Q[:, 0], k=K, v=V, start=start, end=end), right)


@checks("ejkernel", "flash_mla")
def _latent(row):
    latent, w_k, w_v, q_rope, b_k = normal((2, 12, 6), (6, 4, 8), (6, 4, 5), (2, 8, 4, 2), (2, 12, 2))
    k, v = (np.einsum("bjc,chd->bjhd", latent.astype("float64"), w) for w in (w_k, w_v))
    right = attended(np.concat([Q, q_rope], -1), np.concat([k, b_k[:, :, None].repeat(4, 2)], -1), v)[0]
    assert_close(row.jitted(q=Q, key_value=latent, w_kc=w_k, w_vc=w_v, q_rope=q_rope, b_k=b_k), right)


def on_two_devices(row, out_spec, **arrays_and_specs):
    arrays, specs = zip(*arrays_and_specs.values(), strict=True)

    def local(*parts):
        return row(**dict(zip(arrays_and_specs, parts, strict=True)))

    return quick_jit(jax.shard_map(local, mesh=mesh_of(ring=2), in_specs=specs, out_specs=out_spec))(*arrays)


FIRST, SECOND = jax.P("ring"), jax.P(None, "ring")


@checks("ejkernel", "ring_attention")
def _ring(row):
    k, v = K[:, :8], V[:, :8]
    assert_close(
        on_two_devices(row, SECOND, q=(Q, SECOND), k=(k, SECOND), v=(v, SECOND)), attended(Q, k, v, causal=True)[0]
    )


@checks("ejkernel", "all_gather_matmul", "reduce_scatter_matmul")
def _collectives(row):
    x, y = normal((6, 4), (4, 10))
    if row.name == "all_gather_matmul":
        found = on_two_devices(row, SECOND, x=(x, FIRST), y=(y, SECOND))
    else:
        found = on_two_devices(row, FIRST, x=(x, SECOND), y=(y.T, SECOND))
    assert_close(found, x.astype("float64") @ y)


def requests():
    """A prefill, a decode and a chunk, and the variables that every paged row has."""
    made = Requests([6, 9, 11], [6, 1, 3], widths=(8, 8))
    return made, {"q": made.q, "table": made.table, "lengths": made.lengths, "starts": made.starts}


@checks("ejkernel", "page_attention", "ragged_page_attention_v2", "multi_latent_ragged_page_attention")
def _paged(row):
    made, common = requests()
    pages = made.paged(made.k), made.paged(made.v)
    interleaved = np.stack(pages, 3).reshape(*pages[0].shape[:2], -1, 8)
    found = row.jitted(**common, pages=pages, kv_pages=interleaved, latent_pages=pages[0])
    assert_close(found, made.dense(v=made.k[..., :5] if "latent" in row.name else made.v)[0])


@checks("ejkernel", "chunked_prefill_paged_decode")
def _appended(row):
    made, common = requests()
    pages = [made.paged(each, made.old_lengths) for each in (made.k, made.v)]
    assert_close(row.jitted(**common, pages=pages, k=made.new(made.k), v=made.new(made.v)), made.dense()[0])


@checks("ejkernel", "ragged_page_attention_v2_turboquant")
def _turboquant(row):
    """Attention is exact on what the pages hold, and that is close to what was written."""
    made = Requests([7], [7], widths=(32, 32))
    variables = {"q": made.q, "table": made.table, "lengths": made.lengths, "starts": made.starts, "kf": kf}
    variables |= {"k": made.new(made.k), "v": made.new(made.v), "shapes": [made.paged(made.k).shape] * 2}
    append, attend = code_spans(ROWS["ejkernel", "chunked_prefill_paged_decode"]["kernfold"])
    exec(f"{code_spans(row.cells['kernfold'])[0]}; {append}", variables)
    held = [np.asarray(each.decode())[made.table[:, :2]].reshape(1, 8, 2, 32) for each in variables["pages"]]
    assert np.linalg.norm(held[0][:, :7] - made.k[:, :7]) < 0.12 * np.linalg.norm(made.k[:, :7])
    assert_close(eval(attend, variables), made.dense(*held)[0])


@checks("ejkernel", "native_sparse_attention")
def _native(row):
    q, k, v, gates = normal((1, 5, 4, 8), (1, 30, 2, 8), (1, 30, 2, 5), (3, 1, 5, 4))
    found = row.jitted({"sizes": NATIVE}, q=q, k=k, v=v, g_cmp=gates[0], g_slc=gates[1], g_swa=gates[2])
    assert_close(found, native_sparse(q.astype("float64"), k, v, gates, xp=np)[0])


@checks("ejkernel", "deepseek_attn")
def _indexed(row):
    queries, keys, weights = normal((2, 8, 9, 4), (2, 12, 4), (2, 8, 9))
    scores = np.einsum("bih,bihj->bij", weights, np.einsum("bihd,bjd->bihj", queries.astype("float64"), keys).clip(0))
    ranks = np.where(np.tri(8, 12, 4, bool), -scores, np.inf).argsort(stable=True).argsort()
    found = row.jitted(q=Q, k=K, v=V, query_index=queries, key_index=keys, index_weights=weights)
    assert_close(found, dense(Q.astype("float64"), K, V, ranks[:, :, None] < 3, xp=np)[0])


@checks("ejkernel", "mean_pooling")
def _pooled(row):
    assert_close(row.jitted(x=Q[:, :, 0]), Q[:, :, 0].mean(1, "float64"))


# The model, the page's names for its arguments, and the scale that the page's call has.
RECURRENCES = {
    "gla": ("linear_attention:channel", {"g": "log_decay"}, 5**-0.5),
    "lightning_attn": ("linear_attention:head", {}, 5**-0.5),
    "gated_delta_rule": ("delta_rule:token", {"decay": "log_decay"}, 5**-0.5),
    "rwkv4": ("rwkv4", {"w": "time_decay", "u": "time_first"}, 1),
    "rwkv6": ("rwkv6", {}, 0.5),
    "rwkv7": ("rwkv7", {}, 0.5),
    "state_space_v1": ("selective_scan", {"gate": "z"}, 1),
    "state_space_v2": ("ssd", {"gate": "z"}, 1),
}


@checks("ejkernel", *RECURRENCES)
def _recurrence(row):
    model, names, scale = RECURRENCES[row.name]
    arguments = recurrences.inputs(model, length=10)
    arguments |= {"initial_state": 0 * arguments["initial_state"], "scale": np.float64(scale)}
    variables = arguments | {name: arguments[own] for name, own in names.items()}
    if row.name == "lightning_attn":
        arguments["log_decay"] = np.array([0, -1.5, -3, -4.5])
    if "dt" in arguments:  # The definition takes the step before its softplus.
        variables["dt"] = np.logaddexp(0, arguments["dt"] + arguments["dt_bias"])
    right = exact(
        lambda *arrays: recurrences.definition(dict(zip(arguments, arrays, strict=True))), *arguments.values()
    )
    assert_close(row.jitted({"H": 4, "layer_idx": 1, "num_layers": 4}, **variables), right[0])


@checks("ejkernel", "ragged_gated_delta_rule")
def _pool(row):
    arguments, starts, slots = recurrences.inputs("delta_rule:token", 1, 10, states=3), [0, 1, 10], [2, 0]
    del arguments["scale"]

    def definition(*arrays):
        return recurrences.pooled_definition(dict(zip(arguments, arrays, strict=True)), starts, slots)

    named = {"decay": arguments["log_decay"], "pool": arguments["initial_state"]}
    found = row.jitted(**arguments, **named, starts=np.array(starts), slots=np.array(slots))
    assert_close(found, exact(definition, *arguments.values()))


@checks("ejkernel", "grouped_matmul")
def _grouped(row):
    (x, w), sizes = normal((10, 16), (3, 16, 6)), np.array([4, 0, 6])
    assert_close(
        row.jitted(x=x, w=w, group_sizes=sizes), np.einsum("mk,mkn->mn", x, w.repeat(sizes, 0), dtype="float64")
    )


@checks("ejkernel", "quantized_matmul")
def _quantized(row):
    x, w = normal((10, 16), (16, 6))
    groups = w.astype("float64").reshape(2, 8, 6)
    least, step = groups.min(1, keepdims=True), np.ptp(groups, 1, keepdims=True) / 15
    assert_close(row.jitted(x=x, w=w), x @ (least + step * np.round((groups - least) / step)).reshape(w.shape))


@checks("ejkernel", "fused_cross_entropy", "fused_kl_divergence")
def _losses(row):
    (hidden, w, teacher_hidden, teacher_w), targets = normal((6, 8), (8, 20), (6, 5), (5, 20)), np.arange(6) * 3
    found = row.jitted(hidden=hidden, w=w, teacher_hidden=teacher_hidden, teacher_w=teacher_w, targets=targets)
    student, teacher = hidden.astype("float64") @ w, teacher_hidden.astype("float64") @ teacher_w
    if row.name == "fused_cross_entropy":
        assert_close(found, -scipy.special.log_softmax(student, 1)[np.arange(6), targets])
    else:
        assert_close(
            found, 4 * scipy.special.rel_entr(*scipy.special.softmax(np.array([teacher, student]) / 2, 2)).sum(1)
        )
