"""`model.start_from`: files of weights that replace or adapt those of `pretrained`, before training or sampling."""

import json
import logging
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

import torch
from pydantic import PositiveFloat
from torch import Tensor

import harness
from harness_plugins.video.wan import names, weight_files
from harness_plugins.video.wan.adapters import Adapter, LoRA
from harness_plugins.video.wan.variant import HIGH, LOW
from harness_plugins.video.wan.weight_files import ADAPTER, AVERAGED, PLAIN, RAW, Contents, Unusable

EXPERTS = {"high": (HIGH,), "low": (LOW,), "both": (HIGH, LOW)}
ORIGINAL_FOLDERS = {HIGH: "high_noise_model", LOW: "low_noise_model"}
BASE = "base.json"
"""Beside an adapter that we exported: what `base_checksum` gave for the weights that it was trained on."""

Shapes = Mapping[str, torch.Size]
Weights = TypeVar("Weights", dict[str, Tensor], Adapter)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class StartFrom:
    """An entry of `model.start_from`, where a path alone does not say enough."""

    path: Path
    ema: bool | None = None
    """Take a checkpoint's averaged weights, or its raw ones. By default the raw ones, if it has them."""
    alpha: PositiveFloat | None = None
    """A LoRA's alpha, in place of what the file says."""
    merge: bool = False
    """Merge a LoRA into the frozen weights, where `model.lora` would go on training it."""
    expert: Literal["high", "low", "both"] | None = None
    """Which of A14B's experts it is for."""

    key: ClassVar[str] = "model.start_from"

    @property
    def entries(self) -> tuple[str, ...]:
        """Where to look in a checkpoint, in this order."""
        if self.ema is None:
            return RAW, AVERAGED, PLAIN, ADAPTER
        return (AVERAGED,) if self.ema else (RAW, PLAIN, ADAPTER)

    def place(self, part: str, parts: Sequence[str]) -> Path | None:
        """The file or folder with the weights for `part`, which is one of the model's transformers `parts`."""
        path = Path(self.path).expanduser()
        folders = {
            each: path / name
            for each in (HIGH, LOW)
            for name in (each, ORIGINAL_FOLDERS[each])
            if (path / name).is_dir()
        }
        if len(parts) == 1 and (self.expert or LOW in folders):
            raise Unusable("is for a model with two experts; set `model.pretrained` to A14B")
        if len(parts) > 1 and not (self.expert or folders):
            raise Unusable(f"could be for either expert; write it as {{path: {self.path}, expert: high}}, or low")
        wanted = EXPERTS[self.expert or "both"]
        if folders and folders.keys().isdisjoint(wanted):
            raise Unusable(f"has nothing for the expert `{self.expert}`; leave out `expert`")
        if part not in wanted:
            return None
        return folders.get(part) if folders else path

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except Unusable as problem:
            raise harness.PipelineError(f"{self.path} {problem}", key=self.key) from problem.__cause__


@dataclass(frozen=True)
class Opened(Generic[Weights]):
    """A file of `start_from` that has been found to fit a transformer. None of its large tensors is read yet."""

    source: StartFrom
    place: Path
    contents: Contents
    weights: Weights

    def describe(self) -> str:
        entry, others = self.contents.entry, self.contents.passed_over
        kind = {RAW: "the raw weights", AVERAGED: "the averaged weights"}.get(entry or "", "the weights")
        what = self.weights.describe() if isinstance(self.weights, Adapter) else kind
        where = f"`{entry}` of {self.place}" if entry else str(self.place)
        return f"{what} in {where}" + (f", which also holds `{'` and `'.join(others)}`" if others else "")

    def warn_unless_trained_on(self, weights: Mapping[str, Tensor]) -> None:
        """Warn if an exported adapter was trained on other `weights`. People do this on purpose, so it is no error."""
        record = (self.place if self.place.is_dir() else self.place.parent) / BASE
        if record.is_file() and record.read_text(encoding="utf-8") != base_checksum(weights):
            logger.warning(
                "%s was trained on other weights than it is put on here. To get the trained model, list those before "
                "it in `model.start_from`, or export it with `plugins.video.merge_lora=true`.",
                self.place,
            )


@dataclass(frozen=True)
class Origin:
    """What the files of `start_from` mean for one transformer."""

    whole: Opened[dict[str, Tensor]] | None
    """Takes the place of the pretrained weights."""
    merged: Sequence[Opened[Adapter]]
    continued: Opened[Adapter] | None
    """The adapter that training goes on with."""

    @classmethod
    def open(
        cls, sources: Sequence[StartFrom], part: str, parts: Sequence[str], shapes: Shapes, lora: LoRA | None
    ) -> "Origin":
        """Open the files for the transformer `part`. Refuses what does not fit `shapes`, or the adapters of `lora`."""
        whole, adapters = None, list[Opened[Adapter]]()
        for source in sources:
            with source.blamed():
                if (place := source.place(part, parts)) is None:
                    continue
                contents = weight_files.read(place, source.entries)
                if Adapter.is_in(contents):
                    adapters.append(Opened(source, place, contents, Adapter.of(contents, shapes, source.alpha)))
                elif whole or adapters:
                    raise Unusable("holds whole weights, which would undo the files before it; list it first, alone")
                elif source.alpha is not None:
                    raise Unusable("holds whole weights, and no LoRA; leave out `alpha`")
                else:
                    whole = Opened(source, place, contents, _whole_weights(contents, shapes))
        if lora is None or not adapters or adapters[-1].source.merge:
            return cls(whole, adapters, None)
        last = adapters.pop()
        with last.source.blamed():
            last.weights.check_continued_by(lora)
        return cls(whole, adapters, last)

    @property
    def base(self) -> list[Opened[Any]]:
        """The files that go into the transformer's own weights."""
        return [*([self.whole] if self.whole else []), *self.merged]

    def weights(self, pretrained: Callable[[], Mapping[str, Tensor]]) -> Mapping[str, Tensor]:
        """The transformer's own weights. `pretrained` is called only if no file replaces them."""
        weights = self.whole.weights if self.whole else pretrained()
        for adapter in self.merged:
            adapter.warn_unless_trained_on(weights)
            weights = adapter.weights.merged_into(weights)
        if self.continued:
            self.continued.warn_unless_trained_on(weights)
        return weights

    def log(self, part: str) -> None:
        for each in self.base:
            logger.info("The %s %s %s.", part, "takes" if each is self.whole else "merges", each.describe())
        if self.continued:
            logger.info("The adapters of the %s start as %s.", part, self.continued.describe())


def _whole_weights(contents: Contents, shapes: Shapes) -> dict[str, Tensor]:
    known = names.spellings(shapes)
    # diffusers' copies of Wan 2.1 I2V hold a `norm_added_q` that no code uses.
    weights = {known.get(name, name): each for name, each in contents.tensors.items() if ".norm_added_q." not in name}
    found = {name: each.shape for name, each in weights.items()}
    if odd := sorted(name for name in shapes.keys() | found.keys() if shapes.get(name) != found.get(name)):
        raise Unusable(
            f"does not fit: {len(odd)} weights are missing, left over or of another shape, first {odd[0]}; "
            "set `model.pretrained` to the Wan model that it was trained from, and name weights that are not quantised"
        )
    return weights


def base_checksum(weights: Mapping[str, Tensor]) -> str:
    """Tells two sets of weights apart, in whichever type they are held, by a layer that all fine-tuning changes."""
    name = "blocks.0.attn1.to_q.weight"
    rounded = weights[name].detach().bfloat16().contiguous().view(torch.int16)
    return json.dumps({name: zlib.crc32(rounded.numpy().tobytes())})
