import json

import pytest
import torch
from lightning.pytorch import LightningModule

import harness
from harness_plugins.video.data import VideoData
from tests.plugins.video.data.videos import numbers, write_counter
from tests.support import harness_cli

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
        pipeline = {
            "model": {"_target_": f"{__name__}.Watcher"},
            "data": {"_target_": data, "root": "clips", "frames": 4, "height": 16, "width": 32, **settings},
            "trainer": {"accelerator": "cpu", "devices": devices, "max_epochs": 2},
        }
        (tmp_path / f"{name}.yaml").write_text(json.dumps(pipeline))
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


def test_a_fault_found_on_the_ranks_ends_the_run_with_a_message(run):
    result = run("spoilt", 2, data=f"{__name__}.Spoilt")
    assert result.status == 2, result.output
    assert result.output.count("[red]a.mp4: it is empty") == 1
    assert "Traceback" not in result.output
