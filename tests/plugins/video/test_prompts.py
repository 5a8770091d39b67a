import json
import re

import pytest
import torch
from PIL import Image

from harness import PipelineError
from harness_plugins.video import PromptData
from harness_plugins.video.data import read_clip
from tests.manual import blocks
from tests.plugins.video.tiny import settings
from tests.support import harness_cli, read_metrics

PIPELINE = """
plugins: {video: {}}
model:
  _target_: harness_plugins.video.VideoDiffusion
  block_frames: 2
  rollout: {frames: 11, steps: 2, guidance: 3, negative_prompt: blurred}
data: {_target_: harness_plugins.video.PromptData, height: 16, width: 16, shot_frames: 5}
trainer: {accelerator: cpu, devices: 1}
stages: {predict: {}}
"""


@pytest.fixture
def predict(tmp_path, wan21):
    (tmp_path / "roll.yaml").write_text(PIPELINE)

    def predict(output_dir, **overrides):
        overrides = settings(model__pretrained=wan21, output_dir=output_dir, **overrides)
        result = harness_cli("run", "roll.yaml", *overrides, cwd=tmp_path)
        return result, {path.stem: read_clip(path, None, 16, 16) for path in tmp_path.glob(f"{output_dir}/*/*.mp4")}

    return predict


@pytest.mark.ranks
def test_each_prompt_is_rolled_out_once_and_alike_on_any_layout(predict, tmp_path):
    (tmp_path / "prompts.txt").write_text("a red wave | a blue wave\n\nA green/wave?\nA green/wave?\n")
    _, alone = predict("alone", data__source="prompts.txt", data__batch_size=2)
    _, spread = predict("spread", data__source="prompts.txt", trainer__devices=2, plugins__mesh={"fsdp": 2})
    assert sorted(alone) == ["0001-a-red-wave-a-blue-wave", "0003-a-green-wave", "0004-a-green-wave"]
    assert {video.shape[1] for video in alone.values()} == {11}
    assert not torch.equal(alone["0003-a-green-wave"], alone["0004-a-green-wave"])
    assert sorted(spread) == sorted(alone)
    assert max((alone[name] - spread[name]).abs().mean() for name in alone) < 0.01


@pytest.mark.ranks
def test_the_manuals_plugin_scores_each_rollout_once(predict, tmp_path):
    (tmp_path / "scorer.py").write_text(blocks("rollouts.md", "python")[0])
    (tmp_path / "prompts.txt").write_text("a red wave | a blue wave\na green wave\na grey wave\n")
    plugins = {"scorer.Motion": {}}
    result, videos = predict("out", data__source="prompts.txt", trainer__devices=2, plugins=plugins)
    assert result.status == 0, result.output
    motion = {name: video.diff(dim=1).abs().mean().item() for name, video in videos.items()}
    scores = json.loads((tmp_path / "out/predict/scores.json").read_text())
    assert {name: each["motion"] for name, each in scores.items()} == pytest.approx(motion)
    assert [each["shots"] for each in scores.values()] == [2, 1, 1]
    assert read_metrics(tmp_path / "out/predict")[-1]["score/shots"] == pytest.approx(4 / 3)


@pytest.mark.ranks
def test_an_image_starts_a_rollout_once_it_is_given(predict, tmp_path):
    Image.new("RGB", (40, 30), "red").save(tmp_path / "red.png")
    refused, _ = predict("refused", data__source="red.png")
    assert refused.status == 2
    assert "holds images; set this to 1" in " ".join(refused.output.split())
    result, videos = predict("given", data__source="red.png", model__rollout__given=1)
    assert list(videos) == ["red-png"], result.output


def test_shots_follow_each_other_and_the_last_goes_on(tmp_path):
    (tmp_path / "prompts.txt").write_text("one | two | three\nonly")
    (batch,) = PromptData(tmp_path / "prompts.txt", 16, 16, shot_frames=2, batch_size=2).predict_dataloader()
    assert batch["captions"] == [["one", "two", "three"], ["only"]]
    assert batch["shot"].tolist() == [[0, 0, 1, 1, 2, 2], [0] * 6]


