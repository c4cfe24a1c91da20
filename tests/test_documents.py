"""The `bash` and `python` blocks of the README and the docs run, in order, in an empty folder."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

from perfmodel.cli import main
from perfmodel.files import read_keys
from perfmodel.models import registry

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(bash|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Commands that install, test or time the project, or that read data which a clone lacks.
NOT_RUN = re.compile(r"^(git|cd|source|pytest)\b|\bpip install\b|-m venv|\.\./shared|benchmarks/")
DECIMAL = re.compile(r"\d+\.\d+")
NEEDS_A_SHELL = re.compile(r"[|<>$&;*]")


def commands(block):
    if "<<" in block or re.search(r"^for ", block, re.MULTILINE):
        return [block]
    lines = (line.strip() for line in block.replace("\\\n", " ").splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def run_command(command):
    command = command.removeprefix(".venv/bin/")
    unquoted = re.sub(r"'[^']*'|\"[^\"$]*\"| #.*", "", command)
    if command.startswith("make "):
        makefile = (ROOT / "Makefile").read_text(encoding="utf-8")
        assert f"\n{command.split()[1]}:" in makefile
    elif NOT_RUN.search(command):
        return
    elif command.startswith("perfmodel ") and not NEEDS_A_SHELL.search(unquoted):
        with pytest.raises(SystemExit) as stop:
            main(shlex.split(command, comments=True)[1:])
        assert stop.value.code == 0, command
    else:
        subprocess.run(["bash", "-euo", "pipefail", "-c", command], check=True)


def assert_quotes_are_printed(block, out):
    """A decimal in the comment after a `print` is, to its digits, one that the block printed."""
    printed = [float(text) for text in DECIMAL.findall(out)]
    for comment in re.findall(r"^ *print\(.*  # (.*)", block, re.MULTILINE):
        for text in DECIMAL.findall(comment):
            digits = len(text.partition(".")[2])
            assert float(text) in [round(x, digits) for x in printed], (comment, out)


def test_the_readme_quotes_its_first_command(cli):
    text = (ROOT / "README.md").read_text(encoding="utf-8")
    command = re.search(r"^perfmodel (run .*)", text, re.MULTILINE)[1]
    quoted = re.search(r"^```text\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]
    assert cli(*command.split()).out == quoted


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setattr(
        registry.TYPES, "entries", dict(registry.TYPES.entries)
    )  # a page may add a type
    for folder in ("model_cfgs", "system_cfgs", "task_cfgs", "sweeps"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    names = {"__name__": "example"}
    for language, block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            capsys.readouterr()
            exec(compile(block, page.name, "exec"), names)
            assert_quotes_are_printed(block, capsys.readouterr().out)
        else:
            for command in commands(block):
                run_command(command)
    pyplot.close("all")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    links = re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8"))
    for name, anchor in links:
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (name, anchor)


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_names_files_that_exist():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    paths = [
        path.relative_to(ROOT) for x in ("perfmodel", "tests") for path in (ROOT / x).rglob("*")
    ]
    names = re.findall(r"`([\w/*]+(?:\.py|\.toml|/))`", page)
    assert [name for name in names if not any(path.match(name) for path in paths)] == []


def test_notebooks_are_stored_without_outputs():
    cells = [cell for path in ROOT.glob("notebooks/*.ipynb") for cell in read_keys(path)["cells"]]
    assert cells
    assert not any(cell.get("outputs") for cell in cells)
