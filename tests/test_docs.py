"""The docs' examples run, their links lead somewhere, and the reference is complete."""

import inspect
import re

import pytest
from helpers import ROOT
from helpers.examples import PAGES_WITH_FRAMEWORKS, run_examples, with_examples

import mmbuf

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
CORE_PAGES = {*PAGES} - {*PAGES_WITH_FRAMEWORKS, *(ROOT / "docs/adapters").rglob("*.md")}
REFERENCE = (ROOT / "docs/reference.md").read_text("utf-8")


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", with_examples(CORE_PAGES), ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)
    assert list(tmp_path.iterdir())


def test_every_relative_link_resolves():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
        if "://" not in link
    ]
    broken = []
    for page, link in links:
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert links
    assert not broken, "\n".join(broken)


def test_the_reference_gives_each_signature_once():
    calls = {name: getattr(mmbuf, name) for name in mmbuf.__all__ if name.lower()[:5] != "error"}
    calls |= dict(inspect.getmembers(mmbuf.ReplayBuffer, inspect.isfunction))
    for name, call in calls.items():
        if not name.startswith("_"):
            parameters = [
                parameter.replace(annotation=parameter.empty)
                for parameter in inspect.signature(call).parameters.values()
                if parameter.name != "self"
            ]
            signature = f"`{name}{inspect.Signature(parameters)}`".replace("'", '"')
            assert REFERENCE.count(signature) == 1, signature


def test_the_reference_names_each_property_statistic_and_error(buffer):
    properties = inspect.getmembers(mmbuf.ReplayBuffer, lambda each: isinstance(each, property))
    names = [
        *(name for name, _ in properties if name[0] != "_"),
        *buffer.stats(),
        *mmbuf.errors.__all__,
    ]
    assert [name for name in names if f"`{name}`" not in REFERENCE] == []
