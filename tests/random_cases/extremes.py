"""Random sums at the edges of arithmetic: the ends of a dtype's range, coincident points, and weights of 0."""

import jax
import jax.numpy as jnp
import numpy as np
import torch
from support import Setup, host

import kernfold as kf
from random_cases import oracle
from random_cases.formulas import distance, total
from random_cases.frameworks import Framework, with_torch_gradients

# Each factor, and the operands whose common scale it has to this power.
_FACTORS = {
    "row": (lambda x, **_: x, "x", 1),
    "column": (lambda y, **_: y, "y", 1),
    "number": (lambda s, **_: s, "s", 1),
    "distance": (lambda u, v, **_: distance(u, v), "u", 2),
    "gaussian": (lambda p, q, **_: (-distance(p, q)).exp(), "p", 0),
}
_SCALED_LIKE = {"x": "x", "y": "y", "s": "s", "u": "u", "v": "u", "p": None, "q": None}
_POWERS = (1, 1, 1, 1, 2, 3, 0.5, -0.5, -1, -2, -6, 1.5)


def _pairs(x, y, s, u, v, p, q):
    rows, columns = {"x": x, "u": u, "p": p}, {"y": y, "v": v, "q": q}
    if torch.is_tensor(x) and x.ndim == 3:
        return {"s": s, **rows, **{name: each.transpose(0, 1) for name, each in columns.items()}}
    return {"s": kf.Param(s)} | {n: kf.Vi(a) for n, a in rows.items()} | {n: kf.Vj(a) for n, a in columns.items()}


