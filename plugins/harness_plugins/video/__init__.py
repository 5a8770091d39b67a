"""Wan video models: fine-tuned as they are, or made block-causal, and trained on their own recycled errors.

Frames and latents are [B, C, T, H, W] throughout, and pixels lie in -1..1.
"""

from harness_plugins.video.cache.encoder import LatentEncoder
from harness_plugins.video.cache.module import LatentCache
from harness_plugins.video.data import VideoData
from harness_plugins.video.demo.autoencoder import FrameAutoencoder
from harness_plugins.video.demo.few_steps import FewStepStudy
from harness_plugins.video.demo.orbits import OrbitData
from harness_plugins.video.demo.study import DriftStudy
from harness_plugins.video.distill.module import VideoDistillation
from harness_plugins.video.finetune import VideoFinetune
from harness_plugins.video.module import VideoDiffusion
from harness_plugins.video.moved import keep_old_paths
from harness_plugins.video.plugin import Video
from harness_plugins.video.rollout.drift import QualityDrift
from harness_plugins.video.rollout.prompts import PromptData

__all__ = [
    "DriftStudy",
    "FewStepStudy",
    "FrameAutoencoder",
    "LatentCache",
    "LatentEncoder",
    "OrbitData",
    "PromptData",
    "QualityDrift",
    "Video",
    "VideoData",
    "VideoDiffusion",
    "VideoDistillation",
    "VideoFinetune",
]

keep_old_paths(__name__)
