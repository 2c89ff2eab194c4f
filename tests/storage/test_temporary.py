"""Temporary folders: none outlasts its owner by more than a run, and none in use is removed."""

import os
import subprocess

import pytest
from helpers import IS_LINUX, start_python

import mmbuf
from mmbuf.storage import system
from mmbuf.storage.files.temporary import scratch_folder

OWNER = """
    import os
    from pathlib import Path
    from mmbuf.storage.files.temporary import temporary_folder
    buffer = mmbuf.ReplayBuffer(temporary_folder(Path(sys.argv[1])), 100)
    buffer.extend(steps(0, 50))
    if sys.argv[2] == "fork" and os.fork():
        os._exit(0)
    print(buffer.path, flush=True)
    sys.stdin.read()
"""


def next_run(place):
    with scratch_folder(place):
        pass
    return sorted(path.name for path in place.iterdir())


@pytest.mark.parametrize("end", ["terminate", "kill"])
@pytest.mark.long
def test_the_next_run_removes_a_dead_owners_folder_unless_it_is_open(tmp_path, end):
    (tmp_path / "mmbuf-mine").mkdir()
    with start_python(OWNER, tmp_path, "alone", stdin=subprocess.PIPE) as owner:
        folder = owner.stdout.readline().strip()
        assert len(next_run(tmp_path)) == 2
        getattr(owner, end)()
    with mmbuf.open(folder) as rescued:
        assert (len(next_run(tmp_path)), len(rescued)) == (2, 50)
    assert next_run(tmp_path) == ["mmbuf-mine"]


def test_the_next_run_removes_a_folder_that_never_got_its_lock(tmp_path):
    code = """
    from pathlib import Path
    import psutil
    from mmbuf.storage import system
    from mmbuf.storage.files import temporary
    system.open_file = lambda *_: psutil.Process().kill()
    temporary.temporary_folder(Path(sys.argv[1]))
    """
    with start_python(code, tmp_path) as owner:
        assert owner.wait() != 0
    assert len(os.listdir(tmp_path)) == 1
    assert next_run(tmp_path) == []


def test_a_folder_that_is_removed_before_it_has_its_lock_is_made_again(tmp_path, monkeypatch):
    def overtaken(*arguments):
        monkeypatch.undo()
        assert next_run(tmp_path) == []
        return system.open_file(*arguments)

    monkeypatch.setattr(system, "open_file", overtaken)
    with scratch_folder(tmp_path) as folder:
        assert (next_run(tmp_path), folder.is_dir()) == ([folder.parent.name], True)


@pytest.mark.skipif(not IS_LINUX, reason="needs fork")
@pytest.mark.long
def test_a_forked_child_keeps_its_dead_parents_folder(tmp_path):
    with start_python(OWNER, tmp_path, "fork", stdin=subprocess.PIPE) as parent:
        folder = parent.stdout.readline().strip()
        parent.wait()
        assert len(next_run(tmp_path)) == 1
        assert os.path.exists(f"{folder}/mmbuf.json")
        parent.stdin.close()
        assert parent.stdout.read() == ""
