"""Several projects in one process."""

import sys

import pytest


@pytest.fixture(autouse=True)
def _forget_modules():
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("mine", "helper")]:
        del sys.modules[name]


def project(write, name, file="mine.py", package=None):
    write(f"{name}/helper.py", f"NAME = {name!r}")
    write(f"{name}/{file}", "import helper, lightning\nclass Net(lightning.LightningModule):\n    NAME = helper.NAME")
    if package:
        write(f"{name}/mine/__init__.py", "")
    return write(f"{name}/p.yaml", f"model: {{_target_: {file.removesuffix('.py').replace('/', '.')}.Net}}")


@pytest.mark.parametrize(("file", "package"), [("mine.py", False), ("mine/net.py", True), ("mine/net.py", False)])
def test_each_gets_its_own_modules_and_what_they_import(load, write, file, package):
    first, second = project(write, "a", file, package), project(write, "b", file, package)
    assert [load(each).stages[0].model.cls.NAME for each in (first, second, first)] == ["a", "b", "a"]


def test_a_module_of_the_last_project_is_not_found(load, refuse, write):
    load(project(write, "a"))
    assert "mine" in refuse(write("b/p.yaml", "model: {_target_: mine.Net}"))[0]


def test_a_namesake_that_the_script_imported_is_not_taken(load, write, monkeypatch, tmp_path):
    project(write, "script")
    monkeypatch.syspath_prepend(tmp_path / "script")
    assert __import__("mine").Net.NAME == "script"
    assert load(project(write, "b")).stages[0].model.cls.NAME == "b"


def test_the_same_project_keeps_its_classes(load, write):
    file = project(write, "a")
    assert load(file).stages[0].model.cls is load(file).stages[0].model.cls
