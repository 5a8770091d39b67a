"""The plugins that keep a run somewhere else, as `mirror` does."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from harness.discovery import hooks_of
from harness.errors import PipelineError
from harness.manager import Hooks, build_plugins
from harness.pipeline import Pipeline, Stage
from harness.pipeline.arguments.target import class_of

_HOOKS = {"harness_fetch_run", "harness_release_run"}


class Keepers:
    """Calls their hooks for whoever holds the run folder. Stages that list the same ones count once."""

    def __init__(self, pipeline: Pipeline | None) -> None:
        self._pipeline = pipeline
        self._hooks: list[Hooks] = []
        seen: list[Mapping[str, object]] = []
        for stage in pipeline.stages if pipeline else ():
            keepers = of(stage)
            if keepers and keepers not in seen:
                seen.append(keepers)
                self._hooks.append(Hooks(build_plugins(stage.plugins)))

    def fetch(self, folder: Path) -> None:
        """A run has one past, so only the first stage that lists such a plugin is asked for it."""
        with self._locating():
            for hooks in self._hooks[:1]:
                hooks.harness_fetch_run(folder=folder)

    def release(self, folder: Path) -> None:
        for hooks in self._hooks:
            hooks.harness_release_run(folder=folder)

    @contextmanager
    def _locating(self) -> Iterator[None]:
        try:
            yield
        except PipelineError as error:
            raise self._pipeline.locate(error) if self._pipeline else error from None


def of(stage: Stage) -> dict[str, object]:
    """The plugins of `stage` that keep its run elsewhere, as targets or instances."""
    return {name: each for name, each in stage.plugins.items() if _keeps_runs(each) and not stage.scratch}


def _keeps_runs(plugin: object) -> bool:
    cls = class_of(plugin)
    return isinstance(cls, type) and not _HOOKS.isdisjoint(hooks_of(cls))
