from pathlib import Path

import pytest

from tests.packages import install, run_own_tests
from tests.support import harness_cli

EXAMPLE = Path(__file__).parents[2] / "docs/example-plugin"


@pytest.mark.ranks
def test_a_new_plugin_installs_passes_its_test_and_is_listed(tmp_path, monkeypatch):
    result = harness_cli("new-plugin", "my-pairs", cwd=tmp_path)
    assert result.status == 0, result.output
    assert "pip install -e ./harness-my-pairs" in result.output
    install(tmp_path / "harness-my-pairs", tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")

    assert run_own_tests(tmp_path / "harness-my-pairs", tmp_path / "scratch") == 0
    listing = harness_cli("plugins", "my-pairs").output
    assert listing.startswith("my-pairs (harness-my-pairs 0.1.0)")
    assert "hooks: harness_plan, harness_setup_groups" in listing
    assert "size: int = 2" in listing
    plan = harness_cli("plan", "minimal", "trainer.devices=6", "plugins.my-pairs.size=3").output
    assert "my-pairs: 2 group(s) of up to 3 ranks" in plan


@pytest.mark.parametrize(
    ("name", "complaint"),
    [
        ("My-Plugin", "use lower-case words joined by `-` or `_`"),
        ("../up", "cannot name a plugin"),
        ("mesh", "installed already"),
        ("plugins", "installed already"),
        ("taken", "cannot make harness-taken (File exists)"),
    ],
)
def test_a_bad_name_writes_nothing(tmp_path, name, complaint):
    (tmp_path / "harness-taken").mkdir()
    result = harness_cli("new-plugin", name, cwd=tmp_path)
    assert result.status == 2
    assert complaint in result.output
    assert list(tmp_path.rglob("*")) == [tmp_path / "harness-taken"]


@pytest.mark.ranks
def test_the_example_package_installs_and_passes_its_tests(tmp_path, monkeypatch):
    install(EXAMPLE, tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    assert run_own_tests(EXAMPLE, tmp_path / "scratch") == 0
