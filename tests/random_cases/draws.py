"""Drawing arguments, and finding a backend that takes them."""

import contextlib
import functools

import jax
import numpy as np

import kernfold as kf


@functools.cache
def on_gpu():
    return jax.default_backend() == "gpu"


class Draw:
    """A seeded generator. Choices that have a name are noted, for the report of a fault."""

    def __init__(self, seed, notes=None):
        self.rng, self.notes = np.random.default_rng(seed), {} if notes is None else notes

    def note(self, name, value):
        if name:
            self.notes[name] = value
        return value

    def one(self, name, *choices):
        return self.note(name, choices[self.rng.integers(len(choices))])

    def chance(self, name, share):
        happens = bool(self.rng.random() < share)
        return self.note(happens and name, happens)

    def some(self, share, **choices):
        """Some of the keywords, each with one of its values."""
        return {name: self.one(name, *values) for name, values in choices.items() if self.chance(None, share)}

    def length(self, name, most):
        """Often beside the edge of a tile."""
        edges = [2**power + step for power in range(1, 20) for step in (-1, 0, 1) if 2**power + step <= most]
        return self.one(name, self.one(None, *edges or [1]), *self.rng.integers(1, most + 1, 2).tolist())

    def bounds(self, count, total):
        """Where `count` runs start, and where the last ends. Some are empty, and some have one item."""
        cuts = self.rng.integers(0, total + 1, count)
        cuts = np.where(self.rng.random(count) < 0.3, cuts[:1] + self.rng.integers(0, 2, count), cuts)
        return np.sort([0, *cuts.clip(0, total)]).astype("int32")

    def labels(self, count, total):
        return np.searchsorted(self.bounds(count - 1, total)[1:], np.arange(total), "right").astype("int32")

    def ids(self, labels, dtype="int32"):
        """Small labels in their order, moved to where a float32 cannot tell them apart."""
        limits = np.iinfo(dtype)
        return labels.astype(dtype) + self.one(None, 0, limits.max // 64, limits.max - 100, limits.min)

    def junk(self):
        """What stands in the places that nothing may read."""
        return self.one("junk", np.nan, np.nan, np.inf, -np.inf)

    def magnitude(self, dtype):
        """1, or a power of 2 near an end of the dtype's range. It leaves room for sums and for small weights."""
        exponent = 5 if dtype == "float16" else 90
        return 2.0 ** self.one("exponent", 0, 0, 0, exponent, -exponent)

    def normal(self, *shape, dtype="float32", scale=1):
        return np.asarray(
            self.rng.standard_normal(shape, "float64" if dtype == "float64" else "float32") * scale
        ).astype(dtype)


def scaled(array, factor):
    return (array.astype("float64") * factor).astype(array.dtype)


def filled(array, where, junk):
    return np.where(where, np.array(junk, array.dtype), array)


class Backends:
    """Runs a program's cases on the first backend that takes them: a drawn one, or else the default."""

    def __init__(self, draw, *on_a_gpu, on_a_cpu="xla"):
        drawn = draw.one(None, *on_a_gpu)
        self._names = [drawn if on_gpu() else on_a_cpu if drawn else "xla", None]

    def run(self, draw, function, *arguments):
        with contextlib.suppress(kf.UnsupportedError):
            return self._first(draw, function, arguments)
        self._names = self._names[-1:]
        return self._first(draw, function, arguments)

    def _first(self, draw, function, arguments):
        draw.note("backend", self._names[0] or "default")
        with kf.options(backend=self._names[0]):
            return jax.device_get(function(*arguments))
