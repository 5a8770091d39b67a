"""The drift study: its arithmetic, that its arms are comparable, and a shortened run."""

import json
from statistics import fmean

import pytest
from PIL import Image

from harness.commands import planning
from harness_plugins.video.demo.study import read_curves, table
from tests.plugins.video.tiny import settings
from tests.support import read_metrics, run_ok

ARMS, SEEDS = ("plain", "gaussian", "recycled"), (0, 1, 2)


def test_the_table_averages_clips_then_frames_and_spans_the_runs(tmp_path):
    ramp = [9, 9, 1, 2, 3, 4, 5, 6, 7, 8]
    for stage, clips in {"a": [ramp, [0] * 10], "b": [[*ramp, 99]], "c": [[1] * 10]}.items():
        (tmp_path / stage).mkdir()
        (tmp_path / stage / "drift.json").write_text(json.dumps(dict(enumerate(clips))))
    curves = read_curves(tmp_path, {"one": ["a", "b"], "two": ["c", "later"], "three": ["later"]})
    flat = "1.0000 (1.0000 to 1.0000)"
    assert table(curves, given=2, block=1, trained=4).splitlines() == [
        "| frames | one (n = 2) | two (n = 1) |",
        "| --- | --- | --- |",
        f"| 3 to 3 | 0.7500 (0.5000 to 1.0000) | {flat} |",
        f"| 4 to 4 | 1.5000 (1.0000 to 2.0000) | {flat} |",
        f"| 5 to 8 | 3.3750 (2.2500 to 4.5000) | {flat} |",
        f"| 9 to 10 | 5.6250 (3.7500 to 7.5000) | {flat} |",
    ]


def test_the_arms_differ_in_their_context_alone_and_all_reach_the_summary():
    stages = {stage.name: stage for stage in planning.read("drift-study", ()).stages}
    plain, first = stages["plain-0"], stages["plain-0-rollout"]
    (study,) = first.trainer["callbacks"]
    for arm, listed in zip(ARMS, study.build().arms.values(), strict=True):
        assert list(listed) == [f"{arm}-{seed}-rollout" for seed in SEEDS]
        for seed in SEEDS:
            train, rollout = stages[f"{arm}-{seed}"], stages[f"{arm}-{seed}-rollout"]
            assert train.seed == rollout.seed == seed
            assert {each.submodule: each.source for each in rollout.weights_from}["transformer"] == train.name
            assert ("gather_buffer" in train.plugins) == (arm == "recycled")
            assert changed(train, plain) == ({"model.context_noise"} if arm == "gaussian" else set())
            assert not changed(rollout, first)
    assert first.model.build().rollout.frames == 16 * first.data.build().frames


def changed(stage, other):
    keys = {key for key in {*stage.settings, *other.settings} if key.startswith(("model", "data", "trainer"))}
    return {key for key in keys if stage.settings.get(key) != other.settings.get(key)}


@pytest.mark.ranks
def test_a_shortened_study_writes_its_plot_and_table(tmp_path, clips):
    kept = ["plain-0", "gaussian-1", "recycled-2"]
    dropped = [f"{arm}-{seed}" for arm in ARMS for seed in SEEDS if f"{arm}-{seed}" not in kept]
    short = {"trainer__max_steps": 2, "stages__vae__trainer__max_steps": 1, "stages__encode__data__min_clips": 0}
    short |= {"data": {"root": clips, "min_frames": 4, "eval_frames": 10, "val_share": 0.2, "batch_size": 2}}
    short |= {f"stages__{name}{end}": False for name in dropped for end in ("", "-rollout")}
    run_ok("drift-study", *settings(output_dir="run", trainer__log_every_n_steps=1, **short), cwd=tmp_path)

    run = tmp_path / "run"
    assert ["gather_buffer/entries" in read_metrics(run / name)[-1] for name in kept] == [False, False, True]
    errors = [json.loads((run / f"{name}-rollout/drift.json").read_text()) for name in kept]
    given = [{clip: frames[:4] for clip, frames in each.items()} for each in errors]
    assert given[0] == given[1] == given[2]
    span, *cells = (run / "drift-study.md").read_text().splitlines()[2].strip("| ").split(" | ")
    assert span == "5 to 6"
    expected = [fmean(error for frames in each.values() for error in frames[4:6]) for each in errors]
    assert [float(cell.split()[0]) for cell in cells] == pytest.approx(expected, abs=1e-4)
    with Image.open(run / "drift-study.png") as plot:
        assert plot.width > plot.height
