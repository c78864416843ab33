"""`quantize` and `dequantize`. A format's description is its definition, so backends differ only in precision."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kernfold._core.dispatch.backend import Config, Routine
from kernfold._matmul.problems.formats import Storage


class Conversion(Routine):
    def __init__(self, convert: Callable[[Any, Storage, str], Any], working: str) -> None:
        self._convert, self._working = convert, working

    def run(self, problem: Storage, config: Config, *arrays: Any) -> Any:
        return self._convert(arrays[0], problem, self._working)
