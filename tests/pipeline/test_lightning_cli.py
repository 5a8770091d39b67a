"""Configs that LightningCLI itself has printed and run."""

import sys
import textwrap
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

import harness
from harness.testing import load_weights
from tests.pipeline import cli_script

pytestmark = pytest.mark.filterwarnings("ignore")

SCRIPT = cli_script.__name__
COMMON = [
    "--seed_everything=7",
    "--model.activation=torch.nn.Tanh",
    f"--data={SCRIPT}.Points",
    "--trainer.accelerator=cpu",
    "--trainer.max_epochs=4",
    "--trainer.enable_progress_bar=false",
]
PROJECTS = {
    "step": [
        *(f"--model={SCRIPT}.Regressor", *COMMON, "--optimizer=AdamW", "--optimizer.lr=5e-2"),
        *("--lr_scheduler=StepLR", "--lr_scheduler.step_size=1", "--lr_scheduler.gamma=0.5"),
        *("--trainer.gradient_clip_val=0.1", "--trainer.accumulate_grad_batches=2"),
        *("--trainer.logger=CSVLogger", "--trainer.logger.save_dir=logs"),
        *("--trainer.callbacks+=ModelCheckpoint", "--trainer.callbacks+=LearningRateMonitor"),
    ],
    "plateau": [
        *(f"--model={SCRIPT}.Regressor", *COMMON, "--optimizer=SGD", "--optimizer.lr=0.1"),
        *("--lr_scheduler=ReduceLROnPlateau", "--lr_scheduler.monitor=val_loss", "--lr_scheduler.patience=0"),
        "--lr_scheduler.threshold=0.9",
    ],
    "injected": [
        *(f"--model={SCRIPT}.Injected", *COMMON, "--model.optimizer=RMSprop", "--model.optimizer.momentum=0.5"),
        "--trainer.logger=false",
    ],
}


@pytest.fixture
def cli(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["script.py"])
    # `seed_everything` leaves these behind; this way they are restored.
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")
    bases = {"model_class": pl.LightningModule, "datamodule_class": pl.LightningDataModule}
    return lambda *args, **options: LightningCLI(
        **bases,
        **options,
        subclass_mode_model=True,
        subclass_mode_data=True,
        save_config_callback=None,
        args=list(args),
    )


@pytest.fixture
def printed(cli, capsys):
    def printed(*args, **options):
        with pytest.raises(SystemExit):
            cli(*args, "--print_config", **options)
        Path("config.yaml").write_text(capsys.readouterr().out)
        return Path("config.yaml")

    return printed


@pytest.mark.ranks
@pytest.mark.parametrize("project", PROJECTS)
def test_a_config_trains_to_the_weights_that_lightning_cli_reaches(cli, printed, project):
    config = printed("fit", *PROJECTS[project])
    expected = cli("fit", f"--config={config}").model.state_dict()
    torch.testing.assert_close(load_weights(harness.run(config) / "fit"), expected, rtol=0, atol=0)


def test_a_printed_config_loads(load, printed):
    ddp = "--trainer.strategy=DDPStrategy", "--trainer.devices=2"
    pipeline = load(printed("fit", *PROJECTS["plateau"], *ddp))
    (stage,) = pipeline.stages
    assert (pipeline.accelerator, pipeline.devices, stage.seed) == ("cpu", 2, 7)
    assert {key: value for key, value in stage.settings.items() if key.startswith(("trainer", "optimizer.l"))} == {
        "trainer.max_epochs": 4,
        "trainer.enable_progress_bar": False,
        "optimizer.lr": 0.1,
    }
    assert (stage.lr_scheduler.partial, stage.lr_scheduler.get("monitor")) == (True, "val_loss")


def test_a_config_that_was_printed_for_our_trainer_loads(load, refuse, printed):
    config = printed("fit", *PROJECTS["plateau"], trainer_class=harness.Trainer).read_text()
    assert "pipeline: null" in config
    assert load(config).stages[0].trainer["max_epochs"] == 4
    assert "move its keys to the top level" in str(refuse(config.replace("pipeline: null", "pipeline: {seed: 1}")))


