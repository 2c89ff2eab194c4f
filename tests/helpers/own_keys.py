"""Keys that a framework's user may choose, and that the core alone would take for more."""

from contextlib import contextmanager

import numpy as np
import pytest

from mmbuf.fields import roles, schema

KEYS = ("is_last", "is_first", "terminal", "timeouts", "rewards", "obs2", "cost", "cost_next", "on")
each_release = pytest.mark.parametrize("release", [1, None], ids=["format 1", "today"])


def own_values(count):
    """Flags that are often set, whole numbers, and a seeming successor of another dtype."""
    numbers = np.arange(count)
    values = dict.fromkeys(KEYS, numbers % 2 == 1) | {"is_first": numbers % 3 == 0}
    return values | {
        "rewards": numbers,
        "obs2": -numbers,
        "cost": numbers,
        "cost_next": numbers / 8,
    }


@contextmanager
def released(version):
    """Format 1 knew only the standard names, and stored no roles."""
    with pytest.MonkeyPatch.context() as patch:
        if version == 1:
            patch.setattr(schema, "_roles", lambda tree, *_: roles.assigned(tree, {}, None))
            patch.setattr(schema.Schema, "to_json", lambda self: schema._encode(self.tree))
            patch.setattr("mmbuf.storage.settings._agree_on_roles", lambda *_: None)
        yield
