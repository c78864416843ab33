"""The pages of the manual, as Markdown's parser sees them."""

import functools
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [
    page.relative_to(ROOT).as_posix()
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md")))
]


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
