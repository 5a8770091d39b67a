import json

import pytest
import torch
from lightning.pytorch import LightningModule

import harness
from harness_plugins.video.data import VideoData
from tests.plugins.video.data.videos import numbers, write_counter
from tests.support import harness_cli, pipeline, run_ok, target

pytestmark = pytest.mark.ranks


class Watcher(LightningModule):
    """Writes down the name and the first frame of each clip that it is given."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        with (harness.context(self.trainer).folder / f"seen-{self.global_rank}").open("a") as seen:
            for name, video in zip(batch["name"], batch["video"], strict=True):
                print(name, numbers(video)[0], file=seen)
        return self.weight * batch["video"].mean()

    def validation_step(self, batch):
        raise AssertionError("nothing was held out")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Spoilt(VideoData):
    def prepare_data(self):
        self.root.mkdir(exist_ok=True)
        (self.root / "[red]a.mp4").touch()


@pytest.fixture
def run(tmp_path):
    def run(name, devices, data="harness_plugins.video.data.VideoData", **settings):
        content = {
            "model": {"_target_": f"{__name__}.Watcher"},
            "data": {"_target_": data, "root": "clips", "frames": 4, "height": 16, "width": 32, **settings},
            "trainer": {"accelerator": "cpu", "devices": devices, "max_epochs": 2},
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(content))
        return harness_cli("run", f"{name}.yaml", cwd=tmp_path, timeout=120)

    return run


def test_ranks_and_workers_do_not_change_the_clips(tmp_path, run):
    for index in range(4):
        write_counter(tmp_path / "clips" / f"{index}.mp4", 60)
    seen = []
    for name, devices, settings in [("one", 1, {"batch_size": 2}), ("two", 2, {"num_workers": 1})]:
        result = run(name, devices, **settings)
        assert result.status == 0, result.output
        assert result.output.count("Found 4 samples of 60 frames") == 1
        files = (tmp_path / "runs" / name / "fit").glob("seen-*")
        seen.append(sorted(line for file in files for line in file.read_text().splitlines()))
    assert seen[0] == seen[1]
    assert len(set(seen[0])) > 4


def test_stages_that_read_one_folder_describe_it_once(tmp_path):
    for folder, count in (("clips", 4), ("others", 2)):
        for index in range(count):
            write_counter(tmp_path / folder / f"{index}.mp4", 8)
    (tmp_path / "clips/still.png").touch()
    data = target(VideoData, root=str(tmp_path / "clips"), frames=4, height=16, width=32)
    stages = {"first": {}, "second": {}, "third": {"data": {"root": str(tmp_path / "others")}}}
    path = pipeline(tmp_path, 1, model=target(Watcher), data=data, trainer={"max_steps": 1}, stages=stages)
    result = harness_cli("run", path)
    assert result.status == 0, result.output
    assert [result.output.count(words) for words in ("Found 4 samples", "still.png", "Found 2 samples")] == [1, 1, 1]


def test_a_fault_found_on_the_ranks_ends_the_run_with_a_message(run):
    result = run("spoilt", 2, data=f"{__name__}.Spoilt")
    assert result.status == 2, result.output
    assert result.output.count("[red]a.mp4: it is empty") == 1
    assert "Traceback" not in result.output


class Sampler(Watcher):
    def predict_step(self, batch):
        (harness.context(self.trainer).folder / f"{batch['name'][0]}.seen").touch()


def test_new_videos_block_no_sampling_from_a_finished_run_even_if_one_is_faulty(tmp_path):
    write_counter(tmp_path / "clips/old.mp4", 4)
    data = target(VideoData, root="clips", frames=4, height=16, width=32)
    stages = {"train": {"action": "fit"}, "sample": {"action": "predict", "weights_from": "train"}}
    sections = {"model": target(Sampler), "data": data, "plugins": {"video": {}}, "stages": stages}
    job = pipeline(tmp_path, 1, trainer={"max_epochs": 1}, **sections)
    run_ok(job, cwd=tmp_path)
    write_counter(tmp_path / "clips/new.mp4", 4)
    write_counter(tmp_path / "clips/short.mp4", 2)
    assert "Stage train is finished" in run_ok(job, "data.skip=[short]", cwd=tmp_path)
    assert sorted(file.stem for file in tmp_path.glob("run/sample/*.seen")) == ["new", "old"]
