"""Finding the stage to export, building its model if the format needs that, and choosing the writer."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness.commands import planning
from harness.commands.export import formats, tensor_file
from harness.commands.export.streaming import stream
from harness.distributed.group import Group
from harness.errors import PipelineError
from harness.launch.cluster import count_devices
from harness.layout import Layout
from harness.manager import Hooks, build_plugins, lay_out
from harness.pipeline import Pipeline, Stage
from harness.pipeline.document.scalars import is_url
from harness.records.ownership import PIPELINE
from harness.records.run_folder import announce, holds_a_run, is_of_a_script, read, recorded_folder
from harness.records.stage_record import StageRecord
from harness.trainer.supervised import build_model
from harness.training.checkpoints import sources, weights
from harness.training.context import Context
from harness.training.moves import Move, map_paths
from harness.training.prepare import load_whole, transform
from harness.training.tensors import plain_keys


def export(
    run_folder: Path,
    out: Path,
    stage_name: str | None,
    pick: str,
    overrides: Sequence[str],
    submodule: str | None = None,
) -> Path:
    """Write the weights in the format that `out` and `submodule` ask for, and return what was written."""
    _check_arguments(run_folder, out, submodule)
    if is_of_a_script(run_folder):
        return _export_weights_alone(run_folder, out, stage_name, pick)
    import_paths, started_in = _surroundings(run_folder)
    pipeline, stage = _choose(run_folder, stage_name, overrides, import_paths)
    # The pipeline names the run's own files by the place where it ran, which may be another run's by now.
    move = Move.of(pipeline.output_dir, run_folder.absolute())
    stage = replace(stage, model=map_paths(stage.model, move.find), plugins=map_paths(dict(stage.plugins), move.find))
    path, reader = weights.locate(stage.name, run_folder.resolve()), weights.Reader(stage.checkpoint.allow_pickle)
    reader.check(path, pick)
    plugins = build_plugins(stage.plugins)
    hooks, as_ckpt = Hooks(plugins), out.suffix == formats.CKPT
    needs_model = as_ckpt or submodule is not None or hooks.implementers("harness_export")
    if not needs_model and (streamed := stream(reader, path, pick, out)):
        return streamed

    loaded = reader.read(path, pick)
    out, stage_folder = out.absolute(), run_folder.absolute() / stage.name
    _refuse_missing_transforms(stage, stage_folder)
    with pipeline.locating(stage), announce(run_folder), contextlib.chdir(started_in):
        model = build_model(stage)
        if as_ckpt:
            formats.warn_if_on_meta(model)
        # A `.ckpt` gets the weights as they were stored, since `on_load_checkpoint` may be needed to make them fit.
        if loaded.left_out or not as_ckpt:
            model.configure_model()
            context = Context(stage, stage_folder, _lone_groups(pipeline, hooks), plugins, hooks)
            transform(model, context)
            load_whole(model, context, partial(weights.load_into, model, loaded, path))
        if as_ckpt:
            rebuilt = {key: each for key, each in plain_keys(model.state_dict()).items() if key in loaded.left_out}
            return formats.write_ckpt(rebuilt | loaded.tensors, _rest(reader, path, pick), model, out)
        del loaded  # The model has its own copy by now.
        if submodule is not None:
            written: Path | None = formats.write_submodule(model, formats.find_submodule(model, submodule), out)
        else:
            written = hooks.harness_export(module=model, folder=out)
    tensor_file.give_usual_mode(out)
    return written or tensor_file.write_state(plain_keys(model.state_dict()), out)


def _check_arguments(run_folder: Path, out: Path, submodule: str | None) -> None:
    for path in (run_folder, out):
        if is_url(path):
            raise PipelineError(f"{path} is a URL, and export takes local paths; copy the files yourself")
    if not holds_a_run(run_folder):
        raise PipelineError(f"{run_folder} is no run folder; name the one that holds pipeline.yaml and the stages")
    if out.is_file() or (out.is_dir() and any(out.iterdir())):
        raise PipelineError(f"{out} exists; remove it, or name another")
    if submodule is not None and out.suffix == formats.CKPT:
        raise PipelineError("a .ckpt holds the whole module; leave out --submodule, or name a folder")
    if submodule is not None and is_of_a_script(run_folder):
        raise PipelineError(
            f"only its script can build the model of {run_folder}; export a .ckpt, load that with "
            "`load_from_checkpoint`, and save the submodule from there"
        )


def _lone_groups(pipeline: Pipeline, hooks: Hooks) -> dict[str, Group]:
    """The run's groups with only this process in each, for plugins that change the model and look at them."""
    if not hooks.implementers("harness_transform_model"):
        return {"world": Group([0], 0)}
    layout = lay_out(Layout.uniform(count_devices(pipeline), pipeline.num_nodes), hooks)
    return dict.fromkeys(layout, Group([0], 0))


