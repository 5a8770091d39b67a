"""The shipped pipelines, shortened, and the two for Wan on tiny models of their architectures."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness.commands import planning
from harness.training.checkpoints import weights
from harness_plugins.video.data import read_clip
from tests.plugins.video.references import Bidirectional
from tests.plugins.video.tiny import settings
from tests.support import harness_cli, read_metrics

pytestmark = pytest.mark.ranks

SHORT = {
    "output_dir": "run",
    "trainer__accelerator": "cpu",
    "trainer__max_steps": 2,
    "trainer__log_every_n_steps": 1,
    "trainer__val_check_interval": 2,
    "data__frames": 13,
    "data__min_frames": 5,
    "data__fps": 16,
    "data__num_workers": 0,
    "model__block_frames": 2,
    "model__optimizer": {"lr": 0.02, "warmup_steps": 0},
    "model__rollout": {"frames": 14, "steps": 2, "window": 1, "sinks": 1},
    "plugins__gather_buffer__capacity": 4,
    "plugins__ema__decay": 0.5,
}
STOCK = """
import sys, torch
from diffusers import WanPipeline, WanTransformer3DModel

base, adapter, *folders = sys.argv[1:]
pipeline = WanPipeline.from_pretrained(base)
pipeline.load_lora_weights(adapter)
models = [pipeline.transformer, *map(WanTransformer3DModel.from_pretrained, folders)]
assert not any(name.startswith("harness") for name in sys.modules)
torch.save([model(*torch.load("inputs.pt")).sample for model in models], "outputs.pt")
"""


def run(cwd, *arguments, **overrides):
    result = harness_cli(*arguments, *settings(**overrides), cwd=cwd)
    assert result.status == 0, result.output
    return cwd / "run"


def frames_of(video):
    return read_clip(video, None, 16, 16).shape[1]


@pytest.fixture(scope="module")
def lora_arguments(wan21, clips):
    own = {"data__height": 16, "data__width": 32, "model__lora": {"rank": 2, "alpha": 6}}
    own["checkpoint__save_frozen"] = True
    return ["run", "wan-1.3b-lora", *settings(**SHORT, **own, model__pretrained=wan21, data__root=clips)]


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory, lora_arguments):
    return run(tmp_path_factory.mktemp("lora"), *lora_arguments, trainer__devices=2)


@pytest.fixture(scope="module")
def full_arguments(wan22, clips):
    own = {"data__height": 32, "data__width": 32}
    return ["run", "wan-5b", *settings(**SHORT, **own, model__pretrained=wan22, data__root=clips)]


@pytest.fixture(scope="module")
def full_run(tmp_path_factory, full_arguments):
    return run(tmp_path_factory.mktemp("full"), *full_arguments, trainer__devices=4, plugins__mesh={"sp": 2, "fsdp": 2})


def logged(folder, name):
    return [line[name] for line in read_metrics(folder / "train") if name in line]


@pytest.mark.parametrize("name", ["lora", "full"])
def test_a_wan_pipeline_trains_as_one_process_does_and_rolls_out(request, name):
    folder, arguments = request.getfixturevalue(f"{name}_run"), request.getfixturevalue(f"{name}_arguments")
    # Both runs have two replicas, so one process needs twice the batch.
    alone = {"trainer__devices": 1, "plugins__mesh": {"sp": 1, "fsdp": 1}, "output_dir": "alone"}
    alone |= {"stages__sample": False, "model__rollout__previews": 0}
    run(folder.parent, *arguments, **alone, data__batch_size=2, data__eval_batch_size=1)
    for metric, count in (("loss", 2), ("val_loss", 1)):
        assert len(logged(folder, metric)) == count
        # Both compute in bf16, and FSDP2 also gathers the norms and the modulation in it.
        assert logged(folder, metric) == pytest.approx(logged(folder.parent / "alone", metric), rel=0.02)
    assert logged(folder, "gather_buffer/entries")[-1] > 0
    (preview,), (sample,) = folder.glob("train/previews/step-2/*.mp4"), folder.glob("sample/*.mp4")
    assert frames_of(preview) == frames_of(sample) == 14
    assert EventAccumulator(str(folder / "train")).Reload().Tags()["images"] == [f"rollout/{preview.stem}"]


def trained(folder, pick):
    (stage, *_) = (each for each in planning.read(folder / "pipeline.yaml", ()).stages if each.name == "train")
    module = stage.model.build()
    module.configure_model()
    path = weights.locate("train", folder)
    weights.load_into(module, weights.Reader(allow_pickle=False).read(path, pick), path, {})
    return module.transformer


def test_exports_give_our_outputs_in_stock_diffusers(tmp_path, wan21, lora_run, full_run):
    run(tmp_path, "export", lora_run, "adapter")
    run(tmp_path, "export", lora_run, "merged", plugins__video__merge_lora=True)
    run(tmp_path, "export", full_run, "averaged", "--weights", "ema")
    latents, text = torch.randn(1, 4, 3, 4, 4), torch.randn(1, 5, 8)
    torch.save((latents, torch.tensor([500.0]), text), tmp_path / "inputs.pt")
    subprocess.run([sys.executable, "-c", STOCK, wan21, "adapter", "merged", "averaged"], cwd=tmp_path, check=True)

    lora, averaged, raw = (
        trained(*source)(latents, torch.full((1, 3), 500.0), text[:, None], Bidirectional())
        for source in ((lora_run, "last"), (full_run, "ema"), (full_run, "last"))
    )
    torch.testing.assert_close(torch.load(tmp_path / "outputs.pt"), [lora, lora, averaged], atol=1e-4, rtol=0)
    assert not torch.allclose(averaged, raw, atol=1e-3)
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["_class_name"] == "WanTransformer3DModel"


@pytest.mark.compat
@pytest.mark.parametrize("own_videos", [False, True], ids=["generated clips, fsdp 2", "own videos, sp 2"])
def test_the_quickstart_writes_its_pictures(tmp_path, clips, own_videos):
    short = {"stages__vae__trainer__max_steps": 2, "trainer__max_steps": 3, "trainer__log_every_n_steps": 1}
    short |= {"data__eval_frames": 10, "stages__encode__data__min_clips": 8}
    if own_videos:
        short |= {"data__root": clips, "data__min_frames": 4, "plugins__mesh__sp": 2}
    else:
        short |= {"plugins__mesh__fsdp": 2}
    sample = run(tmp_path, "run", "quickstart", output_dir="run", **short) / "sample"
    errors = json.loads((sample / "drift.json").read_text())
    assert len(errors) == (5 if own_videos else 4)
    for name in errors:
        assert frames_of(sample / f"{name}.mp4") == 10
        with Image.open(sample / f"{name}.png") as sheet:
            assert sheet.height > 2 * 96
    assert (sample / "loss-and-drift.png").exists()


def test_the_quickstart_refuses_a_misspelt_folder_and_generates_nothing_there(tmp_path):
    result = harness_cli("run", "quickstart", "data.root=vidoes", cwd=tmp_path, timeout=60)
    assert result.status == 2
    assert "name a folder of videos" in " ".join(result.output.split())
    assert not (tmp_path / "vidoes").exists()
