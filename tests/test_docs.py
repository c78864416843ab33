"""The manual: each block of code, each link, the generated pages, and the examples in docstrings."""

import ast
import importlib
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
from docs_support import DROP_INS, PAGES, ROOT, blocks, public_docstrings, read, run_examples, table_rows, tokens
from support import need, unavailable

import kernfold as kf
from kernfold._cli.main import _parser
from kernfold._core import plugins
from kernfold._core.dispatch import wisdom
from kernfold._core.options import Options


def pages_with(language):
    return [page for page in PAGES if any(block.info == language for block in blocks(page))]


def contents(page, language):
    return [block.content for block in blocks(page) if block.info == language]


INHERITED = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def run(arguments, folder, **environment):
    """Python, in a folder of its own and with a cache of its own, since pages tune and clear it."""
    source = os.pathsep.join(map(os.path.abspath, [Path(kf.__file__).parents[1], *INHERITED]))
    environment = os.environ | {"KERNFOLD_CACHE_DIR": str(folder / "cache"), "PYTHONPATH": source} | environment
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES)
def test_every_block_has_a_check(page):
    checked = {"python", "sh", "json", "toml", *["text"] * (page in ("docs/demo.md", "docs/architecture.md"))}
    if page == "docs/api.md":
        checked = {"pycon"}  # copied from the docstrings
    assert not [f"line {block.map[0] + 1}: {block.info!r}" for block in blocks(page) if block.info not in checked]


def with_claims_checked(page):
    """The page's Python, on its own line numbers. Each shape or dtype in an assignment's comment is asserted."""
    lines = [""] * len(read(page).splitlines())
    for block in (block for block in blocks(page) if block.info == "python"):
        lines[block.map[0] + 1 : block.map[1] - 1] = block.content.splitlines()
    for statement in ast.parse("\n".join(lines)).body:
        code, _, comment = lines[statement.end_lineno - 1].partition("  # ")
        if isinstance(statement, ast.Assign):
            name = next(node.id for node in ast.walk(statement.targets[0]) if isinstance(node, ast.Name))
            claims = [(f"tuple({name}.shape)", shape) for shape in re.findall(r"\(\d+,[\d, ]*\)", comment)]
            claims += [
                (f"str({name}.dtype)", repr(dtype)) for dtype in re.findall(r"[a-z]+(?:16|32|64|128)\b", comment)
            ]
            lines[statement.end_lineno - 1] = "; ".join([code, *(f"assert {a} == {b}, {a}" for a, b in claims)])
    return "\n".join(lines)


NEEDS = {
    "import torch": "torch",
    "import transformers": "transformers",
    "from flax": "flax",
    "import pyopencl": "opencl",
}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in pages_with("python")]
)
def test_the_python_runs(page, tmp_path):
    program = with_claims_checked(page)
    for line, name in NEEDS.items():
        if line in program:
            need(name)
    if '"c++"' in program and not shutil.which("c++"):
        unavailable("c++", "there is no C++ compiler")
    (tmp_path / "page.py").write_text(program, "utf-8")
    run(["page.py"], tmp_path)


@pytest.mark.slow
def test_the_examples_in_docstrings_run(tmp_path):
    """They have a process of their own, since an example may register a backend or forget wisdom."""
    run([str(ROOT / "tests/docs_support.py")], tmp_path)


def test_docstrings_are_found_and_a_wrong_example_fails():
    found = set(public_docstrings().values())
    public = kf.attention, kf.Formula.argkmin, kf.Formula.T, kf.Quantized.load, kf.kernel_registry.get_kernel
    assert {each.__doc__ for each in public} <= found
    assert run_examples({"right": ">>> kf.Vi(np.ones((5, 3))).dim\n3"}) == 0
    assert run_examples({"wrong": ">>> kf.Vi(np.ones((5, 3))).dim\n5"}) == 1


def commands(page):
    """Each line's words. An option in brackets counts as given."""
    lines = (line for block in contents(page, "sh") for line in block.splitlines())
    return [words for line in lines if (words := shlex.split(re.sub(r"\[(--.*?)\]", r"\1", line), comments=True))]


def is_used_by_the_project(name):
    files = ["dev", "pyproject.toml", *ROOT.glob(".ci/*"), ROOT / "tests/conftest.py", ROOT / "tests/support.py"]
    files += [ROOT / f"tests/{each}.py" for each in ("test_fuzz", "test_stress", "run_kernels")]
    return any(re.search(rf"(?<![\w-]){re.escape(name)}(?![\w-])", read(file)) for file in files)


