"""Recording a user's function of tensors, such as `score`, as a text and the tensors that it reads.

The function runs on placeholders at every call, so nothing that it closes over can be stale. torch.fx would take
milliseconds for that, and Dynamo could not trace through it. `translation.py` reads the text.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from jax import Array
from torch import Tensor
from torch._C._dynamo import eval_frame

from kernfold._core.errors import KernfoldError, ValidationError
from kernfold._core.jax import arguments
from kernfold._core.torch.examples import example_result, first_line
from kernfold._core.torch.lookups import Watch
from kernfold._core.torch.translation import translated

_SIGNATURES = {"score": "score(s, b, h, i, j)", "mask": "mask(b, h, i, j)", "activation": "activation(gate, up)"}
_BINARY = {
    **{name: name for name in ("add", "sub", "mul", "div", "pow", "matmul")},
    **{name: f"bitwise_{name}" for name in ("and", "or", "xor")},
    **{"truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
}
_OPERATORS = {
    **{f"__{name}__": name for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "getitem")},
    **{f"__{name}__": meaning for name, meaning in _BINARY.items()},
    "__invert__": "bitwise_not",
}
_REFLECTED = {f"__r{name}__": meaning for name, meaning in _BINARY.items()}
_IN_PLACE = {f"__i{name}__": meaning for name, meaning in _BINARY.items()}
# The numbers in these operations may become operands. Elsewhere a number may be an axis or a size.
_ARITHMETIC = {*_OPERATORS.values(), "where", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill", "full_like"}
_ARITHMETIC |= {"fmod", "divide", "true_divide", "multiply", "subtract"}
_GROWING = {"add", "mul", "multiply", "square", "pow", "bitwise_left_shift", "sum", "prod", "dot", "matmul"}
# The result of these may share memory with their first operand, if it has the same dtype.
_VIEWS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "int", "long", "bool", "contiguous", "detach"}
_VIEWS |= {"getitem", "select", "narrow", "view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "expand"}
_VIEWS |= {"permute", "transpose", "movedim", "t", "as_tensor", "positive"}
_LARGE = 2**24
# By whether a number is a float, and whether its function has 64 bits.
_NUMBER_DTYPES = (torch.int32, torch.int64), (torch.float32, torch.float64)
_QUESTIONS = {"__get__", "__len__", "__repr__", "size", "dim", "numel", "is_floating_point", "result_type"}
_REFUSALS = {
    "__bool__": "it calls bool() on a value, as if, and, or, not, min and max do",
    "__int__": "it calls int() on a value",
    "__float__": "it calls float() on a value, as the functions of math do",
    "__index__": "it indexes something that is no tensor",
    "__array__": "it passes a value to NumPy or JAX",
    "__setitem__": "it assigns to a part of a tensor",
}
# The numbers with which each function was first recorded.
_first_numbers: dict[tuple[object, str], list[str]] = {}
# The dtype and the shape of a step's result, by the step and those of its operands.
_types: dict[tuple[object, ...], tuple[torch.dtype, torch.Size]] = {}
_MOST_TYPES = 4096


class Recorded:
    """Each line of `text` assigns a number n0, n1, … or a value v0, v1, …, and the last is the result.

    The first values are the function's arguments, and t0, t1, … are the `tensors`. With JAX's arrays in their place,
    this is a function of JAX's arrays.
    """

    def __init__(self, text: str, needs_x64: bool, tensors: Sequence[Any]) -> None:
        self.text, self.needs_x64, self.tensors = text, needs_x64, tensors

    def tree_flatten(self) -> tuple[Sequence[Any], tuple[str, bool]]:
        return self.tensors, (self.text, self.needs_x64)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, bool], tensors: Sequence[Any]) -> Recorded:
        name = "A tensor that a function reads"
        return cls(*static, [arguments.array(name, each) if isinstance(each, Array) else each for each in tensors])

    def shifted(self, name: str, first_item: int, first_head: int) -> Recorded:
        """Return the `score` or `mask` of a shard, whose b and h start here."""
        starts = enumerate((first_item, first_head), int(name == "score"))
        lines = "".join([f"v{at} = add(v{at}, {start})\n" for at, start in starts if start])
        return Recorded(lines + self.text, self.needs_x64, self.tensors)

    def __call__(self, *given: Array) -> Array:
        return translated(self.text, self.tensors, given)

    def strays(self, ends: Mapping[int, tuple[Any, Any]], is_tight: bool, *given: Array) -> list[Array]:
        """For each index that may be out of range, whether it is. `Watch` describes the first two arguments."""
        watch = Watch(given, ends, is_tight)
        translated(self.text, self.tensors, given, watch)
        return watch.strays


def recorded(given: dict[str, Any]) -> None:
    """Replace the functions among an operation's arguments by their records."""
    for name in _SIGNATURES:
        if callable(given.get(name)):
            like = next(each for each in given.values() if isinstance(each, Tensor))
            given[name] = record(name, given[name], like, _hidden_width(given) if name == "activation" else 0)


