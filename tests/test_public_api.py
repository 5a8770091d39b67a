"""Whatever is public is a promise. `python -m tests.test_public_api` prints the snapshot after a deliberate change."""

import ast
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import harness
import harness.testing
from harness import hookspecs

ROOT = Path(__file__).parents[1]
HOOKS = {name: spec for name, spec in vars(hookspecs).items() if hasattr(spec, "harness_spec")}


def signature(function):
    """Without annotations, whose spelling differs between versions of Python."""
    bare = [each.replace(annotation=each.empty) for each in inspect.signature(function).parameters.values()]
    return str(inspect.Signature([each for each in bare if each.name != "self"]))


def members(cls):
    source = ast.parse(inspect.getsource(cls))
    assigned = {node.attr for node in ast.walk(source) if isinstance(node, ast.Attribute) and _sets_self(node)}
    fields = {field.name for field in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else set()
    for name in sorted(name for name in {*vars(cls), *assigned, *fields} if not name.startswith("_")):
        member = getattr(cls, name, None)
        yield f"    {name}{signature(member) if inspect.isroutine(member) and not hasattr(member, 'attrname') else ''}"


def _sets_self(node):
    return isinstance(node.ctx, ast.Store) and getattr(node.value, "id", None) == "self"


def snapshot():
    lines = []
    for module in (harness, harness.testing):
        for name in module.__all__:
            value = getattr(module, name)
            called = inspect.isfunction(value) or name in ("PipelineError", "Share")
            lines.append(f"{module.__name__}.{name}{signature(value) if called else ''}")
            lines += members(value) if inspect.isclass(value) else []
    lines += [
        f"{name}{signature(spec)}{' -> one answer' * spec.harness_spec['firstresult']}" for name, spec in HOOKS.items()
    ]
    return "\n".join(lines) + "\n"


def test_the_public_api_is_as_promised():
    assert snapshot() == (ROOT / "tests/public_api.txt").read_text()


def test_the_docs_list_every_public_name_and_each_hook_as_it_is():
    page = (ROOT / "docs/plugins.md").read_text()
    names = {f"{module.__name__}.{name}" for module in (harness, harness.testing) for name in module.__all__}
    assert set(re.findall(r"^\| `(harness\.[\w.]+)", page, re.MULTILINE)) == names
    rows = re.findall(r"^\| `(harness_\w+\(.*?\))` \| (one|all) \|", page, re.MULTILINE)
    assert rows == [
        (f"{name}{signature(spec)}", "one" if spec.harness_spec["firstresult"] else "all")
        for name, spec in HOOKS.items()
    ]


@pytest.mark.ranks
def test_the_docs_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "examples"}
    for block in re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL):
        exec(block, names)
    names["test_plugins"]()
    assert (names["folder"] / "pipeline.yaml").exists()


def names_of_harness(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name.startswith("harness."))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "harness":
            yield from (f"{node.module}.{each.name}" for each in node.names)
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "harness":
            yield f"harness.{node.attr}"


@pytest.mark.parametrize("folder", ["plugins", "docs/example-plugin/src"])
def test_plugins_use_only_public_names(folder):
    used = {(name, path) for path in (ROOT / folder).rglob("*.py") for name in names_of_harness(path)}
    assert used
    assert [each for each in used if each[0].removeprefix("harness.") not in harness.__all__] == []


def test_both_packages_are_marked_as_typed():
    assert (ROOT / "harness/py.typed").exists()
    assert (ROOT / "plugins/harness_plugins/py.typed").exists()


if __name__ == "__main__":
    print(snapshot(), end="")
