"""The mirror of a script's run in a plain folder, cut short after every write."""

import shutil
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from lightning.pytorch import seed_everything

import harness
from harness.testing import load_weights
from harness_plugins.mirror import Mirror
from harness_plugins.mirror.store import Store
from tests.models import Data, Net
from tests.support import harness_cli, pipeline, run_ok, target

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "logger": False, "enable_progress_bar": False, "enable_checkpointing": False}


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("PL_GLOBAL_SEED", "PL_SEED_WORKERS"):  # `seed_everything` sets these, and they are removed again
        monkeypatch.setenv(name, "0")


def fit(folder, url, steps):
    seed_everything(0, verbose=False)
    plugins = {"mirror": {"url": str(url)} if url else False}
    settings = {"output_dir": folder, "checkpoint": {"every_n_steps": 2, "keep": 1}, "plugins": plugins}
    harness.Trainer(max_steps=steps, enable_model_summary=False, pipeline=settings, **QUIET).fit(Net(), Data())
    return load_weights(folder)


def test_after_any_write_the_copy_continues_to_the_same_weights(tmp_path, monkeypatch):
    store, moments = tmp_path / "store", []
    expected = fit(tmp_path / "unbroken", None, 6)
    fit(tmp_path / "run", store, 2)
    (manifest,) = tmp_path.glob("run/fit/checkpoints/*/manifest.json")
    manifest.write_text(manifest.read_text().replace('"id": "', '"id": "0'))  # as if that step had been saved again

    def noting(method):
        def noted(*arguments):
            method(*arguments)
            listing = sorted((each, each.stat().st_size) for each in (store / "fit").rglob("*") if each.is_file())
            if not moments or moments[-1][0] != listing:
                moments.append((listing, shutil.copytree(store, tmp_path / f"moment-{len(moments)}")))

        return noted

    with monkeypatch.context() as patch:
        for name in ("write", "upload", "remove", "remove_folder"):
            patch.setattr(Store, name, noting(getattr(Store, name)))
        Mirror(str(store)).harness_release_run(tmp_path / "run")
        fit(tmp_path / "run", store, 4)
    assert any(".spare" in str(listing) for listing, _ in moments)
    different = {}
    for _, copy in moments:
        restored = copy.with_suffix(".run")
        assert harness.download_run(str(copy), restored)
        (manifest,) = restored.glob("fit/checkpoints/step-*/manifest.json")
        different[manifest.read_text(), (restored / "fit/metrics.jsonl").read_text()] = restored
    for restored in different.values():
        torch.testing.assert_close(fit(restored, None, 6), expected, rtol=0, atol=0)


def test_a_first_copy_that_is_cut_short_within_any_write_is_completed(tmp_path, monkeypatch):
    run, store, moments = tmp_path / "run", tmp_path / "store", []
    expected = fit(run, None, 2)
    (tmp_path / "empty").mkdir()
    move = LocalFileSystem.mv

    def note_and_move(*arguments):
        moments.append(shutil.copytree(store, tmp_path / f"moment-{len(moments)}"))
        move(*arguments)

    def files(folder):
        return {each.relative_to(folder) for each in folder.rglob("*") if each.is_file()}

    with monkeypatch.context() as patch:
        patch.setattr(LocalFileSystem, "mv", note_and_move)
        Mirror(str(store)).harness_fetch_run(tmp_path / "empty")
        Mirror(str(store)).harness_release_run(run)
    assert {Path("run.json.partial")} in map(files, moments)
    for copy in moments:
        Mirror(str(copy)).harness_release_run(run)
        assert files(copy) - {Path(".probe.partial")} == files(store)
        assert harness.download_run(str(copy), copy.with_suffix(".run"))
        torch.testing.assert_close(load_weights(copy.with_suffix(".run")), expected, rtol=0, atol=0)


def test_a_damaged_copy_and_the_url_of_something_else_are_refused(tmp_path):
    fit(tmp_path / "a", tmp_path / "store", 2)
    fit(tmp_path / "b", None, 1)
    with pytest.raises(harness.PipelineError, match="holds another run"):
        fit(tmp_path / "b", tmp_path / "store", 2)
    with pytest.raises(harness.PipelineError, match="holds files, but no run") as refusal:
        fit(tmp_path / "c", tmp_path / "a/fit", 2)
    assert str(refusal.value).count("plugins.mirror.url") == 1
    next(tmp_path.glob("store/fit/checkpoints/*/state.pt")).write_text("cut")
    with pytest.raises(harness.PipelineError, match=r"every checkpoint of .* is damaged"):
        fit(tmp_path / "d", tmp_path / "store", 2)


def contents(folder):
    return {each: each.read_bytes() for each in folder.rglob("*") if each.is_file()}


def test_a_folder_that_was_left_behind_does_not_write_over_the_copy(tmp_path, capfd):
    store = tmp_path / "store"
    fit(tmp_path / "a", store, 2)
    fit(tmp_path / "b", store, 4)
    assert "folder was named 'a'" in "".join(capfd.readouterr())
    before = contents(store)
    with pytest.raises(harness.PipelineError, match="has step 4"):
        fit(tmp_path / "a", store, 4)
    Mirror(str(store)).harness_release_run(tmp_path / "a")  # as when the store was down at the start
    assert contents(store) == before
    with pytest.raises(harness.PipelineError, match="lie in one another"):
        fit(tmp_path / "b", tmp_path / "b", 6)