def test_configs_of_other_subcommands_do_not_train(load, refuse, printed):
    (stage,) = load(printed("predict", *PROJECTS["injected"], "--ckpt_path=a.ckpt")).stages
    assert (stage.action, stage.ckpt_path) == ("predict", Path.cwd() / "a.ckpt")
    config = printed("test", *PROJECTS["injected"])
    assert "add `subcommand=validate` or `subcommand=test`" in refuse(config)[0]
    for action in ("validate", "test"):
        assert [stage.action for stage in load(config, f"subcommand={action}").stages] == [action]
    config.write_text("test:\n" + textwrap.indent(config.read_text(), "  "))
    assert [stage.action for stage in load(config).stages] == ["test"]


def test_a_subcommand_takes_its_weights_as_on_lightnings_command_line(load):
    config = "seed_everything: 1\nmodel: zoo.Net\nckpt_path: null"
    (stage,) = load(config, "subcommand=test", "ckpt_path=a.ckpt").stages
    assert (stage.action, stage.ckpt_path) == ("test", Path.cwd() / "a.ckpt")
    (stage,) = load(config, "subcommand=test", "weights_from=runs/old").stages
    assert [each.source for each in stage.weights_from] == [Path.cwd() / "runs/old"]


def test_the_subcommand_chooses_a_section(load, refuse):
    both = "fit: {model: zoo.Net}\ntest: {model: zoo.Greedy}\n"
    assert "add `subcommand=fit`" in refuse(both)[0]
    for (stage,) in (load(both, "subcommand=test").stages, load(both + "subcommand: test").stages):
        assert (stage.action, stage.model.cls.__name__) == ("test", "Greedy")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("subcommand: test\nfit: {model: zoo.Net}", [], "p.yaml:1: subcommand: this config has no 'test'"),
        ("seed_everything: 1\nmodel: zoo.Net", ["subcommand=tset"], "did you mean `test`?"),
        ("model: zoo.Net", ["subcommand=test"], "subcommand: unknown key"),
    ],
)
def test_a_subcommand_that_cannot_be_followed_does_not_train(refuse, text, overrides, message):
    (problem,) = refuse(text, *overrides)
    assert message in problem


def test_other_spellings(load):
    (stage,) = load("""
        seed_everything: true
        weights_only: false
        model: {class_path: zoo.Greedy, dict_kwargs: {layers: 2}}
        trainer: {max_steps: null, check_val_every_n_epoch: null, strategy: ddp_find_unused_parameters_true}
        trainer.min_steps: 3
    """).stages
    assert (stage.seed, stage.checkpoint.allow_pickle, stage.model.arguments) == (0, True, {"layers": 2})
    assert stage.trainer == {"check_val_every_n_epoch": None, "min_steps": 3}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trainer: {strategy: fsdp}", "set `plugins.mesh.fsdp`"),
        ("trainer: {strategy: deepspeed_stage_2}", "set `plugins.mesh.fsdp`"),
        ("trainer: {strategy: {class_path: lightning.pytorch.strategies.FSDPStrategy}}", "set `plugins.mesh.fsdp`"),
        ("trainer: {strategy: ddp_spawn}", "`plugins.mesh: {sp: 1, fsdp: 1}`"),
        ("trainer: {strategy: {class_path: DDPStrategy, init_args: {timeout: '1:00:00'}}}", "set `guard.timeout`"),
        ("lr_scheduler: ConstantLR", "needs an `optimizer`"),
        ("optimizer: SGD\nlr_scheduler: ReduceLROnPlateau", "lr_scheduler.monitor: is required"),
        ("optimizer: SGD\nlr_scheduler: torch.optim.lr_scheduler.ReduceLROnPlateau", "give it a `monitor`"),
        ("seed: 1\nseed_everything: 2", "remove one of them"),
    ],
)
def test_what_cannot_be_honoured(refuse, line, message):
    (problem,) = refuse(f"model: zoo.Net\n{line}")
    assert message in problem
