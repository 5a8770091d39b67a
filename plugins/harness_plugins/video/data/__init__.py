"""Folders of videos in, mp4 files out. Pictures are float tensors `[3, T, H, W]` in -1..1."""

from harness_plugins.video.data.buckets import Buckets
from harness_plugins.video.data.dataset import ClipDataset, VideoBatch, VideoItem, collate, read_clip
from harness_plugins.video.data.image import IMAGE_SUFFIXES, read_image
from harness_plugins.video.data.module import VideoData, check_inputs
from harness_plugins.video.data.samples import Sample
from harness_plugins.video.data.writer import VideoWriter

__all__ = [
    "IMAGE_SUFFIXES",
    "Buckets",
    "ClipDataset",
    "Sample",
    "VideoBatch",
    "VideoData",
    "VideoItem",
    "VideoWriter",
    "check_inputs",
    "collate",
    "read_clip",
    "read_image",
]
