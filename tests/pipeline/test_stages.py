import json
from pathlib import Path

import pytest

from harness import pipeline
from harness.pipeline import CheckpointSettings, GuardSettings, PipelineError, Target, Weights
from tests.pipeline import zoo

NET = "model: zoo.Net\n"
STAGES = """
    seed: 3
    plugins:
      ema: {decay: 0.5}
      mesh:
        sp: 2
    model: {_target_: zoo.Net, lr: 1}
    data: {_target_: zoo.Data}
    trainer: {devices: 4, max_steps: 10}
    checkpoint: {keep: 1}
    stages:
      train:
        trainer: {max_steps: 20}
        model:
          width: 2
      sample:
        action: predict
        seed: 4
        weights_from: train:ema
        plugins: {ema: false, distvae: }
        model: {_target_: zoo.Small, depth: 1}
        data: null
        trainer: {max_steps: 30}
        checkpoint: {every_n_steps: null}
"""


def test_defaults(load):
    loaded = load(NET)
    (stage,) = loaded.stages
    assert (loaded.name, loaded.output_dir) == ("p", Path.cwd() / "runs/p")
    assert (loaded.accelerator, loaded.devices, loaded.num_nodes, loaded.guard) == ("auto", 1, 1, GuardSettings())
    assert (stage.name, stage.action, stage.seed, stage.data, stage.trainer) == ("fit", "fit", 0, None, {})
    assert list(stage.plugins) == ["mesh", "shard_padding"]


def test_a_stage_is_laid_over_the_top_level(load):
    train, sample = load(STAGES).stages
    assert (train.action, train.seed, train.trainer) == ("fit", 3, {"max_steps": 20})
    assert train.model == Target(zoo.Net, {"lr": 1, "width": 2})
    assert list(train.plugins) == ["mesh", "shard_padding", "ema"]
    assert (sample.action, sample.seed, sample.data) == ("predict", 4, None)
    assert sample.model == Target(zoo.Small, {"depth": 1})
    assert list(sample.plugins) == ["mesh", "shard_padding", "distvae"]
    assert sample.checkpoint == CheckpointSettings(every_n_steps=None, keep=1)


def test_an_override_that_every_stage_shadows(load, refuse):
    (problem,) = refuse(STAGES, "trainer.max_steps=1")
    assert "every stage sets its own; override it in a stage, as in `stages.train.trainer.max_steps=...`" in problem
    assert [stage.seed for stage in load(STAGES, "seed=9").stages] == [9, 4]
    referring = STAGES.replace("max_steps: 30", 'max_steps: "${trainer.max_steps}"')
    assert load(referring, "trainer.max_steps=1").stages[1].trainer == {"max_steps": 1}


@pytest.mark.parametrize("off", ["false", "null"])
def test_dropping_a_stage(load, off):
    assert [stage.name for stage in load(STAGES, f"stages.sample={off}").stages] == ["train"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stages.smaple=false", "no such stage to drop; did you mean `sample`?"),
        ("stages.trian.seed=1", "adds a new stage; did you mean `train`?"),
        ("stages.vae.seed=1", "adds a new stage beside `train`, `sample`; if that is meant"),
        ("stages.train=false", "neither an earlier stage nor a file"),
        ("stages.train.weights_from=sample", "has not run by then"),
        ("stages.sample.weights_from=trian:best", "did you mean `train`?"),
        ("stages.sample.weights_from=s3://me:secret@bucket/a.ckpt", "put credentials in the environment"),
        ("stages.sample.ckpt_path=a.ckpt", "remove one of them"),
        ("weights_from=a.ckpt", "set `stages.train.weights_from`"),
        ("stages.train.action=train", "expected `fit`, `predict`, `test` or `validate`"),
        ("stages.train.max_steps=1", "belongs under `trainer`"),
        ("stages.train.trainer.devices=1", "belongs to the whole run"),
        ("stages.Logs.action=fit", "that one is taken"),
        ("stages={../up: {action: fit}}", "the name of its folder"),
        ("stages=[a]", "not a list"),
        ("plugins.mesh.spp=1", "did you mean `sp`?"),
        ("plugins.mesh.sp=0", "greater than 0"),
        ("plugins.mesh=2", "a mapping of settings"),
        ("plugins.nothing=true", "no plugin 'nothing'"),
        ("plugins.mseh=false", "no plugin 'mseh'"),
        ("checkpoint.keep=0", "greater than 0"),
        ("guard.timeout=10m", "expected a number"),
        ("seed=-1", "greater than or equal to 0"),
        ("trainer.devices=0", "a count from 1"),
        ("trainer.devices=[0, 1, 1]", "each only once"),
        ("trainer.accelerator=tpu", "expected `auto`, `cpu`, `cuda` or `gpu`"),
        ("trainer.limit_val_batches=1.5", "less than or equal to 1"),
        ("trainer.callbacks=[torch.nn.ReLU]", "expected a `Callback`"),
        ("trainer.logger={class_path: CSVLogger, init_args: {savedir: a}}", "did you mean `save_dir`?"),
    ],
)
def test_mistakes_are_reported_once_for_all_stages(refuse, override, message):
    (problem,) = refuse(STAGES, override)
    assert message in problem


