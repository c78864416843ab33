"""An expert layer in kernels: a sort, two grouped GEMMs, and a sum. No permuted copy of the tokens is stored.

    both = x[token] w_in[e]        hidden = activation(both)        out[t] = Σ weight · hidden w_out[e]

The first GEMM gathers its rows, and has the activation as its epilogue. The backward pass keeps only `both`, and takes
a weight's gradient from `hidden`, which is narrower than the layer's result.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from kernfold._core.dispatch.backend import Config, Site
from kernfold._core.dispatch.kernel_routine import TritonRoutine
from kernfold._core.jax.dots import product as dot
from kernfold._core.jax.opaque import is_float, opaque_if_mapped
from kernfold._core.jax.pullback import with_kernels
from kernfold._core.options import Options
from kernfold._matmul.backends.gating import Gating
from kernfold._matmul.backends.launched import Launched
from kernfold._matmul.backends.learned_scales import without_empty_groups
from kernfold._matmul.backends.packing import decode
from kernfold._matmul.backends.routing import MOST_EXPERTS, Routing, combine, route
from kernfold._matmul.backends.scaling import in_range
from kernfold._matmul.problems.experts import Layer, Operands
from kernfold._matmul.problems.formats import Packed
from kernfold._matmul.problems.products import Product, Routed

Saved = tuple[Routing, Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Experts(TritonRoutine):
    """A configuration is that of the first GEMM. The others have their defaults."""

    forward: Launched
    backward: Launched
    # Otherwise a gradient inside shard_map would run the forward pass again.
    tracks_varying_axes = True

    @property
    def choices(self) -> Any:  # type: ignore[override]
        return self.forward.choices

    def at(self, site: Site) -> Self:
        return dataclasses.replace(self, site=site, forward=self.forward.at(site), backward=self.backward.at(site))

    def why_unavailable(self) -> str | None:
        return self.forward.why_unavailable() or super().why_unavailable()

    def why_not_by_default(self, options: Options, problem: Layer, experts: Array, operands: Operands) -> str | None:
        return self.forward.why_not_by_default(options, *_jobs(problem, experts, operands)[0])

    def is_untimed(self) -> bool:
        return self.forward.is_untimed()

    def why_not_here(self) -> str | None:
        if self.site.platform == "tpu":
            return "its kernels are for NVIDIA GPUs"
        return super().why_not_here() or self.forward.why_not_here()

    def why_unsupported(self, problem: Layer, experts: Array, operands: Operands) -> str | None:
        if operands.groups > MOST_EXPERTS:
            return f"it takes at most {MOST_EXPERTS} experts"
        first, second = _jobs(problem, experts, operands)
        return self.forward.why_unsupported(*second) or self.forward.why_unsupported(*first)

    def configure(self, problem: Layer, experts: Array, operands: Operands) -> Config:
        return self.forward.configure(*_jobs(problem, experts, operands)[0])

    def run(self, problem: Layer, config: Config, experts: Array, operands: Operands) -> Array:
        def joined(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(constants: Any, floats: Any, *rest: Any) -> Any:
                pick = functools.partial(jax.tree.map, lambda a, b: b if a is None else a, is_leaf=lambda x: x is None)
                return function(constants[0], pick(floats, constants[1]), *rest)

            return call

        def forward(experts: Array, operands: Operands, saving: bool) -> tuple[Array, Saved | None]:
            return opaque_if_mapped(functools.partial(self._forward, problem, config, saving), experts, operands)

        def backward(experts: Array, operands: Operands, saved: Saved, _: Array, d_out: Array) -> Operands:
            return opaque_if_mapped(
                functools.partial(self._backward, problem, config), experts, operands, *saved, d_out
            )

        plain = functools.partial(self.fallback.by_default, problem)
        constants = experts, jax.tree.map(lambda each: None if is_float(each) else each, operands)
        functions = joined(plain), joined(forward), joined(backward)
        return with_kernels(*functions, constants, _floats(operands), self.site.expected)

    def _forward(
        self, problem: Layer, config: Config, saving: bool, experts: Array, operands: Operands
    ) -> tuple[Array, Saved | None]:
        (first, second), rows = problem.products(operands.x.dtype.name), self.forward.tile_rows(config)
        routing, gating = route(self.launch, experts, operands.groups, rows), _gating(problem, operands)
        multiply, x = _Groups(self.forward, routing, rows).multiply, Routed(operands.x, routing.tokens, routing.table)
        if first.storage or problem.activation.formula is None:
            both: Any = multiply(first, x, operands.w_in, config)
            hidden = gating.apply(self.launch, both, experts, routing.pairs)
        else:
            hidden, both = self.forward.gated_matmul(first, config, x, operands.w_in, gating, saving)
        terms = multiply(second, Routed(hidden), operands.w_out)
        out = combine(self.launch, terms, experts, routing, problem.dtype, operands.weights, operands.bias_out)
        return out, (routing, both) if saving else None

    def _backward(
        self,
        problem: Layer,
        config: Config,
        experts: Array,
        operands: Operands,
        routing: Routing,
        both: Array,
        d_out: Array,
    ) -> Operands:
        x, w_in, w_out, weights, bias_in, bias_out, _ = operands
        groups, dtype = _Groups(self.backward, routing, self.forward.tile_rows(config)), x.dtype.name
        (first, second), d_terms = problem.products(dtype), Routed(d_out.astype(dtype), routing.tokens)
        d_hidden = groups.multiply(second._replace(transpose_w=not problem.transpose_w), d_terms, w_out)
        found = _gating(problem, operands).pull_back(self.launch, both, experts, routing.pairs, weights, d_hidden)
        d_both, weighted, d_weights, d_captured = found
        d_rows = groups.multiply(first._replace(transpose_w=not problem.transpose_w), Routed(d_both), w_in)
        if bias_out is not None:
            with_each = dot("td,ed->te", d_out, bias_out, jnp.result_type(d_out, bias_out))
            own = jnp.take_along_axis(with_each, experts.clip(0, operands.groups - 1), 1)
            d_weights += jnp.where(experts >= 0, own, 0)
        gradients = Operands(
            combine(self.launch, d_rows, experts, routing, dtype),
            groups.of_matrices(first, w_in, Routed(x, routing.tokens), Routed(d_both)),
            groups.of_matrices(second, w_out, Routed(weighted), d_terms),
            d_weights.astype(weights.dtype),
            None if bias_in is None else groups.of_bias(bias_in, jnp.ones(routing.pairs.shape), Routed(d_both)),
            None if bias_out is None else groups.of_bias(bias_out, weights.ravel()[routing.pairs], d_terms),
            [each if is_float(like) else like for each, like in zip(d_captured, operands.captured, strict=True)],
        )
        return _floats(gradients)


@dataclasses.dataclass(frozen=True)
class _Groups:
    """The GEMMs of one backend over the rows of one routing, whose table has tiles of `rows`."""

    kernels: Launched
    routing: Routing
    rows: int

    def multiply(self, problem: Product, x: Routed, w: Array | Packed, config: Config | None = None) -> Array:
        bounds, sizes, offset = self.routing[3:6]

        def multiply(problem: Product, x: Routed, w: Array | Packed, bounds: Array) -> Array:
            own = config or self.kernels.configure(problem, x, w, bounds)
            if isinstance(w, Packed) and w.group_index is not None:
                # Act-order permutes each row for its own matrix, and so copies it anyway.
                rows = x.source if x.tokens is None else x.source[x.tokens]
                return self.kernels.matmul(problem, own, rows, w, bounds, sizes, offset)
            x = x._replace(table=self.routing.table if self.kernels.tile_rows(own) == self.rows else None)
            return self.kernels.matmul(problem, own, x, w, bounds, sizes, offset)

        return in_range(multiply, problem, x, w, bounds)

    def _outer(self, a: Routed, b: Routed, dtype: str) -> Array:
        bounds = self.routing.bounds
        like = jax.ShapeDtypeStruct((bounds.shape[0] - 1, a.shape[1], b.shape[1]), a.dtype)
        return self.kernels.weight_gradient(
            self.kernels.configure(Product(dtype), a, like, bounds), a, b, bounds, dtype
        )

    def of_matrices(self, problem: Product, w: Array | Packed, rows: Routed, d_rows: Routed) -> Array | Packed:
        """The gradient in w, or in its scales and zero points. The latter is dead code unless they are trained."""
        a, b = (d_rows, rows) if problem.transpose_w else (rows, d_rows)
        if not (problem.storage and isinstance(w, Packed)):
            return self._outer(a, b, problem.dtype)
        storage = problem.storage._replace(dtype="float32")

        def decoded(floats: dict[str, Array]) -> Array:
            return decode(without_empty_groups(w._replace(**floats), self.routing.bounds), storage)

        if not (floats := {name: each for name, each in _floats(w)._asdict().items() if each is not None}):
            return w
        return w._replace(**jax.vjp(decoded, floats)[1](self._outer(a, b, "float32"))[0])

    def of_bias(self, bias: Array, factors: Array, d_rows: Routed) -> Array:
        """Each group's weighted sum of rows, as a product whose left operand is just wide enough for TMA."""
        left = jnp.broadcast_to(factors.astype(d_rows.dtype)[:, None], (factors.shape[0], 8))
        return self._outer(Routed(left), d_rows, "float32")[:, 0].astype(bias.dtype)


def _floats(arrays: Any) -> Any:
    return jax.tree.map(lambda each: each if is_float(each) else None, arrays)


def _gating(problem: Layer, operands: Operands) -> Gating:
    return Gating(problem.activation, operands.bias_in, operands.captured, operands.groups)


def _jobs(problem: Layer, experts: Array, operands: Operands) -> list[tuple[Any, ...]]:
    """What a backend is told of each of the two GEMMs."""
    length, x = experts.shape[0] * experts.shape[1], operands.x
    index, bounds = (jax.ShapeDtypeStruct((each,), "int32") for each in (length, operands.groups + 1))
    rows = Routed(x, index), Routed(jax.ShapeDtypeStruct((length, problem.activation.width), x.dtype))
    return list(zip(problem.products(x.dtype.name), rows, operands[1:3], [bounds] * 2, strict=True))
