"""Where a pairwise call may run: the `device` option, and which arrays leave the CPU unasked."""

from __future__ import annotations

from typing import NamedTuple

from kernfold._core.errors import ValidationError
from kernfold._core.options import Options
from kernfold._core.runtime import devices
from kernfold._core.runtime.arrays import Target

# These take arrays on the CPU, of any framework, but only when they are asked for.
_ON_REQUEST = ("hip", "opencl", "sycl")
_WITH_DEVICES = ("cuda", "llvm", *_ON_REQUEST)


class Placement(NamedTuple):
    target: Target
    device: devices.Device | None  # the one that the option asks for
    backend: str | None  # the one that is asked for, by name or through its device

    def why_not(self, name: str, travels: bool) -> str | None:
        """`travels` says that the work would pay for a copy to an NVIDIA GPU."""
        if (device := self.device) is not None:
            if name in _WITH_DEVICES and name != device.backend:
                return f"the device option asks for entry {device.index} of kf.devices(), which is {device.backend}'s"
        elif self.backend is None and self.target.platform == "cpu":
            if name == "cuda" and self.target.framework == "NumPy":
                return None if travels else "the work would not pay for the copy"
            if name == "cuda" or name in _ON_REQUEST:
                return "the arrays are on the CPU"
        return None


def place(options: Options, target: Target) -> Placement:
    is_copied = target.framework == "NumPy" or (target.platform == "cpu" and options.backend in _ON_REQUEST)
    if options.device is None or not is_copied:
        return Placement(target, None, options.backend)
    for device, ordinal in devices.with_ordinals():
        if device.index == options.device:
            implied = str(device.backend) if device.backend in _ON_REQUEST else None
            return Placement(target._replace(ordinal=ordinal), device, options.backend or implied)
    raise ValidationError(
        f"device is {options.device}, but kf.devices() lists only {len(devices.devices())}, counted from 0."
    )
