"""Subcommands that other packages offer."""

import subprocess
import sys

import pytest

from tests.packages import offer
from tests.support import harness_cli

MODULE = '''
import torch, typer

def count(word: str, times: int = 1):
    """Repeat a word."""
    print(word * times)
    raise typer.Exit(3)

group = typer.Typer()
group.command("first")(count)
group.command("second")(count)
'''


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "counting.py").write_text(MODULE)
    for package, name, target in [
        ("counter", "count", "counting:count"),
        ("grouped", "group", "counting:group"),
        ("broken", "oops", "absent_module:command"),
        ("usurper", "plugins", "counting:count"),
        ("one", "twice", "counting:count"),
        ("two", "twice", "counting:group"),
    ]:
        offer(tmp_path, package, name, target, group="harness.commands")
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.mark.parametrize("command", [["count"], ["group", "second"]])
def test_a_command_gets_its_arguments_and_sets_the_status(site, command):
    result = harness_cli(*command, "ab", "--times", "2")
    assert (result.status, result.output) == (3, "abab\n")
    assert "Repeat a word." in harness_cli(*command, "--help").output


def test_help_lists_them_and_imports_neither_them_nor_torch(site):
    command = [sys.executable, "-X", "importtime", "-m", "harness", "--help"]
    done = subprocess.run(command, cwd=site, capture_output=True, text=True, check=True)
    assert "From counter." in done.stdout
    assert not {"torch", "counting"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("oops", "No module named 'absent_module'); fix or uninstall broken"), ("twice", "one and two both offer")],
)
def test_a_broken_command_breaks_only_itself(site, name, complaint):
    result = harness_cli(name)
    assert result.status == 2
    assert complaint in result.output


def test_a_command_of_ours_cannot_be_replaced(site):
    assert "shard_padding" in harness_cli("plugins").output
