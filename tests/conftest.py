import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import toys

settings.register_profile(
    "ppap", deadline=None, max_examples=15, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("ppap")
# The models are tiny, and each core has a worker. Workers and the commands that tests start inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """Real models take longest, so they go first, and no worker is left to finish them alone."""
    items.sort(key=lambda item: not item.get_closest_marker("hub"))
    gc.freeze()  # the libraries' objects need no scanning, between tests or at exit


@pytest.fixture(scope="session", autouse=True)
def _environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PPAP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PPAP_QUIET", "1")
        yield


@pytest.fixture(autouse=True)
def _fixed_seed():
    """Make random numbers independent of the test order."""
    torch.manual_seed(0)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("PPAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def read_log(caplog):
    """A function that returns the progress messages logged since its last call."""

    def read_messages():
        text = "\n".join(caplog.messages)
        caplog.clear()
        return text

    return read_messages


@pytest.fixture(scope="session", params=["readout", "lora"])
def experts(request, _environment):
    return toys.train(kind=request.param)


@pytest.fixture(scope="session")
def readout(_environment):
    return toys.train()


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """A tiny prior and classifier on disk, and a recipe that names them."""
    return toys.save_tiny_models(tmp_path_factory.mktemp("models"))