def shots_of(source, **settings):
    return [batch["captions"][0] for batch in PromptData(source, 16, 16, **settings).predict_dataloader()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_saved_forms_of_a_prompt_file_read_alike(tmp_path, caplog, encoding):
    (tmp_path / "prompts.txt").write_bytes("a café\xa0|\xa0at night\r\n\r\na “dog” \r\n".encode(encoding))
    assert shots_of(tmp_path / "prompts.txt") == [["a café", "at night"], ["a “dog”"]]
    assert caplog.text.count("prompts.txt ('café' in Windows-1252)") == (encoding == "cp1252")


def test_a_named_code_page_serves_prompt_files_and_the_prompts_of_images(tmp_path, caplog):
    Image.new("RGB", (16, 16)).save(tmp_path / "cat.png")
    (tmp_path / "cat.txt").write_bytes("Кошка спит".encode("cp1251"))
    for source in ("cat.txt", "cat.png"):
        assert shots_of(tmp_path / source, encoding="cp1251") == [["Кошка спит"]]
    assert not caplog.text
    with pytest.raises(PipelineError, match=r"data\.encoding: 'ansi-ish' is not"):
        PromptData(tmp_path, 16, 16, encoding="ansi-ish")


def test_the_fingerprint_that_run_folders_hold_stays_the_same(tmp_path):
    (tmp_path / "prompts.txt").write_bytes("a café | at night \r\n\r\na dog\r\n".encode("utf-8-sig"))
    fingerprint = PromptData(tmp_path / "prompts.txt", 16, 16).fingerprint()
    assert fingerprint == "e30be2de78da9cae5874c24335caa91e095fc92c8985f6754adf4a26b692abfc"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("none.txt", None, "No such file"),
        ("none.png", None, "there is no image"),
        ("empty.txt", b"\n \n", "holds no prompts"),
        ("clip.mp4", b"\0\0\0 ftypisom\xff\x80", r"data\.source: .*for clips use VideoData"),
        ("wide.txt", "a cat".encode("utf-16-le"), "save it as UTF-8"),
        ("prompts.xlsx", b"PK\x03\x04\x14", "is a workbook"),
    ],
)
def test_a_source_without_prompts_is_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(PipelineError, match=message):
        PromptData(tmp_path / name, 16, 16).prompts()


@pytest.mark.ranks
def test_edited_prompts_are_rolled_out_by_the_same_command(predict, tmp_path):
    for prompt in ("red", "blue"):
        (tmp_path / "prompts.txt").write_text(prompt)
        _, videos = predict("run", data__source="prompts.txt")
    assert sorted(videos) == ["0001-blue", "0001-red"]


def test_shots_can_differ_in_length(tmp_path):
    (tmp_path / "prompts.txt").write_text("a | b | c | d\na [3 frames] | a[1 Frame] | c [1 frames]")
    (batch,) = PromptData(tmp_path / "prompts.txt", 16, 16, shot_frames=[1, 2], batch_size=2).predict_dataloader()
    assert batch["captions"] == [[*"abcd"], [*"aac"]]
    assert batch["shot"].tolist() == [[0, 1, 1, 2, 2, 3, 3], [0, 0, 0, 1, 2, 2, 2]]


def test_a_folder_of_images_is_read_like_one_of_videos(tmp_path, caplog):
    (tmp_path / "more").mkdir()
    for name in ("a.b.png", "a-b.png", "more/c.JPG"):
        Image.new("RGB", (16, 16)).save(tmp_path / name)
    files = {"a.b.png.txt": "one", "a-b.TXT": "two", "._a-b.png": "litter", "clip.mp4": "", "prompts.txt": "lost"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert shots_of(tmp_path) == [["two"], ["one"], [""]]
    assert "No caption, so the prompt is empty: more/c.JPG" in caplog.text
    assert shots_of(tmp_path, skip=["uncaptioned"]) == [["two"], ["one"]]
    (tmp_path / "more/metadata.csv").write_text("file_name,text\nc.jpg,three | four")
    assert shots_of(tmp_path) == [["two"], ["one"], ["three", "four"]]
    assert len({prompt.name for prompt in PromptData(tmp_path, 16, 16).prompts()}) == 3
    assert "they are videos: clip.mp4" in caplog.text
    assert "No caption is taken from prompts.txt" in caplog.text


def test_an_animation_and_the_table_of_the_videos_beside_it_stop_no_rollout(tmp_path, caplog):
    red, blue = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    red.save(tmp_path / "moving.png", save_all=True, append_images=[blue])
    (tmp_path / "clip.mp4").touch()
    (tmp_path / "metadata.csv").write_text("video,text\nclip.mp4,a wave")
    for source in (tmp_path, tmp_path / "moving.png"):
        (batch,) = PromptData(source, 16, 16).predict_dataloader()
        assert (batch["captions"], batch["video"][0, :, 0, 0, 0].tolist()) == ([[""]], [1, -1, -1])
    assert "only the first is used: moving.png" in caplog.text
    assert "they are videos: clip.mp4" in caplog.text


@pytest.mark.ranks
def test_lost_shots_and_cut_captions_are_named_before_the_run(predict, tmp_path):
    """Blocks have their middles at the frames 4 and 12."""
    (tmp_path / "prompts.txt").write_text(
        f"red | grey [2 frames] | blue [9 frames] | green\n{'a ' * 511}\n{'a ' * 512}"
    )
    result, _ = predict("out", data__source="prompts.txt", trainer__limit_predict_batches=1)
    before = result.output.partition("Stage predict")[0]
    assert re.search(r"leave out shot 2 of 0001-\S+, shot 4 of 0001-\S+\. Raise", before), result.output
    assert re.search(r"shorten those of 0003-\S+ \(513 tokens\)\n", before), result.output
