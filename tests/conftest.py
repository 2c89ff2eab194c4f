import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import OPTIONS, steps
from hypothesis import HealthCheck, settings

import mmbuf
from mmbuf.fields.schema import Schema
from mmbuf.storage.files.logs import LogFiles
from mmbuf.storage.files.state import State
from mmbuf.storage.format.manifest import Manifest

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# `pytest` leaves these folders out unless they are named. `.ci/run` installs what each needs.
SUITES_WITH_OTHER_LIBRARIES = [
    Path(__file__).parent / name for name in ("adapters", "distributed", "interop")
]


class OwnWarning(UserWarning):
    """mmbuf warns in its caller's name, so no filter by module can tell its warnings."""


@pytest.fixture(autouse=True)
def _fail_on_own_warnings(request):
    """Any warning fails a core test. Where other libraries run, only mmbuf's warnings do.

    There, a test that expects one uses `pytest.warns` or `warnings.filterwarnings`. These filters
    go before any `filterwarnings` mark.
    """
    if not any(map(request.path.is_relative_to, SUITES_WITH_OTHER_LIBRARIES)):
        yield
        return
    with warnings.catch_warnings(), pytest.MonkeyPatch.context() as patch:
        warn = partial(warnings.warn, category=OwnWarning)
        patch.setattr(mmbuf.errors, "warnings", SimpleNamespace(warn=warn))
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", OwnWarning)
        # NumPy's overflows and deprecations name the line of mmbuf that caused them.
        warnings.filterwarnings("error", module=r"mmbuf\.")
        warnings.filterwarnings("ignore", ".* is on a file system in memory")
        yield


@pytest.fixture(scope="session", autouse=True)
def _share_the_compiling(tmp_path_factory, worker_id):
    """With no cache, one worker starts on the kernels that read, and the other on the rest."""
    folder = tmp_path_factory.mktemp("warm")
    if worker_id == "gw0":
        manifest = Manifest(1, 1).with_schema(Schema.declare({"x": int}))
        State.create(folder / "state.npy", 1)
        LogFiles.create(folder, manifest.layout)
        manifest.write(folder)
        mmbuf.open(folder).close()
    else:
        with mmbuf.ReplayBuffer(folder, 1, alpha=1, schema={"x": int}) as buffer:
            buffer.update_priorities([], [])
            for replace in (True, False):
                with pytest.raises(mmbuf.errors.NotEnoughDataError):
                    buffer.sample(1, replace=replace)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "replay"


@pytest.fixture(
    params=[
        pytest.param(name, marks=[] if name == "everything" else pytest.mark.slow)
        for name in OPTIONS
    ]
)
def options(request):
    return OPTIONS[request.param]


@pytest.fixture
def no_background(monkeypatch):
    """Every I/O step happens on the test's own thread, and so in a fixed order."""
    monkeypatch.setattr("mmbuf.storage.write.flusher.Flusher.start", lambda _: None)


@pytest.fixture
def buffer(folder):
    """An empty buffer of capacity 100."""
    with mmbuf.ReplayBuffer(folder, 100, seed=0) as opened:
        yield opened


@pytest.fixture
def filled(buffer):
    """The same, holding transitions 50 to 149."""
    buffer.extend(steps(0, 150))
    return buffer


@pytest.fixture
def closed(folder):
    """The folder of a closed buffer that holds transitions 0 to 4,999, in several blocks."""
    with mmbuf.ReplayBuffer(folder, 5000) as opened:
        opened.extend(steps(0, 5000))
    return folder
