"""The pages of the manual, as Markdown's parser sees them, and the examples in public docstrings.

To run those examples, or just those whose names contain a word: python tests/docs_support.py [WORD ...]
"""

import doctest
import functools
import importlib
import re
import sys
from pathlib import Path

import jax
import numpy as np
from markdown_it import MarkdownIt

import kernfold

ROOT = Path(__file__).parents[1]
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
]
DROP_INS = "flax", "jax_nn", "pykeops"


def read(name):
    return (ROOT / name).read_text("utf-8")


@functools.cache
def tokens(page):
    return MarkdownIt().enable("table").parse(read(page))


def blocks(page):
    """Each block of code, fenced or indented. Its language is in `info`."""
    return [token for token in tokens(page) if token.type in ("fence", "code_block")]


def table_rows(page):
    """For each row of each table, the heading above it, and its cells by the titles of their columns."""
    heading, titles, cells = None, [], []
    for before, token in zip(tokens(page), tokens(page)[1:], strict=False):
        if before.type == "heading_open":
            heading = token.content
        elif before.type in ("th_open", "td_open"):
            cells.append(token)
        elif before.type == "tr_close":
            if token.type == "thead_close":
                titles = [cell.content for cell in cells]
            else:
                yield heading, dict(zip(titles, cells, strict=True))
            cells = []


def code_spans(cell):
    return [child.content for child in cell.children if child.type == "code_inline"]


def public_docstrings():
    """Each public docstring once, by its name. Members of classes count, and so do the drop-ins."""
    found = {}
    for module in (kernfold, *(importlib.import_module(f"kernfold.compat.{name}") for name in DROP_INS)):
        found.setdefault(module.__doc__, module.__name__)
        for name in getattr(module, "__all__", ()):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            found.setdefault(value.__doc__, path)
            kind = value if isinstance(value, type) else type(value)
            for base in (base for base in kind.__mro__ if base.__module__.startswith("kernfold")):
                for member in (each for each in vars(base) if each[0] != "_" or each.endswith("__")):
                    found.setdefault(getattr(base, member, None).__doc__, f"{path}.{member}")
    return {name: text for text, name in found.items() if isinstance(text, str)}


def run_examples(docstrings):
    """Run each docstring's examples with doctest, and return how many failed. They may use kf, np, jax and jnp."""
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for name, text in docstrings.items():
        names = {"__name__": "__main__", "kf": kernfold, "np": np, "jax": jax, "jnp": jax.numpy}
        runner.run(doctest.DocTestParser().get_doctest(text, names, name, name, 0))
    return runner.failures


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    chosen = {name: text for name, text in public_docstrings().items() if re.search("|".join(sys.argv[1:]), name)}
    sys.exit(run_examples(chosen) > 0)
