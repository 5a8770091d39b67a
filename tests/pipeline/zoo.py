"""Classes for pipelines to name, written as users write them."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from numbers import Number
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import lightning.pytorch as pl
import pydantic
import torch
from omegaconf import DictConfig
from pydantic import BeforeValidator, ByteSize, Field, PositiveInt
from torch import nn

from harness.pipeline import PipelineError

if TYPE_CHECKING:
    from collections.abc import Mapping
    from decimal import Context


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


@dataclass(frozen=True)
class Range:
    low: float = 0.0
    high: float = 1.0

    def __post_init__(self):
        if self.low > self.high:
            raise ValueError("`low` is above `high`; swap them")


@dataclass
class Noise:
    kind: Literal["gauss", "off"] = "gauss"
    scale: Range = field(default_factory=Range)
    layer: nn.Module | None = None


class Budget(pydantic.BaseModel):
    steps: int = Field(10, gt=0)
    label: str = ""


class Net(pl.LightningModule):
    def __init__(
        self,
        lr: float = 1e-3,
        width: PositiveInt = 8,
        label: str = "net",
        flag: bool = False,
        root: Path | None = None,
        source: str | Path = "hub/name",
        limit: int | float = 1.0,
        rate: Annotated[float, Field(ge=0, le=1)] | None = None,
        mode: Literal["no", "yes", 16] = "yes",
        colour: Colour = Colour.RED,
        shape: tuple[int, int] = (1, 1),
        names: Sequence[str] = (),
        tags: set[str] | None = None,
        schedule: dict[int, float] | None = None,
        noise: Noise | None = None,
        span: Range = Range(2, 5),
        budget: Budget | None = None,
        memory: ByteSize | None = None,
        kilos: Annotated[int, BeforeValidator(lambda text: str(text).replace("k", "000"))] = 0,
        pause: timedelta | None = None,
        dtype: torch.dtype = torch.float32,
        backbone: nn.Module | None = None,
        heads: dict[str, list[nn.Module]] | None = None,
        norm: type[nn.Module] = nn.LayerNorm,
        activation: Callable[[torch.Tensor], torch.Tensor] | None = None,
        optimizer: Callable[[Iterable], torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_init: dict | None = None,
        unimported: Mapping[str, Context] | None = None,
        number: Number = 0,
        device: torch.device | None = None,
        odd: [int] = (),
        extra: Any = None,
        untyped=None,
        shuffle=True,
        steps=100,
    ):
        super().__init__()

    def forward(self, batch):
        return batch


class Small(pl.LightningModule):
    def __init__(self, depth: int, lr: float = 0.1):
        super().__init__()


class Child(Small):
    def __init__(self, heads: int = 1, **kwargs):
        super().__init__(2, **kwargs)


class Greedy(Small):
    def __init__(self, **kwargs):
        kwargs.setdefault("depth", kwargs.pop("layers", 1))
        super().__init__(**kwargs)


class Configured(pl.LightningModule):
    def __init__(self, cfg: DictConfig):
        super().__init__()


class Unbuildable(pl.LightningModule):
    def __init__(self, part: Any = None):
        raise AssertionError("built")


def make_net(width: int = 3):
    return Net(width=width)


class Data(pl.LightningDataModule):
    def __init__(self, batch_size: int = 4, root: str = "data"):
        super().__init__()

    def predict_dataloader(self):
        return []


@dataclass
class Mesh:
    sp: PositiveInt = 1
    fsdp: PositiveInt = 1


@dataclass
class Average:
    decay: float = 0.9


class Bare:
    pass


def find_plugin(name):
    plugins = {"mesh": Mesh, "shard_padding": Bare, "ema": Average, "distvae": Bare, "my.module.Average": Average}
    if name not in plugins:
        raise PipelineError(f"no plugin {name!r} is installed")
    return plugins[name]
