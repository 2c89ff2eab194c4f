"""Each archive that a real library made, through each kind of target and back."""

import pytest
from helpers import assert_same
from helpers.rollouts import Read
from test_made_archives import CASES, archives

import mmbuf


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.name}")
def test_every_target_holds_what_was_read(case, tmp_path):
    for number, path in enumerate(archives(case)):
        for layout in (None, "flat", "compact", "minari"):
            mmbuf.convert(path, target := tmp_path / f"{number}{layout}", layout=layout)
            assert_same(tuple(Read(target).streams), tuple(Read(path).streams))
