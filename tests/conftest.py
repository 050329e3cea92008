import gc
import os
from pathlib import Path

import pytest
import torch
from simulated_gpu import SimulatedGpu
from support import EXAMPLES, TESTS

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = os.pathsep.join(map(str, [TESTS, EXAMPLES, TESTS.parent]))
torch.set_num_threads(1)

# Drawing is a fifth of a tiny run's time. The tests of data and commands do draw.
UNDRAWN = {
    "algorithms",
    "config",
    "defaults",
    "engine",
    "handing_on",
    "models",
    "parts",
    "report",
    "splits",
    "streaming",
    "sweeps",
    "tuning",
}
UNDRAWN_FILES = {"test_identity.py", "test_kills.py", "test_resume.py"}


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDRUN_DATA", str(tmp_path / "cache"))
    monkeypatch.syspath_prepend(EXAMPLES)


@pytest.fixture(autouse=True)
def jobs_in_turn(request, monkeypatch):
    """Most tests watch a sweep's jobs from this process, and the tests already use every core."""
    if not request.node.get_closest_marker("side_by_side"):
        monkeypatch.setattr("fedrun.sweeps.side_by_side.Machine._count_slots", lambda *_: 1)


@pytest.fixture
def undrawn(monkeypatch):
    monkeypatch.setattr("fedrun.runs.recorder.Recorder.picture", lambda *_: None)


@pytest.fixture(autouse=True)
def without_pictures(request):
    if request.path.parent.name in UNDRAWN or request.path.name in UNDRAWN_FILES:
        request.getfixturevalue("undrawn")


@pytest.fixture(autouse=True)
def gpu(request):
    """A test marked `cuda` runs on the card. Where there is none, this is the simulated GPU."""
    if request.node.get_closest_marker("cuda") and not torch.cuda.is_available():
        with SimulatedGpu() as simulated:
            yield simulated
    else:
        yield None


@pytest.fixture
def simulated_gpu(gpu):
    """For a `cuda` test that reads the simulation's counts or tests its rules."""
    if gpu is None:
        pytest.skip("this test is of the simulated GPU, and there is a real one")
    return gpu


@pytest.fixture
def real_data():
    if "FEDRUN_TEST_DATA" not in os.environ:
        pytest.skip("FEDRUN_TEST_DATA is not set")
    return Path(os.environ["FEDRUN_TEST_DATA"])


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all the imported libraries
