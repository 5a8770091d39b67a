"""What `harness estimate` needs for a stage of distillation, whose updates differ in size from draw to draw."""

from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn

import harness
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.wan.attention import Cached


class LongestUpdates(Callback):
    """Gives training the longest rollouts, and runs one denoising step and one update of the critic for all of them."""

    def __init__(self, module: VideoDistillation, dry_run: harness.DryRun) -> None:
        self._dry_run, self._steps, self._stands_for = dry_run, module.rollout.steps, 1
        updates, update_critic = module.critic_updates, module.update_critic
        module.critic_updates = 1
        if module.teaching.start_from is not None:
            module.teaching = replace(module.teaching, start_from=[])

        def counted(*arguments: Any) -> Tensor:
            dry_run.repeats = self._stands_for = updates
            loss = update_critic(*arguments)
            dry_run.repeats = self._stands_for = 1
            return loss

        extent = module.blocks_in(module.longest_rollout), 1
        vars(module).update(update_critic=counted, draw_extent=lambda generator: extent)

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._dry_run.notes.append("every rollout is taken to be the longest, and to run all of its steps")
        module.transformer.register_forward_pre_hook(self._before_pass, prepend=True)
        module.transformer.register_forward_hook(self._after_pass)

    def _before_pass(self, student: nn.Module, arguments: tuple[Any, ...]) -> None:
        cache = arguments[-1]
        if student.training and isinstance(cache, Cached) and not cache.finished and not torch.is_grad_enabled():
            self._dry_run.repeats = self._stands_for * self._steps

    def _after_pass(self, student: nn.Module, *_: Any) -> None:
        if student.training:
            self._dry_run.repeats = self._stands_for
