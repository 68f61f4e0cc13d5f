"""The reference has every public name as it is, and every link leads somewhere."""

import importlib
import inspect
import re

import pytest
import typer

import shardload
from doc_blocks import DOCS
from shardload import parallel
from shardload.cli.app import build_app

PYTHON = (DOCS / "reference/python.md").read_text()
COMMAND_LINE = (DOCS / "reference/cli.md").read_text()
ROOT = DOCS.parent
PAGES = [ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")]
PAGES += sorted(DOCS.rglob("*.md"))

PUBLIC = {
    name: getattr(package, name) for package in (shardload, parallel) for name in package.__all__
}


def public_callables(owner):
    members = {name: getattr(owner, name) for name in vars(owner) if not name.startswith("_")}
    return {name: member for name, member in members.items() if callable(member)}


def documented_signatures():
    """Each `name(arguments)` in a table of the reference, with the object that has the name."""
    known = dict(PUBLIC)
    for owner in (shardload.Checkpoint, shardload.ParallelGroup, parallel.ShardedLayer):
        known |= public_callables(owner)
    for module in re.findall(r"`(shardload(?:\.\w+)+)`", PYTHON):
        known = public_callables(importlib.import_module(module)) | known
    for name, arguments in re.findall(r"\| `(?:\w+\.)?(\w+)\((.*?)\)`", PYTHON):
        if name not in ("forward", "to_dict"):
            yield pytest.param(known[name], arguments, id=name)


def test_every_public_name_is_in_the_reference():
    report = [name for name in dir(shardload.LoadReport()) if name[0] != "_" and name != "timing"]
    names = [*PUBLIC, *public_callables(shardload.Checkpoint), *report]
    assert [name for name in names if not re.search(rf"`{name}[`(]", PYTHON)] == []


@pytest.mark.parametrize(("real", "arguments"), list(documented_signatures()))
def test_signatures_in_the_reference(real, arguments):
    def described(function):
        # The keywords that many calls share are documented once, and are `**options` in the code.
        return [
            (parameter.name, parameter.kind, parameter.default)
            for parameter in inspect.signature(function).parameters.values()
            if parameter.name != "self" and parameter.kind is not parameter.VAR_KEYWORD
        ]

    assert described(eval(f"lambda {arguments}: None")) == described(real)


def test_the_reference_has_exactly_the_verbs_and_flags():
    program = typer.main.get_command(build_app())
    assert [verb for verb in program.commands if f"| `{verb}" not in COMMAND_LINE] == []
    flags = {
        flag
        for command in (program, *program.commands.values())
        for parameter in command.params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("--")
    }
    assert set(re.findall(r"`(--[\w-]+)`", COMMAND_LINE)) == flags


def prose_of(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)$", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    readme, *pages = PAGES
    paths = [page.relative_to(readme.parent) for page in pages]
    assert [path for path in paths if f"]({path})" not in readme.read_text()] == []


def test_the_files_that_pages_name_exist():
    to_be_written = {
        "loader/storage/memory.py",
        "loader/formats/npy.py",
        "parallel/models/gemma.py",
    }
    pattern = r"`((?:loader|parallel|serving|csrc|src|tests|benchmarks|examples)/[\w./]*)`"
    named = {path for page in PAGES for path in re.findall(pattern, prose_of(page))}
    assert {path for path in named if not (ROOT / path).exists()} == to_be_written
