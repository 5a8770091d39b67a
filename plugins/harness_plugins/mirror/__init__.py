"""A copy of the run in object storage, from which it continues on another machine."""

from harness_plugins.mirror.plugin import Mirror

__all__ = ["Mirror"]
