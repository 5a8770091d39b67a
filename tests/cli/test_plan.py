import json

import pytest

import harness
from tests.support import harness_cli, pipeline

LARGE = ("trainer.accelerator=cuda", "trainer.devices=8", "trainer.num_nodes=128", "plugins.mesh={sp: 4, fsdp: 8}")


class Declare:
    def __init__(self, name: str, groups: list[list[int]]):
        self.name, self.groups = name, groups

    @harness.hookimpl
    def harness_setup_groups(self, layout):
        layout.add(self.name, self.groups)


class Crash:
    def __init__(self, early: bool = False):
        if early:
            raise ZeroDivisionError("too early")

    @harness.hookimpl
    def harness_plan(self):
        yield "a line"
        raise ZeroDivisionError("too late")


def plan(tmp_path, cls, settings, **others):
    return harness_cli("plan", pipeline(tmp_path, 4, plugins={**others, f"{__name__}.{cls.__name__}": settings}))


def test_128_nodes_of_8_gpus_fit_on_a_screen():
    result = harness_cli("plan", "minimal", *LARGE, "plugins.distvae=true")
    assert result.status == 0, result.output
    assert "1024 ranks on 128 nodes" in result.output
    assert "256 groups of 4: [0-3] [4-7] ... [1020-1023]" in result.output
    assert "4 groups of 256: [0, 4, ..., 1020]" in result.output
    assert "batch 32 x dp 256 x accumulation 1 = 8192" in result.output
    assert "warning" not in result.output
    lines = result.output.splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 120


def test_json_has_every_group_in_full():
    (stage,) = json.loads(harness_cli("plan", "minimal", *LARGE, "--json").output)["stages"]
    assert stage["groups"]["dp"] == [list(range(first, 1024, 4)) for first in range(4)]
    assert stage["plugins"] == ["mesh", "shard_padding"]


@pytest.mark.parametrize(("override", "group"), [("plugins.mesh.sp=16", "sp"), ("plugins.distvae.size=16", "vae")])
def test_groups_that_cross_nodes_get_a_warning(override, group):
    output = harness_cli("plan", "minimal", *LARGE, override).output
    assert output.count("warning:") == output.count("span nodes") == 1
    assert f"warning: {group} groups span nodes" in output


def test_a_plugins_groups_are_shown_in_their_order(tmp_path):
    output = plan(tmp_path, Declare, {"name": "pair", "groups": [[3, 1], [2, 0]]}).output
    assert "pair     2 groups of 2: [3, 1] [2, 0]" in output


@pytest.mark.parametrize(
    ("name", "groups", "mesh", "complaint"),
    [
        ("pair", [[0, 1], [1, 2]], True, "names [1] more than once"),
        ("pair", [[2, 2]], True, "names [2] more than once"),
        ("pair", [[3, 4]], True, "names [4], but this run has the ranks 0 to 3"),
        ("dp", [[0, 1, 2, 3]], True, "set `mesh: false`"),
        ("dp", [[0, 1]], False, "leaves ranks out"),
        ("sp", [[0, 1, 2], [3]], False, "make them equal"),
    ],
)
def test_bad_groups_are_refused_with_the_plugin_and_its_line(tmp_path, name, groups, mesh, complaint):
    result = plan(tmp_path, Declare, {"name": name, "groups": groups}, mesh=mesh)
    assert result.status == 2
    assert "job.yaml:" in result.output
    assert f"plugins.{__name__}.Declare: " in result.output
    assert complaint in result.output


@pytest.mark.parametrize(("early", "where"), [(True, "its constructor"), (False, "harness_plan")])
def test_an_exception_before_any_rank_starts_names_the_plugin(tmp_path, early, where):
    result = plan(tmp_path, Crash, {"early": early})
    assert result.status == 1
    assert f"raised by the plugin '{__name__}.Crash' in {where}" in result.output
