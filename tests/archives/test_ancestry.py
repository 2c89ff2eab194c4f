"""A checkpoint or an export is replaced only by its own buffer, or by one restored from it."""

import shutil
from functools import partial

import pytest
from helpers import snapshot, steps
from helpers.stored import STORED

import mmbuf
from mmbuf import errors

SAVES = {
    "checkpoint": mmbuf.checkpoint,
    "flat": mmbuf.export_hdf5,
    "parts": partial(mmbuf.export_hdf5, layout="compact", part_size="1MB"),
    "minari": partial(mmbuf.export_hdf5, layout="minari"),
}


@pytest.fixture(params=SAVES)
def save(request, tmp_path):
    (tmp_path / "shelf").mkdir()
    return lambda buffer, **options: SAVES[request.param](buffer, tmp_path / "shelf/x", **options)


def assert_refused(save, buffer, tmp_path):
    before = snapshot(tmp_path / "shelf")
    with pytest.raises(errors.ExistsError, match=r"import_archive.*overwrite=True"):
        save(buffer)
    assert snapshot(tmp_path / "shelf") == before


def test_a_job_that_restarts_on_a_fresh_disk_keeps_its_save(filled, save, tmp_path):
    save(filled)
    save(filled)
    with mmbuf.ReplayBuffer(tmp_path / "fresh", 100) as fresh:
        fresh.extend(steps(0, 10))
        assert_refused(save, fresh, tmp_path)
        with pytest.raises(errors.ArgumentError, match="overwrite"):
            save(fresh, overwrite="no")
        save(fresh, overwrite=True)
    with mmbuf.import_archive(tmp_path / "shelf/x", tmp_path / "restored") as restored:
        assert len(restored) == 10


def test_a_buffer_with_no_rows_replaces_no_checkpoint(filled, tmp_path):
    save = partial(mmbuf.checkpoint, folder=tmp_path / "shelf")
    save(filled)
    with mmbuf.ReplayBuffer(tmp_path / "fresh", 100) as fresh:
        assert_refused(save, fresh, tmp_path)


def test_a_restored_buffer_goes_on_saving_and_others_then_may_not(filled, save, tmp_path):
    save(filled)
    for name, options in {"cut": {"capacity": 50}, "some": {"fields": ["obs", "action"]}}.items():
        with mmbuf.import_archive(tmp_path / "shelf/x", tmp_path / name, **options) as partly:
            assert_refused(save, partly, tmp_path)
    mmbuf.convert(tmp_path / "shelf/x", tmp_path / "sibling")
    for number, capacity in enumerate([None, 200, None]):
        path = tmp_path / str(number)
        with mmbuf.import_archive(tmp_path / "shelf/x", path, capacity=capacity) as restored:
            save(restored)
    assert_refused(save, tmp_path / "sibling", tmp_path)
    assert_refused(save, filled, tmp_path)


def test_saves_of_version_1_belong_to_what_is_restored_from_them(filled, tmp_path):
    shelf = shutil.copytree(STORED / "version-1", tmp_path / "shelf")
    for name, kind in {"checkpoint": "checkpoint", "flat.h5": "flat", "minari": "minari"}.items():
        call = SAVES[kind]
        assert_refused(lambda buffer: call(buffer, shelf / name), filled, tmp_path)  # noqa: B023
        with mmbuf.import_archive(shelf / name, tmp_path / name) as restored:
            call(restored, shelf / name)
