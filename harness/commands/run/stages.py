"""What each rank of a run does: its stages, in order."""

import gc
import logging
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from harness.commands.run.summary import shorten
from harness.distributed.world import World
from harness.errors import PipelineError
from harness.layout import Layout
from harness.pipeline import Pipeline, Stage
from harness.pipeline.settings import same_setting
from harness.records import ownership, schedule
from harness.records.code_record import Code
from harness.trainer.supervised import run_stage
from harness.training.checkpoints.sources import trained_stages
from harness.training.files import write_text
from harness.training.stopping import Stopped, StopRequest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StageRunner:
    """The work that `harness run` gives each rank: every stage that is not finished."""

    pipeline: Pipeline
    data: Mapping[str, list[str]]
    stands_for: Layout | None

    def __call__(self, world: World, stop: StopRequest) -> None:
        world.guard.begin("setting up", patient=True)
        # Not the launcher's: a spawned rank has imported the files anew, and after a restart they may be others.
        code = Code(self.pipeline.stages, self.pipeline.import_paths) if world.rank == 0 else None
        for number, stage in enumerate(self.pipeline.stages):
            world.guard.stage, world.guard.step = stage.name, None
            world.guard.begin("setting up", patient=True)
            if any(world.control.all_gather_object(stop.requested)):
                raise Stopped
            stage_folder = self.pipeline.output_dir / stage.name
            with self.pipeline.locating(stage):
                record = self._open(stage, number, stage_folder, code) if code else None
                if not world.control.broadcast_object(record is not None, src=0):
                    continue
                with code.recording(stage_folder) if code else nullcontext():
                    run_stage(stage, stage_folder, world, stop, self.stands_for)
            world.guard.begin("ending the stage", patient=True)
            world.control.barrier()
            if record is not None:
                record.write(stage_folder, finished=True)
            if stage is not self.pipeline.stages[-1]:
                gc.collect()
                torch.cuda.empty_cache()

    def _open(self, stage: Stage, number: int, stage_folder: Path, code: Code) -> schedule.StageRecord | None:
        """Get the stage's folder ready, and return its record, or `None` if the stage is finished.

        The stage is judged only now, since the stages before it may have changed its weights.
        """
        record = schedule.StageRecord.of(stage, number, self.data[stage.name], self.pipeline.output_dir)
        decision = schedule.judge(stage, record, stage_folder, is_last=stage is self.pipeline.stages[-1])
        record = decision.record
        if decision.verdict == "skip":
            log.info("Stage %s is finished.", stage.name)
            if changes := code.changes(stage_folder):
                log.warning("It does not run again, although the code has changed since: %s.", changes)
            return None
        if decision.warning:
            log.warning("%s", decision.warning)
        if decision.verdict == "replace":
            aside = ownership.set_stage_aside(stage_folder).name
            cause = "" if decision.warning else f"The settings or weights of stage {stage.name} changed. "
            log.info("%sWhat it made before is now %s.", cause, aside)
        log.info("Stage %s (%s)", stage.name, stage.action)
        stage_folder.mkdir(exist_ok=True)
        record.write(stage_folder, finished=False)
        if stage.action == "fit":
            write_text(stage_folder / ownership.PIPELINE, self.pipeline.text)
        elif not stage.weights_from and not stage.ckpt_path:
            with suppress(PipelineError):  # the record of a stage that has left the pipeline may be damaged
                self._warn_if_untrained(stage, record)
        return record

    def _warn_if_untrained(self, stage: Stage, record: schedule.StageRecord) -> None:
        for trained in reversed(trained_stages(self.pipeline.output_dir)):
            if (other := schedule.StageRecord.read(trained)) and same_setting(other.model, record.model):
                ours = any(each.name == trained.name for each in self.pipeline.stages)
                source = trained.name if ours else shorten(trained)
                message = "Stage %s runs the model as it is built. For its trained weights, set `weights_from: %s`."
                log.warning(message, stage.name, source)
                return
