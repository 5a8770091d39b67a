"""The settings of `VideoDistillation` that come in groups."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from harness_plugins.video.recipes.base import Starts
from harness_plugins.video.recipes.optimizer import AdamW
from harness_plugins.video.rollout.sampler import Rollout
from harness_plugins.video.wan.start_from import StartFrom


@dataclass(frozen=True)
class Teacher:
    """The settings under `model.teacher`. The critic starts as the teacher, and attends as it does."""

    start_from: Starts | None = None
    """Its files of weights, as in `model.start_from`: `[]` for the pretrained ones, null for the student's."""
    attention: Literal["causal", "bidirectional"] = "causal"
    """How it was trained: by `VideoDiffusion`, or as the stock models and `VideoFinetune` are."""
    guidance: NonNegativeFloat = 4.0
    """The scale of classifier-free guidance that the student learns; 1 turns it off."""
    negative_prompt: str = ""


class TeachersFile(StartFrom):
    """An entry of `model.teacher.start_from`, so that its errors name that key."""

    key: ClassVar[str] = "model.teacher.start_from"


@dataclass(frozen=True)
class StudentAdamW(AdamW):
    """The settings under `model.optimizer`. Momentum would carry on a gradient that the critic has since corrected."""

    betas: tuple[float, float] = (0.0, 0.999)
    weight_decay: NonNegativeFloat = 0.0


@dataclass(frozen=True)
class CriticAdamW(StudentAdamW):
    """The settings under `model.critic_optimizer`. Its schedule counts the student's updates."""

    lr: PositiveFloat = 2e-6


@dataclass(frozen=True)
class StudentRollout(Rollout):
    """The settings under `model.rollout`. The student trains on the very sampler that they describe."""

    scheduler: Literal["euler", "unipc", "wan_unipc", "renoise"] = "renoise"
    steps: PositiveInt = 4
