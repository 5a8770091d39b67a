"""The hooks that the `video` plugin declares, for other plugins to implement."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import harness


@harness.hookspec
def harness_score_rollout(video: Path, captions: Sequence[str]) -> Mapping[str, float] | None:
    """Score a finished rollout: return numbers by name, such as `{"clip_score": 0.31}`.

    Called once for each preview and each prediction, on the rank that has written the mp4 file `video`, so it may not
    communicate. `captions` has one for each shot. Each name's mean is logged, and all scores go to `scores.json`
    beside the videos. Mark the method `optionalhook=True` if the plugin is also listed in stages without `video`.
    """
