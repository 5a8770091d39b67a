"""A rollout's files: an mp4 and a contact sheet, written as its frames arrive."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from harness_plugins.video.data import VideoWriter
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.rollout.sheet import contact_sheet, sheet_frames

logger = logging.getLogger(__name__)

COMPARED_HEIGHT = 256
"""A smaller comparison is enlarged to about this."""


class Written(TypedDict):
    """The files and the errors of a finished rollout, which the module's steps return for `Report` to log."""

    name: str
    captions: Sequence[str]
    video: str
    sheet: str
    errors: list[float]
    """Each frame's mean squared error against the true frame, as far as that is known."""


class Film:
    """Writes one sample's rollout for a recipe, as an mp4 and a contact sheet.

    `truth` [3, T, H, W], of any length, is shown left of the rollout in the video, and above it on the sheet.
    """

    def __init__(
        self, folder: Path, name: str, settings: Rollout, truth: Tensor | None, captions: Sequence[str] = ()
    ) -> None:
        self._settings = settings
        self._truth = truth
        self._written = Written(
            name=name, captions=captions, video=f"{folder / name}.mp4", sheet=f"{folder / name}.png", errors=[]
        )
        self._writer = VideoWriter(self._written["video"], settings.fps)
        self._wanted = sheet_frames(settings.frames, settings.given)
        self._stills: list[Tensor] = []
        self._is_finite = True

    @staticmethod
    def record(films: Sequence["Film"], pieces: Iterable[Tensor], frames: int) -> list[Written]:
        """Take `frames` frames from `pieces` [B, 3, T, H, W], and give each of `films` those of its sample."""
        with ExitStack() as files:
            for film in films:
                files.enter_context(film._writer)
            for piece in pieces:
                for film, own in zip(films, piece[:, :, :frames], strict=False):
                    film._add(own)
                frames -= piece.shape[2]
                if frames <= 0:
                    break
        return [film._finish() for film in films]

    def _add(self, piece: Tensor) -> None:
        start, views = self._writer.frames, piece.unsqueeze(0)
        if self._is_finite and not piece.isfinite().all():
            self._is_finite = False
            logger.warning(
                "%s has pixels that are no numbers (NaN), which show as grey and spoil its scores. "
                "The weights have diverged, or the precision overflows; try earlier weights, or bf16-mixed.",
                self._written["video"],
            )
        if self._truth is not None:
            known = self._truth[:, start : start + piece.shape[1]]
            self._written["errors"] += (piece[:, : known.shape[1]] - known).square().mean(dim=(0, 2, 3)).tolist()
            truth = torch.full_like(piece, -1)
            truth[:, : known.shape[1]] = known
            views = torch.stack([truth, piece])
        for number, still in enumerate(views.unbind(2), start):
            if number in self._wanted:
                self._stills.append(still.to("cpu", copy=True))
        factor = COMPARED_HEIGHT // piece.shape[2]
        if self._truth is not None and factor > 1:
            views = interpolate(views.flatten(0, 1), scale_factor=factor, mode="bicubic").unflatten(0, (2, 3))
        self._writer.write(torch.cat(views.unbind(), dim=-1))

    def _finish(self) -> Written:
        rows = ["rollout"] if self._truth is None else ["true", "rollout"]
        sheet = contact_sheet(torch.stack(self._stills, dim=1), rows, self._wanted, self._settings.given)
        sheet.save(self._written["sheet"])
        return self._written
