"""A call on DTensors: each process runs the operation on its own shards.

An operation gives its arguments' layouts, such as "b.h." for (B, T, H, D), with one for each rank that is allowed.
Axes with one letter are split as the first argument's is, and a dot stays whole. What cannot stay split is gathered.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from kernfold._core.errors import UnsupportedError, ValidationError
from kernfold._core.torch.functions import Recorded
from kernfold._core.torch.structure import flattened, unflattened
from kernfold._core.torch.traits import Given


class _Operand(NamedTuple):
    name: str
    tensor: DTensor
    layout: str | None  # None if the operation has none for it.


class _Split(NamedTuple):
    mesh: DeviceMesh
    # The letter that each axis of the mesh splits, or "".
    letters: list[str]

    def part(self, letters: Collection[str]) -> tuple[int, int]:
        """Which part this process has, and of how many."""
        index, count = 0, 1
        for axis, letter in enumerate(self.letters):
            if letter and letter in letters:
                size = self.mesh.size(axis)
                index, count = index * size + self.mesh.get_local_rank(axis), count * size
        return index, count

    def placements(self, layout: str, otherwise: Placement) -> list[Placement]:
        return [Replicate() if not x else Shard(layout.index(x)) if x in layout else otherwise for x in self.letters]


def on_shards(call: Callable[[Given], Any], layouts: Mapping[str, str], given: Given, writes: Collection[str]) -> Any:
    """`layouts` has lists of names as its keys, and the first that is given decides the split."""
    forms = {name: each.split() for names, each in layouts.items() for name in names.split()}
    tensors: dict[str, list[Tensor]] = {name: [] for name in given}
    structures = {name: flattened(name, value, tensors[name]) for name, value in given.items()}
    mesh = next(x.device_mesh for each in tensors.values() for x in each if isinstance(x, DTensor))
    operands = [
        _Operand(name, _on(mesh, name, x), _layout(forms.get(name, []), given[name], x))
        for name, each in tensors.items()
        for x in each
    ]
    first = next((each for name in forms for each in operands if each.name == name), None)
    split = _split(mesh, first, operands)

    shards = iter([_shard(split, each, each.name in writes) for each in operands])
    local = {name: unflattened(each, shards) for name, each in structures.items()}
    whole = dict(zip(first.layout or "", first.tensor.shape, strict=False)) if first else {}
    starts = [whole.get(letter, 0) * index // count for letter in "bh" for index, count in [split.part([letter])]]
    local = {name: each.shifted(name, *starts) if isinstance(each, Recorded) else each for name, each in local.items()}
    if isinstance(local.get("key"), Tensor) and "dropout" in local:
        local["key"] = local["key"].view(torch.int32) + split.part(split.letters)[0]
    if local.get("reduction") in ("mean", "sum"):
        return _reduced(call, local, split)

    results: list[Tensor] = []
    structure = flattened("A result", call(local), results)
    # A result is laid out as the first argument, as far as it goes, unless the operation says otherwise.
    found = [((first and first.layout) or "")[: each.ndim] for each in results]
    for at, each in enumerate(results[1:], 1):
        found[at] = _layout(forms.get("states" if each.is_floating_point() else "indices", []), each, each) or found[at]
    placed = [
        DTensor.from_local(each.contiguous(), mesh, split.placements(layout, Replicate()), run_check=False)
        for each, layout in zip(results, found, strict=True)
    ]
    return unflattened(structure, iter(placed))


def _reduced(call: Callable[[Given], Tensor], local: Given, split: _Split) -> DTensor:
    """A loss's sum or mean over the tokens of all processes."""

    def added(term: Tensor) -> DTensor:
        whole = DTensor.from_local(term, split.mesh, split.placements("", Partial()), run_check=False)
        return whole.redistribute(split.mesh, [Replicate()] * split.mesh.ndim)

    total = added(call({**local, "reduction": "sum"}))
    if local["reduction"] == "sum":
        return total
    hidden, labels = local["hidden"], local.get("labels")
    is_counted = torch.ones(hidden.shape[:-1], dtype=torch.bool, device=hidden.device)
    if labels is not None:
        is_counted = torch.as_tensor(labels, device=hidden.device).long() != local.get("ignore_index", -100)
    count = added(is_counted.sum())
    return cast(DTensor, torch.where(count == 0, math.nan, total / count.clamp(min=1)))


def _on(mesh: DeviceMesh, name: str, tensor: Tensor) -> DTensor:
    if not isinstance(tensor, DTensor):
        return DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim, run_check=False)
    if tensor.device_mesh != mesh:
        raise ValidationError(f"{name} is on {tensor.device_mesh}, but another argument is on {mesh}. Use one mesh.")
    return tensor


def _layout(forms: Sequence[str], argument: object, tensor: Tensor) -> str | None:
    """The form "*" is that of an argument that every process needs whole."""
    if isinstance(argument, Recorded) or not tensor.ndim or "*" in forms:
        return ""
    if not isinstance(argument, Tensor | tuple | list):
        return "" if "." * getattr(argument, "ndim", 0) in forms else None
    return next((form for form in forms if len(form) == tensor.ndim), None)


def _split(mesh: DeviceMesh, first: _Operand | None, operands: Sequence[_Operand]) -> _Split:
    if first is None or not first.layout or any([each.layout is None for each in operands]):
        return _Split(mesh, [""] * mesh.ndim)
    letters = [first.layout[x.dim].strip(".") if type(x) is Shard else "" for x in first.tensor.placements]

    def stays(letter: str) -> bool:
        count = _Split(mesh, letters).part([letter])[1]
        for each in operands:
            if each.layout and letter in each.layout:
                size = each.tensor.shape[each.layout.index(letter)]
                # With fewer KV heads than processes, each takes the one that its own heads read.
                is_shared = (
                    each is not first and letter in "bh" and (size == 1 or (letter == "h" and count % size == 0))
                )
                if size % count and not is_shared:
                    return False
        return True

    return _Split(mesh, [letter if letter and stays(letter) else "" for letter in letters])


def _shard(split: _Split, operand: _Operand, is_written: bool) -> Tensor:
    tensor, layout = operand.tensor, operand.layout or ""
    parts = [split.part([letter]) for letter in layout]
    shared = [axis for axis, (_, count) in enumerate(parts) if tensor.shape[axis] % count]
    layout = "".join(["." if axis in shared else letter for axis, letter in enumerate(layout)])
    placements = split.placements(layout, Replicate())
    if is_written and (
        tuple(placements) != tuple(tensor.placements) or any([x and x not in layout for x in split.letters])
    ):
        raise UnsupportedError(
            f"{operand.name} is written in place, so it must be split evenly by the same heads as the other arguments, "
            f"or like them not at all. It has the placements {tensor.placements}."
        )
    if tuple(placements) != tuple(tensor.placements):
        tensor = tensor.redistribute(split.mesh, placements)
    # What several processes read has the sum of their gradients.
    local = tensor.to_local(grad_placements=split.placements(layout, Partial()))
    for axis in shared:
        local = local.narrow(axis, local.shape[axis] * parts[axis][0] // parts[axis][1], 1)
    return local
