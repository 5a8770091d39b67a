"""The LightningModule that distils a block-causal Wan model to a few steps without guidance."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

import harness
from harness_plugins.video.distill import checks
from harness_plugins.video.distill.matching import Matching
from harness_plugins.video.distill.micro_batches import MicroBatch
from harness_plugins.video.distill.roles import CRITIC, Role, add_critic
from harness_plugins.video.distill.self_forcing import SelfForcing
from harness_plugins.video.distill.settings import CriticAdamW, StudentAdamW, StudentRollout, Teacher, TeachersFile
from harness_plugins.video.distill.update import Update
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.recipes.base import Generators, Network, Starts, as_sources
from harness_plugins.video.rollout.causal import block_texts
from harness_plugins.video.rollout.renoising import RenoisingSampler
from harness_plugins.video.wan.adapters import LoRA
from harness_plugins.video.wan.flow import Flow
from harness_plugins.video.wan.geometry import Geometry
from harness_plugins.video.wan.sources import Config
from harness_plugins.video.wan.start_from import Origin, StartFrom
from harness_plugins.video.wan.transformer import CausalWanTransformer
from harness_plugins.video.wan.variant import HIGH

_ONLY_FOR_VIDEOS = ("frames", "fps", "compare", "previews", "preview_prompts", "preview_source", "negative_prompt")
"""The settings of `rollout` that training does not read."""


class VideoDistillation(VideoDiffusion):
    """Distribution matching on the student's own rollouts. Of the data it reads captions and `rollout.given` frames.

    A step is `critic_updates` updates of the critic and then one of the student, each on a new rollout of the batch.

    Args:
        pretrained: A Wan pipeline in diffusers' layout, by hub name or folder. Without one there is no text encoder.
        transformer: The config of a `WanTransformer3DModel` to use instead, whose weights come from `weights_from`.
        vae: Likewise for the VAE.
        start_from: The student's files of weights or LoRAs, in this order.
        teacher: Its weights, its attention and its guidance.
        block_frames: Latent frames in a block.
        scored_frames: How many frames of a rollout the teacher sees, the last: the length that it was trained on.
        longest_rollout: For long tuning, the frames up to which a rollout's length is drawn.
        critic_updates: How many the critic gets for each of the student's.
        micro_batch_size: How many samples are rolled out at once, while the gradient accumulates. By default all.
        lora: Train adapters on the student and on the critic, not the whole transformers.
        activation_checkpointing: Recompute each layer in the backward pass.
        max_grad_norm: The norm to which each update's gradient is clipped.
    """

    may_change_on_resume = (
        "activation_checkpointing",
        "micro_batch_size",
        *(f"rollout.{name}" for name in _ONLY_FOR_VIDEOS),
    )
    ema_ignores = (f"{CRITIC}.*", f"*.{CRITIC}.*")
    teacher: CausalWanTransformer
    critic: CausalWanTransformer

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        transformer: Config | None = None,
        vae: Config | None = None,
        start_from: Starts | None = None,
        teacher: Teacher | None = None,
        block_frames: PositiveInt = 8,
        scored_frames: PositiveInt = 125,
        longest_rollout: PositiveInt | None = None,
        critic_updates: PositiveInt = 5,
        micro_batch_size: PositiveInt | None = None,
        lora: LoRA | None = None,
        activation_checkpointing: bool = False,
        max_grad_norm: PositiveFloat | None = 10.0,
        flow: Flow | None = None,
        optimizer: StudentAdamW | None = None,
        critic_optimizer: CriticAdamW | None = None,
        rollout: StudentRollout | None = None,
    ) -> None:
        super().__init__(
            pretrained,
            transformer=transformer,
            vae=vae,
            start_from=start_from,
            block_frames=block_frames,
            lora=lora,
            activation_checkpointing=activation_checkpointing,
            flow=flow,
            optimizer=optimizer or StudentAdamW(),
            rollout=rollout or StudentRollout(),
        )
        self.automatic_optimization = False
        self.teaching, self.critic_adamw = teacher or Teacher(), critic_optimizer or CriticAdamW()
        self.scored_frames, self.longest_rollout = scored_frames, longest_rollout or scored_frames
        self.critic_updates, self.max_grad_norm = critic_updates, max_grad_norm
        self.micro_batch_size = micro_batch_size

    @property
    def shares_weights(self) -> bool:
        """Whether the teacher is the student without its adapters."""
        return self.lora is not None and self.teaching.start_from is None

    @property
    def teachers_files(self) -> list[StartFrom]:
        own = self.teaching.start_from
        return self.start_from if own is None else [TeachersFile(**vars(each)) for each in as_sources(own)]

    def teacher_origin(self) -> Origin:
        """What its files hold for the teacher, into whose weights all LoRAs are merged."""
        if self.shares_weights and self.origin(HIGH, self.lora).continued:
            message = "the student would go on training the last LoRA, which the teacher would then lack; give it "
            message += "`merge: true`, or list the teacher's own files in `model.teacher.start_from`"
            raise harness.PipelineError(message, key="model.start_from")
        files = self.teachers_files
        return Origin.open(files, HIGH, (HIGH,), self.sources.shapes() if files else {}, None)

    def check_length(self, geometry: Geometry, frames: int, sp: int, key: str) -> None:
        """Clips of any length will do, since only their first frames are read."""

    def check_stage(self, stage: harness.Stage, geometry: Geometry, sp: int) -> None:
        if stage.action != "predict":
            checks.check_sampler(self.rollout)
            checks.check_lengths(self, geometry, sp)
            checks.check_teacher(self, stage)
        if stage.action == "fit":
            checks.check_trainer(stage)

    def build_transformer(self, network: type[Network], part: str, lora: LoRA | None) -> Network:
        student = super().build_transformer(network, part, lora)
        if lora is not None and self.shares_weights:
            add_critic(student, lora)
        return student

    def configure_model(self) -> None:
        if self.in_a_stage:
            context = harness.context(self.trainer)
            self.check_stage(context.stage, self.geometry, context.groups["sp"].size)
        super().configure_model()
        if hasattr(self, "teacher") or self._only_samples:
            return
        origin = self.teacher_origin()
        if self.shares_weights:
            return
        origin.log("teacher")
        self.teacher = self._build_score_network(origin).requires_grad_(False)
        if self.lora is None:
            self.critic = self._build_score_network(origin)
            return
        with self.same_on_all_ranks():
            add_critic(self.teacher, self.lora)
        if self.in_a_stage and self.lora.base_dtype == "bfloat16":
            self.teacher.narrow_frozen_layers()

    def _build_score_network(self, origin: Origin) -> CausalWanTransformer:
        with self.same_on_all_ranks():
            network: CausalWanTransformer = CausalWanTransformer.adopt(self.stock_transformer(HIGH, origin))
        network.gradient_checkpointing = self.activation_checkpointing
        return network

    @property
    def _only_samples(self) -> bool:
        """Whether the student is all that is needed. A whole checkpoint fits only a module with all three roles."""
        if not self.in_a_stage or self.trainer.state.fn != "predict":
            return False
        stage = harness.context(self.trainer).stage
        return stage.ckpt_path is None and self._loaded.isdisjoint(("", "teacher", CRITIC))

    @property
    def _loaded(self) -> set[str]:
        return {each.submodule for each in harness.context(self.trainer).stage.weights_from}

    @torch.no_grad()
    def on_train_start(self) -> None:
        """`weights_from` reaches the teacher only after the critic has been built like it."""
        if self.global_step == 0 and self.lora is None and self._loaded.isdisjoint(("", CRITIC)):
            for own, teachers in zip(self.critic.parameters(), self.teacher.parameters(), strict=True):
                own.copy_(teachers)

    def configure_optimizers(self) -> Any:
        trained: dict[bool, list[nn.Parameter]] = {False: [], True: []}
        for name, parameter in self.named_parameters():
            trained[CRITIC in name.split(".")].append(parameter)
        both = self.adamw.configure(self, trained[False]), self.critic_adamw.configure(self, trained[True])
        schedules: list[Any] = [each["lr_scheduler"] for each in both]
        return [each["optimizer"] for each in both], [each["scheduler"] for each in schedules]

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:  # type: ignore[override]
        context = harness.context(self.trainer)
        parts = self._encode(batch).split(self.micro_batch_size, context.groups["world"])
        generator = partial(context.generator, "train", self.global_step)
        # Autocast would keep the weights that it has cast, without their gradient and from before an update.
        kind = self.device.type
        with torch.autocast(kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cache_enabled=False):
            critics = [self.update_critic(parts, partial(generator, CRITIC, n)) for n in range(self.critic_updates)]
            loss = self.update_student(parts, partial(generator, "student"))
        for scheduler in cast(list[LRScheduler], self.lr_schedulers()):
            scheduler.step()
        count = context.batch.count
        means = {"loss": loss / max(count, 1), "critic_loss": torch.stack(critics).mean() / max(count, 1)}
        self.log_dict(means, prog_bar=True, sync_dist=True, batch_size=count)

    def update_critic(self, parts: Sequence[MicroBatch], generator: Generators) -> Tensor:
        loss = torch.zeros((), device=self.device)
        for part in parts:
            losses = self._update(part, generator).critic_losses()
            with self._role(CRITIC).acting():
                loss += self._backward(losses)
        # Lightning counts the steps of the optimizers that it hands out, so this one goes straight to the strategy.
        optimizer = self.trainer.optimizers[1]
        self.trainer.strategy.optimizer_step(optimizer, lambda: None)
        optimizer.zero_grad()
        return loss

    def update_student(self, parts: Sequence[MicroBatch], generator: Generators) -> Tensor:
        loss = torch.zeros((), device=self.device)
        for part in parts:
            for losses in self._update(part, generator).student_losses():
                loss += self._backward(losses)
        optimizer, _ = cast(list[Optimizer], self.optimizers())
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def _backward(self, losses: Tensor) -> Tensor:
        context = harness.context(self.trainer)
        # Gradients are averaged over the sequence peers, but their parts of the loss have to add up.
        loss = losses.sum() * context.groups["sp"].size
        self.manual_backward(loss * context.batch.scale)
        return loss.detach()

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        if self.max_grad_norm is not None:
            self.clip_gradients(optimizer, self.max_grad_norm, "norm")

    def losses(self, batch: Mapping[str, Any], generator: Generators, *, training: bool) -> Tensor:
        return torch.stack(list(self._update(self._encode(batch), generator).student_losses())).sum(dim=0)

    def draw_extent(self, generator: Generators) -> tuple[int, int]:
        """A rollout's blocks, and the steps of each. All ranks draw alike, since FSDP2's must make the same calls."""
        shortest, longest = self.blocks_in(self.scored_frames), self.blocks_in(self.longest_rollout)
        # Only the shortest rollouts train a video's first block, so they are half of all.
        longer = range(shortest + 1, longest + 1)
        lengths = [shortest] * max(len(longer), 1) + list(longer)
        blocks = lengths[int(torch.randint(len(lengths), (), generator=generator("blocks")))]
        return blocks, 1 + int(torch.randint(self.rollout.steps, (), generator=generator("steps")))

    def blocks_in(self, frames: int) -> int:
        return self.geometry.latent_frames(frames) // self.block_frames

    @property
    def texts_for_loss(self) -> list[str]:
        return [self.teaching.negative_prompt] if self.teaching.guidance != 1 else []

    def _encode(self, batch: Mapping[str, Any]) -> MicroBatch:
        texts = [*self.texts_for_loss, *self.prompts_for(batch["captions"])]
        clips = self.encode_batch(batch, self.rollout.given, texts)
        # Rollouts are in float32 under any precision, as the transformer's output is.
        clips = replace(clips, latents=clips.latents.float(), cut_prefix=self.data_prefix)
        return MicroBatch(clips, harness.context(self.trainer).batch)

    def _role(self, adapter: str | None) -> Role:
        """The critic, or without an adapter's name the teacher."""
        if self.shares_weights:
            network = self.transformer
        else:
            network = self.critic if adapter and self.lora is None else self.teacher
        peers = harness.context(self.trainer).groups["sp"]
        return Role(network, adapter, self.teaching.attention == "causal", self.block_frames, peers)

    def _update(self, part: MicroBatch, generator: Generators) -> Update:
        clips, teaching, size = part.clips, self.teaching, self.block_frames
        peers, places = harness.context(self.trainer).groups["sp"], part.batch.places.tolist()
        blocks, steps = self.draw_extent(generator)

        def noise(*key: int | str) -> Tensor:
            shape = (self.geometry.channels, size, *clips.latents.shape[3:])
            values = [torch.randn(shape, generator=generator(place, *key), dtype=torch.float32) for place in places]
            return torch.stack(values).to(self.device)

        sampler = RenoisingSampler(
            self.transformer,
            self.rollout,
            size,
            self.flow.shift,
            peers,
            levels=self.rollout.levels(self.flow.shift)[:steps],
            fresh_noise=(noise("afresh", number) for number in itertools.count()),
        )
        text, causal = block_texts(clips, self.rollout, size), teaching.attention == "causal"
        return Update(
            SelfForcing(sampler, clips.latents, partial(noise, "block"), text, clips.cuts(size)),
            Matching(self._role(None), self._role(CRITIC), teaching.guidance, size),
            scored=range(blocks - self.blocks_in(self.scored_frames), blocks),
            causal=causal,
            shows_given=causal or self.variant.conditioning == "frames",
            negative=clips.texts([teaching.negative_prompt] * len(places)) if teaching.guidance != 1 else None,
            flow=self.flow,
            batch=part.batch,
            peers=peers,
            generator=generator,
        )
