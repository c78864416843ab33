"""The public names and signatures, against the record of what has been released.

After adding to them, record the additions: python tests/test_public_interface.py
"""

import argparse
import ast
import dataclasses
import enum
import importlib
import inspect
import re
import sys
from pathlib import Path

import pytest

import kernfold as kf
from kernfold._cli.main import _parser
from kernfold._core import options
from kernfold._core.report import KernelReport, Report, TileReport
from kernfold._core.runtime.devices import Device
from kernfold._pairwise.linalg.cg import Solution
from kernfold._registry import catalogue

RECORD = Path(__file__).parent / "samples/public-interface.txt"
PROMISE = (
    "A program that works with one release of kernfold must work with the next. So a public name, flag, option or "
    "config key is never removed, an argument keeps its name, its position and its default, and a new argument has "
    "a default. Keep the old form working beside the new one. These break that promise:"
)
DROP_INS = "flax", "jax_nn", "pykeops", "pykeops.cluster", "pykeops.utils"
# Users get these from public functions, and never make one.
RESULTS = Device, KernelReport, Report, Solution, TileReport
# Special methods that are no operators. Which of them a record has depends on the version of Python.
SPECIAL = re.compile(r"__(init|new|repr|str|replace|getnewargs|annotate_func|setattr|delattr)__")


def signature(function):
    """Without annotations, and with `...` for a default that is no plain value."""

    def plain(parameter):
        is_plain = parameter.default is parameter.empty or is_literal(repr(parameter.default))
        return parameter.replace(annotation=parameter.empty, default=parameter.default if is_plain else ...)

    parameters = [plain(each) for each in inspect.signature(function).parameters.values() if each.name[0] != "_"]
    return str(inspect.Signature(parameters)).replace("=Ellipsis", "=...")


def is_literal(text):
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True


def is_ours(value):
    return getattr(value, "__module__", "").startswith("kernfold")


def members(path, owner):
    """A class's methods, operators, properties and fields."""
    fields = [field.name for field in dataclasses.fields(owner)] if dataclasses.is_dataclass(owner) else []
    for name in {*fields, *(name for base in owner.__mro__ if is_ours(base) for name in vars(base))}:
        value = getattr(owner, name, None)
        if not name.startswith("_"):
            yield f"{path}.{name}{signature(value) if inspect.isroutine(value) else ''}"
        elif name.endswith("__") and inspect.isfunction(value) and not SPECIAL.fullmatch(name):
            yield f"{path}.{name}{signature(value) if name == '__call__' else ''}"


def described(path, value):
    if isinstance(value, enum.EnumType):
        yield from (f"{path}.{member.name} is {member.value}" for member in value)
    elif isinstance(value, type) and issubclass(value, Exception):
        yield from (f"{path} is caught as {base.__name__}" for base in value.__mro__[:-3])
    elif isinstance(value, type):
        yield path + signature(value)
        yield from members(path, value)
    elif callable(value):
        yield path + signature(value)
    else:
        yield path
        if not inspect.ismodule(value):
            yield from members(path, type(value))


def python_names():
    for module in (kf, *(importlib.import_module(f"kernfold.compat.{name}") for name in DROP_INS)):
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in own if name[0] != "_"]):
            yield from described(f"{module.__name__.removeprefix('kernfold.compat.')}.{name}", getattr(module, name))
    for kind in RESULTS:
        yield from members(kind.__name__, kind)