def magnitudes(draw):
    """A product of powers. Scaling by a power of 2 is exact, so its right value at any scale is known.

    The scales are drawn until the plain formula, in PyTorch and in this dtype, is right.
    """
    dtype = draw.one("dtype", "float32", "float32", "float32", "float64", "bfloat16", "float16")
    names = ["row", "column", *(draw.one(None, *_FACTORS) for _ in range(draw.one(None, 1, 2, 3)))]
    steps = [(name, draw.one(None, *_POWERS), draw.one(None, "*", "*", "/")) for name in draw.rng.permutation(names)]
    draw.note("product", " ".join(f"{sign} {name}**{power}" for name, power, sign in steps))
    degrees = dict.fromkeys(_SCALED_LIKE.values(), 0)
    for name, power, sign in steps:
        degrees[_SCALED_LIKE[_FACTORS[name][1]]] += _FACTORS[name][2] * power * (1 if sign == "*" else -1)

    def product(**operands):
        result = None
        for name, power, sign in steps:
            factor = _FACTORS[name][0](**operands)
            factor = factor if power == 1 else factor**power
            first = factor if sign == "*" else 1 / factor
            result = first if result is None else result * factor if sign == "*" else result / factor
        return result

    def fused(**arrays):
        return {"out": framework.copied(product(**_pairs(**arrays))).sum(over="j")}

    def plain(s, **tensors):
        return {"out": product(**_pairs(s=s, **{name: each[:, None] for name, each in tensors.items()})).sum(1)}

    framework, computed_in = Framework(draw, fused, dtype), "float64" if dtype == "float64" else "float32"

    def check(draw):
        lengths = framework.for_lengths(draw)
        rows, columns = draw.note("lengths", (lengths.length(None, 20), lengths.length(None, 300)))
        shapes = dict(x=(rows, 1), y=(columns, 1), s=(1,), u=(rows, 3), v=(columns, 3), p=(rows, 2), q=(columns, 2))
        unit = {name: draw.rng.uniform(1, 1.5, shape) * (-1 if name == "v" else 1) for name, shape in shapes.items()}
        unit = {name: array.astype(dtype).astype("float64") for name, array in unit.items()}
        wanted, end = [f"d_{name}" for name in unit], jnp.finfo(dtype).maxexp - 4
        exact = oracle.evaluate(plain, unit, wanted)

        def share(results, exponents):
            """Of the allowed error, once the results are brought back to the scale of 1."""
            scale = sum(degrees[name] * exponent for name, exponent in exponents.items())
            own = {"out": 0} | {f"d_{name}": exponents[like] for name, like in _SCALED_LIKE.items()}
            with np.errstate(over="ignore"):
                back = {name: np.ldexp(host(each).astype("float64"), int(own[name] - scale)) for name, each in results}
            return oracle.compare(back, exact, oracle.shaker(plain, unit, wanted, computed_in), dtype, computed_in)

        for attempt in range(100):
            # Even exponents keep the scale of a root whole. The last attempts are near 1.
            reach = (end * (99 - attempt) // 99 // 2 * draw.rng.choice([0, 0.15, 0.5, 1], 4)).astype(int)
            drawn = 2 * draw.rng.choice([-1, 1], 4) * (reach - draw.rng.integers(reach // 4 + 1))
            exponents = dict(zip(("x", "y", "s", "u"), drawn.tolist(), strict=True)) | {None: 0}
            arrays = {name: np.ldexp(each, exponents[_SCALED_LIKE[name]]).astype(dtype) for name, each in unit.items()}
            tensors = {name: Setup("torch", "llvm").array(each.astype(computed_in)) for name, each in arrays.items()}
            as_written = with_torch_gradients(plain, tensors)
            if _are_normal(as_written, exact, dtype) and _holds(share, as_written.items(), exponents):
                break
        draw.note("exponents", exponents)
        return share(framework.run(draw, arrays).items(), exponents)

    return check


def _are_normal(results, exact, dtype):
    """Whether each result that is not 0 by definition is a normal number of the dtype."""
    limits = jnp.finfo(dtype)
    sizes = [np.abs(host(each)).max() for name, each in results.items() if exact[name].any()]
    return all(float(limits.smallest_normal) * 256 < size < float(limits.max) / 4 for size in sizes)


def _holds(check, *arguments):
    try:
        return check(*arguments) < 0.5
    except AssertionError:
        return False


# Functions of the distance r, each with its value at 0 and its factor of r² there.
_RADIAL = {
    "matern 3/2": (lambda r: (1 + r) * (-r).exp(), 1, -1 / 2),
    "matern 5/2": (lambda r: (1 + r + r**2 / 3) * (-r).exp(), 1, -1 / 6),
    "wendland": (lambda r: (1 - r / 3).relu() ** 4 * (4 * r / 3 + 1), 1, -10 / 9),
    "cubic": (lambda r: r**3, 0, 0),
    "gaussian": (lambda r: (-r * r).exp(), 1, -1),
    "multiquadric": (lambda r: (1 + r**2).sqrt(), 1, 1 / 2),
    "cosine": (lambda r: r.cos(), 1, -1 / 2),
}
_DISTANCES = {
    "sqrt": lambda x, y: kf.sqdist(x, y).sqrt(),
    "norm": lambda x, y: kf.norm(x - y),
    "power": lambda x, y: ((x - y) ** 2).sum() ** 0.5,
}


def _shared_points(draw, lengths, width, dtype):
    """Points on a lattice, so that those which do not coincide are well apart."""
    rows, columns = draw.note("lengths", (lengths.length(None, 40), lengths.length(None, 200)))
    x, y = (np.round(draw.normal(count, width) * 2) / 4 for count in (rows, columns))
    is_shared = draw.rng.random(columns) < 0.3
    y[is_shared] = x[draw.rng.integers(rows, size=is_shared.sum())]
    return {name: each.astype(dtype) for name, each in {"x": x, "y": y, "b": draw.normal(columns, 1)}.items()}


def coincident(draw):
    """The result is a first derivative, so its gradients are second ones. Or it is the Laplacian."""
    dtype, width = draw.one("dtype", "float32", "float32", "float64"), draw.one("width", 1, 2, 3, 3, 16)
    (radial, at_zero, curvature), root = _RADIAL[draw.one("kernel", *_RADIAL)], draw.one("distance", *_DISTANCES)
    method = draw.one("method", "autograd", "autograd", "grad", "laplacian")

    def fused(x, y, b):
        def summed(x):
            return (radial(_DISTANCES[root](kf.Vi(x), kf.Vj(y))) @ b).sum()

        if method == "autograd":
            return {"out": _gradient(summed, x)}
        kernel, row = framework.copied((radial(_DISTANCES[root](row := kf.Vi(x), kf.Vj(y))), row))
        return {"out": (getattr(kernel, method)(row) * kf.Vj(b)).sum(over="j")}

    def definition(x, y, b):
        squared = distance(x.requires_grad_()[:, None], y)
        kernel = radial(squared.where(squared != 0, 1).sqrt()).where(squared != 0, at_zero + curvature * squared)
        (slopes,) = torch.autograd.grad((kernel * b).sum(), x, create_graph=True)
        if method != "laplacian":
            return {"out": slopes}
        seconds = [torch.autograd.grad(each.sum(), x, retain_graph=True)[0][:, at] for at, each in enumerate(slopes.T)]
        return {"out": sum(seconds)[:, None]}

    names = {"autograd": ("torch", "torch", "jax"), "laplacian": ("numpy",)}.get(method, ("torch", "jax", "numpy"))
    framework = Framework(draw, fused, dtype, names)

    def check(draw):
        arrays = _shared_points(draw, framework.for_lengths(draw), width, dtype)
        return oracle.check(framework.run(draw, arrays), definition, arrays, dtype)

    return check


def _gradient(function, x):
    if not torch.is_tensor(x):
        return jax.grad(function)(x)
    return torch.autograd.grad(function(x.requires_grad_()), x, create_graph=True)[0]


# Functions of a difference that are 0 at 0, where a slope on the way to them is infinite.
_CUSPS = {
    "3-norm": lambda d: total(abs(d) ** 3) ** (1 / 3),
    "1.5-norm": lambda d: total(abs(d) ** 1.5) ** (1 / 1.5),
    "root": lambda d: total(d**2) ** 0.2,
    "arc": lambda d: (1 / (1 + total(d**2))).acos(),
}


def zero_weights(draw):
    """A pair that coincides adds nothing to a gradient: in a norm by convention, and otherwise by its weight of 0."""
    dtype, width = draw.one("dtype", "float32", "float32", "float64", "bfloat16"), draw.one("width", 1, 2, 3, 16)
    name, is_softmax = draw.one("kernel", *_CUSPS), draw.chance("logsumexp", 0.3)

    def fused(x, y, b):
        kernel = framework.copied(_CUSPS[name](kf.Vi(x) - kf.Vj(y)))
        return {"out": (-kernel).logsumexp(weight=kf.Vj(b) ** 2) if is_softmax else kernel @ b}

    def definition(x, y, b):
        is_apart = (x[:, None] != y).any(-1, keepdim=True)
        kernel = _CUSPS[name]((x[:, None] - y).where(is_apart, 1)).where(is_apart, 0)
        if is_softmax:
            return {"out": oracle.softmax((b**2).where(b != 0, 1).log() - kernel, b != 0, -2)[1]}
        return {"out": (kernel * b).sum(1)}

    framework = Framework(draw, fused, dtype, ("torch", "torch", "torch", "jax"))

    def check(draw):
        arrays = _shared_points(draw, framework.for_lengths(draw), width, dtype)
        coincides = (arrays["x"][:, None] == arrays["y"]).all(-1).any(0)
        arrays["b"][draw.rng.random(len(coincides)) < 0.2 if "norm" in name else coincides] = 0
        computed_in = "float64" if dtype == "float64" else "float32"
        return oracle.check(framework.run(draw, arrays), definition, arrays, dtype, computed_in)

    return check
