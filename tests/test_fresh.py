"""`--fresh` moves what a run wrote, and nothing else."""

import json
from pathlib import Path

import pytest

from harness.commands import planning
from harness.errors import PipelineError
from harness.records import ownership, run_folder
from tests.models import Net
from tests.support import pipeline, target


class Caching(Net):
    def __init__(self, cache: str = "", clips: str = ""):
        super().__init__()


def write(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


def tree(folder):
    found = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name for name in found if not Path(name).name.startswith(".")}


RUN = {"run.json", "versions.json", "pipeline.yaml", "logs/rank-0.log", "fit/stage.json", "fit/metrics.jsonl"}


def job(tmp_path, *, fresh=False, writes=()):
    """Claim the folder, and write what a job does."""
    model = target(Caching, cache="${output_dir}/cache", clips="${output_dir}/clips")
    checked = planning.read(pipeline(tmp_path / "files", 1, model=model, output_dir=str(tmp_path / "run")))
    with run_folder.claim(checked.output_dir, fresh, set(), checked):
        if not fresh:
            write(checked.output_dir, *RUN, *writes)
            run_folder.record(checked, "attempt", "")


def test_what_the_user_put_in_a_run_folder_stays(tmp_path):
    job(tmp_path, writes=["cache/a", "of-a-plugin.txt"])
    write(tmp_path / "run", "notes.md")
    job(tmp_path, fresh=True)
    assert tree(tmp_path / "run") == {"notes.md"}
    assert tree(tmp_path / "run.old-1") == RUN | {"cache/a", "of-a-plugin.txt"}


def test_a_project_keeps_its_files_even_in_folders_named_like_ours(tmp_path, monkeypatch):
    project = tmp_path / "run"
    users = {"model.py", "clips/a.mp4", "fit/conftest.py", "logs/slurm-1.out"}
    write(project, *users)
    monkeypatch.chdir(project)
    job(tmp_path, writes=["cache/a", "edited-while-it-ran.py"])
    job(tmp_path, fresh=True)
    assert tree(project) == users | {"edited-while-it-ran.py"} | {f"run.old-1/{name}" for name in RUN | {"cache/a"}}


@pytest.mark.parametrize("link", ["run", "run/fit", "run/fit/checkpoints"])
def test_a_link_goes_on_leading_to_its_disk(tmp_path, link):
    (tmp_path / "disk/there").mkdir(parents=True)
    (tmp_path / link).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "disk/there")
    job(tmp_path, writes=["fit/checkpoints/a.ckpt"])
    job(tmp_path, fresh=True)
    assert (tmp_path / link).readlink() == tmp_path / "disk/there"
    assert tree(tmp_path / "disk/there") == set()
    old = tmp_path / ("disk/there.old-1" if link == "run" else "run.old-1")
    assert (old / "fit/checkpoints/a.ckpt").resolve().is_relative_to(tmp_path / "disk/there.old-1")
    assert (old / "fit/checkpoints/a.ckpt").is_file()


def test_a_stage_that_is_borrowed_from_another_run_stays_there(tmp_path):
    write(tmp_path / "other", *RUN)
    job(tmp_path)
    (tmp_path / "run/vae").symlink_to("../other/fit")
    job(tmp_path, fresh=True)
    assert tree(tmp_path / "other") == RUN
    assert (tmp_path / "run.old-1/vae").resolve() == tmp_path / "other/fit"
    assert not (tmp_path / "run/vae").exists()


def test_a_move_that_was_cut_short_is_finished_by_the_next_job(tmp_path, monkeypatch):
    job(tmp_path)
    move = ownership._move

    def dying(path, *arguments):
        if path.name == "pipeline.yaml":
            raise KeyboardInterrupt
        move(path, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ownership, "_move", dying)
        with pytest.raises(KeyboardInterrupt):
            job(tmp_path, fresh=True)
    job(tmp_path, fresh=True)
    assert (tree(tmp_path / "run"), tree(tmp_path / "run.old-1")) == (set(), RUN)


def test_a_run_of_the_first_release_goes_with_what_its_pipeline_names(tmp_path):
    write(tmp_path / "run", *RUN, "cache/a", "notes.md")
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 1, "attempt": "a"}))
    job(tmp_path, fresh=True)
    assert (tree(tmp_path / "run"), tree(tmp_path / "run.old-1")) == ({"notes.md"}, RUN | {"cache/a"})


@pytest.mark.parametrize("name", ["run.json", "versions.json"])
def test_a_file_of_the_users_is_not_taken_for_a_record(tmp_path, name):
    write(tmp_path / "run", name)
    with pytest.raises(PipelineError, match=f"holds a {name} but is no run folder"):
        job(tmp_path)
