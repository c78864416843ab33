"""Where a pairwise call may run: the `device` option, and which arrays leave the CPU unasked."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._core.errors import ValidationError
from kernfold._core.options import Options
from kernfold._core.runtime import devices
from kernfold._core.runtime.arrays import Target
from kernfold._pairwise.dispatch.ops import BACKENDS


class Placement(NamedTuple):
    target: Target
    device: devices.Device | None  # the one that the option asks for
    backend: str | None  # the one that is asked for, by name or through its device

    def why_not(self, name: str, travels: bool) -> str | None:
        """`travels` says that the work would pay for a copy to an NVIDIA GPU."""
        backend = BACKENDS[name]
        if (device := self.device) is not None:
            if backend.has_devices and name != device.backend:
                return f"the device option asks for entry {device.index} of kf.devices(), which is {device.backend}'s"
        elif self.backend is None and self.target.platform == "cpu" and backend.copies_host_arrays:
            if backend.is_on_request or self.target.framework != "NumPy":
                return "the arrays are on the CPU"
            return None if travels else "the work would not pay for the copy"
        return None


def _is_on_request(name: str | None) -> bool:
    return name in BACKENDS and BACKENDS[name].is_on_request


def place(options: Options, target: Target) -> Placement:
    is_copied = target.framework == "NumPy" or (target.platform == "cpu" and _is_on_request(options.backend))
    if options.device is None or not is_copied:
        return Placement(target, None, options.backend)
    for device, ordinal in devices.with_ordinals():
        if device.index == options.device:
            implied = str(device.backend) if _is_on_request(device.backend) else None
            return Placement(target._replace(ordinal=ordinal), device, options.backend or implied)
    raise ValidationError(
        f"device is {options.device}, but kf.devices() lists only {len(devices.devices())}, counted from 0."
    )
