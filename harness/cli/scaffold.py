"""What `harness new-plugin` writes."""

import re
from importlib.util import find_spec
from pathlib import Path
from string import Template

from harness import discovery
from harness.errors import PipelineError
from harness.pipeline.imports import DISTRIBUTION
from harness.pipeline.plugins import ENTRY_POINTS

_PROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "$package"
version = "0.1.0"
description = "A plugin for harness"
requires-python = ">=3.11"
dependencies = ["$distribution"]

[project.entry-points."$entry_points"]
$name = "$module:$cls"
"""

_PLUGIN = '''\
"""The plugin `$name`. All hooks are described in `harness.hookspecs`."""

import harness

GROUP = "${name}_peers"


class $cls:
    """Groups neighbouring ranks.

    Args:
        size: The ranks in each group.
    """

    def __init__(self, size: int = 2) -> None:
        if size < 1:
            raise harness.PipelineError(f"size is {size}; use 1 or more")
        self.size = size

    @harness.hookimpl
    def harness_setup_groups(self, layout: harness.Layout) -> None:
        ranks = range(layout.world_size)
        layout.add(GROUP, [ranks[first : first + self.size] for first in ranks[:: self.size]])

    @harness.hookimpl
    def harness_plan(self, layout: harness.Layout) -> list[str]:
        return [f"{len(layout[GROUP])} group(s) of up to {self.size} ranks"]
'''

_TEST = """\
import pytest
import torch
from harness.testing import run_ranks

from $module import GROUP


def count_peers(context):
    count = torch.ones(())
    context.groups[GROUP].all_reduce(count)
    return count.item()


@pytest.mark.parametrize("size", [1, 2])
def test_each_rank_reaches_its_peers(size):
    assert run_ranks(count_peers, devices=2, plugins={"$name": {"size": size}}) == [size, size]
"""

_README = """\
# $package

A plugin for harness. Install it with `pip install -e .`, test it with `pytest`, and list it in a pipeline:

```yaml
plugins:
  $name: {size: 2}
```
"""


def write(name: str, parent: Path) -> Path:
    """Write the package of a plugin called `name` to a new folder in `parent`, and return that."""
    if not re.fullmatch(r"[a-z][a-z0-9]*([_-][a-z0-9]+)*", name):
        raise PipelineError(
            f"{name!r} cannot name a plugin; use lower-case words joined by `-` or `_`, as in my-plugin"
        )
    identifier = name.replace("-", "_")
    module = f"harness_{identifier}"
    folder = parent / module.replace("_", "-")
    if name in discovery.installed() or find_spec(module):
        raise PipelineError(f"the plugin {name!r} or the module {module} is installed already; choose another name")
    words = {
        "name": name,
        "module": module,
        "package": folder.name,
        "cls": f"{identifier.title().replace('_', '')}Plugin",
    }
    words |= {"distribution": DISTRIBUTION, "entry_points": ENTRY_POINTS}
    files = {
        "pyproject.toml": _PROJECT,
        "README.md": _README,
        f"src/{module}/__init__.py": _PLUGIN,
        f"src/{module}/py.typed": "",
        f"tests/test_{identifier}.py": _TEST,
    }
    try:
        folder.mkdir()
    except OSError as error:
        raise PipelineError(f"cannot make {folder} ({error.strerror}); choose another name or folder") from None
    for path, template in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(Template(template).substitute(words), encoding="utf-8")
    return folder
