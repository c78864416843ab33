"""Sphinx's settings for `./dev docs`. The source folder is the repository, and the README is the first page."""

import re

project = "kernfold"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/how-to/*.md"]
myst_heading_anchors = 4
html_theme = "furo"
html_title = project


def add_contents(app, name, source):
    """The sidebar follows the README's table of pages, so that the pages stay plain Markdown."""
    if name != root_doc:
        return
    for title, rows in re.findall(r"\| \*\*(.+)\*\* \| \|\n((?:\| \[.*\n)+)", source[0]):
        pages = "\n".join(re.findall(r"\]\((.+?)\.md\)", rows))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{pages}\n```\n"


def setup(app):
    app.connect("source-read", add_contents)
