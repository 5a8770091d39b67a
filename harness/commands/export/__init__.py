"""`harness export`: writing a run's weights so that they load without this package."""

from harness.commands.export.command import export

__all__ = ["export"]
