"""The settings that the page on moving over recommends exist."""

import inspect
import re
import typing
from pathlib import Path

from lightning.pytorch import Trainer

from harness.commands import planning
from harness.discovery import find_plugin
from harness_plugins.video import VideoData, VideoDiffusion

PAGE = Path(__file__).parents[3] / "docs" / "moving-over.md"


def test_every_setting_exists():
    checkpoint = type(planning.read("wan-5b", ()).stages[0].checkpoint)
    sections = {"model": VideoDiffusion, "data": VideoData, "trainer": Trainer, "checkpoint": checkpoint}
    keys = re.findall(
        r"`((?:plugins|model|data|trainer|checkpoint)\.[\w.]+)`", PAGE.read_text().partition("LongLive")[2]
    )
    assert len(keys) > 40
    for key in keys:
        section, *names = key.split(".")
        owner = find_plugin(names.pop(0)) if section == "plugins" else sections[section]
        for name in names:
            parameters = inspect.signature(owner).parameters
            assert name in parameters, key
            owner, *_ = typing.get_args(parameters[name].annotation) or [parameters[name].annotation]
