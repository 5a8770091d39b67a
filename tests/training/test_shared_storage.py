"""What a network file system needs: no mapped files, a prune that may fail, and no more reading than is needed."""

import errno
import json
import shutil
from pathlib import Path

import psutil
import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

from harness.testing import load_weights
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, run_ok, target

pytestmark = pytest.mark.ranks


class NotesMaps(Net):
    def on_train_batch_end(self, *_):
        mapped = [
            each.path for each in psutil.Process().memory_maps() if each.path.endswith((".pt", ".ckpt", "distcp"))
        ]
        print("mapped:", mapped)


def test_nothing_stays_mapped_after_a_resume_a_takeover_or_weights_from(tmp_path):
    trainer = Trainer(accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False)
    trainer.fit(Net(), Data())
    trainer.save_checkpoint(tmp_path / "plain.ckpt")
    path = pipeline(tmp_path, 1, model=target(NotesMaps), ckpt_path=str(tmp_path / "plain.ckpt"))
    output = run_ok(path, "trainer.max_steps=2") + run_ok(path, "trainer.max_steps=3")
    path = pipeline(tmp_path / "b", 1, model=target(NotesMaps), weights_from=str(tmp_path / "plain.ckpt"))
    output += run_ok(path, "trainer.max_steps=1")
    assert [line for line in output.splitlines() if "mapped:" in line] == ["mapped: []"] * 3


def test_a_checkpoint_that_cannot_be_removed_only_warns_and_goes_later(tmp_path, monkeypatch):
    def busy(path, *_, **__):
        raise OSError(errno.EBUSY, "Device or resource busy", f"{path}/.nfs0001")

    path = pipeline(tmp_path, trainer={"max_steps": 3}, checkpoint={"every_n_steps": 1, "keep": 1})
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", busy)
        assert "step-00000001.partial (Device or resource busy)" in run_ok(path)
    assert "Resuming from step 3" in run_ok(path, "trainer.max_steps=4")
    assert [each.name for each in (tmp_path / "run/fit/checkpoints").iterdir()] == ["step-00000004"]


class TwoParts(Net):
    """`other` is four times as large as `net`. Notes the bytes that each rank reads while the weights are loaded."""

    def __init__(self):
        super().__init__(width=1024)
        self.other = nn.Linear(4, 2**21, bias=False)

    def errors(self, batch):
        return super().errors(batch) + self.other(batch["x"]).mean(dim=1)

    def configure_model(self):
        self.read_before = psutil.Process().io_counters().read_chars

    def on_validation_start(self):
        read = psutil.Process().io_counters().read_chars - self.read_before
        note = {"read": read, "sum": sum(each.double().sum().item() for each in self.net.parameters())}
        Path(self.trainer.default_root_dir, f"note-{self.global_rank}").write_text(json.dumps(note))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    sections = {"model": target(TwoParts), "plugins": {"mesh": {"fsdp": 2}}, "trainer": {"max_steps": 1}}
    run_ok(pipeline(folder, **sections))
    return folder / "run"


def validate(folder, source):
    stages = {"validate": {"weights_from": {"net": str(source)}}}
    return harness_cli("run", pipeline(folder, 3, model=target(TwoParts), stages=stages))


@pytest.mark.compat
def test_weights_from_reads_what_it_needs_once_for_all_ranks(tmp_path, trained):
    assert validate(tmp_path, trained).status == 0
    wanted = [each for name, each in load_weights(trained).items() if name.startswith("net.")]
    notes = [json.loads(path.read_text()) for path in tmp_path.glob("run/validate/note-*")]
    assert [each["sum"] for each in notes] == [pytest.approx(sum(each.double().sum().item() for each in wanted))] * 3
    # The checkpoint has 15 times as much. The margin is for the index, and for modules that are imported late.
    assert 1 <= sum(each["read"] for each in notes) / sum(each.nbytes for each in wanted) < 1.5


@pytest.mark.parametrize(("key", "status"), [("net.1.layers.0.weight", 2), ("other.weight", 0)])
def test_damage_is_found_in_what_is_needed_and_does_not_matter_elsewhere(tmp_path, trained, key, status):
    run = shutil.copytree(trained, tmp_path / "source")
    (file,) = run.glob("fit/checkpoints/*/tensors/__0_0.distcp")
    content = bytearray(file.read_bytes())
    content[content.index(load_weights(run)[key].flatten()[100:116].numpy().tobytes())] ^= 1
    file.write_bytes(content)
    result = validate(tmp_path, run)
    assert result.status == status, result.output
    assert ("tensors/__0_0.distcp does not match its checksum" in result.output) == bool(status)


def test_weights_saved_without_torchs_checksums_are_checked_against_the_manifest(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 1}))
    finally:
        torch.serialization.set_crc32_options(True)
    assert load_weights(tmp_path / "run")["net.0.weight"].shape == (32, 4)
