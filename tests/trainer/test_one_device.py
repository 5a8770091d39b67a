"""`harness.Trainer` in the calling process."""

import inspect
import json
import os
import pickle
import signal
import threading

import lightning.pytorch
import psutil
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import LearningRateFinder, ModelCheckpoint
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils.data import DataLoader

import harness
from harness import PipelineError
from harness.testing import load_weights
from tests.models import Data, Net, Points
from tests.support import harness_cli, pipeline, read_metrics, run_ok, target
from tests.trainer.styles import Rows

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.compat]

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def trainer(output_dir=None, cls=harness.Trainer, **arguments):
    if output_dir:
        arguments["pipeline"] = {"output_dir": output_dir, "checkpoint": {"every_n_steps": 2}} | arguments.get(
            "pipeline", {}
        )
    return cls(**QUIET | {"max_steps": 7} | arguments)


def noisy(seed=0):
    """Dropout, shuffling and augmentation, which all draw from the global generators."""
    torch.manual_seed(seed)
    return Net(dropout=0.2), Data(size=10, augment=True)


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


class Strike(Callback):
    def __init__(self, step, strike, hook="on_train_batch_start"):
        self.step, self.strike = step, strike
        setattr(self, hook, self.strike_once)

    def strike_once(self, trainer, *_, **__):
        if trainer.global_step == self.step:
            self.step = None
            self.strike()


def crash():
    raise ZeroDivisionError


def test_it_takes_lightnings_arguments_with_their_defaults_and_one_more():
    ours, stock = (dict(inspect.signature(cls).parameters) for cls in (harness.Trainer, lightning.pytorch.Trainer))
    assert ours.pop("pipeline").default is None
    assert ours == stock


@pytest.mark.parametrize("strategy", ["auto", "ddp", "ddp_spawn"])
@pytest.mark.parametrize("output_dir", [None, "run"])
def test_it_leaves_nothing_behind(monkeypatch, strategy, output_dir):
    def traces():
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        children = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
        return threading.enumerate(), handlers, dict(os.environ), dist.is_initialized(), children

    trainer(cls=lightning.pytorch.Trainer, logger=False).fit(Net(), Data())  # torch sets variables as it is first used
    before, seen = traces(), []
    loader = DataLoader(Points(8), 2, num_workers=1, persistent_workers=True)
    witness = Strike(1, lambda: seen.append((os.getpid(), dist.is_initialized())))
    kept = trainer(output_dir, strategy=strategy, logger=False, callbacks=[witness])
    kept.fit(Net(), loader)
    with pytest.raises(ZeroDivisionError):
        trainer(output_dir and "other", strategy=strategy, logger=False, callbacks=[Strike(2, crash)]).fit(
            Net(), Data()
        )
    assert seen == [(os.getpid(), strategy != "auto")]
    threads, *rest = traces()
    assert [each for each in threads if each.name != "QueueFeederThread" and each not in before[0]] == []
    assert rest == list(before[1:])


def test_without_a_folder_it_writes_what_lightning_does(tmp_path):
    def files(cls, folder):
        trainer(cls=cls, default_root_dir=folder).fit(Net(), Data())
        return sorted(str(path.relative_to(folder)).partition(".out.")[0] for path in folder.rglob("*"))

    assert files(harness.Trainer, tmp_path / "ours") == files(lightning.pytorch.Trainer, tmp_path / "stock")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["ours", "stock"]


@pytest.mark.parametrize("step", [3, 5, 6])
def test_the_same_script_continues_to_the_same_weights_and_metrics(tmp_path, step):
    whole, data = noisy()
    trainer("whole", log_every_n_steps=1).fit(whole, data)
    with pytest.raises(ZeroDivisionError):
        trainer("broken", log_every_n_steps=1, callbacks=[Strike(step, crash)]).fit(*noisy())
    for seed in (1, 2):  # the script need not seed itself alike, and a finished run gives its weights back
        resumed, data = noisy(seed)
        going_on = trainer("broken", log_every_n_steps=1)
        going_on.fit(resumed, data)
        assert_same(resumed, whole)
        assert going_on.ckpt_path is not None
    assert read_metrics(tmp_path / "broken/fit") == read_metrics(tmp_path / "whole/fit")


@pytest.mark.ranks
def test_it_trains_what_harness_run_trains(tmp_path):
    sections = {"model": target(Net, dropout=0.2), "data": target(Data, size=10, augment=True), "seed": 3}
    run_ok(pipeline(tmp_path, 1, trainer={"max_steps": 7}, **sections))
    model, data = noisy(3)
    trainer(pipeline={"seed": 3}).fit(model, data)
    torch.testing.assert_close(dict(model.state_dict()), load_weights(tmp_path / "run"), rtol=0, atol=0)


