import json
import logging
import re
from fractions import Fraction

import numpy as np
import pytest
import torch
from PIL import Image

import harness
from harness_plugins.video.data import Buckets, VideoData, read_image
from tests.plugins.video.data.videos import captions, numbers, scanned, write, write_counter


def blank(path, frames, height, width, **settings):
    write(path, np.zeros((frames, height, width, 3), np.uint8), **settings)


def shapes(data, split="train"):
    dataset = data.dataset(split)
    return {
        item["name"]: (*item["video"].shape[1:], int(item["valid"].sum()))
        for item in map(dataset.__getitem__, range(len(dataset)))
    }


@pytest.mark.parametrize(("height", "width", "multiple"), [(480, 832, 32), (704, 1280, 32), (720, 1280, 16)])
def test_wans_own_sizes_are_buckets_and_the_others_have_about_their_area(height, width, multiple):
    sizes = Buckets().sizes(height, width)
    assert (sizes[0], sizes[-1], len(sizes)) == ((height, width), (width, height), 6)
    for rows, columns in sizes:
        assert rows * columns == pytest.approx(height * width, rel=0.05)
        assert rows % multiple == columns % multiple == 0


@pytest.mark.parametrize(
    ("buckets", "message"),
    [
        (Buckets(ratios=("wide",)), r"buckets\.ratios: 'wide' is no aspect ratio"),
        (Buckets(ratios=("16:0",)), "no aspect ratio"),
        (Buckets(frames=(9,)), r"buckets\.frames: 9 is more than `frames`"),
    ],
)
def test_wrong_buckets_are_refused_at_once(tmp_path, buckets, message):
    with pytest.raises(harness.PipelineError, match=message):
        VideoData(tmp_path, 5, 16, 32, buckets=buckets)


def test_samples_go_by_what_a_player_shows_and_the_scan_counts_them(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    blank(tmp_path / "wide.mp4", 18, 16, 32)
    blank(tmp_path / "wider.mp4", 9, 16, 64)
    blank(tmp_path / "phone.mp4", 8, 16, 32, prepare=lambda stream: stream.set_display_rotation(90))
    blank(
        tmp_path / "dvd.mp4", 3, 16, 16, prepare=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2))
    )
    Image.effect_noise((20, 40), 50).save(tmp_path / "photo.PNG")
    buckets = Buckets(ratios=("1:2",), frames=(1, 5))
    data = scanned(tmp_path, 9, fps=30, buckets=buckets, min_frames=2, eval_frames=13)
    assert shapes(data) == {
        "wide": (9, 16, 32, 9),
        "wider": (9, 16, 32, 9),
        "phone": (5, 32, 16, 5),
        "dvd": (5, 16, 32, 3),
        "photo": (1, 32, 16, 1),
    }
    assert [shapes(data, "eval")[name][0] for name in ("wide", "phone", "photo")] == [13, 5, 1]
    torch.testing.assert_close(data.dataset()[2]["video"], read_image(tmp_path / "photo.PNG", 32, 16))
    assert "9 x 16 x 32: 2 samples, 25% of the picture cropped (50% of wider.mp4), 67% of the frames" in caplog.text
    assert "1 x 32 x 16: 1 sample, 0% of the picture cropped\n" in caplog.text
    with pytest.raises(harness.PipelineError, match=r"dvd\.mp4 has 3 frames, and needs 5"):
        scanned(tmp_path, 9, buckets=buckets)
    assert shapes(scanned(tmp_path, 9, buckets=Buckets(ratios=()), min_frames=1))["photo"] == (9, 16, 32, 1)


def test_every_file_that_is_not_used_is_named(make_folder, caplog):
    files = {"a.txt": "a cat", "prompts.txt": "x", "b.jpg": "", "c.mxf": "", "d.heic": "", "e.mp4.part": ""}
    assert captions(make_folder("a.mp4", files, {".DS_Store": "", "Thumbs.db": ""})) == [("a.mp4", "a cat")]
    assert sorted(message.partition(". ")[0] for message in caplog.messages) == [
        "No caption is taken from prompts.txt",
        "Not used, because of their format: c.mxf, d.heic",
        "Not used, because they are neither footage nor captions: e.mp4.part",
        "Not used, because they are stills: b.jpg",
    ]


def test_videos_outside_of_the_table_or_of_the_shots_are_named(make_folder, caplog):
    root = make_folder("video/s/0.mp4", "b.mp4", {"caption/s/0.json": '"x"', "list.csv": "video,text\nb.mp4,x"})
    scanned(root)
    assert "no shots in video/: b.mp4" in caplog.text
    scanned(root, table="list.csv")
    assert "list.csv does not list them: video/s/0.mp4" in caplog.text


def test_no_two_outputs_share_a_name(make_folder):
    samples = scanned(make_folder("a.mp4", "A.mov", "loss-and-drift.mp4")).dataset().samples
    assert len({"loss-and-drift", *(sample.name.lower() for sample in samples)}) == 4


def test_a_folder_of_stills_says_how_to_use_them(make_folder):
    with pytest.raises(harness.PipelineError, match=r"holds no videos.*stills: a\.png.*add 1 to `data.buckets.frames`"):
        scanned(make_folder({"a.png": ""}))


@pytest.fixture
def shots(make_folder):
    """Shots of 11, 3, 10 and 12 frames, which count from 0, 50, 100 and 150."""
    root = make_folder({f"caption/s/{n}.json": json.dumps(caption) for n, caption in enumerate("abcd")})
    for number, frames in enumerate((11, 3, 10, 12)):
        write_counter(root / f"video/s/{number}.mp4", frames, first=50 * number)
    return root


def test_aligned_cuts_lie_between_blocks_from_any_start(shots, caplog):
    """Blocks of 1 + 4 + 4 + ... frames, as with one latent frame of Wan's each."""
    data = scanned(shots, 21, align_cuts=4, cut_prefix="Cut. ")
    item = data.dataset()[0]
    assert numbers(item["video"]) == [*range(9), *range(100, 108), *range(150, 154)]
    assert [item["captions"][shot] for shot in item["shot"]] == [*"a" * 9, *["Cut. c"] * 4, *"cccc", *["Cut. d"] * 4]
    dataset, firsts = data.train_dataloader().dataset, set()
    data.predict_dataloader()
    assert re.search(r"no clip for evaluation shows: \S+/s/1\.mp4\. .*fills no block", caplog.text)
    for seed in range(20):
        torch.manual_seed(seed)
        item = dataset[0]
        frames = np.array(numbers(item["video"]))
        assert item["valid"].all()
        assert set((np.flatnonzero(np.diff(frames) != 1) + 1) % 4) == {1}
        firsts.add(frames[0])
    assert len(firsts) > 5
    scanned(shots, 20, align_cuts=4).train_dataloader()
    assert re.search(r"no clip for training shows: \S+/s/1\.mp4\. ", caplog.text)
    with pytest.raises(harness.PipelineError, match="has 36 frames, 29 with its cuts aligned, and needs 33"):
        scanned(shots, 33, align_cuts=4)


def test_shots_beyond_a_fixed_clip_are_named(shots, caplog):
    scanned(shots, 13).train_dataloader()
    assert not caplog.messages
    scanned(shots, 13, random_crop=False).train_dataloader()
    (message,) = caplog.messages
    assert [f"s/{number}.mp4" in message for number in range(4)] == [False, False, True, True]
