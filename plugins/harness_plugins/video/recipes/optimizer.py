"""AdamW and its schedule."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt


@dataclass(frozen=True)
class AdamW:
    """The settings under `model.optimizer`, from which a module's `configure_optimizers` builds AdamW."""

    lr: PositiveFloat = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.01
    warmup_steps: NonNegativeInt = 0
    """The rate rises linearly over this many steps."""
    decay_steps: PositiveInt | None = None
    """Over the second half of this many steps it falls linearly to a fiftieth, and stays there."""

    def configure(
        self, module: LightningModule, parameters: Iterable[torch.nn.Parameter] | None = None
    ) -> OptimizerLRSchedulerConfig:
        """AdamW and its schedule for the trainable ones of `parameters`, which by default are all of the module's."""
        trained = [each for each in (module.parameters() if parameters is None else parameters) if each.requires_grad]
        # Under 16-mixed, Lightning cannot clip the gradients of a fused optimizer.
        fused = module.trainer.precision != "16-mixed"
        optimizer = torch.optim.AdamW(trained, self.lr, self.betas, weight_decay=self.weight_decay, fused=fused)

        def factor(step: int) -> float:
            falling = 1.0 if self.decay_steps is None else max(0.02, 2 * (1 - step / self.decay_steps))
            return min(1.0, (step + 1) / (self.warmup_steps + 1), falling)

        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