def command_line(path, parser):
    yield path
    positions = [action for action in parser._actions if not action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, command in action.choices.items():
                yield from command_line(f"{path} {name}", command)
        elif not isinstance(action, argparse._HelpAction):
            has_default = not action.required and action.default != argparse.SUPPRESS
            for name in action.option_strings or [f"argument {positions.index(action) + 1}"]:
                yield f"{path} {name}" + f", by default {str(action.default)!r}" * has_default
                yield from (f"{path} {name} may be {choice}" for choice in action.choices or ())


def settings():
    yield from (f"option {name}, by default {value!r}" for name, value in options.Options()._asdict().items())
    sources = "".join(path.read_text("utf-8") for path in Path(kf.__file__).parent.rglob("*.py"))
    variables = {*options._VARIABLES.values(), *re.findall(r'"(KERNFOLD_[A-Z_]+)"', sources)}
    yield from (f"variable {name}" for name in variables)
    yield from (f"operation {name}" for name in kf.kernel_registry.operations())
    for operation, backends in catalogue.backends().items():
        for name, backend in backends.items():
            keys = ", ".join(f"{key}=..." for key in sorted(backend.choices))
            yield f"config of {operation} on {name}({keys and '*, '}{keys})"


def interface():
    """One line for each thing that a program may rely on."""
    return sorted({*python_names(), *command_line("command kernfold", _parser()), *settings()})


def by_name(lines):
    """Each line's signature, or None, by the rest of the line."""
    matches = (re.fullmatch(r"([\w. ]*\w)(\(.*\))", line) or (line, line, None) for line in lines)
    return {match[1]: match[2] for match in matches}


def takes_every_call(new, old):
    """Whether each call that fits the old signature means the same under the new one."""

    def read(text):
        given = ast.parse(f"lambda {text[1:-1]}: 0", mode="eval").body.args
        positions = [each.arg for each in (*given.posonlyargs, *given.args)]
        defaults = dict(zip(reversed(positions), reversed(given.defaults), strict=False))
        defaults |= {each.arg: value for each, value in zip(given.kwonlyargs, given.kw_defaults, strict=True) if value}
        keywords = {each.arg for each in (*given.args, *given.kwonlyargs)}
        keywords |= {stars for stars, each in (("*", given.vararg), ("**", given.kwarg)) if each}
        return positions, keywords, {name: ast.unparse(value) for name, value in defaults.items()}

    (positions, keywords, defaults), (old_positions, old_keywords, old_defaults) = read(new), read(old)
    return (
        (positions if "*" in old_keywords else positions[: len(old_positions)]) == old_positions
        and keywords >= old_keywords
        and defaults.items() >= old_defaults.items()
        and {*positions, *keywords} - {*old_positions, *old_keywords, "*", "**"} <= defaults.keys()
    )


def breaches(recorded, present):
    present = by_name(present)
    for name, old in by_name(recorded).items():
        if name not in present:
            yield f"{name}: gone"
        elif (new := present[name]) != old and not (new and old and takes_every_call(new, old)):
            yield f"{name}: was {old or 'an attribute'}, and is now {new or 'an attribute'}"


def test_the_interface_keeps_its_promise_and_is_recorded():
    recorded, present = RECORD.read_text("utf-8").splitlines(), interface()
    if broken := list(breaches(recorded, present)):
        pytest.fail("\n".join([PROMISE, *broken]), pytrace=False)
    if added := sorted({*present} - {*recorded}):
        advice = "These are new. If they are meant to last, record them: python tests/test_public_interface.py"
        pytest.fail("\n".join([advice, *added]), pytrace=False)


@pytest.mark.parametrize(
    ("new", "is_kept"),
    [
        ("f(a, b=1, *, c=2, d=3)", True),
        ("f(a, b=1, c=2)", True),
        ("f(a=0, b=1, d=None, *, c=2, **more)", True),
        ("g(a, b=1, *, c=2)", False),
        ("f", False),
        ("f(a, b=1)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b, *, c=2)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, c=2, b=1)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(a, /, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
    ],
)
def test_which_changes_keep_the_promise(new, is_kept):
    assert (not list(breaches(["f(a, b=1, *, c=2)"], [new]))) == is_kept


if __name__ == "__main__":
    if broken := list(breaches(RECORD.read_text("utf-8").splitlines(), interface())):
        sys.exit("\n".join([PROMISE, *broken]))
    RECORD.write_text("\n".join([*interface(), ""]), "utf-8")
