"""YAML to checked, resolved stages.

Files and overrides are read into one tree whose values are still the text that was typed, and its references are
resolved (`document`). Only then does each value get the type that its constructor asks for (`arguments`).
`loader` takes a pipeline through these steps.
"""

from harness.errors import PipelineError, Problem
from harness.pipeline.arguments.target import Target
from harness.pipeline.document.sources import bundled
from harness.pipeline.loader import load
from harness.pipeline.stages import CheckpointSettings, GuardSettings, Pipeline, Stage, Weights

__all__ = [
    "CheckpointSettings",
    "GuardSettings",
    "Pipeline",
    "PipelineError",
    "Problem",
    "Stage",
    "Target",
    "Weights",
    "bundled",
    "load",
]
