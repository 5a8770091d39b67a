import pytest

from harness_plugins.video import OrbitData
from harness_plugins.video.demo import orbits


@pytest.fixture(autouse=True)
def two_clips(monkeypatch):
    monkeypatch.setattr(orbits, "CLIPS", 2)


def test_clips_are_generated_in_the_home_folder_for_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    OrbitData("~/clips", frames=2, height=16, width=16).prepare_data()
    assert {path.parent for path in tmp_path.rglob("*.mp4")} == {tmp_path / "home/clips"}


def test_a_node_that_another_overtakes_leaves_nothing_behind(tmp_path, monkeypatch):
    write = orbits.VideoWriter

    def overtaken(*arguments, **options):
        (tmp_path / "clips").mkdir(exist_ok=True)
        (tmp_path / "clips/theirs.mp4").touch()
        return write(*arguments, **options)

    monkeypatch.setattr(orbits, "VideoWriter", overtaken)
    OrbitData(tmp_path / "clips", frames=2, height=16, width=16).prepare_data()
    assert list(tmp_path.rglob("*.mp4")) == [tmp_path / "clips/theirs.mp4"]
