"""`harness sweep`: an ordinary run for each combination of values."""

from harness.commands.sweep.command import sweep

__all__ = ["sweep"]
