"""What was released stays.

Before a release, running this file adds what is new to `released.json`.
"""

import inspect
import json

from helpers import ROOT

import mmbuf
from mmbuf.cli.main import _parser

RELEASED = ROOT / "tests/compatibility/released.json"


def parameters(call):
    """Each with its default, and with its place if it can be given by position."""
    for place, each in enumerate(inspect.signature(call).parameters.values()):
        text = str(each.replace(annotation=each.empty))
        yield text if each.kind >= each.KEYWORD_ONLY else f"{place}:{text}"


def interface():
    """For each public name: its parameters, an error's bases, or a command's flags."""
    names = {name: getattr(mmbuf, name) for name in mmbuf.__all__ if "rror" not in name}
    for name, member in inspect.getmembers(mmbuf.ReplayBuffer):
        if not name.startswith("_"):
            names[f"ReplayBuffer.{name}"] = getattr(member, "fget", member)
    found = {name: list(parameters(call)) for name, call in names.items()}
    for name in mmbuf.errors.__all__:
        found[f"errors.{name}"] = [
            kind.__name__ for kind in getattr(mmbuf.errors, name).mro()[1:-3]
        ]
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        flags = [each.option_strings or [each.dest] for each in command._actions]
        found[f"mmbuf {name}"] = [spellings[-1] for spellings in flags]
    return found


def test_what_was_released_is_still_there():
    current = interface()
    for name, members in json.loads(RELEASED.read_text()).items():
        assert set(members) <= set(current[name]), name


if __name__ == "__main__":
    test_what_was_released_is_still_there()
    lines = [f" {json.dumps(name)}: {json.dumps(each)}" for name, each in interface().items()]
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
