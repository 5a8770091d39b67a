"""What `harness estimate` needs for a stage of distillation, whose updates differ in size from draw to draw."""

from dataclasses import replace
from typing import Any

from lightning.pytorch import Callback, Trainer
from torch import Tensor

import harness
from harness_plugins.video.distill.module import VideoDistillation


class LongestUpdates(Callback):
    """Makes every rollout of training the longest that can be drawn, and has one update of the critic count for all."""

    def __init__(self, module: VideoDistillation, dry_run: harness.DryRun) -> None:
        self._rollout = module.rollout
        updates, update_critic = module.critic_updates, module.update_critic
        module.critic_updates = 1
        if module.teaching.start_from is not None:
            module.teaching = replace(module.teaching, start_from=[])

        def counted(*arguments: Any) -> Tensor:
            dry_run.repeats = updates
            loss = update_critic(*arguments)
            dry_run.repeats = 1
            return loss

        extent = module.blocks_in(module.longest_rollout), module.rollout.steps
        vars(module).update(update_critic=counted, draw_extent=lambda generator: extent)
        self._dry_run = dry_run

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self._dry_run.notes.append("every rollout is taken to be the longest, and to run all of its steps")

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        """Previews get a shortened `rollout`, which training must not see."""
        module.rollout, self._rollout = self._rollout, module.rollout

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        module.rollout, self._rollout = self._rollout, module.rollout
