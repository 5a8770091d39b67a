"""The folder of a script's stage, in its `output_dir`."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from harness.distributed.world import World
from harness.errors import PipelineError
from harness.pipeline import Stage
from harness.pipeline.script import ScriptSettings
from harness.records import run_folder, schedule
from harness.training.checkpoints.folder import Manifest, listed
from harness.training.files import set_aside

_REMEDY = "Change it back to continue, or give the Trainer's `pipeline` another `output_dir`."

log = logging.getLogger(__name__)


class StageFolder:
    """Holds the run folder for the length of one call. All ranks use it together, and rank 0 does the writing."""

    def __init__(self, settings: ScriptSettings, output_dir: Path, name: str, world: World) -> None:
        self.path = output_dir / name
        self._pipeline, self._seed = replace(settings.pipeline, output_dir=output_dir), settings.seed
        self._world, self._held = world, ExitStack()
        self._record: schedule.StageRecord | None = None
        self.had_finished = False
        """Whether an earlier call had trained this stage to its end."""

    def __enter__(self) -> "StageFolder":
        output_dir, world = self._pipeline.output_dir, self._world
        with ExitStack() as held:
            held.enter_context(run_folder.announce(output_dir))
            attempt = world.decide(lambda: self._claim(held))
            patience = run_folder.sharing_patience(world.guard.settings)
            shared = world.control.all_gather_object(run_folder.is_shared(output_dir, attempt, patience))
            run_folder.refuse_unshared(
                output_dir, [place for place, yes in zip(world.places, shared, strict=True) if not yes]
            )
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def seed(self, proposed: int) -> int:
        """The stage's seed: the recorded one if it goes on from checkpoints, and otherwise `proposed`."""

        def decide() -> int:
            keeps = self._seed is None and listed(self.path)
            record = schedule.StageRecord.read(self.path) if keeps else None
            return int(record.settings["seed"]) if record else proposed

        return self._world.decide(decide)

    def open(self, stage: Stage, number: int, fingerprints: list[str]) -> None:
        """Refuse a stage that does not fit the checkpoints in the folder, and record one that does."""
        self.had_finished = self._world.decide(lambda: self._open(stage, number, fingerprints))

    def finish(self) -> None:
        self._world.guard.begin("ending the stage", patient=True)
        self._world.control.barrier()
        if self._record:
            self._record.write(self.path, finished=True)

    def _claim(self, held: ExitStack) -> str:
        output_dir = self._pipeline.output_dir
        held.enter_context(run_folder.claim(output_dir, fresh=False, agents=set(), pipeline=self._pipeline))
        if run_folder.holds_a_run(output_dir) and not run_folder.is_of_a_script(output_dir):
            raise PipelineError(f"{output_dir} holds a run of `harness run`; choose another", key="output_dir")
        return run_folder.record_script(self._pipeline)

    def _open(self, stage: Stage, number: int, fingerprints: list[str]) -> bool:
        if stage.action == "fit" and is_outdated(self.path):
            aside = set_aside(self.path)
            log.warning(
                "The `fit` before %s has changed, so this one starts again. The old is in %s.", stage.name, aside
            )
        # `ckpt_path="last"` names another file at each start, and the stage's own checkpoints win over any.
        settings = {key: value for key, value in stage.settings.items() if key != "ckpt_path"}
        recorded = replace(stage, ckpt_path=None, settings=settings)
        self._record = schedule.StageRecord.of(recorded, number, fingerprints, self._pipeline.output_dir)
        before = None
        if stage.action == "fit":
            self._record = replace(self._record, follows=_start_of(self.path))
            decision = schedule.judge(recorded, self._record, self.path, _REMEDY)
            if decision.warning:
                log.warning("%s", decision.warning)
            before = schedule.StageRecord.read(self.path) if listed(self.path) else None
        if stage.ckpt_path and listed(self.path):
            log.warning("%s has checkpoints, so the run continues from those and not from `ckpt_path`.", self.path)
        self.path.mkdir(exist_ok=True)
        self._record.write(self.path, finished=False)
        return before is not None and before.finished


def stage_name(action: str, number: int) -> str:
    """The name of a script's `number`th call of `action`, which decides its folder and its random draws."""
    return action if number == 1 else f"{action}-{number}"


def is_outdated(fit: Path) -> bool:
    """Whether a script's later `fit` began from weights that the one before it has moved on from since."""
    record = schedule.StageRecord.read(fit) if listed(fit) else None
    return record is not None and record.follows not in (None, _start_of(fit))


def _start_of(fit: Path) -> str | None:
    number = fit.name.partition("-")[2]
    earlier = listed(fit.with_name(stage_name("fit", int(number) - 1))) if number.isdigit() else []
    return Manifest.read(earlier[-1]).id if earlier else None
