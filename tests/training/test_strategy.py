"""DDP and FSDP2 under modules of many kinds."""

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import BaseFinetuning, StochasticWeightAveraging
from torch import nn
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from tests.models import Block, Data, Interrupt, Net
from tests.support import assert_same_weights, harness_cli, pipeline, read_metrics, run_ok, target

pytestmark = pytest.mark.ranks


class Tower(nn.Sequential):
    _no_split_modules = ("Block",)


class Assorted(Net):
    """Has a container, a frozen child, and a parameter that belongs to no child."""

    def __init__(self, expect: list[str] | None = None):
        super().__init__()
        self.expect = expect
        self.net = Tower(*self.net)
        self.heads = nn.ModuleList([nn.Linear(1, 1)])
        self.frozen = Block(4, 0.0).requires_grad_(False)
        self.gain = nn.Parameter(torch.ones(1))

    def errors(self, batch):
        return (self.gain * self.heads[0](self.net(self.frozen(batch["x"])))).squeeze(1).sub(batch["y"]).square()

    def on_train_start(self):
        if self.expect is not None:
            assert [name for name, each in self.named_modules() if isinstance(each, FSDPModule)] == self.expect
            assert isinstance(self.frozen.layers[0].weight, DTensor) == ("frozen" in self.expect)
            assert isinstance(self.trainer.strategy.model, DistributedDataParallel) == (not self.expect)


@pytest.mark.compat
@pytest.mark.parametrize(
    ("devices", "mesh", "wrapped"),
    [
        (2, {}, []),
        (2, {"fsdp": 2}, ["", "net", "net.1", "net.2", "heads.0"]),
        (4, {"fsdp": 2, "sp": 2, "wrap": ["Block"]}, ["", "net", "net.1", "net.2", "heads.0", "frozen"]),
    ],
    ids=str,
)
def test_layouts_train_to_the_weights_of_one_process(tmp_path, devices, mesh, wrapped):
    trainer = {"max_epochs": 1, "gradient_clip_val": 0.5, "accumulate_grad_batches": 2}
    run_ok(pipeline(tmp_path / "a", 1, model=target(Assorted), data=target(Data, batch_size=4), trainer=trainer))
    model = target(Assorted, expect=wrapped)
    run_ok(pipeline(tmp_path / "b", devices, model=model, plugins={"mesh": mesh}, trainer=trainer))
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", atol=1e-5)


def test_a_misspelt_class_to_wrap_is_refused(tmp_path):
    result = harness_cli("run", pipeline(tmp_path, plugins={"mesh": {"fsdp": 2, "wrap": ["Blok"]}}))
    assert result.status == 2
    assert "the nearest are Block" in result.output


class ShardsItself(Net):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

    def on_train_start(self):
        assert [name for name, each in self.named_modules() if isinstance(each, FSDPModule)] == ["net"]


def test_a_module_that_shards_itself_is_left_alone(tmp_path):
    run_ok(pipeline(tmp_path / "a", trainer={"max_steps": 8}))
    stages = {"fit": {}, "validate": {"weights_from": "fit"}}
    path = pipeline(tmp_path / "b", model=target(ShardsItself), trainer={"max_steps": 8}, stages=stages)
    run_ok(path, "trainer.max_steps=3")
    run_ok(path, "plugins.mesh.fsdp=2")
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", atol=1e-5)


class Adversaries(LightningModule):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = nn.Linear(4, 4), nn.Linear(4, 1)

    def training_step(self, batch):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            optimizer.zero_grad()
            self.manual_backward(sign * self.critic(self.generator(batch["x"] + torch.randn(4))).tanh().mean())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(each.parameters(), 0.01) for each in (self.generator, self.critic)]


@pytest.mark.parametrize("fsdp", [1, 3])
def test_manual_optimization_with_two_optimizers_resumes_exactly(tmp_path, fsdp):
    sections = {"model": target(Adversaries), "plugins": {"mesh": {"fsdp": fsdp}}, "checkpoint": {"every_n_steps": 3}}
    run_ok(pipeline(tmp_path / "a", 3, trainer={"max_epochs": 2}, **sections))
    callbacks = [target(Interrupt, step=10, name="SIGTERM", target=1)]
    path = pipeline(tmp_path / "b", 3, trainer={"max_epochs": 2, "callbacks": callbacks}, **sections)
    assert harness_cli("run", path).status == 143
    assert "Resuming from step 12" in run_ok(path)
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")


