"""Running the examples on a page of the docs."""

import re

from helpers import run_python

EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def with_examples(pages):
    return [page for page in sorted(pages) if EXAMPLE.search(page.read_text("utf-8"))]


def run_examples(page, folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {}
    for code in EXAMPLE.findall(page.read_text("utf-8")):
        if "__main__" in code:  # It starts processes, which must be able to import it.
            (folder / "example.py").write_text(code)
            run_python("import runpy; runpy.run_path('example.py', run_name='__main__')")
        else:
            exec(code, names)
    return names
