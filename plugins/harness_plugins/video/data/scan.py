"""One look at every file of a folder before training."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import harness
from harness_plugins.video.data.columns import Columns
from harness_plugins.video.data.image import IMAGE_SUFFIXES, AnimatedImage, is_image
from harness_plugins.video.data.layouts import Listing
from harness_plugins.video.data.names import first_few, printable, safe_names
from harness_plugins.video.data.probes import Probed, cache_folder, probe_all, remember
from harness_plugins.video.data.samples import Listed, Sample, Shot
from harness_plugins.video.data.table import TABLE_SUFFIXES
from harness_plugins.video.data.text import TextReader, mistake
from harness_plugins.video.data.timeline import Timeline
from harness_plugins.video.data.tree import UNREAD_SUFFIXES, VIDEO_SUFFIXES, Tree, is_video
from harness_plugins.video.data.windows import Blocks, Windows

Fault = Literal["unreadable", "missing", "uncaptioned", "short"]

REMEDIES: Mapping[Fault, str] = {
    "unreadable": "replace or remove them",
    "missing": "add them, or correct their paths",
    "uncaptioned": "write their captions, set `data.table` to use only what it lists, or set `data.captions: false`",
    "short": "add a length to `data.buckets.frames`, lower `data.frames`, or lower `data.min_frames` to pad them",
}
SHOWN = 10
"""Files named in the terminal for each fault. The report file names them all."""
TEXT_SUFFIXES = (".txt", ".xlsx", *TABLE_SUFFIXES)
UNREAD_IMAGE_SUFFIXES = (".heic", ".heif", ".jfif", ".jxl", ".exr", ".dng", ".psd")
NO_STILLS = "To train on them as clips of one frame, add 1 to `data.buckets.frames`"
NO_VIDEOS = "To roll out from clips, use VideoData"


class Scan(NamedTuple):
    """The usable samples of a folder, and what to tell the user. Rank 0 broadcasts it to the other ranks."""

    samples: list[Sample]
    summary: str
    warnings: list[str]


@dataclass(frozen=True)
class Scanner:
    """Lists and probes a folder for `VideoData` or `PromptData`, and reports all of its faults at once.

    Its fields are the settings that decide which samples a folder has.
    """

    fps: float | None
    min_frames: int
    skip: frozenset[Fault]
    table: Path | None
    columns: Columns
    captions: bool
    encoding: str | None
    blocks: Blocks | None = None
    videos: bool = True
    """False for a folder of images to roll out from."""
    stills: bool = False

    def scan(self, root: Path) -> Scan:
        reader = TextReader(self.encoding)
        suffixes = VIDEO_SUFFIXES * self.videos + tuple(sorted(IMAGE_SUFFIXES)) * self.stills
        listing = Listing(Tree(root, suffixes), reader, self.columns, self.table, self.captions)
        if not self.videos:  # The table may be that of the videos beside the images.
            listing.samples = [listed for listed in listing.samples if all(map(is_image, listed.files))]
        if not listing.samples:
            kind = "videos" if self.videos else "images"
            empty = f"holds no {kind} ({', '.join(suffixes)}); name a folder that does"
            raise mistake(root, None, ". ".join([empty, *self._passed_over(listing)]))
        probed = probe_all(root, list(dict.fromkeys(file for listed in listing.samples for file in listed.files)))
        excused = [] if self.videos else list(self._excuse(listing, probed))

        samples: list[Sample] = []
        faults: dict[Fault, list[str]] = {}
        names = safe_names([listed.source for listed in listing.samples])
        for name, listed in zip(names, listing.samples, strict=True):
            shots = tuple(_shots(root, listed, probed))
            sample = Sample(name, shots, listed.source)
            found = [*self._kind_faults(listed)] or [*_file_faults(listed, probed)] or [*self._length_faults(sample)]
            for fault, text in found:
                faults.setdefault(fault, []).append(printable(f"{listed.where}: {text}" if listed.where else text))
            if not found:
                samples.append(sample)

        self._refuse(root, faults, len(samples), len(listing.samples), reader)
        warnings = [*_doubts(reader, listing), *self._passed_over(listing), *excused]
        if faults:
            skipped = f"Skipping {len(listing.samples) - len(samples):,} of {len(listing.samples):,} samples."
            warnings.append("\n".join([skipped, *_report(root, faults)]))
        return Scan(samples, self._summary(root, samples, listing.layout), warnings)

    def _excuse(self, listing: Listing, probed: dict[str, Probed]) -> Iterator[str]:
        """Make up for the faults that stop no rollout, unless they are to be skipped, and warn of them."""
        animated = [file for file, result in probed.items() if isinstance(result, AnimatedImage)]
        if animated and "unreadable" not in self.skip:
            probed.update(dict.fromkeys(animated, Timeline(0.0, 0.0, 1)))
            yield printable(f"Of several frames, only the first is used: {first_few(animated)}")
        uncaptioned = [listed.source for listed in listing.samples if None in listed.captions]
        if uncaptioned and "uncaptioned" not in self.skip:
            listing.samples = [
                each._replace(captions=("",)) if None in each.captions else each for each in listing.samples
            ]
            remedy = "Write their captions, or take these images out"
            yield printable(f"No caption, so the prompt is empty: {first_few(uncaptioned)}. {remedy}")

    def _kind_faults(self, listed: Listed) -> Iterator[tuple[Fault, str]]:
        """The stills that a table lists although stills are turned off."""
        for file in listed.files:
            if is_image(file) and not self.stills:
                yield "unreadable", f"{file}: stills are not read. {NO_STILLS}"

    def _passed_over(self, listing: Listing) -> Iterator[str]:
        """A warning for each reason for which files of the folder are not used."""
        by_reason: dict[tuple[str, str], list[str]] = {}
        for file in listing.unused():
            if self.captions or not file.lower().endswith(TEXT_SUFFIXES):
                by_reason.setdefault(self._why_unused(file, listing), []).append(file)
        for (reason, remedy), files in by_reason.items():
            yield printable(f"{reason} {first_few(files)}. {remedy}")

    def _why_unused(self, file: str, listing: Listing) -> tuple[str, str]:
        name = file.lower()
        if name.endswith(TEXT_SUFFIXES) and not listing.captioned:
            remedy = "To use a table, set `data.table`; to silence this, set `data.captions: false`"
            return f"The {'videos' if self.videos else 'images'} have no captions; none were recognised in", remedy
        if name.endswith(TEXT_SUFFIXES):
            return "No caption is taken from", "A table wins over a text file, which needs its sample's name"
        if is_image(name) and not self.stills:
            return "Not used, because they are stills:", NO_STILLS
        if is_video(name) and not self.videos:
            return "Not used, because they are videos:", NO_VIDEOS
        if is_image(name) or is_video(name):
            if self.table:
                return f"Not used, because {self.table} does not list them:", "Add them there, or unset `data.table`"
            return "Not used, because they are no shots in video/:", "Move them there, with their captions"
        if name.endswith(UNREAD_SUFFIXES + UNREAD_IMAGE_SUFFIXES):
            return "Not used, because of their format:", "Convert them to mp4 or PNG"
        return "Not used, because they are neither footage nor captions:", "If they are, correct their extensions"

    def _length_faults(self, sample: Sample) -> Iterator[tuple[Fault, str]]:
        length = Windows(self.fps, self.blocks).length(sample)
        if length < self.min_frames and not (self.stills and sample.is_still):
            resampled = f", {sample.length(self.fps)} at {self.fps:g} fps" if self.fps else ""
            if length < sample.length(self.fps):
                resampled += f", {length} with its cuts aligned"
            yield "short", f"{sample.source} has {sample.length(None)} frames{resampled}, and needs {self.min_frames}"

    def _refuse(
        self, root: Path, faults: Mapping[Fault, Sequence[str]], good: int, total: int, reader: TextReader
    ) -> None:
        if good and faults.keys() <= self.skip:
            return
        lines = [printable(f"{total - good:,} of the {total:,} samples in {root} cannot be used.")]
        lines += _report(root, faults)
        # A table that was read in the wrong code page names videos that do not exist.
        lines += reader.warnings()
        if good:
            purpose, skip = "train on" if self.videos else "use", ", ".join(sorted({*faults, *self.skip}))
            lines.append(f"To {purpose} the other {good:,}, set `data.skip: [{skip}]`.")
        raise harness.PipelineError("\n".join(lines), key="data.root")

    def _summary(self, root: Path, samples: Sequence[Sample], layout: str) -> str:
        lengths = [sample.length(self.fps) for sample in samples]
        span = f"{min(lengths):,}" + (f" to {max(lengths):,}" if max(lengths) > min(lengths) else "")
        rate = f" at {self.fps:g} fps" if self.fps else ""
        count = f"{len(samples):,} samples" if len(samples) > 1 else "1 sample"
        return printable(f"Found {count} of {span} frames{rate} in {root} ({layout})")


def _shots(root: Path, listed: Listed, probed: Mapping[str, Probed]) -> Iterator[Shot]:
    for file, caption in zip(listed.files, listed.captions, strict=True):
        timeline = probed[file]
        if isinstance(timeline, Timeline):
            yield Shot(file if file.startswith("/") else f"{root}/{file}", caption or "", timeline)


def _file_faults(listed: Listed, probed: Mapping[str, Probed]) -> Iterator[tuple[Fault, str]]:
    if not listed.files:
        yield "missing", "the row names no video"
    for file, caption in zip(listed.files, listed.captions, strict=True):
        result = probed[file]
        if result is None:
            yield "missing", f"{file} does not exist"
        elif not isinstance(result, Timeline):
            yield "unreadable", f"{file}: {result.reason}"
        elif caption is None:
            yield "uncaptioned", f"{file} has no caption"


def _report(root: Path, faults: Mapping[Fault, Sequence[str]]) -> Iterator[str]:
    for fault, lines in faults.items():
        yield f"{len(lines):,} {fault}; {REMEDIES[fault]}:"
        yield from (f"  {line}" for line in lines[:SHOWN])
        if len(lines) > SHOWN:
            path = cache_folder(root) / f"{fault}.txt"
            written = remember(path, "\n".join(lines) + "\n")
            yield f"  and {len(lines) - SHOWN:,} more" + (f"; all are listed in {path}" if written else "")


def _doubts(reader: TextReader, listing: Listing) -> Iterator[str]:
    yield from reader.warnings()
    if moved := listing.locator.guesses:
        yield printable(
            f"Not there any more, so taken to mean the table's own folder: {first_few(moved)}. "
            "If the videos in that folder are others of the same names, correct the paths"
        )
