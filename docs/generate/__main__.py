"""Write the generated parts of the manual: the API reference, the table of backends and the chart of speed."""

import argparse
import sys
from pathlib import Path

import api
import backends
import chart

DOCS = Path(__file__).parents[1]


def read(name):
    return (DOCS / name).read_text("utf-8") if (DOCS / name).exists() else None


def main():
    parser = argparse.ArgumentParser(prog="python docs/generate", description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is out of date")
    check = parser.parse_args().check
    files = {
        "api.md": api.page(),
        "backends.md": backends.page(read("backends.md")),
        "speed.svg": chart.picture(read("performance.md")),
    }
    stale = [name for name, text in files.items() if read(name) != text]
    if check and stale:
        sys.exit(f"Out of date: {', '.join(stale)}. Run: {parser.prog}")
    for name in stale:
        (DOCS / name).write_text(files[name], "utf-8")
        print(f"wrote docs/{name}")


main()
