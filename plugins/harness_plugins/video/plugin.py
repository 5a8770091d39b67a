"""The plugin: it checks a video stage before it starts, reports rollouts and exports to diffusers."""

from collections.abc import Mapping
from pathlib import Path

import pluggy
from lightning.pytorch import Callback, LightningModule
from torch import Tensor

import harness
from harness_plugins.video import hookspecs
from harness_plugins.video.checks import check_files
from harness_plugins.video.estimate import stand_in
from harness_plugins.video.export import Dtype, Naming, export
from harness_plugins.video.plan import plan
from harness_plugins.video.recipes.base import Recipe
from harness_plugins.video.report import Report
from harness_plugins.video.wan.encoders import WithEncoders
from harness_plugins.video.weight_checks import check_weights


class Video:
    """Trains Wan video models: checks their stages, reports their rollouts and exports them.

    Args:
        merge_lora: Have `harness export` write the transformer with its LoRA merged in, not an adapter.
        dtype: The type of the exported weights.
        names: Export under diffusers' names, or under those of Wan's own code, which ComfyUI loads.
    """

    fills_wan = True
    """Tells a module that it may build its networks on `meta`, since `harness_pretrained_weights` is here."""

    def __init__(self, merge_lora: bool = False, *, dtype: Dtype = "float32", names: Naming = "diffusers") -> None:
        self.merge_lora, self.dtype, self.names = merge_lora, dtype, names
        self._for_estimate: list[Callback] = []

    @harness.hookimpl
    def harness_add_hooks(self, manager: pluggy.PluginManager) -> None:
        manager.add_hookspecs(hookspecs)

    @harness.hookimpl
    def harness_plan(self, stage: harness.Stage, layout: harness.Layout, plugins: Mapping[str, object]) -> list[str]:
        return plan(stage, layout, plugins)

    @harness.hookimpl
    def harness_check_inputs(
        self, stage: harness.Stage, folder: Path, layout: harness.Layout | None = None
    ) -> str | None:
        # A subclass that was written for the first release passes no layout.
        fingerprint = check_files(stage, folder, len(layout["sp"][0]) if layout is not None else 1)
        weights = check_weights(stage)
        return f"{fingerprint} {weights}" if weights else fingerprint

    @harness.hookimpl
    def harness_callbacks(self) -> list[Callback]:
        return [Report(), *self._for_estimate]

    @harness.hookimpl
    def harness_estimate(self, dry_run: harness.DryRun) -> None:
        self._for_estimate = stand_in(dry_run)

    @harness.hookimpl
    def harness_pretrained_weights(self, module: LightningModule) -> Mapping[str, Tensor] | None:
        return module.take_mapped_weights() if isinstance(module, WithEncoders) else None

    @harness.hookimpl(trylast=True)
    def harness_export(self, module: LightningModule, folder: Path) -> Path | None:
        if not isinstance(module, Recipe):
            return None
        export(module, folder, self.merge_lora, self.dtype, self.names)
        return folder
