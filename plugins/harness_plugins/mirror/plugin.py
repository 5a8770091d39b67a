"""The mirror's settings and hooks."""

import json
import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
from pydantic import PositiveFloat

import harness
from harness_plugins.mirror.uploader import Uploader, uploader, within

_KEY = "plugins.mirror.url"
_SECONDS_TO_ANSWER = 30

log = logging.getLogger(__name__)


class Mirror:
    """Copies a run's checkpoints and records to a URL in the background, and restores an empty run folder from it.

    Args:
        url: A folder of this run's own on any of fsspec's file systems, such as `s3://bucket/runs/a`.
        also: Other entries of the run folder to copy, by name or pattern, such as a cache of latents.
        patience: Seconds that a job which has ended waits for the last files to be sent.
    """

    def __init__(self, url: str, also: Sequence[str] = (), patience: PositiveFloat = 3600) -> None:
        parts = urlsplit(url)
        if parts.password or parts.query:
            message = (
                "a password or a query in a URL would be recorded with the run; put credentials in the environment"
            )
            raise harness.PipelineError(message, key=_KEY)
        if not parts.path.strip("/"):
            raise harness.PipelineError("name a folder of this run's own, as in s3://bucket/runs/a", key=_KEY)
        try:
            fsspec.get_filesystem_class(parts.scheme or "file")
        except (ImportError, ValueError) as error:
            raise harness.PipelineError(f"fsspec cannot open {url}: {error}", key=_KEY) from None
        if outside := [each for each in also if not Path(each).parts or each[0] == "/" or ".." in Path(each).parts]:
            message = f"give names within the run folder, such as `latents`, and not {outside[0]!r}"
            raise harness.PipelineError(message, key="plugins.mirror.also")
        self.url, self.also, self.patience = re.sub(r"(?<=[^:/])/+", "/", url).rstrip("/"), tuple(also), patience

    @harness.hookimpl
    def harness_plan(self) -> list[str]:
        return [f"copies the run to {self.url}"]

    @harness.hookimpl
    def harness_fetch_run(self, folder: Path) -> None:
        """Restore the run, or else check that the store can be written to.

        A store that cannot be reached is an error: the run may have begun, and starting it again would waste all of it.
        """
        try:
            if harness.download_run(self.url, folder):
                log.info("Restored the run from %s.", self.url)
                _warn_if_renamed(folder)
            else:
                self._uploader(folder).new_copy().check_writable()
        except harness.PipelineError as error:
            raise harness.PipelineError(replace(each, key=_KEY) for each in error.problems) from None
        except Exception as error:  # each store's library has exceptions of its own
            message = f"cannot write to {self.url} ({error}); check the URL, the store and the credentials"
            raise harness.PipelineError(message, key=_KEY) from error

    @harness.hookimpl
    def harness_check_inputs(self, stage: harness.Stage, folder: Path) -> None:
        if stage.scratch:
            return
        ours = self._uploader(folder.parent)
        try:
            if ours.is_reachable:
                within(_SECONDS_TO_ANSWER, lambda: ours.new_copy().check(folder))
        except harness.PipelineError:
            ours.was_refused = True
            raise
        except Exception as error:  # noqa: BLE001 - each store's library has exceptions of its own
            log.warning("The mirror %s cannot be reached (%s). The run goes on from its folder.", self.url, error)
            ours.is_reachable = False

    @harness.hookimpl
    def harness_checkpoint_saved(self, folder: Path) -> None:
        self._uploader(folder.parents[2]).wake()

    @harness.hookimpl
    def harness_release_run(self, folder: Path) -> None:
        ours = self._uploader(folder)
        if ours.was_refused:  # not even its logs are to replace the copy's
            ours.was_refused = False
            return
        try:
            ours.finish(self.patience)
        except harness.PipelineError as error:  # the same command would not help
            log.warning("Nothing was sent to the mirror: %s", error)
        except Exception as error:  # noqa: BLE001 - the run itself is as it should be
            log.warning(
                "The mirror %s is NOT up to date (%s). Keep %s, and run the same command again to complete it.",
                *(self.url, error, folder),
            )

    def _uploader(self, folder: Path) -> Uploader:
        return uploader(folder.absolute(), self.url, self.also)


def _warn_if_renamed(folder: Path) -> None:
    """Warn whoever gave a new `output_dir`, as for a fork, but kept the URL, and so got the old run."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # a damaged record is written anew
        if (name := Path(json.loads((folder / "run.json").read_bytes())["folder"]).name) != folder.name:
            log.warning(
                "That run's folder was named %r. If %s is meant to be a new run, such as a fork, remove that folder "
                "and give it a `%s` of its own.",
                *(name, folder, _KEY),
            )
