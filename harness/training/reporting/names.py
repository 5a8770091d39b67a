"""The names of logged values in Lightning's table of results, which hands them to rich as markup."""

from typing import Any

from rich.markup import escape

from harness.errors import one_line


def as_text(results: Any) -> Any:
    """`results` with names that print as they are. Otherwise `acc[top1]` loses its end, and `[/x]` raises."""
    if isinstance(results, dict):
        return {escape(one_line(str(name))): as_text(value) for name, value in results.items()}
    return [as_text(each) for each in results] if isinstance(results, list) else results
