"""Checks the links of the documentation, and the signatures of the public API."""

import inspect
import re
from pathlib import Path

import pytest

import toolrun

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def list_anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    headings = re.findall(r"(?m)^#+ (.*)", prose.lower())
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_page_and_heading(page):
    for target, anchor in re.findall(r"\]\(([\w./]*\.md)?(#[\w-]+)?\)", page.read_text()):
        anchors = list_anchors(page.parent / (target or page.name))
        assert not anchor or anchor[1:] in anchors, f"{target}{anchor}"


def test_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("name", toolrun.__all__)
def test_public_signatures_can_be_inspected(name):
    """A deferred annotation that names a `TYPE_CHECKING` import raises `NameError` in `inspect.signature`."""
    export = getattr(toolrun, name)
    methods = [method for _, method in inspect.getmembers(export, inspect.isfunction)]
    for function in filter(inspect.isfunction, [export, *methods]):
        assert isinstance(inspect.signature(function), inspect.Signature)
