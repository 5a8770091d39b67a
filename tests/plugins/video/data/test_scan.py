import logging
import os
import re
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import harness
from harness.commands import planning
from harness_plugins.video import Video
from harness_plugins.video.data import VideoData, check_inputs, read_clip
from tests.plugins.video.data.videos import captions, scanned, write_counter


@pytest.fixture
def faulty(make_folder):
    rows = "".join(f"{name}.mp4,{'' if name == 'mute' else 'x'}\n" for name in ("good", "bad", "gone", "mute", "brief"))
    root = make_folder("good.mp4", "mute.mp4", {"bad.mp4": "junk", "metadata.csv": "video,text\n" + rows})
    write_counter(root / "brief.mp4", 5)
    return root


def test_all_faults_are_reported_at_once(faulty):
    with pytest.raises(harness.PipelineError) as caught:
        scanned(faulty, fps=15)
    for expected in (
        "4 of the 5 samples",
        "metadata.csv:3: bad.mp4: Invalid data",
        "metadata.csv:4: gone.mp4 does not exist",
        "metadata.csv:5: mute.mp4 has no caption",
        "metadata.csv:6: brief.mp4 has 5 frames, 3 at 15 fps, and needs 4",
        "data.skip: [missing, short, uncaptioned, unreadable]",
    ):
        assert expected in str(caught.value)


def test_only_the_named_faults_are_skipped(faulty, caplog):
    caplog.set_level(logging.INFO)
    with pytest.raises(harness.PipelineError):
        scanned(faulty, fps=15, skip=["missing", "short", "uncaptioned"])
    assert captions(faulty, fps=15, skip=["missing", "short", "uncaptioned", "unreadable"]) == [("good.mp4", "x")]
    assert "Found 1 sample of 4 frames at 15 fps" in caplog.text
    assert "gone.mp4" in caplog.text


def test_skipping_everything_is_refused(make_folder):
    with pytest.raises(harness.PipelineError, match=r"a\.mp4 has 8 frames, and needs 9"):
        scanned(make_folder("a.mp4"), frames=9, skip=["short"])


def test_a_long_report_goes_to_a_file(make_folder):
    with pytest.raises(harness.PipelineError) as caught:
        scanned(make_folder({f"{index}.mp4": "" for index in range(30)}))
    report = Path(re.search(r"and 20 more; all are listed in (.*)", str(caught.value))[1])
    assert report.read_text().splitlines() == [f"{index}.mp4: it is empty" for index in range(30)]


def test_unreadable_files_get_their_cause(make_folder):
    root = make_folder({"lfs.mp4": "version https://git-lfs.github.com/spec/v1\n", "\x1b[2J\n.mp4": ""})
    cut = write_counter(root / "cut.mp4", 60, muxer={"movflags": "faststart"})
    cut.write_bytes(cut.read_bytes()[:-300])
    os.mkfifo(root / "pipe.mp4")
    (root / "link.mp4").symlink_to("nowhere")
    with pytest.raises(harness.PipelineError) as caught:
        scanned(root)
    for expected in ("git lfs pull", "cut short", "not a regular file", "link.mp4 does not", r"\x1b[2J\n.mp4"):
        assert expected in str(caught.value)


def test_file_names_that_are_not_utf8(make_folder):
    data = scanned(make_folder(os.fsdecode(b"caf\xe9.mp4")))
    assert data.dataset()[0]["name"] == "caf_"


@pytest.mark.parametrize(("name", "message"), [("none", "does not exist"), ("a.txt", "is a file"), ("", "no videos")])
def test_a_wrong_root(make_folder, name, message):
    with pytest.raises(harness.PipelineError, match=f"data.root: .*{message}"):
        scanned(make_folder({"a.txt": ""}) / name)


def test_the_cache_serves_until_a_file_changes_and_lies_outside_the_folder(make_folder):
    root = make_folder("a.mp4")
    video = root / "a.mp4"
    scanned(root)
    assert list(root.iterdir()) == [video]
    before = video.stat()
    video.write_bytes(bytes(before.st_size))
    os.utime(video, ns=(before.st_atime_ns, before.st_mtime_ns))
    scanned(root)
    os.utime(video, ns=(0, 0))
    with pytest.raises(harness.PipelineError, match="unreadable"):
        scanned(root)


def test_a_damaged_or_unwritable_cache_does_no_harm(make_folder, scan_cache, monkeypatch):
    root = make_folder("a.mp4")
    scanned(root)
    (cache,) = scan_cache.rglob("*.json")
    cache.write_text('{"a.mp4": [1')
    assert captions(root) == [("a.mp4", "")]
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))
    assert captions(root) == [("a.mp4", "")]


class Generated(VideoData):
    def prepare_data(self):
        write_counter(self.root / "a.mp4", 4)


def stage(root, kind=VideoData):
    return SimpleNamespace(data=harness.Target(kind, {"root": root, "frames": 4, "height": 8, "width": 8}))


@pytest.mark.parametrize("kind", [VideoData, Generated])
def test_check_inputs_refuses_and_leaves_no_thread(faulty, tmp_path, kind):
    threads = threading.enumerate()
    with pytest.raises(harness.PipelineError, match=r"gone\.mp4"):
        check_inputs(stage(faulty, kind), tmp_path / "run" / "fit")
    assert threading.enumerate() == threads


def test_a_subclass_of_the_plugin_may_call_its_check_as_in_the_first_release(faulty, tmp_path):
    (minimal,) = planning.read("minimal", []).stages
    checked = replace(minimal, data=stage(faulty).data)
    with pytest.raises(harness.PipelineError, match=r"gone\.mp4"):
        Video().harness_check_inputs(checked, tmp_path / "run" / "fit")


def test_check_inputs_waits_only_for_what_the_run_will_write(tmp_path):
    folder = tmp_path / "run" / "fit"
    check_inputs(stage(tmp_path / "run" / "clips"), folder)
    check_inputs(stage(tmp_path / "clips", Generated), folder)
    check_inputs(stage(tmp_path / "clips", dict), folder)
    check_inputs(SimpleNamespace(data=None), folder)
    with pytest.raises(harness.PipelineError, match="does not exist"):
        check_inputs(stage(tmp_path / "clips"), folder)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_a_damaged_video_gives_frames_or_a_message(tmp_path, name):
    intact = write_counter(tmp_path / name, 20).read_bytes()
    places = st.integers(0, len(intact) - 1)

    @settings(max_examples=60, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(st.dictionaries(places, st.integers(0, 255), max_size=20), st.none() | places)
    def damage(changes, length):
        (tmp_path / name).write_bytes(bytes(changes.get(place, byte) for place, byte in enumerate(intact))[:length])
        try:
            outcome = read_clip(tmp_path / name, 20, 16, 32).shape[2:] == (16, 32)
        except harness.PipelineError as error:
            outcome = name in str(error)
        assert outcome

    damage()
