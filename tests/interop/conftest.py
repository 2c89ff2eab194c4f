"""Slow checks, and those that need other libraries. `pytest tests/interop` runs them."""

import warnings

import pytest


@pytest.fixture(autouse=True)
def _quiet_libraries():
    """Other libraries' warnings are not this project's failures."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield
