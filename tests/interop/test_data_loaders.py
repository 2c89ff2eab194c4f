"""`Dataset` under PyTorch and Grain, and the pages that need those."""

import pytest
from helpers.examples import PAGES_WITH_FRAMEWORKS, run_examples


@pytest.mark.parametrize("page", PAGES_WITH_FRAMEWORKS, ids=lambda page: page.name)
def test_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch):
    run_examples(page, tmp_path, monkeypatch)
