"""The quick way to sample transitions, against the general one that it stands in for."""

import tempfile

import numpy as np
import pytest
from helpers import assert_same, steps
from hypothesis import given, settings
from hypothesis import strategies as st

import mmbuf
from mmbuf.batching.batcher import Batcher
from mmbuf.errors import NotEnoughDataError


def outcomes(buffer, calls):
    """What each call gives, from one random state, and the state that they leave."""
    buffer._handle.random[0], results = 5, []
    for n, options in calls:
        try:
            results.append(buffer.sample(n, **options))
        except NotEnoughDataError as error:
            results.append({"error": np.array(str(error))})
    return results, buffer._handle.random.item()


CALLS = st.tuples(
    st.integers(0, 40),
    st.fixed_dictionaries(
        {
            "replace": st.booleans(),
            "stream": st.sampled_from([None, 0, 2]),
            "beta": st.sampled_from([0, 0.4]),
            "fields": st.sampled_from([None, ["action", "_priority"]]),
        }
    ),
)


@settings(max_examples=25)
@given(
    alpha=st.sampled_from([None, 0.7]),
    lengths=st.lists(st.integers(0, 50), min_size=3, max_size=3),
    lacking=st.sampled_from([0, 0.05, 0.9]),
    calls=st.lists(CALLS, min_size=8, max_size=8),
)
def test_both_ways_draw_the_same_rows(alpha, lengths, lacking, calls):
    random = np.random.default_rng(0)
    with (
        tempfile.TemporaryDirectory() as folder,
        mmbuf.ReplayBuffer(folder, 90, streams=3, alpha=alpha) as buffer,
        pytest.MonkeyPatch.context() as patch,
    ):
        for stream, length in enumerate([lengths[0] + 1, *lengths[1:]]):
            keys = {"_has_next": random.random(length) >= lacking}
            keys |= {"_priority": random.integers(4, size=length)} if alpha else {}
            buffer.extend(steps(0, length), stream=stream, **keys)
        buffer._handle.drawing(None)
        quick, quick_state = outcomes(buffer, calls)
        patch.setattr(Batcher, "_sample_quickly", lambda *_: None)
        general, general_state = outcomes(buffer, calls)
    assert quick_state == general_state
    for one, other in zip(quick, general, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize("alpha", [None, 1])
@pytest.mark.parametrize("replace", [True, False])
def test_the_usual_draw_takes_the_quick_way_for_any_kind_of_number(
    tmp_path, monkeypatch, alpha, replace
):
    monkeypatch.delattr(Batcher, "draw")
    drawn = []
    for n in (8, np.int64(8), 8.0):
        with mmbuf.ReplayBuffer(tmp_path / type(n).__name__, 50, alpha=alpha, seed=1) as buffer:
            buffer.extend(steps(0, 50))
            drawn.append(buffer.sample(n, replace=replace)["action"].tolist())
    assert drawn[0] == drawn[1] == drawn[2]