class Thaw(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.net[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.net[0], optimizer)


class Unscheduled(Net):
    def configure_optimizers(self):
        return super().configure_optimizers()[0]


def test_parameters_that_thaw_are_averaged_and_stay_thawed_over_a_resume(tmp_path):
    sections = {"model": target(Unscheduled), "trainer": {"max_steps": 10, "callbacks": [target(Thaw)]}}
    run_ok(pipeline(tmp_path / "a", 1, data=target(Data, batch_size=6), **sections))
    for limit in (6, 10):
        run_ok(pipeline(tmp_path / "b", 3, **sections), f"trainer.max_steps={limit}")
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run", atol=1e-5)


class Fused(Net):
    def training_step(self, batch, batch_idx):
        assert self.net[0](batch["x"]).dtype == torch.bfloat16
        return super().training_step(batch, batch_idx)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.02, fused=True)


@pytest.mark.parametrize("accelerator", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_clips_with_a_fused_optimizer(tmp_path, accelerator):
    trainer = {"max_epochs": 4, "precision": "bf16-mixed", "gradient_clip_val": 1.0, "accelerator": accelerator}
    run_ok(pipeline(tmp_path, 1, model=target(Fused), trainer=trainer))
    first, *_, last = [row["loss_epoch"] for row in read_metrics(tmp_path / "run/fit") if "loss_epoch" in row]
    assert last < first / 2


class Threaded(Net):
    def on_train_start(self):
        torch.set_num_threads(2)
        assert torch.ones(2**20).sum() == 2**20


def test_ranks_can_use_threads_after_their_launcher_has(tmp_path):
    (tmp_path / "busy.py").write_text(
        f"import torch\nfrom {__name__} import Threaded\ntorch.set_num_threads(2)\ntorch.ones(2**20).sum()\n"
    )
    run_ok(pipeline(tmp_path, 1, model={"_target_": "busy.Threaded"}, trainer={"max_steps": 1}), timeout=60)
    assert len(read_metrics(tmp_path / "run/fit")) == 1


@pytest.mark.parametrize(
    ("trainer", "words"),
    [
        ({"precision": "16-mixed"}, "use bf16-mixed"),
        ({"callbacks": [target(StochasticWeightAveraging, swa_lrs=0.1)]}, "use the `ema` plugin"),
        ({"max_time": "12:00:00"}, "trainer.max_time: Lightning refuses '12:00:00'"),
        ({"val_check_interval": 1.5}, "trainer.val_check_interval"),
        ({"barebones": True}, "use `logger: false`"),
    ],
)
def test_what_cannot_work_is_refused_by_plan(tmp_path, trainer, words):
    result = harness_cli("plan", pipeline(tmp_path, plugins={"mesh": {"fsdp": 2}}, trainer=trainer))
    assert result.status == 2
    assert words in result.output


class Unpicklable(Data):
    """Only a forked worker can take this loader, as in a plain script."""

    def train_dataloader(self):
        loader = super().train_dataloader()
        loader.worker_init_fn = lambda worker: None
        return loader


def test_spawned_ranks_as_on_gpus_stop_resume_and_evaluate_like_forked_ones(tmp_path, request):
    def job(folder, *callbacks):
        data, plugins = target(Unpicklable, augment=True, num_workers=1), {"ema": {}, "mesh": {"fsdp": 2}}
        return pipeline(folder, data=data, plugins=plugins, trainer={"max_steps": 8, "callbacks": list(callbacks)})

    run_ok(job(tmp_path / "a"))
    request.getfixturevalue("spawned")
    path = job(tmp_path / "b", target(Interrupt, step=3, name="SIGTERM"))
    assert harness_cli("run", path).status == 143
    assert "Resuming from step 4" in run_ok(path)
    assert_same_weights(tmp_path / "a/run", tmp_path / "b/run")
    assert read_metrics(tmp_path / "a/run/fit") == read_metrics(tmp_path / "b/run/fit")
