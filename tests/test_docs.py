import inspect
import re

import pytest
from helpers import ROOT, run_python

import mmbuf

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if EXAMPLE.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in EXAMPLE.findall(page.read_text("utf-8")):
        if "__main__" in code:  # It starts processes, which must be able to import it.
            (tmp_path / "example.py").write_text(code)
            run_python("import runpy; runpy.run_path('example.py', run_name='__main__')")
        else:
            exec(code, names)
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
