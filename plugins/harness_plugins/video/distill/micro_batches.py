"""Gradient accumulation within a step, since each of a step's updates needs the whole batch."""

from dataclasses import replace
from typing import NamedTuple

import harness
from harness_plugins.video.wan.clips import Clips


class MicroBatch(NamedTuple):
    """The samples that are rolled out together, and their places in the global batch."""

    clips: Clips
    batch: harness.Batch

    def split(self, size: int | None, world: harness.Group) -> list["MicroBatch"]:
        """Runs of at most `size` samples. Collective."""
        if size is None:
            return [self]
        own = len(self.batch.indices)
        parts = [self._rows(slice(first, first + size)) for first in range(0, own, size)]
        # Each backward pass communicates, so a rank with a short batch repeats a sample as padding.
        sample = self._rows(slice(0, 1))
        padding = MicroBatch(sample.clips, replace(sample.batch, count=0))
        return parts + [padding] * (max(world.all_gather_object(len(parts))) - len(parts))

    def _rows(self, rows: slice) -> "MicroBatch":
        clips, batch = self
        latents, valid, shot = clips.latents[rows], clips.valid[rows], clips.shot[rows]
        count, start = int(batch.real[rows].sum()), batch.start + rows.start
        return MicroBatch(
            replace(clips, latents=latents, valid=valid, shot=shot, captions=clips.captions[rows]),
            replace(batch, indices=list(batch.indices)[rows], count=count, start=start),
        )