class RefusesOtherClasses(Callback):
    def setup(self, trainer, *_, **__):
        assert type(trainer) is harness.Trainer


@pytest.mark.ranks
def test_harness_run_builds_the_same_class_and_takes_a_scripts_weights(tmp_path):
    model, data = noisy()
    script = trainer("script")
    script.fit(model, data)
    (expected,) = script.validate(model, data, verbose=False)
    settings = {"_target_": "harness.Trainer", "callbacks": [target(RefusesOtherClasses)]}
    run_ok(pipeline(tmp_path, 1, trainer=settings, stages={"validate": {"weights_from": "script"}}))
    assert read_metrics(tmp_path / "run/validate")[-1]["val_loss"] == pytest.approx(expected["val_loss"])
    exported = harness_cli("export", "script", "out")
    assert exported.status == 0, exported.output
    torch.testing.assert_close(load_weights(tmp_path / "out/model.safetensors"), dict(model.state_dict()))


@pytest.mark.parametrize("hook", ["on_train_batch_start", "on_validation_batch_start"])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits_with_its_status(request, number, hook):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    whole, data = noisy()
    trainer("whole").fit(whole, data)
    with pytest.raises(SystemExit) as stopped:
        trainer("run", callbacks=[Strike(5, lambda: signal.raise_signal(number), hook)]).fit(*noisy())
    assert stopped.value.code == 128 + number
    resumed, data = noisy()
    starts = []
    trainer("run", callbacks=[Strike(4, lambda: starts.append(4))]).fit(resumed, data)
    assert starts == []
    assert_same(resumed, whole)


def test_sigterm_without_a_folder_is_no_success_and_the_scripts_handler_is_called(monkeypatch):
    calls = []
    before = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    try:
        for output_dir in (None, "run"):
            with pytest.raises(SystemExit) as stopped:
                trainer(output_dir, callbacks=[Strike(2, lambda: signal.raise_signal(signal.SIGTERM))]).fit(*noisy())
            assert stopped.value.code == 143
    finally:
        signal.signal(signal.SIGTERM, before)
    assert calls == [1, 1]


def test_changed_hyperparameters_are_refused_and_not_overwritten_by_the_checkpoints():
    trainer("run").fit(Net(lr=0.01), Data())
    with pytest.raises(PipelineError, match=r"(?s)model\.lr: the default -> 0\.5.*another `output_dir`"):
        trainer("run", max_steps=9).fit(Net(lr=0.5), Data())


def test_a_second_fit_is_a_stage_of_its_own_and_the_whole_script_resumes():
    def script(folder, callbacks=()):
        (model, data), twice = noisy(), trainer(folder, max_steps=4, callbacks=list(callbacks))
        twice.fit(model, data)
        nn.init.zeros_(model.net[3].weight)
        twice.fit_loop.epoch_loop.max_steps = 11
        twice.fit(model, data)
        return model

    with pytest.raises(ZeroDivisionError):
        script("broken", [Strike(7, crash)])
    assert_same(script("broken"), script("whole"))
    assert_same(script(None), script("whole"))


def test_a_second_fit_starts_again_once_the_first_has_moved_on(said):
    def script(folder, first):
        (model, data), twice = noisy(), trainer(folder, max_steps=first)
        twice.fit(model, data)
        twice.fit_loop.epoch_loop.max_steps = 11
        twice.fit(model, data)
        return model

    script("run", 4)
    assert_same(script("run", 6), script("whole", 6))
    assert "The `fit` before fit-2 has changed" in "".join(said)


def test_calling_fit_again_after_an_exception_continues_the_same_stage(tmp_path):
    (model, data), retrying = noisy(), trainer("run", callbacks=[Strike(5, crash)])
    with pytest.raises(ZeroDivisionError):
        retrying.fit(model, data)
    retrying.fit(model, data)
    trainer("whole").fit(*(whole := noisy()))
    assert_same(model, whole[0])
    assert not (tmp_path / "run/fit-2").exists()


def test_folds_that_share_a_folder_are_told_that_nothing_was_trained(said):
    trainer("run").fit(*noisy())
    assert not said
    trainer("run").fit(*noisy())
    assert said[-1].startswith("Nothing was trained")


