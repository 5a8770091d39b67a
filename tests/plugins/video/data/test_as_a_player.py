"""A file either fails the scan, or decodes to what a player or a viewer shows."""

import io

import av
import numpy as np
import pytest
from PIL import Image, ImageCms

import harness
from harness_plugins.video.data import Buckets, read_clip, read_image
from tests.plugins.video.data.test_decoding import levels
from tests.plugins.video.data.videos import captions, numbers, scanned, write, write_counter


@pytest.mark.parametrize("matrix", [8, 10, 14], ids=["YCgCo", "BT.2020 constant luminance", "ICtCp"])
def test_a_colour_matrix_that_cannot_be_converted_fails_the_scan_and_can_be_skipped(make_folder, matrix):
    root = make_folder("good.mp4")
    write_counter(root / "odd.mp4", 8, prepare=lambda stream: setattr(stream.codec_context, "colorspace", matrix))
    with pytest.raises(harness.PipelineError, match=rf"odd\.mp4: .* colour matrix number {matrix} .*BT\.709"):
        scanned(root)
    assert captions(root, skip=["unreadable"]) == [("good.mp4", "")]


@pytest.mark.parametrize(
    ("name", "settings", "offset"),
    [("a.ts", {}, 0), ("a.ts", {}, 3600), ("a.mpg", {"codec": "mpeg2video"}, 0), ("a.mkv", {}, 0)],
)
def test_files_that_were_joined_with_another_clock_are_refused(tmp_path, name, settings, offset):
    first = write_counter(tmp_path / f"1{name}", 30, **settings)
    second = write_counter(tmp_path / f"2{name}", 30, first=30, muxer={"output_ts_offset": str(offset)}, **settings)
    (tmp_path / name).write_bytes(first.read_bytes() + second.read_bytes())
    with pytest.raises(harness.PipelineError, match=r"timestamps jump by .* joined"):
        read_clip(tmp_path / name, None, 16, 32)


def test_segments_of_one_recording_can_be_joined(tmp_path):
    whole = write_counter(tmp_path / "a.ts", 30, options={"bf": "0"}).read_bytes()
    later = write_counter(tmp_path / "b.ts", 30, first=30, options={"bf": "0"}, muxer={"output_ts_offset": "1"})
    (tmp_path / "c.ts").write_bytes(whole + later.read_bytes())
    assert numbers(read_clip(tmp_path / "c.ts", None, 16, 32)) == list(range(60))


def test_interlaced_video_shows_no_combs_and_keeps_every_frame(tmp_path):
    options = {"x264-params": "bff=1", "crf": "4"}
    pictures = np.zeros((8, 32, 128, 3), np.uint8)
    for field in range(16):  # a bar that moves on with every field, the bottom one first
        pictures[field // 2, 1 - field % 2 :: 2, 8 * field : 8 * field + 8] = 255
    video = levels(read_clip(write(tmp_path / "bar.ts", pictures, options=options), None, 32, 128))[1]
    assert video.shape[0] == 8
    for frame in range(1, 7):
        assert video[frame, 4:-4, 16 * frame + 2 : 16 * frame + 6].min() > 200
        assert video[frame, 4:-4, 16 * frame + 10 : 16 * frame + 14].max() < 50
    assert numbers(read_clip(write_counter(tmp_path / "a.mp4", 30, options=options), None, 16, 32)) == list(range(30))


def test_what_is_transparent_is_white(tmp_path):
    picture = np.full((16, 32, 4), (200, 0, 0, 255), np.uint8)
    picture[:, 16:, 3] = 0
    with av.open(tmp_path / "a.mov", "w") as container:
        stream = container.add_stream("png", 30, width=32, height=16, pix_fmt="rgba")
        stream.codec_context.thread_count = 1
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(picture, "rgba")), *stream.encode()])
    shown = levels(read_clip(tmp_path / "a.mov", 1, 16, 32))[:, 0, 8]
    assert shown[:, [4, 28]].T.round().tolist() == [[200, 0, 0], [255, 255, 255]]


def test_the_default_stream_is_the_one_shown(tmp_path):
    with av.open(tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("ffv1", 30, width=16, height=16) for _ in range(2)]
        streams[1].disposition = av.stream.Disposition.default.value
        for stream in streams:
            stream.codec_context.thread_count = 1
        for stream, level in zip(streams, (0, 255), strict=True):
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), level, np.uint8))
            container.mux([*stream.encode(frame.reformat(format="yuv420p", threads=1)), *stream.encode()])
    assert read_clip(tmp_path / "a.mkv", 1, 16, 16).min() > 0.9


def test_wide_primaries_are_narrowed(tmp_path):
    """BT.2087 gives BT.709's red as (0.6274, 0.0691, 0.0164) in BT.2020's linear light."""
    picture = np.full((16, 16, 3), np.array([0.6274, 0.0691, 0.0164]) ** (1 / 2.4) * 255).round().astype(np.uint8)
    settings = {"codec": "ffv1", "pix_fmt": "bgr0", "prepare": lambda s: setattr(s.codec_context, "color_primaries", 9)}
    red, green, blue = levels(read_clip(write(tmp_path / "a.mkv", [picture], **settings), 1, 8, 8)).mean((1, 2, 3))
    assert red > 252
    assert max(green, blue) < 20


def test_an_image_follows_its_colour_profile_unless_that_is_damaged(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"gXYZ", b"rXYZ").replace(b"____", b"gXYZ")
    for embedded, expected in ((swapped, [0, 255, 0]), (b"junk", [255, 0, 0])):
        Image.new("RGB", (4, 4), "red").save(tmp_path / "a.png", icc_profile=embedded)
        assert levels(read_image(tmp_path / "a.png", 4, 4))[:, 0, 0, 0].tolist() == pytest.approx(expected, abs=3)


def test_images_that_are_not_one_whole_picture_fail_the_scan(make_folder):
    whole, root = io.BytesIO(), make_folder()
    Image.effect_noise((64, 64), 50).save(whole, "jpeg")
    (root / "cut.jpg").write_bytes(whole.getvalue()[:-500])
    Image.new("RGB", (8, 8)).save(root / "moving.png", save_all=True, append_images=[Image.new("RGB", (8, 8), "red")])
    Image.new("F", (8, 8), 0.5).save(root / "linear.tif")
    with pytest.raises(harness.PipelineError) as caught:
        scanned(root, buckets=Buckets(frames=(1,)))
    for expected in ("cut.jpg: image file is truncated", "moving.png: it has several frames", "linear.tif: its pixels"):
        assert expected in str(caught.value)
