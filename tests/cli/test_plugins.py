import pytest

from tests.packages import offer
from tests.support import harness_cli


@pytest.fixture
def site(tmp_path, monkeypatch):
    (tmp_path / "broken_plugin.py").write_text("raise OSError('no driver')")
    offer(tmp_path, "harness-broken", "broken", "broken_plugin:Broken")
    offer(tmp_path, "first-twin", "twin", "harness_plugins.ema:EMA")
    offer(tmp_path, "second-twin", "twin", "harness_plugins.mesh:Mesh")
    monkeypatch.syspath_prepend(tmp_path)


def test_the_list_has_versions_hooks_and_settings_and_survives_broken_plugins(site):
    result = harness_cli("plugins")
    assert result.status == 0, result.output
    blocks = {block.split()[0]: block for block in result.output.split("\n\n")}
    assert blocks["mesh"].startswith("mesh (lightning-harness 0.")
    assert "harness_setup_groups, harness_shard_modules" in blocks["mesh"]
    assert "\n  settings: sp, fsdp, wrap, tp, " in blocks["mesh"]
    assert "not usable: the plugin 'broken' does not import (OSError: no driver)" in blocks["broken"]
    assert "not usable: first-twin" in blocks["twin"]


def test_one_plugin_is_explained():
    output = harness_cli("plugins", "mesh").output
    assert "sp: Ranks that work on the same batch." in output
    assert "  sp: int = 1\n" in output
    assert "  wrap: Sequence[str] | None = None\n" in output


def test_a_misspelt_name_gets_a_near_match():
    result = harness_cli("plugins", "mash")
    assert result.status == 2
    assert "did you mean 'mesh'?" in result.output


def test_a_broken_plugin_breaks_only_pipelines_that_list_it(site):
    assert harness_cli("plan", "minimal").status == 0
    assert harness_cli("plan", "minimal", "plugins.broken=false").status == 0
    result = harness_cli("plan", "minimal", "plugins.broken=true")
    assert result.status == 2
    assert "the plugin 'broken' does not import (OSError: no driver)" in result.output


def test_two_packages_with_one_name_are_both_named(site):
    result = harness_cli("plan", "minimal", "plugins.twin=true")
    assert result.status == 2
    assert "first-twin (harness_plugins.ema:EMA) and second-twin (harness_plugins.mesh:Mesh)" in result.output
    assert "import path" in result.output
