"""The plugins that keep a run somewhere else, as `mirror` does."""

from collections.abc import Mapping
from pathlib import Path

from harness.discovery import hooks_of
from harness.manager import Hooks, build_plugins
from harness.pipeline import Pipeline, Stage
from harness.pipeline.arguments.target import class_of

_HOOKS = {"harness_fetch_run", "harness_release_run"}


class Mirrors:
    """Calls the hooks of these plugins for whoever holds the run folder. Stages that list the same ones count once."""

    def __init__(self, pipeline: Pipeline | None) -> None:
        self._pipeline = pipeline
        self._hooks: list[Hooks] = []
        seen: list[Mapping[str, object]] = []
        for stage in pipeline.stages if pipeline else ():
            mirrors = mirrors_of(stage)
            if mirrors and mirrors not in seen:
                seen.append(mirrors)
                self._hooks.append(Hooks(build_plugins(stage.plugins)))

    def fetch(self, folder: Path) -> None:
        """Have the plugins fill an empty `folder`. Only those of the first stage that lists any are asked."""
        if self._pipeline and self._hooks:
            with self._pipeline.locating():
                self._hooks[0].harness_fetch_run(folder=folder)

    def release(self, folder: Path) -> None:
        for hooks in self._hooks:
            hooks.harness_release_run(folder=folder)


def mirrors_of(stage: Stage) -> dict[str, object]:
    """The plugins of `stage` that keep its run elsewhere, as targets or instances."""
    return {name: each for name, each in stage.plugins.items() if _keeps_runs(each) and not stage.scratch}


def _keeps_runs(plugin: object) -> bool:
    cls = class_of(plugin)
    return isinstance(cls, type) and not _HOOKS.isdisjoint(hooks_of(cls))