def test_an_optimizer_setting_that_the_checkpoint_overrules_is_named(said):
    for steps, rate in ((2, 0.1), (4, 0.5)):
        model, data = noisy()
        model.configure_optimizers = lambda model=model, rate=rate: torch.optim.SGD(model.parameters(), rate)
        trainer("run", max_steps=steps).fit(model, data)
    assert "lr was 0.1 when this run began and is 0.5 now" in "".join(said)


def test_best_and_last_are_those_of_the_unbroken_run():
    def script(folder, *callbacks):
        (model, data), best = noisy(), ModelCheckpoint(monitor="val_loss", mode="max")
        each = trainer(folder, max_steps=20, callbacks=[best, *callbacks])
        each.fit(model, data)
        results = [each.validate(model, data, ckpt_path=name, verbose=False) for name in ("best", "last")]
        assert results[0] == [{"val_loss": pytest.approx(best.best_model_score.item())}]
        assert results[0] != results[1]
        return results

    with pytest.raises(ZeroDivisionError):
        script("broken", Strike(13, crash))
    assert script("broken") == script("whole")


def test_the_scripts_seed_decides_and_each_call_draws_anew():
    class Sampling(Net):
        def predict_step(self, batch, batch_idx):
            return torch.rand(())

    def draws(seed, **arguments):
        seed_everything(seed)
        each, model = trainer(**arguments), Sampling()
        return [float(value) for _ in range(2) for value in each.predict(model, Data())] + [torch.rand(()).item()]

    assert draws(1) == draws(1)
    assert len({*draws(1), *draws(2)}) == 2 * len(draws(1)) == 18
    assert len(set(draws(1, pipeline={"seed": 5}))) == 9
    assert draws(1, pipeline={"seed": 5})[:-1] == draws(2, pipeline={"seed": 5})[:-1]


def test_a_search_finds_what_lightnings_does_and_is_not_saved(tmp_path):
    def search(cls, **arguments):
        torch.manual_seed(0)
        model, data, each = Net(), Data(shuffle=False), trainer(cls=cls, **arguments)
        found = Tuner(each).lr_find(model, datamodule=data, num_training=20)
        each.fit(model, data)
        return found.results, model

    (results, model), (stock_results, stock) = (
        search(harness.Trainer, output_dir="run"),
        search(lightning.pytorch.Trainer),
    )
    assert results == stock_results
    assert_same(model, stock)
    assert sorted(path.name for path in tmp_path.glob("run/*/checkpoints/step-*"))[-1] == "step-00000007"


def test_a_callbacks_search_is_not_saved_and_does_not_spoil_a_resume(tmp_path):
    def script(folder, *callbacks):
        model, data = noisy()
        finder = LearningRateFinder(num_training_steps=12, update_attr=False, early_stop_threshold=None)
        trainer(folder, callbacks=[finder, *callbacks]).fit(model, data)
        return model

    with pytest.raises(ZeroDivisionError):
        script("broken", Strike(5, crash))
    assert sorted(path.name for path in tmp_path.glob("broken/fit/checkpoints/step-*"))[-1] == "step-00000004"
    assert_same(script("broken"), script("whole"))


class Adapter:
    @harness.hookimpl
    def harness_transform_model(self, module):
        module.net.append(nn.Linear(1, 1))


def test_plugins_from_a_file_and_as_objects_last_through_the_calls(tmp_path):
    (tmp_path / "harness.yaml").write_text("output_dir: run\nplugins:\n  ema: {decay: 0.5, evaluate: true}\n")
    (model, data), averaging = noisy(), trainer(pipeline="harness.yaml", max_steps=5)
    averaging.fit(model, data)
    (result,) = averaging.validate(model, data, verbose=False)
    model.load_state_dict(load_weights(tmp_path / "run", "ema"))
    assert trainer(cls=lightning.pytorch.Trainer).validate(model, data, verbose=False) == [pytest.approx(result)]

    adapting = trainer(pipeline={"plugins": {"adapter": Adapter()}})
    adapting.fit(model, data)
    adapting.validate(model, data, ckpt_path="best", verbose=False)
    assert len(model.net) == 5


def test_weights_fit_whether_or_not_a_submodule_is_compiled():
    (compiled, data), first = noisy(), trainer(max_steps=2)
    compiled.net = torch.compile(compiled.net, backend="eager")
    first.fit(compiled, data)
    first.save_checkpoint("compiled.ckpt")
    expected = first.validate(compiled, data, verbose=False)
    assert trainer().validate(Net(), data, ckpt_path="compiled.ckpt", verbose=False) == expected