def _rest(reader: weights.Reader, path: Path, pick: str) -> dict[str, Any]:
    return reader.read_rest(path, pick, keys=None, callbacks=()) or {}


def _surroundings(run_folder: Path) -> tuple[list[Path], Path]:
    """The folders that the run imported from and its working directory, which may have moved along with it."""
    record = read(run_folder)
    move = Move.of(record.get("folder") or recorded_folder(run_folder / PIPELINE), run_folder.absolute())
    recorded = [Path(each) for each in record.get("import_paths") or ()]
    paths = [each for path in recorded for each in (path, move.beside(path)) if each and each.is_dir()]
    if not recorded or not all(path.is_dir() for path in recorded):
        paths.append(Path.cwd())
    started_in = Path(record.get("working_directory") or ".")
    if not started_in.is_dir():
        started_in = move.beside(started_in) or Path.cwd()
    return list(dict.fromkeys(paths)), started_in


def _export_weights_alone(run_folder: Path, out: Path, name: str | None, pick: str) -> Path:
    """Export the run of a `harness.Trainer` from its checkpoint alone, since only its script can build the model."""
    _trained(run_folder, name)
    path = weights.locate(name or ".", run_folder.resolve())
    reader = weights.Reader(allow_pickle=False)
    reader.check(path, pick)
    if out.suffix == formats.CKPT:
        loaded = reader.read(path, pick)
        if not loaded.left_out:
            return formats.write_ckpt(loaded.tensors, _rest(reader, path, pick), None, out)
    elif streamed := stream(reader, path, pick, out):
        return streamed
    raise PipelineError(f"{path} leaves out frozen weights; save the model from its script, after `fit`")


def _refuse_missing_transforms(stage: Stage, stage_folder: Path) -> None:
    """Refuse a stage whose model was changed by a plugin that the run's pipeline does not list.

    That happens to a plugin that was passed to `harness.run` as an instance.
    """
    record = StageRecord.read(stage_folder)
    if record is None:
        return
    for name, exempt in record.transforms.items():
        cls = record.settings.get(f"plugins.{name}._target_")
        if "_target_" not in exempt and cls not in stage.settings.values():
            raise PipelineError(
                f"the plugin {name!r} changed the model, and is not in the run's pipeline; "
                f"add 'plugins.{cls}={{...}}' with its settings to the command"
            )


def _trained(run_folder: Path, name: str | None) -> list[str]:
    """The names of the stages that have a checkpoint, among which `name` must be."""
    trained = [stage.name for stage in sources.stages_with_checkpoints(run_folder)]
    if not trained:
        raise PipelineError(f"no stage of {run_folder} has a checkpoint; run it first")
    if name is not None and name not in trained:
        raise PipelineError(f"the stage {name!r} has no checkpoint; use --stage with one of {', '.join(trained)}")
    return trained


def _choose(
    run_folder: Path, name: str | None, overrides: Sequence[str], import_paths: Sequence[Path]
) -> tuple[Pipeline, Stage]:
    trained = _trained(run_folder, name)

    def files() -> Iterator[Path]:
        yield run_folder / PIPELINE
        # The last command may have left the stage out of the run's pipeline, and then its own copy has it.
        yield run_folder / (name or sources.trained_stages(run_folder)[-1].name) / PIPELINE

    for file in files():
        if recorded_folder(file):  # or it is missing or damaged
            pipeline = planning.read(file, overrides, import_paths=import_paths)
            if stages := [stage for stage in pipeline.stages if stage.name in ([name] if name else trained)]:
                return pipeline, stages[-1]
    raise PipelineError(f"the pipeline has no stage {file.parent.name!r} any more; run it again with that stage")
