import matplotlib.figure  # noqa: F401 - imported once here, and not by every forked rank
import peft  # noqa: F401
import pytest

from tests.plugins.video import tiny


@pytest.fixture(autouse=True)
def offline(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def wan21(tmp_path_factory):
    return tiny.save_wan(tmp_path_factory.mktemp("wan21"), "2.1")


@pytest.fixture(scope="session")
def wan22(tmp_path_factory):
    return tiny.save_wan(tmp_path_factory.mktemp("wan22"), "2.2")


@pytest.fixture(scope="session")
def i2v(tmp_path_factory):
    return tiny.save_wan(tmp_path_factory.mktemp("i2v"), "2.1", i2v=True)


@pytest.fixture(scope="session")
def a14b(tmp_path_factory):
    return tiny.save_wan(tmp_path_factory.mktemp("a14b"), "2.1", two_experts=True)


@pytest.fixture(scope="session")
def a14b_i2v(tmp_path_factory):
    return tiny.save_wan(tmp_path_factory.mktemp("a14b_i2v"), "2.1", i2v=True, two_experts=True)


@pytest.fixture(scope="session")
def clips(tmp_path_factory):
    """Five, so that two replicas pad their last batch; at 13 frames, two of them have padded frames."""
    return tiny.save_clips(tmp_path_factory.mktemp("clips"), [16, 7, 13, 10, 20])