@pytest.mark.parametrize(
    ("text", "devices"), [("2", 2), ("auto", "auto"), ("-1", "auto"), ("[3, 1]", (3, 1)), ("0,", (0,))]
)
def test_devices(load, text, devices):
    assert load(NET, f"trainer.devices={text}").devices == devices


def test_weights_sources(load, monkeypatch, tmp_path_factory):
    Path("old").mkdir()
    here = Path.cwd()
    loaded = load(STAGES, "stages.sample.weights_from={vae: 'train:best', a.b: 'old:ema', c: {d: ~/12:30.ckpt}}")
    expected = (
        Weights("vae", "train", "best"),
        Weights("a.b", here / "old", "ema"),
        Weights("c.d", Path.home() / "12:30.ckpt"),
    )
    assert loaded.stages[1].weights_from == expected
    assert load(NET, "ckpt_path=a/../b.ckpt").stages[0].ckpt_path == here / "b.ckpt"
    assert load(NET, "weights_from=runs/x:best").stages[0].weights_from == (Weights("", here / "runs/x", "best"),)

    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    again = load(loaded.text.replace("tests.pipeline.zoo.", "zoo."))
    assert (again.stages, again.output_dir) == (loaded.stages, loaded.output_dir)


def test_plugins_by_import_path_take_overrides(load):
    for text in (NET, NET + "plugins: {my.module.Average: }"):
        plugins = load(text, "plugins.my.module.Average.decay=0.1", "plugins.mesh=off").stages[0].plugins
        assert plugins == {
            "shard_padding": Target(zoo.Bare, {}),
            "my.module.Average": Target(zoo.Average, {"decay": 0.1}),
        }


def test_instances_take_their_listed_place_or_come_last(load):
    instances = {"last": zoo.Bare(), "mine": zoo.Bare()}
    loaded = load(NET + "plugins: {mine: , ema: }", instances=instances)
    plugins = loaded.stages[0].plugins
    assert list(plugins) == ["mesh", "shard_padding", "mine", "ema", "last"]
    assert plugins["mine"] is instances["mine"]
    Path("again.yaml").write_text(loaded.text)
    assert "ema" in pipeline.load("again.yaml", find_plugin=zoo.find_plugin).stages[0].plugins


def test_settings_are_flat_json(load):
    settings = load(STAGES, "stages.sample.model.lr=.inf").stages[1].settings
    assert json.loads(json.dumps(settings, allow_nan=False)) == {
        "action": "predict",
        "seed": 4,
        "plugins.mesh._target_": "tests.pipeline.zoo.Mesh",
        "plugins.mesh.sp": 2,
        "plugins.shard_padding._target_": "tests.pipeline.zoo.Bare",
        "plugins.distvae._target_": "tests.pipeline.zoo.Bare",
        "model._target_": "tests.pipeline.zoo.Small",
        "model.depth": 1,
        "model.lr": "inf",
        "trainer.max_steps": 30,
        "checkpoint.every_n_steps": None,
        "checkpoint.keep": 1,
        "weights_from": "train:ema",
    }


def test_settings_do_not_depend_on_spelling(load):
    hydra = load("""
        seed: 1
        model: {_target_: zoo.Net, lr: 0.5, width: 1000, flag: true, root: a/b}
        trainer: {callbacks: [{_target_: lightning.pytorch.callbacks.timer.Timer}]}
    """)
    cli = load("""
        seed_everything: 1
        model:
          class_path: zoo.Net
          init_args: {root: a//b/, flag: yes, width: 1e3, lr: 5e-1, label: net, span: {low: 2}}
        trainer: {callbacks: Timer, max_steps: -1, logger: null}
        checkpoint: {keep: 3}
    """)
    assert hydra.stages[0].settings == cli.stages[0].settings


def test_locate_finds_the_line_of_a_later_problem(load):
    loaded = load(STAGES, "trainer.devices=3")

    def where(key, stage=None):
        return loaded.locate(PipelineError("wrong", key), stage).problems[0].where

    train, sample = loaded.stages
    assert where("plugins.mesh.sp", sample) == "p.yaml:5"
    assert where("plugins.mesh.fsdp", sample) == "p.yaml:4"
    assert (where("model.width", train), where("model.depth", sample)) == ("p.yaml:14", "p.yaml:20")
    assert where("trainer.devices") == "override trainer.devices=3"
    assert where(None) is None