def _hidden_width(given: dict[str, Any]) -> int:
    """F of an expert layer, whose call refuses a w_out of any other rank."""
    shape = getattr(given.get("w_out"), "shape", ())
    return shape[2 if given.get("transpose_w") else 1] if len(shape) == 3 else 1


def record(name: str, function: Callable[..., Any] | Recorded, like: Tensor, width: int = 0) -> Recorded:
    """Record the argument `name` of an operation whose first operand is `like`. An activation takes rows so wide."""
    if isinstance(function, Recorded):
        return function
    tape = _Tape(_SIGNATURES[name], like.device)
    wide = torch.float64 if like.dtype == torch.float64 else torch.float32
    if name == "activation":
        given = [tape.placeholder(wide, (1, width)) for _ in range(2)]
    else:
        given = [tape.placeholder(dtype, ()) for dtype in [wide] * (name == "score") + [torch.int32] * 4]
    try:
        result = tape.run(function, given)
    except KernfoldError:
        raise
    except (TypeError, IndexError, RuntimeError) as error:
        raise tape.error(first_line(error)) from error
    if not isinstance(result, Tensor | int | float):
        raise ValidationError(f"{tape.signature} must return a tensor, but it returned a {type(result).__name__}.")
    tape.varies(result)
    steps = "\n".join([*tape.lines, tape.written(result, False)])
    needs_x64 = tape.needs_x64()
    return Recorded(tape.assignments(function, steps, needs_x64) + steps, needs_x64, tuple(tape.tensors))


# After a graph break, Dynamo would compile each function that `record` calls by itself, and the tape would miss steps.
# With this, it traces `record` whole or not at all.
_skip = eval_frame._FrameAction.SKIP
eval_frame.set_code_exec_strategy(record.__code__, eval_frame._FrameExecStrategy(_skip, _skip))


