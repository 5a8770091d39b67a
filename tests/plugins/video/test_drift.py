import pytest
import torch
from torch.nn.functional import avg_pool2d, interpolate

from harness_plugins.video import QualityDrift
from harness_plugins.video.data import VideoWriter

SCENE = interpolate(torch.rand(1, 3, 16, 16, generator=torch.Generator().manual_seed(0)) - 0.5, scale_factor=4)[0]


def score(tmp_path, change, frames=12, captions=("a scene",)):
    """Of a scene that pans, and is changed in its last third."""
    pictures = [SCENE.roll(4 * number, dims=2) for number in range(frames)]
    with VideoWriter(tmp_path / "video.mp4", fps=16, crf=1) as writer:
        writer.write(torch.stack([*pictures[:8], *map(change, pictures[8:])], dim=1))
    return QualityDrift(frames=4).harness_score_rollout(tmp_path / "video.mp4", captions)


def test_motion_is_no_drift(tmp_path):
    scores = score(tmp_path, lambda picture: picture)
    assert scores["colour_drift"] < 0.002
    assert abs(scores["sharpness_drift"]) < 0.05


def test_a_shift_in_brightness_is_measured_and_is_no_blur(tmp_path):
    scores = score(tmp_path, lambda picture: picture + 0.3)
    assert scores["colour_drift"] == pytest.approx(0.15 / 3, abs=0.002)  # 15% of the range, in one channel of three
    assert abs(scores["sharpness_drift"]) < 0.05


def test_a_blur_a_fade_and_a_tint_are_told_apart(tmp_path):
    blurred = score(tmp_path, lambda picture: avg_pool2d(picture, 3, 1, 1, count_include_pad=False))
    faded = score(tmp_path, lambda picture: picture / 2)
    tinted = score(tmp_path, lambda picture: picture + torch.tensor([0.3, -0.15, 0])[:, None, None])
    assert blurred["sharpness_drift"] < -1
    assert max(abs(faded["sharpness_drift"]), abs(tinted["sharpness_drift"])) < 0.1
    assert min(faded["colour_drift"], tinted["colour_drift"]) > 0.01


def test_a_collapse_has_a_finite_score_and_a_cut_or_a_still_has_none(tmp_path):
    assert -20 < score(tmp_path, torch.zeros_like)["sharpness_drift"] < -3
    assert score(tmp_path, torch.zeros_like, captions=("a scene", "darkness")) is None
    assert score(tmp_path, torch.zeros_like, frames=1) is None
