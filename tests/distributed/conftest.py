"""The adapters under their real frameworks. `.ci/run` shows what to install for which."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest

from mmbuf import errors


class OwnWarning(UserWarning):
    """mmbuf warns in its caller's name, so no filter by module can tell its warnings."""


@pytest.fixture(autouse=True)
def _quiet_frameworks():
    """Only this project's warnings are its failures."""
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warn = partial(warnings.warn, category=OwnWarning)
        patch.setattr(errors, "warnings", SimpleNamespace(warn=warn))
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", OwnWarning)
        warnings.filterwarnings("ignore", ".* is on a file system in memory")
        yield