class _Tape(torch.overrides.TorchFunctionMode):
    """Writes down each operation on a placeholder. Other operations just run."""

    def __init__(self, signature: str, device: torch.device) -> None:
        super().__init__()
        self.signature, self.device = signature, device
        self.is_compiling, self.has_gradients = torch.compiler.is_compiling(), torch.is_grad_enabled()
        self.lines: list[str] = []
        self.tensors: dict[Tensor, str] = {}
        self.numbers: list[Any] = []
        self.values: dict[Tensor, str] = {}
        # What each view is a view of, and the tensors that have changed through another one.
        self.bases: dict[Tensor, Tensor] = {}
        self.stale: dict[Tensor, None] = {}
        self.operand_types: list[object] = []
        self.dtypes: list[torch.dtype] = []
        self.may_overflow = False

    def run(self, function: Callable[..., Any], given: Sequence[Tensor]) -> Any:
        if not self.is_compiling:
            with self:
                return function(*given)
        from kernfold._core.torch import dynamo

        dynamo.allow_mode(self)
        start = dynamo.functions_traced()
        with self:
            result = function(*given)
        if self.has_gradients and (name := dynamo.autograd_function_since(start)):
            raise self.error(f"it applies {name}, an autograd.Function, whose backward would be lost")
        return result

    def error(self, cause: str) -> ValidationError:
        return ValidationError(
            f"{self.signature} could not be traced: {cause}. Its arguments are tensors with no values, so use "
            "PyTorch's functions, write &, | and torch.where in place of and, or and if, and index only tensors."
        )

    def placeholder(self, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        # What is made of a meta tensor behind the tape's back cannot pass for a constant.
        tensor = torch.empty(shape, dtype=dtype, device="meta")
        if self.is_compiling:
            from kernfold._core.torch.dynamo import show_device

            show_device(tensor, self.device)
        self.values[tensor] = f"v{len(self.values)}"
        return tensor

    def __torch_function__(
        self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.varies([*args, *kwargs.values()]):
            if self.is_compiling:
                # The result of Python's `abs` shows the device that placeholders really have.
                args, kwargs = [self._placed(x) for x in args], {key: self._placed(x) for key, x in kwargs.items()}
            return function(*args, **kwargs)
        name = f"{function.__name__}"
        if isinstance(function, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
            # Another library's operator may share a name with one of PyTorch's, and mean something else.
            space, name = f"{function}".split(".")[:2]
            if space != "aten":
                raise self.error(f"it calls {function}, which is none of PyTorch's own operations")
        if name in _QUESTIONS:
            return (
                self.device if name == "__get__" and function.__self__ is Tensor.device else function(*args, **kwargs)
            )
        if name in _REFUSALS:
            raise self.error(_REFUSALS[name])
        if self.has_gradients and not torch.is_grad_enabled():
            raise self.error(f"it calls {name} under no_grad or in an autograd.Function, where detach() would do")
        if "out" in kwargs and kwargs["out"] is not None:
            raise self.error(f"it calls {name} with out=")
        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: x for key, x in kwargs.items() if key != "input"}
        if kwargs.get("inplace"):
            name, kwargs = f"{name}_", {**kwargs, "inplace": False}
        if name == "unbind":
            rows = self._step("movedim", (args[0], args[1] if len(args) > 1 else kwargs.get("dim", 0), 0), {})
            return tuple([self._step("select", (rows, 0, at), {}) for at in range(rows.shape[0])])
        if name in _REFLECTED:
            return self._step(_REFLECTED[name], args[::-1], kwargs)
        if function is Tensor.where and len(args) > 1:
            return self._step(name, (args[1], args[0], *args[2:]), kwargs)
        if name in _IN_PLACE or (name[-1] == "_" and name[0] != "_"):
            result = self._step(_IN_PLACE.get(name, name[:-1]), args, kwargs)
            self.values[args[0]] = self.values[self._step("to", (result, args[0].dtype), {})]
            base = self.bases.get(args[0], args[0])
            for each in [base, *[view for view, its in self.bases.items() if its is base]]:
                if each is not args[0]:
                    self.stale[each] = None
            return args[0]
        return self._step(_OPERATORS.get(name, name), args, kwargs)

    def _placed(self, value: object) -> object:
        return self.device if isinstance(value, torch.device) and value.type == "meta" else value

    def varies(self, value: object) -> bool:
        """Whether it holds a placeholder. Any step that Dynamo took unseen is written down first."""
        if isinstance(value, Tensor):
            if self.is_compiling and value.is_meta and value not in self.values:
                from kernfold._core.torch.dynamo import operand_of_abs

                if (operand := operand_of_abs(value, list(self.values))) is not None:
                    self.values[value] = self.values[self._step("abs", (operand,), {})]
            return value in self.values
        if isinstance(value, tuple | list):
            return any([self.varies(each) for each in value])
        return isinstance(value, slice) and self.varies((value.start, value.stop, value.step))

    def _step(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Tensor:
        may_vary, self.operand_types = name in _ARITHMETIC, []
        written = [self.written(each, may_vary) for each in args]
        written += [f"{key}={self.written(each, may_vary)}" for key, each in kwargs.items()]
        call = f"{name}({', '.join(written)})"
        self.lines.append(f"v{len(self.values)} = {call}")
        key = call, torch.get_default_dtype(), *self.operand_types, *(self.numbers if name == "getitem" else ())
        if self.is_compiling:
            found = self._type(name, args, kwargs)
        elif (found := _types.get(key)) is None:  # type: ignore[assignment]
            if len(_types) > _MOST_TYPES:
                _types.clear()
            found = _types[key] = self._type(name, args, kwargs)
        if found[0] == torch.int64 and name in _GROWING:
            wide = [each for each in args if isinstance(each, Tensor) and each.dtype == torch.int64]
            self.may_overflow |= name != "add" or len(wide) > 1
        result = self.placeholder(*found)
        is_view = name in _VIEWS and isinstance(args[0], Tensor) and args[0].dtype == found[0]
        if is_view and not (name == "getitem" and self.varies(args[1])):
            self.bases[result] = self.bases.get(args[0], args[0])
        return result

    def _type(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[torch.dtype, torch.Size]:
        try:
            result = example_result(name, args, kwargs)
        except (TypeError, IndexError, RuntimeError) as error:
            raise self.error(f"it calls {name}: {first_line(error)}") from error
        if not isinstance(result, Tensor):
            raise self.error(f"it calls {name}, whose result is not one tensor")
        return result.dtype, result.shape

    def written(self, value: Any, may_vary: bool) -> str:
        if isinstance(value, Tensor):
            if value in self.stale:
                raise self.error("it reads a tensor that it has changed in place through a view")
            self.operand_types += value.dtype, value.shape
            self.dtypes.append(value.dtype)
            return self.values[value] if value in self.values else self._operand(value)
        if isinstance(value, np.generic):
            value = value.item()
        if may_vary and isinstance(value, int | float | torch.SymInt) and not isinstance(value, bool):
            self.operand_types.append(isinstance(value, int))
            self.numbers.append(value)
            return f"n{len(self.numbers) - 1}"
        if isinstance(value, tuple | list):
            items = "".join([self.written(each, may_vary) + ", " for each in value])
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        if isinstance(value, slice):
            if self.varies(value):
                raise self.error("it takes a slice between values")
            return f"slice{self.written((value.start, value.stop, value.step), False)}"
        if isinstance(value, torch.device):
            return "'cpu'"
        if value is None or value is Ellipsis or isinstance(value, int | float | str | torch.dtype):
            return repr(value)
        raise self.error(f"it computes with a {type(value).__module__}.{type(value).__name__}, which is no tensor")

    def _operand(self, tensor: Tensor) -> str:
        device = self.device
        if tensor.device != device:
            if tensor.is_meta:
                raise self.error("it reads a value from TorchScript, torch.func, an attribute or another call")
            if tensor.ndim or tensor.device.type != "cpu":
                raise ValidationError(
                    f"{self.signature} reads a tensor on {tensor.device}, but the operands are on {device}. "
                    "Move it there."
                )
            # A copy would make the host wait, and cannot be part of a CUDA graph.
            copies = tensor.requires_grad or self.is_compiling
            tensor = tensor.to(device) if copies else torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
        if tensor not in self.tensors:
            self.tensors[tensor] = f"t{len(self.tensors)}"
        return self.tensors[tensor]

    def needs_x64(self) -> bool:
        """GPU kernels have no 64-bit types. So int64, PyTorch's default, is narrowed unless it is likely to matter."""
        integers = [abs(each) for each in self.numbers if isinstance(each, int)]
        if torch.float64 in self.dtypes or any([each >= 2**31 for each in integers]):
            return True
        if torch.int64 not in self.dtypes:
            return False
        if self.may_overflow or any([each >= _LARGE for each in integers]):
            return True
        # Where values cannot be read, the program checks that they fit.
        is_known = self.device.type == "cpu" and not self.is_compiling
        tables = [x for x in self.tensors if is_known and type(x) is Tensor and x.dtype == torch.int64 and x.numel()]
        return any([bool(each.abs().max() >= _LARGE) for each in tables])

    def assignments(self, function: object, steps: str, needs_x64: bool) -> str:
        """Return the lines that give the numbers. One that has changed becomes an operand, and needs no new kernel."""
        if not self.numbers:
            return ""
        if self.is_compiling:
            is_static = torch.fx.experimental.symbolic_shapes.has_static_value
            constants = [repr(number) if is_static(number) else None for number in self.numbers]
        else:
            # Only the first call counts, so that a checkpointed layer runs the same program both times.
            now = [repr(number) for number in self.numbers]
            first = _first_numbers.setdefault((getattr(function, "__code__", None), steps), now)
            constants = [each if each == was else None for each, was in zip(now, first, strict=True)]
        lines = ""
        for at, (number, constant) in enumerate(zip(self.numbers, constants, strict=True)):
            dtype = _NUMBER_DTYPES[int(isinstance(number, float))][int(needs_x64)]
            value = constant or f"number({self._operand(_scalar(number, dtype, self.device))})"
            lines += f"n{at} = {value}\n"
        return lines


def _scalar(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put a number on a device with no copy from the host."""
    if torch.compiler.is_compiling():
        # Dynamo would compile `full` again for each float.
        return torch.ones((), dtype=dtype, device=device) * number
    return torch.full((), number, dtype=dtype, device=device)
