"""The adapters under their real frameworks. `.ci/run` shows what to install for which."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_frameworks():
    """Only this project's warnings are its failures."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", category=UserWarning, module="mmbuf")
        yield
