"""What the user is told about the clips: how many each bucket has, and what they leave out."""

import statistics
from collections.abc import Callable, Iterator, Sequence

from harness_plugins.video.data.buckets import Shape, cropped
from harness_plugins.video.data.dataset import ClipDataset
from harness_plugins.video.data.names import first_few, printable
from harness_plugins.video.data.samples import Sample

MUCH = 0.25
"""The share of a picture whose loss is worth a hint at `data.buckets`."""


def describe_buckets(dataset: ClipDataset) -> Iterator[str]:
    """A line for each bucket that has samples."""
    members: dict[Shape, list[Sample]] = {}
    for index, sample in enumerate(dataset.samples):
        members.setdefault(dataset.shape(index), []).append(sample)
    for shape, samples in sorted(members.items(), reverse=True):
        lost = [max(cropped(shape[1:], shot.timeline.aspect) for shot in sample.shots) for sample in samples]
        worst = max(lost)
        line = f"  {shape.frames} x {shape.height} x {shape.width}: {len(samples):,} sample{'s' * (len(samples) > 1)}"
        line += f", {statistics.fmean(lost):.0%} of the picture cropped"
        if worst > statistics.fmean(lost) + 0.01:
            line += f" ({worst:.0%} of {samples[lost.index(worst)].source})"
        lengths = [1 if sample.is_still else sample.length(dataset.fps) for sample in samples]
        if (held := sum(min(length, shape.frames) for length in lengths)) < sum(lengths):
            line += f", {held / sum(lengths):.0%} of the frames in a clip"
        if worst > MUCH:
            line += "; another ratio in `data.buckets` would crop less"
        yield printable(line)


def missed_shots(dataset: ClipDataset, firsts: Callable[[int], Sequence[int]], purpose: str, remedy: str) -> str | None:
    """A warning about the shots that no clip shows, if the sample at each index is cut at `firsts(index)`."""
    missed = [
        shot.file
        for index, sample in enumerate(dataset.samples)
        if len(sample.shots) > 1
        for shot in dataset.windows.missed(sample, dataset.shape(index).frames, firsts(index))
    ]
    if not missed:
        return None
    if dataset.blocks:
        remedy += "; `data.align_cuts` also drops a shot that fills no block"
    return printable(f"Shots that no clip for {purpose} shows: {first_few(missed)}. {remedy}")