def test_a_restored_run_goes_back_behind_a_damaged_checkpoint_and_has_the_users_files(tmp_path):
    store = tmp_path / "store"
    fit(tmp_path / "a", store, 2)
    older = shutil.copytree(store / "fit/checkpoints/step-00000002", tmp_path / "older")
    (tmp_path / "a/fit/checkpoints/step-2.ckpt").write_text("the best")
    expected = fit(tmp_path / "a", store, 4)
    older.rename(store / "fit/checkpoints/step-00000002")
    (store / "fit/checkpoints/step-00000004/state.pt").write_text("cut")
    torch.testing.assert_close(fit(tmp_path / "b", store, 4), expected, rtol=0, atol=0)
    assert (tmp_path / "b/fit/checkpoints/step-2.ckpt").read_text() == "the best"
    assert harness.download_run(str(store), tmp_path / "c")
    torch.testing.assert_close(load_weights(tmp_path / "c"), expected, rtol=0, atol=0)


class Cached(Data):
    may_change_on_resume = ("notes.free",)

    def __init__(self, cache: Path, notes: dict[str, int]):
        super().__init__()
        self.cache = cache

    def setup(self, stage):
        if stage == "predict":
            self.cache.write_text("latents")
        self.cache.read_text()


@pytest.mark.ranks
def test_a_cache_that_stayed_on_the_other_machine_is_filled_again(tmp_path):
    data = target(Cached, cache=str(tmp_path / "cache"), notes={"free": 0, "freeze": 0})
    stages = {"encode": {"action": "predict"}, "fit": {}}
    path = pipeline(tmp_path, 1, data=data, plugins={"mirror": {"url": str(tmp_path / "store")}}, stages=stages)
    run_ok(path, "stages.fit.trainer.max_steps=1")
    shutil.rmtree(tmp_path / "run")
    (tmp_path / "cache").unlink()
    output = run_ok(path, "stages.fit.trainer.max_steps=2", "stages.fit.data.notes.free=1")
    assert ("stage encode runs again" in output, "Resuming from step 1" in output) == (True, True)
    assert harness_cli("run", path, "stages.fit.data.notes.freeze=1").status == 2


@pytest.mark.ranks
def test_a_download_without_weights_is_not_kept(tmp_path):
    (tmp_path / "source").mkdir()
    path = pipeline(tmp_path, 1, trainer={"max_steps": 1}, weights_from=f"file://{tmp_path}/source")
    assert "holds no whole checkpoint" in harness_cli("run", path).output
    assert not list(tmp_path.glob("run/.downloads/*"))


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("s3://me:hunter2@bucket/a", "put credentials in the environment"),
        ("az://container/a?sig=hunter2", "put credentials in the environment"),
        ("s3://bucket", "a folder of this run's own"),
        ("s4://bucket/a", "Protocol not known"),
    ],
)
def test_a_url_that_cannot_serve_is_refused(url, words):
    with pytest.raises(harness.PipelineError, match=words) as raised:
        Mirror(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.ranks
def test_trials_leave_the_copy_alone_and_a_replaced_stage_is_set_aside(tmp_path):
    stages = {"first": {"action": "fit"}, "second": {"action": "fit", "weights_from": "first"}}
    path = pipeline(tmp_path, 1, plugins={"mirror": {"url": str(tmp_path / "store")}}, stages=stages)
    assert harness_cli("verify", path).status == 0
    run_ok(path, "trainer.fast_dev_run=true")
    assert not (tmp_path / "store").exists()
    run_ok(path, "stages.first.trainer.max_steps=1", "stages.second.trainer.max_steps=5")
    run_ok(path, "stages.first.trainer.max_steps=2", "stages.second.trainer.max_steps=3")
    assert harness.download_run(str(tmp_path / "store"), tmp_path / "elsewhere")
    torch.testing.assert_close(load_weights(tmp_path / "elsewhere/second"), load_weights(tmp_path / "run/second"))
    assert (tmp_path / "store/second.old-1/checkpoints/step-00000005").is_dir()


@pytest.mark.ranks
def test_each_point_of_a_sweep_needs_a_url_of_its_own(tmp_path):
    path = pipeline(tmp_path, 1, plugins={"mirror": {"url": str(tmp_path / "store")}})
    result = harness_cli("sweep", path, "trainer.max_steps=1,2")
    assert (result.status, "would keep several points in one place" in result.output) == (2, True)
    result = harness_cli("sweep", path, "trainer.max_steps=1,2", f"plugins.mirror.url={tmp_path}/store/${{output_dir}}")
    assert result.status == 0, result.output
    assert len(list((tmp_path / "store").rglob("run.json"))) == 2


def test_a_download_stays_within_its_folder(tmp_path):
    """Like an object store, the one in memory takes a doubled slash or `..` as part of a name."""
    store, root = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    for name in ("run.json", f"{tmp_path}/absolute", "../../relative"):
        store.pipe_file(f"{root}/{name}", b"{}")
    assert harness.download_run(f"memory:/{root}", tmp_path / "run")
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")] == ["run", "run/run.json"]