def test_the_users_loaders_and_the_trainer_are_as_usable_afterwards():
    loaders = [DataLoader(Points(4), 2), DataLoader(Points(6), 2)]
    combined, each = CombinedLoader(loaders, "sequential"), trainer(logger=False)

    class Both(Net):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            super().validation_step(batch, batch_idx)

    each.validate(Both(), combined, verbose=False)
    assert combined.flattened == loaders
    each.fit(Net(), loaders[0])
    assert each.train_dataloader is loaders[0]
    each.validate(Net(), loaders[0], verbose=False)
    assert pickle.loads(pickle.dumps(each)).global_step == 7


class Tuned(DDPStrategy):
    pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"strategy": "fsdp"}, 'cannot run fsdp.*"fsdp": N'),
        ({"strategy": "deepspeed_stage_2"}, 'cannot run deepspeed_stage_2.*"fsdp": N'),
        ({"strategy": Tuned()}, 'Tuned would not be used; use "auto", "ddp"'),
        ({"pipeline": {"trainer": {"max_steps": 3}}}, "trainer: is for `harness run`"),
        ({"pipeline": {"output_dri": "run"}}, "did you mean `output_dir`"),
        ({"pipeline": {"plugins": {"ema": {"decay": 2}}}}, r"plugins\.ema\.decay"),
        ({"pipeline": {"checkpoint": {"keep": 2}}}, "add `output_dir`"),
        ({"pipeline": "missing.yaml"}, "there is no file missing.yaml"),
        ({"pipeline": {"plugins": {"mesh": {"fsdp": 2}}}}, "1 rank does not divide into groups of fsdp=2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_call(arguments, message):
    with pytest.raises(PipelineError, match=message):
        trainer(**arguments)


def test_lightning_cli_takes_the_class_and_its_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["cli.py"])
    arguments = ["fit", "--trainer.max_steps=3", "--trainer.accelerator=cpu", "--seed_everything=1"]
    arguments += [f"--trainer.pipeline={json.dumps({'output_dir': 'run', 'plugins': {'ema': {}}})}"]
    for _ in range(2):
        cli = LightningCLI(Net, Data, trainer_class=harness.Trainer, args=arguments)
        torch.testing.assert_close(load_weights(tmp_path / "run"), dict(cli.model.state_dict()))
    assert cli.trainer.global_step == 3
    saved = (tmp_path / "run/lightning_logs/version_1/config.yaml").as_posix()
    assert LightningCLI(Net, Data, trainer_class=harness.Trainer, args=["fit", "-c", saved]).trainer.ckpt_path


def test_lightning_cli_continues_without_a_logger_to_give_its_config_a_new_folder(monkeypatch):
    monkeypatch.setattr("sys.argv", ["cli.py"])
    for steps in (2, 4):
        arguments = [f"--trainer.max_steps={steps}", "--trainer.logger=false", '--trainer.pipeline={"output_dir": "a"}']
        cli = LightningCLI(Net, Data, trainer_class=harness.Trainer, args=["fit", *arguments])
    assert (cli.trainer.global_step, bool(cli.trainer.ckpt_path)) == (4, True)


@pytest.mark.parametrize("saving", [{"every_n_train_steps": 3}, {"save_on_train_epoch_end": False}, {}])
def test_resuming_an_ordinary_checkpoint_gives_the_unbroken_run(tmp_path, saving):
    """It is saved after a batch, after a validation, or at the end of an epoch that `max_steps` has cut short."""

    def script(max_steps, ckpt_path=None):
        (model, data), logger, saver = noisy(), Rows(), ModelCheckpoint(tmp_path, save_top_k=-1, **saving)
        interval = {"val_check_interval": 3} if saving else {}
        each = trainer(max_steps=max_steps, logger=logger, log_every_n_steps=1, callbacks=[saver], **interval)
        each.fit(model, data, ckpt_path=ckpt_path)
        return model, [(row["logged at"], row["loss_step"]) for row in logger.rows if "loss_step" in row]

    script(3)
    resumed, rows = script(9, tmp_path / "epoch=0-step=3.ckpt")
    whole, whole_rows = script(9)
    assert rows == whole_rows[3:]
    assert_same(resumed, whole)


class Counting:
    """A stream that knows where it stands."""

    def __init__(self):
        self.batches, self.done = list(DataLoader(Points(12), 2)), 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.done %= len(self)
        for batch in self.batches[self.done :]:
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_loader_with_a_state_continues_where_it_stood():
    def script(folder, *callbacks):
        model, _ = noisy()
        trainer(folder, max_steps=9, callbacks=list(callbacks)).fit(model, Counting())
        return model

    with pytest.raises(ZeroDivisionError):
        script("broken", Strike(5, crash))
    assert_same(script("broken"), script("whole"))
