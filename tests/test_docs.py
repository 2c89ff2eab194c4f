import inspect

import pytest
from helpers import ROOT
from helpers.examples import run_examples, with_examples

import mmbuf

PAGES = with_examples([ROOT / "README.md", *(ROOT / "docs").glob("*.md")])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)
    assert list(tmp_path.iterdir())


def test_the_reference_gives_each_signature():
    reference = (ROOT / "docs/reference.md").read_text("utf-8")
    calls = {name: getattr(mmbuf, name) for name in mmbuf.__all__ if name.lower()[:5] != "error"}
    calls |= dict(inspect.getmembers(mmbuf.ReplayBuffer, inspect.isfunction))
    for name, call in calls.items():
        if not name.startswith("_"):
            parameters = [
                parameter.replace(annotation=parameter.empty)
                for parameter in inspect.signature(call).parameters.values()
                if parameter.name != "self"
            ]
            assert f"`{name}{inspect.Signature(parameters)}`".replace("'", '"') in reference