def check_without_running(words):
    extras = tomllib.loads(read("pyproject.toml"))["project"]["optional-dependencies"]
    match words:
        case [setting, *rest] if re.match(r"[A-Z_]+=", setting):
            assert is_used_by_the_project(setting.partition("=")[0])
            check_without_running(rest)
        case ["export", setting]:
            name, _, path = setting.partition("=")
            assert is_used_by_the_project(name) and is_used_by_the_project(PurePosixPath(path).name)
        case ["pip" | "apt", "install", *packages]:
            for package in packages:
                own = re.fullmatch(r"(?:\.|kernfold)(?:\[(.*)\])?(?: @ (?:file|git\+https)://.*)?", package)
                assert (
                    set(re.findall(r"[^,]+", own[1] or "")) <= set(extras) if own else is_used_by_the_project(package)
                )
        case ["./dev", task, *arguments]:
            assert f"\n  {task})\n" in read("dev")
            assert all((ROOT / path).exists() for path in arguments if path.startswith("tests/"))
        case [".ci/run"]:
            assert os.access(ROOT / ".ci/run", os.X_OK)
        case ["python", "docs/generate"]:
            assert (ROOT / "docs/generate/__main__.py").exists()
        case ["python", script, *_] if script.startswith("tests/"):
            assert (ROOT / script).exists()
        case ["compute-sanitizer", "--tool", _, flag, "no", *rest]:
            assert is_used_by_the_project(flag)
            check_without_running(rest)
        case ["kernfold", *arguments]:
            parsed = _parser().parse_args(arguments)
            for text in {*parsed.only, *parsed.skip} - {"TEXT"} if arguments[0] == "bench" else ():
                cases = importlib.import_module(f"kernfold._bench.{parsed.suite}").CASES
                assert any(text.lower() in case.name.lower() for case in cases)
        case _:
            pytest.fail(f"Nothing checks the command: {shlex.join(words)}")


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands_name_what_exists(page):
    for words in commands(page):
        check_without_running(words)


def runnable(page):
    return [words for words in commands(page) if words[0] == "kernfold" and words[1] != "bench"]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)])
def test_kernfolds_commands_run(page, tmp_path):
    printed = []
    for words in runnable(page):
        if words[1] == "demo":
            need("sklearn")
            from PIL import Image

            for name in (word for word in words if word.endswith(".jpg")):  # the reader's own photographs
                Image.fromarray(np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype="uint8")).save(
                    tmp_path / name
                )
        printed += run(["-m", *words], tmp_path, KERNFOLD_DEVICE="0").splitlines()
    for line in (line for block in contents(page, "text") for line in block.splitlines()):
        # These depend on the machine.
        start = line[:9] if line.startswith(("Device", "Speed", "Wrote")) else line
        assert any(each.startswith(start) for each in printed), line


@pytest.mark.parametrize("page", pages_with("json"))
def test_json_is_wisdom(page, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNFOLD_CACHE_DIR", str(tmp_path))
    for text in contents(page, "json"):
        (tmp_path / "wisdom.json").write_text(text)
        kf.import_wisdom(tmp_path / "wisdom.json")
        assert json.loads(wisdom.text(wisdom.stored())) == json.loads(text)
        kf.forget_wisdom()


@pytest.mark.parametrize("page", pages_with("toml"))
def test_toml_declares_an_entry_point(page):
    for text in contents(page, "toml"):
        assert list(tomllib.loads(text)["project"]["entry-points"]) == [plugins.ENTRY_POINTS]


def links(page):
    children = (child for token in tokens(page) for child in token.children or ())
    targets = (child.attrs.get("href") or child.attrs.get("src") for child in children)
    return [target for target in targets if target and not target.startswith("https://")]


def anchors(page):
    """As GitHub makes them."""
    headings = [token.content for before, token in itertools.pairwise(tokens(page)) if before.type == "heading_open"]
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_only_tables_have_long_lines(page):
    assert not [line for line in read(page).splitlines() if len(line) > 120 and not line.startswith("|")]


def test_every_page_and_example_is_listed():
    assert set(PAGES[1:]) <= set(links("README.md"))
    assert {f"../examples/{path.name}" for path in ROOT.glob("examples/*.py")} <= set(links("docs/examples.md"))


def test_the_diagram_shows_every_package():
    (diagram,) = contents("docs/architecture.md", "text")
    packages = {path.parent.name for path in ROOT.glob("src/kernfold/*/__init__.py")}
    assert set(re.findall(r"\b(?:_\w+|compat)\b", diagram)) == packages


def test_every_option_is_described():
    described = {row["Option"].content.strip("`") for _, row in table_rows("docs/options.md") if "Option" in row}
    assert described | {"config"} == set(Options._fields)


def test_every_config_key_is_described():
    record = read("tests/samples/public-interface.txt").splitlines()
    keys = {key for line in record if line.startswith("config of") for key in re.findall(r"(\w+)=", line)}
    described = set(re.findall(r"`(\w+)`", read("docs/kernels.md")))
    prefixes = [word for word in described if word.endswith("_")]
    assert keys <= described | {prefix + word for prefix in prefixes for word in described}


def test_the_generated_pages_are_current(tmp_path):
    need("torch")
    run([str(ROOT / "docs/generate"), "--check"], tmp_path)


def test_every_public_name_is_in_the_reference():
    page = read("docs/api.md")
    assert set(re.findall(r"\*\*`kf\.(\w+)`\*\*", page)) == set(kf.__all__)
    for module in DROP_INS:
        assert all(f"**`{name}`**" in page for name in importlib.import_module(f"kernfold.compat.{module}").__all__)
