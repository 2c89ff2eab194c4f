"""Rows with mutable and variable fields, each of which shows whether it is whole."""

import numpy as np

from helpers import assert_same, plain

SCHEMA = {
    **dict.fromkeys(("obs", "next_obs"), ((3,), "f8")),
    **dict.fromkeys(("words", "next_words"), str),
    "goal": ((130,), "f4"),  # which repeats, so that one row's record passes for another's
    "points": ((None, 2), "i8"),
    "latent": ((600,), "i8"),  # of more than a page
    "score": "i8",
    "action": "i8",
    "terminated": bool,
}
SETTINGS = {"schema": SCHEMA, "mutable": ["latent", "score"], "alpha": 0.5}
EPISODE_ROWS, VERSIONS = 5, 1 << 20


def tags_of(stream, start, stop, attempt=0):
    """A tag tells a row from any other, even from one that had its serial number before a drop."""
    return attempt << 34 | stream << 24 | np.arange(start, stop)


def tagged(tags):
    tags = np.asarray(tags, np.int64)
    places = tags % (1 << 34)
    return {
        "obs": np.repeat(places, 3).reshape(-1, 3) * 1.0,
        "next_obs": np.repeat(places + 1, 3).reshape(-1, 3) * 1.0,
        "words": [f"{place}é" * (place % 7) for place in places.tolist()],
        "next_words": [f"{place}é" * (place % 7) for place in (places + 1).tolist()],
        "goal": np.ones((len(tags), 130), "f4"),
        "points": [np.full((tag % 11 * 3, 2), tag) for tag in tags.tolist()],
        **values(tags, 0),
        "action": tags,
        "terminated": tags % (1 << 24) % EPISODE_ROWS == EPISODE_ROWS - 1,
    }


def values(tags, versions):
    """What to `update` these rows with."""
    scores = np.asarray(tags, np.int64) % (1 << 42) * VERSIONS + versions
    return {"latent": scores[..., np.newaxis] + np.arange(600), "score": scores}


def versions_in(batch):
    """Of a flat batch's mutable values, having checked that every field is its row's, and whole."""
    tags, versions = batch["action"], batch["score"] % VERSIONS
    expected = tagged(tags) | values(tags, versions)
    found = plain(batch) | {"points": tuple(unpadded(batch, "points"))}
    expected["points"] = tuple(expected["points"])
    for name in ("words", "next_words"):
        assert found.pop(name).tolist() == expected.pop(name)
    assert_same(found, expected)
    return versions


def unpadded(batch, name):
    """A flat batch's arrays of a field whose length varies, having checked their padding."""
    rows, lengths = batch[name], batch["_length"][name]
    assert not rows[np.arange(rows.shape[1]) >= lengths[:, np.newaxis]].any()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]
