"""Subcommands of other packages, from the entry points `harness.commands`. None is imported until it is called."""

import copy
from collections.abc import Sequence
from importlib import metadata

import typer

from harness.errors import PipelineError

ENTRY_POINTS = "harness.commands"


def with_installed(own: typer.Typer) -> typer.Typer:
    """A copy of `own` with a stand-in for each installed subcommand. Its own commands cannot be replaced."""
    app = copy.copy(own)
    app.registered_commands = list(own.registered_commands)
    taken = typer.main.get_group(app).commands
    offered: dict[str, list[metadata.EntryPoint]] = {}
    for entry in sorted(metadata.entry_points(group=ENTRY_POINTS), key=lambda entry: (entry.name, entry.value)):
        if entry.name not in taken:
            offered.setdefault(entry.name, []).append(entry)
    for name, entries in offered.items():
        _add_stand_in(app, name, entries)
    return app


def _add_stand_in(app: typer.Typer, name: str, entries: Sequence[metadata.EntryPoint]) -> None:
    packages = " and ".join(entry.dist.name if entry.dist else entry.module for entry in entries)
    summary = f"From {packages}. `harness {name} --help` says what it does."
    takes_anything = {"allow_extra_args": True, "ignore_unknown_options": True, "allow_interspersed_args": False}

    @app.command(name, help=summary, add_help_option=False, context_settings=takes_anything)
    def stand_in(context: typer.Context) -> None:
        if len(entries) > 1:
            raise PipelineError(f"{packages} both offer the command {name!r}; uninstall one")
        _load(entries[0], packages)(context.args, prog_name=f"harness {name}")


def _load(entry: metadata.EntryPoint, package: str) -> typer.Typer:
    try:
        command = entry.load()
    except Exception as error:  # a package's import can raise anything
        raise PipelineError(
            f"the command {entry.name!r} does not import ({type(error).__name__}: {error}); fix or uninstall {package}"
        ) from error
    if isinstance(command, typer.Typer):
        return command
    if not callable(command):
        raise PipelineError(f"{entry.value} is no command; the entry point must name a function or a `typer.Typer`")
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)
    app.command()(command)
    return app
